"""Constants, conversions and element-wise ops, in the operations that Triton has."""

from __future__ import annotations

import math
from dataclasses import replace

from topsc.codegen.kernel.builder import FunctionBuilder
from topsc.codegen.kernel.ir import Expr
from topsc.codegen.kernel.tiles import cast, elementwise, filled, helper, infix, intrinsic, literal, prefix, type_of
from topsc.codegen.lower.scalars import Apply, Literal
from topsc.dsl.elementwise import ELEMENTWISE, TO_WHOLE, operators
from topsc.dsl.ir.dtypes import DType

_INFIX = {
    op: sign for op, sign in operators().items() if op not in ("floordiv", "mod", "pow", "lshift", "rshift")
}  # Triton's differ
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "sub": "xor"}
_F8 = {DType.f8e4m3: (3, 7, 0x7E), DType.f8e5m2: (2, 15, 0x7C)}
"""The bits of the fraction, the bias of the exponent, and the code of what is too large."""
_LONGEST_POWER = 8


def strong(x: Expr, dtype: DType) -> Expr:
    return filled((), x, dtype) if x.weak else x


def number(value: float, dtype: DType) -> Expr:
    """A constant; a bare Python number where Triton is sure to read it as the right type."""
    if not dtype.is_float:
        whole, bits = int(value), 8 * dtype.itemsize
        lowest = -(1 << bits - 1) * (dtype is not DType.u8)
        whole = int(bool(value)) if dtype is DType.bool else (whole - lowest) % (1 << bits) + lowest
        return literal(whole) if bits >= 32 and abs(whole) < 2**31 else strong(literal(whole), dtype)
    value = float(value)
    if dtype is DType.f32 and abs(value) >= 2.0**128 * (1 - 2.0**-25):
        value *= math.inf
    if value == 0 and math.copysign(1, value) < 0:  # Triton reads -0.0 as 0
        return infix(literal(-1.0), "*", strong(literal(0.0), dtype))
    plain = value == 0 or not math.isfinite(value) or 2.0**-126 <= abs(value) <= 3.4e38
    return literal(value) if dtype is DType.f32 and plain else strong(literal(value), dtype)


def converted(x: Expr, source: DType, dtype: DType) -> Expr:
    x = strong(x, source)
    if source is dtype:
        return x
    if source in _F8:
        return helper(f"from_{source}", x)
    if dtype in _F8:
        return helper("to_f8", x, *map(literal, _F8[dtype]))
    if dtype is DType.bool:
        return infix(x, "!=", 0)
    if source.is_float and dtype.is_integer and dtype.itemsize < 4:  # wrap around, as PyTorch does
        x = cast(x, DType.i32)
    return cast(x, dtype)


def extreme(op: str, a: Expr, b: Expr, dtype: DType) -> Expr:
    return intrinsic(op, a, b, *[Expr("keep_nan")] * dtype.is_float)


def _power(builder: FunctionBuilder, value: Apply, base: Expr, exponent: Expr) -> Expr:
    dtype, power = value.dtype, value.args[1]
    exact = value.op == "pow_rn" and dtype is DType.f32
    known = power.value if isinstance(power, Literal) and isinstance(power.value, int | float) else None
    if dtype.is_float and known in (0.5, -0.5):
        return intrinsic("sqrt" + "_rn" * exact if known > 0 else "rsqrt", base)
    if known is not None and known % 1 == 0 and 0 < abs(known) <= _LONGEST_POWER and (known > 0 or dtype.is_float):
        result = base = builder.define("base", base)
        for _ in range(int(abs(known)) - 1):
            result = infix(result, "*", base)
        one = number(1, dtype)
        return result if known > 0 else intrinsic("div_rn", one, result) if exact else infix(one, "/", result)
    if dtype.is_float:
        return helper("power_rn" if value.op == "pow_rn" else "power", base, strong(exponent, dtype))
    return cast(helper("integer_power", base, strong(exponent, dtype)), dtype)


def _shifted(value: Apply, x: Expr, by: Expr) -> Expr:
    """As in PyTorch, a shift by a negative number, or by the width or more, leaves only the sign."""
    bits, known = 8 * value.dtype.itemsize, value.args[1]
    if isinstance(known, Literal) and isinstance(known.value, int) and 0 <= known.value < bits:
        return infix(x, ELEMENTWISE[value.op].sign, by)
    function = "shift_left" if value.op == "lshift" else "shift_right"
    return cast(helper(function, x, strong(by, value.dtype), literal(bits)), value.dtype)


def picked(best: Expr, place: Expr) -> Expr:
    """One of the values along a tile's last axis."""
    last = best.axes[-1]
    slots = replace(intrinsic("arange", literal(0), last.length), axes=(last,))
    chosen = intrinsic("where", infix(slots, "==", place), best, literal(0))
    return replace(intrinsic("sum", chosen, literal(len(chosen.axes) - 1)), axes=chosen.axes[:-1])


def applied(builder: FunctionBuilder, value: Apply, args: list[Expr]) -> Expr:
    op, source = value.op, value.args[-1].dtype
    if op == "convert":
        return converted(args[0], source, value.dtype)
    if op == "where":
        return intrinsic("where", args[0], *_one_strong(args[1:], source))
    if source is DType.bool:
        op = _ON_BOOLS.get(op, op)
        if op in ("lt", "le", "gt", "ge"):
            args = [cast(arg, DType.i32) for arg in args]
    if op in _INFIX:
        left, right = _one_strong(args, source)
        return infix(left, _INFIX[op], right)
    if op in ("maximum", "minimum"):
        left, right = _one_strong(args, source)
        return extreme(op, left, right, source)
    if op in ("fma", "div_rn"):
        return intrinsic(op, *args)
    x = strong(args[0], source)
    match op:
        case "pow" | "pow_rn":
            return _power(builder, value, x, args[1])
        case "neg":  # Triton's own minus is `0 - x`, which loses the sign of zero
            return infix(literal(-1.0), "*", x) if source.is_float else prefix("neg", x)
        case "not":  # the interpreter's ~ fails on unsigned integers
            return infix(x, "^", number(0xFF, source)) if source is DType.u8 else prefix("not", x)
        case "bitcast":
            return elementwise("bitcast", (x, type_of(value.dtype)))
        case "lshift" | "rshift":
            return _shifted(value, x, args[1])
        case "ranked":
            return picked(x, args[1])
        case _ if (source is DType.bool and op in ("abs", "sign")) or (op in TO_WHOLE and not source.is_float):
            return x
        case "sign":
            x = builder.define("signed", x)
            return infix(cast(infix(x, ">", 0), source), "-", cast(infix(x, "<", 0), source))
        case "floordiv" | "mod":
            function = "float_" * source.is_float + ("floor_mod" if op == "mod" else "floor_divide")
            return helper(function, x, strong(args[1], source))
        case "uniform":
            return helper("uniform", x, strong(args[1], source))
        case "quick_exp":
            return helper(op, x)
    own = ELEMENTWISE[op].in_kernels[source is DType.f64] if op in ELEMENTWISE else None
    operands = [strong(arg, source) for arg in args]
    return helper(own, *operands) if own else intrinsic(op, *operands)


def _one_strong(args: list[Expr], dtype: DType) -> list[Expr]:
    return [strong(args[0], dtype), *args[1:]] if all(arg.weak for arg in args) else args
