"""Counts the distinct bytes that a launch reads and writes, and its floating-point operations, for one call's sizes."""

from __future__ import annotations

from dataclasses import dataclass

from topsc.codegen.lower.lowering import held_as
from topsc.codegen.lower.scalars import Apply, Load, ordered
from topsc.codegen.schedule.census import Census, Visit
from topsc.codegen.schedule.ir import Step
from topsc.dsl.ir.graph import Node
from topsc.dsl.symbolic.sizes import Values, product


@dataclass(frozen=True)
class Cost:
    """The distinct bytes that a launch reads and writes, and its floating-point operations."""

    bytes_read: int
    bytes_written: int
    flops: int


def cost_of(step: Step, values: Values) -> Cost:
    census = Census(values)
    reads: dict[Node, dict[Visit, None]] = {}
    read = flops = 0
    written = sum(census.number(product(tensor.shape)) * tensor.dtype.itemsize for tensor in step.partials)
    for use, count in (pair for group in step.groups for pair in zip(group.uses, group.programs, strict=True)):
        roots = []
        for member in use.members if census.number(count) else ():
            piece, itemsize = member.piece, held_as(member.piece.target).itemsize
            if piece.op == "add":
                touched = census.distinct(piece.target, step.written[piece.target].strides, [Visit(piece.place, ())])
                read += touched * itemsize
                written += touched * itemsize
            elif not member.partials and piece.target in step.written:
                written += census.volume(piece.axes) * itemsize
            for segment in piece.segments:
                roots += [segment.value, *piece.loads(segment)]
                points = census.volume(piece.axes + segment.axes)
                flops += points * (piece.op != "store" and segment.value.dtype.is_float)
        for value in ordered(roots):
            if isinstance(value, Load) and value.tensor in step.fetched:
                reads.setdefault(value.tensor, {})[Visit(value.place, value.predicate)] = None
            elif isinstance(value, Apply) and value.op != "convert" and value.args[0].dtype.is_float:
                flops += census.volume(value.vars)
    for tensor, visits in reads.items():
        read += census.distinct(tensor, step.fetched[tensor].strides, list(visits)) * held_as(tensor).itemsize
    return Cost(read, written, flops)
