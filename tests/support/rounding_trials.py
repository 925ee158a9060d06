"""Holds one random program against PyTorch in the same dtype, on values that provoke rounding.

Its arithmetic is that which PyTorch rounds correctly, and each result ends in a step, so every bit must agree.
"""

from typing import ClassVar

import torch
from random_programs import KINDS, ONE, SYMBOLS, Drawer, draw_with, number, numbers, with_axis
from trials import TARGETS
from watching import laid_out, shrunk

import topsc

SIZES = [1, 2, 3, 4, 5, 8, 8, 16, 16, 17, 32, 64]
ARITHMETIC = [kind for kind in KINDS if kind not in ("draw_reduce", "draw_norm")]
ARITHMETIC += ["draw_unary"] * 6 + ["draw_binary"] * 6 + ["draw_extreme"] * 4

STEPS = {
    "floor({0})": lambda x, axis: x.floor(),
    "floor({0} + 0.5)": lambda x, axis: (x + 0.5).floor(),
    "{0} * floor({0})": lambda x, axis: x * x.floor(),
    "{0} - floor({0})": lambda x, axis: x - x.floor(),
    "where({0} >= 1, {0}, 0)": lambda x, axis: torch.where(x >= 1, x, 0),
    "sign({0} - 2)": lambda x, axis: (x - 2).sign(),
    "maximum({0}, 1)": lambda x, axis: torch.maximum(x, torch.ones((), dtype=x.dtype)),
    "max({0}, {1}, keepdims=true)": lambda x, axis: x.amax(axis, keepdim=True),
    "{0} - min({0}, {1}, keepdims=true)": lambda x, axis: x - x.amin(axis, keepdim=True),
    "floor(sum(softmax({0}, {1}), {1}, keepdims=true) + 0.5)": lambda x, axis: (
        x.softmax(axis).sum(axis, keepdim=True) + 0.5
    ).floor(),
}
SHIFTED = {
    "softmax({0}, {1})": torch.softmax,
    "log_softmax({0}, {1})": torch.log_softmax,
}
"""These keep the fast forms, so they need only be finite where PyTorch's are."""


class RoundingDrawer(Drawer):
    unary: ClassVar = {
        "-{}": torch.neg,
        "{} * 10": lambda x: x * 10,
        "{} * 0.3": lambda x: x * 0.3,
        "{} * 0.1 + 0.5": lambda x: x * 0.1 + 0.5,
        "{} / 41": lambda x: x / 41,
        "{} / 7 * 7": lambda x: x / 7 * 7,
        "{} // 0.3": lambda x: x.detach() // 0.3,
        "clamp({}, -1e4, 1e4) % 0.1": lambda x: x.clamp(-1e4, 1e4) % 0.1,
        "relu({})": torch.relu,
    }
    binary: ClassVar = {
        "{} + {}": torch.add,
        "{} * {}": torch.mul,
        "{} / {}": torch.div,
        "{0} * {1} / {1}": lambda a, b: a * b / b,
        "{} * 0.3 - {} * 0.3": lambda a, b: a * 0.3 - b * 0.3,
        "where({0} > {1}, {0} * 0.3, {1} * 0.3)": lambda a, b: torch.where(a > b, a * 0.3, b * 0.3),
    }

    def draw_extreme(self, x):
        axis, name = self.axis(x), self.random.choice(["max", "min"])
        self.program.nonempty.append(x.shape[axis])
        extreme = getattr(torch, f"a{name}")
        expression = f"{x.name} - {name}({x.name}, {axis}, keepdims=true)"
        return self.add(expression, x.shape, lambda s, t: t - extreme(t, axis, keepdim=True), x)

    def ending(self, x):
        form, function = self.random.choice([*STEPS.items(), *SHIFTED.items()])
        axis = self.axis(x)
        self.program.nonempty.append(x.shape[axis])
        shape = with_axis(x.shape, axis, ONE) if form.startswith(("max(", "floor(sum")) else x.shape
        result = self.add(form.format(x.name, axis), shape, lambda s, t: function(t, axis), x)
        is_copy = form.startswith("max(") and x.shape[axis] == ONE  # the greatest of one element is no step
        result.exact = form in STEPS and not is_copy
        return result


def provoking(shape, dtype, random, masks):
    """Whole numbers, multiples that divide evenly, or tenths that are ties. `masks` puts in the lowest float."""
    whole = torch.randint(1, 13, shape).to(dtype) * (1 - 2 * (torch.rand(shape) < 0.2))
    values = random.choice([whole, whole * 41, (whole + 0.5) / 10, torch.full(shape, 41, dtype=dtype)])
    if masks and random.random() < 0.7:
        hidden = torch.rand([random.choice([size, 1]) for size in shape]) < 0.7
        values = values.masked_fill(hidden, torch.finfo(dtype).min)
    return values


def rounding_trial(random, log=print):
    """Whether the program had sizes small enough to run. `log` gets what is needed to read a failure."""
    torch.manual_seed(random.randrange(2**31))
    drawer = RoundingDrawer(random)
    program = draw_with(drawer, ARITHMETIC, 6)
    program.results = [drawer.ending(value) for value in program.results]
    dtype, limits = random.choice([torch.float32] * 4 + [torch.float64]), random.choice([{}] * 4 + TARGETS)
    candidates = ({symbol: random.choice(SIZES) for symbol in SYMBOLS} for _ in range(40))
    sizes = next((sizes for sizes in candidates if program.fits(sizes, 3000 if limits else 30000)), None)
    if sizes is None:
        return False
    masks = random.random() < 0.3
    log(f"{program.text}{dtype} {limits} {sizes} masks={masks}")
    tensors = {}
    for value in program.inputs:
        shape = numbers(value.shape, sizes)
        if value.bound:
            tensors[value.name] = torch.randint(number(value.bound, sizes), shape)
        else:
            tensors[value.name] = laid_out(provoking(shape, dtype, random, masks), random).requires_grad_()
    with shrunk(**limits):
        got, want = topsc.loads(program.text).drawn(**tensors, **sizes), program.evaluate(tensors, sizes)
        got = list(got) if isinstance(got, tuple) else [got]
        for value, mine, theirs in zip(program.results, got, want, strict=True):
            if value.exact:
                torch.testing.assert_close(mine, theirs, rtol=0, atol=0, equal_nan=True)
            else:
                assert mine[theirs.isfinite()].isfinite().all()
        # Where a value on the way overflows, the order of a gradient's products decides where the NaNs lie.
        steps = [at for at, value in enumerate(program.results) if value.exact and want[at].requires_grad]
        if steps and not masks:
            leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
            seeds = [torch.randn_like(want[at]) for at in steps]
            mine, theirs = (
                torch.autograd.grad([results[at] for at in steps], leaves, seeds, materialize_grads=True)
                for results in (got, want)
            )
            if all(tensor.isfinite().all() for tensor in (*want, *theirs)):
                scale = max(1.0, *(float(grad.abs().max()) for grad in theirs if grad.numel()))
                torch.testing.assert_close(mine, theirs, rtol=0, atol=2e-3 * scale)
    return True
