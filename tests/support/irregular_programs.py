"""Draws specs that also write in place, put, scan, rank, search and have ragged rows."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from random_programs import KINDS, ONE, Drawer, draw_with, listed, number, numbers, plus, text, times, with_axis

PREAMBLE = """op bent(a: tensor, b: tensor) {
    y = tanh(a)
    return y + b, a * b
} backward(d_sum, d_product) {
    return d_sum * y + d_product, d_sum * cos(a) - d_product * b
}
"""


class Bent(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a.tanh() + b, a * b

    @staticmethod
    def backward(ctx, d_sum, d_product):
        a, b = ctx.saved_tensors
        return d_sum * a.tanh() + d_product, d_sum * a.cos() - d_product * b


def distinct(shape, bound, generator, axis=0):
    """Along one axis, some counted from the end. Those for which there is no place are out of range."""
    room = with_axis(shape, axis, max(bound, shape[axis]))
    places = torch.rand(room, generator=generator).argsort(axis).narrow(axis, 0, shape[axis])
    return torch.where((places < bound) & (places % 3 == 0), places - bound, places)


def rising(shape, bound, generator):
    offsets = torch.randint(bound + 1, shape, generator=generator).sort().values
    if bound % 3:
        offsets[-1], offsets[0] = bound, 0
    return offsets


def segments(x, offsets):
    return [x[a:b] for a, b in pairwise(offsets.tolist())]


def placed(rows, like, start, count):
    """The rows one after another from `start` on, among so many rows of zeros."""
    body = torch.cat([like[:0], *rows])
    return torch.cat(
        [like.new_zeros(start, *like.shape[1:]), body, like.new_zeros(count - start - len(body), *like.shape[1:])]
    )


def put(x, index, values, axis):
    """Along an axis, with an index of the values' shape, of which those past the end name nothing."""
    extent = x.shape[axis]
    longer = torch.cat([x, x.new_zeros(with_axis(x.shape, axis, 1))], axis)
    return longer.scatter(axis, torch.where(index < 0, index + extent, index.clamp(max=extent)), values).narrow(
        axis, 0, extent
    )


def along(line, axis, shape):
    return line.reshape(with_axis([1] * len(shape), axis, len(line))).expand(shape)


