"""Builtins that move elements without changing them, and those that say how a result lies in memory."""

from __future__ import annotations

import dataclasses
from functools import partial

from topsc.dsl.builtins.table import AxisNumbers, Operand, builtin, convert
from topsc.dsl.ir.graph import Broadcast, Input, Map, Node, Pad, with_extent
from topsc.dsl.semantics import equating, nodes, operators, scalars
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.values import Mistake, Placed, Undecided, Value, too_large
from topsc.dsl.symbolic.facts import at_most, equal
from topsc.dsl.symbolic.sizes import ONE, ZERO, Size, maximum, product
from topsc.grammar import limits


def inferred_position(context: Context, sizes: list[Size], what: str) -> int | None:
    """Which of the sizes is -1, if any. Only a literal or a bare parameter can be."""
    found = [
        position
        for position, extent in enumerate(sizes)
        if extent == -1 or ((name := extent.as_symbol) and name.signed and context.ask(equal(extent, -1), guess=False))
    ]
    if len(found) > 1:
        raise Mistake(f"only one of {what} can be -1")
    return found[0] if found else None


@builtin
def reshape(context: Context, x: Node, shape: list[Size]) -> Node:
    if len(shape) > limits.RANK:
        raise too_large(f"a rank of {len(shape)}", limits.RANK)
    rest = inferred_position(context, shape, "a shape's sizes")
    old, new = list(x.shape), []
    for position, extent in enumerate(shape):
        if extent in old:
            old.remove(extent)
        elif position != rest:
            new.append(context.extent(extent, "a size"))
    have, want = scalars.element_count(context, old), scalars.element_count(context, new)

    def explain() -> Mistake:
        given = context.show(product(extent for position, extent in enumerate(shape) if position != rest))
        fault = f"but the new shape has {given}" if rest is None else f"which is no multiple of {given}"
        return Mistake(
            f"cannot reshape {context.name(x)} from {context.shape(x.shape)} to {context.shape(shape)}: "
            f"it has {context.show(product(x.shape))} elements, {fault}",
            argument="shape",
        )

    if rest is None:
        equating.equate(context, have, want, "reshape keeps the number of elements", explain, "total")
        return nodes.reshape(x, shape)
    context.require(at_most(1, want), "reshape can infer the size", explain)
    inferred = equating.divide(context, have, want, "reshape can infer the size", explain)
    return nodes.reshape(x, with_extent(tuple(shape), rest, inferred))


def _permutation(context: Context, x: Node, axes: list[int], argument: str) -> tuple[int, ...]:
    rank = len(x.shape)
    if len(axes) != rank and context.static and set(context.ellipsis) & set(x.shape):
        raise Undecided
    if not all(-rank <= axis < rank for axis in axes) or sorted(axis % rank for axis in axes) != list(range(rank)):
        message = f"{axes} is not an order of the axes of {context.name(x)}, which has rank {rank}"
        raise Mistake(message, "list each axis once", argument=argument)
    return tuple(axis % rank for axis in axes)


@builtin
def permute(context: Context, x: Node, axes: list[int]) -> Node:
    return nodes.permute(x, _permutation(context, x, axes, "axes"))


@builtin
def transpose(context: Context, x: Node, a: int, b: int) -> Node:
    a, b = context.axis(a, x), context.axis(b, x)
    return nodes.permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(len(x.shape))])


@builtin
def squeeze(context: Context, x: Node, axis: AxisNumbers) -> Node:
    """An axis whose size is not 1 is an error, since a rank never depends on a size."""

    def explain(a: int) -> Mistake:
        message = f"axis {context.axis_number(a, x.shape)} of {context.name(x)} has size {context.show(x.shape[a])}"
        return Mistake(message + ", so it cannot be squeezed", "only an axis of size 1 can", argument="axis")

    gone = context.axes(axis, x)
    for a in gone:
        equating.equate(context, x.shape[a], ONE, "the axis is squeezed", partial(explain, a))
    return nodes.reshape(x, [extent for a, extent in enumerate(x.shape) if a not in gone])


@builtin
def unsqueeze(context: Context, x: Node, axis: int) -> Node:
    return nodes.unsqueeze(x, context.axis(axis, x, extra=1))


@builtin
def broadcast(context: Context, x: Node, shape: list[Size]) -> Node:
    """A size of -1 keeps the axis as it is."""
    extents = [
        x.shape[axis]
        if -axis <= len(x.shape) and inferred_position(context, [shape[axis]], "") == 0
        else context.extent(shape[axis], "a size")
        for axis in range(-len(shape), 0)
    ]
    return operators.stretch(context, x, tuple(extents))


@builtin
def flip(context: Context, x: Node, axis: AxisNumbers) -> Node:
    for a in context.axes(axis, x):
        x = nodes.cut(x, a, x.shape[a] - 1, x.shape[a], -1)
    return x


