"""The workloads and random programs, exported, against PyTorch: at the sizes that they are tuned for and at others."""

import random

import pytest
import torch
from cases import CASES, CONSTANTS, file_of, tensors
from random_programs import SYMBOLS, draw, number, numbers
from standalone import agree, exported, spaced, without_gaps, words_for
from torch.utils._pytree import tree_map_only

QUICK = {"concat2", "swiglu", "add_rms_norm", "rope_positions", "split_sizes", "channel_shuffle"}
NAMES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
SEEDS = [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 300))]


def tuned_small(name):
    return file_of(name), name, *words_for(CASES[name].arguments(CASES[name].small, torch.float32), CONSTANTS)


def tuned_for_production(name):
    case = CASES[name]
    small, full = (case.arguments(sizes, torch.float32, "meta") for sizes in (case.small, case.full))
    if lengths(small) != lengths(full):
        pytest.skip("its lists have other lengths in production")
    return file_of(name), name, *words_for(full, CONSTANTS)


def lengths(arguments):
    return [value if name == "order" else len(value) for name, value in arguments.items() if isinstance(value, list)]


@pytest.mark.parametrize("name", NAMES)
@exported(tuned_small)
def test_an_exported_workload_agrees_with_pytorch(kernels, name):
    case, op = CASES[name], getattr(kernels, name)
    for dtype in (torch.float32, torch.bfloat16):
        results = agree(op, case.reference, **without_gaps(case.arguments(case.small, dtype)))
        assert {result.dtype for result in tensors(results)} == {dtype}
    assert "general" not in kernels.launched[0]
    odd = tree_map_only(torch.Tensor, spaced, case.arguments(case.small, torch.float32))
    for tensor in tensors(odd):
        tensor.requires_grad_(tensor.is_floating_point())
    agree(op, case.reference, **odd)
    if len(tensors(results)) > 1:
        agree(op, case.reference, used=[1], **odd)


@pytest.mark.parametrize("name", NAMES)
@exported(tuned_for_production)
def test_a_workload_tuned_for_production_sizes_serves_small_ones(kernels, name):
    case = CASES[name]
    agree(getattr(kernels, name), case.reference, **case.arguments(case.small, torch.float16))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@exported(tuned_small)
def test_each_gradient_of_a_workload_is_right_alone(kernels, name):
    case = CASES[name]
    for lay_out in (without_gaps, lambda given: tree_map_only(torch.Tensor, spaced, given)):
        given = lay_out(case.arguments(case.small, torch.float32))
        able = [tensor for tensor in tensors(given) if tensor.requires_grad]
        for wanted in [*able[:2], *able[2:][-3:]]:
            for tensor in able:
                tensor.requires_grad_(tensor is wanted)
            agree(getattr(kernels, name), case.reference, **given)


def drawn(seed):
    """A program, and up to three choices of its sizes."""
    source = random.Random(seed)
    program = draw(source)
    choices = ({symbol: source.choice([0, 1, 1, 2, 2, 3, 4, 5, 8, 9, 16]) for symbol in SYMBOLS} for _ in range(99))
    return program, [sizes for sizes in choices if program.fits(sizes, 1000)][:3]


def tuned_for_the_first_sizes(seed):
    program, choices = drawn(seed)
    return program.text, *(f"{symbol}={size}" for sizes in choices[:1] for symbol, size in sizes.items())


@pytest.mark.parametrize("seed", SEEDS)
@exported(tuned_for_the_first_sizes)
def test_an_exported_random_program_agrees_with_pytorch(kernels, seed):
    program, choices = drawn(seed)
    torch.manual_seed(seed)
    for turn, sizes in enumerate([*choices, *choices[:1]]):
        given = {}
        for value in program.inputs:
            shape, bound = numbers(value.shape, sizes), value.bound and number(value.bound, sizes)
            tensor = torch.randint(-bound, bound, shape) if bound else torch.randn(shape)
            tensor.requires_grad_(not bound and (not turn or torch.rand(()).item() < 0.6))
            given[value.name] = spaced(tensor) if turn == 2 else tensor
        agree(
            lambda sizes=sizes, **given: kernels.drawn(**given, **sizes),
            lambda sizes=sizes, **given: program.evaluate(given, sizes),
            used=[0] if turn else None,
            tolerance=3e-4,
            **given,
        )
