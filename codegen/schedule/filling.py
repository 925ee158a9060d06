"""Splits a program into a body and the tensors and sizes that fill it."""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from topsc.codegen.lower.indices import (
    Choice,
    Div,
    Guard,
    Index,
    Lookup,
    Mod,
    Place,
    Term,
    Test,
    Var,
    index_of,
    weighted,
)
from topsc.codegen.lower.lowering import held_as
from topsc.codegen.lower.memory import Memory
from topsc.codegen.lower.pieces import Piece, Segment, major
from topsc.codegen.lower.ranges import row_major
from topsc.codegen.lower.scalars import Apply, Holds, Literal, Load, Position, Scalar, convert, ordered
from topsc.codegen.schedule.bodies import Body, Dim, Read, Sweep, Task, Total, Way, Write
from topsc.codegen.schedule.dims import arrange
from topsc.codegen.schedule.fusion import Member, Program, is_resident
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Node, Origin
from topsc.dsl.symbolic.sizes import ZERO, Size, product, size, symbol


@dataclass(frozen=True)
class Hole:
    """What a size is to its program: an `extent`, a `stride` or `offset` of the tensor in a slot, or some `size`."""

    role: str
    slot: int | None = None
    var: Var | None = None


@dataclass(eq=False)
class Filling:
    """`sizes` has the value of each hole, and `tensors` what each slot holds: a dtype stands for partial results.

    `columns` has the member behind each column task. The rest is for naming things in generated code.
    """

    program: Program
    sizes: dict[Size, Size] = field(default_factory=dict)
    tensors: list[Node | DType] = field(default_factory=list)
    columns: list[Member] = field(default_factory=list)
    holes: dict[Size, Hole] = field(default_factory=dict)
    loops: dict[Var, list[Var]] = field(default_factory=dict)
    origins: dict[Scalar, Origin] = field(default_factory=dict)
    targets: list[Node] = field(default_factory=list)

    def value(self, hole: Size) -> Size:
        return hole if hole.constant is not None else self.sizes[hole]

    def add(self, value: Size, meaning: Hole) -> Size:
        hole = _hole(len(self.sizes))
        self.sizes[hole], self.holes[hole] = value, meaning
        return hole


@cache
def _hole(number: int) -> Size:
    return symbol(f"hole{number}")


def partial_address(member: Member) -> Index:
    """Where a column's element lies within one set of partial results."""
    assert member.partials
    kept = [member.piece.axes[at] for at in member.partials.order]
    return weighted(zip(map(index_of, kept), row_major(tuple(var.extent for var in kept)), strict=True))


def separate(
    program: Program, memory: Memory, written: Container[Node], origins: Mapping[Scalar, Origin]
) -> tuple[Body, Filling]:
    """`written` has the intermediate values that later launches read."""
    splitter = _Splitter(program, memory, written, origins)
    return splitter.body(), splitter.filling


