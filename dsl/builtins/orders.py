"""Builtins that follow the order of an axis, or of the values along it."""

from __future__ import annotations

from topsc.dsl.builtins.table import Operand, builtin
from topsc.dsl.ir.algebra import promote
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Node, Scan, Search, Take, TopK, with_extent
from topsc.dsl.semantics import equating, nodes, operators, scalars
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.values import Mistake, Value, too_large
from topsc.dsl.symbolic.facts import at_most
from topsc.dsl.symbolic.sizes import ZERO, Size
from topsc.grammar import limits


@builtin
def cumsum(context: Context, x: Node, axis: int, reverse: bool = False) -> Node:
    along = context.axis(axis, x)
    x = x if x.dtype.is_float else promote(x, DType.i64)
    return x if x.shape[along] == 1 else Scan(x, along, reverse)


@builtin
def topk(context: Context, x: Node, K: Size, axis: int = -1) -> Value:
    along, count = context.axis(axis, x), context.extent(K, "topk's K")
    length = x.shape[along]

    def explain() -> Mistake:
        where = f"axis {context.axis_number(along, x.shape)} of {context.name(x)}"
        return Mistake(f"topk cannot pick {context.show(count)} from {where}, which has size {context.show(length)}")

    context.require(at_most(count, length), "topk picks no more than there are", explain)
    if context.static and count.constant is None:
        places = context.placeholder(nodes.constant(0, DType.i64), with_extent(x.shape, along, count))
        return context.placeholder(x, places.shape), places
    if (number := context.fix(count)) > limits.TOP:
        raise too_large(f"topk's K of {number:,}", limits.TOP)
    if not context.static:
        too_long = too_large("the length of topk's axis", 2**31)
        context.require(at_most(length, 2**31), "topk counts in 31 bits", lambda: too_long)
    places = TopK(x, along, number) if number else nodes.constant(0, DType.i64, with_extent(x.shape, along, ZERO))
    return Take(x, places, along, False, True), places


@builtin
def searchsorted(context: Context, sorted: Node, values: Operand, right: bool = False) -> Node:
    """One sorted row serves values of any shape. Several each serve the row of values beside them."""
    if not sorted.shape:
        raise Mistake("searchsorted needs a sorted row, but this is 0-d", argument="sorted")
    dtype = operators.common_dtype(context, (sorted, values))
    dtype = DType.u8 if dtype is DType.bool else dtype
    x = promote(values, dtype) if isinstance(values, Node) else nodes.constant(values, dtype)
    if len(sorted.shape) == 1:
        line = nodes.reshape(x, [scalars.element_count(context, x.shape)])
        return nodes.reshape(Search(promote(sorted, dtype), line, right), x.shape)

    def explain() -> Mistake:
        shapes = f"{context.shape(sorted.shape)} and {context.shape(x.shape)}"
        return Mistake(f"searchsorted needs a row of values for each sorted row, but got {shapes}", argument="values")

    if len(sorted.shape) != len(x.shape):
        raise explain()
    for a, b in zip(sorted.shape[:-1], x.shape, strict=False):
        equating.equate(context, a, b, "searchsorted's rows agree", explain)
    return Search(promote(sorted, dtype), x, right)
