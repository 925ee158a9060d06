"""Pieces: boxes of loop variables over which a value is one simple expression, found by cutting and factoring loops."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from topsc.codegen.lower.indices import ORIGIN, Index, Place, Predicate, Term, Var, index_of
from topsc.codegen.lower.lowering import Lowering, MustStore, replaced
from topsc.codegen.lower.memory import Memory
from topsc.codegen.lower.ranges import Cut, Factor, unroll
from topsc.codegen.lower.scalars import Literal, Load, Running, Scalar
from topsc.dsl.ir.graph import Node, Permute, Reduce, Reshape, Scan, Scatter, Slice
from topsc.dsl.symbolic.sizes import Size, product
from topsc.dsl.transforms.changes import Change

PENDING = Literal(0, None)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Segment:
    """`node` at `place`, for each point of a piece's axes and of its own. Lowered, that is `value`."""

    axes: tuple[Var, ...]
    node: Node
    place: Place
    value: Scalar = PENDING


@dataclass(frozen=True, eq=False)
class Piece:
    """Gives `target` its element at `place`, for each point of `axes`.

    With a reduction as `op`, the element combines all points of all segments: a reduction over a concat has a segment
    for each part. The others have one segment, with no axes of its own: `store`, and at the places that `scatter`
    looks up, `put` and the atomic `add`. They write through `view`, if there is one, after those of an earlier `turn`.
    `finishing` marks the reductions of partial results, which are small and are never split again.
    """

    target: Node
    op: str
    axes: tuple[Var, ...]
    place: Place
    segments: tuple[Segment, ...]
    predicate: Predicate = ()
    finishing: bool = False
    scatter: Scatter | None = None
    view: Node | None = None
    turn: int = 0

    @property
    def reduces(self) -> bool:
        return self.op not in ("store", "put", "add")

    @cached_property
    def _looked_up(self) -> list[Scalar]:
        return [lookup.value for index in self.place for lookup in index.lookups]

    def loads(self, segment: Segment) -> tuple[Load, ...]:
        return segment.value.loads + tuple(load for value in self._looked_up for load in value.loads)

    @property
    def scans(self) -> set[Running]:
        return {scan for value in (*(each.value for each in self.segments), *self._looked_up) for scan in value.scans}

    @cached_property
    def sources(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(load.tensor for segment in self.segments for load in self.loads(segment)))


def volume(axes: Iterable[Var]) -> Size:
    return product(var.extent for var in axes)


def box(shape: tuple[Size, ...]) -> tuple[list[Var | None], Place]:
    """A variable for each axis that is not a literal 1, and the place that they name."""
    axes = [None if extent == 1 else Var(f"i{axis}", extent) for axis, extent in enumerate(shape)]
    return axes, tuple(ORIGIN if var is None else index_of(var) for var in axes)


def copying(target: Node, node: Node) -> Piece:
    axes, place = box(node.shape)
    return Piece(target, "store", tuple(filter(None, axes)), place, (Segment((), node, place),))


def reducing(node: Reduce, finishing: bool = False) -> Piece:
    axes, place = box(node.x.shape)
    kept = tuple(var for axis, var in enumerate(axes) if var and axis not in node.axes)
    gone = tuple(var for axis, var in enumerate(axes) if var and axis in node.axes)
    result = tuple(ORIGIN if axis in node.axes else index for axis, index in enumerate(place))
    return Piece(node, node.op, kept, result, (Segment(gone, node.x, place),), finishing=finishing)


def scattering(node: Scatter) -> Piece:
    return replace(copying(node, node.x), op="add", scatter=node, turn=1)


def changing(target: Node, change: Change) -> Piece:
    view = change.view if isinstance(change.view, Slice | Reshape | Permute) else None
    if not (change.is_indexed and isinstance(change.value, Scatter)):
        return replace(copying(target, change.value), view=view, turn=change.turn)
    return replace(copying(target, change.value.x), op="put", scatter=change.value, view=view, turn=change.turn)


def _moved(place: Place, mapping: Mapping[Var, Index]) -> Place:
    return tuple(index.substitute(mapping) if index.is_affine else index for index in place)


