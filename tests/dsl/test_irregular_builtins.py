"""The builtins that index, scan, rank, shift bits or follow offsets, against PyTorch."""

import pytest
import torch
from standalone import agree, leaf
from torch.nn.utils.rnn import pad_sequence
from watching import shrunk, watched

import topsc


def op(parameters, body):
    return topsc.loads(f"op f({parameters}) {{ {body} }}").f


def ints(*values):
    return torch.tensor(values)


def segments(x, offsets):
    return [x[a:b] for a, b in zip(offsets.tolist(), offsets[1:].tolist(), strict=False)]


def test_an_assignment_to_a_local_is_pure_and_differentiable(each_backend):
    def reference(x, y, i):
        x = x.clone()
        x[1:, ::2] = y[:3]
        x[:, i] *= y[3:]
        x[0] -= 1
        return x

    assigning = op("x: [4, 6], y: [5], i: i64[2]", "x[1:, ::2] = y[:3]; x[:, i] *= y[3:]; x[0] -= 1; return x")
    x = leaf(4, 6)
    before = x.detach().clone()
    agree(assigning, reference, x, leaf(5), ints(-1, 2))
    assert torch.equal(x, before)


@pytest.mark.parametrize("sign", ["+", "-", "*", "//", "%", "**", "&", "|", "^", "<<", ">>"])
def test_each_augmented_form_rebinds(sign, each_backend):
    x, y = ints(5, -7, 12), ints(1, 2, 3)
    assert torch.equal(op("x: [N], y: [N]", f"x {sign}= y; return x")(x, y), eval(f"x {sign} y"))


def test_a_masked_index_is_not_checked_and_writes_nothing(each_backend):
    put = op("x: [N, D], i: i64[M], v: [M, D]", "return put(x, i, v, where=(i >= 0) & (i < N))")
    agree(put, lambda x, i, v: x.index_copy(0, i[1:3], v[1:3]), leaf(5, 3), ints(-1, 4, 0, 10**12), leaf(4, 3))


def test_the_last_of_equal_indices_wins_in_deterministic_mode(each_backend):
    put, index = op("mut x: [N], i: i64[M]", "x[i] = arange(M)"), torch.arange(3000) % 3
    torch.use_deterministic_algorithms(True)
    try:
        put(x := torch.zeros(4), index)
    finally:
        torch.use_deterministic_algorithms(False)
    assert x.tolist() == [2997, 2998, 2999, 0]


def test_fill_stands_for_an_index_out_of_range(each_backend):
    def reference(x, i):
        return torch.stack([x[2], x[0] * 0 + 7, x[-1], x[0] * 0 + 7])

    agree(op("x: [N, D], i: i64[M]", "return take(x, i, fill=7)"), reference, leaf(4, 3), ints(2, 4, -1, -5))


def test_the_gradient_of_a_unique_take_adds_nothing_atomically():
    take = op("x: [N, D], i: i64[M]", "return take(x, i, unique=true)")
    report = take.inspect(leaf(64, 8), torch.arange(9))
    assert not any("atomic" in launch.source for launch in report.backward)


BAD = {
    "x[i] = 1; return x": [ints(0, 6), ints(-7, 0)],
    "return put(x, i, 1)": [ints(2**40, 1)],
    "return segment_sum(x, i)": [ints(0, 4, 2, 6), ints(0, 7), ints(-1, 3)],
    "return to_padded(x, i, 4)": [ints(0, 4, 2, 6), ints(0, 2**33)],
    "return from_padded(broadcast(x, [M - 1, N]), i, 6)": [ints(3, 2), ints(0, 7)],
    "return ragged_concat([x, x], [i, i])": [ints(0, 5, 1), ints(0, 9)],
    "return ragged_split(x, [i, i], [3, N - 3])": [ints(0, 3, 1), ints(0, 4)],
}


@pytest.mark.parametrize("body", BAD)
def test_a_bad_index_or_offset_is_reported_and_touches_no_other_memory(body, each_backend):
    for index in BAD[body]:
        with watched(overwrites=True), pytest.raises(IndexError, match="out of range"):
            op("x: [N], i: i64[M]", body)(torch.ones(6), index)


@pytest.mark.parametrize("backend", ["interpreted", "compiled"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 130), (70_001, 1), (2, 20_000)], ids=str)
def test_a_running_sum_of_any_length_is_exact_on_whole_numbers(shape, backend, request):
    request.getfixturevalue(backend)
    x = torch.randint(-9, 9, shape).float().requires_grad_()
    both = op("x: [N, D]", "return cumsum(x, 0), cumsum(x * 2, -1, reverse=true)")
    agree(both, lambda x: (x.cumsum(0), (2 * x).flip(1).cumsum(1).flip(1)), x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8], ids=str)
