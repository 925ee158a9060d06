"""What `op.inspect` reports: the launches of both passes, worked out without running them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType
from typing import Any

import torch

from topsc.codegen import plan
from topsc.codegen.analysis.estimates import Estimate, estimate
from topsc.codegen.analysis.traffic import Cost
from topsc.codegen.cost.target import TARGETS, Target
from topsc.dsl.check.spec import Spec
from topsc.dsl.ir.graph import Graph
from topsc.dsl.symbolic.sizes import Values
from topsc.dsl.transforms.keeping import Fates
from topsc.runtime.call.operators import Bound
from topsc.runtime.host.installed import require_triton
from topsc.runtime.launch.kernels import TritonKernel, chip_named
from topsc.runtime.launch.prepared import PreparedCall
from topsc.runtime.programs.derivatives import differentiate
from topsc.runtime.programs.programs import Job, Tensors

_META = torch.device("meta")


def _target(arch: str) -> Target:
    return TARGETS.get(arch) or Target(warp_size=chip_named(arch).warp_size)


def _binaries() -> ModuleType:
    """Sources and counts are known without Triton, so only a question about a binary asks for it."""
    require_triton("compiling a kernel")
    from topsc.runtime.launch import binaries

    return binaries


@dataclass(frozen=True, repr=False)
class InspectedLaunch:
    """One kernel launch. `plan` is the compiler's own record of it, whose sizes take their numbers from `values`."""

    plan: plan.Launch
    values: Values
    arch: str

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def source(self) -> str:
        return self.plan.source

    @property
    def grid(self) -> tuple[int]:
        return (self.plan.programs.evaluate(self.values),)

    @property
    def bytes_read(self) -> int:
        return self._cost.bytes_read

    @property
    def bytes_written(self) -> int:
        return self._cost.bytes_written

    @property
    def flops(self) -> int:
        return self._cost.flops

    @property
    def dram_bytes(self) -> int:
        """An estimate: the distinct bytes, and those that are read again after the cache has dropped them."""
        return self._estimate.dram_bytes

    @property
    def limit(self) -> str:
        return self._estimate.limit

    @property
    def warnings(self) -> list[str]:
        return [f"{each.span}: {each.text}" if each.span else each.text for each in self._estimate.concerns]

    @cached_property
    def _estimate(self) -> Estimate:
        return estimate(self.plan.step, self._cost, self.values, _target(self.arch))

    @property
    def asm(self) -> Mapping[str, Any]:
        """Triton's stages by name, such as `ttir`, `ttgir`, `llir`, `ptx` and `cubin`."""
        return self._binary.asm

    @property
    def ptx(self) -> str:
        if "ptx" not in self.asm:
            raise AttributeError(f"a kernel for {self.arch} has no PTX; its assembly is .sass")
        return self.asm["ptx"]

    @cached_property
    def sass(self) -> str:
        """The machine code: SASS for an NVIDIA chip, GCN assembly for an AMD one."""
        return _binaries().machine_code(self._binary)

    @property
    def registers(self) -> int:
        return self._resources.registers

    @property
    def spills(self) -> int:
        """The bytes that each thread keeps in memory for want of registers."""
        return self._resources.spills

    @cached_property
    def _cost(self) -> Cost:
        return self.plan.cost(self.values)

    @cached_property
    def _binary(self) -> Any:
        return _binaries().ahead_of_time(TritonKernel.of(self.plan), self.arch)

    @cached_property
    def _resources(self) -> Any:
        return _binaries().resources(self._binary)

    def __repr__(self) -> str:
        return (
            f"<{self.name}: {self.grid[0]:,} programs, reads {self.bytes_read:,} bytes, "
            f"writes {self.bytes_written:,}, {self.flops:,} flops>"
        )


@dataclass(frozen=True)
class Pass:
    """A graph, its plan, and the numbers of this call."""

    graph: Graph
    plan: plan.Plan
    values: Values

    def launches(self, arch: str) -> list[InspectedLaunch]:
        return [
            InspectedLaunch(launch, self.values, arch)
            for launch in self.plan.launches
            if launch.programs.evaluate(self.values)
        ]


@dataclass(frozen=True)
class Inspection:
    """`backward` is empty, and `backward_pass` None, where no input requires a gradient.

    `written` is the op's graph before any rewrite.
    """

    arch: str
    forward: list[InspectedLaunch]
    backward: list[InspectedLaunch]
    saved_bytes: int
    forward_pass: Pass = field(repr=False)
    backward_pass: Pass | None = field(repr=False)
    spec: Spec = field(repr=False)
    written: Graph = field(repr=False)

    @property
    def name(self) -> str:
        return self.spec.name

    def _repr_html_(self) -> str:
        from topsc.reports import notebook

        return notebook.of_inspection(self)

    def __str__(self) -> str:
        lines = [f"{self.name} on {self.arch}"]
        for title, launches in (("forward", self.forward), ("backward", self.backward)):
            lines.append(f"{title}: {len(launches)} launch{'es' * (len(launches) != 1)}")
            for launch in launches:
                lines += [f"  {repr(launch)[1:-1]}", *(f"    warning: {text}" for text in launch.warnings)]
        return "\n".join([*lines, f"saved for backward, beyond inputs and results: {self.saved_bytes:,} bytes"])

    __repr__ = __str__


def inspect(
    spec: Spec, bound: Bound, out: Tensors, arch: str, fates: Fates | None = None, cotangents: Tensors | None = None
) -> Inspection:
    """With no `cotangents`, each result gets one that lies as it does."""
    written = bound.instance.graph
    target = _target(arch)
    seed = torch.empty((), dtype=torch.int64, device=_META)
    inputs = [seed if place is None else bound.tensors[place] for place in bound.order]
    wanted = tuple(tensor.requires_grad and not out for tensor in inputs)
    job = (bound.job.of(bound.job.program.writing()) if out else bound.job).measured([*inputs, *out])
    if not any(wanted):
        forward = _planned(job, target)
        return Inspection(arch, forward.launches(arch), [], 0, forward, None, spec, written)

    derivation = differentiate(job, wanted, fates=fates)
    forward = _planned(job.of(derivation.handouts.stored), target)
    with torch.no_grad():
        allocate = derivation.handouts.around(PreparedCall(forward.plan, job.values, _META), job.values)
        results = allocate(inputs, ())
    count = len(job.program.graph.outputs)
    silent = {*derivation.inert, *range(count, derivation.count)}
    if cotangents is None:
        cotangents = [None if index in silent else _like(results[index]) for index in range(derivation.count)]
    known = [*inputs, *results]
    stage = derivation.backward(tuple(cotangent is not None for cotangent in cotangents), False)
    given = stage.gather([*(known[place] for place in derivation.kept), *cotangents])
    backward = _planned(replace(job, program=stage.program).measured(given), target)
    saved = sum(tensor.nbytes for tensor in results[count:])
    return Inspection(arch, forward.launches(arch), backward.launches(arch), saved, forward, backward, spec, written)


def _planned(job: Job, target: Target) -> Pass:
    return Pass(job.program.graph, job.program.plan(job.values, target), job.values)


def _like(result: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(result, device=_META)
