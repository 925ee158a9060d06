"""Partial results of reductions that are split across programs: where they lie, and the pieces that finish them."""

from __future__ import annotations

from dataclasses import replace

from topsc.codegen.lower.buffers import Buffer, View
from topsc.codegen.lower.indices import ORIGIN, index_of
from topsc.codegen.lower.pieces import Piece, Segment, reducing, volume
from topsc.codegen.lower.ranges import row_major
from topsc.codegen.lower.strategies import divided, shifted_exp
from topsc.codegen.schedule.fusion import Member, Partials
from topsc.codegen.schedule.ir import STATES, Group, WorkspaceSlice
from topsc.dsl.ir.algebra import apply
from topsc.dsl.ir.graph import Broadcast, Input, Node, Reduce, Slice, topological
from topsc.dsl.symbolic.sizes import ONE, Size, product, running_sums, size, symbol, total

ALIGNMENT = 16
_ROLES = ("partials_start", "partials_pitch", "partials_width")


def lay_out(partials: list[Partials], groups: list[Group]) -> tuple[list[Group], dict[Partials, tuple[Input, View]]]:
    """Gives each split reduction a tensor of shape [splits, parts of the state, *kept], and each group its slices."""
    splits: dict[Partials, dict[Member, Size]] = {each: {} for each in partials}
    for group in groups:
        for use in group.uses:
            for task, member in zip(group.body.columns, use.columns, strict=True):
                assert member.partials
                splits[member.partials][member] = use.splits(group.tiling, task)
    tensors: dict[Partials, tuple[Input, View]] = {}
    places: dict[Member, tuple[Size, Size, Size]] = {}
    names: set[str] = set()
    for name, dtype in dict.fromkeys(each.home for each in partials):
        shapes = {
            each: (
                total(splits[each].values()),
                size(len(STATES.get(each.piece.op, "1"))),
                *(each.piece.axes[at].extent for at in each.order),
            )
            for each in partials
            if each.home == (name, dtype)
        }
        starts = running_sums(product(shape).ceildiv(ALIGNMENT) * ALIGNMENT for shape in shapes.values())
        buffer = Buffer(f"{name}_{dtype}" if name in names else name, dtype, (starts[-1],), (ONE,))
        names.add(name)
        for number, ((each, shape), start) in enumerate(zip(shapes.items(), starts, strict=False)):
            strides = row_major(shape)
            tensors[each] = Input(f"{name}:{dtype}:{number}", shape, dtype), View(buffer, shape, strides, start)
            for member, first in zip(splits[each], running_sums(splits[each].values()), strict=False):
                places[member] = (start + first * strides[0], strides[0], strides[1])
    return [_with_slices(group, places) for group in groups], tensors


def _with_slices(group: Group, places: dict[Member, tuple[Size, Size, Size]]) -> Group:
    numbers = [number for number, task in enumerate(group.body.tasks) if task.kind == "column"]
    parameters = {number: [symbol(f"{role}{number}") for role in _ROLES] for number in numbers}
    uses = []
    for use in group.uses:
        for number, member in zip(numbers, use.columns, strict=True):
            for parameter, value, role in zip(parameters[number], places[member], _ROLES, strict=True):
                use = use.given(parameter, value, role)
        uses.append(use)
    return replace(group, uses=tuple(uses), slices={at: WorkspaceSlice(*own) for at, own in parameters.items()})


def _finished(piece: Piece, tensor: Input) -> Node:
    """The reduction's value, from its partial results."""
    parts = [Slice(tensor, 1, size(at), ONE, ONE) for at in range(len(STATES.get(piece.op, "1")))]
    if piece.op == "var":
        count, mean, spread = parts
        everything = total(volume(segment.axes) for segment in piece.segments)
        centre = divided(Reduce("sum", apply("mul", count, mean), (0,)), everything)
        distance = apply("sub", mean, Broadcast(centre, mean.shape))
        between = apply("mul", apply("mul", count, distance), distance)
        return divided(Reduce("sum", apply("add", spread, between), (0,)), everything)
    if piece.op == "sumexp":
        return Reduce("sum", apply("mul", parts[1], shifted_exp(parts[0], (0,))), (0,))
    return Reduce(piece.op, parts[0], (0,))


def finishing(partials: Partials, tensor: Input) -> list[Piece]:
    """The pieces that take the place of a split reduction once its partial results are stored."""
    piece = partials.piece
    value = _finished(piece, tensor)
    place = (ORIGIN, ORIGIN, *(index_of(piece.axes[at]) for at in partials.order))
    reductions = [reducing(node, finishing=True) for node in topological([value]) if isinstance(node, Reduce)]
    return [*reductions, Piece(piece.target, "store", piece.axes, piece.place, (Segment((), value, place),))]
