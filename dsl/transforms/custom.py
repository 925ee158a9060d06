"""Uses the gradients that ops give for themselves."""

from __future__ import annotations

from collections.abc import Mapping

from topsc.dsl.ir.algebra import is_zero, substitute, zeros
from topsc.dsl.ir.graph import Custom, Graph, Map, Node, Origin, Reduce

_ADDITIVE = frozenset(["", "sum", "add", "sub", "neg", "promote", "cast", "where"])


def custom_shares(y: Custom, cotangents: Mapping[int, Node], origins: dict[Node, Origin]) -> list[tuple[Node, Node]]:
    """Each argument with its gradient, given the results' cotangents by number. It adds to `origins`."""
    rule = y.rule
    given: dict[Node, Node] = dict(zip(rule.inputs, y.args, strict=False))
    for number, formal in enumerate(rule.inputs[len(y.args) :]):
        given[formal] = cotangents.get(number) or zeros(formal.shape, formal.dtype)
    new = substitute((output.node for output in rule.outputs), given)
    for node, origin in rule.origins.items():
        if node in new:
            origins.setdefault(new[node], origin)
    args = {formal.name: arg for formal, arg in zip(rule.inputs, y.args, strict=False)}
    return [(args[output.like or ""], new[output.node]) for output in rule.outputs]


def has_linear_gradients(graph: Graph) -> bool:
    """Whether each custom gradient is plainly linear in its cotangents, as any derived one is."""
    rules = {node.rule: len(node.args) for node in graph.nodes() if isinstance(node, Custom)}
    return all(_is_linear(rule, set(rule.inputs[first:])) for rule, first in rules.items())


def _is_linear(rule: Graph, terms: set[Node]) -> bool:
    for node in rule.nodes():
        if terms.isdisjoint(node.operands):
            continue
        op = node.op if isinstance(node, Map | Reduce) else ""
        floats = [x for x in (node.operands[:1] if isinstance(node, Custom) else node.operands) if x.dtype.is_float]
        if op in ("mul", "div"):
            a, b = (x in terms for x in node.operands)
            holds = not b or (op == "mul" and not a)
        else:
            holds = op in _ADDITIVE and all(x in terms or is_zero(x) for x in floats)
        if not (holds and node.dtype.is_float):
            return False
        terms.add(node)
    return all(output.node in terms or is_zero(output.node) for output in rule.outputs)
