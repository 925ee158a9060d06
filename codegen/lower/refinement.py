"""Gives common cuts to the pieces of different values that use one tensor, so that they can share its loads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Hashable
from dataclasses import dataclass

from topsc.codegen.lower.indices import Index, Place, Var
from topsc.codegen.lower.memory import Memory
from topsc.codegen.lower.pieces import Cutter, Piece, Segment, changed, major, volume
from topsc.codegen.lower.ranges import Cut, Factor, Ranges, unroll
from topsc.dsl.ir.graph import Node
from topsc.dsl.symbolic.sizes import ONE, ZERO, Size

ROUNDS = 4  # shifted reads, as of x[1:] and x[:-1], would cut each other for ever
STENCIL = 8  # a piece that reads one tensor at more places has no cut that would suit them all
CONTAINERS = 4  # only a tensor's few largest regions are cut, which keeps long lists linear


@dataclass(frozen=True)
class Use:
    piece: Piece
    segment: Segment
    place: Place
    is_stored: bool


def _uses(pieces: list[Piece], memory: Memory, available: Container[Node]) -> list[dict[Hashable, list[Use]]]:
    """For each tensor, its regions with their uses: loads of data, and loads and stores of values not yet made."""
    tensors: dict[Node, dict[Hashable, list[Use]]] = {}
    for piece in pieces:
        for segment in piece.segments:
            data = major(segment.value.loads)
            loads = [load for load in segment.value.loads if load.tensor not in available or load in data]
            reads = Counter(load.tensor for load in loads)
            accesses = [
                (each.tensor, each.place) for each in loads if not each.predicate and reads[each.tensor] <= STENCIL
            ]
            if piece.scatter is None and segment is piece.segments[0]:
                accesses.append((piece.target, piece.place))
            for tensor, place in accesses:
                if all(index.is_affine for index in place):
                    regions = tensors.setdefault(tensor, {})
                    regions.setdefault(memory.region(tensor, place).key, []).append(
                        Use(piece, segment, place, tensor in available)
                    )
    return [regions for regions in tensors.values() if len(regions) > 1]


def _steps(index: Index) -> dict[Size, Var]:
    return {step: var for var, step in index.terms.items() if isinstance(var, Var)}


def _inside(
    outer: Index, inner: Index, ranges: Ranges, is_stored: bool
) -> list[tuple[Var, Size, Size]] | Cut | Factor | None:
    """Where `inner` lies in each of `outer`'s loops, as a start and an extent; or how those loops must change first."""
    facts, mine, theirs = ranges.facts, _steps(outer), _steps(inner)
    if not all(facts.at_most(0, step) for step in (*mine, *theirs)):
        return [] if (outer.offset, list(mine)) == (inner.offset, list(theirs)) else None
    for step in theirs:
        if step not in mine:
            for own, var in mine.items():
                count = ranges.quotient(step, own)
                if count is not None and ranges.quotient(var.extent, count) is not None and count != var.extent:
                    return Factor(var, count)
            return None
    distance, spans = inner.offset - outer.offset, []
    for step in sorted(mine, key=lambda step: (-facts.peek(step), step == 1)):
        var = mine[step]
        if step not in theirs and is_stored:  # one row of the data is not worth a cut, unless there are few
            return unroll(var, var.extent.constant) if var.extent.constant in (2, 3, 4) else None
        start, extent = ranges.floor(distance, step), theirs[step].extent if step in theirs else ONE
        if not (facts.at_most(0, start) and facts.at_most(start + extent, var.extent)):
            return None
        spans.append((var, start, extent))
        distance -= start * step
    return spans if distance == 0 else None


def _demand(outer: Use, inners: list[Place], ranges: Ranges) -> Cut | Factor | None:
    """A change to the loops of `outer` that brings it closer to the regions that lie inside it."""
    points: dict[Var, list[Size]] = {}
    for inner in inners:
        answers = [
            _inside(mine, theirs, ranges, outer.is_stored) for mine, theirs in zip(outer.place, inner, strict=True)
        ]
        if None in answers:
            continue
        for answer in answers:
            if isinstance(answer, Cut | Factor):
                return answer
            for var, start, extent in answer or ():
                points.setdefault(var, []).extend(p for p in (start, start + extent) if p != 0 and p != var.extent)
    facts = ranges.facts
    for var, found in points.items():
        cuts = [ZERO]
        for point in sorted(dict.fromkeys(found), key=facts.peek):
            if facts.at_most(cuts[-1], point):
                cuts.append(point)
        if len(cuts) > 1:
            return Cut(var, tuple((a, b - a) for a, b in zip(cuts, [*cuts[1:], var.extent], strict=True)))
    return None


def refine(pieces: list[Piece], cutter: Cutter, available: Container[Node]) -> list[Piece]:
    memory = cutter.memory
    ranges = Ranges(memory.facts)
    if len({piece.target for piece in pieces}) < 2:
        return pieces
    for _ in range(ROUNDS):
        demands: dict[Piece, tuple[Segment, Cut | Factor]] = {}
        for regions in _uses(pieces, memory, available):

            def size_of(uses: list[Use]) -> int:
                return memory.facts.peek(volume(var for index in uses[0].place for var in index.vars))

            for uses in sorted(regions.values(), key=size_of, reverse=True)[:CONTAINERS]:
                for use in uses:
                    others = [
                        theirs[0].place
                        for theirs in regions.values()
                        if theirs is not uses and any(other.piece.target is not use.piece.target for other in theirs)
                    ]
                    demand = None if use.piece in demands else _demand(use, others, ranges)
                    if demand is not None and cutter.afford(use.piece, demand):
                        demands[use.piece] = use.segment, demand
        if not demands:
            break
        pieces = [
            new
            for piece in pieces
            for new in (cutter.settle(changed(piece, *demands[piece])) if piece in demands else [piece])
        ]
    return pieces
