"""Picks the strategy for each reduction and scatter, from its sizes and its uses."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from functools import reduce

from topsc.codegen.cost.model import has_too_many_segments, suits_one_program
from topsc.codegen.cost.target import Target
from topsc.codegen.lower import scatters
from topsc.dsl.ir.algebra import apply
from topsc.dsl.ir.graph import (
    Broadcast,
    Concat,
    Graph,
    Node,
    Permute,
    Reduce,
    Reshape,
    Scatter,
    Slice,
)
from topsc.dsl.ir.rebuilding import rewritten
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import ONE, Size, product, size

MOST_TERMS = 4  # a reduction of so few is written out
_PAIRWISE = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


def shifted_exp(x: Node, axes: tuple[int, ...]) -> Node:
    """`exp(x - peak)`, the terms of a `sumexp`."""
    peak = Reduce("max", x, axes)
    finite = apply("lt", apply("abs", peak), math.inf)
    return apply("exp", apply("sub", x, Broadcast(apply("where", finite, peak, 0), x.shape)))


def divided(x: Node, count: Size) -> Node:
    return apply("div", x, count)  # as `mean` is, so that a norm shares the value


def _two_stages(node: Reduce) -> Node:
    """A row in registers is swept twice for free, which is cheaper than a running variance or maximum."""
    x, axes = node.x, node.axes
    if node.op == "sumexp":
        return Reduce("sum", shifted_exp(x, axes), axes)
    count = product(x.shape[axis] for axis in axes)
    centred = apply("sub", x, Broadcast(divided(Reduce("sum", x, axes), count), x.shape))
    return divided(Reduce("sum", apply("mul", centred, centred), axes), count)


def _written_out(node: Reduce) -> Node:
    """sum([a, b]) = a + b."""
    terms = [node.x]
    for axis in node.axes:
        count = node.x.shape[axis].constant or 0
        terms = [Slice(term, axis, size(at), ONE, ONE) for term in terms for at in range(count)]
    return reduce(lambda a, b: apply(_PAIRWISE[node.op], a, b), terms)


def _joined(node: Reduce, is_private: Callable[[Node], bool]) -> Reduce:
    """sum(reshape(sum(x))) is one sum, if nothing else needs the inner one."""
    inner = node.x
    while isinstance(inner, Reshape) and is_private(inner):
        inner = inner.x
    if not (isinstance(inner, Reduce) and inner.op == node.op and is_private(inner)):
        return node
    kept = [axis for axis in range(len(inner.shape)) if axis not in inner.axes]
    x = Reshape(Permute(inner.x, (*kept, *inner.axes)), (*node.x.shape, *(inner.x.shape[a] for a in inner.axes)))
    return Reduce(node.op, x, (*node.axes, *range(len(node.shape), len(x.shape))))


def _is_long_row(node: Node, target: Target) -> bool:
    return (
        isinstance(node, Concat) and node.axis == len(node.shape) - 1 and has_too_many_segments(len(node.parts), target)
    )


def _stays_in_registers(node: Reduce, is_reused: bool, facts: Facts, target: Target) -> bool:
    count = product(node.x.shape[axis] for axis in node.axes)
    neighbours = product(node.shape[node.axes[-1] :]) if node.axes else ONE
    # A softmax keeps only its row, and a norm weights too. A row that is not needed again is better swept once.
    longest = target.row * (1 if not is_reused else 4 if node.op == "sumexp" else 2)
    return facts.at_most(count, longest) and suits_one_program(product(node.shape), count, neighbours, facts, target)


def broadcast_back(nodes: list[Node]) -> set[Node]:
    """The values that some broadcast depends on: a reduction among them is followed by another sweep of the data."""
    found: set[Node] = set()
    for node in reversed(nodes):
        if node in found or isinstance(node, Broadcast):
            found.update(node.operands)
    return found


def choose_strategies(graph: Graph, facts: Facts, target: Target, deterministic: bool) -> Graph:
    nodes = graph.nodes()
    reused = broadcast_back(nodes)
    uses = Counter([*(x for node in nodes for x in node.operands), *(output.node for output in graph.outputs)])
    shared: set[Node] = set()
    scattered: set[Node] = set()  # the values whose rows are in too many pieces for one program

    def chosen(node: Node, current: Node) -> Node:
        if isinstance(current, Reduce):
            count = product(current.x.shape[axis] for axis in current.axes)
            if current.op not in _PAIRWISE:
                if scattered.isdisjoint(node.operands) and _stays_in_registers(current, node in reused, facts, target):
                    current = _two_stages(current)
            elif node not in reused and 0 < (count.constant or 0) <= MOST_TERMS:
                current = _written_out(current)
            elif (one := _joined(current, lambda inner: inner not in shared)) is not current:
                current = Reshape(one, node.shape)
        elif isinstance(current, Scatter) and deterministic:
            current = scatters.in_a_fixed_order(current)
        elif isinstance(current, Scatter) and scatters.is_sparse(current, facts):
            current = scatters.compacted(current)
        elif _is_long_row(node, target) or not scattered.isdisjoint(node.operands):
            scattered.add(node)
        if uses[node] > 1:
            shared.add(current)
        return current

    return rewritten(graph, chosen)