@builtin
def roll(context: Context, x: Node, shift: Value, axis: AxisNumbers) -> Node:
    shifts = convert(context, "list[Size]", shift if isinstance(shift, list | tuple) else [shift], "roll's shift")
    if len(shifts) != len(axis):
        raise Mistake(f"roll needs one shift for each axis, but got {len(shifts)} for {len(axis)}", argument="shift")
    for by, a in zip(shifts, [context.axis(a, x) for a in axis], strict=True):
        whole = x.shape[a]
        wrapped = by % maximum(whole, 1)
        if wrapped != 0:
            x = nodes.join([nodes.cut(x, a, whole - wrapped, wrapped), nodes.cut(x, a, 0, whole - wrapped)], a)
    return x


@builtin
def pad(context: Context, x: Node, before: Size, after: Size, axis: int, value: Operand = 0) -> Node:
    """As in PyTorch, a negative width cuts elements off."""
    along = context.axis(axis, x)
    adds = [context.ask(at_most(0, width), guess=not (-width).is_nonnegative) for width in (before, after)]
    start, end = (ZERO if add else -width for add, width in zip(adds, (before, after), strict=True))
    whole = x.shape[along]
    context.require(
        at_most(start + end, whole),
        "pad cuts off no more than there is",
        lambda: Mistake(f"pad cuts {context.show(start + end)} off an axis of size {context.show(whole)}"),
    )

    def filling(width: Size) -> Node:
        shape = with_extent(x.shape, along, width)
        if not isinstance(value, Node):
            return nodes.constant(value, x.dtype, shape)
        if value.shape:
            raise Mistake("pad's value must be a number or a 0-d tensor", argument="value")
        return nodes.expand(value if value.dtype is x.dtype else Map("cast", (value,), x.dtype), shape)

    left, right = (
        [filling(context.extent(width, "the width") if width.as_symbol else width)] if add and width != 0 else []
        for add, width in zip(adds, (before, after), strict=True)
    )
    return nodes.join([*left, nodes.cut(x, along, start, whole - start - end), *right], along)


def _repeat(context: Context, x: Node, n: Size, axis: int, inner: bool) -> Node:
    along = context.axis(axis, x)
    n, whole = context.extent(n, "the number of repeats"), x.shape[along]
    if n == 1:
        return x
    repeated = nodes.expand(
        nodes.unsqueeze(x, along + inner), with_extent(x.shape, along, *((whole, n) if inner else (n, whole)))
    )
    return nodes.reshape(repeated, with_extent(x.shape, along, scalars.element_count(context, [whole, n])))


@builtin
def tile(context: Context, x: Node, n: Size, axis: int) -> Node:
    return _repeat(context, x, n, axis, inner=False)


@builtin
def repeat_interleave(context: Context, x: Node, n: Size, axis: int) -> Node:
    return _repeat(context, x, n, axis, inner=True)


@builtin
def spread(context: Context, x: Node, start: Size, extent: Size, step: Size, axis: int) -> Node:
    """The transpose of a slice."""
    along = context.axis(axis, x)
    start, extent = context.extent(start, "the start"), context.extent(extent, "the extent")
    last = start + (x.shape[along] - 1) * step
    context.require(at_most(1, step), "the step is positive", lambda: Mistake("spread's step must be positive"))
    context.require(
        at_most(last + 1, extent),
        "the elements fit the extent",
        lambda: Mistake(f"spread puts an element at {context.show(last)}, outside its extent {context.show(extent)}"),
    )
    return Pad(x, along, start, extent, context.extent(step, "the step"))


def _placed(context: Context, value: Value, what: str) -> Placed:
    return value if isinstance(value, Placed) else Placed(convert(context, "Node", value, what))


@builtin
def layout(context: Context, x: Value, order: list[int] | None = None, *, like: Node | None = None) -> Placed:
    placed = _placed(context, x, "layout's x")
    if placed.alias != "never":
        raise Mistake("a view has the layout of what it views, so it cannot be given another")
    if (order is None) == (like is None):
        raise Mistake("layout needs an order of axes, or like=x, but not both")
    if order is not None:
        return Placed(placed.node, _permutation(context, placed.node, order, "order"), exact=placed.exact)
    like = like.x if isinstance(like, Broadcast) else like
    if not isinstance(like, Input):
        raise Mistake("like must be one of the op's tensor parameters", argument="like")
    if len(like.shape) != len(placed.node.shape):
        message = f"{context.name(like)} has {context.rank(like)}, but the value has {len(placed.node.shape)}"
        raise Mistake(message, argument="like")
    return Placed(placed.node, like=like.name, exact=placed.exact)


@builtin
def view(context: Context, x: Value) -> Placed:
    placed = _placed(context, x, "view's x")
    if placed.order is not None or placed.like is not None:
        raise Mistake("a view has the layout of what it views, so it cannot be given another")
    return dataclasses.replace(placed, alias="must")


@builtin
def exact(context: Context, x: Value) -> Placed:
    return dataclasses.replace(_placed(context, x, "exact's x"), exact=True)
