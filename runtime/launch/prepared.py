"""A plan with one call's numbers filled in: all that is left is to allocate, and to pass addresses and floats."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from topsc.codegen.lower.buffers import Buffer, View
from topsc.codegen.plan import Plan
from topsc.dsl.ir.graph import Graph, Node, Output, Permute, Reshape, Scatter, Slice
from topsc.dsl.ir.rebuilding import values_only
from topsc.dsl.symbolic.sizes import Atom, Size, Values
from topsc.dsl.transforms.changes import Change, changes
from topsc.runtime.host.dtypes import TORCH_DTYPES
from topsc.runtime.host.tensors import Strided, overlapping
from topsc.runtime.launch.evaluate import evaluate, put_in_place

Floats = Sequence[float]
"""The values of a call's float parameters, in order. They travel apart from its sizes, so no cache is keyed on them."""


class PreparedCall:
    """Called with the plan's given tensors (inputs, then `out=` tensors), it gives the plan's results.

    This class only allocates them, which is all that meta tensors need.
    """

    def __init__(self, plan: Plan, values: Values, device: torch.device) -> None:
        self.values, self.device = values, device
        self._memo: dict[Atom, int] = {}
        stored = [result.base if isinstance(result, View) else result for result in plan.results]
        outs = (result for result in plan.results if isinstance(result, Buffer) and result.given)
        given = list(dict.fromkeys([*plan.inputs, *outs]))
        made = [buffer for buffer in dict.fromkeys([*stored, *plan.scratch]) if not buffer.given]
        self.slots = {buffer: slot for slot, buffer in enumerate([*given, *made])}
        self.allocations = [(self.sizes(new.shape), self.sizes(new.strides), TORCH_DTYPES[new.dtype]) for new in made]
        self.views: list[Strided] = []
        self.results: list[int] = []
        self.overlapping: list[int] = []
        for result in plan.results:
            self.results.append(self._view(result) if isinstance(result, View) else self.slots[result])

    def _view(self, view: View) -> int:
        self.views.append(
            (self.slots[view.base], self.sizes(view.shape), self.sizes(view.strides), self.size(view.offset))
        )
        return len(self.slots) + len(self.views) - 1

    def hand_on_gradients(self) -> None:
        """Arranges the views for autograd, which takes any dense tensor that it alone holds as `.grad`, to add into.

        So equal views become one tensor, a view of a whole cotangent is that cotangent, and `overlapping` lists the
        other results that share elements, which the caller must hold on to.
        """
        first, views, self.views = len(self.slots), self.views, []
        bases = {slot: buffer for buffer, slot in self.slots.items()}
        slots: dict[Strided, int] = {}
        for base in {view[0] for view in views}:
            slots[base, self.sizes(bases[base].shape), self.sizes(bases[base].strides), 0] = base
        for view in views:
            if view not in slots:
                slots[view] = first + len(self.views)
                self.views.append(view)
        self.results = [slot if slot < first else slots[views[slot - first]] for slot in self.results]
        returned = set(self.results)
        shared = {slots[view] for view in overlapping(view for view, slot in slots.items() if slot in returned)}
        self.overlapping = [index for index, slot in enumerate(self.results) if slot in shared]

    def size(self, size: Size) -> int:
        return size.evaluate(self.values, self._memo)

    def sizes(self, sizes: Sequence[Size]) -> tuple[int, ...]:
        return tuple([size.evaluate(self.values, self._memo) for size in sizes])

    def __call__(self, tensors: Sequence[Tensor], floats: Floats) -> list[Tensor]:
        return self.collect(self.allocate(tensors))

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        buffers = [*tensors]
        for shape, strides, dtype in self.allocations:
            buffers.append(torch.empty_strided(shape, strides, dtype=dtype, device=self.device))
        return buffers

    def collect(self, buffers: list[Tensor]) -> list[Tensor]:
        for slot, shape, strides, offset in self.views:
            base = buffers[slot]
            buffers.append(base.as_strided(shape, strides, base.storage_offset() + offset))
        return [buffers[slot] for slot in self.results]


class Evaluated(PreparedCall):
    """The torch backend: the graph's values, in the plan's layouts."""

    def __init__(self, plan: Plan, values: Values, device: torch.device, graph: Graph, names: Sequence[str]) -> None:
        super().__init__(plan, values, device)
        graph = values_only(graph)
        stored = {
            self.slots[result]: output
            for result, output in zip(plan.results, graph.outputs, strict=True)
            if isinstance(result, Buffer) and self.slots[result] >= len(plan.inputs)
        }
        self.names, self.stored = names, list(stored)
        outputs = list(stored.values())
        self.changes: list[tuple[int, Change]] = [
            (graph.inputs.index(tensor), change)
            for tensor, output in graph.updates.items()
            for change in changes(output.node, tensor, lambda a, b: False)
        ]
        for _, change in self.changes:
            outputs += [Output("", node) for node in (change.value.operands if change.is_indexed else [change.value])]
        self.graph = Graph(graph.name, graph.inputs, tuple(outputs))

    def __call__(self, tensors: Sequence[Tensor], floats: Floats) -> list[Tensor]:
        buffers = self.allocate(tensors)
        values = {**self.values, **dict(zip(self.names, floats, strict=True))}
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            results = evaluate(self.graph, tensors[: len(self.graph.inputs)], values, self.device)
            for slot, result in zip(self.stored, results, strict=False):
                buffers[slot].copy_(result)
            if self.changes:
                self._update(tensors, results[len(self.stored) :])
        return self.collect(buffers)

    def _update(self, tensors: Sequence[Tensor], made: list[Tensor]) -> None:
        written = {tensors[place].untyped_storage().data_ptr() for place, _ in self.changes}
        values = (x.clone() if x.untyped_storage().data_ptr() in written else x for x in made)
        operands = iter(list(values))
        for place, change in self.changes:
            with self._viewed(change.view, tensors[place]) as view:
                if isinstance(change.value, Scatter) and change.is_indexed:
                    put_in_place(view, next(operands), next(operands), change.value.axis)
                else:
                    view.copy_(next(operands))

    @contextmanager
    def _viewed(self, node: Node, tensor: Tensor) -> Iterator[Tensor]:
        """A reshape that these strides do not allow is a copy, which is written back."""
        if not isinstance(node, Slice | Permute | Reshape):
            yield tensor
            return
        with self._viewed(node.x, tensor) as base:
            if isinstance(node, Slice):
                yield base.narrow(node.axis, self.size(node.start), self.size(node.extent))
            elif isinstance(node, Permute):
                yield base.permute(node.axes)
            else:
                yield (shaped := base.reshape(self.sizes(node.shape)))
                if shaped.data_ptr() != base.data_ptr():
                    base.copy_(shaped.view(base.shape))
