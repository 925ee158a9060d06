"""What a tiling may know of a body's extents. Each answer is guarded, so a plan never depends on an earlier call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from topsc.codegen.schedule.bodies import Body, Dim
from topsc.codegen.schedule.ir import Arguments
from topsc.codegen.schedule.tiling import Tiling
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import Size, product, total

PARTIALS_SHARE = 64  # partial results stay under this fraction of the data, unless the chip would stand idle


def power_of_two(number: int) -> int:
    """The least that is no less than the number."""
    return 1 << max(0, number - 1).bit_length()


class Extents:
    def __init__(self, body: Body, uses: Sequence[Arguments], facts: Facts) -> None:
        self.body, self.uses, self.facts = body, uses, facts
        self.of = {dim: list(dict.fromkeys(use.value(dim.extent) for use in uses)) for dim in body.dims}
        self._answers: dict[tuple[Dim, int], bool] = {}

    def at_most(self, dim: Dim, limit: int) -> bool:
        """Whether a dim's mean extent is within a limit: sizes that a split deals out anew keep their mean."""
        if (dim, limit) not in self._answers:
            values = [use.value(dim.extent) for use in self.uses]
            self._answers[dim, limit] = self.facts.at_most(total(values), limit * len(values))
        return self._answers[dim, limit]

    def covering(self, dim: Dim, limit: int) -> int | None:
        """The least block, up to `limit`, that holds a dim whole in every program."""
        longest = max(self.of[dim], key=self.facts.peek)
        block = min(limit, power_of_two(self.facts.peek(longest)))
        if not all(self.facts.at_most(extent, block) for extent in (longest, *self.of[dim])):
            return None
        self.facts.at_most(longest, block // 2)  # so that a shorter row gets a plan of its own
        return block

    def fitting(self, dim: Dim, limit: int) -> int:
        """The least block, up to `limit`, that holds a dim's mean extent."""
        block = limit
        while block > 1 and self.at_most(dim, block // 2):
            block //= 2
        return block

    def is_steady(self, dim: Dim) -> bool:
        """Whether a dim's extent is an innermost size of the model, and not one that changes from call to call."""
        extents = self.of[dim]
        dealt = any(symbol.kind == "entry" for symbol in extents[0].symbols()) or self.body.counts_splits(dim)
        return len(extents) == 1 and not dealt and len(self.uses[0].loops[dim.vars[0]]) == 1

    def width(self, dim: Dim, block: int) -> int | None:
        """A row's length in whole eighths of the block that covers it, if it seems to be a width of the model.

        That is round, or has a weight. Any other length may change with each call, and keeps one kernel for each block.
        """
        body, extent, eighth = self.body, self.of[dim][0], block // 8
        has_weight = any(read.vars == set(dim.vars) and read not in body.data for read in body.reads)
        if eighth < 2 or not self.is_steady(dim) or not (has_weight or self.facts.divides(eighth // 2, extent)):
            return None
        width = next(count * eighth for count in range(5, 9) if count == 8 or self.at_most(dim, count * eighth))
        return width if self.facts.at_most(width - eighth + 1, extent) else None  # only the last chunk has a mask

    def needs_no_mask(self, tiling: Tiling, dim: Dim, is_row: bool) -> bool:
        """It asks only about a steady lane or a row, since each answer is a kernel of its own."""
        extents, block = self.of[dim], tiling.capacity(dim)
        if dim in tiling.one_block:
            askable = len(extents) == 1 or all(extent.constant is not None for extent in extents)
            return askable and all(self.facts.equal(extent, block) for extent in extents)
        if block == 1 or (len(extents) == 1 and extents[0] % block == 0):
            return True
        is_asked = (dim.lane and self.is_steady(dim)) or (is_row and len(extents) == 1)
        return is_asked and self.facts.divides(block, extents[0])

    @cached_property
    def rows(self) -> Size:
        """How many points the outer dims have, in all uses."""
        return total(product(use.value(dim.extent) for dim in self.body.dims if dim.outer) for use in self.uses)

    def affordable(self, use: Arguments) -> Size:
        """How many shares of a column keep the partial results small beside the data."""
        body = self.body
        reduced = product(use.value(dim.extent) for dim in body.dims if all(dim in t.reduced for t in body.columns))
        data = sum(access.dtype.itemsize * access.interleave for access in body.data)
        partial = sum(task.write.dtype.itemsize for task in body.columns if task.write)
        return reduced * data // (partial * PARTIALS_SHARE)
