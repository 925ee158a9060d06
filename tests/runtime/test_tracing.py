"""Generated kernels under `torch.library`'s checks, `torch.compile` and `torch.export`."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import topsc

pytestmark = pytest.mark.usefixtures("interpreted")

SPEC = """
op block(x: [B, 2*H], w: [H], extra: [B, _], eps: float = 1e-6) {
    g, u = split(x, axis=1)
    y = rms_norm(silu(g) * u, eps=eps) * w
    return concat([y, extra], axis=1), view(x[:, ::2]), argmax(x, 1)
}
op add(a: [B, D], b: [B, D]) { return a + b }
op heads(x: [B, H * D], H: int) { return transpose(reshape(x, [B, H, D]), 0, 1), shape(x) }
op drop(x: [N]) { return dropout(x, 0.5) }
"""
ops = topsc.loads(SPEC)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def reference(x, w, extra, eps=1e-6):
    g, u = x.chunk(2, 1)
    return torch.cat([F.rms_norm(F.silu(g) * u, w.shape, w, eps), extra], 1), x[:, ::2], x.argmax(1)


def inputs(batch=3, width=128):
    return tuple(torch.randn(shape, requires_grad=True) for shape in ((batch, 2 * width), (width,), (batch, 5)))


def both_passes(function, arguments):
    results = function(*arguments)
    loss = sum(result.sin().sum() for result in results if result.is_floating_point())
    return tuple(results), torch.autograd.grad(loss, arguments)


def assert_like_reference(function, arguments, reference=reference):
    assert_close(both_passes(function, arguments), both_passes(reference, arguments), rtol=1e-4, atol=1e-4)


def test_the_library_op_passes_opcheck():
    report = torch.library.opcheck(torch.ops.topsc.launch.default, ops.block.library_args(*inputs(width=4)))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor"])
def test_one_dynamic_graph_serves_all_sizes(compiler):
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(lambda *xs: ops.block(*xs, eps=0.25), backend=counter, fullgraph=True, dynamic=True)
    assert_like_reference(compiled, inputs(), lambda *xs: reference(*xs, eps=0.25))
    frames = counter.frame_count
    assert_like_reference(compiled, inputs(7, 10), lambda *xs: reference(*xs, eps=0.25))
    assert counter.frame_count == frames


def test_an_ops_conditions_guard_the_compiled_graph():
    compiled = torch.compile(ops.heads, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch, heads in ((5, 3), (7, 2)):
        x = torch.randn(batch, 12)
        got, shape = compiled(x, H=heads)
        assert_close(got, x.view(batch, heads, -1).transpose(0, 1))
        assert shape.tolist() == [batch, 12]
    with pytest.raises(Exception, match="ShapeError"):
        compiled(torch.randn(5, 13), H=3)


def test_ready_made_ops_shared_gradients_and_dropout_compile_whole():
    def model(a, b, concat=topsc.concat, split=topsc.split, add=ops.add):
        return split(concat([add(a, b), a], 1), [1, 2 * a.shape[1] - 1], 1)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in ((2, 3), (4, 6)):
        arguments = tuple(torch.randn(shape, requires_grad=True) for _ in range(2))
        assert_like_reference(compiled, arguments, lambda a, b: model(a, b, torch.cat, torch.split, torch.add))
    x, drop = torch.ones(64, requires_grad=True), torch.compile(ops.drop, backend="aot_eager", fullgraph=True)
    first = drop(x)
    assert not torch.equal(first, drop(x))
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_sizes_in_a_tensor_break_the_graph_and_run_eagerly():
    compiled, x = torch.compile(lambda x, sizes: topsc.split(x + 1, sizes), backend="aot_eager"), torch.randn(5)
    for sizes in ([2, 3], [4, 1]):
        assert_close(compiled(x, torch.tensor(sizes)), (x + 1).split(sizes))


def test_channels_last_results_keep_their_layout_under_inductor():
    compiled = torch.compile(lambda a, b: topsc.depth_concat([2 * a, b]) + 1, fullgraph=True, dynamic=True)
    a, b = (torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last) for _ in range(2))
    assert_close(compiled(a, b), torch.cat([2 * a, b], 1) + 1, check_stride=True)


def test_a_compiled_function_follows_the_backend(driver):
    compiled, a = torch.compile(ops.add, backend="aot_eager", fullgraph=True), torch.ones(2, 2)
    for name, launches in (("torch", 0), ("triton", 1), ("torch", 1)):
        with topsc.backend(name):
            assert_close(compiled(a, a), 2 * a)
        assert len(driver.launches) == launches


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_out_writes_into_a_cache_under_compile(compiler):
    def step(cache, a, b):
        ops.add(a, b, out=cache[:, 1])

    cache, a, b = torch.zeros(2, 3, 4), torch.randn(2, 4), torch.randn(2, 4)
    torch.compile(step, backend=compiler, fullgraph=True)(cache, a, b)
    assert_close(cache, F.pad((a + b)[:, None], (0, 0, 1, 1)))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_tracing_real_tensors_records_the_launch_after_a_cached_call(pre_dispatch):
    a, b = torch.randn(2, 2, 3)
    ops.add(a, a)
    assert_close(make_fx(lambda a, b: ops.add(a, b), pre_dispatch=pre_dispatch)(a, a.clone())(a, b), a + b)


def test_eager_calls_do_not_go_through_the_dispatcher():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ops.add(torch.ones(2, 2), torch.ones(2, 2))
    names = {event.name for event in profile.events()}
    assert "topsc::launch" not in names and any(name.startswith("topsc::add") for name in names)


class Block(torch.nn.Module):
    def forward(self, x, w, extra):
        return ops.block(x, w, extra)


def exported(strict=False):
    batch = torch.export.Dim("batch")
    return torch.export.export(Block(), inputs(), dynamic_shapes=({0: batch}, None, {0: batch}), strict=strict)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_other_batches_and_has_gradients(strict):
    program = exported(strict)
    assert torch.ops.topsc.launch.default in [node.target for node in program.graph.nodes]
    assert_like_reference(program.module(), inputs(6))


def test_an_exported_program_runs_in_another_process(tmp_path):
    arguments = inputs(6)
    torch.export.save(exported(), tmp_path / "block.pt2")
    torch.save((arguments, both_passes(reference, arguments)), tmp_path / "data.pt")
    code = f"""
