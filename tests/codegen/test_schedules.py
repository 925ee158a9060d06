"""Each kind of schedule, forced on tiny tensors by a shrunken target, gives PyTorch's values and compiles."""

from itertools import takewhile

import pytest
import torch
import torch.nn.functional as F
from einops import rearrange
from holding import hold, rand

import topsc
from topsc.codegen.kernel.ir import Loop, operands
from topsc.codegen.schedule.remarks import summary

LAYER_NORM = "(x: [N, D], w: [D], b: [D]) { return layer_norm(x) * w + b }"


def layer_norm(x, w, b):
    return F.layer_norm(x, w.shape, w, b)


def pieces(launches):
    return "\n".join(summary(group) for launch in launches for group in launch.plan.step.groups)


def loops(launch):
    return [each for each in launch.plan.kernel.statements() if isinstance(each, Loop)]


def test_a_short_row_stays_in_registers():
    report = hold(LAYER_NORM, layer_norm, rand(5, 13), rand(13), rand(13), compiles=True)
    assert "in registers" in pieces(report.forward)
    assert not loops(report.forward[0])


@pytest.mark.parametrize("offset_limit", [0, 2**30])
def test_a_long_row_is_swept_forwards_and_then_backwards(offset_limit):
    limits = {"row": 8, "tile": 16, "processors": 2, "offset_limit": offset_limit}
    report = hold(LAYER_NORM, layer_norm, rand(3, 150) + 5, rand(150), rand(150), compiles=True, **limits)
    assert "looping over the row" in pieces(report.forward)
    assert [loop.end is None for loop in loops(report.forward[0])] == [False, True]


@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        ("var(x, 1)", lambda x: x.var(1)),
        ("logsumexp(x, 1)", lambda x: x.logsumexp(1)),
        ("softmax(x)", lambda x: x.softmax(1)),
    ],
)
@pytest.mark.parametrize(("processors", "launches"), [(1, 1), (8, 2)])
def test_a_row_is_split_across_programs_only_to_fill_the_chip(expression, reference, processors, launches):
    x = rand(2, 301) + torch.arange(301) / 50
    body = f"(x: [N, D]) {{ return {expression} }}"
    assert len(hold(body, reference, x, compiles=True, row=8, tile=16, processors=processors).forward) == launches


def test_weight_gradients_are_summed_in_shares_and_finished_by_one_launch():
    report = hold(LAYER_NORM, layer_norm, rand(70, 6), rand(6), rand(6), row=32, tile=16, processors=3, compiles=True)
    assert len(report.backward) == 2
    assert "partial results" in pieces(report.backward[:1])
    assert not any("atomic" in launch.source for launch in report.backward)


def test_a_body_that_is_short_of_registers_loads_its_weights_in_the_loop():
    shapes = (8192, 16384), (16384,), (16384,)
    given = [torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True) for shape in shapes]
    (launch, _) = topsc.loads(f"op f{LAYER_NORM}").f.inspect(*given).backward
    before = takewhile(lambda each: not isinstance(each, Loop), launch.plan.kernel.statements())
    assert not any(x.op == "load" for each in before for root in operands(each) for x in root.walk())


def test_a_reduction_over_a_concat_combines_its_parts():
    body = "(a: [N, A], b: [N, 1]) { return softmax(concat([a, b], axis=1)) }"
    report = hold(body, lambda a, b: torch.cat([a, b], 1).softmax(1), rand(3, 16), rand(3, 1), compiles=True)
    assert len(report.forward) == 1
    assert [p.value for p in report.forward[0].plan.parameters if p.name == "BLOCK_A"] == [16]


@pytest.mark.parametrize("ways", [2, 4])
def test_an_interleaving_is_one_wide_access(ways):
    body = f"(x: [N, {ways}*D]) {{ return stack([x[:, i::{ways}] * (i + 2) for i in range({ways})], axis=1) }}"

    def reference(x):
        return torch.stack([x[:, i::ways] * (i + 2) for i in range(ways)], 1)

    report = hold(body, reference, rand(3, 5 * ways), compiles=True)
    assert report.forward[0].source.count("tl.load") == report.backward[0].source.count("tl.store") == 1


