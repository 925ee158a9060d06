"""Embeddings, losses, orders, scatters, shifts, 8-bit floats and complex products, fused, against eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same_call, checked
from small_functions import arguments_of
from torch.testing import assert_close

import topsc
from topsc.capture.aten import float8

slow = pytest.mark.slow


def reasons(report):
    return [call.reason for call in report.left if not call.is_heavy]


def _rotated(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


def _in_place(x, index):
    places = index[..., None]
    flags = torch.zeros_like(x, dtype=torch.bool).scatter_(2, places, True)
    return flags, torch.zeros_like(x).scatter_(2, places, x[..., :1].exp()), (x * 2).index_add_(2, index[0], x[..., :3])


def _shifted_in_place(n):
    y = n.int()
    y <<= 3
    y >>= n.abs()
    return y


def _routed(x):
    weights, experts = x.softmax(-1).topk(2)
    counts = torch.histc(experts.float(), 8, 0, 7)
    return weights / weights.sum(-1, True), F.one_hot(experts, 8), counts.cumsum(0, dtype=torch.int32)


WHOLE = {
    "embedding": lambda m, index, w: F.layer_norm(F.embedding(index, m) + m[:3], [8], w),
    "embedding_with_padding": lambda m, index: (F.embedding(index % 3, m, 1), F.embedding(index % 2 + 6, m, -1) * 2),
    "cumsum": lambda x, half: (x.cumsum(1).exp(), half.cumsum(-1), half.cumsum(0, dtype=torch.float32)),
    "cumsum_of_integers": lambda mask, small, data: (
        mask.cumsum(-1),
        small.cumsum(-1, dtype=torch.int8),
        (data * 3).cumsum(0, dtype=torch.int32),
    ),
    "topk": lambda x: (*x.topk(3), *x.topk(1, 1), x.topk(8, sorted=False).values.sum(-1)),
    "smallest": lambda x, double, n: (*x.topk(2, largest=False), *double.topk(2, 1, False), n.topk(3, -1, False)[0]),
    "routed": _routed,
    "histogram": lambda data, ties: (data.histc(7, -1.3, 0.9), ties.detach().histc(3, -1, 2)),
    "scatter": lambda x, y, index: (x.scatter(2, index[..., None], y[..., :1]), x.scatter(-1, index[..., None], 2)),
    "scatter_add": lambda x, y, n: (x.scatter_add(1, n % 3, y) * 2, n.int().scatter_add(2, n[..., :4] % 8, n.int())),
    "index_add": lambda x, y, index: x.index_add(2, index[0], y[..., :3], alpha=0.5).sin(),
    "index_copy": lambda x, y, index: (x.index_copy(1, index[0, :1] % 3, y[:, :1]), x.index_fill(2, index[0] - 8, 3)),
    "index_put": lambda m, w, s, index: (m.index_put([index - 8], w), m.index_put([index, index[0]], s, True)),
    "scatters_in_place": _in_place,
    "shifts_in_place": _shifted_in_place,
    "polar": lambda x, w: _rotated(x, torch.polar(torch.ones(3, 4), torch.arange(3)[:, None] * w[:4])[None]),
    "two_complex_views": lambda x, y: _rotated(x, torch.view_as_complex(y.view(2, 3, 4, 2))),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_function_is_fused_whole_and_agrees_with_eager(name):
    tolerance = 2e-2 if name == "cumsum" else None
    assert reasons(checked(WHOLE[name], *arguments_of(WHOLE[name]), tolerance=tolerance)) == []


@slow
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("name", WHOLE)
def test_a_function_agrees_with_symbolic_sizes(name, mode, interpreted):
    torch._dynamo.reset()
    arguments, compiled = arguments_of(WHOLE[name]), torch.compile(WHOLE[name], backend="topsc", dynamic=True)
    with mode():
        assert_same_call(WHOLE[name], compiled, *arguments, tolerance=2e-2 if name == "cumsum" else None)


LEFT = {
    "scaled by frequency": lambda m, index: F.embedding(index, m, scale_grad_by_freq=True) * 2,
    "writes into": lambda m, index: F.embedding(index, m.detach(), max_norm=1.0) * 2,
    "constant k": lambda x: x.flatten().topk(17).values * 2,
    "part of the other axes": lambda x, index: x.scatter(2, index[:1, :, None], 1.0),
    "a mask": lambda x, mask, s: x.index_put([mask], s, accumulate=True),
    "narrow integers": lambda small, n: small.scatter_add(2, n % 8, small),
    "would copy": lambda x, m, index: (x @ m).index_add_(2, index[0], x[..., :3]),
    "constant range": lambda data: data.histc(4),
    "8 bits": lambda x: x.to(torch.float8_e4m3fn).float() * 2,
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_stays_with_pytorch_has_its_reason(reason):
    assert any(reason in text for text in reasons(checked(LEFT[reason], *arguments_of(LEFT[reason]))))


def test_a_sparse_gradient_stays_sparse():
    table = torch.randn(8, 4, requires_grad=True)
    topsc.fuse(lambda: F.embedding(torch.arange(3), table, sparse=True).sum())().backward()
    assert table.grad.is_sparse


def test_deterministic_algorithms_leave_sums_by_index_to_pytorch():
    def function(m, index):
        return F.embedding(index, m).index_add(0, index[0, :2] % 2, F.embedding(index, m.detach()))

    arguments = arguments_of(function)
    assert reasons(checked(function, *arguments)) == []
    torch.use_deterministic_algorithms(True)
    try:
        assert ["deterministic" in text for text in reasons(checked(function, *arguments))] == [True, True]
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_narrow_tables_gradient_is_summed_in_f32(interpreted):
    table = torch.zeros(4, 2, dtype=torch.bfloat16, requires_grad=True)
    topsc.fuse(F.embedding)(torch.ones(1024, dtype=torch.int64), table).sum().backward()
    assert table.grad[:, 0].tolist() == [0, 1024, 0, 0]


@pytest.mark.parametrize("place", [-1, 8])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: F.one_hot(i, 8) * 2,
        lambda x, i: x.scatter(0, i, 1.0),
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: F.cross_entropy(x.expand(2, 8), i),
    ],
    ids=["one_hot", "scatter", "index_add", "cross_entropy"],
)
def test_an_index_out_of_range_is_an_error(function, place, interpreted):
    with pytest.raises(IndexError):
        topsc.fuse(function)(torch.ones(8), torch.tensor([0, place]))


@pytest.mark.parametrize("largest", [True, False])
def test_topk_ranks_nan_and_infinities_and_names_each_place_once(largest, interpreted):
    x = torch.tensor([1, math.nan, -math.inf, 1, math.inf, -0.0, 0, -2]).bfloat16()
    values, places = topsc.fuse(lambda x: x.topk(7, largest=largest))(x)
    assert_close(values, x.topk(7, largest=largest).values, equal_nan=True)
    assert_close(values, x[places], equal_nan=True)
    assert len(places.unique()) == 7


LOSSES = {
    "mean": {},
    "weighted_sum": {"reduction": "sum", "weight": torch.arange(40) / 40},
    "smoothed_rows": {"reduction": "none", "label_smoothing": 0.2},
    "everything": {"weight": torch.arange(1, 41) / 40, "label_smoothing": 0.1},
}


@pytest.mark.parametrize("targets", ["classes", "ignored", pytest.param("probabilities", marks=slow)])
@pytest.mark.parametrize(
    "shape", [(6, 40), pytest.param((2, 40, 3), marks=slow), pytest.param((2, 40, 2, 3), marks=slow)]
)
@pytest.mark.parametrize("name", LOSSES)
def test_cross_entropy_agrees_and_keeps_only_its_narrow_logits(name, shape, targets, interpreted):
    def function(x, m, target):
        return F.cross_entropy((x @ m).float(), target, **LOSSES[name])

    torch._dynamo.reset()
    x, m = torch.randn(shape).bfloat16().requires_grad_(), torch.eye(shape[-1]).bfloat16()
    target = torch.randn(shape).softmax(1) if targets == "probabilities" else torch.randint(40, x[:, 0].shape)
    if targets != "probabilities":
        target[: 1 if targets == "classes" else None] = -100
    fused, saved = topsc.fuse(function), []
    assert_same_call(function, fused, x, m, target)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fused(x, m, target)
    whole = [t.dtype for t in saved if t.numel() == x.numel()]
    assert sorted(whole, key=str) == [torch.bfloat16, *[torch.float32] * (targets == "probabilities")]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, pytest.param(torch.int8, marks=slow), torch.int64])
def test_shifts_by_any_count_are_eagers(dtype):
    def function(x, by):
        numbers = x << 3, x >> 70, x << 257, x >> -1, torch.bitwise_left_shift(1, by), x >> by[3].long()
        return x << by, x >> by, x.bitwise_right_shift(by.long()), *numbers

    x, by = torch.tensor([[-128], [-3], [0], [5], [127]]), torch.tensor([-1, 0, 1, 7, 8, 31, 32, 63, 64, 100])
    assert reasons(checked(function, x.to(dtype), by.to(dtype))) == []


EDGES = torch.tensor([0, 1e-3, 0.3, 17, 448, 464, 465, 480, 57344, 61439, 61440, 1e9, math.inf, math.nan])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_casts_to_and_from_8_bit_floats_are_eagers(dtype, interpreted):
    def function(x, half, given):
        return x.to(dtype), (half * 1.1).to(dtype).t().contiguous(), x.double().to(dtype), given.bfloat16() * 2

    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    arguments = torch.cat([EDGES, -EDGES]), torch.randn(32, 32).bfloat16(), codes
    for ours, theirs in zip(topsc.fuse(function)(*arguments), function(*arguments), strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours.float(), theirs.float(), rtol=0, atol=0, equal_nan=True)
    assert reasons(topsc.explain(function, *arguments)) == []


def test_a_cast_follows_a_device_that_overflows_to_nan(monkeypatch, interpreted):
    monkeypatch.setattr(float8, "overflow", lambda dtype, device: math.nan)
    narrow = topsc.fuse(lambda x: x.to(torch.float8_e4m3fn))(-EDGES).float()
    assert narrow.isnan().tolist() == [not size <= 464 for size in EDGES]


def _llama(q, k, table, positions):
    turns = table.to(q.device)[2:5].view(1, 3, 1, 4)
    return _rotated(q, turns), _rotated(k.transpose(1, 2), table[positions].unsqueeze(0))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=slow)])
def test_rotary_embedding_in_complex_numbers_is_one_launch(dynamic, interpreted):
    q, k = (torch.randn(2, 3, 5, 8).bfloat16().requires_grad_() for _ in range(2))
    arguments = q, k, torch.randn(9, 4, dtype=torch.complex64), torch.tensor([8, 0, 3])
    assert_same_call(_llama, torch.compile(_llama, backend="topsc", dynamic=dynamic), *arguments)
    report = topsc.explain(_llama, *arguments)
    assert (reasons(report), report.launches, report.eager_launches) == ([], 1, 7)


def test_complex_values_that_others_see_keep_their_meaning():
    def function(x, table):
        turns = table[:3]
        before = _rotated(x, turns)
        table.detach().mul_(2j)
        product = torch.view_as_complex(x.view(2, 3, 4, 2)) * table[1]
        return (
            before.detach(),
            _rotated(x, turns),
            _rotated(x, turns.conj()),
            product.abs(),
            torch.view_as_real(product),
        )

    checked(function, torch.randn(2, 3, 8, requires_grad=True), torch.randn(5, 4, dtype=torch.complex64))


def test_complex_factors_get_their_gradients():
    def function(x, table):
        y = _rotated(x, table[1:4])
        y[0].mul_(2)
        return y, _rotated(y, torch.polar(x[0, :, :4], x[1, :, 4:]))

    x, table = torch.randn(2, 3, 8, requires_grad=True), torch.randn(5, 4, dtype=torch.complex64, requires_grad=True)
    checked(function, x, table, tolerance=1e-4)
