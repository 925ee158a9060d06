"""An exported op takes every call that its spec allows, and refuses the others in the spec's words."""

import inspect
import sys

import pytest
import torch
import torch.nn.functional as F
from standalone import agree, exported, leaf, spaced

SPEC = """
# The gated activation.
op swiglu(x: [..., 2*H]) -> [..., H] {
    gate, up = split(x, axis=-1)
    return silu(gate) * up
}

op norm(x: [N, D], w: [D], eps: float = 1e-6) { return rms_norm(x, eps=eps) * w }

op linear(x: [N, D], bias: [D] = None, scale: float = 2.0, act: bool = false) {
    y = x * scale if bias is None else x * scale + bias
    return relu(y) if act else y
}

op join(xs: list[N, _]) { return concat(xs, axis=1), concat_offsets(xs, axis=1) }

op cut(x: [N, D], sizes: ints) { return split(x, sizes, axis=1) }

op head(x: [N, D], R: int) { require R <= D, "a head is a part of a row"; return x[:, :R] * R }

op same(a: T[N], b: T[N], index: i64[M]) { return take(a - b, index) }

op stretch(x: [N, D], y: [N|1, D]) { return x * y }

op images(a: [B, C, H, W], b: [B, C, H, W]) { return depth_concat([a, relu(b)]) }

op turned(x: [N, D]) { return view(transpose(x, 0, 1)), layout(x * 2, [1, 0]) }

op rounded(x: [N], w: [N]) { return cast(cast(x, f32) / 3, dtype(w)) * w }

op shifted(x: [N], by: int = None) { return x if by is None else x + by }

op apart(xs: list[_], ys: list[N]) { return [x * 2 for x in xs], [y + ys[0] for y in ys] }

op sized(x: [B, ..., C, D]) { return shape(x)[-1:] }

op ramp(n: int, step: float) { return arange(n) * step }

op late(x: [N, D], limit: float) { return where((arange(N)[:, None] >= 1) & (0 < x) & (sum(x) < limit), x, 0.0) }
"""
with_spec = exported(
    SPEC, "...=4", "H=16", "N=4", "D=16", "xs=3", "ys=2", "sizes=8,8", "R=8", "B=2", "C=2", "W=4", "M=4", "n=8"
)


def swiglu(x):
    gate, up = x.tensor_split(2, -1)
    return F.silu(gate) * up


