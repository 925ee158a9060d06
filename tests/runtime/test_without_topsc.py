"""A model with loaded, fused or exported ops becomes a graph or a package that runs without topsc."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from standalone import export, load
from torch import nn
from torch.testing import assert_close

import topsc

SPEC = """
op norm(x: [N, D], w: [D], eps: float = 1e-6) { return rms_norm(x, eps=eps) * w }
op centre(x: [N, D]) { return (x - mean(x, axis=0))[:min(N, 6)] / sqrt(N) }
op append(mut cache: [S, D], at: i64[N], x: [N, D]) { cache[at] = x }
op mirror(mut x: [N, D], y: [N, D]) { x += flip(y, -1) }
op join(xs: list[N, 2]) { return concat(xs, axis=1) }
op decay(mut state: [N, D], x: [N, D]) {
    state = state * 0.5 + x
    return state * x
}
"""
ROWS = torch.export.Dim("rows", min=7, max=4096)


class Plain:
    @staticmethod
    def norm(x, w):
        return F.rms_norm(x, w.shape, w, 1e-6)

    @staticmethod
    def centre(x):
        return (x - x.mean(0))[:6] / x.shape[0] ** 0.5

    @staticmethod
    def append(cache, at, x):
        cache.index_copy_(0, at, x)


class Model(nn.Module):
    def __init__(self, ops):
        super().__init__()
        torch.manual_seed(0)
        self.ops, self.linear, self.w = ops, nn.Linear(16, 16), nn.Parameter(torch.randn(16))
        self.register_buffer("cache", torch.zeros(2, 9, 16))

    def forward(self, x, at):
        y = self.ops.centre(self.ops.norm(self.linear(x), self.w))
        self.ops.append(self.cache[1], at, y.detach())
        return y, self.cache * 2


def inputs(rows):
    return torch.randn(rows, 16), torch.randperm(9)[:6]


def program_of(ops, is_dynamic=True):
    with torch.no_grad():
        return torch.export.export(Model(ops), inputs(8), dynamic_shapes=({0: ROWS}, None) if is_dynamic else None)


def kernels_in(program):
    """It has no op but PyTorch's own."""
    targets = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {getattr(target, "namespace", "aten") for target in targets} <= {"aten", "prims", "higher_order"}
    return sum("triton_kernel" in str(target) for target in targets)


def assert_like_plain(module, *rows):
    plain = Model(Plain)
    for count in rows:
        given = inputs(count)
        with torch.no_grad():
            assert_close(module(*given), plain(*given))


@pytest.fixture
def on_executor():
    import executor

    with executor.emulated(), topsc.backend("triton"):
        yield


@pytest.mark.executor
@pytest.mark.parametrize("source", ["loaded", "loaded and static", "exported", "fused"])
def test_a_decomposed_program_holds_triton_kernels_that_give_the_right_values(source, on_executor, tmp_path):
    is_dynamic = "static" not in source
    if source == "fused":
        program = topsc.fuse(program_of(Plain))
    else:
        program = program_of(
            load(export(tmp_path, SPEC, "xs=2")) if source == "exported" else topsc.loads(SPEC), is_dynamic
        )
    program = program.run_decompositions(decompose_custom_triton_ops=True)
    assert kernels_in(program) >= (1 if source == "fused" else 3)
    assert_like_plain(program.module(), 8, *[7, 300] * is_dynamic)


@pytest.mark.executor
def test_a_long_list_needs_no_table_of_addresses(on_executor):
    class Joining(nn.Module):
        def forward(self, xs):
            return join(xs)

    join, xs = topsc.loads(SPEC).join, [torch.randn(3, 2) for _ in range(20)]
    program = torch.export.export(Joining(), (xs,)).run_decompositions(decompose_custom_triton_ops=True)
    assert kernels_in(program) == 1
    assert torch.equal(program.module()(xs), torch.cat(xs, 1))


def test_by_default_an_op_stays_whole():
    targets = [str(node.target) for node in program_of(topsc.loads(SPEC)).run_decompositions().graph.nodes]
    assert targets.count("topsc.launch.default") == 2


def test_a_fused_program_keeps_its_signature_and_its_gradients_and_leaves_the_original():
    program = program_of(Plain)
    text, fused = str(program.graph), topsc.fuse(program)
    assert str(program.graph) == text and "topsc.launch" in str(fused.graph)
    assert fused.state_dict.keys() == program.state_dict.keys()
    x, at = inputs(11)
    gradients = [
        torch.autograd.grad(f(x.requires_grad_(), at)[0].square().sum(), x) for f in (fused.module(), Model(Plain))
    ]
    assert_close(*gradients)


