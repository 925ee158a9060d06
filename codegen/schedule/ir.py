"""A schedule: every decision about a pass, as a frozen value. Kernels, byte counts and reports are made from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from topsc.codegen.cost.target import Target
from topsc.codegen.lower.buffers import Buffer, Placement, View
from topsc.codegen.lower.indices import Var
from topsc.codegen.lower.lowering import Element
from topsc.codegen.lower.pieces import Piece
from topsc.codegen.lower.scalars import Scalar
from topsc.codegen.schedule.bodies import Body, Sweep, Task
from topsc.codegen.schedule.fusion import Member, Workspace
from topsc.codegen.schedule.tiling import Tiling
from topsc.dsl.ir.graph import Node, Origin
from topsc.dsl.symbolic.sizes import ONE, Size, product, symbol

STATES = {"var": ("count", "mean", "spread"), "sumexp": ("peak", "total")}
"""The reductions whose running state is more than one value, with the names of its parts."""
PARTS = symbol("parts")
"""The size parameter that says how many programs share a loop."""


@dataclass(frozen=True)
class SizeRole:
    """What a size parameter is to its body: a loop's `count`, a tensor's `stride` or `offset`, or another `size`."""

    role: str
    slot: int | None = None
    var: Var | None = None


@dataclass(frozen=True, eq=False)
class Arguments:
    """One use of a body, for the loop nest of these `members`.

    `sizes` has the value of each size parameter, and `tensors` that of each tensor parameter, by slot. `columns` has
    the member behind each column task, and `pieces` the piece behind each task. The rest is for naming things.
    """

    members: tuple[Member, ...]
    sizes: Mapping[Size, Size]
    tensors: tuple[Node | Workspace, ...]
    columns: tuple[Member, ...]
    roles: Mapping[Size, SizeRole]
    loops: Mapping[Var, list[Var]]
    elements: Mapping[Scalar, Element]
    pieces: tuple[Piece, ...]

    def value(self, parameter: Size) -> Size:
        return parameter if parameter.constant is not None else self.sizes[parameter]

    def given(self, parameter: Size, value: Size, role: str) -> Arguments:
        return replace(self, sizes={**self.sizes, parameter: value}, roles={**self.roles, parameter: SizeRole(role)})

    def blocks(self, tiling: Tiling, dims: Sweep) -> Size:
        """How many blocks these dims have."""
        return product(self.value(d.extent).ceildiv(tiling.blocks[d]) for d in dims if d not in tiling.one_block)

    def splits(self, tiling: Tiling, task: Task) -> Size:
        """How many partial results a column task writes for each kept element."""
        return self.blocks(tiling, tiling.unsummed(task)) * self.sizes.get(PARTS, ONE)


@dataclass(frozen=True)
class WorkspaceSlice:
    """Size parameters that place a column task's results.

    Part `f` of the state of split `s` is at `start + s*pitch + f*width`.
    """

    start: Size
    pitch: Size
    width: Size


@dataclass(frozen=True)
class Alignment:
    """What each size parameter is a multiple of, and the slots whose pointers are multiples of 16 bytes."""

    multiples: Mapping[Size, int] = field(default_factory=dict)
    slots: frozenset[int] = frozenset()


@dataclass(frozen=True, eq=False)
class Group:
    """The uses of one body, which share its code and its tiling.

    A processor should hold `resident` of its programs at once.
    `slices` is by the number of a column task, and `buffers` has each slot's buffer in each use. `origins` says where
    in the spec each task comes from, `task_names` what it is called in each use, and `makes` names what they write.
    """

    tiling: Tiling
    uses: tuple[Arguments, ...]
    resident: int
    slices: Mapping[int, WorkspaceSlice] = field(default_factory=dict)
    buffers: tuple[tuple[Buffer, ...], ...] = ()
    alignment: Alignment = Alignment()
    origins: tuple[Origin, ...] = ()
    task_names: tuple[tuple[str | None, ...], ...] = ()
    makes: str = ""

    @property
    def body(self) -> Body:
        return self.tiling.body

    def values(self, parameter: Size) -> tuple[Size, ...]:
        return tuple(use.value(parameter) for use in self.uses)

    @cached_property
    def programs(self) -> tuple[Size, ...]:
        """How many run for each use."""
        return tuple(use.blocks(self.tiling, self.tiling.grid) * use.sizes.get(PARTS, ONE) for use in self.uses)


@dataclass(frozen=True, eq=False)
class Step:
    """One launch. `fetched` has the tensors that it reads from memory, and `written` those that it stores.

    `partials` has the tensors of partial results that it leaves in the workspace. `notes` say why it is not simpler.
    """

    warps: int
    groups: tuple[Group, ...]
    fetched: Mapping[Node, View]
    written: Mapping[Node, View]
    partials: Mapping[Node, View]
    notes: tuple[str, ...]

    @property
    def is_finishing(self) -> bool:
        return all(group.body.finishing for group in self.groups)


@dataclass(frozen=True, eq=False)
class Schedule:
    """`scratch` has the buffers that only the steps see. In a `wide` schedule, offsets may pass 32 bits."""

    name: str
    title: str
    target: Target
    placement: Placement
    scratch: tuple[Buffer, ...] = ()
    steps: tuple[Step, ...] = ()
    wide: bool = False
