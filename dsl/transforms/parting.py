"""Parts a graph's outputs into those that kernels store, and views that slicing and reshaping make of a tensor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from topsc.dsl.ir.graph import Graph, Node, Output

Route = tuple[int, list[Node]]
"""A place among the inputs followed by the stored outputs, and the moves that lead from that tensor to an output."""


def part(graph: Graph, is_move: Callable[[Node, Output], bool]) -> tuple[list[Output], list[Route]]:
    """The outputs to store, none of which aliases another, and a route to each of the graph's own."""
    stored = [output for output in graph.outputs if output.alias == "never"]
    first = len(graph.inputs)
    own = {output.name: first + index for index, output in enumerate(stored)}
    bases: dict[Node, int] = {output.node: own[output.name] for output in stored}
    bases |= {node: place for place, node in enumerate(graph.inputs) if node.name in graph.viewable}
    inputs: dict[Node, int] = {node: place for place, node in enumerate(graph.inputs)}

    def route(output: Output) -> Route:
        if output.name in own:
            return own[output.name], []
        reachable = bases | inputs if output.alias == "must" else bases
        node, moves = output.node, []
        while node not in reachable and is_move(node, output):
            moves.append(node)
            node = node.operands[0]
        if node in reachable:
            return reachable[node], moves[::-1]
        bases[output.node] = first + len(stored)
        stored.append(replace(output, alias="never"))
        return bases[output.node], []

    return stored, [route(output) for output in graph.outputs]
