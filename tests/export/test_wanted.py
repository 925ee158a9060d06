"""An exported backward pass works out only the gradients that are wanted."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from standalone import agree, exported, leaf, spaced

SPEC = """
op norm(x: [N, D], w: [D], b: [D]) { return layer_norm(x) * w + b }
op scale(x: [N, D], w: [D]) { return x * w }
op beside(a: [N, D], b: [N, D]) { return concat([a, exp(b)]) }
op gated(xs: list[N, 4], w: [1]) { return exp(concat(xs, axis=1)) * w }
"""
with_spec = exported(SPEC, "N=600", "D=32", "xs=20")


def norm(x, w, b):
    return F.layer_norm(x, w.shape) * w + b


def given_to_backward(kernels, call):
    """For each launch of the backward pass, how many elements the tensors that it is given have in all."""
    launch, sizes = kernels._launch, []

    def noted(kernel, programs, *arguments, **options):
        if "backward" in kernel.__name__:
            sizes.append(sum(each.numel() for each in arguments if torch.is_tensor(each)))
        launch(kernel, programs, *arguments, **options)

    kernels._launch = noted
    try:
        call()
    finally:
        kernels._launch = launch
    return sizes


@pytest.mark.parametrize("is_tuned", [True, False])
@with_spec
def test_each_choice_of_gradients_is_right_and_takes_fewer_tensors_than_any_wider_one(kernels, is_tuned):
    taken = {}
    for wanted in list(itertools.product([False, True], repeat=3))[1:]:
        given = [torch.randn(600, 32) if is_tuned else spaced(torch.randn(5, 32)), torch.randn(32), torch.randn(32)]
        given = [tensor.requires_grad_(wants) for tensor, wants in zip(given, wanted, strict=True)]
        taken[wanted] = given_to_backward(kernels, lambda given=given: agree(kernels.norm, norm, *given))
    assert any("general" in name for name in kernels.launched) != is_tuned
    for fewer, more in itertools.permutations(taken, 2):
        assert sum(taken[fewer]) < sum(taken[more]) or any(a > b for a, b in zip(fewer, more, strict=True))
    assert not is_tuned or [len(taken[True, False, False]), len(taken[True, True, True])] == [1, 2]


@with_spec
def test_a_tensor_that_only_an_unwanted_gradient_reads_is_not_saved(kernels):
    x, w = leaf(600, 32) * 1, torch.randn(32)
    result = kernels.scale(x, w)
    assert [tensor.shape for tensor in result.grad_fn.saved_tensors if tensor is not None] == [w.shape]
    x.add_(1)
    result.sum().backward()


@with_spec
def test_a_gradient_that_is_a_view_is_given_where_no_kernel_runs(kernels):
    agree(kernels.beside, lambda a, b: torch.cat([a, b.exp()]), leaf(3, 4), torch.randn(3, 4))
    assert not any("backward" in name for name in kernels.launched)


@with_spec
def test_a_long_list_gets_its_gradients_only_if_one_of_them_is_wanted(kernels):
    for wanted in ([], [3], range(20)):
        xs = [torch.randn(3, 4).requires_grad_(place in wanted) for place in range(20)]
        for w in [leaf(1), *[torch.randn(1)] * bool(wanted)]:
            agree(kernels.gated, lambda xs, w: torch.cat(xs, 1).exp() * w, xs, w, tolerance=1e-4)


@exported("op scale(x: [N, D], w: [D]) { return x * w }", "N=4", "D=16", "--no-grad", "x,w")
def test_with_gradients_off_a_parameter_counts_as_a_constant(kernels):
    with torch.no_grad():
        kernels.scale(leaf(4, 16), leaf(16))
    assert kernels.launched == ["scale_forward"]
