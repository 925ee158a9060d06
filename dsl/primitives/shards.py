"""One rank's part of a value, and what is known of each value's while a graph is sharded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from topsc.dsl.ir.graph import (
    Map,
    Node,
    Reshape,
    Slice,
    topological,
    with_extent,
)
from topsc.dsl.symbolic.facts import Relation, equal
from topsc.dsl.symbolic.sizes import ONE, Shape, Size, same


@dataclass(frozen=True)
class Shard:
    """A rank has `extent` elements, from `start` on, of each of the equal `runs` that make up `axis`."""

    axis: int
    start: Size
    extent: Size
    runs: Size = ONE

    def local(self, shape: Shape) -> Shape:
        return with_extent(shape, self.axis, self.runs * self.extent)

    def of(self, whole: Node) -> Node:
        if self.runs == 1:
            return Slice(whole, self.axis, self.start, self.extent, ONE)
        apart = with_extent(whole.shape, self.axis, self.runs, whole.shape[self.axis].exactdiv(self.runs))
        return Reshape(
            Slice(Reshape(whole, apart), self.axis + 1, self.start, self.extent, ONE), self.local(whole.shape)
        )


class NeedsCommunication(Exception):
    """An element on one rank depends on one that only another rank has."""


def require(condition: bool) -> None:
    if not condition:
        raise NeedsCommunication


class Shards:
    """`local` has each node that is not whole on every rank. It has a shard in `of`, or is among the `partial` ones."""

    def __init__(self) -> None:
        self.local: dict[Node, Node] = {}
        self.of: dict[Node, Shard] = {}
        self.partial: set[Node] = set()
        self.pieces: dict[Shard, dict[Node, Node]] = {}
        self.conditions: dict[Relation, None] = {}

    def assume(self, relation: Relation) -> None:
        require(relation.decided() is not False)
        if relation.decided() is None:
            self.conditions[relation] = None

    def agree(self, shard: Shard, other: Shard) -> None:
        require(shard.axis == other.axis and same(shard.runs, other.runs))
        self.assume(equal(shard.start, other.start))
        self.assume(equal(shard.extent, other.extent))

    def piece(self, node: Node, shard: Shard) -> Node:
        """The rank's part of a node. A whole one is cut beneath its arithmetic, so that no rank does another's."""
        if node in self.of:
            self.agree(shard, self.of[node])
            return self.local[node]
        made = self.pieces.setdefault(shard, {})
        for each in topological([node], lambda each: each in made or not isinstance(each, Map)):
            if each not in made:
                made[each] = each.with_operands(made.__getitem__) if isinstance(each, Map) else shard.of(each)
        return made[node]


def apart(y: Node, shard: Shard, shards: Shards) -> Node:
    """The rule of a primitive that each rank applies to its own parts of the operands."""
    return y.with_operands(lambda operand: shards.piece(operand, shard))


def off_its_axis(y: Any, shard: Shard, shards: Shards) -> Node:
    """The same, for one that works along an axis, which must not be the sharded one."""
    require(y.axis != shard.axis)
    return apart(y, shard, shards)
