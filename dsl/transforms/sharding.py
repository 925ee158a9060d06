"""Turns a graph into the one that each rank runs on its own shards, where that needs no communication.

It follows the sharded axes from the inputs to the outputs. Only shapes change: a size used as a number keeps its global
value, and a whole value that meets a sharded one is cut to the rank's own range. So `arange`, masks and dropout see
global positions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from topsc.dsl.ir.algebra import with_extent
from topsc.dsl.ir.graph import (
    Broadcast,
    Concat,
    Graph,
    Input,
    Map,
    Node,
    Pad,
    Permute,
    Reduce,
    Reshape,
    Scatter,
    Slice,
    Take,
    topological,
)
from topsc.dsl.symbolic.facts import Relation, equal, multiple
from topsc.dsl.symbolic.sizes import ONE, Shape, Size, Values, product, same, symbol

Spread = int | Literal["whole", "partial"]
"""How a value lies across ranks: sharded on this axis, whole on each, or as terms that add up to it."""


@dataclass(frozen=True)
class Cut:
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


class _NeedsCommunication(Exception):
    """An element on one rank depends on one that only another rank has."""


def shard(graph: Graph, axes: Sequence[int | None], label: str) -> Sharding | None:
    """For inputs that are sharded on these axes, or whole. The new sizes' names end in `label`."""
    try:
        return _Sharder(label).run(graph, axes)
    except _NeedsCommunication:
        return None


def _require(condition: bool) -> None:
    if not condition:
        raise _NeedsCommunication


class _Sharder:
    """`local` has each node that is not whole, with its cut or among the `partial` ones."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.local: dict[Node, Node] = {}
        self.cuts: dict[Node, Cut] = {}
        self.partial: set[Node] = set()
        self.pieces: dict[Cut, dict[Node, Node]] = {}
        self.chunks: dict[Size, tuple[str, str]] = {}
        self.conditions: dict[Relation, None] = {}

    def run(self, graph: Graph, axes: Sequence[int | None]) -> Sharding:
        for x, axis in zip(graph.inputs, axes, strict=True):
            if axis is not None:
                _require(x.shape[axis] != 1)  # it may broadcast, and then each rank needs it
                cut = self.cuts[x] = self.chunk(x, axis)
                self.local[x] = Input(x.name, cut.local(x.shape), x.dtype)
        for node in graph.nodes():
            if any(operand in self.partial for operand in node.operands):
                self.local[node] = self.of_partial(node)
            elif any(operand in self.cuts for operand in node.operands):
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
        own = [(old, new) for made in self.pieces.values() for old, new in made.items() if _is_random(old)]
        drawn = {node for node in result.nodes() if _is_random(node)}
        shares_random = len(dict(own)) < len(own) or not drawn <= set(dict(own).values())
        return Sharding(result, spreads, tuple(self.conditions), self.chunks, shares_random)

    def chunk(self, node: Node, axis: int) -> Cut:
        size = node.shape[axis]
        stem = f"axis{len(self.chunks)}" if size.as_symbol is None else size.as_symbol.name
        start, extent = self.chunks.setdefault(size, (f"{stem}.start{self.label}", f"{stem}.shard{self.label}"))
        return Cut(axis, symbol(start), symbol(extent))

    def assume(self, relation: Relation) -> None:
        _require(relation.decided() is not False)
        if relation.decided() is None:
            self.conditions[relation] = None

    def agree(self, cut: Cut, other: Cut) -> None:
        _require(cut.axis == other.axis and same(cut.runs, other.runs))
        self.assume(equal(cut.start, other.start))
        self.assume(equal(cut.extent, other.extent))

    def spread(self, node: Node) -> Spread:
        if cut := self.cuts.get(node):
            self.agree(cut, self.chunk(node, cut.axis))
            return cut.axis
        return "partial" if node in self.partial else "whole"

    def piece(self, node: Node, cut: Cut) -> Node:
        """The rank's part of a node. A whole one is cut beneath its arithmetic, so that no rank does another's."""
        if node in self.cuts:
            self.agree(cut, self.cuts[node])
            return self.local[node]
        made = self.pieces.setdefault(cut, {})
        for each in topological([node], lambda each: each in made or not isinstance(each, Map)):
            if each not in made:
                made[each] = each.with_operands(made.__getitem__) if isinstance(each, Map) else cut.of(each)
        return made[node]

    def of_sharded(self, node: Node) -> Node:
        cut = self.cuts[node] = next(self.cuts[operand] for operand in node.operands if operand in self.cuts)
        match node:
            case Reshape(x, shape) | Broadcast(x, shape):
                if isinstance(node, Reshape):
                    cut = self.cuts[node] = self.reshaped(node, cut)
                else:
                    _require(x.shape[cut.axis] != 1)
                return type(node)(self.local[x], cut.local(shape))
            case Permute(_, axes):
                self.cuts[node] = replace(cut, axis=axes.index(cut.axis))
            case Reduce(op, _, axes) if cut.axis in axes:
                _require(op == "sum")
                del self.cuts[node]
                self.partial.add(node)
            case Take(x, index, axis) if axis == cut.axis:
                _require(x not in self.cuts)
                return Take(x, self.local[index], axis)
            case Slice() | Pad() | Concat() | Scatter():
                _require(node.axis != cut.axis)
        return node.with_operands(lambda operand: self.piece(operand, cut))

    def reshaped(self, node: Reshape, cut: Cut) -> Cut:
        """The cut goes to the last axis that starts no further inside the shape than it does."""
        outer, inner = product(node.x.shape[: cut.axis]) * cut.runs, product(node.x.shape[cut.axis + 1 :])
        for axis in reversed(range(len(node.shape))):
            before = product(node.shape[:axis])
            runs = ONE if same(before, outer) else outer.divided(before)
            if runs is not None and node.shape[axis] != 1:
                self.assume(multiple(node.shape[axis], runs))
                unit = product(node.shape[axis + 1 :])
                if same(unit, inner):
                    return Cut(axis, cut.start, cut.extent, runs)
                self.assume(multiple(cut.start * inner, unit))
                self.assume(multiple(cut.extent * inner, unit))
                return Cut(axis, (cut.start * inner).exactdiv(unit), (cut.extent * inner).exactdiv(unit), runs)
        raise _NeedsCommunication

    def of_partial(self, node: Node) -> Node:
        """Only what is linear in the terms can be done to each apart."""
        terms = [operand in self.partial for operand in node.operands]
        _require(not any(operand in self.cuts for operand in node.operands))
        match node:
            case Map("mul"):
                _require(not all(terms))
            case Map("div") | Take():
                _require(terms == [True, False])
            case Map(op) | Reduce(op):
                _require(op in ("add", "sub", "neg", "promote", "detach", "sum") and all(terms))
            case _:
                _require(all(terms) and not isinstance(node, Scatter))
        self.partial.add(node)
        return node.with_operands(lambda operand: self.local.get(operand, operand))


def _is_random(node: Node) -> bool:
    return isinstance(node, Map) and node.op == "uniform"