def test_interleavings_on_both_sides_of_a_transpose():
    pattern = "b c (h i) (w j) -> b (h w) (c i j)"
    body = f'(x: [B, C, H, W], p: int) {{ return rearrange(tanh(x), "{pattern}", i=p, j=p) }}'
    report = hold(body, lambda x, p: rearrange(x.tanh(), pattern, i=p, j=p), rand(2, 3, 6, 10), 2, compiles=True)
    assert report.forward[0].source.count("tl.store") == 1


@pytest.mark.parametrize(("declared", "scale"), [("", "2"), (", s: int", "s")])
def test_the_gradient_of_two_repeats_is_one_reduction(declared, scale):
    body = (
        f"(x: [H, W]{declared}) {{ return repeat_interleave(repeat_interleave(x, {scale}, axis=0), {scale}, axis=1) }}"
    )

    def reference(x, s=2):
        return x.repeat_interleave(s, 0).repeat_interleave(s, 1)

    assert len(hold(body, reference, rand(5, 6), *[3] * bool(declared)).backward) == 1


def test_many_pieces_share_a_body_through_a_table():
    xs = [rand(3, 1 + at % 3) for at in range(7)]
    body = "(xs: list[B, _]) { return tanh(concat(xs, axis=1)) }"
    report = hold(body, lambda xs: torch.cat(xs, 1).tanh(), xs, compiles=True, branches=2)
    assert "table_ptr" in report.forward[0].source
    assert report.forward[0].source.count("tl.store") == 1


def test_with_no_budget_for_cuts_a_select_guards_its_loads():
    body = "(a: [N, A], b: [N, B]) { return flip(concat([a, exp(b)], axis=1), 1)[:, 1:] }"
    report = hold(body, lambda a, b: torch.cat([a, b.exp()], 1).flip(1)[:, 1:], rand(3, 5), rand(3, 4), pieces=0)
    assert "tl.where" in report.forward[0].source


def test_a_long_chain_is_cut_into_launches_of_bounded_length():
    def reference(x, w):
        for _ in range(150):
            x = (x * w).tanh() + x * 0.5
        return x

    body = "(x: [N, D], w: [D]) {" + "x = tanh(x * w) + x * 0.5;" * 150 + "return x }"
    report = hold(body, reference, rand(2, 3), rand(3))
    assert len(report.backward) > 2
    assert max(launch.source.count("\n") for launch in report.backward) < 2000


def test_shifted_reads_share_their_running_totals():
    body = "(x: [S, D], w: [3, D]) { p = pad(x, 2, 0, axis=0); return silu(p[:S] * w[0] + p[1:-1] * w[1] + x * w[2]) }"

    def reference(x, w):
        p = F.pad(x, (0, 0, 2, 0))
        return F.silu(p[:-2] * w[0] + p[1:-1] * w[1] + x * w[2])

    hold(body, reference, rand(41, 6), rand(3, 6), row=4, tile=16, processors=3)


@pytest.mark.parametrize("channels", [(4, 4), (5, 3)])
def test_groups_that_meet_or_straddle_a_join(channels):
    body = """(a: [B, A, W], b: [B, C, W], G: int) {
        joined = concat([a, b], axis=1)
        return reshape(layer_norm(reshape(joined, [B, G, -1])), shape(joined))
    }"""
    a, b = (rand(2, count, 5) for count in channels)
    assert len(hold(body, lambda a, b, g: F.group_norm(torch.cat([a, b], 1), g), a, b, 4).backward) <= 2


def test_sweeps_that_share_a_loop_share_one_tiles_room():
    """Each block alone would fit. Together they would give a thread thousands of elements, which never compiles."""
    op = topsc.loads("op f(x: [B, S, D]) { return var(x, 2), var(x, [0, 2]), mean(x, [0, 2]), logsumexp(x, 1) }").f
    for launch in op.inspect(torch.empty(2, 3, 8, device="meta", requires_grad=True)).forward:
        assert launch.spills == 0 and len(launch.ptx) < 200_000
