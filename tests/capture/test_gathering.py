"""The backward pass's glue runs inside regions: sums over readers, the gradients of views, and those of biases."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same_call, heavy_calls
from torch.testing import assert_close

import topsc


def residual(x, w, b):
    y = x + F.linear(F.layer_norm(x, [8]), w[:8], b[:8])
    return y + F.linear(F.layer_norm(y, [8]), w[8:16], b[8:16]).tanh()


def three_readers(x, w, b):
    normed = F.rms_norm(x, [8])
    return (normed @ w.T).sin() + (normed @ w.T * 2).cos() * (normed @ w.T).tanh()


def packed_attention(x, w, b):
    q, k, v = F.linear(x.sin(), w, b).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind()
    return F.scaled_dot_product_attention(q, k, v)


def parts_for_two_regions(x, w, b):
    gate, rest = torch.addmm(b, x.flatten(0, 1), w.T).split([8, 16], -1)
    return (rest.tanh() @ w[:16]) * gate.sigmoid()


def transposed_linear(x, w, b):
    turned = x.sin().transpose(0, 1)
    return F.linear(turned, w, b).tanh() * F.linear(turned, w, b * 2).cos()


def batched_product(x, w, b):
    heads = (x * b[:8]).unflatten(-1, (2, 4))
    return torch.einsum("bshd,bthd->bhst", heads.sin(), heads.cos()).tanh()


FUNCTIONS = [residual, three_readers, packed_attention, parts_for_two_regions, transposed_linear, batched_product]


def arguments(batch=2, length=5, dtype=torch.float32):
    return [torch.randn(size, dtype=dtype, requires_grad=True) for size in [(batch, length, 8), (24, 8), (24,)]]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradients_are_eagers_and_no_activation_is_left_to_autograd(function):
    fused, given = topsc.fuse(function), arguments(3, 70)
    with topsc.backend("interpret"):
        assert_same_call(function, fused, *arguments())
    for sizes in [(1, 5), (3, 1), (4, 7)]:
        assert_same_call(function, fused, *arguments(*sizes))
    cotangent = torch.randn_like(function(*given))
    report = topsc.explain(lambda: torch.autograd.grad(function(*given), given, cotangent, allow_unused=True))
    glue = [call for call in report.left + report.backward.left if not call.is_heavy]
    assert all(call.bytes <= 3 * given[1].nbytes for call in glue), report


@pytest.mark.parametrize("function", [residual, parts_for_two_regions])
def test_second_derivatives_reach_the_bias(function):
    assert torch.autograd.gradgradcheck(topsc.fuse(function), arguments(1, 2, torch.float64), fast_mode=True)


def test_a_bias_alone_may_need_a_gradient():
    x, w, b = arguments()
    assert_same_call(packed_attention, topsc.fuse(packed_attention), x.detach(), w.detach(), b)


def test_results_that_share_only_an_input_each_have_a_backward_pass():
    def function(x, w, b):
        return x.sin().exp() @ w.T, x @ w.T, F.linear(x, w, b), x[..., :4] @ w[:4]

    def gradients(function):
        given = [each.clone().detach().requires_grad_() for each in inputs]
        for result in function(*given):
            result.square().sum().backward()
        return [each.grad for each in given]

    inputs = arguments()
    assert_close(gradients(topsc.fuse(function)), gradients(function), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("returned", ["made by a region", "made by a product"])
def test_a_returned_tensor_sees_the_gradients_of_the_products_that_read_it(returned):
    def function(x, w, b):
        y = x.sin() if returned == "made by a region" else F.linear(x, w[:8], b[:8])
        return y, (y @ w.T) * (y @ w.T) * (y @ w.T)

    def gradients(function):
        y, z = function(*given)
        return torch.autograd.grad(z.sum() + y.sum(), [y, *given], materialize_grads=True)

    given = arguments()
    assert_close(gradients(topsc.fuse(function)), gradients(function), rtol=1e-4, atol=1e-2)


def test_under_autocast_three_products_share_one_cast():
    given = arguments()
    with torch.autocast("cpu"):
        assert_same_call(three_readers, topsc.fuse(three_readers), *given, tolerance=6e-2)
        first = topsc.explain(three_readers, *given).regions[0]
    assert first.launches[0].bytes_written <= given[0].nbytes / 2 + 4 * 10  # and a scale for each row


def test_attention_gets_aligned_strides_where_the_batch_is_one():
    """Its kernels for a GPU check those of axes of size 1 too."""
    with heavy_calls() as calls:
        topsc.fuse(packed_attention)(*arguments(1))
    name, *operands = calls[-1]
    assert "attention" in name and all(step % 4 == 0 for _, strides in operands[:3] for step in strides[:-1])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_products_are_eagers_on_operands_that_lie_as_eagers(function):
    fused, seen = topsc.fuse(function), []
    fused(*arguments())
    for each in (function, fused):
        with heavy_calls() as calls:
            each(*arguments())
        seen.append(calls)
    assert seen[0] and seen[0] == seen[1]


def bias_from_a_linear_layer(x, w, b):
    return F.linear(x.cos(), w, F.linear(x, w, b)[0]).sin()


def bias_that_is_then_written(x, w, b):
    bias = b @ w
    y = F.linear(x, w, bias)
    bias[::2] = 0
    return y.sin() + bias


@pytest.mark.parametrize("function", [bias_from_a_linear_layer, bias_that_is_then_written])
def test_a_computed_bias_passes_its_whole_gradient_on(function):
    x, w, b = (torch.randn(shape, requires_grad=True) for shape in [(3, 4), (4, 4), (4,)])
    assert_same_call(function, topsc.fuse(function), x, w, b)