class _Splitter:
    def __init__(
        self, program: Program, memory: Memory, written: Container[Node], origins: Mapping[Scalar, Origin]
    ) -> None:
        self.program, self.memory, self.origins = program, memory, origins
        self.filling = Filling(program)
        self.resident = {(m.piece.target, m.piece.place) for m in program.members if is_resident(program, m)}
        self.stored = [m.piece for m in program.members if not m.partials and m.piece.target in written]
        self.values: dict[Scalar, Scalar] = {}
        self.totals: dict[tuple[Node, Place], Scalar] = {}
        self.stages: dict[Scalar, int] = {}
        self.indices: dict[Hashable, Index] = {}
        self.tests: dict[Test, Test] = {}
        self.terms: dict[Term, Term] = {}
        self.slots: dict[Node | DType, int] = {}
        self._arrange()

    def _address(self, access: Load | Piece) -> Index:
        return self.memory.address(access.tensor if isinstance(access, Load) else access.target, access.place)

    def _arrange(self) -> None:
        program = self.program
        work = [(member.piece, segment) for member in program.members for segment in member.piece.segments]
        roots = [segment.value for _, segment in work]
        roots += [lookup.value for piece in self.stored for lookup in self._address(piece).lookups]
        indices = [self._address(piece) for piece in self.stored]
        indices += [partial_address(member) for member in program.members if member.partials]
        self.loads: list[Load] = []
        for value in ordered(roots):
            if not isinstance(value, Load):
                indices += value.indices
            elif (value.tensor, value.place) not in self.resident:
                self.loads.append(value)
                indices += [self._address(value), *(test.index for test in value.guard)]

        has_rows = any(piece.reduces and program.row(piece, segment) for piece, segment in work)
        has_rows |= any(load.vars > set(program.outer) for load in self.loads)
        data: list[Index] = []
        for piece, segment in work:
            if (program.row(piece, segment) or not has_rows) and not (program.spread and piece.finishing):
                loads = [load for load in major(segment.value.loads) if load in self.loads]
                needed = set(program.outer).union(segment.axes)
                data += [self._address(load) for load in loads if load.vars >= needed]
                data += [self._address(piece)] if not piece.reduces and piece in self.stored else []
        minor = [address for address in map(self._address, self.loads) if address not in data]
        walked = list(dict.fromkeys(inner for index in indices for inner in index.walk()))
        self.loops = loops = arrange(program, self.memory, walked, list(dict.fromkeys(data)), minor)

        self.dims: dict[Var, Dim] = {}
        for group in loops.dims:
            own = []
            for var in group:
                name = Var(f"v{len(self.terms)}", _hole(len(self.filling.sizes)))
                self.filling.add(loops.extents[var], Hole("extent", var=name))
                self.terms[var], self.filling.loops[name] = name, loops.merged[var]
                own.append(name)
            extent = own[0].extent
            if len(own) > 1:
                extent = self.filling.add(product(loops.extents[var] for var in group), Hole("rows"))
            dim = Dim(tuple(own), extent, group[0] in program.outer, group[0] in loops.lanes)
            self.dims |= dict.fromkeys(group, dim)
        self.rank = {var: at for at, var in enumerate(self.terms)}
        self.neighbours = {
            load: (run, which)
            for run in self._interleavings([(load, load.tensor, load.guard) for load in self.loads])
            for which, load in enumerate(run)
        }

    def _interleavings(self, accesses: list[tuple[Load | Piece, Node, Guard]]) -> list[list[Load | Piece]]:
        """Runs of accesses that together cover a lane, each taking every second or fourth element."""
        alike: dict[Hashable, dict[Size, Load | Piece]] = {}
        for access, tensor, guard in accesses:
            address = self._address(access)
            alike.setdefault((tensor, Index(address.terms), guard), {})[self.memory.pinned(address.offset)] = access
        runs = []
        for offsets in alike.values():
            first = next(iter(offsets.values()))
            address = self._address(first)
            lane = self.memory.lane(address, self.loops.lanes) if len(offsets) > 1 else None
            ways = self.memory.ways(address.step(lane)) if lane else None
            inside = [inner for term in address.terms for inner in term.indices] + [t.index for t in first.guard]
            if not ways or address.lookups or any(lane in index.vars for index in inside):
                continue
            for offset in sorted(offsets, key=lambda offset: dict(offset.terms).get((), 0)):
                if all(offset + way in offsets for way in range(ways)):
                    runs.append([offsets.pop(offset + way) for way in range(ways)])
        return runs

    def _slot(self, tensor: Node | DType) -> int:
        if tensor not in self.slots:
            self.slots[tensor] = len(self.slots)
            self.filling.tensors.append(tensor)
        return self.slots[tensor]

    def _size(self, value: Size) -> Size:
        return self.filling.add(value, Hole("size"))

    def _term(self, term: Term) -> Term:
        if term not in self.terms:
            match term:
                case Div(x, by) | Mod(x, by):
                    made: Term = type(term)(self._index(x), self._size(by))
                case Choice(test, then, otherwise):
                    made = Choice(self._guard((test,))[0], self._index(then), self._index(otherwise), ZERO)
                case Lookup(value, extent, guard):
                    made = Lookup(self._value(value), self._size(extent), self._guard(guard))
            self.terms[term] = made
        return self.terms[term]

    def _index(self, index: Index, slot: int | None = None, base: Size | None = ZERO, ways: int = 1) -> Index:
        """`base` is added to the offset; None says that there is none."""
        if (key := (index, slot, base is None, ways)) not in self.indices:
            terms: dict[Term, Size] = {}
            for term in sorted(index.terms, key=lambda term: self.rank.get(term, -1)):
                if isinstance(term, Var) and term not in self.dims:  # merged into its inner neighbour
                    continue
                own, step = self._term(term), index.terms[term]
                if ways > 1 and term in self.loops.lanes and self.memory.ways(step) == ways:
                    step = size(ways)
                elif step.constant not in (1, -1):
                    meaning = (
                        Hole("size") if slot is None else Hole("stride", slot, own if isinstance(own, Var) else None)
                    )
                    step = self.filling.add(step, meaning)
                terms[own] = step
            offset = ZERO if base is None else self.filling.add(index.offset + base, Hole("offset", slot))
            self.indices[key] = Index(terms, offset)
        return self.indices[key]

    def _guard(self, guard: Guard) -> Guard:
        for test in guard:
            if test not in self.tests:
                bound = self.filling.add(test.bound, Hole("bound"))
                self.tests[test] = Test(test.op, self._index(test.index, base=None), bound)
        return tuple(self.tests[test] for test in guard)

    def _located(self, tensor: Node, access: Load | Piece, ways: int) -> tuple[int, Index, Guard]:
        slot = self._slot(tensor)
        address = self._index(self._address(access), slot, self.memory.views[tensor].offset, ways)
        return slot, address, self._guard(access.guard)

    def _load(self, load: Load) -> Scalar:
        if (load.tensor, load.place) in self.resident:
            return self.totals[load.tensor, load.place]
        if load in self.neighbours:
            run, which = self.neighbours[load]
            return Way(Read(*self._located(load.tensor, run[0], len(run)), load.dtype, len(run)), which, load.dtype)
        return Read(*self._located(load.tensor, load, 1), load.dtype, 1)

    def _value(self, root: Scalar) -> Scalar:
        for value in ordered([root], self.values.__contains__):
            match value:
                case Load():
                    made = self._load(value)
                case Apply(op, args, dtype):
                    made = Apply(op, tuple(self.values[arg] for arg in args), dtype)
                case Position(index, dtype):
                    made = Position(self._index(index), dtype)
                case Holds(guard, dtype):
                    made = Holds(self._guard(guard), dtype)
                case Literal(Size() as number, dtype) if not dtype.is_float:
                    made = Literal(self.filling.add(number, Hole("number")), dtype)
                case _:
                    made = value
            self.values[value] = made
            if made not in self.stages:
                self.stages[made] = max((self.stages[self.values[operand]] for operand in value.operands), default=0)
            if value in self.origins:
                self.filling.origins.setdefault(made, self.origins[value])
        return self.values[root]

    def _sweep(self, variables: tuple[Var, ...]) -> Sweep:
        return tuple(dict.fromkeys(dim for var, dim in self.dims.items() if var in variables))

    def _term_of(self, piece: Piece, segment: Segment) -> tuple[Sweep, Scalar]:
        value = self._value(segment.value)
        if piece.reduces or piece.op == "add":
            value = self._converted(value, value.dtype.wide)
        return self._sweep(self.program.row(piece, segment)), value

    def _converted(self, value: Scalar, dtype: DType) -> Scalar:
        made = convert(value, dtype)
        self.stages[made] = self.stages[value]
        return made

    def body(self) -> Body:
        tasks: list[Task] = []
        stores: dict[Piece, Task] = {}
        for member in self.program.members:
            piece = member.piece
            terms = tuple(self._term_of(piece, segment) for segment in piece.segments)
            stage = max(self.stages[value] for _, value in terms)
            dtype = held_as(piece.target)
            if piece.reduces:
                reduced = frozenset(dim for segment in piece.segments for dim in self._sweep(segment.axes))
                task = Task("row", piece.op, terms, None, reduced, stage)
                if member.partials:
                    slot = self._slot(dtype)
                    write = Write(slot, self._index(partial_address(member), slot, None), (), dtype)
                    task = replace(task, kind="column", write=write)
                    self.filling.columns.append(member)
                terms, stage = (((), Total(len(tasks), dtype)),), stage + 1
                self.stages[terms[0][1]] = stage
                tasks.append(task)
                self.filling.targets.append(piece.target)
            if is_resident(self.program, member):
                self.totals[piece.target, piece.place] = self._converted(terms[0][1], dtype)
            if piece in self.stored:
                for lookup in self._address(piece).lookups:
                    stage = max(stage, self.stages[self._value(lookup.value)])
                terms = ((terms[0][0], self._converted(terms[0][1], dtype)),)
                stores[piece] = Task("add" if piece.op == "add" else "store", piece.op, terms, None, frozenset(), stage)
        plain = [(piece, piece.target, piece.guard) for piece in stores if piece.op != "add"]
        runs = {piece: run for run in self._interleavings(list(plain)) for piece in run}
        for piece, task in stores.items():
            if (run := runs.get(piece, [piece]))[0] is piece:
                together = [stores[each] for each in run]  # type: ignore[index]
                write = Write(*self._located(piece.target, piece, len(run)), held_as(piece.target), len(run))
                terms = tuple(each.terms[0] for each in together)
                tasks.append(replace(task, terms=terms, write=write, stage=max(each.stage for each in together)))
                self.filling.targets.append(piece.target)
        finishing = any(member.piece.finishing for member in self.program.members)
        return Body(tuple(dict.fromkeys(self.dims.values())), tuple(tasks), self.program.spread, finishing)
