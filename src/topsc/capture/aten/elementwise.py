"""Rules for ATen's element-wise ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from topsc.capture.aten.rules import AtenRule, rule
from topsc.capture.aten.terms import NARROW, Full, Inexpressible, Term, cast, formula

_PLAIN = {
    "neg": ("negated", "-{0}"),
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
    "ceil": ("rounded", "-floor(-{0})"),
    "trunc": ("rounded", "where({0} < 0, -floor(-{0}), floor({0}))"),
    "_prelu_kernel": ("activated", "where({0} > 0, {0}, {0} * {1})"),
}
_OF_FLOATS = {
    **{name: ("value", f"{name}({{0}})") for name in ("exp", "expm1", "log", "log1p", "erf")},
    **{name: ("activated", f"{name}({{0}})") for name in ("tanh", "sigmoid", "silu")},
    "sqrt": ("root", "sqrt({0})"),
    "rsqrt": ("scale", "rsqrt({0})"),
    "sin": ("sine", "sin({0})"),
    "cos": ("cosine", "cos({0})"),
    "reciprocal": ("inverse", "1 / {0}"),
    "exp2": ("value", "2 ** {0}"),
    "log_sigmoid_forward": ("activated", "where({0} < 0, {0}, 0) - log1p(exp(where({0} < 0, {0}, -{0})))"),
    "mish": ("activated", "{0} * tanh(softplus({0}))"),
    "hardsigmoid": ("activated", "where({0} <= -3, 0, where({0} >= 3, 1, ({0} + 3) / 6))"),
    "hardswish": ("activated", "where({0} <= -3, 0, where({0} >= 3, {0}, {0} * ({0} + 3) / 6))"),
}


def _floats(out: Tensor, *operands: Any) -> Sequence[Any]:
    """Where no tensor is a float, PyTorch computes in its default dtype, but declared results are checked under f32."""
    tensors = [x for x in operands if isinstance(x, Term)]
    if out.dtype == torch.float32 or not out.dtype.is_floating_point or any(x.dtype.is_floating_point for x in tensors):
        return operands
    return [cast(x, out.dtype) if isinstance(x, Term) else x for x in operands]


def _elementwise(name: str, template: str, needs_floats: bool = False) -> AtenRule:
    def apply(result: Any, *operands: Any) -> Term:
        out = result[0] if isinstance(result, tuple) else result
        operands = (cast(operands[0], out.dtype),) if needs_floats else tuple(_floats(out, *operands))
        return formula(template, name, out.dtype, *operands)

    return apply


for _names, _entry in _PLAIN.items():
    rule(_names)(_elementwise(*_entry))
for _names, _entry in _OF_FLOATS.items():
    rule(_names)(_elementwise(*_entry, needs_floats=True))


def _rounded_to(dtype: torch.dtype, operand: Any) -> Any:
    """An operand as a kernel that works in a 16-bit `dtype` sees it. In the language it would stay in f32."""
    if dtype not in NARROW or operand is None:
        return operand
    if isinstance(operand, int | float):
        with _disable_current_modes():
            rounded = torch.tensor(operand, dtype=torch.float64, device="cpu").to(dtype).item()
        return operand if rounded == operand else rounded
    return cast(operand if isinstance(operand, Term) else Full((), torch.float32, (operand,)), dtype)


def _common_dtype(a: Any, b: Any) -> torch.dtype:
    def like(x: Any) -> Any:
        if isinstance(x, Term):
            return torch.empty((1,) * len(x.shape), dtype=x.dtype, device="meta")
        return 0.0 if isinstance(x, float | torch.SymFloat) else 0

    with _disable_current_modes():
        return torch.result_type(like(a), like(b))


def _in_common_dtype(name: str, template: str) -> AtenRule:
    def apply(out: Tensor, a: Any, b: Any) -> Term:
        dtype = _common_dtype(a, b)
        return _elementwise(name, template)(out, _rounded_to(dtype, a), _rounded_to(dtype, b))

    return apply


for _name, _sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    rule(_name)(_in_common_dtype("mask", f"{{0}} {_sign} {{1}}"))
rule("remainder")(_in_common_dtype("remainder", "{0} % {1}"))
rule("maximum max.other")(_in_common_dtype("larger", "maximum({0}, {1})"))
rule("minimum min.other")(_in_common_dtype("smaller", "minimum({0}, {1})"))


def _changes_nothing(out: Tensor, x: Any, number: Any, neutral: int) -> bool:
    return isinstance(x, Term) and x.dtype == out.dtype and isinstance(number, int | float) and number == neutral


@rule("mul")
def mul(out: Tensor, a: Any, b: Any) -> Term:
    return a if _changes_nothing(out, a, b, 1) else formula("{0} * {1}", "product", out.dtype, *_floats(out, a, b))


def _sum(sign: str, out: Tensor, a: Any, b: Any, alpha: Any) -> Term:
    if _changes_nothing(out, a, b, 0) and not out.dtype.is_floating_point:  # a float's -0.0 would turn into 0.0
        return a
    a, b = _floats(out, a, b)
    if out.device.type == "cpu":  # a GPU's kernel keeps a number in f32
        a, b = _rounded_to(out.dtype, a), _rounded_to(out.dtype, b)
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


def _shift(sign: str) -> AtenRule:
    """Both operands take the result's dtype first, so a count that does not fit it wraps."""

    def apply(out: Tensor, *operands: Any) -> Term:
        if out.dtype.is_floating_point or out.dtype == torch.bool:
            raise Inexpressible("it shifts what is not an integer")
        bounds = torch.iinfo(out.dtype)
        a, b = (
            x
            if type(x) is int and bounds.min <= x <= bounds.max
            else cast(x if isinstance(x, Term) else Full((), torch.int64, (x,)), out.dtype)
            for x in operands
        )
        return formula(f"{{0}} {sign} {{1}}", "shifted", out.dtype, a, b)

    return apply


