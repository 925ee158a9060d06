"""Builtins that read and replace elements by a tensor of indices."""

from __future__ import annotations

from functools import partial

from topsc.dsl.builtins.table import Operand, builtin
from topsc.dsl.ir import algebra
from topsc.dsl.ir.graph import Node, Put, Scatter, Take, TopK, with_extent
from topsc.dsl.semantics import equating, lookups, nodes, operators
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.values import Mistake
from topsc.dsl.symbolic.sizes import ONE, Shape, Size


def _filled(context: Context, taken: Node, named: Node, fill: Operand) -> Node:
    """A take gives 0 for an index that names nothing."""
    if repr(fill) in ("0", "0.0"):
        return taken
    return algebra.where(nodes.expand(named, taken.shape), taken, lookups.fitted(context, fill, taken, taken.shape))


@builtin
def take(
    context: Context, x: Node, index: Node, axis: int = 0, *, unique: bool = False, fill: Operand | None = None
) -> Node:
    along, index = context.axis(axis, x), lookups.as_index(context, index)
    if fill is None:
        return lookups.take(context, x, index, along, unique=unique)
    named = lookups.in_range(index, x, along)
    taken = lookups.take(context, x, lookups.masked(context, index, named), along, True, unique)
    return _filled(context, taken, nodes.reshape(named, [*index.shape, *[ONE] * (len(x.shape) - along - 1)]), fill)


def _shape_off_axis(context: Context, name: str, x: Node, index: Node, axis: int, one_way: bool = False) -> Shape:
    """What `x` and the index broadcast to, with 1 on the axis. With `one_way`, only the index may."""
    if len(index.shape) != len(x.shape):
        message = f"{name} needs an index of rank {len(x.shape)}, like {context.name(x)}, but it has rank "
        raise Mistake(message + str(len(index.shape)), "add axes with None, as in index[:, None]", argument="index")

    def explain(a: int) -> Mistake:
        sizes = f"{context.show(index.shape[a])} against {context.show(x.shape[a])}"
        return Mistake(f"{name}'s index and tensor differ on axis {a}: {sizes}", argument="index")

    pairs = zip(index.shape, x.shape, strict=True) if one_way else zip(x.shape, index.shape, strict=True)
    return tuple(
        ONE if a == axis else equating.broadcast(context, *pair, partial(explain, a), one_way=one_way)
        for a, pair in enumerate(pairs)
    )


def _widened(context: Context, node: Node, shape: Shape, axis: int) -> Node:
    target = with_extent(shape, axis, node.shape[axis])
    return operators.conform(operators.spread_over(context, node, target), node.dtype, target)


@builtin
def take_along(
    context: Context, x: Node, index: Node, axis: int, *, unique: bool = False, fill: Operand | None = None
) -> Node:
    along = context.axis(axis, x)
    shape = _shape_off_axis(context, "take_along", x, index, along)
    x, index = (_widened(context, node, shape, along) for node in (x, lookups.as_index(context, index)))
    unique |= isinstance(index, TopK) and index.axis == along
    if fill is None:
        return Take(x, index, along, False, unique)
    named = lookups.in_range(index, x, along)
    return _filled(context, Take(x, lookups.masked(context, index, named), along, True, unique), named, fill)


@builtin
def put(context: Context, x: Node, index: Node, values: Operand, axis: int = 0, where: Node | None = None) -> Node:
    along, index = context.axis(axis, x), lookups.masked(context, lookups.as_index(context, index), where)
    fitted = lookups.fitted(context, values, x, with_extent(x.shape, along, *index.shape))
    return lookups.put(context, x, index, fitted, along)


@builtin
def put_along(context: Context, x: Node, index: Node, values: Operand, axis: int, where: Node | None = None) -> Node:
    along = context.axis(axis, x)
    _shape_off_axis(context, "put_along", x, index, along, one_way=True)
    index = lookups.masked(context, _widened(context, lookups.as_index(context, index), x.shape, along), where)
    return Put(x, lookups.fitted(context, values, x, index.shape), index, along)


@builtin
def scatter_add(context: Context, x: Node, index: Node, extent: Size, axis: int, where: Node | None = None) -> Node:
    """The transpose of `take_along`."""
    index = lookups.masked(context, operators.stretch(context, lookups.as_index(context, index), x.shape), where)
    return Scatter(x, index, context.axis(axis, x), context.extent(extent, "the extent"), where is not None)
