"""Checks a schedule against the numbers of one call. It records no guard, and the tests run it on every schedule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise

from topsc.codegen.analysis.census import Census, Visit
from topsc.codegen.lower.buffers import Buffer, address_name
from topsc.codegen.lower.pieces import Piece
from topsc.codegen.lower.scalars import ordered
from topsc.codegen.schedule.bodies import Total
from topsc.codegen.schedule.ir import STATES, Arguments, Group, Schedule, Step
from topsc.dsl.ir.graph import Node
from topsc.dsl.symbolic.sizes import Values, product

Faults = Iterator[str]

_MOST_LISTED = 1 << 14  # elements, up to which those that are stored are listed, and not only counted


class BadSchedule(AssertionError):
    """A fault of the compiler."""


def verify(schedule: Schedule, values: Values) -> None:
    census = Census(values)
    for rule in RULES:
        for fault in rule(schedule, census):
            raise BadSchedule(f"{schedule.name}: {rule.__name__.replace('_', ' ')}, but {fault}")


def _groups(schedule: Schedule) -> Iterator[Group]:
    return (group for step in schedule.steps for group in step.groups)


def _uses(step: Step) -> Iterator[Arguments]:
    return (use for group in step.groups for use in group.uses)


def _stores(step: Step) -> Iterator[Piece]:
    members = (member for use in _uses(step) for member in use.members)
    return (member.piece for member in members if not member.partials and member.piece.target in step.written)


def loads_follow_their_stores(schedule: Schedule, census: Census) -> Faults:
    """A load reads an input, what an earlier step stored, or what its own loop nest has made by then."""
    filled = set(schedule.placement.inputs)
    for step in schedule.steps:
        yield from (f"{view.base.name} is read first" for view in step.fetched.values() if view.base not in filled)
        for use in _uses(step):
            made: set[Node] = set()
            for member in use.members:
                missing = (x for x in member.piece.sources if x not in step.fetched and x not in made)
                yield from (f"nothing has made {x}" for x in missing)
                made.update(() if member.partials else [member.piece.target])
        filled.update(view.base for view in (*step.written.values(), *step.partials.values()))


def stores_cover_each_tensor_once(schedule: Schedule, census: Census) -> Faults:
    """Of a value that only later steps read, the parts that none reads may be left out, as may those of an input."""
    results = {each for each in schedule.placement.results if isinstance(each, Buffer)} - set(schedule.placement.inputs)
    pieces: dict[Buffer, list[Piece]] = {buffer: [] for buffer in results}
    for step in schedule.steps:
        for piece in _stores(step):
            is_first = piece.op == "store" or (piece.op == "put" and not piece.turn)
            buffer = step.written[piece.target].base
            is_counted = is_first and (piece.op == "store" or buffer not in schedule.placement.inputs)
            pieces.setdefault(buffer, []).extend([piece] * is_counted)
    for buffer, own in pieces.items():
        whole, stored = census.number(product(buffer.shape)), sum(census.volume(piece.axes) for piece in own)
        if stored > whole or (stored < whole and buffer in results):
            yield f"{stored} elements are stored in the {whole} of {buffer.name}"
        if len(own) > 1 and 0 < whole <= _MOST_LISTED:
            visits = [Visit(piece.place, ()) for piece in own if census.volume(piece.axes)]
            is_known = all(piece.op == "store" for piece in own)
            if is_known and census.distinct(own[0].target, buffer.shape, visits) < stored:
                yield f"some elements of {buffer.name} are stored twice"


def atomic_adds_follow_their_zeros(schedule: Schedule, census: Census) -> Faults:
    filled: Counter[Node] = Counter()
    for step in schedule.steps:
        for piece in _stores(step):
            if piece.op == "add" and filled[piece.target] != census.number(product(piece.target.shape)):
                yield f"{step.written[piece.target].base.name} is not filled by then"
        for piece in _stores(step):
            filled[piece.target] += census.volume(piece.axes) * (piece.op != "add")


def partial_results_lie_apart(schedule: Schedule, census: Census) -> Faults:
    for step in schedule.steps:
        spans: dict[Buffer, list[tuple[int, int]]] = {}
        for group in step.groups:
            for number, place in group.slices.items():
                task = group.body.tasks[number]
                assert task.write
                for use, buffer in zip(group.uses, group.buffers[task.write.slot], strict=True):
                    start, pitch, width = (census.number(use.value(x)) for x in (place.start, place.pitch, place.width))
                    if pitch < width * len(STATES.get(task.op, "1")):
                        yield f"the splits in {buffer.name} run into each other"
                    if length := pitch * census.number(use.splits(group.tiling, task)):
                        spans.setdefault(buffer, []).append((start, start + length))
        for buffer, own in spans.items():
            edges = [(0, 0), *sorted(own), (census.number(buffer.shape[0]), 0)]
            if any(end > start for (_, end), (start, _) in pairwise(edges)):
                yield f"slices of {buffer.name} overlap, or pass its end"


def blocks_suit_their_dims(schedule: Schedule, census: Census) -> Faults:
    for group in _groups(schedule):
        tiling = group.tiling
        for dim in group.body.dims:
            block = tiling.capacity(dim)
            if tiling.blocks[dim].bit_count() != 1:
                yield f"{tiling.blocks[dim]} is no power of two"
            for extent in map(census.number, dict.fromkeys(group.values(dim.extent))):
                if dim in tiling.one_block and extent > block:
                    yield f"{extent} elements do not fit in one block of {block}"
                if dim in group.body.scanned and (dim not in tiling.one_block or tiling.chunks > 1):
                    yield f"a scan of {extent} elements is not in one block"
                if extent < block - tiling.blocks[dim]:
                    yield f"{extent} elements end before the last chunk, and only that has a mask"
                if dim in tiling.unmasked and (extent != block if dim in tiling.one_block else extent % block):
                    yield f"{extent} elements in blocks of {block} need a mask"


def alignment_is_true(schedule: Schedule, census: Census) -> Faults:
    for group in _groups(schedule):
        for parameter, multiple in group.alignment.multiples.items():
            odd = (size for size in dict.fromkeys(group.values(parameter)) if census.number(size) % multiple)
            yield from (f"{size} is no multiple of {multiple}" for size in odd)
        given = (buffer for slot in group.alignment.slots for buffer in group.buffers[slot] if buffer.given)
        yield from (f"{buffer.name} is not aligned" for buffer in given if census.values[address_name(buffer.name)])


def totals_come_from_earlier_stages(schedule: Schedule, census: Census) -> Faults:
    for group in _groups(schedule):
        tasks = group.body.tasks
        for task in tasks:
            for value in ordered(value for _, value in task.terms):
                if isinstance(value, Total) and tasks[value.task].stage >= task.stage:
                    yield f"stage {task.stage} uses one of stage {tasks[value.task].stage}"


def offsets_fit_their_integers(schedule: Schedule, census: Census) -> Faults:
    for buffer in () if schedule.wide else (*schedule.placement.inputs, *schedule.placement.results, *schedule.scratch):
        axes = zip(map(census.number, buffer.shape), map(census.number, buffer.strides), strict=True)
        if isinstance(buffer, Buffer) and sum((extent - 1) * stride for extent, stride in axes) >= 2**31:
            yield f"{buffer.name} needs 64 bits"


RULES: list[Callable[[Schedule, Census], Faults]] = [
    loads_follow_their_stores,
    stores_cover_each_tensor_once,
    atomic_adds_follow_their_zeros,
    partial_results_lie_apart,
    blocks_suit_their_dims,
    alignment_is_true,
    totals_come_from_earlier_stages,
    offsets_fit_their_integers,
]
