"""Cases that have broken other tensor compilers and kernel libraries, through generated kernels.

Those of a second GPU and of ranks that start together are in tests/runtime/test_launching.py and test_cache.py.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from watching import watched

import topsc

pytestmark = pytest.mark.usefixtures("interpreted")


def op(parameters, body):
    return topsc.loads(f"op f({parameters}) {{ {body} }}").f


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def assert_both_passes(got, expected, inputs, **tolerances):
    assert_close(got, expected, equal_nan=True, **tolerances)
    cotangent = torch.randn_like(expected)
    gradients = (torch.autograd.grad(y, inputs, cotangent) for y in (got, expected))
    assert_close(*gradients, equal_nan=True, **tolerances)


def test_parts_rejoined_out_of_order_are_not_the_whole():
    swap = op("x: [N]", "a, b = split(x, axis=0); return concat([b, a])")
    assert swap(torch.tensor([1, 2, 3, 4])).tolist() == [3, 4, 1, 2]


def test_a_tensor_joined_twice_gets_each_parts_gradient():
    x = leaf(5)
    op("x: [N]", "return sum(concat([x, x, 2*x]))")(x).backward()
    assert x.grad.tolist() == [4] * 5


def test_a_tensor_passed_for_two_parameters_gets_both_gradients():
    x = leaf(5)
    op("a: [N], b: [N]", "return sum(concat([a, 2*b]))")(x, x).backward()
    assert x.grad.tolist() == [3] * 5


def test_a_cut_and_a_join_on_different_axes_do_not_cancel():
    x = leaf(2, 4)
    got = op("x: [A, B]", "a, b = split(x, axis=1); return concat([a, b], 0)")(x)
    assert_both_passes(got, torch.cat(x.chunk(2, 1)), x)


def test_unused_parts_give_zeros_that_are_not_read_from_anywhere():
    x, cotangent = leaf(4, 9), torch.randn(4, 3)
    middle = op("x: [B, 3*H]", "return split(x, parts=3, axis=1)")(x)[1]
    with watched() as seen:
        (gradient,) = torch.autograd.grad(middle, x, cotangent)
    assert torch.equal(gradient, F.pad(cotangent, (3, 3)))
    assert seen.launches == [cotangent.nbytes + gradient.nbytes]


def test_an_inner_concat_that_is_also_returned_takes_no_launch_of_its_own():
    nested = op("a: [A], b: [B], c: [C]", "t = concat([a, b]); return t, concat([t, c])")
    parts = torch.randn(3), torch.randn(5), torch.randn(2)
    assert_close(nested(*parts), (torch.cat(parts[:2]), torch.cat(parts)))
    assert len(nested.inspect(*parts).forward) == 1


def test_an_empty_part_widens_the_dtype_and_gets_an_empty_gradient():
    a, b = leaf(2, 3, dtype=torch.float16), leaf(0, 3)
    assert_both_passes(op("a: [A, D], b: [B, D]", "return concat([a, b])")(a, b), torch.cat([a, b]), (a, b))


def test_parts_that_are_all_empty_take_no_launch():
    join, empty = op("a: [N, A], b: [N, B]", "return concat([a, b], 1)"), leaf(0, 3)
    assert join(empty, empty).shape == (0, 6)
    report = join.inspect(empty, empty)
    assert report.forward == report.backward == []


def test_joining_scalars_is_an_error_that_suggests_stack():
    with pytest.raises(topsc.SpecError, match="stack"):
        op("a: [], b: []", "return concat([a, b])")
    with pytest.raises(topsc.ShapeError, match="stack"):
        op("xs: list", "return concat(xs)")([leaf(), leaf()])


def sources(report):
    return [launch.source.count("\n") for launch in report.forward]


def test_two_thousand_inputs_take_a_kernel_no_longer_than_twenty_do():
    join, parts = op("xs: list[B, _]", "return concat(xs, 1)"), [torch.randn(2, 1 + i % 5) for i in range(2000)]
    assert torch.equal(join(parts), torch.cat(parts, 1))
    assert sources(join.inspect(parts)) == sources(join.inspect(parts[:20]))


def test_two_thousand_results_take_a_kernel_no_longer_than_twenty_do():
    cut, sizes = op("x: [B, D], sizes: ints", "return split(x, sizes, 1)"), [1 + i % 5 for i in range(2000)]
    x = torch.randn(2, sum(sizes))
    assert all(map(torch.equal, cut(x, sizes), x.split(sizes, 1)))
    assert sources(cut.inspect(x, sizes)) == sources(cut.inspect(torch.randn(2, 60), sizes[:20]))


def test_channels_last_parts_give_a_channels_last_result():
    a, b = (torch.randn(2, c, 3, 4).to(memory_format=torch.channels_last) for c in (3, 5))
    got = op("a: [N, A, H, W], b: [N, B, H, W]", "return concat([a, b], 1)")(a, b)
    assert_close(got, torch.cat([a, b], 1), check_stride=True)


@pytest.mark.parametrize(("axis", "words"), [("[1, -1]", "axis 1 is repeated"), ("2", "axis 2 is out of range")])
def test_a_bad_axis_is_named_with_the_rank(axis, words):
    with pytest.raises(topsc.SpecError, match=f"{words}.*rank 2"):
        op("x: [A, B]", f"return sum(x, {axis})")
    with pytest.raises(topsc.ShapeError, match=f"{words}.*rank 2"):
        op("x: tensor", f"return sum(x, {axis})")(leaf(2, 3))


def test_an_empty_sum_is_zero_its_mean_nan_and_its_maximum_an_error():
    x = torch.ones(2, 0)
    total, mean = op("x: [A, B]", "return sum(x, 1), mean(x, 1)")(x)
    assert total.tolist() == [0, 0] and mean.isnan().tolist() == [True, True]
    with pytest.raises(topsc.ShapeError, match="empty"):
        op("x: [A, B]", "return max(x, 1)")(x)


@pytest.mark.parametrize("width", [3, 20_000])
@pytest.mark.parametrize("name", ["max", "min"])
def test_an_extreme_keeps_nan(name, width):
    x = torch.arange(float(width))
    x[1] = math.nan
    assert op("x: [N]", f"return {name}(x)")(x).isnan()


def test_masked_rows_give_no_nan():
    assert op("x: [N]", "return softmax(x)")(torch.tensor([-math.inf, -math.inf, 0])).tolist() == [0, 0, 1]
    assert op("x: [N]", "return logsumexp(x)")(torch.tensor([-math.inf, -math.inf])).item() == -math.inf


def test_a_large_mean_does_not_swamp_the_variance():
    assert op("x: [N]", "return var(x)")(1e4 + torch.arange(3.0)).item() == 1


REDUCTIONS = {name: getattr(torch, name) for name in ("sum", "mean", "prod", "var", "logsumexp", "softmax")}
REDUCTIONS |= {"max": torch.amax, "min": torch.amin}


@pytest.mark.parametrize("inner", ["x + 1", "exp(x)", "-exp(x)"])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_lanes_past_the_rows_end_add_nothing(name, inner):
    x = leaf(3, 5, dtype=torch.float64)
    expected = REDUCTIONS[name](eval(inner, {"x": x, "exp": torch.exp}), 1)
    assert_both_passes(op("x: [A, B]", f"return {name}({inner}, 1)")(x), expected, x)


def test_a_row_wider_than_a_block_is_looped_over():
    x, w = leaf(2, 200_000), leaf(200_000)
    got = op("x: [N, D], w: [D]", "return rms_norm(x) * w")(x, w)
    assert_both_passes(got, F.rms_norm(x, w.shape, w, 1e-6), (x, w))


def test_a_bf16_weights_gradient_is_summed_in_f32():
    w = leaf(8, dtype=torch.bfloat16)
    y = op("x: [N, D], w: [D]", "return x * w")(torch.ones(8192, 8, dtype=torch.bfloat16), w)
    y.backward(torch.ones_like(y))
    assert w.grad.tolist() == [8192] * 8


def test_mixed_dtypes_give_each_gradient_its_inputs_dtype():
    x, w = leaf(4, 8, dtype=torch.bfloat16), leaf(8)
    assert_both_passes(op("x: [N, D], w: [D]", "return x * w")(x, w), x * w, (x, w))


def test_a_cast_there_and_back_rounds():
    x, w = torch.randn(64), torch.randn(64)
    assert torch.equal(op("x: [N], w: [N]", "return cast(cast(x, bf16), f32) * w")(x, w), x.bfloat16().float() * w)


def test_a_gradient_has_a_gradient():
    x = torch.tensor([0.5, 1.5], requires_grad=True)
    (first,) = torch.autograd.grad(op("x: [N]", "return sum(x ** 4)")(x), x, create_graph=True)
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [3, 27]


@pytest.mark.parametrize("body", ["x * w", "rms_norm(x) * w", "transpose(x, 0, 1)", "concat([x, w[None]])"])
def test_offsets_past_32_bits_are_widened_before_they_are_multiplied(body):
    x, w = (torch.empty(shape, device="meta", requires_grad=True) for shape in ((70_000, 32_768), (32_768,)))
    report = op("x: [N, D], w: [D]", f"return {body}").inspect(x, w)
    large = [launch for launch in report.forward + report.backward if launch.bytes_read > 2**32]
    assert large
    for launch in large:
        multiplications = [line for line in launch.asm["ttir"].splitlines() if "arith.muli" in line]
        assert multiplications and all("i64" in line for line in multiplications)


@pytest.mark.parametrize("axis", range(3))
def test_seventy_thousand_along_any_axis_fit_a_grid_of_one_axis(axis):
    shape = [70_000 if at == axis else 2 for at in range(3)]
    x, scale = torch.randn(shape), op("x: [A, B, C]", "return transpose(x, 0, 2) * 2")
    assert torch.equal(scale(x), x.transpose(0, 2) * 2)
    report = op("x: [A, B, C]", "return softmax(x)").inspect(torch.empty([n * 64 for n in shape], device="meta"))
    assert [len(launch.grid) for launch in report.forward + scale.inspect(x).forward] == [1, 1]


def test_a_misaligned_view_gets_a_kernel_of_its_own(driver):
    double, x = op("x: [N]", "return x * 2"), torch.randn(65)
    for view in (x[:64], x[1:]):
        assert torch.equal(double(view), view * 2)


def test_one_shape_with_other_strides_is_read_as_it_lies():
    shift, x = op("x: [N, M]", "return x + arange(M)"), torch.randn(6, 6)
    for view in (x, x.T, x):
        assert torch.equal(shift(view), view + torch.arange(6))


def test_a_size_of_one_is_not_taken_for_every_size():
    scale, w = op("x: [B, S, D], w: [D]", "return transpose(x, 0, 1) * w"), leaf(4)
    for x in (leaf(1, 3, 4), leaf(2, 3, 4), leaf(1, 1, 4), leaf(2, 1, 4)):
        assert_both_passes(scale(x, w), x.transpose(0, 1) * w, (x, w))


def test_integer_division_rounds_down():
    quotient, remainder = op("a: [N], b: [N]", "return a // b, a % b")(torch.tensor([-7, 7]), torch.tensor([2, -2]))
    assert (quotient.tolist(), remainder.tolist()) == ([-4, -4], [1, -1])


def test_changing_a_needed_input_before_backward_is_autograds_error():
    x = leaf(4) * 1
    needs, ignores = op("x: [N]", "return sin(x)")(x), op("x: [N]", "return x * 2")(x)
    x.add_(1)
    ignores.backward(torch.ones(4), retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        needs.backward(torch.ones(4))


def test_tensors_on_two_devices_are_an_error():
    with pytest.raises(topsc.ShapeError, match="b is on meta, but a is on cpu"):
        op("a: [N], b: [N]", "return a + b")(torch.ones(2), torch.ones(2, device="meta"))


NAMES = [
    "tl",
    "lambda",
    "x_ptr",
    "BLOCK",
    "größe",
    "triton",
    "self",
    "out",
    "range",
    "tanh",
    "grid",
    "d_x",
    "変数",
    "_",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_name_that_python_or_triton_owns_is_only_a_name(name):
    x, w = leaf(3, 4), leaf(4)
    size = "D" if name == "_" else name
    for text, arguments in (
        (f"op f(x: [N, D], {name}: [D]) {{ return softmax(x * {name}) * D }}", {name: w}),
        (f"op f(x: [N, D], w: [D], {name}: float) {{ return softmax(x * w) * {name} }}", {"w": w, name: 4.0}),
        (f"op {name}(x: [N, {size}], w: [{size}]) {{ return softmax(x * w) * {size} }}", {"w": w}),
        (f"op f(x: [N, D], w: [D]) {{ {name} = softmax(x * w) * D; return {name} }}", {"w": w}),
    ):
        ops = topsc.loads(text)
        assert_both_passes(ops[next(iter(ops))](x, **arguments), (x * w).softmax(-1) * 4, (x, w))


def test_such_names_compile(driver):
    x, names = leaf(3, 4), NAMES[:5]
    scaled = topsc.loads(f"op größe({', '.join(f'{n}: [tl_, 変数]' for n in names)}) {{ return {' * '.join(names)} }}")
    assert_both_passes(scaled["größe"](*[x] * 5), x**5, x)


@pytest.mark.parametrize(
    "table",
    [
        "x",
        "x * 2 + x[:1]",
        "broadcast(x[0], [4, 3])",
        "full([4, 3], 2.0)",
        "tile(x[:1], 4, 0)",
        "broadcast(sum(x, 0), [4, 3]) / 2",
    ],
)
@pytest.mark.parametrize("use", ["{}", "sum({}, 0)"])
def test_an_index_is_checked_where_all_rows_are_alike(table, use, interpreted):
    op = topsc.loads(f"op f(x: [V, 3], i: i64[N]) {{ return {use.format(f'take({table}, i)')} }}").f
    x, good = torch.arange(3.0).expand(4, 3), torch.tensor([0, 3, -4])
    with topsc.backend("torch"):
        want = op(x, good)
    assert_close(op(x, good), want)
    for bad in (4, -5):
        with pytest.raises(IndexError):
            op(x, torch.tensor([0, bad, 1]))


def test_an_index_into_an_axis_of_one_is_checked(interpreted):
    op = topsc.loads("op f(x: [N, D], i: i64[N, K]) { return take_along(sum(x, 1, keepdims=true), i, 1) }").f
    x = torch.ones(2, 3)
    assert op(x, torch.tensor([[0, -1], [0, 0]])).tolist() == [[3, 3], [3, 3]]
    assert "device_assert" in "".join(launch.source for launch in op.inspect(x, x.long()).forward if launch.ptx)
    with pytest.raises(IndexError):
        op(x, torch.tensor([[0, 1], [0, 0]]))
