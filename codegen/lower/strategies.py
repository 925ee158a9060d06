"""Picks the strategy for each reduction, scatter and scan, from its sizes and its uses."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

from topsc.codegen.cost.model import has_too_many_segments, suits_one_program
from topsc.codegen.cost.target import Target
from topsc.codegen.lower import orders, scatters
from topsc.dsl.ir.algebra import apply, promote, reshape
from topsc.dsl.ir.graph import (
    Broadcast,
    Concat,
    Graph,
    Map,
    Node,
    Permute,
    Put,
    Reduce,
    Reshape,
    Scan,
    Scatter,
    Slice,
    TopK,
    topological,
)
from topsc.dsl.ir.rebuilding import resized, rewritten
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import ONE, Size, Symbol, product, size
from topsc.dsl.transforms.changes import holds_indexed

MOST_TERMS = 4  # a reduction of so few is written out
_MOST_TOTALS = 8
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


def _with_one_total(graph: Graph) -> Graph:
    """sum(a) + sum(b) + ..., over many whole tensors, is one sum, which one launch can finish."""
    nodes = graph.nodes()
    uses = Counter([*(x for node in nodes for x in node.operands), *(output.node for output in graph.outputs)])
    terms: dict[Node, tuple[str, list[Node]]] = {}
    for node in (node for node in nodes if product(node.shape) == 1):
        parts = [terms[x] for x in node.operands if x in terms and uses[x] == 1]
        if isinstance(node, Reduce) and node.op in _PAIRWISE:
            terms[node] = node.op, [node.x]
        elif parts and len(parts) == len(node.operands) and len({op for op, _ in parts}) == 1:
            is_kept = isinstance(node, Map) and node.op == "promote" and node.dtype.wide is node.args[0].dtype.wide
            if isinstance(node, Reshape) or is_kept or (isinstance(node, Map) and node.op == _PAIRWISE[parts[0][0]]):
                terms[node] = parts[0][0], [x for _, each in parts for x in each]
                for operand in node.operands:
                    del terms[operand]
    many = {node: found for node, found in terms.items() if len(found[1]) > _MOST_TOTALS}
    new: dict[Node, Node] = {}

    def joined(node: Node, current: Node) -> Node:
        if node in many:
            op, tensors = many[node]
            lines = tuple(reshape(promote(new[x], node.dtype), (product(x.shape),)) for x in tensors)
            current = reshape(Reduce(op, Concat(lines, 0), (0,)), node.shape)
        new[node] = current
        return current

    return rewritten(graph, joined) if many else graph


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


def with_short_shifts_written_out(graph: Graph, facts: Facts) -> Graph:
    """A few elements that shift in place, as a convolution's state does, get a literal size and a store each.

    One thread then loads them all before it stores any.
    """
    axes: dict[str, int] = {}
    sizes: dict[Symbol, Size] = {}
    for old, output in graph.updates.items():
        cuts = [node for node in topological([output.node]) if isinstance(node, Slice) and node.start != 0]
        for cut in [] if holds_indexed(output.node) else cuts:
            if len(cut.shape) == len(old.shape) and old in topological([cut]):
                extent = old.shape[cut.axis]
                is_plain = extent.as_symbol or extent.constant
                if is_plain and facts.at_most(extent, MOST_TERMS) and facts.at_most(2, extent):
                    axes[output.name] = cut.axis
                    sizes |= {extent.as_symbol: size(facts.fix(extent))} if extent.as_symbol else {}

    def written_out(x: Node, axis: int) -> Node:
        return Concat(tuple(Slice(x, axis, size(at), ONE, ONE) for at in range(x.shape[axis].constant or 0)), axis)

    graph = resized(graph, sizes) if sizes else graph
    outputs = (replace(y, node=written_out(y.node, axes[y.name])) if y.name in axes else y for y in graph.outputs)
    return replace(graph, outputs=tuple(outputs)) if axes else graph


def choose_strategies(graph: Graph, facts: Facts, target: Target, deterministic: bool) -> Graph:
    graph = _with_one_total(graph)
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
        elif isinstance(current, Scan):
            current = orders.in_blocks(current, facts, target)
        elif isinstance(current, TopK):
            current = orders.by_keys(current, facts, target)
        elif isinstance(current, Put) and deterministic:
            current = scatters.with_last_winning(current)
        elif isinstance(current, Scatter) and current.unique:
            current = scatters.selected(current, facts) if scatters.is_few(current) else current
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
