"""The rules of the primitives that follow the order of an axis: running sums, ranks, searches and segments."""

from __future__ import annotations

from topsc.dsl.ir.algebra import along, apply, broadcast, reshape, sub, where
from topsc.dsl.ir.graph import NOWHERE, Iota, Node, Rising, Scan, Search, SegmentSum, Take, TopK
from topsc.dsl.primitives.rules import Rules, Shares
from topsc.dsl.primitives.shards import Shard, Shards, apart, off_its_axis, require
from topsc.dsl.symbolic.sizes import ONE, Size


def segment_of_each(offsets: Node, rows: Size) -> Node:
    """The segment that each of so many rows lies in, or `NOWHERE`. Both are along the last axis."""
    shape = (*offsets.shape[:-1], rows)
    passed = Search(offsets, along(Iota(rows), len(shape) - 1, shape), True)
    inside = apply("and", apply("gt", passed, 0), apply("lt", passed, offsets.shape[-1]))
    return where(inside, sub(passed, 1), NOWHERE)


def _segment_sum_gradient(g: Node, y: SegmentSum) -> Shares:
    segments = segment_of_each(y.offsets, y.x.shape[y.axis])
    index = reshape(segments, (*segments.shape, *[ONE] * (len(y.shape) - y.axis - 1)))
    return Take(g, broadcast(index, y.x.shape), y.axis, True), None


def _sharded_segment_sum(y: SegmentSum, shard: Shard, shards: Shards) -> Node:
    require(y.offsets not in shards.of and shard.axis > y.axis)
    return SegmentSum(shards.local[y.x], y.offsets, y.axis)


def _sharded_search(y: Search, shard: Shard, shards: Shards) -> Node:
    """The values may be dealt out along their row, but the sorted row may not."""
    if shard.axis != len(y.shape) - 1:
        return apart(y, shard, shards)
    require(y.sorted not in shards.of)
    return Search(y.sorted, shards.local[y.x], y.right)


def _sharded_rising(y: Rising, shard: Shard, shards: Shards) -> Node:
    require(shard.axis != len(y.shape) - 1)
    return apart(y, shard, shards)


def _no_gradient(g: Node, y: Node) -> Shares:
    return [None] * len(y.operands)


def _never(y: Node, terms: list[bool]) -> bool:
    return False


RULES = {
    Scan: Rules(
        lambda g, y: (Scan(g, y.axis, not y.reverse),),
        lambda y, args, batch: Scan(args[0], y.axis + 1, y.reverse),
        off_its_axis,
    ),
    TopK: Rules(_no_gradient, lambda y, args, batch: TopK(args[0], y.axis + 1, y.count), off_its_axis, _never),
    Search: Rules(_no_gradient, lambda y, args, batch: Search(args[0], args[1], y.right), _sharded_search, _never),
    Rising: Rules(_no_gradient, lambda y, args, batch: Rising(args[0], y.end), _sharded_rising, _never),
    SegmentSum: Rules(
        _segment_sum_gradient,
        lambda y, args, batch: SegmentSum(args[0], args[1], y.axis + 1),
        _sharded_segment_sum,
        lambda y, terms: terms == [True, False],
    ),
}
