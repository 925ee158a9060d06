"""Floats that are known only at the call. The host works them out in double precision and passes them to kernels."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from topsc.dsl.elementwise import ELEMENTWISE
from topsc.dsl.symbolic.sizes import Size, Values


@dataclass(frozen=True)
class FloatSymbol:
    """A `float` parameter."""

    name: str


@dataclass(frozen=True)
class Formula:
    """An operator or function of `HOST_OPS`, applied to numbers."""

    op: str
    args: tuple[Number, ...]


Real = FloatSymbol | Formula
Number = bool | int | float | Size | Real


def _divide(a: float, b: float) -> float:
    """As IEEE 754 has it, so that the mean of nothing is NaN."""
    if b:
        return a / b
    return math.nan if a == 0 or a != a else math.copysign(math.inf, a) * math.copysign(1, b)


def _power(a: float, b: float) -> float:
    try:
        return math.pow(a, b)
    except OverflowError:
        return -math.inf if a < 0 and b % 2 == 1 else math.inf
    except ValueError:
        return math.inf if a == 0 else math.nan


def _total(function: Callable[..., float], pole: float | None = None) -> Callable[..., float]:
    """The function with IEEE 754's answers in place of Python's exceptions."""

    def apply(a: float, *others: float) -> float:
        try:
            return function(a, *others)
        except OverflowError:
            return math.inf
        except ValueError:
            return -math.inf if a == pole else math.nan

    return apply


HOST_OPS: dict[str, Callable[..., float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "**": _power,
    "minimum": lambda a, b: a if a <= b or a != a else b,
    "maximum": lambda a, b: a if a >= b or a != a else b,
    "floor": lambda a: math.floor(a) if math.isfinite(a) else a,
    "ceil": lambda a: math.ceil(a) if math.isfinite(a) else a,
    "round": lambda a: round(a, 0),
}
HOST_OPS |= {
    op: _total(getattr(math, op), row.pole)
    for op, row in ELEMENTWISE.items()
    if row.takes == "floats" and hasattr(math, op)
}


def evaluate(number: Number, values: Values) -> bool | int | float:
    match number:
        case Size():
            return number.evaluate(values)
        case FloatSymbol(name):
            return float(values[name])
        case Formula(op, args):
            return float(HOST_OPS[op](*(evaluate(arg, values) for arg in args)))
    return number
