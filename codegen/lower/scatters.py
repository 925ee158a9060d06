"""Other strategies for a scatter or a put than stores at looked-up places: in a fixed order, or for a few elements."""

from __future__ import annotations

from topsc.dsl.ir.algebra import add, along, apply, broadcast, cast, promote, reshape, sub, where, zeros
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import NOWHERE, Broadcast, Iota, Node, Put, Reduce, Scatter, Slice, Take, with_extent
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import ONE, Shape, Size, product, size

_LEAST_BYTES = 1 << 24  # of f32 sums, below which the extra launches cost more than they save
_MOST_SELECTS = 16
_PAIRS_FOR_AN_ELEMENT = 32  # comparing so many pairs of indices takes less time than moving an element


def in_a_fixed_order(node: Scatter) -> Node:
    """A scatter with no atomics: each slot sums the elements that name it."""
    axis, shape = node.axis, node.x.shape

    def around(*middle: Size) -> Shape:
        return (*shape[:axis], *middle, *shape[axis + 1 :])

    both = around(node.extent, shape[axis])
    parts = node.x, _from_the_start(node.index, node.extent)
    x, index = (Broadcast(reshape(part, around(ONE, shape[axis])), both) for part in parts)
    named = apply("eq", index, along(Iota(node.extent), axis, both))
    return reshape(Reduce("sum", where(named, x, 0), (axis + 1,)), node.shape)


def with_last_winning(node: Put) -> Node:
    """A put in which, of equal indices, only the last names its place."""
    axis, index = node.axis, node.index
    small = index.x if isinstance(index, Broadcast) and index.x.shape[axis] == index.shape[axis] else index
    count, ids = small.shape[axis], _from_the_start(small, node.shape[axis])
    both = with_extent(small.shape, axis, count, count)
    mine, theirs = (
        broadcast(reshape(ids, with_extent(small.shape, axis, *pair)), both) for pair in ((count, ONE), (ONE, count))
    )
    is_later = apply("gt", along(Iota(count), axis + 1, both), along(Iota(count), axis, both))
    beaten = reshape(Reduce("max", apply("and", apply("eq", mine, theirs), is_later), (axis + 1,)), small.shape)
    return Put(node.base, node.x, broadcast(where(beaten, NOWHERE, small), index.shape), axis)


def is_few(node: Scatter) -> bool:
    """Whether each row has only a few places of its own, as after `topk`."""
    count = node.x.shape[node.axis].constant
    return node.unique and node.axis == len(node.shape) - 1 and 0 < (count or 0) <= _MOST_SELECTS


def selected(node: Scatter, facts: Facts) -> Node:
    """Such a scatter as a select for each place, which fuses with what reads it."""
    axis, result = node.axis, zeros(node.shape, node.dtype)
    ids, places = _from_the_start(node.index, node.extent), Iota(node.extent)
    if not node.optional and facts.at_most(node.extent, 2**31):
        ids, places = _narrow(ids), _narrow(places)  # type: ignore[assignment]
    for at in range(node.x.shape[axis].constant or 0):
        place, value = (broadcast(Slice(each, axis, size(at), ONE, ONE), node.shape) for each in (ids, node.x))
        result = where(apply("eq", along(places, axis, node.shape), place), value, result)
    return result


def is_sparse(node: Scatter, facts: Facts) -> bool:
    """Whether it adds whole rows into a small part of a large table, whose f32 sums are wider than the table."""
    index, count = node.index, node.x.shape[node.axis]
    if (
        node.optional
        or node.dtype.wide is node.dtype
        or not isinstance(index, Broadcast)
        or product(index.x.shape) != count
    ):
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
    equal = apply("eq", along(ids, 0, pairs), along(ids, 1, pairs))
    first = reshape(Reduce("min", where(equal, along(_narrow(places), 1, pairs), 2**31 - 1), (1,)), (count,))
    sums = Scatter(node.x, along(first, axis, node.x.shape), axis, count)
    owner = Scatter(where(apply("eq", first, _narrow(places)), add(first, 1), 0), given, 0, node.extent)
    rows = Take(sums, along(apply("maximum", sub(owner, 1), 0), axis, node.shape), axis)
    return where(along(apply("gt", owner, 0), axis, node.shape), rows, 0)


def _from_the_start(index: Node, extent: Size) -> Node:
    index = promote(index, DType.i64)
    return where(apply("lt", index, 0), add(index, extent), index)


def _narrow(x: Node) -> Node:
    return cast(x, DType.i32)
