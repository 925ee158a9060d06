"""What plans promise beyond the workloads: few variants, short code, cheap indices and a full chip."""

import re

import pytest
import torch
from cases import CASES, op_of
from workloads import changing_calls

import topsc
from topsc.bench.compiling import variants
from topsc.reports.widths import accesses


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)


def op(body):
    return topsc.loads(f"op f{body}").f


def launches(report):
    return report.forward + report.backward


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * bool(at % 4 != 1)) for at, n in enumerate(CASES)]
)
def test_200_sizes_make_at_most_three_variants_of_a_kernel(name):
    assert variants(op_of(name), changing_calls(name), "sm_90")["kernels"] <= 3


def test_new_split_sizes_and_a_new_eps_keep_the_kernels():
    split = op("(x: [N, D], sizes: ints, eps: float) { return split(x + eps, sizes, axis=1) }")
    calls = [(meta(512, 4096), [8 * n, 1024, 3072 - 8 * n], 1 / n) for n in range(1, 200)]
    assert variants(split, calls, "sm_90")["kernels"] == 1


def test_a_new_size_that_keeps_the_guards_keeps_the_plan():
    calls = [(meta(4, tokens, 8192),) for tokens in range(2, 200)]
    assert variants(op_of("swiglu"), calls, "sm_90")["plans"] == 1


def test_the_launch_that_finishes_a_total_does_not_follow_the_batch():
    loss = op("(x: [N, D], y: [N, D]) { return mean((x - y) ** 2) }")
    assert variants(loss, [(meta(n, 1024), meta(n, 1024)) for n in range(100, 3000, 37)], "sm_90")["plans"] == 1


def test_a_very_long_body_gives_each_thread_fewer_elements():
    report = op("(x: [N], w: [N]) {" + "x = tanh(x) * w + x;" * 60 + "return x }").inspect(meta(2**20), meta(2**20))
    assert report.backward[0].grid[0] >= 2**20 // 256


def test_the_code_for_512_inputs_is_no_longer_than_for_64():
    def source(count):
        (launch,) = op_of("concat_many").inspect([meta(4096, 16 * (1 + at % 4)) for at in range(count)]).forward
        return launch.source

    assert len(source(512)) <= len(source(64))


@pytest.mark.parametrize("name", CASES)
def test_no_lane_is_divided_and_offsets_are_32_bits(name):
    case = CASES[name]
    for launch in launches(op_of(name).inspect(**case.arguments(case.full, torch.bfloat16, "meta"))):
        assert "tl.program_id(0).to(tl.int64)" not in launch.source
        for body in launch.source.split("@triton.jit"):
            # A lane's index is added bare to the pointers, as in `x_ptr + rows[:, None] + d`.
            lanes = set(re.findall(r"None\] \+ (\w+)[,)]", body))
            assert not [lane for lane in lanes if re.search(rf"\b{lane}\b[^,=\n]* (//|%) ", body)]


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("(x: [N]) { return sum(x * x) }", (2**26,)),
        ("(x: [N, D]) { return softmax(x) }", (1, 2**25)),
        ("(x: [N, D]) { return mean(x, 0) }", (2**22, 8)),
        ("(x: [N, D]) { return layer_norm(x, 0) }", (8192, 1024)),
    ],
)
def test_one_long_row_or_a_tall_thin_matrix_fills_the_chip(body, shape):
    report = op(body).inspect(x := meta(*shape))
    assert len(report.forward) <= 2
    large = [launch for launch in launches(report) if launch.bytes_read + launch.bytes_written > x.nbytes / 10]
    assert min(launch.grid[0] for launch in large) >= 132


KINDS = {
    "layer norm of short rows": (
        "(x: [N, D], w: [D], b: [D]) { return layer_norm(x) * w + b }",
        [(16384, 768), (768,), (768,)],
        2,
    ),
    "two norms of a wide row": (
        "(x: [N, D], r: [N, D], u: [D], v: [D]) { h = r + rms_norm(x) * u; return rms_norm(h) * v, h }",
        [(16384, 5376), (16384, 5376), (5376,), (5376,)],
        2,
    ),
    "upsampling into a join": (
        "(x: [B, H, W], y: [B, 2*H, 2*W]) "
        "{ return concat([repeat_interleave(repeat_interleave(x, 2, axis=1), 2, axis=2), y]) }",
        [(2048, 40, 40), (2048, 80, 80)],
        1,
    ),
    "patches of two by two": (
        '(x: [B, C, H, W]) { return rearrange(x, "b c (h i) (w j) -> b (h w) (c i j)", i=2, j=2) }',
        [(64, 16, 128, 128)],
        1,
    ),
    "a mix of two rows by their scores": (
        "(a: [N, D], b: [N, D], s: [N], t: [N]) { w = softmax(stack([s, t], 1)); return a * w[:, :1] + b * w[:, 1:] }",
        [(65536, 128), (65536, 128), (65536,), (65536,)],
        1,
    ),
    "sines, which keep an array on the stack": ("(x: [N, D]) { return x + sin(x) ** 2 }", [(4096, 4096)], 1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_specs_reach_the_floor_with_wide_accesses(kind):
    body, shapes, backward_launches = KINDS[kind]
    report = op(body).inspect(*(inputs := [meta(*shape) for shape in shapes]))
    read, written = (sum(tensor.nbytes for tensor in side) for side in (inputs, as_list(op(body)(*inputs))))
    assert (len(report.forward), len(report.backward)) == (1, backward_launches)
    for side, floor in ((report.forward, read + written), (report.backward, 2 * read + written)):
        assert sum(launch.bytes_read + launch.bytes_written for launch in side) <= 1.03 * floor
        assert side[0].spills == 0
        assert {access.width for access in accesses(side[0].plan, side[0].asm) if access.large} == {16}


def as_list(results):
    return results if isinstance(results, tuple) else [results]


@pytest.mark.parametrize("name", CASES)
def test_generated_code_has_no_clutter(name):
    case = CASES[name]
    for launch in launches(op_of(name).inspect(**case.arguments(case.full, torch.bfloat16, "meta"))):
        assert not re.findall(r".*(?:\btmp|[+-] 0\b(?!\.)|\* 1\b(?!\.)|\+ -1\.0 \*|# op ).*", launch.source)
        assert max(map(len, launch.source.splitlines())) <= 120
