"""Short ways to make expressions, which line up their operands' axes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce

from topsc.codegen.kernel.ir import Expr, TileAxis
from topsc.dsl.ir.dtypes import DType

TileAxes = tuple[TileAxis, ...]


def name(text: str, axes: TileAxes = (), depth: int = 0) -> Expr:
    return Expr("name", (), text, axes, depth)


def literal(value: bool | int | float) -> Expr:
    return Expr(type(value).__name__, (), value if value == value else math.nan, weak=True)


def type_of(dtype: DType) -> Expr:
    return Expr("type", (), dtype)


def listed(items: Iterable[Expr]) -> Expr:
    return Expr("list", tuple(items))


def shape_of(axes: Iterable[TileAxis], *more: int) -> Expr:
    return listed([*(axis.length for axis in axes), *map(literal, more)])


def _expanded(x: Expr, axes: TileAxes) -> Expr:
    return Expr("expand", (x,), tuple(axis in x.axes for axis in axes), axes, x.depth)


def over(x: Expr, axes: TileAxes) -> Expr:
    """The same value, ready to broadcast over more axes. Leading ones need no mention."""
    return x if len(x.axes) in (0, len(axes)) or axes[-len(x.axes) :] == x.axes else _expanded(x, axes)


def axes_of(operands: Sequence[Expr]) -> TileAxes:
    """Those of what is made from the operands. A lone tile keeps its order."""
    tiles = [x.axes for x in operands if x.axes]
    return tiles[0] if len(tiles) == 1 else tuple(sorted({axis for axes in tiles for axis in axes}))


def elementwise(op: str, operands: Sequence[Expr], attribute: object = None, weak: bool = False) -> Expr:
    axes, depth = axes_of(operands), max((x.depth for x in operands), default=0)
    return Expr(op, tuple([over(x, axes) for x in operands]), attribute, axes, depth, weak)


def infix(left: Expr | int, op: str, right: Expr | int) -> Expr:
    a, b = (literal(x) if isinstance(x, int) else x for x in (left, right))
    return elementwise(op, (a, b), weak=a.weak and b.weak)


def prefix(op: str, x: Expr) -> Expr:
    return elementwise(op, (x,), weak=x.weak)


def chain(op: str, operands: Iterable[Expr]) -> Expr | None:
    """All operands under one operator, broadcast once."""
    operands = list(operands)
    if len(operands) < 2:
        return operands[0] if operands else None
    whole = elementwise(op, operands)
    return reduce(lambda a, b: Expr(op, (a, b), None, whole.axes, whole.depth), whole.args)


def cast(x: Expr, dtype: DType) -> Expr:
    return elementwise("cast", (x, type_of(dtype)))


def intrinsic(function: str, *operands: Expr) -> Expr:
    return elementwise("intrinsic", operands, function)


def helper(function: str, *operands: Expr) -> Expr:
    """A call of one of the library's functions."""
    return elementwise("call", (Expr("function", (), function), *operands))


def load(tensor: str, pointers: Expr, *options: Expr) -> Expr:
    return elementwise("load", (pointers, *options), tensor)


def filled(axes: TileAxes, value: Expr, dtype: DType) -> Expr:
    return replace(intrinsic("full", shape_of(axes), value, type_of(dtype)), axes=axes)


def reshaped(x: Expr, axes: TileAxes, *more: int) -> Expr:
    """`more` has the lengths of last axes that are about to be split off."""
    return Expr("intrinsic", (x, shape_of(axes, *more)), "reshape", axes, x.depth)


def widened(x: Expr, axes: TileAxes) -> Expr:
    """A value that really has these axes, where broadcasting would not give it them."""
    if x.axes == axes:
        return x
    ranked = _expanded(x, axes) if x.axes and len(x.axes) < len(axes) else x
    return Expr("intrinsic", (ranked, shape_of(axes)), "broadcast_to", axes, x.depth)


def permuted(x: Expr, axes: TileAxes) -> Expr:
    if x.axes == axes:
        return x
    return Expr("intrinsic", (x, listed(literal(x.axes.index(axis)) for axis in axes)), "permute", axes, x.depth)