import torch, topsc
ops = topsc.loads({SPEC!r})
arguments, (results, gradients) = torch.load("data.pt")
got = torch.export.load("block.pt2").module()(*arguments)
got = got, torch.autograd.grad(got[0].sin().sum() + got[1].sin().sum(), arguments)
torch.testing.assert_close(got, (results, gradients), rtol=1e-4, atol=1e-4)

# Here topsc.concat is also imported for the first time, while Dynamo traces.
twice = torch.compile(lambda x: topsc.concat([x, x]), backend="eager", fullgraph=True)
assert twice(torch.arange(2)).tolist() == [0, 1, 0, 1]
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused():
    with pytest.raises(NotImplementedError, match=r"torch\.export"):
        torch.jit.trace(lambda a: ops.add(a, a), torch.ones(2, 2))


def test_a_saved_program_that_uses_a_ready_made_op_needs_only_topsc(tmp_path):
    class Joins(torch.nn.Module):
        def forward(self, x):
            return topsc.concat([x, 2 * x], 0)

    torch.export.save(torch.export.export(Joins(), (torch.ones(2),)), tmp_path / "joins.pt2")
    code = """
import torch, topsc
topsc.loads("op f(x: [N]) { return x }")
assert torch.export.load("joins.pt2").module()(torch.ones(2)).tolist() == [1, 1, 2, 2]
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
