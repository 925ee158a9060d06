"""Stores into an input: their pieces, and whether a launch could make one before the old value has been read.

A store that is not safe waits for a later launch. If it never would be, its values are staged in scratch first.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from topsc.codegen.lower.indices import Index, Lookup, Place, Var
from topsc.codegen.lower.pieces import Piece, changing, copying
from topsc.codegen.lower.ranges import Ranges
from topsc.codegen.lower.scalars import Load
from topsc.codegen.schedule.fusion import LoopNest, Member
from topsc.dsl.ir.graph import Broadcast, Graph, Input, Node, Put, Take, topological
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import Size
from topsc.dsl.transforms.changes import Change

Naming = tuple[Node, int, Size]
"""An index, with the axis that it looks along and that axis's extent."""


@dataclass(eq=False)
class MustStage(Exception):
    """No order of launches lets these inputs be written from their new values' own expressions."""

    inputs: set[Input]


def puts_that_are_read(graph: Graph, old: Input, last: Node) -> list[Put]:
    """Of a chain of puts that leads from an input to its last value, those before the last that others read too."""
    chain: list[Put] = []
    while isinstance(last, Put):
        chain.append(last)
        last = last.base
    if last is not old or len(chain) < 2:
        return []
    readers = Counter(x for node in graph.nodes() for x in node.operands)
    readers.update(output.node for output in graph.outputs)
    return [put for put in chain[:0:-1] if readers[put] > 1]


def distinct_indices(graph: Graph) -> set[Naming]:
    """The indices that some take has promised to name no element twice."""
    return {(x.index, x.axis, x.x.shape[x.axis]) for x in graph.nodes() if isinstance(x, Take) and x.unique}


def staged(target: Node, changes: list[Change], updated: Iterable[Node]) -> Iterator[Piece]:
    """The pieces of these changes, which read nothing that is updated, and before each those that stage its values."""
    name, updated = getattr(target, "name", "").partition(":")[2], set(updated)
    copies: dict[Node, Input] = {}

    def copy(node: Node) -> Node:
        if updated.isdisjoint(topological([node])):
            return node
        if isinstance(node, Broadcast):
            return Broadcast(copy(node.x), node.shape)
        return copies.setdefault(node, Input(f"{name}:{len(copies)}", node.shape, node.dtype))

    safe = [
        replace(each, value=each.value.with_operands(copy) if each.is_indexed else copy(each.value)) for each in changes
    ]
    yield from (copying(tensor, node) for node, tensor in copies.items())
    yield from (changing(target, change) for change in safe)


def is_idle(piece: Piece, tensor: Input) -> bool:
    """Whether it would store what is there."""
    value = piece.segments[0].value
    return piece.op == "store" and isinstance(value, Load) and (value.tensor, value.place) == (tensor, piece.place)


def unsafe(
    nests: list[LoopNest],
    waiting: Iterable[Piece],
    updated: Mapping[Node, Input],
    distinct: Container[Naming],
    facts: Facts,
) -> set[Node]:
    """The targets that this launch must not write. `updated` has the input whose memory each has."""
    reads: dict[Node, list[tuple[LoopNest | None, Member, Load]]] = {tensor: [] for tensor in updated.values()}
    placed = [(nest, member) for nest in nests for member in nest.members] if updated else []
    for home, reader in [*placed, *((None, Member(piece)) for piece in waiting)] if placed else ():
        for load in dict.fromkeys(load for each in reader.piece.segments for load in reader.piece.loads(each)):
            if load.tensor in reads:
                reads[load.tensor].append((home, reader, load))
    ranges = Ranges(facts)
    return {
        store.target
        for nest, member in placed
        if (store := member.piece).target in updated
        for home, reader, load in reads[updated[store.target]]
        if not (home is nest and _comes_first(nest, reader, load, store, distinct))
        if not any(_are_apart(a, b, ranges) for a, b in zip(load.place, store.place, strict=True))
    }


def _comes_first(nest: LoopNest, reader: Member, load: Load, store: Piece, distinct: Container[Naming]) -> bool:
    """Whether only the program that makes the load writes there, and afterwards.

    Such stores are made in a body's last stage, after the loads of their own sweep and those of no sweep.
    """
    if load.probes or reader.folds:
        return False
    if any(index.lookups for index in store.place):
        is_distinct = (put := store.scatter) is not None and (put.index, put.axis, put.extent) in distinct
        return is_distinct and not nest.spread and [*map(_named, load.place)] == [*map(_named, store.place)]
    if nest.spread:
        is_alike = not reader.piece.reduces and set(reader.piece.axes) == set(store.axes) != set(nest.outer)
        return is_alike and load.place == store.place
    if load.place == store.place:
        return True
    is_early = load.vars <= set(nest.outer) or (reader.piece.reduces and not reader.partials)
    return is_early and _common(load.place, store.place) >= set(nest.outer)


def _named(index: Index) -> object:
    """What an index is where it is in range, however it is checked."""
    terms = {(term.value if isinstance(term, Lookup) else term): step for term, step in index.terms.items()}
    return index.offset, terms


def _common(a: Place, b: Place) -> set[Var]:
    """The variables that must be equal at two places, for them to be one element."""
    return {var for mine, theirs in zip(a, b, strict=True) if mine == theirs and mine.is_affine for var in mine.vars}


def _are_apart(a: Index, b: Index, ranges: Ranges) -> bool:
    """Whether two indices are never equal, at any values of their variables."""
    if a == b:
        return False
    steps = [step.constant or 1 for index in (a, b) for step in index.terms.values()]
    if (distance := (a.offset - b.offset).constant) is not None and distance % (math.gcd(*steps) or 1):
        return True
    mine, theirs = ranges.bounds(a), ranges.bounds(b)
    at_most = ranges.facts.at_most
    return bool(mine and theirs and (at_most(mine[1], theirs[0]) or at_most(theirs[1], mine[0])))
