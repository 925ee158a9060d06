"""Every kind of tiling gives PyTorch's values as a compiled kernel, and poor plans are named."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import topsc
from topsc.codegen import planner
from topsc.codegen.cost.target import TARGETS
from topsc.dsl.symbolic.facts import Facts
from topsc.runtime.launch.tuning import Choices

ROWS = {
    "a norm": (
        "(x: [N, D], w: [D], b: [D]) { return layer_norm(x) * w + b }",
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    ),
    "a softmax under a mask": (
        "(x: [N, D], w: [D], b: [D]) { return softmax(where(arange(D) % 5 != 2, x * w + b, -inf)) }",
        lambda x, w, b: (x * w + b).masked_fill(torch.arange(len(w)) % 5 == 2, -torch.inf).softmax(-1),
    ),
    "extremes below 0, and a sum of a weight": (
        "(x: [N, D], w: [D], b: [D]) { return x * max(-abs(x) - 1, 1)[:, None] + sum(x * 0 + w, 1)[:, None] + b }",
        lambda x, w, b: x * (-x.abs() - 1).amax(1, keepdim=True) + (x * 0 + w).sum(1, keepdim=True) + b,
    ),
}


def tilings(launches):
    return [group.tiling for launch in launches for group in launch.plan.step.groups]


def held(kind, rows, width):
    """Compares both passes with float64, and gives their launches."""
    header, reference = ROWS[kind]
    op = topsc.loads(f"op f{header}").f
    given = [torch.randn(shape, requires_grad=True) for shape in ((rows, width), (width,), (width,))]
    exact, cotangent = [x.detach().double().requires_grad_() for x in given], torch.randn(rows, width)
    got, want = op(*given), reference(*exact)
    mine = (got, *torch.autograd.grad(got, given, cotangent))
    for ours, theirs in zip(mine, (want, *torch.autograd.grad(want, exact, cotangent.double())), strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()
    return op.inspect(*given)


@contextmanager
def planning(**limits):
    with mock.patch.object(Choices, "target_for", lambda self, _: replace(self.target, **limits)):
        yield


def traits(tiling):
    """What the kernel's code depends on, but for numbers."""
    found = {
        "looped": any(map(tiling.loops, tiling.body.sweeps)),
        "shared": tiling.shared,
        "chunks": tiling.chunks > 1,
        "pipelined": tiling.depth > 1,
        "lean": tiling.lean,
        "rereads": tiling.rereads,
        "columns": tiling.body.columns,
        "rows": any(tiling.blocks[dim] > 1 for dim in tiling.body.dims if dim.outer),
    }
    return frozenset(name for name, holds in found.items() if holds)


def planned(kind, rows, width, dtype=torch.float32):
    """The traits of each pass's first launch."""
    op = topsc.loads(f"op f{ROWS[kind][0]}").f
    shapes = (rows, width), (width,), (width,)
    report = op.inspect(*(torch.empty(shape, dtype=dtype, device="meta", requires_grad=True) for shape in shapes))
    return [traits(tilings(launches)[0]) for launches in (report.forward, report.backward)]


@pytest.mark.parametrize(
    ("kind", "rows", "width", "wanted"),
    [
        ("a norm", 19, 720, ["chunks rows lean", "chunks columns pipelined", "chunks columns rows"]),
        ("a norm", 5, 9232, ["rereads chunks", "rereads", "looped pipelined", "looped columns"]),
        ("a softmax under a mask", 7, 4000, ["shared pipelined", "looped", "columns lean"]),
        ("extremes below 0, and a sum of a weight", 19, 1536, ["chunks", "chunks columns", "shared pipelined"]),
    ],
)
def test_each_kind_of_candidate_gives_the_right_values(kind, rows, width, wanted, compiled, request):
    """With --slow, every mix of traits that there is at these sizes."""
    places = {}
    for choice in range(80):
        with planning(processors=2, choice=choice):
            for found in planned(kind, rows, width):
                places.setdefault(found, choice)
    chosen = {places[min((each for each in places if each >= set(words.split())), key=len)] for words in wanted}
    for choice in set(places.values()) if request.config.getoption("--slow") else chosen:
        with planning(processors=2, choice=choice):
            held(kind, rows, width)


@pytest.mark.parametrize(
    ("width", "forward", "backward"),
    [(768, "chunks", "pipelined"), (5120, "chunks", "chunks pipelined"), (16384, "lean", "columns rereads")],
)
def test_the_model_fits_a_norms_plan_to_its_width(width, forward, backward):
    for found, words in zip(planned("a norm", 8192, width, torch.bfloat16), (forward, backward), strict=True):
        assert found >= set(words.split()) and "looped" not in found


def test_a_plan_does_not_depend_on_the_calls_before_it():
    def blocks(op, rows, width):
        report = op.inspect(torch.empty(rows, width, device="meta", requires_grad=True))
        return [(each.warps, each.chunks, each.depth, *each.blocks.values()) for each in tilings(report.forward)]

    text = "op f(x: [N, D]) { return softmax(x) }"
    used = topsc.loads(text).f
    for rows, width in [(n, d) for n in (1, 200, 5000) for d in (600, 640, 1000, 40_000, 70_000)]:
        assert blocks(used, rows, width) == blocks(topsc.loads(f"{text} # {rows} {width}").f, rows, width)


