"""Prepares a graph for cutting: picks each reduction's form, and the values too heavy to work out in place."""

from __future__ import annotations

import math
from dataclasses import replace

from topsc.codegen.lowering import rotation
from topsc.codegen.target import Target
from topsc.dsl.dtypes import DType
from topsc.dsl.facts import Facts
from topsc.dsl.graph import (
    COMPARISONS,
    Broadcast,
    Concat,
    Constant,
    Graph,
    Input,
    Iota,
    Map,
    Node,
    Reduce,
    Reshape,
    Scatter,
    Take,
)
from topsc.dsl.reals import Formula, Number
from topsc.dsl.sizes import ONE, Shape, Size, product

MOST_LOADS = 48  # for one element of a value
MOST_MOVES = 40  # index maps stacked on one another
FEW_PARTS = 4  # a concat of more is taken to be cut


def filled(value: Number, like: Node, dtype: DType | None = None) -> Node:
    return Broadcast(Reshape(Constant(value, dtype or like.dtype), (ONE,) * len(like.shape)), like.shape)


def apply(op: str, *args: Node) -> Node:
    return Map(op, args, DType.bool if op in COMPARISONS else args[-1].dtype)


def shifted_exp(x: Node, axes: tuple[int, ...]) -> Node:
    """`exp(x - peak)`, the terms of a `sumexp`."""
    peak = Reduce("max", x, axes)
    finite = apply("lt", apply("abs", peak), filled(math.inf, peak))
    return apply("exp", apply("sub", x, Broadcast(apply("where", finite, peak, filled(0.0, peak)), x.shape)))


def divided(x: Node, count: Size) -> Node:
    return apply("mul", x, filled(Formula("/", (1, count)), x))


def _two_stages(node: Reduce) -> Node:
    """A row in registers is swept twice for free, which is cheaper than a running variance or maximum."""
    x, axes = node.x, node.axes
    if node.op == "sumexp":
        return Reduce("sum", shifted_exp(x, axes), axes)
    count = product(x.shape[axis] for axis in axes)
    centred = apply("sub", x, Broadcast(divided(Reduce("sum", x, axes), count), x.shape))
    return divided(Reduce("sum", apply("mul", centred, centred), axes), count)


def _as_reduction(node: Scatter) -> Node:
    """A scatter with no atomics: each slot sums, in a fixed order, the elements that name it."""
    axis, shape = node.axis, node.x.shape

    def around(*middle: Size) -> Shape:
        return (*shape[:axis], *middle, *shape[axis + 1 :])

    both = around(node.extent, shape[axis])
    wide_index = Map("promote", (node.index,), DType.i64)
    x, index = (Broadcast(Reshape(part, around(ONE, shape[axis])), both) for part in (node.x, wide_index))
    slots = Reshape(Iota(node.extent), tuple(node.extent if at == axis else ONE for at in range(len(both))))
    slot = Broadcast(slots, both)
    named = apply("or", apply("eq", index, slot), apply("eq", apply("add", index, filled(node.extent, index)), slot))
    return Reshape(Reduce("sum", apply("where", named, x, filled(0.0, x)), (axis + 1,)), node.shape)


def choose_forms(graph: Graph, facts: Facts, target: Target, deterministic: bool) -> Graph:
    new: dict[Node, Node] = {}
    origins = dict(graph.origins)
    for node in graph.nodes():
        changed = any(new[operand] is not operand for operand in node.operands)
        current = node.with_operands(new.__getitem__) if changed else node
        if isinstance(current, Reduce) and current.op in ("var", "sumexp"):
            if facts.at_most(product(current.x.shape[axis] for axis in current.axes), target.row):
                current = _two_stages(current)
        elif isinstance(current, Scatter) and deterministic:
            current = _as_reduction(current)
        new[node] = current
        if node in graph.origins:
            origins.setdefault(current, graph.origins[node])
    outputs = tuple(replace(output, node=new[output.node]) for output in graph.outputs)
    return replace(graph, outputs=outputs, origins=origins)


def heavy_nodes(graph: Graph) -> set[Node]:
    """The nodes to store, so that no kernel grows faster than its graph.

    `x + roll(x)`, stacked, reads twice as many places at each level. A route is one way from a node down to memory.
    """
    heavy: set[Node] = set()
    routes: dict[Node, frozenset[int]] = {}
    moves: dict[Node, int] = {}
    names: dict[tuple[Node, int], int] = {}

    def through(node: Node, inner: frozenset[int]) -> frozenset[int]:
        return frozenset(names.setdefault((node, route), len(names)) for route in inner)

    for node in graph.nodes():
        operands = node.operands
        if isinstance(node, Concat) and (source := rotation(node)) is not None:
            operands = (source,)
        elif isinstance(node, Concat) and len(operands) > FEW_PARTS:
            operands = (max(operands, key=lambda part: len(routes[part])),)
        mine = frozenset[int]().union(*(routes[operand] for operand in operands))
        moves[node] = max((moves[operand] for operand in operands), default=0) + (not isinstance(node, Map))
        if isinstance(node, Take):
            moves[node] += MOST_MOVES // 8
        if not isinstance(node, Input | Reduce | Scatter) and (len(mine) > MOST_LOADS or moves[node] > MOST_MOVES):
            heavy.add(node)
        if isinstance(node, Input | Reduce | Scatter) or node in heavy:
            routes[node], moves[node] = through(node, frozenset([-1])), 0
        else:
            routes[node] = mine if isinstance(node, Map) else through(node, mine)
    return heavy


def compares_with_extremes(graph: Graph) -> bool:
    """Whether a value is compared with its own maximum or minimum, which another kernel may have worked out."""
    extreme: set[Node] = set()
    for node in graph.nodes():
        if isinstance(node, Reduce):
            if node.op in ("max", "min") and node.dtype.is_float and not isinstance(node.x, Input):
                extreme.add(node)
        elif any(operand in extreme for operand in node.operands):
            if isinstance(node, Map) and node.op == "eq":
                return True
            if not isinstance(node, Map) or node.op in ("detach", "promote"):
                extreme.add(node)
    return False
