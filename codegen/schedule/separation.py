"""Splits a loop nest into a body and its arguments."""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping
from dataclasses import replace
from functools import cache

from topsc.codegen.lower.indices import (
    Choice,
    Div,
    Index,
    IndexTest,
    Lookup,
    Mod,
    Place,
    Predicate,
    Probe,
    Term,
    Var,
    index_of,
    weighted,
)
from topsc.codegen.lower.lowering import Element, held_as
from topsc.codegen.lower.memory import Memory
from topsc.codegen.lower.pieces import Piece, Segment, major
from topsc.codegen.lower.ranges import row_major
from topsc.codegen.lower.scalars import (
    Apply,
    Holds,
    Literal,
    Load,
    Position,
    Probing,
    Running,
    Scalar,
    convert,
    ordered,
)
from topsc.codegen.schedule.bodies import Body, Dim, Folded, Phase, Read, Sweep, Task, Total, Write
from topsc.codegen.schedule.dims import arrange
from topsc.codegen.schedule.fusion import LoopNest, Member, Workspace, is_resident
from topsc.codegen.schedule.ir import Arguments, SizeRole
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Node
from topsc.dsl.symbolic.sizes import ZERO, Size, product, size, symbol


@cache
def _parameter(number: int) -> Size:
    return symbol(f"size{number}")


def partial_address(member: Member) -> Index:
    """Where a column's element lies within one set of partial results."""
    assert member.partials
    kept = [member.piece.axes[at] for at in member.partials.order]
    return weighted(zip(map(index_of, kept), row_major(tuple(var.extent for var in kept)), strict=True))


def separate(
    nest: LoopNest,
    memory: Memory,
    written: Container[Node],
    updated: Container[Node],
    elements: Mapping[Scalar, Element],
) -> tuple[Body, Arguments]:
    """`written` has the intermediate values that later launches read, and `updated` the results in inputs' memory."""
    separator = _Separator(nest, memory, written, elements)
    return separator.body(updated), separator.arguments()