@pytest.mark.parametrize(("shape", "blocks"), [((3, 900, 64), [False, True]), ((900, 1, 64), [True, False])])
def test_a_tiles_rows_lie_along_an_axis_that_is_long_enough(shape, blocks, compiled):
    op = topsc.loads("op f(x: [B, S, D], w: [B, D]) { return softmax(x) * w[:, None] }").f
    x, w = torch.randn(shape), torch.randn(shape[::2], requires_grad=True)
    (tiling, *_) = tilings(op.inspect(x.requires_grad_(), w).backward)
    assert [tiling.blocks[dim] > 1 for dim in tiling.body.dims if dim.outer] == blocks
    got, want = (torch.autograd.grad(y.square().sum(), (x, w)) for y in (op(x, w), x.softmax(-1) * w[:, None]))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("rows", [1, 9, 43])
def test_a_pipelined_loop_over_rows_takes_each_once(kind, rows, compiled):
    with planning(processors=2):
        (launch, *_) = held(kind, rows, 4000).backward
        assert tilings([launch])[0].depth > 1 and "cp.async" in launch.ptx


def test_a_chip_without_asynchronous_copies_has_plain_loops():
    op = topsc.loads("op f" + ROWS["a norm"][0]).f
    given = [torch.empty(shape, device="meta", requires_grad=True) for shape in ((8192, 4096), (4096,), (4096,))]
    depths = [tilings(op.inspect(*given, arch=arch).backward)[0].depth for arch in ("sm_90", "sm_75", "gfx942")]
    assert depths[0] > 1 == depths[1] == depths[2]


def forward(body, *shape):
    op = topsc.loads(f"op f(x: [N, S]) {{\n    return {body}\n}}", "f.tops").f
    return op.inspect(torch.empty(shape, dtype=torch.bfloat16, device="meta")).forward[0]


@pytest.mark.parametrize(
    ("body", "shape", "limit", "warning"),
    [
        ("softmax(x)", (8192, 4096), "memory", None),
        ("softmax(x)", (4, 4096), "the launch", None),
        ("softmax(x)", (512, 1 << 20), "memory", "reads data again"),
        (
            "sum(where(arange(S)[:, None] >= arange(S), x[:, None, :], 0), -1)",
            (1024, 2048),
            "arithmetic",
            "grows faster",
        ),
    ],
)
def test_a_poor_plan_gets_a_warning_with_its_line(body, shape, limit, warning):
    launch = forward(body, *shape)
    assert launch.limit == limit
    assert [text.startswith("f.tops:2:") and warning in text for text in launch.warnings] == [True] * bool(warning)


def test_a_second_sweep_that_no_cache_can_hold_counts_in_full():
    launch = forward("softmax(x)", 132, 1 << 26)
    assert launch.dram_bytes == pytest.approx(2 * launch.bytes_read + launch.bytes_written, rel=0.01)


@pytest.mark.parametrize(("width", "times"), [(12288, 1), (16384, 2), (20000, 2)])
def test_the_gradients_of_two_weights_share_a_sweep_of_a_wide_row(width, times, compiled):
    op = topsc.loads("op f" + ROWS["a norm"][0]).f
    shapes = (8192, width), (width,), (width,)
    launch = op.inspect(*(torch.empty(shape, device="meta", requires_grad=True) for shape in shapes)).backward[0]
    assert launch.dram_bytes <= 1.02 * (2 * times + 1) * 8192 * width * 4
    held("a norm", 5, width)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [12288, 14336, 16384])
def test_no_row_of_a_wide_norm_leaves_partial_results_of_its_own(width, dtype):
    op = topsc.loads("op f(x: [N, D], r: [N, D], w: [D], b: [D]) { return x + r, layer_norm(x + r) * w + b }").f
    x, r, w, b = (meta(*shape, dtype=dtype) for shape in [(8192, width)] * 2 + [(width,)] * 2)
    assert sum(launch.bytes_written for launch in op.inspect(x, r, w, b).backward) < 1.1 * x.nbytes


def test_the_pipelines_of_one_kernel_share_its_shared_memory():
    op = topsc.loads("op f(xs: list[_, D]) { return [softmax(x) for x in xs] }").f
    (launch,) = op.inspect([meta(rows, 131072).detach() for rows in (1000, 2000, 3000)], arch="sm_80").forward
    assert launch._binary.metadata.shared <= 99 << 10


def test_rows_that_start_inside_a_word_are_not_pipelined():
    op = topsc.loads("op f(x: [N, D]) { return softmax(x) }").f
    assert [tiling.depth for tiling in tilings(op.inspect(meta(8192, 20001)).forward)] == [1]


def test_a_general_plan_takes_no_chunks_of_a_row_that_may_be_short():
    text = "op f(x: [N, 1024], w: [1024], skip: [K]) { return layer_norm(x[:, K:]) * w[K:] }"
    graph = topsc.loads(text).f.inspect(meta(4, 1024), meta(1024), meta(16)).forward_pass
    plan = planner.plan(graph.graph, Facts(graph.values, general=True), TARGETS["sm_90"])
    assert [group.tiling.chunks for launch in plan.launches for group in launch.step.groups] == [1]
