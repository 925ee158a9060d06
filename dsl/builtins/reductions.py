"""Reductions. The norms and softmax, which are made of them, are in `prelude.tops`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

from topsc.dsl.builtins.table import AxisNumbers, builtin, convert, register
from topsc.dsl.ir.algebra import promote
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Map, Node, Reduce
from topsc.dsl.semantics import nodes, operators, scalars
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.values import UNKNOWN, Mistake, UnknownList, Value, is_integer, is_number, plain
from topsc.dsl.symbolic.facts import at_most
from topsc.dsl.symbolic.host_floats import Number
from topsc.dsl.symbolic.sizes import ONE, Size, extreme_of, product, total

ReductionRule = Callable[[Context, Node, tuple[int, ...]], Node]
"""Reduces a tensor over checked axes, which it keeps with size 1."""

_ON_LISTS = {"sum": ("+", 0), "prod": ("*", 1), "max": ("maximum", None), "min": ("minimum", None)}


def _reduce(op: str, x: Node, axes: tuple[int, ...]) -> Node:
    return Reduce(op, x, axes) if axes else x


def _count(x: Node, axes: tuple[int, ...]) -> int | Size:
    return plain(product(x.shape[axis] for axis in axes))


def _need_floats(context: Context, x: Node, name: str) -> None:
    if not x.dtype.is_float:
        message = f"{name} needs floats, but {context.name(x)} is {x.dtype}"
        context.refuse_dtype([x], Mistake(message, "cast it first: cast(x, f32)", argument="x"))


def _need_elements(context: Context, x: Node, axes: tuple[int, ...], name: str) -> None:
    def explain(axis: int) -> Mistake:
        where = f"axis {context.axis_number(axis, x.shape)} of {context.name(x)}"
        return Mistake(f"{name} of nothing has no value: {where} is empty, with size {context.show(x.shape[axis])}")

    for axis in axes:
        context.require(at_most(1, x.shape[axis]), f"{name} needs an element", partial(explain, axis))


def _accumulate(op: str, context: Context, x: Node, axes: tuple[int, ...]) -> Node:
    return _reduce(op, x if x.dtype.is_float else promote(x, DType.i64), axes)


def _extreme(op: str, context: Context, x: Node, axes: tuple[int, ...]) -> Node:
    _need_elements(context, x, axes, op)
    return _reduce(op, x, axes)


def _logical(op: str, context: Context, x: Node, axes: tuple[int, ...]) -> Node:
    found = _reduce(op, x if x.dtype is DType.bool else operators.binary(context, "!=", x, 0), axes)
    return promote(found, DType.u8) if x.dtype is DType.u8 else found


def _mean(context: Context, x: Node, axes: tuple[int, ...]) -> Node:
    _need_floats(context, x, "mean")
    return operators.binary(context, "/", Reduce("sum", x, axes), _count(x, axes)) if axes else x


def _top(context: Context, x: Node, axes: tuple[int, ...]) -> Node:
    """The maximum, as a shift that has no gradient. An empty axis is allowed."""
    _need_floats(context, x, "softmax")
    return Map("detach", (_reduce("max", x, axes),), x.dtype)


def _peak(context: Context, x: Node, axes: tuple[int, ...]) -> Node:
    top = _top(context, x, axes)
    finite = operators.binary(context, "<", operators.function(context, "abs", top), math.inf)
    return operators.where(context, finite, top, 0)


def _sumexp(context: Context, x: Node, axes: tuple[int, ...]) -> Node:
    x = operators.floating(context, x)
    if axes:
        return Reduce("sumexp", x, axes)
    return operators.function(context, "exp", operators.binary(context, "-", x, _peak(context, x, axes)))


def _logsumexp(context: Context, x: Node, axes: tuple[int, ...]) -> Node:
    x = operators.floating(context, x)
    if not axes:
        return x
    logarithm = operators.function(context, "log", _sumexp(context, x, axes))
    return operators.binary(context, "+", logarithm, _peak(context, x, axes))


def _position_of(op: str, context: Context, x: Node, axes: tuple[int, ...]) -> Node:
    """The first place, in row-major order over the axes, of the extreme or of a NaN."""
    _need_elements(context, x, axes, f"arg{op}")
    x = operators.function(context, "detach", x)
    found = operators.binary(context, "==", x, _reduce(op, x, axes))
    if x.dtype.is_float:
        found = operators.binary(context, "|", found, operators.binary(context, "!=", x, x))
    places = nodes.positions(tuple(extent if axis in axes else ONE for axis, extent in enumerate(x.shape)))
    return _reduce("min", operators.where(context, found, places, _count(x, axes)), axes)


def _apply(context: Context, rule: ReductionRule, x: Node, axis: list[int] | None, keepdims: bool) -> Node:
    axes = tuple(range(len(x.shape))) if axis is None else context.axes(axis, x)
    kept = rule(context, x, axes)
    return kept if keepdims else nodes.reshape(kept, [n for a, n in enumerate(kept.shape) if a not in axes])


def _of_list(context: Context, name: str, items: Value) -> Value:
    """`sum`, `prod`, `max` and `min` of a list, as Python's."""
    if isinstance(items, UnknownList):
        return context.stand_in(signed=True) if isinstance(items.item, Size) else UNKNOWN
    op, empty = _ON_LISTS[name]
    if not items and empty is None:
        raise Mistake(f"{name} of an empty list has no value", argument="x")
    context.steps += len(items)
    if name != "prod" and all(map(is_integer, items)):
        size = total(items) if name == "sum" else extreme_of("max" if name == "max" else "min", items)
        return plain(scalars.bounded(context, size))
    return reduce(partial(operators.binary, context, op), items) if items else empty


