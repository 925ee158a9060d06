"""Finds the values that are too heavy to work out in place."""

from __future__ import annotations

from topsc.codegen.lower.lowering import rotation
from topsc.dsl.ir.graph import Concat, Graph, Input, Map, Node, Reduce, Scatter, Take

MOST_LOADS = 48  # for one element of a value
MOST_MOVES = 40  # index maps stacked on one another
MOST_STEPS = 500  # of arithmetic; Triton's compile time grows faster than a kernel's length
MOST_FORKS = 12  # places at which stacked concats read one value
FEW_PARTS = 4  # a concat of more is taken to be cut


def heavy_nodes(graph: Graph) -> set[Node]:
    """The nodes to store, so that no kernel grows faster than its graph.

    `x + roll(x)`, stacked, reads twice as many places at each level. A route is one way from a node down to memory.
    So does `concat([x, 2 * x])`, whose parts fork from one route.
    """
    heavy: set[Node] = set()
    routes: dict[Node, frozenset[int]] = {}
    moves: dict[Node, int] = {}
    forks: dict[Node, int] = {}
    steps: dict[Node, frozenset[Node]] = {}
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
        forking = isinstance(node, Concat) and len(mine) < sum(len(routes[operand]) for operand in operands)
        forks[node] = (sum if forking else max)([1] * (not forking) + [forks[operand] for operand in operands])
        steps[node] = frozenset([node] * isinstance(node, Map)).union(*(steps[operand] for operand in operands))
        over = len(mine) > MOST_LOADS or moves[node] > MOST_MOVES or forks[node] > MOST_FORKS
        over |= len(steps[node]) > MOST_STEPS
        if over and not isinstance(node, Input | Reduce | Scatter):
            heavy.add(node)
        if isinstance(node, Input | Reduce | Scatter) or node in heavy:
            routes[node], moves[node], forks[node], steps[node] = through(node, frozenset([-1])), 0, 1, frozenset()
        else:
            routes[node] = mine if isinstance(node, Map) else through(node, mine)
    return heavy
