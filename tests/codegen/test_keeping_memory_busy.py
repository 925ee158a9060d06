"""Rows in exact chunks and pipelined loops give PyTorch's values as compiled kernels, and poor plans are named."""

import pytest
import torch
import torch.nn.functional as F

import topsc
from topsc.dsl.symbolic.sizes import size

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


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize(("width", "capacity"), [(384, 512), (768, 768), (1536, 1536)])
def test_a_row_is_taken_in_chunks_that_fit_it(kind, width, capacity, compiled):
    tiling = tilings(held(kind, 7, width).forward)[0]
    assert tiling.chunks > 1 and tiling.capacity(tiling.body.dims[-1]) == capacity


def test_a_length_that_is_not_round_keeps_one_block():
    op = topsc.loads("op f(x: [N, D]) { return softmax(x) }").f
    reports = [op.inspect(torch.empty(64, width, device="meta")) for width in (1025, 1160, 1544, 2047)]
    assert {tiling.chunks for report in reports for tiling in tilings(report.forward)} == {1}


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("rows", [1, 9, 43])
def test_a_pipelined_loop_over_rows_takes_each_once(kind, rows, compiled, monkeypatch):
    monkeypatch.setattr("topsc.codegen.schedule.blocks.Tiler._parts", lambda *_: size(2))
    (launch, *_) = held(kind, rows, 4000).backward
    assert tilings([launch])[0].depth > 1 and "cp.async" in launch.ptx


@pytest.mark.parametrize("kind", ROWS)
def test_a_pipelined_loop_sweeps_a_long_row_both_ways(kind, compiled, monkeypatch):
    monkeypatch.setattr("topsc.codegen.schedule.occupancy.pipeline_depth", lambda *_: 2)
    (launch,) = held(kind, 2, 20_000).forward
    assert "-1, -1, num_stages=2" in launch.source and "cp.async" in launch.ptx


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


def test_the_gradients_of_two_weights_share_their_sweep_of_a_wide_row(compiled):
    op = topsc.loads("op f" + ROWS["a norm"][0]).f
    shapes = (8192, 16384), (16384,), (16384,)
    (launch,) = op.inspect(*(torch.empty(shape, device="meta", requires_grad=True) for shape in shapes)).backward
    assert launch.dram_bytes <= 2 * launch.bytes_read + launch.bytes_written
    held("a norm", 5, 16384)
