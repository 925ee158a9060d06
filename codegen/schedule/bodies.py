"""A loop nest's body: its loops and work, with tensors and sizes taken out, so that nests alike compare equal."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal as Only

from topsc.codegen.lower.indices import Index, Predicate, Var
from topsc.codegen.lower.scalars import Apply, Probing, Running, Scalar, ordered
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Interned
from topsc.dsl.symbolic.sizes import Size


class Dim(metaclass=Interned):
    """One axis of a tile: loop variables taken as one, outermost first. A lane is one along which memory runs."""

    vars: tuple[Var, ...]
    extent: Size
    outer: bool
    lane: bool


class Read(Scalar):
    """A load from the tensor in `slot`. It takes `interleave` neighbours at once, for a `Phase` to pick from."""

    slot: int
    address: Index
    predicate: Predicate
    dtype: DType
    interleave: int

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.address, *(test.index for test in self.predicate))


class Phase(Scalar):
    read: Read
    which: int
    dtype: DType

    def _args(self) -> tuple[Scalar, ...]:
        return (self.read,)


class Total(Scalar):
    """The result of an earlier task's row reduction."""

    task: int
    dtype: DType


class Folded(Scalar):
    """A reduction along a dim that a tile holds whole, such as the maximum of each block of a row."""

    op: str
    x: Scalar
    along: Index
    dtype: DType

    def __post_init__(self) -> None:
        super().__post_init__()
        self.__dict__["vars"] = self.x.vars - self.along.vars

    def _args(self) -> tuple[Scalar, ...]:
        return (self.x,)


@dataclass(frozen=True)
class Write:
    """With `interleave` above 1, a task's values go to that many neighbouring addresses."""

    slot: int
    address: Index
    predicate: Predicate
    dtype: DType
    interleave: int = 1


Access = Read | Write
Sweep = tuple[Dim, ...]
"""The dims of a row that a value ranges over."""


@dataclass(frozen=True)
class Task:
    """A store, an atomic add, a reduction of a row, or a split of a column's, which is written as a partial result.

    A task needs the totals of earlier stages only. A store `in_place` is in the last stage. `count` is that of a `top`.
    """

    kind: Only["store", "add", "row", "column"]
    op: str
    terms: tuple[tuple[Sweep, Scalar], ...]
    write: Write | None
    reduced: frozenset[Dim]
    stage: int
    in_place: bool = False
    count: int = 0

    @property
    def reduces(self) -> bool:
        return self.kind in ("row", "column")


@dataclass(frozen=True)
class Body:
    """`dims` are in the order of a tile's axes. Every size that is not a plain number here is a parameter."""

    dims: tuple[Dim, ...]
    tasks: tuple[Task, ...]
    spread: bool
    finishing: bool

    @cached_property
    def scalars(self) -> list[Scalar]:
        roots = [value for task in self.tasks for _, value in task.terms]
        roots += [lookup.value for write in self.writes for lookup in write.address.lookups]
        return ordered(roots)

    @cached_property
    def reads(self) -> list[Read]:
        return [value for value in self.scalars if isinstance(value, Read)]

    @cached_property
    def writes(self) -> list[Write]:
        return [task.write for task in self.tasks if task.write]

    @cached_property
    def accesses(self) -> list[Access]:
        return [*self.reads, *self.writes]

    @cached_property
    def columns(self) -> list[Task]:
        return [task for task in self.tasks if task.kind == "column"]

    @cached_property
    def sweeps(self) -> list[Sweep]:
        return list(dict.fromkeys(sweep for task in self.tasks for sweep, _ in task.terms if sweep))

    @cached_property
    def reductions(self) -> list[Task]:
        return [task for task in self.tasks if task.reduces]

    @cached_property
    def reduced_sweeps(self) -> list[Sweep]:
        return list(dict.fromkeys(sweep for task in self.reductions for sweep, _ in task.terms if sweep))

    @cached_property
    def reduces_a_lane(self) -> bool:
        return any(dim.lane for sweep in self.reduced_sweeps for dim in sweep)

    @cached_property
    def outer_lanes(self) -> list[Dim]:
        return [dim for dim in self.dims if dim.outer and dim.lane]

    @cached_property
    def scanned(self) -> Sweep:
        """The dim that running sums and folds follow, if any, which a tile must hold whole."""
        return self.dims_of(var for x in self.scalars if isinstance(x, Running | Folded) for var in x.along.vars)

    @cached_property
    def bisects(self) -> bool:
        return any(isinstance(value, Probing) and value.stop is None for value in self.scalars)

    @cached_property
    def only_checks(self) -> bool:
        return all(isinstance(x, Apply) and x.op == "asserted" for task in self.tasks for _, x in task.terms)

    @cached_property
    def itemsize(self) -> int:
        """The least among the data."""
        return min((access.dtype.itemsize for access in self.data), default=4)

    @cached_property
    def stages_of(self) -> dict[Read, list[int]]:
        """The stages that need each load, in order."""
        found: dict[Read, list[int]] = {}
        for stage in sorted({task.stage for task in self.tasks}):
            for value in ordered(value for task in self.tasks if task.stage == stage for _, value in task.terms):
                if isinstance(value, Read):
                    found.setdefault(value, []).append(stage)
        return found

    @cached_property
    def data(self) -> list[Access]:
        """The accesses that move most of the bytes: not weights, per-row values or partial results."""
        outer = {dim for dim in self.dims if dim.outer}
        has_rows = bool(self.reduced_sweeps) or any(set(self.spanned(read)) > outer for read in self.reads)
        stores = [task.write for task in self.tasks if task.write and not task.reduces]
        accesses: list[Access] = [*self.reads, *stores]
        spans = ((access, set(self.spanned(access))) for access in accesses)
        spans = ((access, dims) for access, dims in spans if not (self.spread and any(map(self.counts_splits, dims))))
        folded = set(self.dims_of(var for x in self.scalars if isinstance(x, Folded) for var in x.along.vars))
        spans = ((access, dims) for access, dims in spans if folded <= dims)
        return [access for access, dims in spans if dims > outer or (dims == outer and not has_rows)]

    def is_weight(self, read: Read) -> bool:
        """Whether it varies along a tile, but not with all its dims."""
        return read not in self.data and any(dim.lane or not dim.outer for dim in self.dims_of(read.vars))

    def counts_splits(self, dim: Dim | None) -> bool:
        """Whether a dim runs over partial results, whose number changes with every size."""
        return self.finishing and any(dim in task.reduced for task in self.tasks)

    def dims_of(self, variables: Iterable[Var]) -> Sweep:
        variables = set(variables)
        return tuple(dim for dim in self.dims if not variables.isdisjoint(dim.vars))

    def spanned(self, access: Access) -> Sweep:
        """The dims of which an access depends on every variable."""
        return tuple(dim for dim in self.dims if access.address.vars.issuperset(dim.vars))

    def lane(self, access: Access) -> Dim | None:
        """The dim along which an access is contiguous."""
        return next((d for d in self.dims if d.lane and access.address.step(d.vars[0]) == access.interleave), None)
