"""`clamp`, whose gradient at a bound is that of the installed PyTorch."""

from __future__ import annotations

import importlib.metadata
from functools import cache, partial

from topsc.dsl.builtins.table import Operand, builtin
from topsc.dsl.ir.graph import Node
from topsc.dsl.semantics import operators
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.values import Mistake, Value


@cache
def bounds_are_inside() -> bool:
    """Until 2.14 PyTorch gave `x` the whole gradient at a bound. Now it gets none at a number, and half at a tensor."""
    try:
        major, minor, *_ = importlib.metadata.version("torch").split(".")
    except importlib.metadata.PackageNotFoundError:
        return False
    return (int(major), int(minor)) < (2, 14)


@builtin
def clamp(context: Context, x: Operand, min: Operand | None = None, max: Operand | None = None) -> Value:
    if min is None and max is None:
        raise Mistake("clamp needs min, max or both")
    if bounds_are_inside():
        return _without_ties(context, x, min, max, "=")
    if isinstance(min, Node) or isinstance(max, Node):
        return _splitting_ties(context, x, min, max)
    return _without_ties(context, x, min, max, "")


def _has_gradient(x: Operand) -> bool:
    return isinstance(x, Node) and x.dtype.is_float


def _without_ties(context: Context, x: Operand, low: Operand | None, high: Operand | None, or_equal: str) -> Value:
    """`x` has the gradient between the bounds, and a bound has it where it alone decides the result."""
    apply = partial(operators.binary, context)
    nearest, inside = operators.function(context, "detach", x), None
    for bound, extreme, within, beyond in ((low, "maximum", ">", "<"), (high, "minimum", "<", ">")):
        if bound is None:
            continue
        if _has_gradient(x):
            test = apply(within + or_equal, x, bound)
            inside = test if inside is None else apply("&", inside, test)
        if _has_gradient(bound):
            decides = apply(beyond, x, bound)
            if low is not None and high is not None:
                decides = apply("&" if beyond == "<" else "|", decides, apply(beyond, low, high))
            bound = operators.where(context, decides, bound, operators.function(context, "detach", bound))
        nearest = apply(extreme, nearest, bound)
    return nearest if inside is None else operators.where(context, inside, x, nearest)


def _splitting_ties(context: Context, x: Operand, low: Operand | None, high: Operand | None) -> Value:
    """As `maximum` and then `minimum`, but nothing is shared between equal bounds, or where the result is NaN."""
    apply, where = partial(operators.binary, context), partial(operators.where, context)
    if low is None or high is None:
        return apply("minimum", x, high) if low is None else apply("maximum", x, low)
    nearest = apply("minimum", apply("maximum", x, low), high)
    if not _has_gradient(nearest):
        return nearest
    pinned = where(apply("<", x, low), low, where(apply(">", x, high), high, x))
    spoilt = apply("+", x, operators.function(context, "detach", nearest))
    return where(apply("!=", nearest, nearest), spoilt, where(apply("==", low, high), pinned, nearest))
