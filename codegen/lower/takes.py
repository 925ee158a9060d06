"""Moves a take of whole rows beneath their reductions, so that one launch both gathers the rows and normalises them."""

from __future__ import annotations

from topsc.dsl.ir.algebra import along, apply, broadcast, constant_under, full, where
from topsc.dsl.ir.graph import NOWHERE, Broadcast, Graph, Map, Node, Reduce, Take, topological, with_extent
from topsc.dsl.ir.rebuilding import rewritten
from topsc.dsl.symbolic.sizes import ONE


def with_takes_first(graph: Graph) -> Graph:
    takes = {node for node in graph.nodes() if isinstance(node, Take) and _takes_rows(node)}
    if not takes:
        return graph
    roots = [*(output.node for output in graph.outputs), *(take.index for take in takes)]
    needed = set(topological(roots, takes.__contains__))  # in any case, for all rows
    return rewritten(graph, lambda old, new: _sunk(new, needed) if old in takes and isinstance(new, Take) else new)


def _takes_rows(node: Take) -> bool:
    line = with_extent((ONE,) * len(node.shape), node.axis, node.shape[node.axis])
    return isinstance(node.index, Broadcast) and node.index.x.shape == line and node.x.shape[node.axis] != 1


def _sunk(take: Take, needed: set[Node]) -> Node:
    axis, line = take.axis, take.index.operands[0]

    def ends(node: Node) -> bool:
        passes = isinstance(node, Map | Broadcast) or (isinstance(node, Reduce) and axis not in node.axes)
        return not passes or node in needed or node.shape[axis] == 1

    nodes, carrying = topological([take.x], ends), set[Node]()
    for node in nodes:
        is_row = isinstance(node, Reduce) and all(take.shape[each] != 1 for each in node.axes)
        if not ends(node) and (is_row or not carrying.isdisjoint(node.operands)):
            carrying.add(node)
    if take.x not in carrying:
        return take
    new: dict[Node, Node] = {}
    for node in topological(
        [take.x], lambda node: node not in carrying and (ends(node) or isinstance(node, Map | Reduce))
    ):
        shape = with_extent(node.shape, axis, take.shape[axis])
        if node.shape[axis] == 1:
            new[node] = node
        elif (constant := constant_under(node)) is not None:
            new[node] = full(shape, constant.value, node.dtype)
        elif isinstance(node, Broadcast) and node.x in new:
            new[node] = broadcast(new[node.x], shape)
        elif node in carrying:
            new[node] = node.with_operands(new.__getitem__)
        else:
            new[node] = Take(node, along(line, axis, shape), axis, take.optional)
    return where(apply("ne", take.index, NOWHERE), new[take.x], 0) if take.optional else new[take.x]