class Glue(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, nn.BatchNorm1d(4)
        self.register_buffer("state", torch.ones(3, 4))

    def forward(self, x):
        return self.function(self, x.sin() * 2)


def without_gradients(model, x):
    with torch.no_grad():
        scale = x.abs().amax() + 1
    return x / scale + 1


def with_a_buffer(model, x):
    old = model.state * 2
    model.state.add_(x.detach())
    return (x * old).tanh()


def with_a_count(model, x):
    return (x * (x > 0).sum().item()).cos()


GLUE = {
    "a no_grad block": without_gradients,
    "a written buffer": with_a_buffer,
    "item()": with_a_count,
    "running statistics": lambda model, x: model.norm(x).relu(),
    "written rows": lambda model, x: torch.zeros(9, 4).index_copy_(0, torch.arange(3) * 2, x).exp() + 1,
    "a row for padding": lambda model, x: F.embedding(torch.arange(3), x, padding_idx=0) * 3,
}


def outcome(module, x):
    x = x.clone().requires_grad_()
    result = module(x)
    assert torch.is_grad_enabled()
    return result, *torch.autograd.grad(result.square().sum(), x), dict(module.named_buffers())


@pytest.mark.parametrize("name", GLUE)
def test_a_fused_program_has_gradients_that_its_examples_did_not_need(name):
    x = torch.randn(3, 4)
    fused = topsc.fuse(torch.export.export(Glue(GLUE[name]), (x,)))
    assert "topsc.launch" in str(fused.graph)
    with torch.enable_grad():
        assert_close(outcome(fused.module(), x), outcome(Glue(GLUE[name]), x))


def test_a_program_fused_with_dropout_draws_a_new_mask_in_its_region_at_each_call():
    x = torch.ones(16, 16, requires_grad=True)
    model = nn.Sequential(nn.ReLU(), nn.Dropout(0.5))
    fused = topsc.fuse(torch.export.export(model, (x,)), dropout=True)
    assert "aten.dropout" not in str(fused.graph)
    first, second = (fused.module()(x) for _ in range(2))
    assert first.unique().tolist() == [0, 2] and not torch.equal(first, second)
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)


def test_an_op_that_writes_has_gradients_in_a_program_that_was_exported_without_them():
    def plain(model, x):
        new = model.state * 0.5 + x
        model.state.copy_(new.detach())
        return new * x

    decay, x = topsc.loads(SPEC).decay, torch.randn(3, 4)
    program = torch.export.export(Glue(lambda model, x: decay(model.state, x)), (x,))
    assert "launch_into" in str(program.graph)
    assert_close(outcome(program.module(), x), outcome(Glue(plain), x))


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("g++") is None, reason="needs a C++ compiler")
def test_inductor_reads_a_tensor_before_the_op_that_writes_it():
    def function(x, y, w):
        old = x * 2
        mirror(x, y)
        return old + x + w

    mirror, x, y, w = topsc.loads(SPEC).mirror, torch.randn(4, 16), torch.randn(4, 16), nn.Parameter(torch.randn(16))
    assert_close(torch.compile(function, fullgraph=True)(x.clone(), y, w), 3 * x + y.flip(-1) + w)


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("g++") is None, reason="needs a C++ compiler")
@pytest.mark.parametrize("source", ["loaded", "fused"])
def test_an_aotinductor_package_runs_in_a_process_that_cannot_import_topsc(source, tmp_path):
    program = program_of(topsc.loads(SPEC)) if source == "loaded" else topsc.fuse(program_of(Plain))
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    plain, given = Model(Plain), [inputs(7), inputs(50)]
    with torch.no_grad():
        torch.save([(each, plain(*each)) for each in given], tmp_path / "cases.pt")
    code = """
import sys, torch
sys.modules["topsc"] = None
model = torch._inductor.aoti_load_package("model.pt2")
for given, want in torch.load("cases.pt"):
    torch.testing.assert_close(tuple(model(*given)), want)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.slow
@pytest.mark.executor
@pytest.mark.skipif(not (torch.__version__.startswith("2.14.") and torch.version.cuda), reason="patches torch 2.14")
@pytest.mark.parametrize("source", ["loaded", "exported"])
def test_aotinductor_launches_the_kernels_itself_and_keeps_a_clone_apart_from_what_is_written(source, tmp_path):
    from for_aotinductor import generated

    class Writing(nn.Module):
        def forward(self, x, w, cache, at):
            ops.append(cache, at, ops.centre(ops.norm(x, w)))
            ops.mirror(y := x.cos(), y.clone())
            return y

    ops = topsc.loads(SPEC) if source == "loaded" else load(export(tmp_path, SPEC, "xs=2"))
    shapes = [((8, 16), torch.bfloat16), ((16,), torch.bfloat16), ((9, 16), torch.bfloat16), ((6,), torch.int64)]
    text, launches, kernels = generated(Writing(), shapes, ({0: ROWS}, None, None, None))
    assert "proxy_executor_call_function" not in text
    by_op = {name.partition("_")[0]: arguments for name, arguments in launches.items()}
    assert by_op.keys() >= {"norm", "centre", "append", "mirror"}
    assert "arg2_1" in by_op["append"] and len(set(re.findall(r"buf\d+", by_op["mirror"]))) == 2
    assert not any(re.search(r"\b(add|mul|fma|div)[.\w]*\.f64", ptx) for ptx in kernels)
