"""An exported op behaves under autograd as PyTorch's own ops do."""

import itertools

import pytest
import torch
import torch.utils.checkpoint
from standalone import agree, exported, leaf

SPEC = """
op mix(a: [N, D], b: [N, D], w: [D]) { return a * w, log(b), floor(a), a > 0 }
op steps(x: [N, D]) { return floor(x) }
op both(x: [N, D]) { return floor(x), log(x) }
op join(a: [N, _], b: [N, _]) { return concat([a, b], axis=1) }
op add(a: [N, D], b: [N, D]) { return a + b }
op beside(a: [N, D], b: [N, D], c: [2*N, D]) { return concat([a, b]) + c }
op column(a: [N, 1], b: [N]) { return a[:, 0] + b }
op overlap(a: [N, D], b: [N, D], c: [N, 1]) { return concat([a, c], axis=1) + concat([c, b], axis=1) }
op drop(x: [N, D], p: float = 0.25, training: bool = true) { return dropout(x, p, training) }
op lookup(table: [V, D], index: i64[N]) { return take(table, index) }
"""
with_spec = exported(SPEC, "N=4", "D=16", "V=5")


def mix(a, b, w):
    return a * w, b.log(), a.floor(), a > 0


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3)))
@with_spec
def test_any_inputs_may_need_gradients_and_any_results_may_be_used(kernels, wanted):
    given = [torch.rand(shape) + 0.5 for shape in ((4, 16), (4, 16), (16,))]
    given = [tensor.requires_grad_(needs) for tensor, needs in zip(given, wanted, strict=True)]
    for used in ([0, 1, 2], [0], [1], [2]):
        agree(kernels.mix, mix, *given, used=used)


@with_spec
def test_an_input_that_no_used_result_depends_on_gets_none_and_one_under_floor_gets_zeros(kernels):
    a, b, w = leaf(4, 16), leaf(4, 16), leaf(16)
    kernels.mix(a, b, w)[2].sum().backward()
    assert (b.grad, w.grad) == (None, None)
    assert not a.grad.any()
    assert not torch.autograd.grad(kernels.steps(b).sum(), b)[0].any()


@with_spec
def test_an_unused_result_with_an_infinite_derivative_adds_no_nan(kernels):
    for shape in ((4, 16), (1, 1)):
        x = torch.zeros(shape, requires_grad=True)
        assert torch.equal(torch.autograd.grad(kernels.both(x)[0].sum(), x)[0], torch.zeros(shape))


@exported("op scale(x: [N, D], w: [D]) { return x * w }", "N=4", "D=16", "--no-grad", "w")
def test_no_grad_saves_the_work_for_a_constant_and_still_serves_a_call_that_wants_its_gradient(kernels):
    x, w = leaf(4, 16), torch.randn(16)
    result = kernels.scale(x, w)
    assert [tensor.shape for tensor in result.grad_fn.saved_tensors] == [w.shape]
    agree(kernels.scale, torch.mul, x, w)
    assert set(kernels.launched) == {"scale_forward", "scale_backward"}
    agree(kernels.scale, torch.mul, x, w.requires_grad_())


@with_spec
def test_the_gradients_of_a_concat_are_views_with_no_launch(kernels):
    a, b, cotangent = leaf(4, 3), leaf(4, 5), torch.randn(4, 8)
    gradients = torch.autograd.grad(kernels.join(a, b), [a, b], cotangent)
    assert [gradient.data_ptr() for gradient in gradients] == [cotangent.data_ptr(), cotangent[:, 3:].data_ptr()]
    assert len(kernels.launched) == 1


@with_spec
def test_gradients_that_share_memory_accumulate_apart(kernels):
    for op, given in ((kernels.add, [leaf(1, 4), leaf(1, 4)]), (kernels.overlap, [leaf(1, 4), leaf(1, 4), leaf(1, 1)])):
        for _ in range(3):
            (op(*given) * 2).sum().backward()
        assert [tensor.grad.tolist() for tensor in given[:2]] == [[[6.0] * 4]] * 2


@with_spec
def test_one_tensor_passed_twice_gets_both_gradients(kernels):
    agree(lambda x: kernels.join(x, x), lambda x: torch.cat([x, x], 1), leaf(4, 16))


@with_spec
def test_a_cotangent_without_memory_counts_as_zeros(kernels):
    a, b, w = leaf(4, 16), leaf(4, 16), leaf(16)
    kernels.mix(a, b, w)[0].sgn().sum().backward()
    assert not a.grad.any()


@with_spec
def test_editing_a_saved_input_is_autograds_usual_error(kernels):
    a = leaf(4, 16) * 1
    result = kernels.mix(a, leaf(4, 16), leaf(16))[0]
    a.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@with_spec
def test_a_second_derivative_is_refused(kernels):
    x = leaf(4, 16)
    with pytest.raises(NotImplementedError, match="both: an exported op has no second derivative"):
        torch.autograd.grad(kernels.both(x)[1].sum(), x, create_graph=True)


@with_spec
def test_checkpointing_and_inference_mode_work(kernels):
    def checkpointed(*given):
        return torch.utils.checkpoint.checkpoint(kernels.mix, *given, use_reentrant=False)

    given = leaf(4, 16), torch.rand(4, 16), leaf(16)
    agree(checkpointed, mix, *given)
    with torch.inference_mode():
        torch.testing.assert_close(kernels.mix(*given), mix(*given))


@with_spec
def test_dropout_follows_the_seed_and_draws_the_same_mask_in_backward(kernels):
    x = torch.ones(40, 100, requires_grad=True)
    torch.manual_seed(1)
    first, second = kernels.drop(x), kernels.drop(x)
    torch.manual_seed(1)
    assert torch.equal(kernels.drop(x), first)
    assert not torch.equal(first, second)
    torch.testing.assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    assert abs((first == 0).float().mean() - 0.25) < 0.03
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    assert torch.equal(kernels.drop(x, training=False), x)
    assert torch.equal(kernels.drop(x, 0.0), x)
    assert not kernels.drop(x, 1.0).any()
    with pytest.raises(ValueError, match=r"p = 1\.5"):
        kernels.drop(x, 1.5)


@pytest.mark.parametrize("deterministic", [False, True])
@with_spec
def test_the_gradient_of_take_adds_repeats_and_has_no_atomics_in_deterministic_mode(kernels, deterministic):
    torch.use_deterministic_algorithms(deterministic)
    try:
        for dtype in (torch.float32, torch.bfloat16):
            agree(kernels.lookup, lambda table, at: table[at], leaf(5, 16, dtype=dtype), torch.tensor([1, 1, -4, 0]))
    finally:
        torch.use_deterministic_algorithms(False)
    assert any("deterministic" in name for name in kernels.launched) == deterministic


@pytest.mark.parametrize("name", ["add", "beside", "column"])
@with_spec
def test_gradients_that_are_views_of_one_tensor_accumulate_apart(kernels, name):
    shapes = {"add": [(4, 16)] * 2, "beside": [(4, 16), (4, 16), (8, 16)], "column": [(4, 1), (4,)]}[name]
    given = [leaf(*shape) for shape in shapes]
    for _ in range(3):
        result = getattr(kernels, name)(*given)
        (result * torch.ones_like(result)).sum().backward()
    assert [tensor.grad.unique().tolist() for tensor in given] == [[3]] * len(given)
