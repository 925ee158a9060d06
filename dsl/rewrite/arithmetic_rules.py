"""Rewrite rules for element-wise ops and reductions. None may change a NaN, an infinity or the sign of a zero."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable
from typing import Any

from topsc.dsl.elementwise import COMPARISONS
from topsc.dsl.ir.algebra import add, apply, broadcast, constant_under, div, full, literal, mul, repeated_axes, sub
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Broadcast, Constant, Input, Map, Node, Reduce
from topsc.dsl.rewrite.rules import rewrites
from topsc.dsl.symbolic.host_floats import HOST_OPS, Formula, Number
from topsc.dsl.symbolic.sizes import ONE, Size

_FLOAT_OPS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "minimum": "minimum", "maximum": "maximum"}
_INTEGER_OPS: dict[str, Callable[..., Any]] = {op: getattr(operator, op) for op in ("add", "sub", "mul", "neg")}
_LARGEST_FORMULA = 16
"""Formulas are hashed and evaluated as trees, by recursion."""

_SMALL_POWERS: dict[float, Callable[[Node], Node]] = {
    1: lambda x: x,
    2: lambda x: mul(x, x),
    3: lambda x: mul(mul(x, x), x),
    4: lambda x: mul(mul(x, x), mul(x, x)),
}
_FLOAT_POWERS: dict[float, Callable[[Node], Node]] = {
    **_SMALL_POWERS,
    0.5: lambda x: apply("sqrt", x),
    -0.5: lambda x: apply("rsqrt", x),
    -1: lambda x: div(1, x),
}


def _carried(value: float, dtype: DType) -> float:
    """The float as arithmetic on `dtype` sees it."""
    if dtype is DType.f64:
        return float(value)
    try:
        return float(struct.unpack("f", struct.pack("f", value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


def _shortest(value: float, dtype: DType) -> float:
    """The shortest decimal that is carried as `value` is, since people read constants in generated code."""
    target = _carried(value, dtype)
    return next(
        (short for digits in range(1, 10) if _carried(short := float(f"{target:.{digits}g}"), dtype) == target), target
    )


def _fits(value: float, dtype: DType) -> bool:
    """Whether `value` is a whole number that an integer dtype holds."""
    bits = 8 * dtype.itemsize
    low = 0 if dtype is DType.u8 else -(1 << (bits - 1))
    return dtype.is_integer and isinstance(value, int) and low <= value < low + (1 << bits)


def _terms(number: Number) -> int:
    return 1 + sum(map(_terms, number.args)) if isinstance(number, Formula) else 1


def _folded_float(op: str, values: list[Any], dtype: DType) -> Number | None:
    if op == "neg":
        op, values = "mul", [*values, -1.0]
    if op not in _FLOAT_OPS:
        return None
    if all(isinstance(value, int | float) for value in values):
        return _shortest(HOST_OPS[_FLOAT_OPS[op]](*(_carried(value, dtype) for value in values)), dtype)
    return Formula(_FLOAT_OPS[op], tuple(values)) if sum(map(_terms, values)) < _LARGEST_FORMULA else None


def _folded_integer(op: str, values: list[Any], dtype: DType) -> Number | None:
    if op not in _INTEGER_OPS or not all(isinstance(value, int | Size) for value in values):
        return None
    result = _INTEGER_OPS[op](*values)
    if isinstance(result, Size):
        return result if dtype is DType.i64 and len(result.terms) < _LARGEST_FORMULA else None
    return result if _fits(result, dtype) else None


def _converted(op: str, value: Number, source: DType, target: DType) -> Number | None:
    if isinstance(value, int | float) and value in (0, 1):
        return float(value) if target.is_float else int(value) if target.is_integer else bool(value)
    if not target.is_float:
        return value if isinstance(value, int) and _fits(value, source) and _fits(value, target) else None
    if op == "cast" and target is not target.wide:
        return None
    if not source.is_float:
        whole = _fits(value, source) if isinstance(value, int) else isinstance(value, Size) and source is DType.i64
        return value if whole else None
    if source.wide.itemsize >= target.wide.itemsize:
        return value
    return _carried(value, source) if isinstance(value, int | float) else None


@rewrites(Constant)
def plain_constant(node: Constant) -> Node | None:
    """A size with no symbols is its number, and an int in a float dtype is a float."""
    value = literal(node)
    return None if value is None else full((), value, node.dtype)


@rewrites(Map)
def fold_constants(node: Map) -> Node | None:
    """op(full(a), full(b)) = full(op(a, b)), which the host works out."""
    values: list[Any] = []
    for arg in node.args:
        if (constant := constant_under(arg)) is None:
            return None
        values.append(constant.value)
    source = node.args[0].dtype
    result: Number | None = None
    if node.op == "detach":
        result = values[0]
    elif node.op in ("cast", "promote"):
        result = _converted(node.op, values[0], source, node.dtype)
    elif node.op in COMPARISONS:
        if source.is_float and all(isinstance(value, float) for value in values):
            result = getattr(operator, node.op)(*(_carried(value, source) for value in values))
        elif all(_fits(value, source) for value in values):
            result = getattr(operator, node.op)(*values)
    elif node.dtype.is_float:
        result = _folded_float(node.op, values, node.dtype)
    elif node.dtype.is_integer:
        result = _folded_integer(node.op, values, node.dtype)
    return None if result is None else full(node.shape, result, node.dtype)


@rewrites(Map)
def drop_neutral_operand(node: Map) -> Node | None:
    """x * 1 = x / 1 = x - 0 = x + -0.0 = x. Adding 0.0 stays, since it turns -0.0 into 0.0."""
    if node.op not in ("add", "sub", "mul", "div"):
        return None
    a, b = node.args
    for kept, other in ((a, b), (b, a)) if node.op in ("add", "mul") else ((a, b),):
        value = literal(other)
        if node.op in ("mul", "div"):
            if value == 1:
                return kept
        elif value == 0 and (not node.dtype.is_float or (math.copysign(1, value) < 0) == (node.op == "add")):
            return kept
    return None


@rewrites(Map)
def absorb_negation(node: Map) -> Node | None:
    """--x = x, a + -b = -b + a = a - b, and a - -b = a + b."""
    match node.op, node.args:
        case "neg", (Map("neg", (x,)),):
            return x
        case ("add", (a, Map("neg", (b,)))) | ("add", (Map("neg", (b,)), a)):
            return sub(a, b)
        case "sub", (a, Map("neg", (b,))):
            return add(a, b)
    return None


@rewrites(Map)
def expand_small_power(node: Map) -> Node | None:
    """x ** 2 = x * x, x ** 0.5 = sqrt(x) and so on, as in PyTorch."""
    if node.op != "pow" or (exponent := literal(node.args[1])) is None:
        return None
    expand = (_FLOAT_POWERS if node.dtype.is_float else _SMALL_POWERS).get(exponent)
    return None if expand is None else expand(node.args[0])


@rewrites(Map)
def choose_known_branch(node: Map) -> Node | None:
    """where(true, a, b) = a, and where(false, a, b) = b."""
    if node.op != "where" or (condition := literal(node.args[0])) is None:
        return None
    return node.args[1 if condition else 2]


@rewrites(Map)
def drop_idle_conversion(node: Map) -> Node | None:
    """promote(x, dtype(x)) = x. So is cast(x, dtype(x)), where x has no bits to round away."""
    if node.op not in ("cast", "promote") or (x := node.args[0]).dtype is not node.dtype:
        return None
    rounded = x.dtype is x.dtype.wide or isinstance(x, Input) or (isinstance(x, Map) and x.op == "cast")
    return x if node.op == "promote" or rounded else None


@rewrites(Map)
def merge_promotions(node: Map) -> Node | None:
    """promote(promote(x, a), b) = promote(x, b), where a is a float dtype that carries all of x."""
    match node:
        case Map("promote", (Map("promote", (x,), middle),), target):
            if x.dtype.is_float and middle.is_float and middle.wide.itemsize >= x.dtype.wide.itemsize:
                return Map("promote", (x,), target)
    return None


@rewrites(Map)
def map_before_broadcast(node: Map) -> Node | None:
    """op(broadcast(a), broadcast(b)) = broadcast(op(a, b)), along the axes that every operand repeats."""
    sources = [arg.x for arg in node.args if isinstance(arg, Broadcast)]
    if len(sources) < len(node.args):
        return None
    common = set.intersection(*(set(repeated_axes(arg)) for arg in node.args))
    if not common:
        return None
    shape = tuple(ONE if axis in common else extent for axis, extent in enumerate(node.shape))
    return Broadcast(Map(node.op, tuple(broadcast(source, shape) for source in sources), node.dtype), node.shape)


@rewrites(Reduce)
def drop_lone_reduction(node: Reduce) -> Node | None:
    """The sum, product, maximum or minimum of one element is that element."""
    lone = all(node.x.shape[axis] == 1 for axis in node.axes)
    return node.x if lone and node.op in ("sum", "prod", "max", "min") else None
