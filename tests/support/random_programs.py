"""Draws well-typed specs over the language, each with a PyTorch evaluation that shares no code with the compiler.

Sizes are polynomials in N, M and K, so one program runs at many sizes and so tests the guards of its plans. A size
is a dict from a sorted string of symbols to a coefficient: {"MN": 2, "": 1} is 2*M*N + 1.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

SYMBOLS = "NMK"
ONE = {"": 1}


def plus(a, b):
    return {term: c for term in {**a, **b} if (c := a.get(term, 0) + b.get(term, 0))}


def times(a, b):
    result = {}
    for left, c in a.items():
        for right, d in b.items():
            result = plus(result, {"".join(sorted(left + right)): c * d})
    return result


def scaled(a, factor):
    return times(a, {"": factor})


def text(size):
    return " + ".join("*".join([str(c)] * (c != 1 or not term) + list(term)) for term, c in sorted(size.items())) or "0"


def listed(shape):
    return f"[{', '.join(map(text, shape))}]"


def number(size, sizes):
    return sum(c * math.prod(sizes[symbol] for symbol in term) for term, c in size.items())


def numbers(shape, sizes):
    return [number(size, sizes) for size in shape]


def with_axis(shape, axis, *sizes):
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


@dataclass
class Value:
    """`exact` says that it is only moved data. An index has a `bound`, the size of the axis that it looks into.

    `make` draws its integers, from their shape, the bound and a generator, where any in range would not do.
    """

    name: str
    shape: list
    exact: bool = True
    bound: dict | None = None
    make: object = None


@dataclass
class Program:
    inputs: list = field(default_factory=list)
    lines: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    values: list = field(default_factory=list)
    results: list = field(default_factory=list)
    nonempty: list = field(default_factory=list)
    updates: dict = field(default_factory=dict)
    preamble: str = ""

    @property
    def text(self):
        declared = [
            f"{'mut ' * (v.name in self.updates)}{v.name}: {'i64' * bool(v.bound)}{listed(v.shape)}"
            for v in self.inputs
        ]
        body = "".join(f"    {line}\n" for line in [*self.lines, f"return {', '.join(v.name for v in self.results)}"])
        parameters = ", ".join([*declared, *(f"{symbol}: int" for symbol in SYMBOLS)])
        return f"{self.preamble}op drawn({parameters}) {{\n{body}}}\n"

    def fits(self, sizes, most=6000):
        small = all(math.prod(numbers(value.shape, sizes)) <= most for value in self.values)
        return small and all(number(size, sizes) > 0 for size in self.nonempty)

    def evaluate(self, tensors, sizes):
        known = dict(tensors)
        for name, function, operands in self.steps:
            known[name] = function(sizes, *(known[operand] for operand in operands))
        return [known[value.name] for value in (*self.results, *self.updates.values())]


UNARY = {
    "-{}": torch.neg,
    "relu({})": F.relu,
    "tanh({})": torch.tanh,
    "sigmoid({})": torch.sigmoid,
    "silu({})": F.silu,
    "gelu({})": F.gelu,
    "softplus({})": F.softplus,
    "sin({})": torch.sin,
    "erf({})": torch.erf,
    "{} * 0.5 + 1": lambda x: x * 0.5 + 1,
    "exp(tanh({}))": lambda x: x.tanh().exp(),
    "rsqrt({0} * {0} + 1)": lambda x: (x * x + 1).rsqrt(),
    "log1p({} ** 2)": lambda x: (x**2).log1p(),
    "clamp({}, -0.7, 0.6)": lambda x: x.clamp(-0.7, 0.6),
    "{0} * detach({0})": lambda x: x * x.detach(),
}
BINARY = {
    "{} + {}": torch.add,
    "{} - 0.5 * {}": lambda a, b: a - 0.5 * b,
    "{} * {}": torch.mul,
    "{0} / (1 + {1} * {1})": lambda a, b: a / (1 + b * b),
    "where({0} > 0.3, {1}, {0})": lambda a, b: torch.where(a > 0.3, b, a),
}
REDUCTIONS = {
    "sum({}, {}, keepdims={})": lambda x, axes: x.sum(axes, keepdim=True),
    "mean({}, {}, keepdims={})": lambda x, axes: x.mean(axes, keepdim=True),
    "var({}, {}, keepdims={}, correction=0)": lambda x, axes: x.var(axes, keepdim=True, correction=0),
    "logsumexp({}, {}, keepdims={})": lambda x, axes: x.logsumexp(axes, keepdim=True),
    "max({}, {}, keepdims={})": lambda x, axes: x.amax(axes, keepdim=True),
    "min({}, {}, keepdims={})": lambda x, axes: x.amin(axes, keepdim=True),
    "prod(1 + 0.1 * tanh({}), {}, keepdims={})": lambda x, axes: _product(1 + 0.1 * x.tanh(), axes),
}
NORMS = {
    "softmax({}, {})": lambda x, axes: x.softmax(axes[0]),
    "log_softmax({}, {})": lambda x, axes: x.log_softmax(axes[0]),
    "rms_norm({}, {}, eps=0.1)": lambda x, axes: x * ((x * x).mean(axes, keepdim=True) + 0.1).rsqrt(),
    "layer_norm({}, {}, eps=0.1)": lambda x, axes: (
        (x - x.mean(axes, keepdim=True)) * ((x - x.mean(axes, keepdim=True)).square().mean(axes, True) + 0.1).rsqrt()
    ),
}


def _product(x, axes):
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x


class Drawer:
    """Each `draw_` method adds a statement on `x`, or returns None where it does not apply."""

    unary, binary = UNARY, BINARY

    def __init__(self, random):
        self.random, self.program = random, Program()

    def size(self):
        a, b = self.random.sample(SYMBOLS, 2)
        sizes = [{a: 1}] * 4 + [{a: 2}, {a: 4}, {a: 1, b: 1}, {a: 1, "": 1}, times({a: 1}, {b: 1})]
        return self.random.choice([*sizes, {"": self.random.choice([1, 2, 3, 4, 8])}])

    def input(self, shape, bound=None, make=None):
        value = Value(f"x{len(self.program.inputs)}", shape, bound=bound, make=make)
        self.program.inputs.append(value)
        self.program.values += [value] * (not bound)
        return value

    def add(self, expression, shape, function, *operands, moves=False):
        value = Value(f"t{len(self.program.lines)}", shape, moves and all(operand.exact for operand in operands))
        self.program.lines.append(f"{value.name} = {expression}")
        self.program.steps.append((value.name, function, [operand.name for operand in operands]))
        self.program.values.append(value)
        return value

    def axis(self, x):
        return self.random.choice([*range(len(x.shape)), len(x.shape) - 1])

    def axes(self, x):
        return sorted({self.axis(x) for _ in range(self.random.choice([1, 1, 2, 3]))})

    def partner(self, x, agrees, shape):
        """An earlier value whose shape agrees, or a new input of `shape`."""
        known = [v for v in self.program.values if len(v.shape) == len(x.shape) and agrees(v.shape)]
        return self.random.choice(known) if self.random.random() < 0.6 else self.input(shape)

    def draw_unary(self, x):
        form, function = self.random.choice(list(self.unary.items()))
        return self.add(form.format(x.name), x.shape, lambda s, t: function(t), x)

    def draw_binary(self, x):
        form, function = self.random.choice(list(self.binary.items()))
        shape = [size if self.random.random() < 0.6 else ONE for size in x.shape]
        y = self.partner(x, lambda other: all(n in (ONE, m) for n, m in zip(other, x.shape, strict=True)), shape)
        return self.add(form.format(x.name, y.name), x.shape, lambda s, a, b: function(a, b), x, y)

    def draw_concat(self, x):
        axis = self.axis(x)

        def agrees(other):
            return with_axis(other, axis) == with_axis(x.shape, axis)

        count = self.random.choice([1, 1, 1, 2, 5])
        parts = [x, *(self.partner(x, agrees, with_axis(x.shape, axis, self.size())) for _ in range(count))]
        self.random.shuffle(parts)
        extent = {}
        for part in parts:
            extent = plus(extent, part.shape[axis])
        expression = f"concat([{', '.join(part.name for part in parts)}], axis={axis})"
        shape = with_axis(x.shape, axis, extent)
        return self.add(expression, shape, lambda s, *ts: torch.cat(ts, axis), *parts, moves=True)

    def draw_stack(self, x):
        axis = self.random.choice([len(x.shape), self.axis(x)])
        parts = [x, *(self.partner(x, x.shape.__eq__, x.shape) for _ in range(self.random.choice([1, 1, 2, 3])))]
        shape = [*x.shape[:axis], {"": len(parts)}, *x.shape[axis:]]
        expression = f"stack([{', '.join(part.name for part in parts)}], axis={axis})"
        return self.add(expression, shape, lambda s, *ts: torch.stack(ts, axis), *parts, moves=True)

    def draw_split(self, x):
        axis = self.axis(x)
        term, c = self.random.choice(sorted(x.shape[axis].items()))
        first = {term: self.random.choice([max(1, c // 2), 1])}
        sizes = [first, plus(x.shape[axis], scaled(first, -1))]
        if not sizes[1]:
            return None
        self.random.shuffle(sizes)
        for at in self.random.choice([[0], [1], [0, 1], [0, 1]]):
            part = self.add(
                f"split({x.name}, {listed(sizes)}, axis={axis})[{at}]",
                with_axis(x.shape, axis, sizes[at]),
                lambda s, t, at=at: t.split(numbers(sizes, s), axis)[at],
                x,
                moves=True,
            )
        return part

    def draw_steps(self, x):
        axis, step = self.axis(x), self.random.choice([2, 2, 3, 4])
        if any(c % step for c in x.shape[axis].values()):
            return None
        self.program.nonempty.append(x.shape[axis])
        shape = with_axis(x.shape, axis, {term: c // step for term, c in x.shape[axis].items()})
        for start in self.random.sample(range(step), self.random.choice([1, step])):
            index = (*[slice(None)] * axis, slice(start, None, step))
            expression = f"{x.name}[{':, ' * axis}{start}::{step}]"
            part = self.add(expression, shape, lambda s, t, index=index: t[index], x, moves=True)
        return part

    def draw_shift(self, x):
        axis, (before, after) = self.axis(x), self.random.choice([(1, 0), (0, 1)])
        self.program.nonempty.append(x.shape[axis])
        expression = f"pad({x.name}[{':, ' * axis}{':-1' if before else '1:'}], {before}, {after}, axis={axis})"
        widths = [0, 0] * (len(x.shape) - 1 - axis) + [before - after, after - before]
        return self.add(expression, x.shape, lambda s, t: F.pad(t, widths), x, moves=True)

    def draw_pad(self, x):
        axis, before, after = self.axis(x), self.size(), {"": self.random.choice([1, 2])}
        shape = with_axis(x.shape, axis, plus(plus(before, x.shape[axis]), after))
        expression = f"pad({x.name}, {text(before)}, {text(after)}, axis={axis}, value=0.5)"
        inner = [0, 0] * (len(x.shape) - 1 - axis)
        return self.add(expression, shape, lambda s, t: F.pad(t, inner + numbers([before, after], s), value=0.5), x)

    def draw_reshape(self, x):
        axis = self.axis(x)
        size, shape = x.shape[axis], None
        term, c = next(iter(size.items()))
        if len(size) == 1 and len(term) + (c > 1) > 1 and self.random.random() < 0.7:
            factors = [{term[0]: 1}, {term[1:]: c}]
            shape = with_axis(x.shape, axis, *self.random.sample(factors, 2))
        elif axis:
            pair = self.random.choice([[times(x.shape[axis - 1], size)]] * 3 + [[size, x.shape[axis - 1]]])
            shape = [*x.shape[: axis - 1], *pair, *x.shape[axis + 1 :]]
        if shape is None:
            return None
        expression = f"reshape({x.name}, {listed(shape)})"
        return self.add(expression, shape, lambda s, t: t.reshape(numbers(shape, s)), x, moves=True)

    def draw_permute(self, x):
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        shape = [x.shape[axis] for axis in order]
        return self.add(f"permute({x.name}, {order})", shape, lambda s, t: t.permute(order), x, moves=True)

    def draw_flip(self, x):
        axes = self.axes(x)
        return self.add(f"flip({x.name}, {axes})", x.shape, lambda s, t: t.flip(axes), x, moves=True)

    def draw_roll(self, x):
        axis, shift = self.axis(x), self.random.choice([{"": 1}, {"": -2}, {"K": 1}])
        expression = f"roll({x.name}, {text(shift)}, axis={axis})"
        return self.add(expression, x.shape, lambda s, t: t.roll(number(shift, s), axis), x, moves=True)

    def draw_repeat(self, x):
        axis, count = self.axis(x), self.random.choice([{"": 2}, {"": 3}, {"K": 1}])
        kind = self.random.choice(["tile", "repeat_interleave"])

        def repeated(s, t):
            if kind == "tile":
                return t.repeat(with_axis([1] * t.dim(), axis, number(count, s)))
            return t.repeat_interleave(number(count, s), axis)

        shape = with_axis(x.shape, axis, times(x.shape[axis], count))
        return self.add(f"{kind}({x.name}, {text(count)}, axis={axis})", shape, repeated, x, moves=True)

    def draw_reduce(self, x):
        form, function = self.random.choice(list(REDUCTIONS.items()) + list(REDUCTIONS.items())[:2])
        axes, keep = self.axes(x), self.random.random() < 0.6
        self.program.nonempty += [x.shape[axis] for axis in axes if not form.startswith(("sum", "prod"))]
        shape = [ONE if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]
        expression = form.format(x.name, axes, keep)
        total = self.add(expression, shape, lambda s, t: function(t, axes).reshape(numbers(shape, s)), x)
        if keep and self.random.random() < 0.6:
            return self.add(f"{x.name} * tanh({total.name})", x.shape, lambda s, a, b: a * b.tanh(), x, total)
        return total

    def draw_norm(self, x):
        form, function = self.random.choice(list(NORMS.items()))
        axes = self.axes(x) if "norm" in form else [self.axis(x)]
        self.program.nonempty += [x.shape[axis] for axis in axes]
        expression = form.format(x.name, axes if "norm" in form else axes[0])
        return self.add(expression, x.shape, lambda s, t: function(t, axes), x)

    def draw_take(self, x):
        axis, count = self.axis(x), self.random.choice([self.size(), ONE])
        self.program.nonempty.append(x.shape[axis])
        shape, along = with_axis(x.shape, axis, count), self.random.random() < 0.4
        index = self.input(shape if along else [count], bound=x.shape[axis])

        def taken(s, t, i):
            return t.gather(axis, i % t.shape[axis]) if along else t.index_select(axis, i % t.shape[axis])

        expression = f"take{'_along' * along}({x.name}, {index.name}, axis={axis})"
        return self.add(expression, shape, taken, x, index, moves=True)

    def draw_position(self, x):
        axis = self.axis(x)
        shape = with_axis([ONE] * len(x.shape), axis, x.shape[axis])
        expression = f"where(reshape(arange({text(x.shape[axis])}), {listed(shape)}) % 3 == 1, 0.0, {x.name})"

        def masked(s, t):
            return torch.where(torch.arange(t.shape[axis]).reshape(numbers(shape, s)) % 3 == 1, 0.0, t)

        return self.add(expression, x.shape, masked, x)


KINDS = [name for name in vars(Drawer) if name.startswith("draw_")]
KINDS += ["draw_binary"] * 3 + ["draw_concat", "draw_split", "draw_reshape", "draw_reduce", "draw_norm", "draw_steps"]


def draw(random, most_steps=7):
    return draw_with(Drawer(random), KINDS, most_steps)


def draw_with(drawer, kinds, most_steps):
    random, program = drawer.random, drawer.program
    last = drawer.input([drawer.size() for _ in range(random.choice([1, 2, 2, 3, 3, 4]))])
    steps = random.randint(1, most_steps)
    for _ in range(4 * most_steps):
        x = last if random.random() < 0.7 else random.choice(program.values)
        if 0 < len(x.shape) <= 5 and len(program.lines) < steps:
            last = getattr(drawer, random.choice(kinds))(x) or last
    program.results = [last, *random.sample(program.values, min(len(program.values), random.choice([0, 0, 1, 2])))]
    return program
