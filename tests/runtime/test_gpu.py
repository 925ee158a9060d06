"""What only a real GPU can show: streams, CUDA graphs, a second device and device assertions."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import topsc

pytestmark = pytest.mark.gpu

norm = topsc.loads("op norm(x: [N, D], w: [D]) { return rms_norm(x) * w }").norm


def test_both_passes_run_on_a_side_stream_without_synchronising():
    x, w = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((64, 1000), (1000,)))
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            try:
                got = torch.autograd.grad(norm(x, w), (x, w), x)
                joined = topsc.concat(x.detach().clone().split(10, 1), 1)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert_close(got, torch.autograd.grad(F.rms_norm(x, w.shape, w, 1e-6), (x, w), x), rtol=1e-4, atol=1e-4)
    assert torch.equal(joined, x)


def test_a_cuda_graph_replays_a_launch_with_tables():
    xs = [torch.zeros(4, 1 + k % 5, device="cuda") for k in range(100)]
    topsc.concat(xs, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        joined = topsc.concat([x + 1 for x in xs], 1)
    for _ in range(12):
        topsc.concat([x.normal_().clone() for x in xs], 1)
        graph.replay()
        assert torch.equal(joined, torch.cat(xs, 1) + 1)


def copies_during(work):
    """The profiler must have seen the device at all."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    if not names:
        pytest.skip("the profiler cannot trace this GPU")
    return [name for name in names if "HtoD" in name]


def test_a_replay_copies_no_table_from_the_host():
    xs = [torch.randn(4, 1 + k % 5, device="cuda") for k in range(100)]
    topsc.concat(xs, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.full((4096,), -1, device="cuda")  # each replay writes where the graph's pool would put a table
        joined = topsc.concat([x + 1 for x in xs], 1)
    graph.replay()
    assert torch.equal(joined, torch.cat(xs, 1) + 1)
    assert copies_during(graph.replay) == []


def test_inductors_graphs_replay_a_launch_with_tables():
    code = """
import torch, topsc
join = torch.compile(lambda xs: topsc.concat([x + 1 for x in xs], 1), mode="reduce-overhead")
for _ in range(5):
    xs = [torch.randn(4, 1 + k % 5, device="cuda") for k in range(20)]
    assert torch.equal(join(xs), torch.cat(xs, 1) + 1)
"""
    # In a new process, Inductor's warm-up is the first call, so it is the one that sets memory aside.
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_tensors_on_a_second_gpu_run_there():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, w = torch.randn(4, 8, device="cuda:1"), torch.randn(8, device="cuda:1")
    with torch.cuda.device(0):
        assert_close(norm(x, w), F.rms_norm(x, w.shape, w, 1e-6))
        with pytest.raises(topsc.ShapeError, match="w is on cuda:0, but x is on cuda:1"):
            norm(x, w.to("cuda:0"))


def test_an_index_out_of_range_is_a_device_assertion():
    code = """
import torch, topsc
op = topsc.loads("op f(x: [N], i: i64[M]) { return take(x, i) }").f
op(torch.ones(4, device="cuda"), torch.tensor([4], device="cuda"))
torch.cuda.synchronize()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode and "assert" in done.stderr.lower()
