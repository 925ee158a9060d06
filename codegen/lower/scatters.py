"""Other strategies for a scatter than zeros and atomic adds: one with a fixed order, and one for a few rows of many."""

from __future__ import annotations

from topsc.dsl.ir.algebra import add, apply, broadcast, promote, reshape, sub, where
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Broadcast, Iota, Map, Node, Reduce, Scatter, Take, with_extent
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import ONE, Shape, Size, product

_LEAST_BYTES = 1 << 24  # of f32 sums, below which the extra launches cost more than they save
_PAIRS_FOR_AN_ELEMENT = 32  # comparing so many pairs of indices takes less time than moving an element


def in_a_fixed_order(node: Scatter) -> Node:
    """A scatter with no atomics: each slot sums the elements that name it."""
    axis, shape = node.axis, node.x.shape

    def around(*middle: Size) -> Shape:
        return (*shape[:axis], *middle, *shape[axis + 1 :])

    both = around(node.extent, shape[axis])
    parts = node.x, _from_the_start(node.index, node.extent)
    x, index = (Broadcast(reshape(part, around(ONE, shape[axis])), both) for part in parts)
    named = apply("eq", index, _along(Iota(node.extent), axis, both))
    return reshape(Reduce("sum", where(named, x, 0), (axis + 1,)), node.shape)


def is_sparse(node: Scatter, facts: Facts) -> bool:
    """Whether it adds whole rows into a small part of a large table, whose f32 sums are wider than the table."""
    index, count = node.index, node.x.shape[node.axis]
    if node.dtype.wide is node.dtype or not isinstance(index, Broadcast) or product(index.x.shape) != count:
        return False
    row = product(with_extent(node.shape, node.axis, ONE))
    return (
        facts.at_most(_LEAST_BYTES // 4, row * node.extent)
        and facts.at_most(1, count)
        and facts.at_most(2 * count, node.extent)
        and facts.at_most(count, _PAIRS_FOR_AN_ELEMENT * row)
    )


def compacted(node: Scatter) -> Node:
    """A sparse scatter that sums only the rows that are named, and then writes the table once.

    Each row is summed at the place of its first index. `owner` has that place, counted from 1, for each of the table's.
    """
    assert isinstance(node.index, Broadcast)
    axis, count = node.axis, node.x.shape[node.axis]
    given, places, pairs = reshape(node.index.x, (count,)), Iota(count), (count, count)
    # An index beyond 32 bits is out of range, which the scatter of `owner` reports.
    ids = _narrow(_from_the_start(given, node.extent))
    equal = apply("eq", _along(ids, 0, pairs), _along(ids, 1, pairs))
    first = reshape(Reduce("min", where(equal, _along(_narrow(places), 1, pairs), 2**31 - 1), (1,)), (count,))
    sums = Scatter(node.x, _along(first, axis, node.x.shape), axis, count)
    owner = Scatter(where(apply("eq", first, _narrow(places)), add(first, 1), 0), given, 0, node.extent)
    rows = Take(sums, _along(apply("maximum", sub(owner, 1), 0), axis, node.shape), axis)
    return where(_along(apply("gt", owner, 0), axis, node.shape), rows, 0)


def _from_the_start(index: Node, extent: Size) -> Node:
    index = promote(index, DType.i64)
    return where(apply("lt", index, 0), add(index, extent), index)


def _narrow(x: Node) -> Node:
    return Map("cast", (x,), DType.i32)


def _along(line: Node, axis: int, shape: Shape) -> Node:
    return broadcast(reshape(line, with_extent((ONE,) * len(shape), axis, shape[axis])), shape)
