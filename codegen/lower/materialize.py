"""Finds the values that are too heavy to work out in place."""

from __future__ import annotations

from dataclasses import dataclass

from topsc.codegen.lower.lowering import LOADED, rotation
from topsc.dsl.ir.graph import Concat, Graph, Map, Node, Take

MOST_LOADS = 48  # for one element of a value
MOST_MOVES = 40  # index maps stacked on one another
MOST_STEPS = 500  # of arithmetic; Triton's compile time grows faster than a kernel's length
MOST_FORKS = 12  # places at which stacked concats read one value
FEW_PARTS = 4  # a concat of more is taken to be cut


@dataclass(frozen=True)
class _Weight:
    """What working a value out in place takes. A route is one way from it down to memory."""

    routes: frozenset[int]
    moves: int = 0
    forks: int = 1
    steps: frozenset[Node] = frozenset()

    @property
    def is_too_much(self) -> bool:
        lengths = len(self.routes) > MOST_LOADS or len(self.steps) > MOST_STEPS
        return lengths or self.moves > MOST_MOVES or self.forks > MOST_FORKS


def materialized(graph: Graph) -> set[Node]:
    """The nodes to store, so that no kernel grows faster than its graph.

    `x + roll(x)`, stacked, reads twice as many places at each level. So does `concat([x, 2 * x])`, whose parts fork
    from one route.
    """
    stored: set[Node] = set()
    weights: dict[Node, _Weight] = {}
    names: dict[tuple[Node, int], int] = {}

    def through(node: Node, inner: frozenset[int]) -> frozenset[int]:
        return frozenset(names.setdefault((node, route), len(names)) for route in inner)

    for node in graph.nodes():
        parts = [weights[operand] for operand in node.operands]
        if isinstance(node, Concat) and (source := rotation(node)) is not None:
            parts = [weights[source]]
        elif isinstance(node, Concat) and len(parts) > FEW_PARTS:
            parts = [max(parts, key=lambda part: len(part.routes))]
        routes = frozenset[int]().union(*(part.routes for part in parts))
        moves = (not isinstance(node, Map)) + isinstance(node, Take) * (MOST_MOVES // 8)
        forking = isinstance(node, Concat) and len(routes) < sum(len(part.routes) for part in parts)
        weight = _Weight(
            routes if isinstance(node, Map) else through(node, routes),
            moves + max((part.moves for part in parts), default=0),
            sum(part.forks for part in parts) if forking else max((part.forks for part in parts), default=1),
            frozenset([node] * isinstance(node, Map)).union(*(part.steps for part in parts)),
        )
        is_loaded = isinstance(node, LOADED)
        if weight.is_too_much and not is_loaded:
            stored.add(node)
        weights[node] = _Weight(through(node, frozenset([-1]))) if is_loaded or node in stored else weight
    return stored
