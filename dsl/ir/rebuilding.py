"""Makes a graph again from other nodes, which take over the old ones' names and roundings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from topsc.dsl.ir.graph import Constant, Custom, Graph, Node
from topsc.dsl.ir.rounding import carried_over
from topsc.dsl.symbolic.sizes import Size, Symbol


def rewritten(graph: Graph, rule: Callable[[Node, Node], Node]) -> Graph:
    """`rule` gets each node as it was, and with its operands replaced, and gives what takes its place."""
    new: dict[Node, Node] = {}
    for node in graph.nodes():
        changed = any(new[operand] is not operand for operand in node.operands)
        new[node] = rule(node, node.with_operands(new.__getitem__) if changed else node)
    return rebuilt(graph, new)


def rebuilt(graph: Graph, new: Mapping[Node, Node]) -> Graph:
    origins = dict(graph.origins)
    for node in new:
        if node in graph.origins:
            origins.setdefault(new[node], graph.origins[node])
    outputs = tuple(replace(output, node=new[output.node]) for output in graph.outputs)
    return replace(graph, outputs=outputs, origins=origins, rounding=carried_over(graph.rounding, new))


def values_only(graph: Graph) -> Graph:
    """The graph without its custom gradients, for whatever only works it out."""
    if not any(isinstance(node, Custom) for node in graph.nodes()):
        return graph
    return rewritten(graph, lambda _, node: node.x if isinstance(node, Custom) else node)


def resized(graph: Graph, sizes: Mapping[Symbol, Size]) -> Graph:
    """The graph with these sizes in its shapes and slices."""

    def field(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(field, value))
        return value.substitute(sizes) if isinstance(value, Size) else new[value] if isinstance(value, Node) else value

    new: dict[Node, Node] = {}
    for node in (*graph.inputs, *graph.nodes()):
        new[node] = node if isinstance(node, Constant) else type(node)(*map(field, node.fields))
    return replace(rebuilt(graph, new), inputs=tuple(map(field, graph.inputs)))
