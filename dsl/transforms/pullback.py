"""Carries cotangents back through a graph, from its outputs to its inputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from topsc.dsl.ir.algebra import broadcast, is_zero, keeps_ones, kept_axes, mul, neg, repeated_axes, reshape
from topsc.dsl.ir.graph import Broadcast, Custom, Graph, Map, Node, Origin, Reduce, Reshape, reduced_shape, topological
from topsc.dsl.primitives.table import shares
from topsc.dsl.rewrite.rewrites import Simplifier
from topsc.dsl.rewrite.sums import add_up
from topsc.dsl.transforms.custom import custom_shares

_DEEPEST_SPLIT = 5
"""How many levels of a term are searched for factors to take out of its sum."""


def pull_back(seeds: Sequence[tuple[Node, Node]], wanted: Iterable[Node], simplifier: Simplifier) -> dict[Node, Node]:
    """The cotangent of each wanted input, given pairs of a node and its cotangent. A symbolic zero is left out."""
    seeds = [(simplifier(node), cotangent) for node, cotangent in seeds]
    active = {node for node in wanted if node.dtype.is_float}
    statistics: set[Node] = set()
    order = topological(node for node, _ in seeds)
    for node in order:
        sources = [operand for operand in node.operands if operand in active]
        if sources and node.dtype.is_float:
            active.add(node)
            if isinstance(node, Reduce) or statistics.issuperset(sources):
                statistics.add(node)

    terms: dict[Node, list[Node]] = {}
    for node, cotangent in seeds:
        if node in active:
            terms.setdefault(node, []).append(cotangent)
    sweeps = _Sweeps()
    found: dict[Node, Node] = {}
    results: dict[tuple[Graph, tuple[Node, ...]], list[Custom]] = {}
    for node in order:
        if isinstance(node, Custom):
            results.setdefault((node.rule, node.args), []).append(node)

    def cotangent_of(node: Node) -> Node:
        primal = simplifier.origins.get(node, Origin(None, None))
        origin = Origin(primal.name and f"d_{primal.name}", primal.span, primal.hint and f"d_{primal.hint}")
        return simplifier(add_up(terms.pop(node)), origin)

    for node in reversed(order):
        if isinstance(node, Custom):  # it waits for all the results of its function
            together = results[node.rule, node.args]
            given = {each.number: cotangent_of(each) for each in together if each in terms and node is together[0]}
            pairs = custom_shares(node, given, simplifier.origins) if given else []
        elif node not in terms or is_zero(cotangent := cotangent_of(node)):
            continue
        elif not node.operands:
            found[node] = cotangent
            continue
        else:
            pairs = shares(cotangent, node)
        primal = simplifier.origins.get(node, Origin(None, None))
        for operand, share in pairs:
            if operand not in active:
                continue
            if isinstance(node, Broadcast):
                # A factor taken out of an empty sum could make it NaN. A statistic's own row is then empty as well.
                share = sweeps.summed(share, repeated_axes(node), _DEEPEST_SPLIT if operand in statistics else 0)
            if not keeps_ones(operand, share):
                share = Reshape(share, operand.shape)
            share = simplifier(share, Origin(None, primal.span))
            if not is_zero(share):
                terms.setdefault(operand, []).append(share)
    return found


class _Sweeps:
    """Writes sums so that they wait for as few other reductions as they can: each wait is a sweep of the row."""

    def __init__(self) -> None:
        self._depths: dict[Node, int] = {}

    def depth(self, root: Node) -> int:
        """The length of the longest chain of reductions that ends at `root`."""
        depths = self._depths
        for node in topological([root], depths.__contains__):
            if node not in depths:
                depths[node] = max((depths[x] for x in node.operands), default=0) + isinstance(node, Reduce)
        return depths[root]

    def summed(self, term: Node, axes: tuple[int, ...], levels: int) -> Node:
        """The sum of `term` over `axes`, split up to `levels` deep where that makes it wait less."""
        if isinstance(term, Map) and term.op == "neg":
            return neg(self._sum(term.args[0], axes, levels))
        return self._sum(term, axes, levels)

    def _sum(self, term: Node, axes: tuple[int, ...], levels: int) -> Node:
        plain = _merged_sum(term, axes)
        if not levels or not isinstance(term, Map):
            return plain
        if term.op in ("add", "sub"):
            split: Node = Map(term.op, tuple(self.summed(arg, axes, levels - 1) for arg in term.args), term.dtype)
        else:
            row, rest = _factored(term, axes, levels)
            if row is None or rest is None:
                return plain
            split = mul(self.summed(rest, axes, levels - 1), row)
        return split if self.depth(split) < self.depth(plain) else plain


def _factored(term: Node, axes: tuple[int, ...], levels: int) -> tuple[Node | None, Node | None]:
    """The product of the factors that do not vary along `axes`, reduced to one element a row, and that of the rest."""
    if isinstance(term, Broadcast) and set(axes) <= set(repeated_axes(term)):
        return broadcast(term.x, reduced_shape(term.shape, axes)), None
    if not (levels and isinstance(term, Map) and term.op == "mul"):
        return None, term
    (row_a, rest_a), (row_b, rest_b) = (_factored(arg, axes, levels - 1) for arg in term.args)
    return _times(row_a, row_b), _times(rest_a, rest_b)


def _times(a: Node | None, b: Node | None) -> Node | None:
    return b if a is None else a if b is None else mul(a, b)


def _merged_sum(term: Node, axes: tuple[int, ...]) -> Node:
    """sum(sum(x, a), b) = sum(x, a + b), also through a reshape that only adds or drops axes of size 1."""
    inner, inner_axes = term, set(axes)
    if isinstance(term, Reshape) and (moves := kept_axes(term)) is not None:
        inner, inner_axes = term.x, {old for old, new in moves.items() if new in axes}
    if not (isinstance(inner, Reduce) and inner.op == "sum"):
        return Reduce("sum", term, axes)
    return reshape(Reduce("sum", inner.x, tuple(sorted({*inner.axes, *inner_axes}))), reduced_shape(term.shape, axes))
