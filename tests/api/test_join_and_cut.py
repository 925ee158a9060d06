"""The ready-made ops as generated kernels, with their gradients, against PyTorch."""

import pytest
import torch
from stand_in import stand_in

import topsc

pytestmark = pytest.mark.usefixtures("interpreted")


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def assert_same(got, want, inputs):
    """Movement keeps every bit, in both passes."""
    got, want = ([side] if isinstance(side, torch.Tensor) else list(side) for side in (got, want))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    seeds = [torch.randn_like(tensor) for tensor in want]
    torch.testing.assert_close(*(torch.autograd.grad(side, inputs, seeds) for side in (got, want)), rtol=0, atol=0)


def assert_ints(got, want):
    assert (got.tolist(), got.dtype, got.device.type) == (want, torch.int32, "cpu")


def test_concat_joins_rows_by_default():
    xs = [torch.tensor([[1, 2], [3, 4]]), torch.tensor([[5, 6]])]
    assert topsc.concat(xs).tolist() == [[1, 2], [3, 4], [5, 6]]
    assert_ints(topsc.split_info(xs), [2, 1])


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
def test_concat_takes_any_axis(axis):
    xs = leaves(*([n if a == axis % 3 else a + 2 for a in range(3)] for n in (1, 5, 2)))
    assert_same(topsc.concat(xs, axis), torch.cat(xs, axis), xs)


def test_concat_takes_any_number_of_inputs():
    xs = leaves(*((3, 1 + k % 4) for k in range(70)))
    assert_same(topsc.concat(tuple(xs), axis=1), torch.cat(xs, 1), xs)


def test_one_input_comes_back_as_it_is_and_none_is_an_error():
    x = torch.ones(2)
    assert topsc.concat([x]) is x
    with pytest.raises(topsc.ShapeError, match="axis"):
        topsc.concat([x], axis=1)
    with pytest.raises(topsc.ShapeError):
        topsc.concat([])


def test_an_input_of_shape_0_joins_with_any_rank():
    xs = leaves((0,), (2, 3), (0,), (2, 1))
    assert_same(topsc.concat(xs, -1), torch.cat(xs, -1), xs)


def test_an_empty_part_still_widens_the_dtype():
    xs = leaves((2, 3), dtype=torch.float16) + leaves((0, 3))
    assert_same(topsc.concat(xs), torch.cat(xs), xs)


def test_scalars_are_an_error_that_suggests_stack():
    with pytest.raises(topsc.ShapeError, match="stack"):
        topsc.concat([torch.tensor(1.0), torch.tensor(2.0)])


@pytest.mark.parametrize("rank", [1, 2, 3, 4])
def test_the_ranked_forms_check_rank(rank):
    concat, axis = getattr(topsc, f"concat{rank}d"), [rank - 1] * (rank > 1)
    xs = leaves((2,) * rank, (2,) * rank)
    assert_same(concat(xs, *axis), torch.cat(xs, rank - 1), xs)
    with pytest.raises(topsc.ShapeError, match=rf"xs\[1\] must have rank {rank}, but has rank {rank + 1}"):
        concat([xs[0], xs[1][None]], *axis)


def test_add_axis_joins_along_a_new_axis_and_split_undoes_it():
    xs = leaves((1, 1, 5, 5), (1, 1, 5, 5))
    joined, info = topsc.concat(xs, 3, add_axis=True), topsc.split_info(xs, 3, add_axis=True)
    assert joined.shape == (1, 1, 5, 2, 5)
    assert_ints(info, [1, 1])
    assert_same(joined, torch.stack(xs, 3), xs)
    for cut in ({"sizes": info}, {"parts": 2}, {}):
        assert_same(topsc.split(topsc.stack(xs, 3), axis=3, add_axis=True, **cut), [x * 1 for x in xs], xs)


def test_unbind_gives_dense_slices():
    (x,) = leaves((2, 3, 4))
    parts = topsc.unbind(x, -2)
    assert all(part.is_contiguous() for part in parts)
    assert_same(parts, x.unbind(-2), [x])


@pytest.mark.parametrize(("order", "axis"), [("NCHW", 1), ("NHWC", 3)])
def test_order_names_the_channel_axis(order, axis):
    xs = leaves((2, 4, 4, 4), (2, 4, 4, 4))
    assert_same(topsc.concat(xs, order=order), torch.cat(xs, axis), xs)
    assert_same(topsc.depth_concat(xs, order), torch.cat(xs, axis), xs)
    assert_same(topsc.depth_split(xs[0], [1, 3], order), xs[0].split([1, 3], axis), xs[:1])
    assert_same(topsc.split_by_lengths(xs[0], [1, 3], 2, order=order), xs[0].split([1, 3], axis), xs[:1])


def test_order_and_axis_exclude_each_other():
    with pytest.raises(topsc.ShapeError, match="axis or order, not both"):
        topsc.concat([torch.ones(1, 1)] * 2, axis=1, order="NCHW")
    with pytest.raises(topsc.ShapeError, match="CHWN"):
        topsc.depth_split(torch.ones(1, 1), [1], order="CHWN")


def test_channels_last_parts_give_a_channels_last_result():
    xs = [x.contiguous(memory_format=torch.channels_last) for x in leaves((2, 3, 4, 5), (2, 6, 4, 5))]
    joined = topsc.depth_concat(xs)
    assert joined.stride() == torch.cat(xs, 1).stride()
    assert_same(joined, torch.cat(xs, 1), xs)