def _reduction(name: str, rule: ReductionRule) -> Callable[..., Value]:
    def apply(context: Context, x: Value, axis: Value = None, keepdims: bool = False) -> Value:
        if name in _ON_LISTS and isinstance(x, list | tuple | UnknownList) and axis is None:
            return _of_list(context, name, x)
        if name in ("any", "all") and isinstance(x, list | tuple | UnknownList) and axis is None:
            truths = (operators.truth(context, item) for item in convert(context, "list[Value]", x, f"{name}'s x"))
            return any(truths) if name == "any" else all(truths)
        if name in ("max", "min") and is_number(x) and is_number(axis):
            return _of_list(context, name, [x, axis])
        argument = "x"
        try:
            tensor = convert(context, "Node", x, f"{name}'s x")
            argument = "axis"
            axes = convert(context, "AxisNumbers | None", axis, f"{name}'s axis")
        except Mistake as mistake:
            mistake.argument = argument
            if name in ("max", "min") and axis is not None:
                mistake.hint = f"{name}imum(a, b) compares element by element"
            raise
        return _apply(context, rule, tensor, axes, keepdims)

    return apply


_RULES: dict[str, ReductionRule] = {
    "sum": partial(_accumulate, "sum"),
    "prod": partial(_accumulate, "prod"),
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "any": partial(_logical, "max"),
    "all": partial(_logical, "min"),
    "argmax": partial(_position_of, "max"),
    "argmin": partial(_position_of, "min"),
    "mean": _mean,
    "sumexp": _sumexp,
    "logsumexp": _logsumexp,
    "_top": _top,
}
for _name, _rule in _RULES.items():
    register(_name, _reduction(_name, _rule))


@builtin
def var(
    context: Context, x: Node, axis: AxisNumbers | None = None, keepdims: bool = False, correction: Number = 1
) -> Node:
    def rule(context: Context, x: Node, axes: tuple[int, ...]) -> Node:
        _need_floats(context, x, "var")
        spread = Reduce("var", x, axes) if axes else Map("sub", (x, x), x.dtype)
        if correction == 0:
            return spread
        count = _count(x, axes)
        freedom = scalars.binary(context, "maximum", scalars.binary(context, "-", count, correction), 0)
        return operators.binary(context, "*", spread, scalars.real("/", count, freedom))

    return _apply(context, rule, x, axis, keepdims)
