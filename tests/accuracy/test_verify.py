"""`topsc.verify` passes a spec that means what the PyTorch body does, and names what differs in any other."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import topsc


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias, self.eps = nn.Parameter(torch.randn(32)), nn.Parameter(torch.zeros(32)), 1e-3

    @topsc.op("op norm(x: [..., D], weight: [D], eps: float) { y = rms_norm(x, eps=eps) * weight; return y }")
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight

    @topsc.op(forward.op)
    def with_bias(self, x):
        return F.rms_norm(x, [32], self.weight, self.eps) + self.bias


def verified(spec, body, *args):
    return topsc.verify(topsc.op(f"op f(x: [N]) {{ return {spec} }}")(body), *(args or [torch.randn(16)]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_each_result_and_gradient_gets_its_error_and_nothing_changes(each_backend, dtype):
    model, x = Norm().to(dtype), torch.randn(5, 32, dtype=dtype)
    with torch.no_grad():
        report = topsc.verify(model, x)
    assert report.holds and list(report.results) == ["y"] and list(report.gradients) == ["x", "weight"]
    assert report.gradients["x"].error < 20 * torch.finfo(dtype).eps and "d_weight" in str(report)
    assert model.weight.grad is None and not x.requires_grad


def test_a_wrong_result_is_an_assertion_error_with_its_size():
    with pytest.raises(AssertionError, match=r"(?s)f differs from its PyTorch body.*FAILED") as caught:
        verified("1.01 * x", lambda x: x)
    report = caught.value.report
    assert [report.results["out"].error, report.gradients["x"].error] == pytest.approx([0.01, 0.01], rel=1e-3)
    assert isinstance(caught.value, topsc.TopsError) and not report


def test_a_wrong_gradient_is_found_where_the_results_agree():
    with pytest.raises(AssertionError) as caught:
        verified("x * detach(x)", lambda x: x * x)
    assert caught.value.report.results["out"].holds
    assert caught.value.report.gradients["x"].error == pytest.approx(0.5)


def test_a_parameter_that_the_spec_forgets_is_found_while_it_is_still_zero():
    with pytest.raises(AssertionError) as caught:
        topsc.verify(Norm().with_bias, x=torch.randn(5, 32))
    assert [name for name, each in caught.value.report.gradients.items() if not each.holds] == ["bias"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x[:3], r"its shape should be \[3\]"),
        (lambda x: x.double(), "its dtype should be f64"),
        (lambda x: x / 0, "differ in being NaN or infinite"),
        (lambda x: (x, x), "f gives 1 result, but its body gives 2"),
        (lambda x: ..., "has no body to compare f with"),
        (lambda x: None, "has no body to compare f with"),
    ],
)
def test_other_differences_are_named(body, message):
    with pytest.raises(topsc.TopsError, match=message):
        verified("x", body)


def test_the_bodys_own_rounding_is_not_held_against_the_op():
    report = verified("(x + 300) - 300", lambda x: (x + 300) - 300, torch.randn(16).bfloat16())
    assert report.results["out"].error < 1e-3 and "against the body in float64" in report.results["out"].note


def test_lists_ints_and_chosen_gradients():
    @topsc.op("op f(xs: list[_], i: i64[K]) { y = take(concat(xs), i); return [y, y > 0], split_info(xs), len(xs) }")
    def f(xs, i):
        y = torch.cat(xs)[i]
        return [y, y > 0], [len(x) for x in xs], len(xs)

    report = topsc.verify(f, (torch.randn(2), torch.randn(3, requires_grad=True)), torch.tensor([4, 0, 4]))
    assert len(report.results) == 4 and list(report.gradients) == ["xs[1]"]


def test_a_body_that_works_in_place_gets_a_copy():
    x = torch.ones(4)
    assert verified("2 * x", lambda x: x.mul_(2), x) and x.tolist() == [1] * 4


def test_what_cannot_be_compared_is_refused_with_the_reason():
    with pytest.raises(topsc.TopsError, match="other random numbers"):
        verified("dropout(x, 0.5)", lambda x: F.dropout(x, 0.5))
    with pytest.raises(topsc.TopsError, match="meta tensors have no values"):
        verified("x", lambda x: x, torch.empty(3, device="meta"))
    with pytest.raises(TypeError, match=r"takes a function that has @topsc\.op"):
        topsc.verify(Norm.forward.op, torch.ones(32))
