"""Turns a graph into the one that each rank runs on its own shards, where that needs no communication.

It follows the sharded axes from the inputs to the outputs. Only shapes change: a size used as a number keeps its global
value, and a whole value that meets a sharded one is cut to the rank's own range. So `arange`, masks and dropout see
global positions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from topsc.dsl.ir.graph import (
    Custom,
    Graph,
    Input,
    Map,
    Node,
)
from topsc.dsl.primitives.shards import NeedsCommunication, Shard, Shards, require
from topsc.dsl.primitives.table import RULES
from topsc.dsl.symbolic.facts import Relation
from topsc.dsl.symbolic.sizes import Size, Values, symbol

Spread = int | Literal["whole", "partial"]
"""How a value lies across ranks: sharded on this axis, whole on each, or as terms that add up to it."""


@dataclass(frozen=True)
class Sharding:
    """`graph` is right if every rank keeps the `conditions`.

    `chunks` has the names of a rank's start and extent, for each size that is cut as `torch.chunk` cuts it.
    `shares_random` is whether two ranks may draw the same random number, and so need the same seed.
    """

    graph: Graph
    outputs: tuple[Spread, ...]
    conditions: tuple[Relation, ...]
    chunks: dict[Size, tuple[str, str]]
    shares_random: bool

    def values_at(self, values: Values, rank: int, ranks: int) -> Values:
        found = dict(values)
        for size, (start, extent) in self.chunks.items():
            whole = size.evaluate(values)
            chunk = -(-whole // ranks)
            found[start] = min(rank * chunk, whole)
            found[extent] = min(chunk, whole - found[start])
        return found


def shard(graph: Graph, axes: Sequence[int | None], label: str) -> Sharding | None:
    """For inputs that are sharded on these axes, or whole. The new sizes' names end in `label`."""
    try:
        return _Sharder(label).run(graph, axes)
    except NeedsCommunication:
        return None


class _Sharder(Shards):
    def __init__(self, label: str) -> None:
        super().__init__()
        self.label = label
        self.chunks: dict[Size, tuple[str, str]] = {}

    def run(self, graph: Graph, axes: Sequence[int | None]) -> Sharding:
        for x, axis in zip(graph.inputs, axes, strict=True):
            if axis is not None:
                require(x.shape[axis] != 1)  # it may broadcast, and then each rank needs it
                own = self.of[x] = self.chunk(x, axis)
                self.local[x] = Input(x.name, own.local(x.shape), x.dtype)
        for node in graph.nodes():
            require(not isinstance(node, Custom) or not any(operand in self.local for operand in node.operands))
            if any(operand in self.partial for operand in node.operands):
                self.local[node] = self.of_partial(node)
            elif any(operand in self.of for operand in node.operands):
                self.local[node] = self.of_sharded(node)
        spreads = tuple(self.spread(output.node) for output in graph.outputs)
        origins = dict(graph.origins)
        for made in (self.local, *self.pieces.values()):
            origins |= {new: graph.origins[old] for old, new in made.items() if old in graph.origins}
        result = replace(
            graph,
            inputs=tuple(self.local.get(x, x) for x in graph.inputs),  # type: ignore[misc]
            outputs=tuple(replace(each, node=self.local.get(each.node, each.node)) for each in graph.outputs),
            origins=origins,
        )
        randoms = [(old, new) for made in self.pieces.values() for old, new in made.items() if _is_random(old)]
        drawn = {node for node in result.nodes() if _is_random(node)}
        shares_random = len(dict(randoms)) < len(randoms) or not drawn <= set(dict(randoms).values())
        return Sharding(result, spreads, tuple(self.conditions), self.chunks, shares_random)

    def chunk(self, node: Node, axis: int) -> Shard:
        size = node.shape[axis]
        stem = f"axis{len(self.chunks)}" if size.as_symbol is None else size.as_symbol.name
        start, extent = self.chunks.setdefault(size, (f"{stem}.start{self.label}", f"{stem}.shard{self.label}"))
        return Shard(axis, symbol(start), symbol(extent))

    def spread(self, node: Node) -> Spread:
        if own := self.of.get(node):
            self.agree(own, self.chunk(node, own.axis))
            return own.axis
        return "partial" if node in self.partial else "whole"

    def of_sharded(self, node: Node) -> Node:
        own = self.of[node] = next(self.of[operand] for operand in node.operands if operand in self.of)
        return RULES[type(node)].sharded(node, own, self)

    def of_partial(self, node: Node) -> Node:
        require(not any(operand in self.of for operand in node.operands))
        require(RULES[type(node)].is_linear(node, [operand in self.partial for operand in node.operands]))
        self.partial.add(node)
        return node.with_operands(lambda operand: self.local.get(operand, operand))


def _is_random(node: Node) -> bool:
    return isinstance(node, Map) and node.op == "uniform"