def _changes(demand: Cut | Factor) -> list[tuple[tuple[Var, ...], Index]]:
    """For each box that a demand leaves, the variables that replace the old one, and the old one in terms of them."""

    def fresh(name: str, extent: Size) -> tuple[tuple[Var, ...], Index]:
        return ((), ORIGIN) if extent == 1 else ((Var(name, extent),), index_of(Var(name, extent)))

    var = demand.var
    if isinstance(demand, Factor):
        outer, high = fresh(f"{var.name}.0", var.extent.exactdiv(demand.inner))
        inner, low = fresh(f"{var.name}.1", demand.inner)
        return [(outer + inner, high * demand.inner + low)]
    return [(axes, index + start) for start, extent in demand.spans for axes, index in [fresh(var.name, extent)]]


def _spliced(axes: tuple[Var, ...], var: Var, new: tuple[Var, ...]) -> tuple[Var, ...]:
    return tuple(each for old in axes for each in (new if old is var else (old,)))


def _change_segment(segment: Segment, var: Var, axes: tuple[Var, ...], index: Index) -> Segment:
    return Segment(_spliced(segment.axes, var, axes), segment.node, _moved(segment.place, {var: index}))


def changed(piece: Piece, segment: Segment, demand: Cut | Factor) -> list[Piece]:
    """What a piece becomes when a loop of its own, or of that segment, is cut or factored. They are not yet lowered."""
    var = demand.var
    if var in piece.axes:
        return [
            replace(
                piece,
                axes=_spliced(piece.axes, var, axes),
                place=_moved(piece.place, {var: index}),
                segments=tuple(_change_segment(each, var, axes, index) for each in piece.segments),
            )
            for axes, index in _changes(demand)
        ]
    parts = [_change_segment(segment, var, axes, index) for axes, index in _changes(demand)]
    return [
        replace(piece, segments=tuple(new for old in piece.segments for new in (parts if old is segment else [old])))
    ]


