"""A plan with one call's numbers filled in: all that is left is to allocate, and to pass addresses and floats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from topsc.codegen.kernel.parameters import Constexpr, Float, Integer, Pointer, PointerTable, SizeTable
from topsc.codegen.lower.buffers import Buffer, View
from topsc.codegen.plan import Launch, Plan
from topsc.dsl.ir.graph import Graph
from topsc.dsl.symbolic import host_floats
from topsc.dsl.symbolic.sizes import Atom, Size, Values
from topsc.grammar.errors import ShapeError
from topsc.runtime.host import private
from topsc.runtime.host.dtypes import TORCH_DTYPES
from topsc.runtime.host.tensors import Strided, overlapping
from topsc.runtime.launch.evaluate import evaluate
from topsc.runtime.launch.kernels import TritonKernel
from topsc.runtime.launch.machines import Machine, on_device
from topsc.runtime.launch.tables import DeviceTable

Floats = Sequence[float]
"""The values of a call's float parameters, in order. They travel apart from its sizes, so no cache is keyed on them."""

_INT32 = range(-(2**31), 2**31)
_STREAM = 3  # its place among the launcher's arguments


class PreparedCall:
    """Called with the plan's given tensors (inputs, then `out=` tensors), it gives the plan's results.

    This class only allocates them, which is all that meta tensors need.
    """

    def __init__(self, plan: Plan, values: Values, device: torch.device) -> None:
        self.values, self.device = values, device
        self._memo: dict[Atom, int] = {}
        stored = [result.base if isinstance(result, View) else result for result in plan.results]
        given = [*plan.inputs, *(result for result in plan.results if isinstance(result, Buffer) and result.given)]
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
        stored = {
            self.slots[result]: output
            for result, output in zip(plan.results, graph.outputs, strict=True)
            if isinstance(result, Buffer) and self.slots[result] >= len(plan.inputs)
        }
        self.names, self.stored = names, list(stored)
        self.graph = Graph(graph.name, graph.inputs, tuple(stored.values()))

    def __call__(self, tensors: Sequence[Tensor], floats: Floats) -> list[Tensor]:
        buffers = self.allocate(tensors)
        values = {**self.values, **dict(zip(self.names, floats, strict=True))}
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            results = evaluate(self.graph, tensors[: len(self.graph.inputs)], values, self.device)
            for slot, result in zip(self.stored, results, strict=True):
                buffers[slot].copy_(result)
        return self.collect(buffers)


class Launched(PreparedCall):
    """The triton and interpret backends."""

    def __init__(
        self, plan: Plan, values: Values, device: torch.device, machine: Machine, names: Sequence[str]
    ) -> None:
        super().__init__(plan, values, device)
        self.machine, self.empty = machine, private.allocator(device)
        self.steps = [PreparedLaunch(launch, self, names) for launch in plan.launches if self.size(launch.programs)]

    def __call__(self, tensors: Sequence[Tensor], floats: Floats) -> list[Tensor]:
        machine = self.machine
        if machine.current_device() != machine.index:
            return on_device(machine, self, tensors, floats)
        buffers = [*tensors, *starmap(self.empty, self.allocations)]
        observed = private.is_observed()
        stream = machine.current_stream(machine.index)
        for step in self.steps:
            arguments = step.arguments.copy()
            arguments[_STREAM] = stream
            for place, slot in step.pointers:
                arguments[place] = buffers[slot].data_ptr()
            for place, formula in step.floats:
                arguments[place] = formula(floats)
            if step.tables:
                tables = step.fill_tables(arguments, buffers, stream)  # noqa: F841 (held until the launch is queued)
            if observed:
                step.launch_observed(arguments)
            else:
                step.launch(*arguments)
        return self.collect(buffers)


class PreparedLaunch:
    """One launch: the launcher's arguments, and the places among them that each call fills in."""

    def __init__(self, launch: Launch, prepared: Launched, names: Sequence[str]) -> None:
        self.kernel, self.machine = TritonKernel.of(launch), prepared.machine
        programs = prepared.size(launch.programs)
        if programs not in _INT32:
            raise ShapeError(f"{launch.name} needs {programs} programs, but a launch holds at most {_INT32[-1]}")
        self.launch, handles = self.machine.launcher(self.kernel)
        self.arguments: list[Any] = [programs, 1, 1, None, *handles]
        self.pointers: list[tuple[int, int]] = []
        self.floats: list[tuple[int, Callable[[Floats], float]]] = []
        self.tables: list[tuple[int, DeviceTable, tuple[int, ...], bool]] = []
        for place, parameter in enumerate(launch.parameters, len(self.arguments)):
            value: Any = None
            match parameter:
                case Pointer(_, buffer, _):
                    self.pointers.append((place, prepared.slots[buffer]))
                case Integer(name, size, multiple, wide):
                    value = prepared.size(size)
                    # Some launchers truncate in silence, and a broken promise of alignment reads the wrong memory.
                    if value % multiple or not (wide or value in _INT32):
                        raise AssertionError(f"{launch.name} was not planned for {name} = {value}")
                case Float(_, number, _):
                    self.floats.append((place, _formula(number, prepared.values, names)))
                case Constexpr(_, constant):
                    value = constant
                case SizeTable(_, entries, wide):
                    table = DeviceTable(torch.int64 if wide else torch.int32, prepared.device)
                    self.tables.append((place, table, prepared.sizes(entries), False))
                case PointerTable(_, listed):
                    slots = tuple([prepared.slots[buffer] for buffer in listed])
                    self.tables.append((place, DeviceTable(torch.int64, prepared.device), slots, True))
            self.arguments.append(value)

    def fill_tables(self, arguments: list[Any], buffers: list[Tensor], stream: Any) -> list[Tensor]:
        held = []
        for place, table, numbers, are_slots in self.tables:
            entries = tuple([buffers[slot].data_ptr() for slot in numbers]) if are_slots else numbers
            held.append(table.holding(entries, stream))
            arguments[place] = held[-1].data_ptr()
        return held

    def launch_observed(self, arguments: list[Any]) -> None:
        launch, _ = self.machine.launcher(self.kernel, public=True)
        with torch.profiler.record_function(f"topsc::{self.kernel.name}"):
            launch(*arguments[: _STREAM + 1], *arguments[len(arguments) - len(self.kernel.arguments) :])


def _formula(number: host_floats.Number, values: Values, names: Sequence[str]) -> Callable[[Floats], float]:
    """The number as a function of the call's floats."""
    match number:
        case host_floats.FloatSymbol(name):
            index = names.index(name)
            return lambda floats: floats[index]
        case host_floats.Formula(op, args) if _has_floats(number):
            apply, parts = host_floats.HOST_OPS[op], [_formula(arg, values, names) for arg in args]
            return lambda floats: float(apply(*[part(floats) for part in parts]))
    constant = float(host_floats.evaluate(number, values))
    return lambda floats: constant


def _has_floats(number: host_floats.Number) -> bool:
    return isinstance(number, host_floats.FloatSymbol) or (
        isinstance(number, host_floats.Formula) and any(map(_has_floats, number.args))
    )
