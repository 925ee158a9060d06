"""Decides which float ops must round exactly as written, and which may take a faster form.

The choice is made once for each value, so that it has the same bits for all its readers, in every kernel and in both
passes. `codegen/lower/instructions.py` acts on it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from topsc.dsl.elementwise import COMPARISONS, ops_that
from topsc.dsl.ir.algebra import constant_under, literal
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Broadcast, Graph, Map, Node, Reduce, Rounding, Scan, Search, SegmentSum, TopK
from topsc.dsl.symbolic.host_floats import Formula, Number
from topsc.dsl.symbolic.sizes import Size

_STEPS = ops_that(lambda row: row.edge == "step") | {"bitcast"}
_KINKS = ops_that(lambda row: row.edge == "kink") | {"max", "min"}
"""The last bit of an operand can change the whole gradient."""
_ROOTS = ops_that(lambda row: row.edge == "root")
"""An operand that is a last bit too low gives NaN, as does a negative base under a power that is not quite whole."""
_MAGNIFIERS = ops_that(lambda row: row.magnifies) | {"sumexp"}
"""A last operand that should cancel to 0 would be huge instead, if the last bit of a huge product were left over."""
_NEVER_NEGATIVE = ops_that(lambda row: row.is_nonnegative) | {"var", "sumexp"}
_KEEPS_SIGN = frozenset(["", "mul", "div", "sum", "prod", "max", "min", "minimum", "cast", "promote", "detach"])
_FLOAT8 = (DType.f8e4m3, DType.f8e5m2)


def with_rounding(graph: Graph) -> Graph:
    """The graph with a `Rounding` for each of its values. Those that have one keep it."""
    nodes = graph.nodes()
    results = [output.node for output in graph.outputs]
    nonnegative = _nonnegative(nodes)
    asked = [output.node for output in graph.outputs if output.exact]
    exact = _under(nodes, [*asked, *_sensitive(nodes, results, nonnegative)])
    divisors = {node.operands[1] for node in nodes if _op(node) == "div"} - nonnegative
    unfused = exact | _under(nodes, [*divisors, *(x.operands[-1] for x in nodes if _op(x) in _MAGNIFIERS)])
    readers = Counter([*results, *(operand for node in nodes for operand in node.operands)])
    rounding = {node: Rounding.EXACT if node in exact else Rounding.FAST for node in nodes}
    for node in nodes:
        if _op(node) in ("add", "sub") and node.dtype.is_float and node not in unfused and node not in graph.rounding:
            products = (x for x in node.operands if _op(x) == "mul" and readers[x] == 1 and x not in graph.rounding)
            if (product := next(products, None)) is not None:
                rounding[product] = Rounding.FUSED
        elif _op(node) == "div" and node not in exact and _has_shared_reciprocal(node.operands[1]):
            rounding[node] = Rounding.RECIPROCAL
    return replace(graph, rounding={**rounding, **graph.rounding})


def _op(node: Node) -> str:
    """Empty for a node that only moves data."""
    if isinstance(node, Map | Reduce):
        return node.op
    return "sum" if isinstance(node, Scan | SegmentSum) else "order" if isinstance(node, TopK | Search) else ""


def _has_shared_reciprocal(divisor: Node) -> bool:
    """Whether many elements share it, and its reciprocal cannot overflow: a softmax's total is 1 or more.

    A float parameter counts too, as in PyTorch on a GPU.
    """
    if (constant := constant_under(divisor)) is not None:
        return literal(divisor) is None and not isinstance(constant.value, Size)
    match divisor:
        case Broadcast(Reduce("sumexp")):
            return True
        case Broadcast(Map("add", (Reduce("sumexp"), Map("sub", (a, b))))):
            return a is b
    return False


def _under(
    nodes: Sequence[Node], roots: Iterable[Node], passes: Callable[[Node], bool] = lambda node: True
) -> set[Node]:
    """The floats among `roots`, and those that flow into them as floats."""
    found = {node for node in roots if node.dtype.is_float}
    for node in reversed(nodes):
        if node in found and passes(node):
            found.update(operand for operand in node.operands if operand.dtype.is_float)
    return found


def _sensitive(nodes: Sequence[Node], results: Sequence[Node], nonnegative: set[Node]) -> list[Node]:
    """The values whose last bit can make a large difference."""
    differentiated = _under(nodes, results, lambda node: _op(node) != "detach")
    found: list[Node] = []
    for node in nodes:
        op = _op(node)
        if op in _ROOTS:
            found += () if node.operands[0] in nonnegative else node.operands
        elif is_step(node) or (op in _KINKS and node in differentiated) or (op and node.dtype in _FLOAT8):
            found += node.operands
    return found


def is_step(node: Node) -> bool:
    """Whether the last bit of a float operand can change the whole result. A test for NaN or infinity is no step."""
    if not (op := _op(node)) or not node.operands[0].dtype.is_float:
        return False
    if op in COMPARISONS:
        a, b = node.operands
        return a is not b and {literal(a), literal(b)}.isdisjoint((float("inf"), float("-inf")))
    return op in _STEPS or not node.dtype.is_float


def _nonnegative(nodes: Sequence[Node]) -> set[Node]:
    """The values that no rounding can take below 0, such as a mean of squares plus a norm's `eps`."""
    found: set[Node] = set()
    for node in nodes:
        op, operands = _op(node), node.operands
        if (constant := constant_under(node)) is not None:
            holds = _is_count(constant.value)
        elif op == "add":  # a parameter that is added is taken for an `eps`
            holds = all(x in found or (constant_under(x) is not None and literal(x) is None) for x in operands)
        elif op == "mul" and operands[0] is operands[1]:
            holds = True
        else:
            holds = op in _NEVER_NEGATIVE or (op in _KEEPS_SIGN and bool(operands) and found.issuperset(operands))
        if holds:
            found.add(node)
    return found


def _is_count(number: Number) -> bool:
    """Whether it is a literal that is not negative, or is made of sizes and such literals, as a mean's divisor is."""
    if isinstance(number, Formula):
        return all(map(_is_count, number.args))
    return isinstance(number, Size) or (isinstance(number, int | float) and number >= 0)


def carried_over(rounding: Mapping[Node, Rounding], new: Mapping[Node, Node]) -> dict[Node, Rounding]:
    """The same choices, for the nodes that a rewrite has put in the old ones' places."""
    return {new[node]: choice for node, choice in rounding.items() if node in new and _op(new[node]) == _op(node)}
