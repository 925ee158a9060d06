"""The rules of the primitives that move elements by an index, each of which is the other's transpose."""

from __future__ import annotations

from topsc.dsl.ir.graph import Node, Scatter, Take
from topsc.dsl.primitives.rules import Rules
from topsc.dsl.primitives.shards import Shard, Shards, apart, off_its_axis, require


def _sharded_take(y: Take, shard: Shard, shards: Shards) -> Node:
    """The indices may be dealt out along the axis that they index, but the table may not."""
    if y.axis != shard.axis:
        return apart(y, shard, shards)
    require(y.x not in shards.of)
    return Take(y.x, shards.local[y.index], y.axis)


RULES = {
    Take: Rules(
        gradient=lambda g, y: (Scatter(g, y.index, y.axis, y.x.shape[y.axis]), None),
        batched=lambda y, args, batch: Take(args[0], args[1], y.axis + 1),
        sharded=_sharded_take,
        is_linear=lambda y, terms: terms == [True, False],
    ),
    Scatter: Rules(
        gradient=lambda g, y: (Take(g, y.index, y.axis), None),
        batched=lambda y, args, batch: Scatter(args[0], args[1], y.axis + 1, y.extent),
        sharded=off_its_axis,
        is_linear=lambda y, terms: False,
    ),
}
