"""Exported modules, launching their kernels on a GPU by themselves."""

import pytest
import torch
from cases import CASES, CONSTANTS, file_of
from standalone import agree, export, load, words_for

import topsc

pytestmark = pytest.mark.gpu

SPEC = """
op norm(x: [N, D], w: [D]) { return rms_norm(x, eps=1e-6) * w }
op join(xs: list[N, 8]) { return concat(xs, axis=1) }
op mirror(mut x: [N, D], y: [N, D]) { x += flip(y, -1) }
"""


def norm(x, w):
    return torch.nn.functional.rms_norm(x, w.shape, w, 1e-6)


@pytest.fixture
def kernels(tmp_path):
    return load(export(tmp_path, SPEC, "N=1024", "D=256", "xs=20"))


@pytest.mark.parametrize("name", CASES)
def test_an_exported_workload_agrees_with_pytorch(name, tmp_path):
    case = CASES[name]
    given = case.arguments(
        case.medium if name not in ("concat_many", "regroup") else case.small, torch.bfloat16, "cuda"
    )
    kernels = load(export(tmp_path, file_of(name), name, *words_for(given, CONSTANTS)))
    agree(getattr(kernels, name), case.reference, **given)
    assert kernels.launched


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_an_op_trains_under_inductor_with_a_frozen_weight_or_not(kernels, mode):
    op = torch.compile(kernels.norm, fullgraph=True, mode=mode)
    for rows, is_trained in [(1024, True)] * 3 + [(1024, False), (77, True)]:
        torch.compiler.cudagraph_mark_step_begin()
        x, w = torch.randn(rows, 256, device="cuda"), torch.randn(256, device="cuda")
        agree(op, norm, x.requires_grad_(), w.requires_grad_(is_trained), tolerance=1e-4)


def test_a_cuda_graph_replays_an_op_and_a_long_list(kernels):
    xs, w = [torch.randn(5, 8, device="cuda") for _ in range(20)], torch.randn(160, device="cuda")
    kernels.norm(kernels.join(xs), w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = kernels.norm(kernels.join(xs), w)
    xs[7].normal_()
    graph.replay()
    torch.testing.assert_close(result, norm(torch.cat(xs, 1), w))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_aotinductor_package_gives_the_right_values(kernels, is_loaded, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            ops.mirror(y := ops.norm(x, w), y.clone())
            return y

    ops, w = topsc.loads(SPEC) if is_loaded else kernels, torch.randn(256, device="cuda")
    given, shapes = (torch.randn(1024, 256, device="cuda"), w), ({0: torch.export.Dim("rows", max=4096)}, None)
    program = torch.export.export(Model(), given, dynamic_shapes=shapes)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    x = torch.randn(77, 256, device="cuda")
    torch.testing.assert_close(torch._inductor.aoti_load_package(path)(x, w), norm(x, w) + norm(x, w).flip(-1))
