"""Estimates what a step asks of the chip, beyond its counts: the traffic to DRAM, its limit, and what is poor in it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from topsc.codegen.analysis.census import Census
from topsc.codegen.analysis.traffic import Cost, visits_of
from topsc.codegen.cost import model
from topsc.codegen.cost.target import Target
from topsc.codegen.lower.lowering import held_as
from topsc.codegen.lower.scalars import ordered
from topsc.codegen.schedule.bodies import Read
from topsc.codegen.schedule.ir import Arguments, Group, Step
from topsc.dsl.ir.graph import Node
from topsc.dsl.symbolic.sizes import Values, total
from topsc.grammar.source import Span

_NOTABLE = 1.1  # times the distinct bytes
_STEEP = 32  # points of the loops for each byte


@dataclass(frozen=True)
class Concern:
    text: str
    span: Span | None


@dataclass(frozen=True)
class Estimate:
    """`limit` is what the launch should wait for most: `memory`, `arithmetic`, `too few programs` or `the launch`."""

    dram_bytes: int
    limit: str
    concerns: tuple[Concern, ...]


def estimate(step: Step, cost: Cost, values: Values, target: Target) -> Estimate:
    census, distinct = Census(values), cost.bytes_read + cost.bytes_written
    again = [*_second_sweeps(step, census, target), *_second_readers(step, census, target)]
    dram = distinct + sum(count for count, _ in again)
    programs = census.number(total(count for group in step.groups for count in group.programs))
    limit = model.limit_of(dram, cost.flops, programs, target)
    concerns = []
    if dram > _NOTABLE * distinct:
        text = (
            f"it reads data again after the cache has dropped it, and so moves about {dram / distinct:.2f}x its bytes"
        )
        concerns.append(Concern(text, _span(max(again, key=lambda pair: pair[0])[1])))
    points, busiest = max(((_points(group, census), group) for group in step.groups), key=lambda pair: pair[0])
    if limit == "too few programs":
        concerns.append(
            Concern(f"its {programs:,} programs leave most of {target.processors} processors idle", _span(busiest))
        )
    if points > _STEEP * distinct and limit != "the launch":
        text = (
            f"its work grows faster than its data: the loops have {points // max(1, distinct):,} points for each byte"
        )
        concerns.append(Concern(text, _span(busiest)))
    return Estimate(dram, limit, tuple(concerns))


def _span(group: Group) -> Span | None:
    """Of a reduction, if it has one."""
    pairs = sorted(zip(group.body.tasks, group.origins, strict=True), key=lambda pair: not pair[0].reduces)
    return next((origin.span for _, origin in pairs if origin.span), None)


def _points(group: Group, census: Census) -> int:
    def of(use: Arguments) -> int:
        pieces = (member.piece for member in use.members)
        return max(census.volume(piece.axes + segment.axes) for piece in pieces for segment in piece.segments)

    return sum(map(of, group.uses))


def _second_sweeps(step: Step, census: Census, target: Target) -> Iterator[tuple[int, Group]]:
    """The bytes that a group's programs fetch again, in later loops over their rows."""
    for group in step.groups:
        body, tiling = group.body, group.tiling
        loops = {
            (value, task.stage, sweep)
            for task in body.tasks
            for sweep, term in task.terms
            if tiling.loops(sweep)
            for value in ordered([term])
            if isinstance(value, Read) and value in body.data
        }
        repeats = Counter(read for read, _, _ in loops) - Counter({read for read, _, _ in loops})
        for use, count in zip(group.uses, map(census.number, group.programs), strict=True):
            sizes = {
                read: math.prod(census.number(use.value(dim.extent)) for dim in body.spanned(read))
                * read.interleave
                * read.dtype.itemsize
                for read in repeats
            }
            # Reads under predicates, as of a concat's parts, together visit no more than there is.
            real = min(1, _fetched(step, [use], census).total() / max(1, sum(sizes.values()))) if sizes else 0
            at_once = min(1, group.resident * target.processors / max(1, count))
            missed = model.missed(sum(sizes.values()) * real * at_once, target)
            yield int(missed * real * sum(sizes[read] * times for read, times in repeats.items())), group


def _fetched(step: Step, uses: list[Arguments], census: Census) -> Counter[Node]:
    visits = visits_of(step, uses).items()
    return Counter({x: census.distinct(x, step.fetched[x].strides, own) * held_as(x).itemsize for x, own in visits})


def _second_readers(step: Step, census: Census, target: Target) -> Iterator[tuple[int, Group]]:
    """The bytes of a large tensor that several loop nests each fetch for themselves."""
    uses = [use for group in step.groups for use in group.uses]
    if len(uses) > 1:
        together, apart = _fetched(step, uses, census), Counter[Node]()
        for use in uses:
            apart.update(_fetched(step, [use], census))
        yield int(model.missed(together.total(), target) * (apart - together).total()), step.groups[-1]
