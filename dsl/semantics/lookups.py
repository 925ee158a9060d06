"""Reading and replacing elements by a tensor of indices."""

from __future__ import annotations

from topsc.dsl.ir.algebra import apply, cast, promote, where
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import NOWHERE, Input, Node, Put, Take, with_extent
from topsc.dsl.semantics import nodes, operators, scalars
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.values import Mistake
from topsc.dsl.symbolic.host_floats import Number
from topsc.dsl.symbolic.sizes import ONE, Shape


def as_index(context: Context, index: Node, argument: str = "index", what: str = "an index") -> Node:
    if not index.dtype.is_integer:
        message = f"{what} must hold integers, but {context.name(index, 'this one')} is {index.dtype}"
        hint = "use where(mask, a, b) to select" if index.dtype is DType.bool else None
        context.refuse_dtype([index], Mistake(message, hint, argument=argument), DType.i64)
    return promote(index, DType.i64)


def masked(context: Context, index: Node, mask: Node | None) -> Node:
    """The index, which names nothing where the mask is false."""
    if mask is None:
        return index
    if mask.dtype is not DType.bool:
        message = f"where must hold bools, but {context.name(mask, 'this one')} is {mask.dtype}"
        context.refuse_dtype([mask], Mistake(message, argument="where"), DType.bool)
    return where(promote(operators.stretch(context, mask, index.shape), DType.bool), index, NOWHERE)


def in_range(index: Node, x: Node, axis: int) -> Node:
    return apply("and", apply("ge", index, -x.shape[axis]), apply("lt", index, x.shape[axis]))


def fitted(context: Context, values: Node | Number, x: Node, shape: Shape) -> Node:
    """Values as they would be stored in a part of `x` that has this shape."""
    if not isinstance(values, Node):
        values = nodes.constant(values, x.dtype)
    is_exact = values.dtype is x.dtype and (isinstance(values, Input) or x.dtype.wide is x.dtype)
    return operators.stretch(context, values if is_exact else cast(values, x.dtype), shape)


def _spread(context: Context, index: Node, x: Node, axis: int) -> Node:
    """A whole slice of `x` for each index."""
    length = scalars.element_count(context, index.shape)
    line = nodes.reshape(index, with_extent((ONE,) * len(x.shape), axis, length))
    return nodes.expand(line, with_extent(x.shape, axis, length))


def take(context: Context, x: Node, index: Node, axis: int, optional: bool = False, unique: bool = False) -> Node:
    taken = Take(x, _spread(context, index, x, axis), axis, optional, unique)
    return nodes.reshape(taken, with_extent(x.shape, axis, *index.shape))


def put(context: Context, x: Node, index: Node, values: Node, axis: int) -> Node:
    """`values` has as many elements as `take` would give."""
    spread = _spread(context, index, x, axis)
    return Put(x, nodes.reshape(values, spread.shape), spread, axis)
