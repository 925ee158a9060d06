"""Hands out views of a region's tensors as further results, so that its backward pass gets each reader's gradient.

The forward pass stores nothing for them. They are made by PyTorch's own view calls, and so have eager's strides.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from topsc.dsl.ir.graph import Broadcast, Custom, Graph, Node, Permute, Reshape, Slice
from topsc.dsl.symbolic.sizes import Values
from topsc.dsl.transforms.keeping import Fates
from topsc.runtime.launch.prepared import Floats
from topsc.runtime.programs.aliasing import mover
from topsc.runtime.programs.programs import Program, Tensors

Run = Callable[[Tensors, Floats], Sequence[Tensor]]


@dataclass(frozen=True)
class Handouts:
    """`stored` gives the other outputs. A route starts at a place among the inputs followed by all the outputs."""

    stored: Program
    routes: dict[int, tuple[int, list[Node]]]

    def around(self, run: Run, values: Values) -> Run:
        """All the outputs, given what runs `stored`."""
        routes = [(i, place, [mover(move, values) for move in moves]) for i, (place, moves) in self.routes.items()]

        def whole(tensors: Tensors, floats: Floats) -> list[Tensor]:
            results = list(run(tensors, floats))
            for index, place, moves in routes:
                tensor = tensors[place] if place < len(tensors) else results[place - len(tensors)]
                for move in moves:
                    tensor = move(tensor)
                results.insert(index, tensor.detach())  # to autograd it is then no view, and may be changed in place
            return results

        return whole if routes else run


def handouts(forward: Program, written: Graph, fates: Fates | None) -> Handouts:
    """`written` is the op before any rewrite. A view that it does not show to be one is stored like any result."""
    known = [*written.inputs, *(output.node for output in written.outputs)]
    routes: dict[int, tuple[int, list[Node]]] = {}
    for index, place in enumerate(fates.views, len(fates.outputs)) if fates else ():
        node = written.outputs[index].node
        moves: list[Node] = []
        while node is not known[place] and isinstance(node, Slice | Permute | Reshape | Broadcast | Custom):
            moves += [node] * (not isinstance(node, Custom))
            node = node.x
        if node is known[place]:
            routes[index] = place, moves[::-1]
    if not routes:
        return Handouts(forward, {})
    outputs = tuple(output for index, output in enumerate(forward.graph.outputs) if index not in routes)
    return Handouts(Program(replace(forward.graph, outputs=outputs), (*forward.recipe, ("stored",))), routes)