@pytest.mark.parametrize(("length", "count"), [(1, 1), (7, 7), (300, 64)])
def test_topk_gives_the_largest_first_and_the_lowest_index_on_a_tie(dtype, length, count, each_backend):
    x = torch.randint(5, (3, length)).to(dtype)
    if dtype.is_floating_point:
        x[0, -1], x[1, 0], x[2] = torch.nan, -torch.inf, -x[2]
    values, indices = op("x: [N, D], K: int", "return topk(x, K)")(x, count)
    want = x.sort(descending=True, stable=True)
    torch.testing.assert_close((values, indices), tuple(t[:, :count] for t in want), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("count", [1, 5])
def test_topk_of_a_row_that_no_tile_holds(count, dtype, interpreted):
    with shrunk(row=16, tile=32):
        top = op("x: [N, D]", f"return topk(x, {count}, axis=0)")
        agree(top, lambda x: tuple(x.topk(count, 0)), leaf(200, 6, dtype=dtype))


@pytest.mark.parametrize(
    ("source", "name", "target"),
    [
        (torch.int32, "f32", torch.float32),
        (torch.int16, "bf16", torch.bfloat16),
        (torch.int16, "f16", torch.float16),
        (torch.uint8, "f8e4m3", torch.float8_e4m3fn),
        (torch.int64, "f64", torch.float64),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["interpreted", "compiled"])
def test_bitcast_keeps_every_bit(source, name, target, backend, request):
    request.getfixturevalue(backend)
    bits = torch.randint(256, (4096,), dtype=torch.uint8).view(source)
    floats = op("x: [N]", f"return bitcast(x, {name})")(bits)
    assert floats.dtype == target and torch.equal(floats.view(source), bits)
    assert torch.equal(op("x: [N], y: [N]", "return bitcast(x, dtype(y))")(floats, bits), bits)


def test_bitcast_sees_a_16_bit_value_as_it_would_be_stored(each_backend):
    x = torch.randn(100).bfloat16()
    assert torch.equal(op("x: [N]", "return bitcast(x * 3, i16)")(x), (x * 3).view(torch.int16))


@pytest.mark.parametrize("offsets", [(0, 0, 3, 3, 9, 11, 11), (0, 11)], ids=str)
def test_ragged_builtins_work_segment_by_segment(offsets, each_backend):
    x, y, at = leaf(11, 3), leaf(22, 3), ints(*offsets)

    def joined(x, y, at):
        return torch.cat([part for pair in zip(segments(x, at), segments(y, 2 * at), strict=True) for part in pair])

    def padded(x, at):
        return pad_sequence([*(part[:4] for part in segments(x, at)), x[:4]], batch_first=True)[:-1]

    def cut(x, at):
        return x * torch.cat([torch.arange(len(part)) < 4 for part in segments(x, at)])[:, None]

    one, two = "x: [N, D], at: i64[B + 1]", "x: [N, D], y: [M, D], at: i64[B + 1]"
    join = "ragged_concat([x, y], [at, 2 * at])"
    agree(op(two, f"return {join}"), joined, x, y, at)
    agree(op(two, f"return ragged_split({join} * 2, [at, 2 * at], [N, M])"), lambda x, y, at: (2 * x, 2 * y), x, y, at)
    agree(op(one, "return to_padded(x, at, 4)"), padded, x, at)
    agree(op(one, "return from_padded(to_padded(x, at, 4), at, N)"), cut, x, at)
    agree(op(one, "return segment_sum(x, at)"), lambda x, at: torch.stack([s.sum(0) for s in segments(x, at)]), x, at)


def test_rows_outside_the_offsets_count_for_nothing(each_backend):
    x = torch.tensor([torch.nan, 1, 2, 4, torch.nan], requires_grad=True)
    sums = op("x: [N], at: i64[B + 1]", "return segment_sum(x, at)")(x, ints(1, 3, 4))
    sums.sum().backward()
    assert (sums.tolist(), x.grad.tolist()) == ([3, 4], [0, 1, 1, 1, 0])


def test_no_index_or_offset_is_read_on_the_host():
    body = "c[at] = 0; return ragged_concat([x, x], [at, at]), to_padded(x, at, 4), segment_sum(x, at), topk(x, 2)[1]"
    x, at = torch.empty(9, 3, device="meta"), torch.empty(4, dtype=torch.long, device="meta")
    results = op("x: [N, D], at: i64[B + 1], mut c: [N, D]", body)(x, at, x.clone())
    assert [tuple(y.shape) for y in results] == [(18, 3), (3, 4, 3), (3, 3), (9, 2)]


def test_a_router_that_ranks_by_other_scores_takes_one_launch_for_each_pass(each_backend):
    router = op("x: [T, E], bias: [E]", "s = sigmoid(x); return take_along(s, topk(s + bias, 3)[1], 1)")
    x, bias = leaf(40, 16), torch.randn(16)
    agree(router, lambda x, bias: x.sigmoid().gather(1, (x.sigmoid() + bias).topk(3).indices), x, bias)
    report = router.inspect(x, bias)
    assert len(report.forward) == len(report.backward) == 1


def test_an_embedding_bag_reads_only_the_rows_that_it_names(each_backend):
    bag, at = op("w: [V, D], i: i64[N], at: i64[B + 1]", "return segment_sum(take(w, i), at)"), ints(0, 3, 3, 10)
    w, i = leaf(500, 64), torch.randperm(500)[:10]
    agree(bag, lambda w, i, at: torch.nn.functional.embedding_bag(i, w, at[:-1], mode="sum"), w, i, at)
    (launch,) = bag.inspect(w, i, at).forward
    assert launch.bytes_read == 10 * 64 * 4 + i.nbytes + at.nbytes
