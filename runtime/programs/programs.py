"""A graph with the plans made for it so far, and a job: such a program at one call's sizes."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from topsc.codegen import planner
from topsc.codegen.cost.target import Target
from topsc.codegen.lower.buffers import address_name, stride_name
from topsc.codegen.plan import Plan
from topsc.dsl.collector import collector_paused
from topsc.dsl.ir.algebra import apply
from topsc.dsl.ir.graph import Graph, Output
from topsc.dsl.symbolic.facts import Facts, Relation, all_hold
from topsc.dsl.symbolic.sizes import Values
from topsc.grammar.errors import ShapeError
from topsc.runtime.host import private
from topsc.runtime.host.bounded import Bounded
from topsc.runtime.host.dtypes import TORCH_DTYPES
from topsc.runtime.launch import machines, tuning
from topsc.runtime.launch.launched import Launched
from topsc.runtime.launch.prepared import Evaluated, PreparedCall

Made = TypeVar("Made")
Tensors = Sequence[Any]
"""One tensor for each input of a graph and then each `out=` result; None for an input that nothing reads."""

_PLANS = 64
_DERIVED = 256
_LAYOUT = re.compile(r"\.(address|stride\(\d+\))$")

_lock = threading.RLock()


class Guarded(list[tuple[tuple[Relation, ...], Any]]):
    """Things that were made from a call's facts, each with the guards under which it serves again; latest first."""

    def find(self, values: Values, make: Callable[[Facts], Made]) -> Made:
        with _lock:
            for place, (guards, made) in enumerate(self):
                if all_hold(guards, values):
                    self.insert(0, self.pop(place))
                    return made
            facts = Facts(values)
            with collector_paused():
                made = make(facts)
            self.insert(0, (facts.guards, made))
            del self[_PLANS:]
            return made


class Program:
    """`recipe` is plain data that says how to derive it again, in any process. `writes` makes all results `out=`.

    `written` is the graph before any rewrite, which says what depends on what in PyTorch's eyes. If the program is
    a forward pass that also gives statistics, `derivation` knows their use. `mutated` has the places of the inputs that
    it writes, and `apart` of those that must overlap no other.
    """

    def __init__(
        self, graph: Graph, recipe: tuple[Any, ...], writes: bool = False, written: Graph | None = None
    ) -> None:
        self.graph, self.recipe, self.writes, self.written = graph, recipe, writes, written or graph
        self.derivation: Any = None
        self.results = graph.results
        self.given = [node.name for node in graph.inputs] + [output.name for output in self.results if writes]
        places = {node: place for place, node in enumerate(graph.inputs)}
        self.mutated = self.apart = [places[node] for node in graph.updates]
        self._derived: Bounded[Hashable, Any] = Bounded(_DERIVED)

    def derived(self, key: Hashable, make: Callable[[], Made]) -> Made:
        with _lock:
            return self._derived[key] if key in self._derived else self._derived.keep(key, make())

    def plan(self, values: Values, target: Target | None) -> Plan:
        """The launches for a target; with none, only the layouts. `values` has the given tensors' strides."""
        out = frozenset(self.given[len(self.graph.inputs) :])
        if target is None:
            return self.derived("layouts", Guarded).find(
                values, lambda facts: planner.layouts_only(self.graph, facts, out)
            )
        choices = self.derived(("tuned", target, tuning.edition), lambda: tuning.Choices(self.graph, target))
        tuned, exact = choices.target_for(values), private.is_deterministic()
        plans = self.derived((tuned, exact), Guarded)
        return plans.find(values, lambda facts: planner.plan(self.graph, facts, tuned, out, exact))

    def writing(self) -> Program:
        """The same values, stored in the caller's tensors."""

        def make() -> Program:
            outputs = tuple(
                output if output.alias == "into" else replace(output, alias="never", order=None, like=None)
                for output in self.graph.outputs
            )
            return Program(replace(self.graph, outputs=outputs), (*self.recipe, ("writing",)), writes=True)

        return self.derived("writing", make)

    def copying(self) -> Program:
        """A copy of each input that it would write in place. It refuses the same overlaps."""

        def make() -> Program:
            outputs = tuple(Output(output.name, x, like=x.name) for x, output in self.graph.updates.items())
            made = Program(replace(self.graph, outputs=outputs), (*self.recipe, ("copying",)))
            made.apart = self.mutated
            return made

        return self.derived("copying", make)

    def pure(self) -> Program:
        """The same values, with a new tensor for each that it would write in place."""

        def apart(graph: Graph) -> Graph:
            outputs = (
                replace(output, alias="never", node=apply("detach", output.node)) if output.alias == "into" else output
                for output in graph.outputs
            )
            return replace(graph, outputs=tuple(outputs))

        return self.derived(
            "pure", lambda: Program(apart(self.graph), (*self.recipe, ("pure",)), written=apart(self.written))
        )


@dataclass(frozen=True)
class Job:
    """`floats` names the float parameters, which `values` leaves out. A `backend` of None is the device's default."""

    program: Program
    values: Mapping[str, Any]
    floats: tuple[str, ...]
    backend: str | None
    device: torch.device

    def measured(self, tensors: Tensors) -> Job:
        """With these tensors' strides and alignment among its values. Those of an absent one stay as they were."""
        values = dict(self.values)
        for name, tensor in zip(self.program.given, tensors, strict=True):
            if tensor is not None:
                values[address_name(name)] = _misalignment(tensor)
                for axis, stride in enumerate(tensor.stride()):
                    values[stride_name(name, axis)] = stride
        return Job(self.program, values, self.floats, self.backend, self.device)

    def check(self, tensors: Tensors) -> None:
        """For tensors that binding has not seen: a hook may hand back anything as a saved one."""
        for node, tensor in zip(self.program.graph.inputs, tensors, strict=False):
            if tensor is not None:
                want = ([size.evaluate(self.values) for size in node.shape], TORCH_DTYPES[node.dtype], self.device)
                if (got := (list(tensor.shape), tensor.dtype, tensor.device)) != want:
                    texts = ["{1} {0} on {2}".format(*side) for side in (want, got)]
                    raise ShapeError(f"{self.program.graph.name}: {node.name} must be {texts[0]}, but is {texts[1]}")

    def with_floats(self, floats: Sequence[float]) -> Values:
        return {**self.values, **dict(zip(self.floats, floats, strict=True))}

    def of(self, program: Program) -> Job:
        return Job(program, self.values, self.floats, self.backend, self.device)

    def prepare(self) -> PreparedCall:
        """The launches of a measured job."""
        program, values, device = self.program, self.values, self.device
        if device.type == "meta":
            return PreparedCall(program.plan(values, None), values, device)
        backend = self.backend or ("triton" if device.type == "cuda" else "torch")
        if backend == "torch":
            return Evaluated(program.plan(values, None), values, device, program.graph, self.floats)
        machine = machines.machine_for(backend, device)
        return Launched(program.plan(values, machine.target), values, device, machine, self.floats)


def is_layout(name: str) -> bool:
    """Whether a value is some tensor's stride or alignment, and no size of the op."""
    return _LAYOUT.search(name) is not None


def _misalignment(tensor: Tensor) -> int:
    if private.is_traced(tensor) or private.is_wrapped(tensor) or private.dispatches(tensor):
        return 0  # it has no address; the tensor that reaches the launch is measured again
    return int(tensor.storage_offset() * tensor.itemsize if tensor.is_meta else tensor.data_ptr()) % 16