def norm(x, w, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * w


LAYOUTS = {
    "transposed": lambda n, d: torch.randn(d, n).T,
    "misaligned": lambda n, d: torch.randn(n * d + 1)[1:].view(n, d),
    "padded rows": lambda n, d: torch.randn(n, d + 3)[:, 2:-1],
    "spaced": lambda n, d: spaced(torch.randn(n, d)),
    "expanded rows": lambda n, d: torch.randn(1, d).expand(n, d),
    "expanded columns": lambda n, d: torch.randn(n, 1).expand(n, d),
    "overlapping": lambda n, d: torch.randn(n + d).as_strided((n, d), (1, 1)),
    "lazily negated": lambda n, d: torch.randn(n, d, dtype=torch.complex64).conj().imag,
}


@with_spec
def test_the_module_runs_where_topsc_cannot_be_imported(kernels):
    with pytest.raises(ImportError):
        import topsc  # noqa: F401
    agree(kernels.swiglu, swiglu, leaf(4, 32))
    assert kernels.launched == ["swiglu_forward", "swiglu_backward"]
    assert not [name for name in sys.modules if name.startswith("topsc.")]


@with_spec
def test_an_op_has_its_docstring_signature_and_conditions(kernels):
    assert kernels.swiglu.__doc__.split("\n")[0] == "The gated activation."
    assert "swiglu(x: [..., 2*H]) -> [..., H]" in kernels.swiglu.__doc__
    assert "R <= D" in kernels.head.__doc__
    assert str(inspect.signature(kernels.linear)) == "(x, bias=None, scale=2.0, act=False)"
    assert "swiglu" in kernels.__all__


@with_spec
def test_a_call_that_breaks_a_guard_gets_the_general_kernels(kernels):
    agree(kernels.swiglu, swiglu, leaf(4, 30))
    assert kernels.launched == ["swiglu_forward_general", "swiglu_backward_general"]


@pytest.mark.parametrize("rows", [0, 1, 4, 37])
@pytest.mark.parametrize("width", [0, 1, 16, 301])
@with_spec
def test_any_sizes_work(kernels, rows, width):
    agree(kernels.swiglu, swiglu, leaf(rows, 2 * width))
    agree(kernels.norm, norm, leaf(rows, width), leaf(width))


@pytest.mark.parametrize("lead", [(), (3,), (2, 3), (2, 0, 3), (2, 1, 2, 1, 2, 1)])
@with_spec
def test_an_ellipsis_takes_up_to_six_axes(kernels, lead):
    agree(kernels.swiglu, swiglu, leaf(*lead, 32))
    agree(kernels.swiglu, swiglu, spaced(leaf(*lead, 6)))


@pytest.mark.parametrize("layout", LAYOUTS)
@with_spec
def test_inputs_and_cotangents_may_have_any_strides(kernels, layout):
    x, w, cotangent = LAYOUTS[layout](4, 16).requires_grad_(), spaced(leaf(16)), LAYOUTS[layout](4, 16)
    before = x.detach().clone()
    agree(kernels.swiglu, swiglu, LAYOUTS[layout](4, 32).requires_grad_())
    got, want = (torch.autograd.grad(op(x, w), [x, w], cotangent) for op in (kernels.norm, norm))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert torch.equal(x, before)


@pytest.mark.parametrize("first", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("second", [torch.float16, torch.bfloat16, torch.float32])
@with_spec
def test_floats_mix_as_in_pytorch(kernels, first, second):
    a, b = leaf(4, 16, dtype=first), leaf(16, dtype=second)
    assert agree(kernels.norm, norm, a, b).dtype == torch.promote_types(first, second)
    parts = [a, leaf(4, 3, dtype=second), a]
    assert torch.equal(kernels.join(parts)[0], torch.cat(parts, 1))
    doubled, added = kernels.apart([b, a[0], b], [a[0], b])
    assert [each.dtype for each in (*doubled, *added)] == [second, first, second, first, (a + b).dtype]


@with_spec
def test_a_cast_rounds_to_the_dtype_of_the_call(kernels):
    x = torch.randn(9)
    assert torch.equal(kernels.rounded(x, torch.ones(9, dtype=torch.float16)), (x / 3).half())
    torch.testing.assert_close(kernels.rounded(x, torch.ones(9)), x / 3)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("act", [False, True])
@with_spec
def test_each_choice_of_flags_and_optional_tensors_is_served(kernels, biased, act):
    def linear(x, bias, scale, act):
        y = x * scale + (0 if bias is None else bias)
        return y.relu() if act else y

    agree(kernels.linear, linear, leaf(3, 5), bias=leaf(5) if biased else None, scale=-3, act=act)


@pytest.mark.parametrize("widths", [(16, 16, 16), (1, 0, 7), (0, 0, 0)])
@with_spec
def test_a_list_takes_items_of_any_sizes_and_ints_come_back_as_a_tensor(kernels, widths):
    xs = tuple(leaf(4, width) for width in widths)
    offsets = torch.tensor([0, widths[0], widths[0] + widths[1]], dtype=torch.int32)
    assert agree(kernels.join, lambda xs: (torch.cat(xs, 1), offsets), xs)[1].dtype == torch.int32


@exported("op join(xs: list[N, _]) { return relu(concat(xs, axis=1)) }", "xs=40", "N=2")
def test_a_long_list_is_served_through_tables(kernels):
    for dtype in (torch.float32, torch.bfloat16):
        xs = [spaced(leaf(2, at % 5, dtype=dtype)) for at in range(40)]
        agree(kernels.join, lambda xs: torch.cat(xs, 1).relu(), xs)
    assert len(kernels.launched) == 4


@pytest.mark.parametrize("sizes", [[8, 8], (0, 16), torch.tensor([13, 3])])
@with_spec
def test_ints_take_any_values(kernels, sizes):
    parts = agree(lambda x: kernels.cut(x, sizes), lambda x: x.split([int(n) for n in sizes], 1), leaf(4, 16))
    assert isinstance(parts, list)


@with_spec
def test_an_int_is_a_size_and_a_number(kernels):
    for count in (0, 1, 8, 16):
        agree(kernels.head, lambda x, count: x[:, :count] * count, leaf(4, 16), count)
    assert [kernels.shifted(torch.ones(1), by).item() for by in (None, -3)] == [1, -2]
    assert kernels.sized(torch.empty(2, 3, 4, 5)).tolist() == [5]
    assert kernels.ramp(3, 0.5).tolist() == [0, 0.5, 1]


@with_spec
def test_an_axis_that_may_be_one_broadcasts_and_its_gradient_is_summed(kernels):
    for rows in (1, 4):
        agree(kernels.stretch, torch.mul, leaf(4, 5), leaf(rows, 5))


@with_spec
def test_conditions_on_scalars_combine_with_those_on_tiles(kernels):
    def late(x, limit):
        return torch.where((torch.arange(len(x))[:, None] >= 1) & (x > 0) & (x.sum() < limit), x, 0.0)

    for shape in ((4, 16), (3, 5)):
        agree(kernels.late, late, leaf(*shape), 1e3)


@with_spec
def test_results_and_gradients_are_laid_out_as_the_language_says(kernels):
    a, b = (torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_() for _ in range(2))
    joined = agree(kernels.images, lambda a, b: torch.cat([a, b.relu()], 1), a, b)
    assert joined.is_contiguous(memory_format=torch.channels_last)
    assert torch.autograd.grad(joined := kernels.images(a, b), b, torch.ones(joined.shape))[0].stride() == b.stride()
    assert kernels.images(a.contiguous(), b).is_contiguous()
    x = spaced(leaf(4, 16))
    view, doubled = agree(kernels.turned, lambda x: (x.T, x * 2), x)
    assert (view.data_ptr(), view.stride(), doubled.stride()) == (x.data_ptr(), x.T.stride(), (1, 4))


@with_spec
def test_meta_tensors_give_meta_results(kernels):
    result = kernels.swiglu(torch.empty(2, 70000, 65536, device="meta", dtype=torch.bfloat16))
    assert (result.shape, result.dtype, result.is_meta) == ((2, 70000, 32768), torch.bfloat16, True)


@with_spec
def test_take_counts_from_the_end_and_refuses_an_index_out_of_range(kernels):
    agree(kernels.same, lambda a, b, index: (a - b)[index], leaf(5), leaf(5), torch.tensor([4, -1, 0, -5, 4]))
    for index in (5, -6):
        with pytest.raises(Exception, match="index out of range"):
            kernels.same(leaf(5), leaf(5), torch.tensor([0, index]))


class Wrapper(torch.Tensor):
    """A subclass without memory of its own, as DTensor is."""

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        raise NotImplementedError


X, AT = torch.zeros(4, 16), torch.zeros(2, dtype=torch.int64)
BAD_CALLS = {
    "odd width": (lambda k: k.swiglu(X[:, :9]), ValueError, r"swiglu: x is declared \[\.\.\., 2\*H\].* is \[4, 9\]"),
    "too few axes": (lambda k: k.swiglu(X[0, 0]), ValueError, "swiglu: x must have rank 1 or more"),
    "rank": (lambda k: k.norm(X[0], X[0]), ValueError, r"norm: x must have rank 2, but its shape is \[16\]"),
    "size": (
        lambda k: k.norm(X, X[:, 0]),
        ValueError,
        r"norm: w is declared \[D\], so it must be \[16\], but is \[4\]",
    ),
    "size or 1": (lambda k: k.stretch(X, X[:2]), ValueError, r"stretch: y .* must be \[4\|1, 16\]"),
    "item": (lambda k: k.join([X, X, X[:3]]), ValueError, r"join: xs\[2\] .* must be \[4, _\], but is \[3, 16\]"),
    "require": (lambda k: k.head(X, 17), ValueError, "head: .*a head is a part of a row.* D = 16, R = 17"),
    "sum of sizes": (lambda k: k.cut(X, [8, 9]), ValueError, "cut: .*split sizes add up.* D = 16"),
    "declared dtype": (lambda k: k.same(X[0], X[0], AT.int()), ValueError, "same: index must have dtype torch.int64"),
    "shared dtype": (lambda k: k.same(X[0], X[0].half(), AT), ValueError, "same: b must have dtype torch.float32"),
    "devices": (lambda k: k.norm(X, X[0].to("meta")), ValueError, "norm: .* on cpu and meta"),
    "not a tensor": (lambda k: k.swiglu([1.0, 2.0]), TypeError, "swiglu: x must be a strided tensor, not list"),
    "sparse": (lambda k: k.swiglu(X.to_sparse()), TypeError, "swiglu: x must be a strided tensor"),
    "wrapper": (lambda k: k.swiglu(torch.Tensor._make_wrapper_subclass(Wrapper, (2,))), TypeError, "x is a Wrapper"),
    "not a list": (lambda k: k.join(X), TypeError, "join: xs must be a list or tuple of tensors"),
    "not an int": (lambda k: k.head(X, 2.0), TypeError, "head: R must be an int, not float"),
    "not ints": (lambda k: k.cut(X, [8.0, 8]), TypeError, r"cut: sizes\[0\] must be an int"),
    "not a number": (lambda k: k.norm(X, X[0], "1"), TypeError, "norm: eps must be a number, not str"),
    "not a bool": (lambda k: k.linear(X, act=1), TypeError, "linear: act must be a bool, not int"),
    "other length": (
        lambda k: k.join([X, X]),
        NotImplementedError,
        r'length 3\nhint: .* --also "join xs=f32\[4x16,4x16',
    ),
    "other dtype": (lambda k: k.swiglu(X.double()), NotImplementedError, r'--also "swiglu x=f64\[4x16\]"'),
}


@pytest.mark.parametrize("mistake", BAD_CALLS)
@with_spec
def test_a_bad_call_is_refused_before_any_launch(kernels, mistake):
    call, error, message = BAD_CALLS[mistake]
    with pytest.raises(error, match=message):
        call(kernels)
    assert not kernels.launched


@exported(
    """
    op pair(a: [N], b: [N]) { return concat([b, a]) }
    op total(x: tensor, axis: int, keep: bool = false) { return sum(x, axis, keepdims=keep) }
    """,
    *("x=2x3", "axis=1"),
    *("--also", "pair a=i64[3] b=i64[3]", "--also", "pair bool", "--also", "pair f8e4m3"),
    *("--also", "total x=f64[2x3x4] axis=-3 keep=True"),
)
def test_also_adds_dtypes_ranks_and_axes(kernels):
    for dtype in (torch.int64, torch.bool, torch.float8_e4m3fn, torch.float32):
        a, b = (torch.randint(0, 3, (5,)).to(dtype) for _ in range(2))
        assert kernels.pair(a, b).dtype == dtype
        assert torch.equal(kernels.pair(a, b).float(), torch.cat([b.float(), a.float()]))
    agree(kernels.total, torch.sum, leaf(3, 1), 1)
    agree(kernels.total, torch.sum, leaf(5, 1, 2, dtype=torch.float64), -3, True, tolerance=1e-12)
    assert torch.autograd.gradcheck(kernels.total, (leaf(2, 2, 2, dtype=torch.float64), -3))
    with pytest.raises(NotImplementedError, match="axis = 1 or -3"):
        kernels.total(leaf(2, 3), 0)


@exported(
    """
    op cut(x: [N], sizes: ints) { return split(x, sizes) }
    op to(x: [N], T: dtype) { return cast(x, T) }
    op channels(xs: list, order: str = "NCHW") { return depth_concat(xs, order=order) }
    """,
    *("sizes=4,-1", "xs=2x3x4x4,2x5x4x4", "--also", "to T=i32", "--also", "xs=2x4x4x3,2x4x4x5 order=NHWC"),
)
def test_dtype_and_string_parameters_and_a_size_of_minus_one_are_served_as_given(kernels):
    agree(kernels.cut, lambda x, sizes: x.split([2, 5]), leaf(7), [2, -1])
    x = torch.tensor([1.5, -2.5, 3.0])
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.int32):
        torch.testing.assert_close(kernels.to(x, dtype), x.to(dtype), rtol=0, atol=0)
    agree(kernels.channels, lambda xs: torch.cat(xs, 1), [leaf(1, 2, 3, 2), leaf(1, 1, 3, 2)])
    agree(kernels.channels, lambda xs, order: torch.cat(xs, 3), [leaf(2, 3, 2, 1), leaf(2, 3, 2, 4)], "NHWC")


@exported("op loss(x: [...]) { return mean(x * x) }", "--also", "loss x=f32[]", "--also", "x=2x1x1x1x1x1x3")
def test_also_adds_a_rank_that_flattening_does_not_serve(kernels):
    for shape in ((), (5,), (2, 3), (1, 2, 1, 2, 1, 2, 1)):
        agree(kernels.loss, lambda x: x.square().mean(), leaf(*shape))


@exported("op loss(x: [N, D]) { return mean(x * x) }")
def test_the_general_plan_shares_a_total_among_programs(kernels):
    for shape in ((0, 3), (1, 1), (50, 301)):
        agree(kernels.loss, lambda x: x.square().mean(), spaced(leaf(*shape)))
    assert "loss_forward_general_finish" in kernels.launched


@exported("op double(x: [..., D]) { return x * 2 }", "...=2x3", "--keep-rank", "--arch", "gfx942")
def test_keep_rank_reads_leading_axes_where_they_lie_and_serves_no_other_rank(kernels):
    x = torch.randn(3, 2, 4).transpose(0, 1).requires_grad_()
    agree(kernels.double, lambda x: x * 2, x)
    assert torch.autograd.grad(kernels.double(x).sum(), x)[0].stride() == x.stride()
    with pytest.raises(NotImplementedError, match=r"\.\.\. of length 2"):
        kernels.double(x[0])


@exported("op scale(i: i64[N], x: [N], by: float) { return i * by, i / 4 * x }", "N=8")
def test_results_follow_the_default_dtype(kernels):
    i, x = torch.arange(5), torch.ones(5, dtype=torch.bfloat16)
    try:
        for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.float32):
            torch.set_default_dtype(dtype)
            torch.testing.assert_close(kernels.scale(i, x, 0.5), (i * 0.5, i / 4 * x))
    finally:
        torch.set_default_dtype(torch.float32)


@exported("op step(x: [N], y: [N], z: [N]) { return floor(x * y + z) }", "N=4")
def test_a_product_is_rounded_before_a_sum_that_a_floor_reads(kernels):
    x, y = torch.full((4,), 1 + 2.0**-13), torch.full((4,), 1 - 2.0**-13)
    assert kernels.step(x, y, -torch.ones(4)).tolist() == [0] * 4  # a fused multiply-add would give -1