class _Separator:
    def __init__(
        self, nest: LoopNest, memory: Memory, written: Container[Node], elements: Mapping[Scalar, Element]
    ) -> None:
        self.nest, self.memory, self.elements = nest, memory, elements
        self.sizes: dict[Size, Size] = {}
        self.roles: dict[Size, SizeRole] = {}
        self.merged: dict[Var, list[Var]] = {}
        self.own_elements: dict[Scalar, Element] = {}
        self.columns: list[Member] = []
        self.pieces: list[Piece] = []
        self.resident = {(m.piece.target, m.piece.place) for m in nest.members if is_resident(nest, m)}
        self.stored = [m.piece for m in nest.members if not m.partials and m.piece.target in written]
        self.values: dict[Scalar, Scalar] = {}
        self.totals: dict[tuple[Node, Place], Scalar] = {}
        self.stages: dict[Scalar, int] = {}
        self.indices: dict[Hashable, Index] = {}
        self.tests: dict[IndexTest, IndexTest] = {}
        self.terms: dict[Term, Term] = {}
        self.slots: dict[Node | Workspace, int] = {}
        self._arrange()

    def _address(self, access: Load | Piece) -> Index:
        return self.memory.address(access.tensor if isinstance(access, Load) else access.target, access.place)

    def _arrange(self) -> None:
        nest = self.nest
        work = [(member.piece, segment) for member in nest.members for segment in member.piece.segments]
        roots = [segment.value for _, segment in work]
        roots += [lookup.value for piece in self.stored for lookup in self._address(piece).lookups]
        indices = [self._address(piece) for piece in self.stored]
        indices += [index_of(var) for var in nest.folded]
        indices += [partial_address(member) for member in nest.members if member.partials]
        self.loads: list[Load] = []
        for value in ordered(roots):
            if not isinstance(value, Load):
                indices += value.indices
            elif (value.tensor, value.place) not in self.resident:
                self.loads.append(value)
                indices += [self._address(value), *(test.index for test in value.predicate)]

        has_rows = any(piece.reduces and nest.row(piece, segment) for piece, segment in work)
        has_rows |= any(load.vars > set(nest.outer) for load in self.loads)
        data: list[Index] = []
        for piece, segment in work:
            if (nest.row(piece, segment) or not has_rows) and not (nest.spread and piece.finishing):
                loads = [load for load in major(segment.value.loads) if load in self.loads]
                needed = set(nest.outer).union(segment.axes)
                data += [self._address(load) for load in loads if load.vars >= needed]
                data += [self._address(piece)] if not piece.reduces and piece in self.stored else []
        data = [address for address in data if nest.folded <= address.vars]
        minor = [address for address in map(self._address, self.loads) if address not in data]
        walked = list(dict.fromkeys(inner for index in indices for inner in index.walk()))
        scanned = {
            var for member in nest.members for scan in member.piece.scans for var in scan.along.vars
        } | nest.folded
        self.loops = loops = arrange(nest, self.memory, walked, list(dict.fromkeys(data)), minor, scanned)

        self.dims: dict[Var, Dim] = {}
        for group in loops.dims:
            own = []
            for var in group:
                name = Var(f"v{len(self.terms)}", _parameter(len(self.sizes)))
                self._sized(loops.extents[var], SizeRole("count", var=name))
                self.terms[var], self.merged[name] = name, loops.merged[var]
                own.append(name)
            extent = own[0].extent
            if len(own) > 1:
                extent = self._sized(product(loops.extents[var] for var in group), SizeRole("rows"))
            dim = Dim(tuple(own), extent, group[0] in nest.outer, group[0] in loops.lanes)
            self.dims |= dict.fromkeys(group, dim)
        self.rank = {var: at for at, var in enumerate(self.terms)}
        self.neighbours = {
            load: (run, which)
            for run in self._interleavings([(load, load.tensor, load.predicate) for load in self.loads])
            for which, load in enumerate(run)
        }

    def _interleavings(self, accesses: list[tuple[Load | Piece, Node, Predicate]]) -> list[list[Load | Piece]]:
        """Runs of accesses that together cover a lane, each taking every second or fourth element."""
        alike: dict[Hashable, dict[Size, Load | Piece]] = {}
        for access, tensor, predicate in accesses:
            address = self._address(access)
            alike.setdefault((tensor, Index(address.terms), predicate), {})[address.offset] = access
        runs = []
        for offsets in alike.values():
            first = next(iter(offsets.values()))
            address = self._address(first)
            lane = self.memory.lane(address, self.loops.lanes) if len(offsets) > 1 else None
            interleave = self.memory.interleave(address.step(lane)) if lane else None
            inside = [inner for term in address.terms for inner in term.indices] + [t.index for t in first.predicate]
            if not (lane and interleave) or address.lookups or any(lane in index.vars for index in inside):
                continue
            offsets = {self.memory.pinned(offset, address.step(lane)): each for offset, each in offsets.items()}
            for offset in sorted(offsets, key=lambda offset: dict(offset.terms).get((), 0)):
                if all(offset + way in offsets for way in range(interleave)):
                    runs.append([offsets.pop(offset + way) for way in range(interleave)])
        return runs

    def _slot(self, tensor: Node | Workspace) -> int:
        return self.slots.setdefault(tensor, len(self.slots))

    def _sized(self, value: Size, role: SizeRole) -> Size:
        parameter = _parameter(len(self.sizes))
        self.sizes[parameter], self.roles[parameter] = value, role
        return parameter

    def _size(self, value: Size) -> Size:
        return self._sized(value, SizeRole("size"))

    def _term(self, term: Term) -> Term:
        if term not in self.terms:
            match term:
                case Div(x, by) | Mod(x, by):
                    made: Term = type(term)(self._index(x), self._size(by))
                case Choice(test, then, otherwise):
                    made = Choice(self._predicate((test,))[0], self._index(then), self._index(otherwise), ZERO)
                case Lookup(value, extent, predicate, optional):
                    own = self._value(value), self._size(extent), self._predicate(predicate), optional
                    made = Probe(*own, term.level) if isinstance(term, Probe) else Lookup(*own)
            self.terms[term] = made
        return self.terms[term]

    def _index(self, index: Index, slot: int | None = None, base: Size | None = ZERO, interleave: int = 1) -> Index:
        """`base` is added to the offset; None says that there is none."""
        if (key := (index, slot, base is None, interleave)) not in self.indices:
            terms: dict[Term, Size] = {}
            for term in sorted(index.terms, key=lambda term: self.rank.get(term, -1)):
                if isinstance(term, Var) and term not in self.dims:  # merged into its inner neighbour
                    continue
                own, step = self._term(term), index.terms[term]
                if interleave > 1 and term in self.loops.lanes and self.memory.interleave(step) == interleave:
                    step = size(interleave)
                elif step.constant not in (1, -1):
                    meaning = (
                        SizeRole("size")
                        if slot is None
                        else SizeRole("stride", slot, own if isinstance(own, Var) else None)
                    )
                    step = self._sized(step, meaning)
                terms[own] = step
            offset = ZERO if base is None else self._sized(index.offset + base, SizeRole("offset", slot))
            self.indices[key] = Index(terms, offset)
        return self.indices[key]

    def _predicate(self, predicate: Predicate) -> Predicate:
        for test in predicate:
            if test not in self.tests:
                bound = self._sized(test.bound, SizeRole("bound"))
                self.tests[test] = IndexTest(test.op, self._index(test.index, base=None), bound)
        return tuple(self.tests[test] for test in predicate)

    def _located(self, tensor: Node, access: Load | Piece, interleave: int) -> tuple[int, Index, Predicate]:
        slot = self._slot(tensor)
        address = self._index(self._address(access), slot, self.memory.views[tensor].offset, interleave)
        return slot, address, self._predicate(access.predicate)

    def _load(self, load: Load) -> Scalar:
        if (load.tensor, load.place) in self.resident:
            return self.totals[load.tensor, load.place]
        if load in self.neighbours:
            run, which = self.neighbours[load]
            return Phase(Read(*self._located(load.tensor, run[0], len(run)), load.dtype, len(run)), which, load.dtype)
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
                case Running(x, along, reverse, dtype):
                    made = Running(self.values[x], self._index(along, base=None), reverse, dtype)
                case Probing(probe, entry, stop, dtype):
                    made = Probing(self._index(probe, base=None), self.values[entry], stop and self.values[stop], dtype)
                case Holds(predicate, dtype):
                    made = Holds(self._predicate(predicate), dtype)
                case Literal(Size() as number, dtype) if not dtype.is_float:
                    made = Literal(self._sized(number, SizeRole("number")), dtype)
                case _:
                    made = value
            self.values[value] = made
            if made not in self.stages:
                self.stages[made] = max((self.stages[self.values[operand]] for operand in value.operands), default=0)
            if value in self.elements:
                self.own_elements.setdefault(made, self.elements[value])
        return self.values[root]

    def _sweep(self, variables: tuple[Var, ...]) -> Sweep:
        return tuple(dict.fromkeys(dim for var, dim in self.dims.items() if var in variables))

    def _term_of(self, piece: Piece, segment: Segment) -> tuple[Sweep, Scalar]:
        value = self._value(segment.value)
        if piece.reduces or piece.op == "add":
            value = self._converted(value, value.dtype.wide)
        return self._sweep(self.nest.row(piece, segment)), value

    def _converted(self, value: Scalar, dtype: DType) -> Scalar:
        made = convert(value, dtype)
        self.stages[made] = self.stages[value]
        return made

    def body(self, updated: Container[Node]) -> Body:
        tasks: list[Task] = []
        stores: dict[Piece, Task] = {}
        for member in self.nest.members:
            piece = member.piece
            terms = tuple(self._term_of(piece, segment) for segment in piece.segments)
            stage = max(self.stages[value] for _, value in terms)
            dtype = held_as(piece.target)
            if member.folds:
                along = self._index(index_of(piece.segments[0].axes[0]), base=None)
                kept = self._sweep(tuple(var for var in piece.axes if var not in self.nest.outer))
                terms = ((kept, Folded(piece.op, terms[0][1], along, dtype)),)
                self.stages[terms[0][1]] = stage
            elif piece.reduces:
                reduced = frozenset(dim for segment in piece.segments for dim in self._sweep(segment.axes))
                task = Task("row", piece.op, terms, None, reduced, stage, count=getattr(piece.target, "count", 0))
                if member.partials:
                    slot = self._slot(member.partials.home)
                    write = Write(slot, self._index(partial_address(member), slot, None), (), dtype)
                    task = replace(task, kind="column", write=write)
                    self.columns.append(member)
                terms, stage = (((), Total(len(tasks), dtype)),), stage + 1
                self.stages[terms[0][1]] = stage
                tasks.append(task)
                self.pieces.append(piece)
            if is_resident(self.nest, member):
                self.totals[piece.target, piece.place] = self._converted(terms[0][1], dtype)
            if piece in self.stored:
                for lookup in self._address(piece).lookups:
                    stage = max(stage, self.stages[self._value(lookup.value)])
                terms = ((terms[0][0], self._converted(terms[0][1], dtype)),)
                stores[piece] = Task("add" if piece.op == "add" else "store", piece.op, terms, None, frozenset(), stage)
        last = max(task.stage for task in (*tasks, *stores.values()))
        stores |= {
            piece: replace(task, stage=last, in_place=True) for piece, task in stores.items() if piece.target in updated
        }
        plain = [(piece, piece.target, piece.predicate) for piece in stores if piece.op == "store"]
        runs = {piece: run for run in self._interleavings(list(plain)) for piece in run}
        for piece, task in stores.items():
            if (run := runs.get(piece, [piece]))[0] is piece:
                together = [stores[each] for each in run]  # type: ignore[index]
                write = Write(*self._located(piece.target, piece, len(run)), held_as(piece.target), len(run))
                terms = tuple(each.terms[0] for each in together)
                tasks.append(replace(task, terms=terms, write=write, stage=max(each.stage for each in together)))
                self.pieces.append(piece)
        finishing = any(member.piece.finishing for member in self.nest.members)
        return Body(tuple(dict.fromkeys(self.dims.values())), tuple(tasks), self.nest.spread, finishing)

    def arguments(self) -> Arguments:
        """Once the body is made."""
        named = self.roles, self.merged, self.own_elements, tuple(self.pieces)
        return Arguments(tuple(self.nest.members), self.sizes, tuple(self.slots), tuple(self.columns), *named)