rule("bitwise_left_shift lshift ilshift")(_shift("<<"))
rule("bitwise_right_shift rshift irshift")(_shift(">>"))


def _logarithm(base: int) -> AtenRule:
    """In f64, so that the logarithm of a power of the base is a whole number, as its floor or ceiling needs."""

    def apply(out: Tensor, x: Term) -> Term:
        if out.dtype == torch.float64:
            raise Inexpressible(f"the language has no logarithm that is exact at the powers of {base}")
        wide = formula(f"log({{0}}) * {1 / math.log(base)!r}", "value", torch.float64, cast(x, torch.float64))
        return cast(wide, out.dtype)

    return apply


for _base in (2, 10):
    rule(f"log{_base}")(_logarithm(_base))


@rule("round.default")
def round_(out: Tensor, x: Term) -> Term:
    """Ties go to the even neighbour."""
    if not x.dtype.is_floating_point:
        return x
    low = formula("floor({0})", "rounded", x.dtype, x)
    rest = formula("detach({0} - {1})", "fraction", x.dtype, x, low)
    odd = "floor({0} * 0.5) * 2 != {0}"
    return formula(f"where(({{1}} > 0.5) | ({{1}} == 0.5) & ({odd}), {{0}} + 1, {{0}})", "rounded", x.dtype, low, rest)


@rule("lerp")
def lerp(out: Tensor, start: Term, end: Term, weight: Any) -> Term:
    """It starts from the nearer end, which it then gives exactly."""
    if isinstance(weight, Term):
        template = "where(abs({2}) < 0.5, {0} + {2} * ({1} - {0}), {1} - (1 - {2}) * ({1} - {0}))"
    else:
        template = "{0} + {2} * ({1} - {0})" if abs(weight) < 0.5 else "{1} - (1 - {2}) * ({1} - {0})"
    return formula(template, "blend", out.dtype, start, end, weight)


def _infinity_test(template: str) -> AtenRule:
    def apply(out: Tensor, x: Term) -> Term:
        return formula(template, "mask", torch.bool, x if x.dtype.is_floating_point else cast(x, torch.float32))

    return apply


for _name, _template in {"isinf": "abs({0}) == inf", "isposinf": "{0} == inf", "isneginf": "{0} == -inf"}.items():
    rule(_name)(_infinity_test(_template))


def _logical(template: str) -> AtenRule:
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


@rule("clamp")
def clamp(out: Tensor, x: Term, min: Any = None, max: Any = None) -> Term:
    bounds = {name: _rounded_to(out.dtype, bound) for name, bound in (("min", min), ("max", max)) if bound is not None}
    named = ", ".join(f"{name}={{{place}}}" for place, name in enumerate(bounds, 1))
    return formula(f"clamp({{0}}, {named})", "clamped", out.dtype, cast(x, out.dtype), *bounds.values())


rule("clamp_min")(lambda out, x, bound: clamp(out, x, min=bound))
rule("clamp_max")(lambda out, x, bound: clamp(out, x, max=bound))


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
