"""Picks the instruction for each float op, by its value's `Rounding`.

Kernels are compiled with contraction off, so the only fused multiply-adds are those written here and in the library.
"""

from __future__ import annotations

from topsc.dsl.ir.algebra import constant_under, div, mul, neg
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Broadcast, Graph, Map, Node, Rounding
from topsc.dsl.ir.rebuilding import rewritten
from topsc.dsl.ir.rounding import with_rounding
from topsc.dsl.symbolic.host_floats import Formula

_EXACT = {"div": "div_rn", "sqrt": "sqrt_rn", "pow": "pow_rn"}
"""Quotients and roots of f64 are correctly rounded in any case."""


def select_instructions(graph: Graph) -> Graph:
    graph = with_rounding(graph)

    def selected(node: Node, current: Node) -> Node:
        if isinstance(current, Map) and current.dtype.is_float:
            return _selected(current, graph.rounding[node], [graph.rounding[x] for x in node.operands])
        return current

    return rewritten(graph, selected)


def _selected(node: Map, own: Rounding, operands: list[Rounding]) -> Node:
    is_f32 = node.dtype.wide is DType.f32
    if own is Rounding.EXACT:
        has_form = node.op == "pow" or (is_f32 and node.op in _EXACT)
        return Map(_EXACT[node.op], node.args, node.dtype) if has_form else node
    if node.op in ("add", "sub") and Rounding.FUSED in operands:
        at = operands.index(Rounding.FUSED)
        (a, b), c = node.args[at].operands, node.args[1 - at]
        if node.op == "sub":
            a, c = (neg(a), c) if at else (a, neg(c))
        return Map("fma", (a, b, c), node.dtype)
    if own is Rounding.RECIPROCAL and is_f32:
        x, divisor = node.args
        known = constant_under(divisor)
        return mul(x, div(1, divisor) if known is None else Formula("/", (1, known.value)))
    if node.op == "exp" and is_f32 and _is_shifted(node.args[0]):
        return Map("quick_exp", node.args, node.dtype)
    return node


def _is_shifted(x: Node) -> bool:
    """As in a softmax. Rounding such a difference has already lost as much as the quick `exp` does."""
    match x:
        case Map("sub", (_, Broadcast() as shift)):
            return constant_under(shift) is None
    return False
