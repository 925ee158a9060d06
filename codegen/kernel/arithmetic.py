"""The Triton spelling of constants, conversions and element-wise ops."""

from __future__ import annotations

import math
from dataclasses import replace

from topsc.codegen.kernel.sheet import ATOM, PRODUCT, Code, Sheet, call, infix
from topsc.codegen.lower.scalars import Apply, Literal
from topsc.dsl.ir.dtypes import DType

_TYPES = {DType.bool: "int1", DType.f8e4m3: "uint8", DType.f8e5m2: "uint8"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "sub": "xor"}
_F8 = {DType.f8e4m3: ("3", "7", "0x7E"), DType.f8e5m2: ("2", "15", "0x7C")}
_LONGEST_POWER = 8
KEEP_NAN = "propagate_nan=tl.PropagateNan.ALL"

FLOPS = frozenset(_INFIX) - {"and", "or", "xor"} | {"neg", "abs", "maximum", "minimum", "pow", "floordiv", "mod"}
FLOPS |= {"exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid", "sign", "floor"}
FLOPS |= {"fma", "div_rn", "sqrt_rn", "pow_rn", "quick_exp"}


def type_name(dtype: DType) -> str:
    return f"tl.{_TYPES.get(dtype, dtype.torch_name)}"


def strong(code: Code, dtype: DType) -> Code:
    return call("tl.full", "[]", code, type_name(dtype)) if code.weak else code


def number(value: float, dtype: DType) -> Code:
    """A constant; a bare Python number where Triton is sure to read it as the right type."""
    if not dtype.is_float:
        whole, bits = int(value), 8 * dtype.itemsize
        lowest = -(1 << bits - 1) * (dtype is not DType.u8)
        whole = int(bool(value)) if dtype is DType.bool else (whole - lowest) % (1 << bits) + lowest
        code = Code(str(whole), binding=ATOM if whole >= 0 else PRODUCT, weak=True)
        return code if bits >= 32 and abs(whole) < 2**31 else strong(code, dtype)
    value = float(value)
    if dtype is DType.f32 and abs(value) >= 2.0**128 * (1 - 2.0**-25):
        value *= math.inf
    if value == 0 and math.copysign(1, value) < 0:  # Triton reads -0.0 as 0
        return infix(Code("-1.0", binding=PRODUCT), "*", strong(number(0.0, dtype), dtype))
    code = Code(repr(value) if math.isfinite(value) else f'float("{value}")', weak=True)
    plain = value == 0 or not math.isfinite(value) or 2.0**-126 <= abs(value) <= 3.4e38
    code = replace(code, binding=PRODUCT) if code.text[0] == "-" else code
    return code if dtype is DType.f32 and plain else strong(code, dtype)


def _to(code: Code, dtype: DType) -> Code:
    return replace(code, text=f"{code.at(ATOM)}.to({type_name(dtype)})", binding=ATOM)


def converted(sheet: Sheet, code: Code, source: DType, dtype: DType) -> Code:
    code = strong(code, source)
    if source is dtype:
        return code
    if source in _F8:
        return sheet.helper(f"from_{source}", code)
    if dtype in _F8:
        return sheet.helper("to_f8", code, *_F8[dtype])
    if dtype is DType.bool:
        return infix(code, "!=", Code("0", weak=True))
    if source.is_float and dtype.is_integer and dtype.itemsize < 4:  # wrap around, as PyTorch does
        code = _to(code, DType.i32)
    return _to(code, dtype)


def extreme(op: str, a: Code, b: Code, dtype: DType) -> Code:
    return call(f"tl.{op}", a, b, *[KEEP_NAN] * dtype.is_float)


def _power(sheet: Sheet, value: Apply, base: Code, exponent: Code) -> Code:
    dtype, power = value.dtype, value.args[1]
    exact = value.op == "pow_rn" and dtype is DType.f32
    known = power.value if isinstance(power, Literal) and isinstance(power.value, int | float) else None
    if dtype.is_float and known in (0.5, -0.5):
        return call("tl.sqrt" + "_rn" * exact if known > 0 else "tl.rsqrt", base)
    if known is not None and known % 1 == 0 and 0 < abs(known) <= _LONGEST_POWER and (known > 0 or dtype.is_float):
        result = base = sheet.define("base", base)
        for _ in range(int(abs(known)) - 1):
            result = infix(result, "*", base)
        one = number(1, dtype)
        return result if known > 0 else call("tl.div_rn", one, result) if exact else infix(one, "/", result)
    if value.op == "pow_rn":
        return sheet.helper("power_rn", base, strong(exponent, dtype))
    if dtype.is_float:
        return sheet.helper("power", base, strong(exponent, dtype))
    return _to(sheet.helper("integer_power", base, strong(exponent, dtype)), dtype)


def spelled(sheet: Sheet, value: Apply, args: list[Code]) -> Code:
    op, source = value.op, value.args[-1].dtype
    if op == "convert":
        return converted(sheet, args[0], source, value.dtype)
    if op == "where":
        return call("tl.where", args[0], *_one_strong(args[1:], source))
    if source is DType.bool:
        op = _ON_BOOLS.get(op, op)
        if op in ("lt", "le", "gt", "ge"):
            args = [_to(arg, DType.i32) for arg in args]
    if op in _INFIX:
        left, right = _one_strong(args, source)
        return infix(left, _INFIX[op], right)
    if op in ("maximum", "minimum"):
        left, right = _one_strong(args, source)
        return extreme(op, left, right, source)
    if op in ("fma", "div_rn"):
        return call(f"tl.{op}", *args)
    x = strong(args[0], source)
    match op:
        case "pow" | "pow_rn":
            return _power(sheet, value, x, args[1])
        case "neg":  # Triton's own minus is `0 - x`, which loses the sign of zero
            return infix(number(-1, DType.f32), "*", x) if source.is_float else _prefixed("-", x)
        case "not" if source is DType.u8:  # the interpreter's ~ fails on unsigned integers
            return infix(x, "^", number(0xFF, source))
        case "not":
            return _prefixed("~", x)
        case "abs" | "floor" | "sign" if source is DType.bool or (op == "floor" and source.is_integer):
            return x
        case "sign":
            x, zero = sheet.define("signed", x), Code("0", weak=True)
            return infix(_to(infix(x, ">", zero), source), "-", _to(infix(x, "<", zero), source))
        case "floordiv" | "mod":
            name = "float_" * source.is_float + ("floor_mod" if op == "mod" else "floor_divide")
            return sheet.helper(name, x, strong(args[1], source))
        case "uniform":
            return sheet.helper("uniform", x, strong(args[1], source))
        case "tanh" | "expm1":
            return sheet.helper(f"{op}_f64" if source is DType.f64 else op, x)
        case "log1p":
            return sheet.helper(op, x)
        case "exp" | "sigmoid" | "floor" if source is DType.f32:
            return sheet.helper(op, x)
        case "quick_exp":
            return call("tl.exp", x)
    return call(f"tl.{op}", x)


def _prefixed(sign: str, code: Code) -> Code:
    return replace(code, text=sign + code.at(ATOM), binding=PRODUCT)


def _one_strong(args: list[Code], dtype: DType) -> list[Code]:
    return [strong(args[0], dtype), *args[1:]] if all(arg.weak for arg in args) else args