class Cutter:
    """Cuts pieces until their expressions are as plain as cuts can make them, or a value's budget is spent.

    It cuts no axis of the values in `uncut`, and, if there are `scans`, no loop that one runs along.
    """

    def __init__(self, lowering: Lowering, memory: Memory, budget: int, uncut: Container[Node], scans: bool) -> None:
        self.uncut, self.scans = uncut, scans
        self.lowering = lowering
        self.memory = memory
        self.budget = budget
        self._spent: dict[Node, int] = {}

    def afford(self, piece: Piece, demand: Cut | Factor) -> bool:
        """Charges a demand to its value's budget, if that holds it."""
        if (piece.target in self.uncut and demand.var in piece.axes) or self._is_scanned(piece, demand.var):
            return False
        more = len(demand.spans) - 1 if isinstance(demand, Cut) else 0
        cost = max(1, more * (len(piece.segments) if demand.var in piece.axes else 1))
        spent = self._spent.get(piece.target, 0) + cost
        if spent < self.budget:
            self._spent[piece.target] = spent
        return spent < self.budget

    def _is_scanned(self, piece: Piece, var: Var) -> bool:
        if isinstance(piece.target, Scan) and var in piece.place[piece.target.axis].vars:
            return True
        for segment in piece.segments if self.scans else ():
            with suppress(MustStore):  # the cut may be what a scan needs
                lowered = self._finish(piece, [self._lower(piece, segment, demanding=False)])
                if any(var in scan.along.vars for scan in lowered.scans):
                    return True
        return False

    def settle(self, pieces: Iterable[Piece]) -> list[Piece]:
        done, work = [], list(pieces)[::-1]
        while work:
            piece = work.pop()
            lowered: list[Segment] = []
            waiting = list(piece.segments)[::-1]
            while waiting:
                segment = waiting.pop()
                try:
                    lowered.append(self._lower(piece, segment, demanding=True))
                except (Cut, Factor) as demand:
                    if not self.afford(piece, demand):
                        lowered.append(self._lower(piece, segment, demanding=False))
                    elif demand.var in piece.axes:
                        whole = replace(piece, segments=(*lowered, segment, *reversed(waiting)))
                        work += changed(whole, segment, demand)[::-1]
                        break
                    else:
                        waiting += changed(replace(piece, segments=(segment,)), segment, demand)[0].segments[::-1]
            else:
                done.append(self._finish(piece, lowered))
        return done

    def renamed(self, piece: Piece, names: Mapping[Var, Var]) -> Piece:
        mapping = {old: index_of(new) for old, new in names.items() if old is not new}
        if not mapping:
            return piece

        def swap(axes: tuple[Var, ...]) -> tuple[Var, ...]:
            return tuple(names.get(var, var) for var in axes)

        piece = replace(piece, axes=swap(piece.axes), place=_moved(piece.place, mapping))
        segments = (Segment(swap(s.axes), s.node, _moved(s.place, mapping)) for s in piece.segments)
        return self._finish(piece, [self._lower(piece, segment, demanding=False) for segment in segments])

    def _lower(self, piece: Piece, segment: Segment, demanding: bool) -> Segment:
        if segment.value is not PENDING:
            return segment
        piece = self._located(piece, segment.place, demanding)
        value = self.lowering.lower(segment.node, segment.place, demanding, inside=segment.node is piece.target)
        # Indices were simplified as if no loop were empty, and a load is made outside the loops that it does not use.
        skipped = (var for var in piece.axes + segment.axes if any(var not in load.vars for load in value.loads))
        if any(self.memory.facts.at_most(var.extent, 0) for var in skipped):
            value = Literal(0, value.dtype.wide)
        if demanding:
            self._demand_interleaving(piece, segment, value)
        return replace(segment, value=value)

    def _finish(self, piece: Piece, segments: list[Segment]) -> Piece:
        return replace(self._located(piece, segments[0].place, False), segments=tuple(segments))

    def _located(self, piece: Piece, place: Place, demanding: bool) -> Piece:
        """The piece with the place in its target of the element that is at `place` in its node."""
        if piece.scatter is None and piece.view is None:
            return piece
        predicate: Predicate = ()
        if node := piece.scatter:
            position = self.lowering.lower(node.index, place, demanding)
            index, predicate = self.lowering.lookup(position, node.extent, (), node.optional or piece.op == "put")
            place = replaced(place, node.axis, index)
        if piece.view:
            place = self.lowering.through(piece.view, place, demanding)
        return replace(piece, place=place, predicate=predicate)

    def _demand_interleaving(self, piece: Piece, segment: Segment, value: Scalar) -> None:
        """Unrolls a loop of 2 or 4 into an interleaving, if tensors part ways at it or just outside it."""
        for var in piece.axes + segment.axes:
            if self.memory.facts.peek(var.extent) not in (2, 4) or len(piece.axes + segment.axes) == 1:
                continue
            if piece.reduces and var in piece.axes and var.extent.constant is None:
                continue  # what reads the reduction could not be cut to match
            addresses = [self.memory.address(load.tensor, load.place) for load in major(value.loads)]
            if piece.op == "store":
                addresses.append(self.memory.address(piece.target, piece.place))
            innermost = {self._is_innermost(var, address) for address in addresses}
            next_ones = {self._next_outer(var, address) for address in addresses}
            parting = len(innermost) > 1 or (innermost == {True} and len(next_ones) > 1 and None not in next_ones)
            if parting and (interleave := self.memory.interleave(var.extent)):
                raise unroll(var, interleave)

    def _next_outer(self, var: Var, address: Index) -> Term | None:
        """The loop that goes on in memory where this one ends."""
        return next((term for term, step in address.terms.items() if step == address.step(var) * var.extent), None)

    def _is_innermost(self, var: Var, address: Index) -> bool:
        """Whether a loop walks neighbours, or the pairs that an unrolled loop of 2 has left."""
        step, peek = address.step(var), self.memory.facts.peek
        return step == 1 or (peek(step) == peek(var.extent) == 2 and 1 not in address.terms.values())


def major(loads: tuple[Load, ...]) -> list[Load]:
    """The loads that vary with everything that any load varies with: the data, as against weights and statistics."""
    everything = frozenset[Var]().union(*(load.vars for load in loads))
    return [load for load in loads if load.vars == everything]
