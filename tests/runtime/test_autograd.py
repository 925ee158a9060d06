"""Ops under eager autograd, in each of its modes."""

import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import topsc

pytestmark = pytest.mark.usefixtures("each_backend")

ops = topsc.loads("""
op norm(x: [N, D], w: [D], eps: float = 1e-6) { return rms_norm(x, eps=eps) * w }
op mul(a: [N], b: [N]) { return a * b }
op add(a: [N], b: [N]) { return a + b }
op pair(a: [N], b: [N]) { return sin(a), cos(b), a > b }
op steps(a: [N], b: [N], c: [N]) { return floor(a) + detach(b) }
op quartic(x: [N]) { return sum(x ** 4) }
op halves(x: [N, 2*H]) { y = exp(x); return y, view(y[:, H:]), view(transpose(x, 0, 1)) }
op join(a: [N, _], b: [N, _]) { return concat([a, b * b], axis=1) }
op drop(x: [N]) { return dropout(x, 0.5) }
op nested(a: [N], b: [M], c: [N + M, 1]) { return concat([a, b]) + c[:, 0] }
op soft(x: [N, D]) { return softmax(x) }
""")


def norm(x, w):
    return F.rms_norm(x, w.shape, w, 1e-6)


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def gradients(function, inputs, seed=None):
    result = function(*inputs)
    seed = torch.linspace(-1, 1, result.numel()).view(result.shape) if seed is None else seed
    return torch.autograd.grad(result, [x for x in inputs if x.requires_grad], seed)


@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)])
def test_gradients_are_given_for_the_inputs_that_require_them(wanted):
    inputs = [x.detach().requires_grad_(want) for x, want in zip(leaves((3, 70), (70,)), wanted, strict=True)]
    assert_close(gradients(ops.norm, inputs), gradients(norm, inputs))


def test_a_cotangent_may_have_any_strides():
    inputs = leaves((4, 6), (6,))
    seeds = [torch.randn(4, 6), torch.randn(6, 4).T, torch.randn(6).expand(4, 6), torch.randn(9, 13)[1::2, 1::2]]
    for seed in [*seeds, torch.ones(()).expand(4, 6), torch.randn(25)[1:].view(4, 6)]:
        assert_close(gradients(ops.norm, inputs, seed), gradients(norm, inputs, seed))
        assert_close(gradients(ops.join, [inputs[0][:, :2], inputs[0][:, 2:]], seed)[0], seed[:, :2])


def test_cotangents_that_pytorch_has_not_written_out():
    a, b = leaves((3,), (3,))
    ops.mul(a, b).sgn().sum().backward()
    assert not a.grad.any()
    negated = torch.randn(3, dtype=torch.complex64).conj().imag
    assert_close(gradients(ops.mul, [a, b], negated), (negated * b, negated * a))
    x, w = leaves((4, 2), (2,))
    lookups = [lambda x, w, f=f: F.embedding(torch.tensor([1, 1]), f(x, w), sparse=True) for f in (ops.norm, norm)]
    assert_close(gradients(lookups[0], [x, w]), gradients(lambda x, w: norm(x, w)[[1, 1]], [x, w]))


def test_an_unused_result_gives_no_gradient_and_a_bool_has_none():
    a, b = leaves((5,), (5,))
    sine, _, greater = ops.pair(a, b)
    sine.sum().backward()
    assert_close(a.grad, a.cos())
    assert b.grad is None and not greater.requires_grad


def test_a_result_requires_a_gradient_only_if_its_inputs_do():
    assert [y.requires_grad for y in ops.pair(*leaves((5,)), torch.randn(5))] == [True, False, False]


def test_a_flat_function_gives_zeros_and_an_unused_input_none():
    a, b, c = leaves((4,), (4,), (4,))
    ops.steps(a, b, c).sum().backward()
    assert (a.grad.tolist(), b.grad, c.grad) == ([0] * 4, None, None)


def test_one_tensor_passed_twice_gets_both_gradients():
    (x,) = leaves((5,))
    ops.mul(x, x).sum().backward()
    assert_close(x.grad, 2 * x)


def test_a_shared_gradient_accumulates_apart():
    a, b = leaves((3,), (3,))
    seed = torch.ones(3)
    ops.add(a, b).backward(seed)
    a.grad.add_(1)
    ops.add(a, b).backward(seed)
    assert (a.grad.tolist(), b.grad.tolist(), seed.tolist()) == ([3] * 3, [2] * 3, [1] * 3)


def test_gradients_that_overlap_in_the_cotangent_accumulate_apart():
    inputs = leaves((2,), (3,), (5, 1))
    for _ in range(3):
        ops.nested(*inputs).backward(torch.ones(5))
    assert [x.grad.unique().tolist() for x in inputs] == [[3]] * 3


def test_views_share_memory_and_carry_gradients():
    (base,) = leaves((4, 4))
    x = base[1:]
    y, half, turned = ops.halves(x)
    assert half.is_set_to(y[:, 2:]) and turned.is_set_to(x.T)
    got = torch.autograd.grad(y.sum() + 2 * half.sum() + (turned**2).sum(), base)
    assert_close(got, torch.autograd.grad(x.exp().sum() + 2 * x.exp()[:, 2:].sum() + (x**2).sum(), base))


