"""What the compiler hands to the runtime: buffers to allocate and kernels to launch, in terms of a call's symbols."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from topsc.codegen.analysis.traffic import Cost, cost_of
from topsc.codegen.emit.printer import Listing, listing
from topsc.codegen.kernel.ir import Assert, Kernel
from topsc.codegen.kernel.parameters import KernelParameter
from topsc.codegen.lower.buffers import Buffer, Placement
from topsc.codegen.schedule.ir import Schedule, Step
from topsc.dsl.symbolic.sizes import Size, Values


@dataclass(frozen=True, eq=False)
class Launch:
    """A step's kernel, on a 1-D grid of `programs`; a launch of no programs is skipped.

    `source` is a whole Python module that defines the kernel `name`, whose arguments are `parameters`, in order.
    `options` go to Triton's compiler.
    """

    step: Step
    kernel: Kernel
    options: dict[str, int | bool]

    @property
    def name(self) -> str:
        return self.kernel.functions[-1].name

    @property
    def parameters(self) -> tuple[KernelParameter, ...]:
        return self.kernel.parameters

    @property
    def programs(self) -> Size:
        return self.kernel.programs

    @cached_property
    def listing(self) -> Listing:
        return listing(self.kernel)

    @property
    def source(self) -> str:
        return self.listing.text

    @cached_property
    def checks_indices(self) -> bool:
        """Whether it holds an assertion, which must fire."""
        return any(isinstance(statement, Assert) for statement in self.kernel.statements())

    def cost(self, values: Values) -> Cost:
        cost, tables = cost_of(self.step, values), sum(table.bytes_read(values) for table in self.kernel.tables)
        return replace(cost, bytes_read=cost.bytes_read + tables)


@dataclass(frozen=True, eq=False)
class Plan(Placement):
    """The launches that fill a placement's results. One that is only for their layouts has no `schedule`."""

    scratch: tuple[Buffer, ...] = ()
    launches: tuple[Launch, ...] = ()
    schedule: Schedule | None = None
