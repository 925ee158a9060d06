"""Lists the tilings that could serve a body, and lets the cost model choose among them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from topsc.codegen.cost import model
from topsc.codegen.cost.model import MOST_WARPS
from topsc.codegen.cost.target import Target
from topsc.codegen.schedule.blocks import LINE_BYTES, Shaper, per_warp, row_length, segment_length
from topsc.codegen.schedule.bodies import Body, Dim
from topsc.codegen.schedule.demands import Profile, length_of
from topsc.codegen.schedule.extents import Extents, power_of_two
from topsc.codegen.schedule.ir import PARTS, STATES, Arguments, Group
from topsc.codegen.schedule.tiling import Tiling
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import ONE, Size, maximum, minimum, product, size, total

SHORT_COLUMN = 16  # a strided reduction up to this long is a plain loop
SPLIT_WARPS = 96  # for each processor, in a split reduction: whole waves, whether 16, 24, 32 or 48 fit at a time
LONG_BODY = 300  # operations for each element
_MOST_CHUNKS = 8
_MOST_SHARERS = 4  # of a loop over rows, on one processor
_WORTH_WAITING = 12  # registers that a thread must save, to load its weights late
_DEPTHS = (3, 4)  # Triton's 2 would start a turn's loads only when the turn before is over


class Tiler:
    """Says how many warps a group would like; then, given its launch's, chooses the tiling."""

    def __init__(self, body: Body, uses: Sequence[Arguments], facts: Facts, target: Target) -> None:
        self.body, self.uses, self.facts, self.target = body, uses, facts, target
        self.extents = Extents(body, uses, facts)
        self.per_warp = per_warp(body, target)
        # A long body is bound by arithmetic, and with fewer elements for each thread it compiles sooner and fits.
        self.thinning = min(8, power_of_two(sum(map(length_of, body.scalars)) // LONG_BODY + 1))
        self.takes_rows = body.reduces_a_lane and not (body.outer_lanes or body.finishing or body.spread)
        self.is_reused = any(sweep and task.stage for task in body.tasks for sweep, _ in task.terms)

    def wanted_warps(self) -> int:
        return self._favourite.warps

    def tile(self, warps: int) -> Group:
        tiling = self._favourite if self._favourite.warps == warps else self._ranked(self._candidates(warps))[0]
        resident = self._resident(self._profile.demand(tiling), tiling) if self._has_loops(tiling) else 1
        uses = [
            use.given(PARTS, self._parts(tiling, use, resident), "parts") if tiling.has_parts else use
            for use in self.uses
        ]
        rows = _row_dims(self.body) if self.takes_rows else []
        unmasked = frozenset(dim for dim in tiling.blocks if self.extents.needs_no_mask(tiling, dim, dim in rows))
        return Group(replace(tiling, unmasked=unmasked), tuple(uses), resident)

    @cached_property
    def _favourite(self) -> Tiling:
        counts = [self.target.warps] if self.target.warps else self._warp_counts()
        ranked = self._ranked([tiling for warps in counts for tiling in self._candidates(warps)])
        return ranked[self.target.choice % len(ranked)]

    def _ranked(self, tilings: list[Tiling]) -> list[Tiling]:
        def cost(tiling: Tiling) -> float:
            demand = self._profile.demand(tiling)
            if self._few_rows:
                return model.clocks_alone(demand, self._few_rows / self.target.processors)
            return model.clocks_for_each_row(demand, self._resident(demand, tiling), self.target)

        return sorted(tilings, key=cost) if len(tilings) > 1 else tilings

    # What the model is told of the call's sizes

    @cached_property
    def _covered(self) -> dict[Dim, int]:
        """The blocks that would hold the reduced rows whole, where that could be worth it."""
        body = self.body
        if body.finishing or not (body.reduces_a_lane or self.is_reused):
            return {}
        blocks = {dim: self.extents.covering(dim, 64 * self.target.row) for dim in _row_dims(body)}
        return {dim: block for dim, block in blocks.items() if block is not None}

    @cached_property
    def _held(self) -> dict[Dim, int] | None:
        """Those blocks, if a processor's registers can hold them."""
        body, limit = self.body, self.target.row
        if not self._covered or len(self._covered) < len(_row_dims(body)):
            return None
        lanes = 1 if body.reduces_a_lane or not body.outer_lanes else max(1, min(limit, 32) // body.itemsize)
        is_running = any(task.op in STATES for task in body.tasks)  # as its strategy expects a loop
        return self._covered if row_length(body, self._covered) * lanes <= limit * (1 if is_running else 4) else None

    @cached_property
    def _width(self) -> int | None:
        """The length of a row that could be taken in chunks."""
        body, held = self.body, self._held
        if not (self.takes_rows and held and len(held) == 1 and body.sweeps == [(*held,)] and self.thinning == 1):
            return None
        if any(task.op in STATES or task.count for task in body.tasks) or any(
            access.interleave > 1 for access in body.accesses
        ):
            return None
        return self.extents.width(*next(iter(held.items())))

    @cached_property
    def _profile(self) -> Profile:
        """A dim whose extent was not asked for is taken to be long if it is reduced or contiguous."""
        body, row = self.body, self.target.row
        lengths = {dim: 4 * row if dim.lane or dim in _row_dims(body) else 8 for dim in body.dims if not dim.outer}
        for dim, block in self._covered.items():
            is_whole = self.takes_rows and not self.extents.at_most(dim, block - 1)
            lengths[dim] = self._width or (block if is_whole else -(-block * 7 // 8))
        return Profile(body, lengths)

    @cached_property
    def _few_rows(self) -> int:
        """A number of rows that one wave of programs takes, if there are no more than that; else 0."""
        if not self.takes_rows or self.body.columns or self._held is None:
            return 0
        few = self.target.processors * max(1, self.target.tile // row_length(self.body, self._held))
        return few if self.facts.at_most(self.extents.rows, few) else 0

    @cached_property
    def _sharers(self) -> int:
        """How many programs on each processor may share the rows, and each leave partial results."""
        body, extents = self.body, self.extents
        kept = [dim for dim in body.dims if dim.outer and not all(dim in task.reduced for task in body.columns)]
        if body.columns:
            programs = total(extents.affordable(use) * product(use.value(d.extent) for d in kept) for use in self.uses)
            if self.facts.at_most(programs, _MOST_SHARERS * self.target.processors - 1):
                return 1
        return _MOST_SHARERS

    @cached_property
    def _crowd(self) -> int:
        """How many programs there are for each processor, where long rows may be few."""
        counts = (1, 4) if self.takes_rows and self._held is None else ()
        return next((n for n in counts if self.facts.at_most(self.extents.rows, 2 * n * self.target.processors)), 32)

    def _resident(self, demand: model.Demand, tiling: Tiling) -> int:
        most = min(model.resident_programs(demand, self.target), self._crowd)
        return min(power_of_two(most + 1) // 2, self._sharers) if self.takes_rows and tiling.shared else most

    # The candidates

    @cached_property
    def _has_long_loop(self) -> bool:
        body = self.body
        if body.reduced_sweeps and (body.finishing or body.reduces_a_lane):
            return True
        return not all(self.extents.at_most(dim, SHORT_COLUMN) for dim in _row_dims(body))

    @cached_property
    def _is_swept_again(self) -> bool:
        """Whether a long row is read twice. It is still in the cache only if few programs run at a time."""
        body = self.body
        is_long = self.is_reused and self._held is None and self._has_long_loop
        return is_long and not body.finishing and not body.spread and self.thinning == 1 and len(body.data) <= 4

    @cached_property
    def _scan(self) -> tuple[Dim, int, int]:
        """The scanned dim, its block, and the elements of the least tile that has whole lines of the cache."""
        (dim,), row = self.body.scanned, self.target.row
        block = self.extents.covering(dim, max(4, 2 * row))
        assert block, "its strategy has cut it to fit"
        lanes = 1 if dim.lane else LINE_BYTES // self.body.itemsize
        return dim, block, max(block, min(block * lanes, row))

    @property
    def _holds_scan(self) -> bool:
        """Whether that dim is part of a row that may stay in registers."""
        return self.takes_rows and self._scan[0] in (self._held or ())

    def _has_loops(self, tiling: Tiling) -> bool:
        return bool(tiling.shared) or any(map(tiling.loops, self.body.sweeps))

    def _warp_counts(self) -> list[int]:
        """Where a tile's shape is given by the layout, so are its warps."""
        body, held, target = self.body, self._held, self.target
        if body.scanned and not self._holds_scan:
            return [min(MOST_WARPS, max(4, self._scan[2] // (2 * self.per_warp)))]
        if self.takes_rows:
            return [*[2] * bool(body.columns and held), *sorted({4, 8, MOST_WARPS, target.full_warps})]
        if self._is_swept_again:
            return [target.full_warps]
        if held is not None:
            row, unit = row_length(body, held), segment_length(body, held)
            if not body.reduces_a_lane and body.outer_lanes:
                row = unit = min(target.row, row * LINE_BYTES // body.itemsize)
            return [min(MOST_WARPS, max(4, min(power_of_two(row * 7 // 8), 2 * unit) // (2 * self.per_warp)))]
        if self._has_long_loop:
            is_tall = not body.reduces_a_lane and not body.finishing and len(body.reductions) == 1
            return [MOST_WARPS if is_tall and not self.extents.at_most(_row_dims(body)[0], target.row // 16) else 8]
        return [8 if len(body.outer_lanes) > 1 else 4]

    def _candidates(self, warps: int) -> list[Tiling]:
        shapes: list[Tiling] = []
        if not self.body.scanned or self._holds_scan:
            shapes += self._row_shapes(warps) if self.takes_rows else self._other_shapes(warps)
        for dim in self.body.scanned:
            _, block, least = self._scan
            shapes = [shape for shape in shapes if dim in shape.one_block and shape.chunks == 1]
            if not shapes:
                return [self._shaper(warps).scanning(dim, block, max(least, warps * self.per_warp))]
        shapes = [shape for shape in shapes if not self._stores_in_halves(shape)] or shapes
        return [tiling for shape in shapes for tiling in self._variants(shape)]

    def _stores_in_halves(self, shape: Tiling) -> bool:
        """Whether its partial results are large beside its tile, yet too few for each thread to store 16 bytes."""
        if not (self.takes_rows and shape.shared) or math.prod(shape.blocks[dim] for dim in shape.shared) != 4:
            return False
        return 2 * segment_length(self.body, shape.blocks) < shape.warps * self.per_warp

    def _shaper(self, warps: int) -> Shaper:
        return Shaper(self.extents, self.target, warps, self.thinning)

    def _row_shapes(self, warps: int) -> Iterator[Tiling]:
        """A row in one block, in chunks or in a loop, with one row or several for each program."""
        body, held, least = self.body, self._held, warps * self.per_warp
        row = row_length(body, held) if held else 0
        is_tiled = any(dim.outer for dim in body.dims) and self.thinning == 1
        for times in (1, 2, 4) if is_tiled and not self._few_rows else (1,):
            if held and (times == 1 or times * row <= 8 * least):
                yield self._shaper(warps).held(held, times)
        for dim, whole in held.items() if held and self._width else ():
            assert self._width
            for block in (whole // 2, whole // 4, whole // _MOST_CHUNKS):
                count = -(-self._width // block)
                if self.per_warp // 4 <= block <= 2 * least and (is_tiled or block >= least):
                    yield self._shaper(warps).chunked(dim, block, count)
        if held is None or row > 2 * least // self.thinning:
            known = {} if body.columns else self._covered
            yield from (self._shaper(warps).looped(times, covered=known) for times in (1, 2))

    def _other_shapes(self, warps: int) -> Iterator[Tiling]:
        body = self.body
        if body.only_checks:  # it shares a launch, whose registers it must not set
            yield Shaper(self.extents, self.target, warps, warps * self.per_warp // min(32, self.per_warp)).flat(1)
            return
        if self._held is not None:
            yield self._shaper(warps).held(self._held)
            if self._profile.demand(self._shaper(warps).held(self._held)).fits:
                return
        if self._has_long_loop:
            yield self._shaper(warps).looped(1 + (len(body.data) <= 3), LINE_BYTES // (1 + self._is_swept_again))
        else:
            is_light = sum(access.interleave for access in body.data) + 2 * len(body.reductions) <= 2
            # The rows of a tile share the wait for a search.
            yield self._shaper(warps).flat(4 if body.bisects else 1 + (is_light or len(body.outer_lanes) > 1))

    def _variants(self, shape: Tiling) -> Iterator[Tiling]:
        """A shape with its loads early or late, and its loop plain or pipelined."""
        body = self.body
        is_held = not any(map(shape.loops, body.sweeps))
        plain = [shape]
        if self.takes_rows or len(body.reads) > 4 or body.columns:
            demand, lean = self._profile.demand(shape), replace(shape, lean=True)
            is_crowded = not demand.fits
            if is_crowded or (self.takes_rows and is_held and self._profile.has_weights and not self._few_rows):
                plain += [lean] * (self._profile.demand(lean).registers <= demand.registers - _WORTH_WAITING)
            is_one_row = all(shape.blocks[dim] == 1 for dim in body.dims if dim.outer)
            if is_crowded and is_held and body.columns and self.is_reused and is_one_row and shape.warps >= MOST_WARPS:
                yield replace(shape, lean=True, rereads=True)
        yield from plain
        # Triton pipelines only an innermost loop, and none that checks an index.
        if body.finishing or self._few_rows or any(access.address.lookups for access in body.accesses):
            return
        if not body.reductions or not self._is_in_words or any(task.count for task in body.tasks):
            return
        if self.takes_rows and is_held and not body.columns:
            rows = tuple(dim for dim in body.dims if dim.outer)
            plain = [replace(shape, shared=rows)] if rows and self._fitting(shape) <= 2 else []
        elif not (bool(shape.shared) if is_held else self._has_long_loop) or (
            not self.takes_rows and self._fitting(shape) >= 4
        ):
            return
        for tiling in (replace(each, depth=depth) for each in plain for depth in _DEPTHS):
            if 0 < self._profile.demand(tiling).buffers <= min(self.target.buffers, self.target.program_buffers):
                yield tiling

    @cached_property
    def _is_in_words(self) -> bool:
        """Whether rows start on a word, without which Triton makes no asynchronous copy."""
        extents = (extent for dim in self.body.dims if dim.lane for extent in self.extents.of[dim])
        return self.body.itemsize >= 4 or all(self.facts.divides(4, extent) for extent in extents)

    def _fitting(self, tiling: Tiling) -> int:
        return model.resident_programs(self._profile.demand(tiling), self.target)

    def _parts(self, tiling: Tiling, use: Arguments, resident: int) -> Size:
        """Enough programs to fill the chip; no more than there are blocks, or than keep the partial results small."""
        body, target = self.body, self.target
        others = maximum(use.blocks(tiling, tiling.grid) * len(self.uses), 1)
        most = target.processors * (SPLIT_WARPS // tiling.warps if tiling.warps < MOST_WARPS else 2)
        if body.spread:
            blocks = ONE
            for sweep in body.sweeps:
                blocks = maximum(blocks, use.blocks(tiling, sweep))
            return maximum(minimum(size(most) // others, blocks), 1)
        programs = size(target.processors * resident if self.takes_rows and not tiling.grid else most)
        if body.columns:
            affordable = self.extents.affordable(use) * others
            programs = minimum(affordable // target.processors * target.processors, programs)
        parts = maximum(programs // others, size(target.processors).ceildiv(others))
        return maximum(minimum(parts, use.blocks(tiling, tiling.shared)), 1)


def _row_dims(body: Body) -> list[Dim]:
    return list(dict.fromkeys(dim for sweep in body.reduced_sweeps for dim in sweep))