def test_editing_a_needed_tensor_is_autograds_usual_error():
    a, b = (x * 1 for x in leaves((3,), (3,)))
    product, total = ops.mul(a, b), ops.add(a, b)
    a.add_(1)
    total.mul_(2).sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_a_tensor_that_backward_does_not_read_is_let_go():
    a, b = (x * 1 for x in leaves((2, 3), (2, 3)))
    joined, gone = ops.join(a, b), weakref.ref(a)
    del a
    gc.collect()
    assert gone() is None
    joined.sum().backward()


def test_a_second_derivative():
    x = torch.tensor([0.5, 1.5], requires_grad=True)
    (first,) = torch.autograd.grad(ops.quartic(x), x, create_graph=True)
    assert_close(torch.autograd.grad(first.sum(), x)[0], torch.tensor([3.0, 27.0]))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [("norm", [(2, 3), (3,)]), ("join", [(1, 2), (1, 1)]), ("soft", [(1, 3)]), ("add", [(2,), (2,)])],
)
def test_gradcheck_and_gradgradcheck(name, shapes):
    inputs = leaves(*shapes, dtype=torch.float64)
    assert torch.autograd.gradcheck(ops[name], inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(ops[name], inputs, check_fwd_over_rev=True, fast_mode=True)


def test_second_derivatives_do_not_read_saved_statistics():
    inputs = leaves((2, 512), (512,), dtype=torch.float64)
    assert ops.norm.inspect(*inputs).saved_bytes

    def penalty(function):
        return lambda x, w: torch.autograd.grad(function(x, w).square().sum(), x, create_graph=True)[0]

    assert_close(gradients(penalty(ops.norm), inputs), gradients(penalty(norm), inputs))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_is_built_where_gradients_are_off(mode):
    inputs = leaves((2, 3), (3,))
    assert ops.norm(*inputs).requires_grad
    with mode():
        result = ops.norm(*inputs)
    assert not result.requires_grad and result.is_inference() == (mode is torch.inference_mode)
    assert_close(result, norm(*inputs))
    assert ops.norm(*inputs).requires_grad


def test_autocast_changes_nothing_inside_an_op():
    x, w, matrix = leaves((2, 8), (8,), (8, 8))
    with torch.autocast("cpu", torch.bfloat16):
        hidden = x @ matrix
        result = ops.norm(hidden, w)
        got = torch.autograd.grad(result.sum(), w)
    assert (hidden.dtype, result.dtype) == (torch.bfloat16, torch.float32)
    assert_close(got, torch.autograd.grad(norm(hidden.float(), w).sum(), w))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients_and_masks(reentrant):
    def block(x, w):
        return ops.drop(ops.norm(x, w).flatten())

    x, w = leaves((2, 256), (256,))
    result = checkpoint(block, x, w, use_reentrant=reentrant)
    result.sum().backward()
    assert_close((x.grad, w.grad), torch.autograd.grad(norm(x, w).flatten(), (x, w), 2.0 * (result != 0)))


def test_selective_checkpointing_keeps_matrix_products_and_runs_ops_again():
    x, w, m = leaves((2, 8), (8,), (8, 8))
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    result = checkpoint(lambda x: ops.norm(ops.norm(x, w) @ m, w), x, use_reentrant=False, context_fn=policy)
    want = norm(norm(x, w) @ m, w)
    assert_close(torch.autograd.grad(result, (x, w, m), x), torch.autograd.grad(want, (x, w, m), x))


def test_dropout_draws_its_seed_from_torchs_generator():
    x = torch.ones(64)
    masks = []
    for seed in (1, 1, None):
        if seed:
            torch.manual_seed(seed)
        masks.append(ops.drop(x))
    assert torch.equal(masks[0], masks[1]) and not torch.equal(masks[1], masks[2])


def test_batched_cotangents_are_refused_with_the_way_out():
    a, b = leaves((3,), (3,))
    with pytest.raises(topsc.ShapeError, match=r"torch\.func\.vmap"):
        torch.autograd.grad(ops.mul(a, b), a, torch.eye(3), is_grads_batched=True)


def test_retain_graph_allows_a_second_backward():
    a, b = leaves((3,), (3,))
    loss = ops.mul(a, b).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(a.grad, 2 * b)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_saved_tensor_hooks_may_change_the_layout():
    inputs = leaves((3, 256), (256,))
    want = gradients(norm, inputs)
    assert_close(gradients(ops.norm, inputs), want)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: torch.stack([t, t], -1), lambda t: t[..., 1]):
        assert_close(gradients(ops.norm, inputs), want)


def test_a_hook_that_hands_back_another_tensor_is_an_error():
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: t[:1], lambda t: t)
    with hooks, pytest.raises(topsc.ShapeError, match=r"mul_backward: . must be torch.float32 \[4\]"):
        gradients(ops.mul, leaves((4,), (4,)))


def test_backward_uses_the_backend_of_its_forward(driver):
    a, b = leaves((3,), (3,))
    with topsc.backend("triton"):
        launched = ops.mul(a, b)
    with topsc.backend("torch"):
        evaluated = ops.mul(a, b)
        launched.sum().backward()
    with topsc.backend("triton"):
        evaluated.sum().backward()
    assert [launch.name.startswith("mul_backward") for launch in driver.launches] == [False, True]
    assert "mul" in launched.grad_fn.name()
