"""Builtins on lists and shapes."""

from __future__ import annotations

from topsc.dsl.builtins.table import AxisNumbers, builtin, convert
from topsc.dsl.ir.graph import Node
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.operators import limit_length
from topsc.dsl.semantics.values import Ints, Mistake, UnknownList, Value, is_tensor, plain
from topsc.dsl.symbolic.sizes import Size


def as_ints(sizes: list[Size] | tuple[Size, ...]) -> Ints:
    return Ints(map(plain, sizes))


@builtin
def len_(context: Context, xs: Value) -> Value:
    if isinstance(xs, UnknownList):
        return context.stand_in()
    if is_tensor(xs):
        raise Mistake("len takes a list, but this is a tensor", "write shape(x)[0]", argument="xs")
    return len(convert(context, "list[Value]", xs, "len's xs"))


@builtin
def range_(context: Context, *bounds: Size) -> Value:
    if not 1 <= len(bounds) <= 3:
        raise Mistake("range takes a stop, or a start, a stop and perhaps a step", spelling=True)
    if context.static and any(context.resolve(bound).constant is None for bound in bounds):
        return UnknownList(context.stand_in())
    start, stop, step = [0] * (len(bounds) == 1) + [context.fix(bound) for bound in bounds] + [1] * (len(bounds) < 3)
    if step == 0:
        raise Mistake("range's step cannot be 0")
    limit_length(-((start - stop) // step))
    return Ints(range(start, stop, step))


@builtin
def zip_(context: Context, *lists: list[Value]) -> Value:
    if len(lengths := {len(items) for items in lists}) > 1:
        raise Mistake(f"zip needs lists of one length, but got lengths {' and '.join(map(str, sorted(lengths)))}")
    return list(zip(*lists, strict=True))


@builtin
def enumerate_(context: Context, xs: list[Value]) -> Value:
    return list(enumerate(xs))


@builtin
def shape(context: Context, x: Node) -> Ints:
    return as_ints(x.shape)


@builtin
def reduced_shape(context: Context, x: Value, axis: AxisNumbers | None = None) -> Ints:
    """The shape with 1 on each of the axes, which may repeat."""
    if is_tensor(x):
        tensor = convert(context, "Node", x, "x")
        extents, gone = tensor.shape, {context.axis(a, tensor) for a in axis or ()}
    else:
        extents = convert(context, "list[Size]", x, "reduced_shape's shape")
        for a in axis or ():
            if not -len(extents) <= a < len(extents):
                raise Mistake(f"axis {a} is out of range for a shape of rank {len(extents)}", argument="axis")
        gone = {a % len(extents) for a in axis or ()}
    return Ints(1 if axis is None or a in gone else plain(extent) for a, extent in enumerate(extents))
