"""Rules for ATen's element-wise ops, reductions and norms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from topsc.capture.rules import Rule, axes_of, from_end, rule
from topsc.capture.terms import Inexpressible, Term, cast, formula, reduce, reshape

_PLAIN = {
    "mul": ("product", "{0} * {1}"),
    "neg": ("negated", "-{0}"),
    "remainder": ("remainder", "{0} % {1}"),
    "maximum max.other": ("larger", "maximum({0}, {1})"),
    "minimum min.other": ("smaller", "minimum({0}, {1})"),
    "eq": ("mask", "{0} == {1}"),
    "ne": ("mask", "{0} != {1}"),
    "lt": ("mask", "{0} < {1}"),
    "le": ("mask", "{0} <= {1}"),
    "gt": ("mask", "{0} > {1}"),
    "ge": ("mask", "{0} >= {1}"),
    "isnan": ("mask", "{0} != {0}"),
    "bitwise_and": ("mask", "{0} & {1}"),
    "bitwise_or": ("mask", "{0} | {1}"),
    "bitwise_xor": ("mask", "{0} ^ {1}"),
    "bitwise_not": ("mask", "~{0}"),
    "where.self": ("chosen", "where({0}, {1}, {2})"),
    "relu": ("activated", "relu({0})"),
    "abs": ("magnitude", "abs({0})"),
    "sign sgn": ("signs", "sign({0})"),
    "floor": ("rounded", "floor({0})"),
}
_OF_FLOATS = {
    **{name: ("value", f"{name}({{0}})") for name in ("exp", "expm1", "log", "log1p", "erf")},
    **{name: ("activated", f"{name}({{0}})") for name in ("tanh", "sigmoid", "silu")},
    "sqrt": ("root", "sqrt({0})"),
    "rsqrt": ("scale", "rsqrt({0})"),
    "sin": ("sine", "sin({0})"),
    "cos": ("cosine", "cos({0})"),
    "reciprocal": ("inverse", "1 / {0}"),
    "log2": ("value", "log({0}) * 1.4426950408889634"),
    "log10": ("value", "log({0}) * 0.4342944819032518"),
    "mish": ("activated", "{0} * tanh(softplus({0}))"),
    "hardsigmoid": ("activated", "where({0} <= -3, 0, where({0} >= 3, 1, ({0} + 3) / 6))"),
    "hardswish": ("activated", "where({0} <= -3, 0, where({0} >= 3, {0}, {0} * ({0} + 3) / 6))"),
}


def _floats(out: Tensor, *operands: Any) -> Sequence[Any]:
    """Where no tensor is a float, PyTorch computes in its default dtype, and the language in f32."""
    tensors = [x for x in operands if isinstance(x, Term)]
    if out.dtype == torch.float32 or not out.dtype.is_floating_point or any(x.dtype.is_floating_point for x in tensors):
        return operands
    return [cast(x, out.dtype) if isinstance(x, Term) and x.dtype != torch.bool else x for x in operands]


def _elementwise(name: str, template: str, needs_floats: bool = False) -> Rule:
    def apply(out: Tensor, *operands: Any) -> Term:
        operands = (cast(operands[0], out.dtype),) if needs_floats else tuple(_floats(out, *operands))
        return formula(template, name, out.dtype, *operands)

    return apply


for _names, _entry in _PLAIN.items():
    rule(_names)(_elementwise(*_entry))
for _names, _entry in _OF_FLOATS.items():
    rule(_names)(_elementwise(*_entry, needs_floats=True))


def _sum(sign: str, out: Tensor, a: Any, b: Any, alpha: Any) -> Term:
    a, b = _floats(out, a, b)
    name = "total" if sign == "+" else "difference"
    if isinstance(alpha, int | float) and alpha == 1:
        return formula(f"{{0}} {sign} {{1}}", name, out.dtype, a, b)
    if not isinstance(b, Term) or b.dtype.is_floating_point != out.dtype.is_floating_point or b.dtype == torch.bool:
        raise Inexpressible("`alpha` is captured only where it scales a tensor of the result's kind")
    return formula(f"{{0}} {sign} {{2}} * {{1}}", name, out.dtype, a, b, alpha)


@rule("add")
def add(out: Tensor, a: Any, b: Any, alpha: Any = 1) -> Term:
    return _sum("+", out, a, b, alpha)


@rule("sub")
def sub(out: Tensor, a: Any, b: Any, alpha: Any = 1) -> Term:
    return _sum("-", out, a, b, alpha)


@rule("rsub")
def rsub(out: Tensor, a: Any, b: Any, alpha: Any = 1) -> Term:
    return _sum("-", out, b, a, alpha)


@rule("div")
def div(out: Tensor, a: Any, b: Any, rounding_mode: str | None = None) -> Term:
    if rounding_mode is None:
        return formula("{0} / {1}", "ratio", out.dtype, *_floats(out, a, b))
    if rounding_mode == "floor":
        return floor_divide(out, a, b)
    raise Inexpressible("the language has no division that rounds towards zero")


@rule("floor_divide")
def floor_divide(out: Tensor, a: Any, b: Any) -> Term:
    return formula("{0} // {1}", "quotient", out.dtype, *_floats(out, a, b))


@rule("pow")
def power(out: Tensor, a: Any, b: Any) -> Term:
    return formula("{0} ** {1}", "power", out.dtype, *_floats(out, a, b))


def _logical(template: str) -> Rule:
    def apply(out: Tensor, *operands: Term) -> Term:
        return formula(template, "mask", torch.bool, *(cast(x, torch.bool) for x in operands))

    return apply


for _name, _template in {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"}.items():
    rule(f"logical_{_name}")(_logical(_template))


def _in_dtype_of(x: Term, value: Any) -> Any:
    """An operand that is converted to the dtype of `x`, and so takes no part in promotion."""
    if isinstance(value, Term):
        return cast(value, x.dtype)
    if isinstance(value, torch.SymInt | torch.SymFloat) or x.dtype.is_floating_point:
        if isinstance(value, torch.SymFloat) and not x.dtype.is_floating_point:
            raise Inexpressible("it puts a float that varies into a tensor of integers")
        return value
    return bool(value) if x.dtype == torch.bool else int(value)


@rule("masked_fill")
def masked_fill(out: Tensor, x: Term, mask: Term, value: Any) -> Term:
    return formula("where({0}, {1}, {2})", "masked", out.dtype, mask, _in_dtype_of(x, value), x)


@rule("clamp.default")
def clamp(out: Tensor, x: Term, min: Any = None, max: Any = None) -> Term:
    bounds = {name: bound for name, bound in (("min", min), ("max", max)) if bound is not None}
    named = ", ".join(f"{name}={{{place}}}" for place, name in enumerate(bounds, 1))
    return formula(f"clamp({{0}}, {named})", "clamped", out.dtype, cast(x, out.dtype), *bounds.values())


rule("clamp_min.default")(lambda out, x, bound: clamp(out, x, min=bound))
rule("clamp_max.default")(lambda out, x, bound: clamp(out, x, max=bound))


@rule("hardtanh")
def hardtanh(out: Tensor, x: Term, min_val: Any = -1, max_val: Any = 1) -> Term:
    """Unlike `clamp`, it has no gradient at its bounds."""
    bounds = _in_dtype_of(x, min_val), _in_dtype_of(x, max_val)
    return formula("where({0} <= {1}, {1}, where({0} >= {2}, {2}, {0}))", "clamped", out.dtype, x, *bounds)


@rule("threshold")
def threshold(out: Tensor, x: Term, limit: Any, value: Any) -> Term:
    operands = x, _in_dtype_of(x, limit), _in_dtype_of(x, value)
    return formula("where({0} <= {1}, {2}, {0})", "activated", out.dtype, *operands)


@rule("leaky_relu")
def leaky_relu(out: Tensor, x: Term, slope: Any = 0.01) -> Term:
    return formula("where({0} > 0, {0}, {0} * {1})", "activated", out.dtype, x, slope)


@rule("elu")
def elu(out: Tensor, x: Term, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Term:
    """The inner `where` keeps the branch that is not taken finite, so that its zero gradient stays zero."""
    template = "where({0} > 0, {0} * {2}, expm1(where({0} > 0, 0, {0}) * {3}) * ({1} * {2}))"
    return formula(template, "activated", out.dtype, x, alpha, scale, input_scale)


@rule("gelu")
def gelu(out: Tensor, x: Term, approximate: str = "none") -> Term:
    return formula("gelu({0})" if approximate == "none" else 'gelu({0}, "tanh")', "activated", out.dtype, x)


@rule("softplus")
def softplus(out: Tensor, x: Term, beta: Any = 1, limit: Any = 20) -> Term:
    if (beta, limit) == (1, 20):
        return formula("softplus({0})", "activated", out.dtype, x)
    template = "where({0} * {1} > {2}, {0}, log1p(exp(where({0} * {1} > {2}, 0, {0} * {1}))) / {1})"
    return formula(template, "activated", out.dtype, x, beta, limit)


def _reduction(function: str, converts_first: bool = False) -> Rule:
    def apply(out: Tensor, x: Term, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Term:
        if converts_first and (dtype is not None or out.dtype.is_floating_point):
            x = cast(x, out.dtype)
        # The language sums and multiplies all integers as i64.
        made = torch.int64 if converts_first and not out.dtype.is_floating_point else out.dtype
        return cast(reduce(function, x, axes_of(len(x.shape), dim), keepdim, made), out.dtype)

    return apply


for _name in ("sum", "mean", "prod", "logsumexp"):
    rule(_name)(_reduction(_name, converts_first=True))
for _names, _function in {"amax max.default": "max", "amin min.default": "min"}.items():
    rule(_names)(_reduction(_function))
for _name in ("any", "all"):
    rule(f"{_name}.default {_name}.dim")(_reduction(_name))
for _name in ("argmax", "argmin"):
    rule(_name)(_reduction(_name))


@rule("var.correction")
def var(out: Tensor, x: Term, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Term:
    if not isinstance(correction, int | float | None):
        raise Inexpressible("its correction varies")
    options = "" if correction in (None, 1) else f", correction={correction}"
    return reduce("var", x, axes_of(len(x.shape), dim), keepdim, out.dtype, options)


def _root(square: Term) -> Term:
    """A square root whose gradient at 0 is 0, as those of `std` and `norm` are."""
    return formula("where({0} == 0, 0, sqrt(where({0} == 0, 1, {0})))", "root", square.dtype, square)


@rule("std.correction")
def std(out: Tensor, x: Term, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Term:
    return _root(var(out, x, dim, correction, keepdim))


@rule("linalg_vector_norm")
def vector_norm(out: Tensor, x: Term, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Term:
    if ord not in (1, 2):
        raise Inexpressible("of the vector norms, only the 1-norm and the 2-norm are captured")
    powers = formula("abs({0})" if ord == 1 else "{0} ** 2", "power", out.dtype, cast(x, out.dtype))
    total = reduce("sum", powers, axes_of(len(x.shape), dim), keepdim, out.dtype)
    return total if ord == 1 else _root(total)


def _softmax(function: str) -> Rule:
    def apply(out: Tensor, x: Term, dim: int, half_to_float: bool) -> Term:
        if not x.shape:
            raise Inexpressible("it is over a 0-d tensor")
        axis = from_end(len(x.shape), axes_of(len(x.shape), dim))
        return formula(f"{function}({{0}}, axis={axis})", "scores", out.dtype, cast(x, out.dtype))

    return apply


rule("_softmax")(_softmax("softmax"))
rule("_log_softmax")(_softmax("log_softmax"))


def _affine(x: Term, weight: Term | None, bias: Term | None) -> Term:
    """Weights may be wider than the activations, but the result has the dtype of the activations."""
    y = x
    for template, name, operand in (("{0} * {1}", "scaled", weight), ("{0} + {1}", "shifted", bias)):
        if operand is not None:
            y = formula(template, name, torch.promote_types(y.dtype, operand.dtype), y, operand)
    return y


def _normed(function: str, x: Term, shape: Sequence[Any], eps: Any) -> Term:
    rank = len(x.shape)
    axis = "" if len(shape) == 1 else f", axis={from_end(rank, list(range(rank - len(shape), rank)))}"
    return formula(f"{function}({{0}}{axis}, eps={{1}})", "normed", x.dtype, x, eps)


@rule("native_layer_norm")
def layer_norm(out: Any, x: Term, shape: Sequence[Any], weight: Any, bias: Any, eps: float) -> list[Term]:
    return [cast(_affine(_normed("layer_norm", x, shape, eps), weight, bias), out[0].dtype)]


@rule("_fused_rms_norm")
def rms_norm(out: Any, x: Term, shape: Sequence[Any], weight: Any, eps: float | None) -> list[Term]:
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    return [cast(_affine(_normed("rms_norm", x, shape, eps), weight, None), out[0].dtype)]


@rule("_native_batch_norm_legit_no_training")
def frozen_batch_norm(out: Any, x: Term, weight: Any, bias: Any, mean: Any, var: Any, _: Any, eps: float) -> list[Term]:
    def per_channel(values: Term | None) -> Any:
        return values and reshape(values, [*values.shape, *[1] * (len(x.shape) - 2)])

    dtype = torch.promote_types(x.dtype, mean.dtype)
    normed = formula("({0} - {1}) * rsqrt({2} + {3})", "normed", dtype, x, per_channel(mean), per_channel(var), eps)
    return [cast(_affine(normed, per_channel(weight), per_channel(bias)), out[0].dtype)]


@rule("native_batch_norm _native_batch_norm_legit.default cudnn_batch_norm miopen_batch_norm")
def batch_norm(out: Any, x: Term, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *rest: Any) -> Any:
    if training:
        raise Inexpressible("batch norm in training mode keeps statistics")
    return frozen_batch_norm(out, x, weight, bias, mean, var, *rest)
