"""Run in a process of its own by `test_c_launcher.py`: ops go through Triton's C launcher to a stub libcuda."""

import sys

import pytest
import torch
import torch.nn.functional as F
from stub_libcuda import StubGpu
from torch.testing import assert_close

import topsc

ops = topsc.loads("""
op norm(x: [N, D], w: [D], eps: float) { return rms_norm(x, eps=eps) * w }
op shifted(x: [N], by: int, scale: float) { return (arange(N) + by) * x * scale }
""")
x, w = torch.randn(5, 40, requires_grad=True), torch.randn(40, requires_grad=True)


def both_passes_give_pytorchs_values(gpu):
    for eps in (0.5, 1e-3):
        got, want = ops.norm(x, w, eps), F.rms_norm(x, w.shape, w, eps)
        assert_close((got, torch.autograd.grad(got, (x, w), x)), (want, torch.autograd.grad(want, (x, w), x)))


def wide_integers_and_floats_arrive_whole(gpu):
    ones = torch.ones(3, dtype=torch.float64)
    for by in (-(2**40) - 1, 2**31):
        assert ops.shifted(ones, by, 1 / 3).tolist() == [(n + by) * (1 / 3) for n in range(3)]


def tables_arrive(gpu):
    parts = [torch.randn(2, 1 + k % 3) for k in range(70)]
    assert torch.equal(topsc.concat(parts, 1), torch.cat(parts, 1))


def each_device_gets_its_own_binary_and_stream(gpu):
    for gpu.device in (1, 0):
        ops.shifted(torch.ones(7 + gpu.device, dtype=torch.float64), 2**31, 1.0)
    assert [(launch.device, launch.stream) for launch in gpu.launches[-2:]] == [(1, 2**40), (0, 0)]


def a_profiled_launch_has_the_same_parameters(gpu):
    out = torch.empty(5, 40)
    with torch.no_grad():
        ops.norm(x, w, 0.5, out=out)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            ops.norm(x, w, 0.5, out=out)
    assert gpu.launches[-1] == gpu.launches[-2] and "topsc::norm" in {event.name for event in profile.events()}


def the_drivers_error_reaches_the_caller(gpu):
    gpu.fails = True
    with pytest.raises(RuntimeError, match="the stub refused it"):
        ops.norm(x, w, 0.5)
    gpu.faults.clear()


if __name__ == "__main__":
    gpu = StubGpu(sys.argv[1])
    try:
        with topsc.backend("triton"):
            both_passes_give_pytorchs_values(gpu)
            wide_integers_and_floats_arrive_whole(gpu)
            tables_arrive(gpu)
            each_device_gets_its_own_binary_and_stream(gpu)
            a_profiled_launch_has_the_same_parameters(gpu)
            the_drivers_error_reaches_the_caller(gpu)
    finally:
        if gpu.faults:
            raise gpu.faults[0]
    print(len(gpu.launches), "launches")
