"""Hand-written functions, fused, against eager: values, gradients, strides, aliasing and mutation."""

import pytest
import torch
from against_eager import assert_same_call, checked
from small_functions import COVERED, MIXED, arguments_of

import topsc

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


def tolerance(name):
    """These round to bf16 on the way to f32 results, and a fused op rounds less often."""
    return 6e-2 if name in ("rms_norm_in_f32", "autocast_inside") else None


@pytest.mark.parametrize("name", COVERED)
def test_a_function_is_fused_whole_and_agrees_with_eager(name):
    report = checked(COVERED[name], *arguments_of(COVERED[name]), tolerance=tolerance(name))
    assert report.regions
    assert [call for call in report.left if not call.is_heavy] == []


@pytest.mark.parametrize("name", MIXED)
def test_what_must_stay_with_pytorch_behaves_as_in_eager(name):
    checked(MIXED[name], *arguments_of(MIXED[name]))


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", COVERED | MIXED)
def test_every_function_agrees_in_every_grad_mode_and_with_symbolic_sizes(name, dynamic, mode):
    function = (COVERED | MIXED)[name]
    if mode is not torch.enable_grad and name in ("hooks_a_gradient", "makes_a_leaf"):
        pytest.skip("it calls autograd")
    torch._dynamo.reset()
    arguments, compiled = arguments_of(function), torch.compile(function, backend="topsc", dynamic=dynamic)
    with topsc.backend("interpret"), mode():
        assert_same_call(function, compiled, *arguments, tolerance=tolerance(name))


@pytest.mark.parametrize("name", ["data_dependent_shape", "item"])
def test_sizes_and_numbers_that_depend_on_data_need_no_graph_break(name, interpreted):
    function = MIXED[name]
    assert_same_call(function, torch.compile(function, backend="topsc", fullgraph=True), *arguments_of(function))


def test_integers_and_masks_become_floats_of_the_default_dtype():
    def function(n, mask):
        return n / 3, n * 0.1, mask * 0.1, torch.where(mask, 0.1, 0.2), n.sin()

    arguments = arguments_of(function)
    torch.set_default_dtype(torch.float64)
    try:
        assert checked(function, *arguments).share == 1
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_op_with_a_long_name_has_a_second_launch(interpreted):
    name = "a_name_as_long_as_those_that_regions_are_given"
    weight = torch.ones(8, requires_grad=True)
    op = topsc.loads(f"op {name}(x: [N, D], w: [D]) {{ return x * w }}")[name]
    op(torch.ones(3000, 8), weight).sum().backward()
    assert weight.grad.tolist() == [3000] * 8
