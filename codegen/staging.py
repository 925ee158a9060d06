"""Finds the values that are too heavy to work out in place, and those that two kernels must agree on to the bit."""

from __future__ import annotations

from topsc.codegen.lowering import rotation
from topsc.dsl.graph import (
    Broadcast,
    Concat,
    Graph,
    Input,
    Map,
    Node,
    Reduce,
    Scatter,
    Take,
)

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


def shifts_products(graph: Graph) -> bool:
    """Whether a product is shifted by its own maximum, as in `softmax(x * scale)`.

    Fused into the subtraction, the product would not be rounded as its maximum was. In a row of huge values, such as a
    mask of the lowest float, what is left would overflow `exp`.
    """
    products: set[Node] = set()
    shifts = exponentiates = False
    for node in graph.nodes():
        op = getattr(node, "op", None)
        passes = op is None or op in ("neg", "promote", "detach")
        if op in ("mul", "div") or (passes and not products.isdisjoint(node.operands)):
            products.add(node)
        exponentiates |= op in ("exp", "sumexp")
        if op == "sumexp" or (op == "sub" and isinstance(node.operands[1], Broadcast)):
            shifts |= node.operands[0] in products
    return shifts and exponentiates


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
