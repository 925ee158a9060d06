"""Arithmetic on numbers, which the host does as Python would."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from topsc.dsl.elementwise import TO_WHOLE
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.values import (
    COMPARE,
    Mistake,
    RealRelation,
    Test,
    Value,
    is_integer,
    kind_of,
    plain,
    too_large,
)
from topsc.dsl.symbolic import sizes
from topsc.dsl.symbolic.facts import Relation, at_most, equal
from topsc.dsl.symbolic.host_floats import HOST_OPS, Formula, Number
from topsc.dsl.symbolic.sizes import Opaque, Size, size
from topsc.grammar import limits

_BITWISE = {"&": operator.and_, "|": operator.or_, "^": operator.xor}
_SHIFTS = {"<<": "*", ">>": "//"}
_ON_INTS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_RING: dict[str, Callable[[Size, Size], Size]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "minimum": sizes.minimum,
    "maximum": sizes.maximum,
}
_FORMULA_PARTS = 200
_SIZE_NESTING = 64


def number(context: Context, value: Value) -> Number:
    """The value, with a comparison of sizes decided."""
    return context.ask(value) if isinstance(value, (Relation, RealRelation)) else value


def binary(context: Context, op: str, a: Value, b: Value) -> Value:
    if type(a) is type(b) is int and op in _ON_INTS and abs(result := _ON_INTS[op](a, b)) <= limits.INTEGER:
        return result
    a, b = number(context, a), number(context, b)
    if op in _BITWISE or op in _SHIFTS:
        if not all(isinstance(side, int | Size) for side in (a, b)):
            raise Mistake(f"{op} needs bools or ints, but got {kind_of(a)} and {kind_of(b)}")
        if op in _SHIFTS:
            power = binary(context, "**", 2, context.fix(context.extent(b, "a shift")))  # type: ignore[arg-type]
            return binary(context, _SHIFTS[op], a, power)
        return _BITWISE[op](context.fix(a), context.fix(b))
    a, b = (int(side) if isinstance(side, bool) else side for side in (a, b))
    if op in ("/", "//", "%") and isinstance(b, int | float) and b == 0:
        raise Mistake("division by zero")
    if is_integer(a) and is_integer(b) and (op in _RING or op in ("//", "%", "**")):
        if op != "**":
            return plain(bounded(context, _integer(context, op, size(a), size(b))))
        if (exponent := context.fix(b)) >= 0:
            return _power(context, size(a), exponent)
    if op in ("//", "%"):
        if isinstance(a, int | float) and isinstance(b, int | float):
            return a // b if op == "//" else a % b
        quotient = real("floor", real("/", a, b))
        return quotient if op == "//" else real("-", a, real("*", quotient, b))
    return real(op, a, b)


def _integer(context: Context, op: str, a: Size, b: Size) -> Size:
    if op == "*" and len(a.terms) * len(b.terms) > 10 * limits.SIZE_TERMS:
        raise too_large("the number of terms in this size", limits.SIZE_TERMS)
    if op in _RING:
        return _RING[op](a, b)
    context.require(~equal(b, 0), "it is a divisor", lambda: Mistake(f"division by zero: {context.show(b)}"))
    return floor_divide(a, b) if op == "//" else a % b


def floor_divide(a: Size, b: Size) -> Size:
    """`a // b`, knowing that `(2*H + 1) // 2` is `H`."""
    if b.constant and a.terms and not a.terms[0][0] and not a.as_quotient():
        rest = int(a.terms[0][1])
        if (whole := (a - rest).divided(b)) is not None:
            return whole + rest // b.constant
    return a // b


def _power(context: Context, base: Size, exponent: int) -> int | Size:
    if base.constant in (0, 1, -1):
        return base.constant**exponent
    if exponent > limits.SIZE_DEGREE:
        raise too_large("this integer's exponent", limits.SIZE_DEGREE)
    result: Value = 1
    for _ in range(exponent):
        result = binary(context, "*", result, plain(base))
    return result


def bounded(context: Context, value: Size) -> Size:
    """The size, if it is small enough to work with."""
    for monomial, coefficient in value.terms:
        if abs(coefficient.numerator) > limits.INTEGER:
            raise Mistake(
                "this integer is past the limit of 64 bits", "write one of the numbers as a float", fatal=True
            )
        if sum(abs(power) for _, power in monomial) > limits.SIZE_DEGREE:
            raise too_large("the degree of this size", limits.SIZE_DEGREE)
    terms, depth = _weigh(context, value)
    if terms > limits.SIZE_TERMS:
        raise too_large("the number of terms in this size", limits.SIZE_TERMS)
    if depth > _SIZE_NESTING:
        raise too_large("the nesting of divisions in this size", _SIZE_NESTING)
    return value


def element_count(context: Context, extents: Iterable[Size]) -> Size:
    result = sizes.ONE
    for extent in extents:
        result = bounded(context, result * extent)
    return result


def _weigh(context: Context, value: Size) -> tuple[int, int]:
    """How many terms the size has when written out, and how deep they nest. A long sum over a list counts as one."""
    terms, depth = len(value.terms), 0
    for factor in value.atoms():
        if isinstance(factor, Opaque) and factor.op != "group":
            if factor not in context.weights:
                inner = [_weigh(context, argument) for argument in factor.args]
                context.weights[factor] = sum(t for t, _ in inner), 1 + max(d for _, d in inner)
            terms, depth = terms + context.weights[factor][0], max(depth, context.weights[factor][1])
    return terms, depth


def real(op: str, *arguments: Any) -> Number:
    """A float, worked out now if it can be."""
    if op not in HOST_OPS:
        raise Mistake(f"{op} needs a tensor, but got only numbers")
    arguments = tuple(plain(a) if isinstance(a, Size) else a for a in arguments)
    if all(isinstance(a, int | float) for a in arguments):
        return float(HOST_OPS[op](*arguments))
    formula = Formula(op, arguments)
    if _parts(formula) > _FORMULA_PARTS:
        raise too_large("the length of this formula of floats", _FORMULA_PARTS)
    return formula


def _parts(value: Number) -> int:
    return 1 + sum(map(_parts, value.args)) if isinstance(value, Formula) else 1


def compare(context: Context, op: str, a: Value, b: Value) -> bool | Test:
    a, b = number(context, a), number(context, b)
    if isinstance(a, int | float) and isinstance(b, int | float):
        return COMPARE[op](a, b)
    if not (isinstance(a, int | Size) and isinstance(b, int | Size)):
        return RealRelation(op, a, b)
    if op in ("==", "!="):
        return equal(a, b) if op == "==" else ~equal(a, b)
    low, high = (a, b) if op[0] == "<" else (b, a)
    return at_most(size(low) + (len(op) == 1), high)


def function(context: Context, name: str, value: Value) -> Value:
    """An element-wise builtin of one number."""
    x = number(context, value)
    match name:
        case "neg":
            return binary(context, "*", -1, x)
        case "abs":
            return abs(x) if isinstance(x, int | float) else binary(context, "maximum", x, function(context, "neg", x))
        case "sign":
            above, below = (compare(context, op, x, 0) for op in "><")
            return binary(context, "*", binary(context, "-", above, below), 1 if isinstance(x, int | Size) else 1.0)
        case _ if name in TO_WHOLE and isinstance(x, int | Size):
            return x
        case "floor" if isinstance(x, float) and abs(x) < limits.INTEGER:
            return float(math.floor(x))
        case "sqrt" | "rsqrt":
            return real("**", x, 0.5 if name == "sqrt" else -0.5)
        case "sigmoid":
            return real("/", 1, real("+", 1, real("exp", real("*", -1, x))))
        case "detach":
            return x
    return real(name, x)
