"""Counts the distinct bytes that a launch reads and writes, and its floating-point operations, for one call's sizes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from topsc.codegen.analysis.census import Census, Visit
from topsc.codegen.lower.lowering import held_as
from topsc.codegen.lower.scalars import Apply, Load, Scalar, ordered
from topsc.codegen.schedule.ir import Arguments, Step
from topsc.dsl.ir.graph import Node
from topsc.dsl.symbolic.sizes import Values, product


@dataclass(frozen=True)
class Cost:
    """The distinct bytes that a launch reads and writes, and its floating-point operations."""

    bytes_read: int
    bytes_written: int
    flops: int


def _scalars(use: Arguments) -> list[Scalar]:
    pieces = (member.piece for member in use.members)
    return ordered(root for piece in pieces for each in piece.segments for root in (each.value, *piece.loads(each)))


def visits_of(step: Step, uses: Iterable[Arguments]) -> dict[Node, list[Visit]]:
    """How these uses read each tensor in memory."""
    found: dict[Node, dict[Visit, None]] = {}
    for value in (value for use in uses for value in _scalars(use)):
        if isinstance(value, Load) and value.tensor in step.fetched:
            found.setdefault(value.tensor, {})[Visit(value.place, value.predicate)] = None
    return {tensor: list(visits) for tensor, visits in found.items()}


def cost_of(step: Step, values: Values) -> Cost:
    census = Census(values)
    uses = [use for group in step.groups for use, n in zip(group.uses, group.programs, strict=True) if census.number(n)]
    read = flops = 0
    written = sum(census.number(product(tensor.shape)) * tensor.dtype.itemsize for tensor in step.partials)
    for use in uses:
        for member in use.members:
            piece, itemsize = member.piece, held_as(member.piece.target).itemsize
            if piece.scatter is not None:
                touched = census.distinct(piece.target, step.written[piece.target].strides, [Visit(piece.place, ())])
                read += touched * itemsize * (piece.op == "add")
                written += touched * itemsize
            elif not member.partials and piece.target in step.written:
                written += census.volume(piece.axes) * itemsize
            for segment in piece.segments:
                flops += census.volume(piece.axes + segment.axes) * (
                    piece.op not in ("store", "put") and segment.value.dtype.is_float
                )
        for value in _scalars(use):
            if isinstance(value, Apply) and value.op != "convert" and value.args[0].dtype.is_float:
                flops += census.volume(value.vars)
    for tensor, visits in visits_of(step, uses).items():
        read += census.distinct(tensor, step.fetched[tensor].strides, visits) * held_as(tensor).itemsize
    return Cost(read, written, flops)
