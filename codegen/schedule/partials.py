"""Partial results of reductions that are split across programs: where they lie, and the pieces that finish them."""

from __future__ import annotations

from dataclasses import dataclass, field

from topsc.codegen.kernel.reductions import FIELDS
from topsc.codegen.lower.indices import ORIGIN, index_of
from topsc.codegen.lower.lowering import held_as
from topsc.codegen.lower.memory import Memory
from topsc.codegen.lower.pieces import Piece, Segment, reducing, volume
from topsc.codegen.lower.ranges import row_major
from topsc.codegen.lower.strategies import divided, shifted_exp
from topsc.codegen.plan import Buffer, View
from topsc.codegen.schedule.filling import Hole
from topsc.codegen.schedule.fusion import Member, Partials
from topsc.codegen.schedule.tiling import Tiling
from topsc.dsl.ir.algebra import apply
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Broadcast, Input, Node, Reduce, Slice, topological
from topsc.dsl.symbolic.sizes import ONE, Size, running_sums, size, total

ALIGNMENT = 16


@dataclass(frozen=True)
class Shelf:
    """Holes that place a column task's results: part `f` of share `s`'s state is at `start + s*pitch + f*width`."""

    start: Size
    pitch: Size
    width: Size


@dataclass
class Storeroom:
    """One buffer for each dtype, with the shelves of each tiling's column tasks in it."""

    buffers: dict[DType, Buffer] = field(default_factory=dict)
    shelves: dict[Tiling, dict[int, Shelf]] = field(default_factory=dict)
    tensors: dict[Partials, Input] = field(default_factory=dict)
    elements: dict[DType, Size] = field(default_factory=dict)


def lay_out(partials: list[Partials], tilings: list[Tiling], memory: Memory, name: str) -> Storeroom:
    """Gives each split reduction a tensor of shape [shares, parts of the state, *kept]."""
    shares: dict[Partials, dict[Member, Size]] = {each: {} for each in partials}
    for tiling in tilings:
        for filling in tiling.group.fillings:
            for task, member in zip(tiling.group.body.columns, filling.columns, strict=True):
                assert member.partials
                shares[member.partials][member] = tiling.shares(filling, task)
    room = Storeroom()
    places: dict[Member, tuple[Size, Size, Size]] = {}
    for dtype in dict.fromkeys(held_as(each.piece.target) for each in partials):
        mine = [each for each in partials if held_as(each.piece.target) is dtype]
        for number, each in enumerate(mine):
            kept = [each.piece.axes[at].extent for at in each.order]
            shape = (total(shares[each].values()), size(len(FIELDS.get(each.piece.op, "1"))), *kept)
            room.tensors[each] = Input(f"{name}:{dtype}:{number}", shape, dtype)
        sizes = [row_major(shape)[0] * shape[0] for shape in (room.tensors[each].shape for each in mine)]
        starts = running_sums(count.ceildiv(ALIGNMENT) * ALIGNMENT for count in sizes)
        buffer = room.buffers[dtype] = Buffer(
            name if not room.buffers else f"{name}_{dtype}", dtype, (starts[-1],), (ONE,)
        )
        room.elements[dtype] = total(sizes)
        for each, start in zip(mine, starts, strict=False):
            tensor = room.tensors[each]
            strides = row_major(tensor.shape)
            memory.views[tensor] = View(buffer, tensor.shape, strides, start)
            for member, first in zip(shares[each], running_sums(shares[each].values()), strict=False):
                places[member] = (start + first * strides[0], strides[0], strides[1])
    for tiling in tilings:
        group = tiling.group
        numbers = [number for number, task in enumerate(group.body.tasks) if task.kind == "column"]
        room.shelves[tiling] = {}
        for at, number in enumerate(numbers):
            values = zip(*(places[filling.columns[at]] for filling in group.fillings), strict=True)
            roles = ("partials_start", "partials_pitch", "partials_width")
            holes = (group.add(list(value), Hole(role)) for value, role in zip(values, roles, strict=True))
            room.shelves[tiling][number] = Shelf(*holes)
    return room


def _finished(piece: Piece, tensor: Input) -> Node:
    """The reduction's value, from its partial results."""
    parts = [Slice(tensor, 1, size(at), ONE, ONE) for at in range(len(FIELDS.get(piece.op, "1")))]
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
