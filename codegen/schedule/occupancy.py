"""What a body asks of a processor: its registers, and the loads that it keeps in flight."""

from __future__ import annotations

import math
from collections.abc import Mapping

from topsc.codegen.cost.model import pipeline_depth
from topsc.codegen.cost.target import Target
from topsc.codegen.lower.scalars import Apply
from topsc.codegen.schedule.bodies import Body, Dim, Read
from topsc.codegen.schedule.tiling import Tiling
from topsc.dsl.elementwise import ops_that
from topsc.dsl.ir.dtypes import DType

_KEPT = ops_that(lambda row: row.is_kept)


def live_registers(body: Body, blocks: Mapping[Dim, int], packed: bool = False) -> int:
    """The registers that a tile's weights, operands, costly values and running totals take together.

    With `packed`, a weight is taken to be widened only where it is used, and an f64 counts twice.
    """

    def bytes_each(read: Read) -> int:
        return 4 if not packed else (read.dtype.wide if read in body.data else read.dtype).itemsize

    tiles = [(body.spanned(read), read.interleave * max(2, bytes_each(read)) / 4) for read in body.reads]
    slow = (value for value in body.scalars if isinstance(value, Apply) and value.op in _KEPT)
    tiles += [(tuple(dim for dim in body.dims if value.vars.issuperset(dim.vars)), 1) for value in slow]
    for task in body.columns:
        tiles.append((tuple(dim for dim in body.dims if dim.outer or dim in task.terms[0][0]), 1))
    return int(sum(math.prod(blocks.get(dim, 1) for dim in dims) * each for dims, each in tiles))


def chunk_registers(body: Body, row: Dim) -> int:
    """A thread's, for 8 elements of a row: one tensor's are kept as floats, and the others' as they were loaded."""
    first, *others = [read.dtype for read in body.reads if row in body.spanned(read)] or [DType.f32]
    return 2 * (max(4, first.itemsize) + sum(dtype.itemsize for dtype in others))


def depth_for(tiling: Tiling, resident: int, is_long: bool, target: Target) -> int:
    """Triton pipelines only an innermost loop, and none that checks an index. `is_long` is said of the row."""
    body = tiling.body
    inner = [loops[-1] for loops in map(tiling.loops, body.sweeps) if loops]
    is_long = is_long if inner else bool(tiling.shared)
    # One that only reduces is held back by its running totals' registers, which the copies' addresses would add to.
    if not is_long or all(isinstance(access, Read) for access in body.data) or body.finishing:
        return 1
    if any(access.address.lookups for access in body.accesses):
        return 1
    stepped = {var for loop in inner or [tiling.shared] for dim in loop for var in dim.vars}
    turn = sum(
        math.prod(tiling.blocks[dim] for dim in body.dims if not read.vars.isdisjoint(dim.vars))
        * read.interleave
        * read.dtype.itemsize
        for read in body.reads
        if tiling.lean or not stepped.isdisjoint(read.vars)
    )
    reduces = not inner and any(task.kind == "row" for task in body.tasks)
    return pipeline_depth(turn, resident, reduces, target)
