"""The workloads are right, interpreted and compiled. At full size they are at the floor, wide and free of spills."""

from functools import cache

import pytest
import torch
from cases import CASES, op_of, tensors
from watching import watched

import topsc
from topsc.reports.widths import accesses

each_workload = pytest.mark.parametrize("name", CASES)
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


def moved(launches):
    return sum(launch.bytes_read + launch.bytes_written for launch in launches)


@cache
def at_full_size(name, arch="sm_90"):
    case = CASES[name]
    return op_of(name).inspect(**case.arguments(case.full, torch.bfloat16, "meta"), arch=arch)


def passes(name):
    """Each pass's launches, its floor and its place in the case's pairs of limits."""
    report, case = at_full_size(name), CASES[name]
    return zip((report.forward, report.backward), case.floors(case.full, torch.bfloat16), range(2), strict=True)


def differentiate(results, arguments, seeds):
    return torch.autograd.grad(results, [t for t in tensors(arguments) if t.requires_grad], seeds)


def assert_matches_float64(name, sizes, dtype):
    case = CASES[name]
    exact, arguments = case.arguments(sizes, torch.float64), case.arguments(sizes, dtype)
    want, got = tensors(case.reference(**exact)), tensors(op_of(name)(**arguments))
    seeds = [torch.randn(t.shape).to(dtype) for t in want]
    want += differentiate(want, exact, [seed.double() for seed in seeds])
    got += differentiate(got, arguments, seeds)
    for mine, theirs in zip(got, want, strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, dtype)
        assert (mine.double() - theirs).norm() <= TOLERANCE[dtype] * theirs.norm()
        assert (mine.double() - theirs).abs().max() <= TOLERANCE[dtype] * theirs.abs().max()


@each_workload
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_results_and_gradients_match_float64(name, dtype, interpreted):
    assert_matches_float64(name, CASES[name].small, dtype)


@each_workload
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str)
def test_compiled_kernels_match_float64_at_sizes_that_vectorise(name, dtype, compiled):
    assert_matches_float64(name, CASES[name].medium, dtype)


@each_workload
def test_inspect_counts_what_is_touched_and_large_tensors_are_loaded_once(name):
    case = CASES[name]
    arguments = case.arguments(case.small, torch.float32)
    with topsc.backend("interpret"), watched() as forward:
        results = tensors(op_of(name)(**arguments))
    seeds = [torch.randn_like(result) for result in results]
    with watched() as backward:
        differentiate(results, arguments, seeds)
    report, size = op_of(name).inspect(**arguments), case.nbytes(case.full, torch.bfloat16)
    groups = arguments | {"out": seeds}
    large = tensors([groups[key] for key in size if size[key] > 0.1 * sum(size.values())])
    for seen, launches in ((forward, report.forward), (backward, report.backward)):
        assert seen.launches == pytest.approx([moved([launch]) for launch in launches], rel=0.02)
        assert seen.times_read(large) <= case.reads


@each_workload
def test_launches_and_bytes_are_within_the_limits(name):
    case = CASES[name]
    for launches, floor, side in passes(name):
        assert len(launches) <= case.launches[side]
        assert moved(launches) <= case.traffic[side] * floor
    assert at_full_size(name).saved_bytes < 0.02 * case.floors(case.full, torch.bfloat16)[0]


@each_workload
def test_large_launches_fill_the_chip_with_wide_accesses_and_nothing_spills(name):
    for launches, floor, _ in passes(name):
        for launch in launches:
            assert launch.spills == 0
            if moved([launch]) > 0.1 * floor:
                assert launch.grid[0] >= 132
                assert {access.width for access in accesses(launch.plan, launch.asm) if access.large} == {16}


@pytest.mark.parametrize("arch", ["sm_80", "sm_100", "gfx942"])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * bool(at % 4)) for at, n in enumerate(CASES)]
)
def test_kernels_compile_for_other_chips(name, arch):
    report = at_full_size(name, arch)
    assert all(launch.asm["hsaco" if arch == "gfx942" else "cubin"] for launch in report.forward + report.backward)
