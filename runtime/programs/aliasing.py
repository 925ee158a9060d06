"""Parts a program into launches, whose results are all new, and the views that PyTorch makes around them.

A `torch.library` op may not return a view or one tensor twice, and a compiler may move its operands in memory. So
these views are made by slicing and reshaping, which mean the same for any strides.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from topsc.dsl.ir.graph import Broadcast, Node, Output, Permute, Reshape, Slice
from topsc.dsl.symbolic.sizes import Values
from topsc.dsl.transforms.parting import Route, part
from topsc.runtime.host import private
from topsc.runtime.host.tensors import Strided, overlapping
from topsc.runtime.programs.programs import Program, Tensors


@dataclass(frozen=True)
class Parted:
    """Each result is some moves away from a place among the inputs followed by the outputs of `core`."""

    core: Program
    routes: list[Route]
    are_gradients: bool = False

    def results(self, inputs: Tensors, made: Sequence[Tensor], values: Values) -> list[Tensor]:
        known, results = [*inputs, *made], []
        for place, moves in self.routes:
            tensor = known[place]
            if place < len(inputs) and not moves and not self.are_gradients:
                tensor = tensor.view_as(tensor)
            for move in moves:
                tensor = mover(move, values)(tensor)
            results.append(tensor)
        return self._kept_apart(results) if self.are_gradients else results

    def _kept_apart(self, gradients: list[Tensor]) -> list[Tensor]:
        """Autograd takes any dense tensor that it alone holds as `.grad`, to add into.

        So equal views become one tensor, which it then copies, and any other view that overlaps one is copied here.
        """
        keys = [(place, moves[-1] if moves else None) for place, moves in self.routes]
        firsts: dict[tuple[int, Node | None], int] = {}
        views: dict[Strided, list[int]] = defaultdict(list)
        for index, (key, gradient) in enumerate(zip(keys, gradients, strict=True)):
            if firsts.setdefault(key, index) == index:
                shape, strides = (tuple(map(private.hint, numbers)) for numbers in (gradient.shape, gradient.stride()))
                views[key[0], shape, strides, private.hint(gradient.storage_offset())].append(index)
        shared = set(overlapping(views))
        for view, indices in views.items():
            for index in indices[view not in shared :]:
                gradients[index] = gradients[index].clone()
        return [gradients[firsts[key]] for key in keys]


def parted(program: Program) -> Parted:
    return program.derived("parted", lambda: _part(program))


def _part(program: Program) -> Parted:
    graph = program.graph
    stored, routes = part(graph, _is_view)
    if all(output.alias == "never" for output in graph.outputs):
        return Parted(program, routes)
    written = {output.name: output for output in program.written.outputs}
    as_written = replace(program.written, outputs=tuple(written[output.name] for output in stored))
    core = Program(replace(graph, outputs=tuple(stored)), (*program.recipe, ("parted",)), written=as_written)
    return Parted(core, routes, any(output.alias == "may" for output in graph.outputs))


def _is_view(node: Node, output: Output) -> bool:
    if isinstance(node, Slice):
        return node.step.constant is None or node.step.constant > 0
    return isinstance(node, Permute | Reshape) or (isinstance(node, Broadcast) and output.alias == "must")


def mover(node: Node, values: Values) -> Callable[[Tensor], Tensor]:
    shape = [size.evaluate(values) for size in node.shape]
    match node:
        case Slice(_, axis, start, _, step):
            first, stride = start.evaluate(values), step.evaluate(values)
            if step == 1:
                return lambda tensor: tensor.narrow(axis, first, shape[axis])
            return lambda tensor: tensor[(slice(None),) * axis + (slice(first, None, stride),)].narrow(
                axis, 0, shape[axis]
            )
        case Permute(_, axes):
            return lambda tensor: tensor.permute(axes)
        case Broadcast():
            return lambda tensor: tensor.expand(shape)
    return lambda tensor: tensor.reshape(shape)
