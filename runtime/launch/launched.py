"""A prepared call on the triton or the interpret backend, written out as straight Python: no loop, list or look-up."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from topsc.codegen.kernel.parameters import Constexpr, Float, Integer, KernelParameter, Pointer, PointerTable, SizeTable
from topsc.codegen.plan import Launch, Plan
from topsc.dsl.symbolic import host_floats
from topsc.dsl.symbolic.sizes import Values
from topsc.grammar.errors import ShapeError
from topsc.runtime.host import private
from topsc.runtime.launch.kernels import TritonKernel
from topsc.runtime.launch.machines import Machine, on_device
from topsc.runtime.launch.prepared import Floats, PreparedCall
from topsc.runtime.launch.tables import DeviceTable

_INT32 = range(-(2**31), 2**31)


class Launched(PreparedCall):
    """The call's numbers are variables of a closure, so calls at other sizes share its code."""

    def __init__(
        self, plan: Plan, values: Values, device: torch.device, machine: Machine, names: Sequence[str]
    ) -> None:
        super().__init__(plan, values, device)
        self.machine, self.empty, self._names = machine, private.allocator(device), names
        self._constants: list[Any] = []
        self._held = functools.partial(_hold, self._constants)
        self._launches: list[str] = []
        for launch in plan.launches:
            if programs := self.size(launch.programs):
                self._write(launch, programs)

    def __call__(self, tensors: Sequence[Tensor], floats: Floats) -> list[Tensor]:
        machine = self.machine
        if machine.current_device() != machine.index:
            return on_device(machine, self, tensors, floats)
        return self._run(tensors, floats, self.empty, machine.current_stream(machine.index), private.is_observed())

    @functools.cached_property
    def _run(self) -> Callable[..., list[Tensor]]:
        """Written at the first call, by when `hand_on_gradients` has had its say."""
        given, constants = len(self.slots) - len(self.allocations), [*self._constants]  # another thread may be here too
        held = functools.partial(_hold, constants)
        lines = [f"[{_buffers(range(given))}] = tensors"]
        for slot, allocation in enumerate(self.allocations, given):
            lines.append(f"b{slot} = empty({', '.join(map(held, allocation))})")
        lines += self._launches
        for slot, (base, shape, strides, offset) in enumerate(self.views, len(self.slots)):
            start = f"b{base}.storage_offset() + {held(offset)}"
            lines.append(f"b{slot} = b{base}.as_strided({held(shape)}, {held(strides)}, {start})")
        lines.append(f"return [{_buffers(self.results)}]")
        return _maker(tuple(lines), len(constants))(*constants)

    def _write(self, launch: Launch, programs: int) -> None:
        if programs not in _INT32:
            raise ShapeError(f"{launch.name} needs {programs} programs, but a launch holds at most {_INT32[-1]}")
        kernel, held = TritonKernel.of(launch), self._held
        start, handles = self.machine.launcher(kernel)
        observed = functools.partial(_launch_observed, self.machine, kernel, len(handles))
        arguments = [held(programs), "1", "1", "stream", *map(held, handles)]
        arguments += [self._argument(launch, parameter) for parameter in launch.parameters]
        self._launches.append(f"({held(observed)} if is_observed else {held(start)})({', '.join(arguments)})")

    def _argument(self, launch: Launch, parameter: KernelParameter) -> str:
        match parameter:
            case Pointer(_, buffer, _):
                return f"b{self.slots[buffer]}.data_ptr()"
            case Integer(name, size, multiple, wide):
                value = self.size(size)
                # Some launchers truncate in silence, and a broken promise of alignment reads the wrong memory.
                if value % multiple or not (wide or value in _INT32):
                    raise AssertionError(f"{launch.name} was not planned for {name} = {value}")
                return self._held(value)
            case Float(_, number, _) if _has_floats(number):
                return f"{self._held(_formula(number, self.values, self._names))}(floats)"
            case Float(_, number, _):
                return self._held(float(host_floats.evaluate(number, self.values)))
            case Constexpr(_, constant):
                return self._held(constant)
            case SizeTable(_, entries, wide):
                return self._table(torch.int64 if wide else torch.int32, self._held(self.sizes(entries)))
            case PointerTable(_, listed):
                return self._table(torch.int64, f"({''.join(f'b{self.slots[each]}.data_ptr(),' for each in listed)})")

    def _table(self, dtype: torch.dtype, entries: str) -> str:
        """Its name holds it until the launch is queued."""
        table = self._held(DeviceTable(dtype, self.device))
        return f"(of_{table} := {table}.holding({entries}, stream)).data_ptr()"


def _hold(constants: list[Any], value: Any) -> str:
    constants.append(value)
    return f"c{len(constants) - 1}"


def _buffers(slots: Iterable[int]) -> str:
    return ", ".join(f"b{slot}" for slot in slots)


@functools.lru_cache(maxsize=1024)
def _maker(lines: tuple[str, ...], constants: int) -> Callable[..., Callable[..., list[Tensor]]]:
    """No line holds any text of a spec."""
    scope: dict[str, Any] = {}
    head = f"def make({', '.join(f'c{number}' for number in range(constants))}):"
    body = "".join(f"\n        {line}" for line in lines)
    exec(f"{head}\n    def run(tensors, floats, empty, stream, is_observed):{body}\n    return run", scope)
    return scope["make"]


def _launch_observed(machine: Machine, kernel: TritonKernel, handles: int, *arguments: Any) -> None:
    """It takes what the direct launcher does: the grid, the stream, so many handles, and the kernel's arguments."""
    launch, _ = machine.launcher(kernel, public=True)
    with torch.profiler.record_function(f"topsc::{kernel.name}"):
        launch(*arguments[:4], *arguments[4 + handles :])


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
