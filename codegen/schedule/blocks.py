"""The block-size rule: how large a tile is, which loops it covers at once, and how many programs share a reduction.

Blocks follow the innermost and the reduced extents only, so that a new batch size or length needs no new kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from topsc.codegen.cost.model import MOST_WARPS, exact_chunks, resident_programs
from topsc.codegen.cost.target import Target
from topsc.codegen.lower.scalars import Apply, Scalar
from topsc.codegen.schedule.bodies import Body, Dim, Task
from topsc.codegen.schedule.ir import PARTS, STATES, Arguments, Group
from topsc.codegen.schedule.occupancy import chunk_registers, depth_for, live_registers
from topsc.codegen.schedule.tiling import Tiling
from topsc.dsl.elementwise import ELEMENTWISE, ops_that
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import ONE, Size, maximum, minimum, product, size, total

LINE_BYTES = 128
SHORT_COLUMN = 16  # a strided reduction up to this long is a plain loop
PARTIALS_SHARE = 64  # partial results stay under this fraction of the data, unless the chip would stand idle
SPLIT_WARPS = 96  # for each processor, in a split reduction: whole waves, whether 16, 24, 32 or 48 fit at a time
LONG_BODY = 300  # operations for each element
_FUNCTIONS = ops_that(lambda row: row.takes == "floats")
_F64_FUNCTION = 100
_LENGTHS = {op: row.length for op, row in ELEMENTWISE.items()} | {"pow_rn": 40, "div_rn": 4}


def _power_of_two(number: int) -> int:
    return 1 << max(0, number - 1).bit_length()


def _length(value: Scalar) -> int:
    """About how many operations it takes. A chip has no instruction for a function of an f64."""
    if not isinstance(value, Apply):
        return 1
    return _F64_FUNCTION if value.dtype is DType.f64 and value.op in _FUNCTIONS else _LENGTHS.get(value.op, 1)


class Tiler:
    """Says how many warps a group would like; then, given its launch's, chooses the blocks."""

    def __init__(self, body: Body, uses: Sequence[Arguments], facts: Facts, target: Target) -> None:
        self.body, self.uses, self.facts, self.target = body, uses, facts, target
        self.blocks: dict[Dim, int] = {}
        self.one_block: set[Dim] = set()
        self.itemsize = min((access.dtype.itemsize for access in body.data), default=4)
        # A tile of the target's size gives each thread of four warps eight elements, or sixteen single bytes.
        self.per_warp = max(1, target.tile // 4) * (2 if self.itemsize == 1 else 1)
        # A long body is bound by arithmetic, and with fewer elements for each thread it compiles sooner and fits.
        self.thinning = min(8, _power_of_two(sum(map(_length, body.scalars)) // LONG_BODY + 1))
        self.outer_lanes = [dim for dim in body.dims if dim.outer and dim.lane]
        self.reducing = [sweep for task in body.tasks if task.reduces for sweep, _ in task.terms if sweep]
        self.along_lane = any(dim.lane for sweep in self.reducing for dim in sweep)

    def _extents(self, dim: Dim) -> list[Size]:
        return list(dict.fromkeys(use.value(dim.extent) for use in self.uses))

    def _at_most(self, dim: Dim, limit: int) -> bool:
        """Whether a dim's mean extent is within a limit: sizes that a split deals out anew keep their mean."""
        values = [use.value(dim.extent) for use in self.uses]
        return self.facts.at_most(total(values), limit * len(values))

    def _covering(self, dim: Dim, limit: int) -> int | None:
        """The least block, up to `limit`, that holds a dim whole in every program."""
        extents = self._extents(dim)
        longest = max(extents, key=self.facts.peek)
        block = min(limit, _power_of_two(self.facts.peek(longest)))
        if not all(self.facts.at_most(extent, block) for extent in (longest, *extents)):
            return None
        self.facts.at_most(longest, block // 2)  # so that a shorter row gets a plan of its own
        return block

    def _fitting(self, dim: Dim, limit: int) -> int:
        """The least block, up to `limit`, that holds a dim's mean extent."""
        block = limit
        while block > 1 and self._at_most(dim, block // 2):
            block //= 2
        return block

    def _is_steady(self, dim: Dim) -> bool:
        """Whether a dim's extent is an innermost size of the model, and not one that changes from call to call."""
        extents = self._extents(dim)
        dealt = any(symbol.kind == "entry" for symbol in extents[0].symbols()) or self.body.counts_splits(dim)
        return len(extents) == 1 and not dealt and len(self.uses[0].loops[dim.vars[0]]) == 1

    @cached_property
    def held(self) -> dict[Dim, int] | None:
        """The blocks that keep the reduced rows in registers, if that is worth doing and they fit."""
        body, limit = self.body, self.target.row
        reused = any(sweep and task.stage for task in body.tasks for sweep, _ in task.terms)
        if not self.reducing or body.finishing or not (self.along_lane or reused):
            return None
        blocks = {dim: self._covering(dim, 4 * limit) for sweep in self.reducing for dim in sweep}
        held = {dim: block for dim, block in blocks.items() if block is not None}
        if len(held) < len(blocks):
            return None
        lanes = 1 if self.along_lane or not self.outer_lanes else max(1, min(limit, 32) // self.itemsize)
        row, live = self._row(held) * lanes, live_registers(body, held) * lanes
        is_light = self.thinning == 1 and live_registers(body, held, packed=True) * lanes <= 4 * limit
        return held if (row <= limit and live <= 12 * limit) or (row <= 4 * limit and is_light) else None

    @cached_property
    def _stacked(self) -> tuple[int, int] | None:
        """Where few programs may leave partial results: the rows and warps with which each keeps memory busy."""
        body, target, held = self.body, self.target, self.held
        outer = [dim for dim in body.dims if dim.outer]
        gone = [dim for dim in outer if all(dim in task.reduced for task in body.columns)]
        if held is None or not body.columns or not gone or self.outer_lanes or not self.along_lane:
            return None
        row, unit = self._row(held), self._unit(held)
        usual = max(1, target.tile // unit)
        kept = [dim for dim in outer if dim not in gone]
        programs = total(self._affordable(f) * product(f.value(d.extent) for d in kept) for f in self.uses)
        rows = _power_of_two(target.row // row + 1) // 2
        while rows > usual:
            # With four rows and as many warps as they could use, partial results would be large, narrow stores.
            warps = min(MOST_WARPS, max(4, rows * unit // (self.per_warp * (2 if rows == 4 else 1))))
            narrow = rows == 4 and unit * 2 < warps * self.per_warp
            if not narrow and live_registers(body, held | {gone[-1]: rows}) <= self._registers(warps):
                few = self.facts.at_most(programs * (usual * row), target.processors * target.row)
                return (rows, warps) if few else None
            rows //= 2
        return None

    def _registers(self, warps: int) -> int:
        """How many values a program can keep beside its temporaries: a thread has 255 registers, or 128 of 16 warps."""
        return min(5 * warps, 40) * self.target.row // 8

    def _affordable(self, use: Arguments) -> Size:
        """How many shares of a column keep the partial results small beside the data."""
        body = self.body
        reduced = product(use.value(dim.extent) for dim in body.dims if all(dim in t.reduced for t in body.columns))
        data = sum(access.dtype.itemsize * access.interleave for access in body.data)
        partial = sum(task.write.dtype.itemsize for task in body.columns if task.write)
        return reduced * data // (partial * PARTIALS_SHARE)

    def _row(self, blocks: dict[Dim, int]) -> int:
        rows = ([math.prod(blocks[dim] for dim in sweep) for sweep, _ in task.terms] for task in self._reductions)
        return max(map(sum, rows))

    def _unit(self, blocks: dict[Dim, int]) -> int:
        """The smallest of the large segments of a row."""
        sizes = [math.prod(blocks[dim] for dim in sweep) for sweep in self.reducing]
        return min(size for size in sizes if 4 * size > max(sizes))

    @property
    def _reductions(self) -> list[Task]:
        return [task for task in self.body.tasks if task.reduces]

    @cached_property
    def _has_long_loop(self) -> bool:
        rows = [dim for sweep in self.reducing for dim in sweep]
        return self.body.finishing or self.along_lane or not all(self._at_most(dim, SHORT_COLUMN) for dim in rows)

    @cached_property
    def _is_light(self) -> bool:
        return sum(access.interleave for access in self.body.data) + 2 * len(self._reductions) <= 2

    @cached_property
    def _chunks(self) -> tuple[int, int] | None:
        """For a contiguous row in registers: the warps that share it, and in how many chunks they take it."""
        body = self.body
        if self.held is None or len(body.sweeps) != 1 or len(self.held) != 1 or self.thinning > 1 or body.spread:
            return None
        (dim,) = self.held
        is_plain = all(task.op not in STATES and task.kind != "column" for task in body.tasks)
        if not (is_plain and dim.lane and body.sweeps[0] == (dim,) and self._is_steady(dim)) or self.outer_lanes:
            return None
        (extent,) = self._extents(dim)
        if any(access.interleave > 1 for access in body.accesses) or self.held[dim] <= self.per_warp:
            return None
        # A length that changes from call to call is seldom round, and so keeps its one kernel for each power of two.
        length = self.facts.peek(extent)
        if not (self.facts.divides(max(1, self.per_warp // 2), extent) and self.facts.equal(extent, length)):
            return None
        return exact_chunks(length, self.per_warp, chunk_registers(body, dim) * (1 + (self.itemsize == 1)))

    @cached_property
    def _is_swept_again(self) -> bool:
        """Whether a long row is read twice. It is still in the cache only if few programs run at a time."""
        body = self.body
        again = any(sweep and task.stage for task in body.tasks for sweep, _ in task.terms)
        is_long = again and self.held is None and bool(self.reducing) and self._has_long_loop
        return is_long and not body.finishing and not body.spread and self.thinning == 1 and len(body.data) <= 4

    def wanted_warps(self) -> int:
        if self._chunks:
            return max(4, self._chunks[0])
        if self._is_swept_again:
            return self.target.full_warps
        if self.held is not None:
            row, unit = self._row(self.held), self._unit(self.held)
            if self._stacked:
                return self._stacked[1]
            if not self.along_lane and self.outer_lanes:
                row = unit = min(self.target.row, row * LINE_BYTES // self.itemsize)
            if unit == self.per_warp and self.body.columns:
                return 2  # four warps would take four rows, and store their partial results in halves
            return min(MOST_WARPS, max(4, min(_power_of_two(row * 7 // 8), 2 * unit) // (2 * self.per_warp)))
        if self.reducing and self._has_long_loop:
            tall = not self.along_lane and not self.body.finishing and len(self._reductions) == 1
            return MOST_WARPS if tall and not self._at_most(self.reducing[0][0], self.target.row // 16) else 8
        return 8 if len(self.outer_lanes) > 1 else 4

    def tile(self, warps: int) -> Group:
        body, blocks = self.body, self.blocks
        least = max(1, warps * self.per_warp // self.thinning)
        if self.held is not None and self._chunks:
            blocks |= dict.fromkeys(self.held, self._chunks[0] * self.per_warp)
            self.one_block |= set(self.held)
            room = warps // self._chunks[0]
        elif self.held is not None:
            room = self._tile_held(self.held, least)
        elif self.reducing and self._has_long_loop:
            room = self._tile_looped(least * (2 if len(body.data) <= 3 else 1))
        else:
            room = self._tile_flat(least * (2 if self._is_light or len(self.outer_lanes) > 1 else 1))
        tiling = Tiling(body, warps, blocks, frozenset(self.one_block), chunks=self._chunks[1] if self._chunks else 1)
        columns = body.columns
        if columns and all(t.reduced.issuperset(loop) for t in columns for loop in tiling.loops(t.terms[0][0])):
            outer = [dim for dim in body.dims if dim.outer and dim not in tiling.one_block]
            tiling = replace(tiling, shared=tuple(d for d in outer if all(d in task.reduced for task in columns)))
        rest = [dim for dim in body.dims if dim.outer and not dim.lane]
        blocks = blocks | dict.fromkeys(rest, 1)
        if rest:
            blocks[next((dim for dim in reversed(rest) if dim in tiling.shared), rest[-1])] = max(1, room)
        tiling = replace(tiling, blocks=blocks, lean=live_registers(body, blocks) > self._registers(warps) * 9 // 8)
        uses = [use.given(PARTS, self._parts(tiling, use), "parts") if tiling.has_parts else use for use in self.uses]
        unmasked = frozenset(dim for dim in blocks if self._needs_no_mask(tiling, dim))
        resident = resident_programs(warps, live_registers(body, blocks), self.target)
        depth = depth_for(tiling, resident, bool(self.reducing) and self._has_long_loop, self.target)
        return Group(replace(tiling, unmasked=unmasked, depth=depth), tuple(uses), resident)

    def _needs_no_mask(self, tiling: Tiling, dim: Dim) -> bool:
        extents, block = self._extents(dim), tiling.capacity(dim)
        if dim in tiling.one_block:
            askable = len(extents) == 1 or all(extent.constant is not None for extent in extents)
            return askable and all(self.facts.equal(extent, block) for extent in extents)
        if block == 1 or (len(extents) == 1 and extents[0] % block == 0):
            return True
        return dim.lane and self._is_steady(dim) and self.facts.divides(block, extents[0])

    def _set_lane(self, dim: Dim, limit: int) -> int:
        """The longest block, up to `limit`, that leaves few lanes idle."""
        short = min(limit, 2 * LINE_BYTES // self.itemsize)
        if self._is_steady(dim):
            block = self._fitting(dim, limit)
            (extent,) = self._extents(dim)
            while block > short and not self.facts.at_most(extent.ceildiv(block) * block * 4, extent * 5):
                block //= 2
            if self.facts.at_most(extent, block):
                self.one_block.add(dim)
        elif len(self._extents(dim)) > 1:
            block = max(self._fitting(dim, 4 * limit) // 4, self._fitting(dim, short // 2 or 1))
        else:
            innermost = self.uses[0].loops[dim.vars[0]][-1].extent
            tiny = self.facts.at_most(innermost, short // 4) and self._at_most(dim, short // 4)
            block = max(1, short // 4) if tiny else short if self._at_most(dim, 4 * limit) else limit
        self.blocks[dim] = block
        return block

    def _left(self, dim: Dim, room: int) -> int:
        """The largest block for a dim with which each sweep that has it stays within `room`."""
        sweeps = (sweep for sweep in self.body.sweeps if dim in sweep)
        taken = max(math.prod(self.blocks.get(other, 1) for other in sweep if other is not dim) for sweep in sweeps)
        return max(1, room // taken)

    def _set_sweeps(self, room: int) -> int:
        """Gives the row dims that have no block yet what `room` allows, and returns the largest sweep's elements."""
        for sweep in sorted(self.body.sweeps, key=len, reverse=True):
            for dim in reversed(sweep):
                if dim not in self.blocks:
                    left = self._left(dim, room)
                    self.blocks[dim] = self._set_lane(dim, left) if dim.lane else left
        return max((math.prod(self.blocks[dim] for dim in sweep) for sweep in self.body.sweeps), default=1)

    def _set_outer_lanes(self, limit: int) -> int:
        taken = 1
        for dim in reversed(self.outer_lanes):
            taken *= self._set_lane(dim, max(1, limit // taken))
        return taken

    def _tile_held(self, held: dict[Dim, int], least: int) -> int:
        self.blocks |= held
        self.one_block |= set(held)
        row, unit = self._row(held), self._unit(held)
        most = max(self.target.row // row, 1 if self.along_lane else 32 // self.itemsize)
        line = max(1, LINE_BYTES // self.itemsize // self.thinning**2)
        lanes = self._set_outer_lanes(min(_power_of_two(most + 1) // 2, max(least // unit, line)))
        unit = max(unit, self._set_sweeps(max(least // lanes, unit)) // 4)
        rows = max(1, least // (unit * lanes))
        if self._stacked:
            return self._stacked[0]
        return min(rows, _power_of_two(4 * least // (row * lanes) + 1) // 2)

    def _tile_looped(self, room: int) -> int:
        limit = LINE_BYTES // self.itemsize // (2 if self._is_swept_again else 1)
        if self.body.finishing and self.outer_lanes and not self.body.spread:
            limit = self._finishing_lanes(room, limit // 4)
        lanes = self._set_outer_lanes(min(limit, room))
        for sweep in self.reducing:
            for dim in sweep:
                if self.body.finishing and (dim.lane or (self.body.spread and not self.outer_lanes)):
                    self.blocks[dim] = max(1, min(self._left(dim, room // lanes), self.target.tile // 4))
                elif self.body.finishing:  # there are seldom more splits, and the lanes of a larger block would idle
                    self.blocks[dim] = max(1, min(self._left(dim, room // lanes), self.target.tile // 2))
        return room // (lanes * self._set_sweeps(room // lanes))

    def _finishing_lanes(self, room: int, sector: int) -> int:
        """Columns go a sector at a time, to make programs enough, unless there are many, each with few shares."""
        uses, shares = self.uses, self.reducing[0][0]
        columns = total(product(f.value(dim.extent) for dim in self.body.dims if dim.outer) for f in uses)
        if self.facts.at_most(columns, 8 * sector * self.target.processors):
            return sector
        return max(sector, next((room // most for most in (8, 64) if self._at_most(shares, most)), sector))

    def _tile_flat(self, room: int) -> int:
        body, lanes = self.body, self.outer_lanes
        has_rest = any(dim.outer and not dim.lane for dim in body.dims)
        if len(lanes) > 1:  # a transpose: as square as the extents allow
            first = self._fitting(lanes[0], 1 << (room.bit_length() - 1) // 2)
            self.blocks[lanes[1]] = self._fitting(lanes[1], max(1, room // first))
            self.blocks[lanes[0]] = self._fitting(lanes[0], max(1, room // self.blocks[lanes[1]]))
            self.blocks |= dict.fromkeys(lanes[2:], 1)
        elif lanes and not has_rest:
            self.blocks[lanes[0]] = room
        elif lanes:
            keeps_lane = any(lanes[0] not in task.reduced for task in body.columns)
            self._set_lane(lanes[0], max(1, room // 8) if keeps_lane else room)
        taken = math.prod(self.blocks[dim] for dim in lanes)
        row_lanes = any(dim.lane for sweep in body.sweeps for dim in sweep)
        return room // (taken * self._set_sweeps(max(1, room // taken) if row_lanes or body.spread else 1))

    def _parts(self, tiling: Tiling, use: Arguments) -> Size:
        """Enough programs to fill the chip; no more than there are blocks, or than keep the partial results small."""
        body, target = self.body, self.target
        others = maximum(use.blocks(tiling, tiling.grid) * len(self.uses), 1)
        most = target.processors * (SPLIT_WARPS // tiling.warps if tiling.warps < MOST_WARPS else 2)
        if body.spread:
            blocks = ONE
            for sweep in body.sweeps:
                blocks = maximum(blocks, use.blocks(tiling, sweep))
            return maximum(minimum(size(most) // others, blocks), 1)
        programs = minimum(self._affordable(use) * others // target.processors * target.processors, most)
        parts = maximum(programs // others, size(target.processors).ceildiv(others))
        return maximum(minimum(parts, use.blocks(tiling, tiling.shared)), 1)
