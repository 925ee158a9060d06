"""Shapes one tile: deals the elements that a program's warps take out among a body's dims.

Blocks follow the innermost and the reduced extents, so that a new batch size or length seldom needs a new kernel.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from topsc.codegen.cost.target import Target
from topsc.codegen.schedule.bodies import Body, Dim
from topsc.codegen.schedule.extents import Extents, power_of_two
from topsc.codegen.schedule.tiling import Tiling

LINE_BYTES = 128


def per_warp(body: Body, target: Target) -> int:
    """A tile of the target's size gives each thread of four warps eight elements, or sixteen single bytes."""
    return max(1, target.tile // 4) * (2 if body.itemsize == 1 else 1)


def row_length(body: Body, blocks: Mapping[Dim, int]) -> int:
    """The elements of the longest row that is reduced, in all its segments."""
    rows = ([math.prod(blocks[dim] for dim in sweep) for sweep, _ in task.terms] for task in body.reductions)
    return max(map(sum, rows))


def segment_length(body: Body, blocks: Mapping[Dim, int]) -> int:
    """The smallest of the large segments of a row."""
    sizes = [math.prod(blocks[dim] for dim in sweep) for sweep in body.reduced_sweeps]
    return min(size for size in sizes if 4 * size > max(sizes))


class Shaper:
    """Makes one tiling, by one of its public methods. `thinning` divides the elements that a thread takes."""

    def __init__(self, extents: Extents, target: Target, warps: int, thinning: int) -> None:
        self.extents, self.body, self.facts, self.target = extents, extents.body, extents.facts, target
        self.warps, self.thinning = warps, thinning
        self.least = max(1, warps * per_warp(self.body, target) // thinning)
        self.blocks: dict[Dim, int] = {}
        self.one_block: set[Dim] = set()

    def held(self, held: Mapping[Dim, int], times: int = 1) -> Tiling:
        """With the reduced rows in these blocks, and `times` the rows that fill the warps."""
        body, least = self.body, self.least
        self.blocks |= held
        self.one_block |= set(held)
        row, unit = row_length(body, held), segment_length(body, held)
        most = max(self.target.row // row, 1 if body.reduces_a_lane else 32 // body.itemsize)
        line = max(1, LINE_BYTES // body.itemsize // self.thinning**2)
        lanes = self._set_outer_lanes(min(power_of_two(most + 1) // 2, max(least // unit, line)))
        unit = max(unit, self._set_sweeps(max(least // lanes, unit)) // 4)
        rows = min(least // (unit * lanes), power_of_two(4 * least // (row * lanes) + 1) // 2)
        return self._with_rows(max(1, rows) * times)

    def chunked(self, dim: Dim, block: int, count: int, times: int = 1) -> Tiling:
        """With the one row dim in so many blocks."""
        self.blocks[dim] = block
        self.one_block.add(dim)
        return replace(self._with_rows(max(1, self.least // block) * times), chunks=count)

    def looped(self, times: int, line: int = LINE_BYTES, covered: Mapping[Dim, int] | None = None) -> Tiling:
        """With loops over the rows, which take `line` bytes of neighbouring ones together.

        A contiguous dim that fills its `covered` block gets as much of the tile as it can use.
        """
        body, room, limit = self.body, self.least * times, line // self.body.itemsize
        if body.finishing and body.outer_lanes and not body.spread:
            limit = self._finishing_lanes(room, limit // 4)
        lanes = self._set_outer_lanes(min(limit, room))
        for dim, block in (covered or {}).items():
            if dim.lane and not self.extents.is_steady(dim) and not self.extents.at_most(dim, block - 1):
                self.blocks[dim] = min(block, self._left(dim, room))
        for dim in (dim for sweep in body.reduced_sweeps for dim in sweep if body.finishing):
            # There are seldom more splits, and the lanes of a larger block would idle.
            splits = self.target.tile // (4 if dim.lane or (body.spread and not body.outer_lanes) else 2)
            self.blocks[dim] = max(1, min(self._left(dim, room // lanes), splits))
        return self._with_rows(room // (lanes * self._set_sweeps(room // lanes)))

    def scanning(self, dim: Dim, block: int, room: int) -> Tiling:
        """With one dim whole, in a tile of `room` elements."""
        self.blocks[dim] = block
        self.one_block.add(dim)
        room //= block if dim.outer else 1
        room //= self._set_outer_lanes(room if dim.outer else room // block)
        return self._with_rows(room // self._set_sweeps(room))

    def flat(self, times: int) -> Tiling:
        """For a body with no long loop."""
        body, lanes, room, fitting = self.body, self.body.outer_lanes, self.least * times, self.extents.fitting
        has_rest = any(dim.outer and not dim.lane for dim in body.dims)
        if len(lanes) > 1:  # a transpose: as square as the extents allow
            first = fitting(lanes[0], 1 << (room.bit_length() - 1) // 2)
            self.blocks[lanes[1]] = fitting(lanes[1], max(1, room // first))
            self.blocks[lanes[0]] = fitting(lanes[0], max(1, room // self.blocks[lanes[1]]))
            self.blocks |= dict.fromkeys(lanes[2:], 1)
        elif lanes and not has_rest:
            self.blocks[lanes[0]] = room
        elif lanes:
            keeps_lane = any(lanes[0] not in task.reduced for task in body.columns)
            self._set_lane(lanes[0], max(1, room // 8) if keeps_lane else room)
        taken = math.prod(self.blocks[dim] for dim in lanes)
        row_lanes = any(dim.lane for sweep in body.sweeps for dim in sweep)
        swept = self._set_sweeps(max(1, room // taken) if row_lanes or body.spread else 1)
        return self._with_rows(room // (taken * swept))

    def _with_rows(self, rows: int) -> Tiling:
        """Gives the rest of the tile to one outer dim: one that a column sums, or the last, unless that is short."""
        body, columns = self.body, self.body.columns
        rest = [dim for dim in reversed(body.dims) if dim.outer and not dim.lane and dim not in self.blocks]
        blocks = self.blocks | dict.fromkeys(rest, 1)
        tiling = Tiling(body, self.warps, blocks, frozenset(self.one_block))
        if columns and all(t.reduced.issuperset(loop) for t in columns for loop in tiling.loops(t.terms[0][0])):
            outer = [dim for dim in body.dims if dim.outer and dim not in tiling.one_block]
            tiling = replace(tiling, shared=tuple(d for d in outer if all(d in task.reduced for task in columns)))
        if rest and rows > 1:
            rest.sort(key=lambda dim: dim not in tiling.shared)
            long = (dim for dim in rest if len(rest) == 1 or not self.extents.at_most(dim, rows * 3 // 4))
            blocks[next(long, rest[0])] = rows
        return tiling

    def _set_lane(self, dim: Dim, limit: int) -> int:
        """The longest block, up to `limit`, that leaves few lanes idle."""
        extents, short = self.extents, min(limit, 2 * LINE_BYTES // self.body.itemsize)
        if extents.is_steady(dim):
            block = extents.fitting(dim, limit)
            (extent,) = extents.of[dim]
            while block > short and not self.facts.at_most(extent.ceildiv(block) * block * 4, extent * 5):
                block //= 2
            if self.facts.at_most(extent, block):
                self.one_block.add(dim)
        elif len(extents.of[dim]) > 1:
            block = max(extents.fitting(dim, 4 * limit) // 4, extents.fitting(dim, short // 2 or 1))
        else:
            innermost = extents.uses[0].loops[dim.vars[0]][-1].extent
            tiny = self.facts.at_most(innermost, short // 4) and extents.at_most(dim, short // 4)
            block = max(1, short // 4) if tiny else short if extents.at_most(dim, 4 * limit) else limit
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
        for dim in reversed(self.body.outer_lanes):
            taken *= 1 if dim in self.blocks else self._set_lane(dim, max(1, limit // taken))
        return taken

    def _finishing_lanes(self, room: int, sector: int) -> int:
        """Columns go a sector at a time, to make programs enough, unless there are many, each with few shares."""
        extents, shares = self.extents, self.body.reduced_sweeps[0][0]
        if self.facts.at_most(extents.rows, 8 * sector * self.target.processors):
            return sector
        return max(sector, next((room // most for most in (8, 64) if extents.at_most(shares, most)), sector))