@pytest.mark.parametrize("sizes", [(3, 2, 4), [3, -1, 4], torch.tensor([3, 2, 4], dtype=torch.int32)])
def test_split_by_sizes(sizes):
    parts = topsc.split(torch.tensor([2, 2, 6, 6, 6, 0, 5, 7, 4]), sizes)
    assert [part.tolist() for part in parts] == [[2, 2, 6], [6, 6], [0, 5, 7, 4]]
    (x,) = leaves((2, 9))
    assert_same(topsc.split(x, sizes, axis=1), x.split([3, 2, 4], 1), [x])


def test_split_into_equal_parts():
    (x,) = leaves((2, 9))
    assert_same(topsc.split(x, parts=3, axis=-1), x.chunk(3, -1), [x])


@pytest.mark.parametrize(
    ("cut", "words"),
    [
        ({"sizes": [3, 2, 5]}, ["10", "9"]),
        ({"parts": 4}, ["4", "9"]),
        ({"sizes": 2}, ["parts=2", "NumPy", "PyTorch"]),
        ({"sizes": [9], "parts": 1}, ["not both"]),
        ({}, ["sizes", "parts"]),
    ],
)
def test_a_bad_split_says_why(cut, words):
    with pytest.raises(topsc.ShapeError) as caught:
        topsc.split(torch.ones(9), **cut)
    assert [word for word in words if word not in str(caught.value)] == []


def test_split_by_lengths_groups_the_lengths():
    (x,) = leaves((6, 2))
    assert_same(topsc.split_by_lengths(x, [1, 2, 0, 3], parts=2), x.split([3, 3]), [x])
    with pytest.raises(topsc.ShapeError, match=r"(?s)4.*3|3.*4"):
        topsc.split_by_lengths(x, [1, 2, 0, 3], parts=3)


def test_the_gradient_of_concat_is_views_at_the_offsets():
    xs, seed = leaves((2, 3), (2, 1), (2, 4)), torch.randn(2, 8)
    assert_ints(topsc.concat_offsets(xs, 1), [0, 3, 4])
    for gradient, x, start in zip(torch.autograd.grad(topsc.concat(xs, 1), xs, seed), xs, [0, 3, 4], strict=True):
        assert gradient.is_set_to(seed.narrow(1, start, x.shape[1]))


def test_the_gradient_of_split_is_one_launch_that_reads_no_zeros():
    (x,), seed = leaves((2, 9)), torch.randn(2, 2)
    with stand_in() as driver, topsc.backend("triton"):
        (gradient,) = torch.autograd.grad(topsc.split(x, [3, 2, 4], 1)[1], x, seed)
    assert torch.equal(gradient, torch.nn.functional.pad(seed, (3, 4)))
    _, backward = driver.launches
    pointers = {value for kind, value in zip(backward.types, backward.arguments, strict=True) if kind == "*fp32"}
    assert pointers == {seed.data_ptr(), gradient.data_ptr()}


def test_shapes_come_as_cpu_int32_tensors():
    x = torch.empty(2, 3, 5, 7, device="meta")
    assert_ints(topsc.shape(x), [2, 3, 5, 7])
    for axes in ([1, 2], [-3, -2], [1, 2, 1]):
        assert_ints(topsc.reduced_shape([2, 3, 5, 7], axes), [2, 1, 1, 7])
    assert_ints(topsc.reduced_shape(x, -1), [2, 3, 5, 1])
    assert_ints(topsc.reduced_shape(x), [1, 1, 1, 1])
    with pytest.raises(topsc.ShapeError, match="int32"):
        topsc.shape(torch.empty(2**31, device="meta"))


def test_nested_concats_are_one_launch_and_still_return_the_child():
    op = topsc.loads("""op f(a: [_], b: [_], c: [_]) {
        t = concat([a, b])
        return t, concat([t, concat([full([2], 1.0), full([1], 1.0)]), c], axis=-1)
    }""").f
    a, b, c = xs = leaves((3,), (2,), (4,))
    assert_same(op(a, b, c), [torch.cat([a, b]), torch.cat([a, b, torch.ones(3), c])], xs)
    assert len(op.inspect(a, b, c).forward) == 1


def test_meta_tensors_give_shapes_and_dtypes():
    xs = [torch.empty(2, 3, device="meta", dtype=torch.float16), torch.empty(2, 4, device="meta")]
    joined = topsc.concat(xs, 1)
    assert (joined.shape, joined.dtype, joined.is_meta) == ((2, 7), torch.float32, True)


def test_a_mismatch_names_the_input_the_axis_and_both_sizes():
    with pytest.raises(topsc.ShapeError) as caught:
        topsc.concat([torch.ones(2, 13), torch.ones(2, 13), torch.ones(2, 17)])
    assert [word for word in ("[2]", "axis 1", "13", "17") if word not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *[(name, lambda x, y: ([x, y],)) for name in ("concat", "stack", "concat2d", "split_info", "concat_offsets")],
        ("concat", lambda x, y: (x, y)),
        ("depth_concat", lambda x, y: ([x, y.T],)),
        ("split", lambda x, y: (x, [1, 5])),
        ("depth_split", lambda x, y: (x, [1, 5])),
        ("split_by_lengths", lambda x, y: (x, [1, 5], 2)),
        ("unbind", lambda x, y: (x, 2)),
        ("reduced_shape", lambda x, y: (x, 2)),
        ("shape", lambda x, y: (3,)),
    ],
)
def test_an_error_names_only_the_function_that_was_called(name, arguments):
    with pytest.raises(topsc.ShapeError, match=f"^{name}: ") as caught:
        getattr(topsc, name)(*arguments(torch.zeros(2, 3), torch.zeros(2, 7)))
    hidden = ("concatenate", "split_sizes", "split_axis", "split_lengths", "shape_of", ".tops", "return", "^")
    assert not any(word in str(caught.value) for word in hidden)