class IrregularDrawer(Drawer):
    def like(self, x, shape):
        """An earlier value of this shape, or a new input."""
        known = [value for value in self.program.values if value.shape == shape]
        return self.random.choice(known) if known and self.random.random() < 0.7 else self.input(shape)

    def offsets(self, rows, count):
        return self.input([plus(count, ONE)], bound=rows, make=rising)

    def assigned(self, x, place, sign, y, function, *operands):
        value = self.add(x.name, x.shape, function, x, y, *operands, moves=sign == "=")
        self.program.lines[-1] += f"; {value.name}[{place}] {sign} {y.name}"
        return value

    def draw_cumsum(self, x):
        axis, back = self.axis(x), self.random.random() < 0.4

        def summed(s, t):
            return t.flip(axis).cumsum(axis).flip(axis) if back else t.cumsum(axis)

        return self.add(
            f"cumsum({x.name}, {axis}, reverse={back}) * 0.25", x.shape, lambda s, t: summed(s, t) * 0.25, x
        )

    def draw_topk(self, x):
        if not x.exact:  # worked out in another precision, two values could change places
            return None
        axis, count, soft = self.axis(x), self.random.choice([1, 2, 3, 5]), self.random.random() < 0.4
        self.program.nonempty.append(plus(x.shape[axis], {"": 1 - count}))

        def top(s, t):
            places = t.sort(dim=axis, descending=True, stable=True).indices.narrow(axis, 0, count)
            return (t.softmax(axis) if soft else t).gather(axis, places) + places % 3

        call = f"topk({f'softmax({x.name}, {axis})' if soft else x.name}, {count}, {axis})"
        return self.add(f"{call}[0] + {call}[1] % 3", with_axis(x.shape, axis, {"": count}), top, x)

    def draw_put(self, x):
        axis, count, is_along = self.axis(x), self.size(), self.random.random() < 0.4
        shape, extent = with_axis(x.shape, axis, count), x.shape[axis]
        make = (lambda *given: distinct(*given, axis=axis)) if is_along else distinct
        y, index = self.like(x, shape), self.input(shape if is_along else [count], extent, make)
        expression = (
            f"put{'_along' * is_along}({x.name}, {index.name}, {y.name}, {axis}, where={index.name} < {text(extent)})"
        )

        def replaced(s, t, u, i):
            return put(t, i if is_along else along(i, axis, u.shape), u, axis)

        return self.add(expression, x.shape, replaced, x, y, index, moves=True) if y.exact else None

    def draw_indexed_assignment(self, x):
        axis, count = self.axis(x), self.random.choice([{"": 1}, {"": 2}, {"K": 1}])
        self.program.nonempty.append(plus(plus(x.shape[axis], ONE), times(count, {"": -1})))
        y, index = self.like(x, with_axis(x.shape, axis, count)), self.input([count], x.shape[axis], distinct)
        sign = self.random.choice(["=", "+="])

        def replaced(s, t, u, i):
            return put(
                t, along(i, axis, u.shape), u if sign == "=" else u + t.index_select(axis, i % t.shape[axis]), axis
            )

        return self.assigned(x, f"{':, ' * axis}{index.name}", sign, y, replaced, index)

    def draw_sliced_assignment(self, x):
        axis = self.axis(x)
        extent, sign = x.shape[axis], self.random.choice(["=", "=", "*=", "-="])
        self.program.nonempty.append(extent)
        windows = [(":1", slice(1), ONE), ("1:", slice(1, None), plus(extent, {"": -1}) or None)]
        if all(c % 2 == 0 for c in extent.values()):
            windows += [("1::2", slice(1, None, 2), {term: c // 2 for term, c in extent.items()})] * 2
        place, window, length = self.random.choice(windows)
        if length is None:
            return None
        index, shape = (*[slice(None)] * axis, window), with_axis(x.shape, axis, length)
        if place == "1:":
            y = self.add(f"{x.name}[{':, ' * axis}:-1]", shape, lambda s, t: t[(*index[:-1], slice(-1))], x, moves=True)
        else:
            y = self.like(x, shape)

        def replaced(s, t, u):
            made = t.clone()
            made[index] = u if sign == "=" else t[index] * u if sign == "*=" else t[index] - u
            return made

        return self.assigned(x, f"{':, ' * axis}{place}", sign, y, replaced)

    def draw_filled_take(self, x):
        axis, count, unique = self.axis(x), self.size(), self.random.random() < 0.6
        index = self.input([count], x.shape[axis], distinct)

        def taken(s, t, i):
            extent = t.shape[axis]
            longer = torch.cat([t, t.new_full(with_axis(t.shape, axis, 1), 0.5)], axis)
            return longer.index_select(axis, torch.where(i < 0, i + extent, i.clamp(max=extent)))

        expression = f"take({x.name}, {index.name}, {axis}, fill=0.5, unique={unique})"
        return self.add(expression, with_axis(x.shape, axis, count), taken, x, index, moves=True)

    def draw_permutation(self, x):
        axis = self.axis(x)
        index = self.input([x.shape[axis]], x.shape[axis], distinct)

        def taken(s, t, i):
            return t.index_select(axis, i % max(1, t.shape[axis]))

        return self.add(f"take({x.name}, {index.name}, {axis}, unique=true)", x.shape, taken, x, index, moves=True)

    def draw_ragged_concat(self, x):
        y, count = self.like(x, [self.size(), *x.shape[1:]]), self.size()
        i, j = self.offsets(x.shape[0], count), self.offsets(y.shape[0], count)

        def joined(s, t, u, i, j):
            rows = [part for pair in zip(segments(t, i), segments(u, j), strict=True) for part in pair]
            return placed(rows, t, int(i[0] + j[0]), len(t) + len(u))

        expression = f"ragged_concat([{x.name}, {y.name}], [{i.name}, {j.name}])"
        return self.add(expression, [plus(x.shape[0], y.shape[0]), *x.shape[1:]], joined, x, y, i, j, moves=True)

    def draw_ragged_split(self, x):
        term = self.random.choice(sorted(x.shape[0]))
        sizes = [{term: 1}, plus(x.shape[0], {term: -1})]
        if not sizes[1]:
            return None
        count, at = self.size(), self.random.randrange(2)
        i, j = (self.offsets(size, count) for size in sizes)

        def parted(s, t, i, j):
            pairs = zip(segments(t, i + j), i.diff().tolist(), strict=True)
            return placed([row[n:] if at else row[:n] for row, n in pairs], t, int((i, j)[at][0]), number(sizes[at], s))

        expression = f"ragged_split({x.name}, [{i.name}, {j.name}], {listed(sizes)})[{at}]"
        return self.add(expression, [sizes[at], *x.shape[1:]], parted, x, i, j, moves=True)

    def draw_to_padded(self, x):
        count, length = self.size(), self.size()
        offsets, shape = self.offsets(x.shape[0], count), [count, length, *x.shape[1:]]

        def padded(s, t, i):
            rows = [placed([row[: number(length, s)]], t, 0, number(length, s)) for row in segments(t, i)]
            return torch.cat([t[:0], *rows]).reshape(numbers(shape, s))

        return self.add(f"to_padded({x.name}, {offsets.name}, {text(length)})", shape, padded, x, offsets, moves=True)

    def draw_from_padded(self, x):
        if len(x.shape) < 2:
            return None
        rows = self.size()
        offsets = self.offsets(rows, x.shape[0])

        def packed(s, t, i):
            parts = [placed([row[:n]], row, 0, n) for row, n in zip(t, i.diff().tolist(), strict=True)]
            return placed(parts, t.flatten(0, 1), int(i[0]), number(rows, s))

        expression = f"from_padded({x.name}, {offsets.name}, {text(rows)})"
        return self.add(expression, [rows, *x.shape[2:]], packed, x, offsets, moves=True)

    def draw_segment_sum(self, x):
        axis, count = self.axis(x), self.size()
        offsets = self.offsets(x.shape[axis], count)

        def summed(s, t, i):
            sums = [t.narrow(axis, a, b - a).sum(axis, keepdim=True) for a, b in pairwise(i.tolist())]
            return torch.cat([t.narrow(axis, 0, 0), *sums], axis)

        return self.add(
            f"segment_sum({x.name}, {offsets.name}, {axis})", with_axis(x.shape, axis, count), summed, x, offsets
        )

    def draw_search(self, x):
        if not x.exact:
            return None
        edges, right = self.offsets({"": 8}, self.size()), self.random.random() < 0.5

        def found(s, t, i):
            return t * (torch.searchsorted(i.double() - 4, (t.detach() * 2).round().contiguous(), right=right) % 3)

        expression = f"{x.name} * (searchsorted({edges.name} - 4, round({x.name} * 2), right={right}) % 3)"
        return self.add(expression, x.shape, found, x, edges)

    def draw_bits(self, x):
        if not x.exact:
            return None

        def scaled(s, t):
            sign, whole = t.detach().float().view(torch.int32) >> 31, t.detach().ceil().long()
            return t * (sign + ((whole << 2) >> (whole & 1))) / 8 + (t.tanh().exp2() + 1).log2()

        whole = f"cast(ceil({x.name}), i64)"
        bits = f"(bitcast(cast({x.name}, f32), i32) >> 31) + ({whole} << 2 >> ({whole} & 1))"
        return self.add(f"{x.name} * ({bits}) / 8 + log2(exp2(tanh({x.name})) + 1)", x.shape, scaled, x)

    def draw_blocks(self, x):
        """A norm of a row, and then a reduction of each of its blocks."""
        width = self.random.choice([{"": 2}, {"": 4}, {"K": 1}])
        y, shape = self.input([*x.shape, width]), [*x.shape, width]
        self.program.nonempty += [x.shape[-1], width]

        def scaled(s, t, u):
            blocks = F.rms_norm(t[..., None] + u, u.shape[-2:], eps=0.1)
            return blocks / (1 + blocks.square().sum(-1, keepdim=True))

        blocks = f"rms_norm({x.name}[..., None] + {y.name}, [-2, -1], eps=0.1)"
        return self.add(f"{blocks} / (1 + sum({blocks} ** 2, -1, keepdims=true))", shape, scaled, x, y)

    def draw_own_gradient(self, x):
        y, both = self.like(x, x.shape), self.random.random() < 0.6
        call = f"bent({x.name}, {y.name})"

        def bent(s, t, u):
            total, product = Bent.apply(t, u)
            return total - product.sin() if both else total

        return self.add(f"{call}[0]" + f" - sin({call}[1])" * both, x.shape, bent, x, y)


IRREGULAR = [name for name in vars(IrregularDrawer) if name.startswith("draw_")]
KEEPING_SHAPES = ["draw_flip", "draw_roll", "draw_shift", "draw_binary", "draw_norm", "draw_put", "draw_cumsum"]
KEEPING_SHAPES += ["draw_sliced_assignment", "draw_indexed_assignment", "draw_unary"]


def draw(random):
    """Some inputs are `mut`, and end as a value of their shape. The results are named before that."""
    kinds = random.choice([KINDS + IRREGULAR * 2, IRREGULAR + KEEPING_SHAPES, KEEPING_SHAPES])
    drawer = IrregularDrawer(random)
    program = draw_with(drawer, kinds, 5)
    program.preamble = PREAMBLE
    for x in (x for x in program.inputs if not x.bound):
        alike = [value for value in program.values if value.shape == x.shape and value is not x]
        if alike and random.random() < 0.6:
            program.updates[x.name] = random.choice([alike[-1], random.choice(alike)])
    if program.updates:
        program.results = [drawer.add(y.name, y.shape, lambda s, t: t, y, moves=True) for y in program.results]
        program.lines.append(f"{', '.join(program.updates)} = {', '.join(y.name for y in program.updates.values())}")
    return program
