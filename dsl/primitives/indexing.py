"""The rules of the primitives that move elements by an index."""

from __future__ import annotations

from topsc.dsl.ir.algebra import zeros
from topsc.dsl.ir.graph import Node, Put, Scatter, Take
from topsc.dsl.primitives.rules import Rules, Shares
from topsc.dsl.primitives.shards import Shard, Shards, apart, off_its_axis, require


def _sharded_take(y: Take, shard: Shard, shards: Shards) -> Node:
    """The indices may be dealt out along the axis that they index, but the table may not."""
    if y.axis != shard.axis:
        return apart(y, shard, shards)
    require(y.x not in shards.of)
    return Take(y.x, shards.local[y.index], y.axis, y.optional, y.unique)


def _put_gradient(g: Node, y: Put) -> Shares:
    """As in PyTorch, each of the elements that name one place gets that place's gradient."""
    return Put(g, zeros(y.x.shape, g.dtype), y.index, y.axis), Take(g, y.index, y.axis, True), None


RULES = {
    Take: Rules(
        gradient=lambda g, y: (Scatter(g, y.index, y.axis, y.x.shape[y.axis], y.optional, y.unique), None),
        batched=lambda y, args, batch: Take(args[0], args[1], y.axis + 1, y.optional, y.unique),
        sharded=_sharded_take,
        is_linear=lambda y, terms: terms == [True, False],
    ),
    Scatter: Rules(
        gradient=lambda g, y: (Take(g, y.index, y.axis, y.optional, y.unique), None),
        batched=lambda y, args, batch: Scatter(args[0], args[1], y.axis + 1, y.extent, y.optional, y.unique),
        sharded=off_its_axis,
        is_linear=lambda y, terms: False,
    ),
    Put: Rules(
        gradient=_put_gradient,
        batched=lambda y, args, batch: Put(args[0], args[1], args[2], y.axis + 1),
        sharded=off_its_axis,
        is_linear=lambda y, terms: False,
    ),
}
