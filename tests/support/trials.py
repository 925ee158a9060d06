"""Holds one random program against float64 PyTorch, at several sizes, dtypes, layouts and targets."""

import functools
from contextlib import ExitStack
from unittest import mock

import torch
from random_programs import SYMBOLS, draw, number, numbers
from reloading import bind, run_printed
from watching import laid_out, shrunk, watched

import topsc
from topsc.codegen import planner
from topsc.dsl.rewrite.rewrites import simplify
from topsc.dsl.symbolic.facts import Facts

SIZES = [0, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 7, 8, 8, 9, 15, 16, 17, 31, 33]
TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}
TARGETS = [
    {},
    {},
    {"tile": 16, "row": 8, "processors": 3},
    {"tile": 16, "row": 2, "processors": 40, "branches": 1},
    {"tile": 32, "row": 32, "processors": 2, "branches": 2, "offset_limit": 0},
    {"tile": 64, "pieces": 0},
    {"tile": 32, "row": 16, "pieces": 3},
    {"tile": 16, "processors": 1, "choice": 3},
    {"tile": 16, "row": 16, "processors": 1, "choice": -2},
]


def assert_near(got, want, dtype, scale=1.0):
    assert got.shape == want.shape
    assert got.dtype == dtype
    if want.numel():
        error = (got.detach().double() - want.detach()).abs().max()
        assert error <= TOLERANCE[dtype] * max(scale, want.detach().abs().max()), f"off by {error:.2e}"


def arguments(program, sizes, dtype, random):
    generator = torch.Generator().manual_seed(random.randrange(2**31))
    tensors = {}
    for value in program.inputs:
        shape = numbers(value.shape, sizes)
        if value.bound:
            bound = number(value.bound, sizes)
            if value.make:
                tensors[value.name] = value.make(shape, bound, generator)
            else:
                tensors[value.name] = laid_out(torch.randint(-bound, bound, shape, generator=generator), random)
        else:
            tensor = laid_out(torch.randn(shape, dtype=torch.float64, generator=generator).to(dtype), random)
            if value.name in program.updates:
                tensors[value.name] = tensor.contiguous() if 0 in tensor.stride() else tensor
            else:
                tensors[value.name] = tensor.requires_grad_(random.random() < 0.8)
    return tensors


def compare(program, op, sizes, dtype, random, counts, backend="interpret"):
    tensors = arguments(program, sizes, dtype, random)
    exact = {
        n: t.detach().to(torch.float64, copy=True).requires_grad_(t.requires_grad) if t.is_floating_point() else t
        for n, t in tensors.items()
    }
    want = program.evaluate(exact, sizes)
    watching = functools.partial(watched, overwrites=bool(program.preamble))
    with topsc.backend(backend), watching() as seen:
        got = op(**tensors, **sizes)
    got = list(got) if isinstance(got, tuple) else [got]
    changed = [tensors[name] for name in program.updates]
    for value, mine, theirs in zip([*program.results, *program.updates.values()], got + changed, want, strict=True):
        assert torch.equal(mine, theirs.to(dtype)) if value.exact else assert_near(mine, theirs, dtype) is None
    indexed = program.preamble or any(value.bound for value in program.inputs)
    if counts and not indexed:  # else what is read depends on the indices
        planned = [launch.bytes_read + launch.bytes_written for launch in op.inspect(**tensors, **sizes).forward]
        assert seen.launches == planned, f"touched {seen.launches} bytes, but inspect says {planned}"
    used = [
        at for at, result in enumerate(want[: len(got)]) if result.requires_grad and (not at or random.random() < 0.7)
    ]
    if not used:
        return tensors
    seeds = [laid_out(torch.randn(want[at].shape).to(dtype), random) for at in used]
    names = [name for name, tensor in tensors.items() if tensor.requires_grad]
    options = {"allow_unused": True, "materialize_grads": True}
    wanted = torch.autograd.grad(
        [want[at] for at in used], [exact[n] for n in names], [s.double() for s in seeds], **options
    )
    with watching():
        grads = torch.autograd.grad([got[at] for at in used], [tensors[n] for n in names], seeds, **options)
    # Backward may read a rounded result, so its error scales with the largest gradient.
    scale = max([1.0, *(float(grad.abs().max()) for grad in wanted if grad.numel())])
    for mine, theirs in zip(grads, wanted, strict=True):
        assert_near(mine, theirs, dtype, scale)
    return tensors


def check_printing(program, op, tensors, sizes):
    """The rewritten graph, printed and loaded again, still gives PyTorch's values."""
    wide = {
        name: tensor.detach().double() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()
    }
    graph, inputs, values = bind(op.spec, wide | sizes)
    want = [result.clone() for result in program.evaluate(wide, sizes)]
    got = run_printed(simplify(graph), inputs, values)
    for mine, theirs in zip(got, want, strict=True):
        assert_near(mine, theirs, torch.float64)


def trial(random, compile_share=0.0, log=print, draw=draw):
    """Whether the program had sizes small enough to run. `log` gets what is needed to read a failure."""
    torch.manual_seed(0)
    program = draw(random)
    dtype = random.choice([torch.float64] * 4 + [torch.float32] * 2 + [torch.bfloat16, torch.float16])
    limits, general = random.choice(TARGETS), random.random() < 0.1
    compiles = random.random() < compile_share
    log(f"{program.text}{dtype} {limits} general={general}")
    with ExitStack() as stack:
        stack.enter_context(shrunk(**limits))
        if general:
            plan = planner.plan
            unguarded = lambda graph, facts, *rest: plan(graph, Facts(facts.values, general=True), *rest)  # noqa: E731
            stack.enter_context(mock.patch.object(planner, "plan", unguarded))
        op = topsc.loads(program.text).drawn
        candidates = (
            {symbol: random.choice(SIZES[: random.choice([8, 14, 20])]) for symbol in SYMBOLS} for _ in range(40)
        )
        fitting = [sizes for sizes in candidates if program.fits(sizes, 1500 if limits else 6000)]
        for sizes in fitting[:3]:
            log(sizes)
            # `inspect` never reports a general plan, which does not know that a loop is empty.
            tensors = compare(program, op, sizes, dtype, random, counts=not general or all(sizes.values()))
        if fitting and program.preamble:
            compare(program, op, sizes, dtype, random, False, "torch")
        if fitting and all(sizes.values()):  # a printed op solves its sizes, which an empty axis does not allow
            check_printing(program, op, tensors, sizes)
        if compiles and fitting:
            report = op.inspect(**tensors, **sizes)
            assert all(launch.ptx for launch in report.forward + report.backward)
    return bool(fitting)
