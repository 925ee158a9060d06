"""How a body's loops are dealt out to tiles and programs. `candidates.py` makes the choices."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from topsc.codegen.schedule.bodies import Access, Body, Dim, Read, Sweep, Task

ACCESS_BYTES = 16  # what one thread moves in one instruction


@dataclass(frozen=True, eq=False)
class Tiling:
    """Each dim has a block. One of `one_block` fits in it, and one of `unmasked` is a whole number of them.

    Several programs share the loop over the `shared` outer dims, or, in a spread body, the loops that only store.
    A `lean` body saves registers by loading a weight only where it is used, and one that `rereads` keeps no row from
    one stage to the next. With several `chunks`, the row is so many blocks, with no loop over them. The innermost
    loops over data have `depth` turns under way.
    """

    body: Body
    warps: int
    blocks: Mapping[Dim, int]
    one_block: frozenset[Dim]
    unmasked: frozenset[Dim] = frozenset()
    shared: Sweep = ()
    lean: bool = False
    rereads: bool = False
    chunks: int = 1
    depth: int = 1

    @property
    def has_parts(self) -> bool:
        return bool(self.shared) or self.body.spread

    def capacity(self, dim: Dim) -> int:
        """How many elements of a dim a program has at a time."""
        return self.blocks[dim] * (1 if dim.outer else self.chunks)

    def is_tiled(self, dim: Dim) -> bool:
        return self.blocks[dim] > 1 or dim in self.one_block

    @property
    def grid(self) -> Sweep:
        """The dims whose blocks go to different programs."""
        return tuple(d for d in self.body.dims if d.outer and d not in self.one_block and d not in self.shared)

    def loops(self, sweep: Sweep) -> list[Sweep]:
        """A sweep's loops, outermost first. A column keeps one running total, so the dims that it keeps go outside."""
        looped = [dim for dim in sweep if dim not in self.one_block]
        columns = [task for task in self.body.columns if task.terms[0][0] == sweep]
        kept = tuple(dim for dim in looped if any(dim not in task.reduced for task in columns))
        return [loop for loop in (kept, tuple(dim for dim in looped if dim not in kept)) if loop]

    def run(self, task: Task, sweep: Sweep) -> int | None:
        """How many neighbours a thread folds before it adds to a running total, where totals would crowd registers."""
        body = self.body
        rivals = [t for t in body.tasks if t.reduces and t.stage == task.stage and any(s == sweep for s, _ in t.terms)]
        last = [dim for dim in body.dims if (dim.outer or dim in sweep) and self.is_tiled(dim)][-1:]
        run = ACCESS_BYTES // body.itemsize
        crowded = len(rivals) > 1 or task.op in ("var", "sumexp")
        return (
            run
            if crowded and last and last[0].lane and last[0] in task.reduced and self.blocks[last[0]] >= 2 * run
            else None
        )

    def repeats(self, access: Access) -> Sweep:
        """The rows of a tile that each load a weight for themselves.

        Triton deals a load out among the threads, unless it has fewer elements than they are. A weight that is dealt
        out thinly would be a narrow load, and would then go through shared memory to reach its rows.
        """
        body = self.body
        length = math.prod(self.blocks[dim] for dim in body.spanned(access))
        rows = (dim for dim in body.dims if dim.outer and not dim.lane and self.blocks[dim] > 1)
        thin = body.lane(access) and 32 * self.warps <= length < 32 * self.warps * ACCESS_BYTES // access.dtype.itemsize
        return tuple(dim for dim in rows if access.address.vars.isdisjoint(dim.vars)) if thin else ()

    def is_fixed(self, dims: Sweep) -> bool:
        """Whether what varies along these dims is the same for all the rows that follow one another."""
        return not any(dim in self.shared if self.shared else dim.outer and not dim.lane for dim in dims)

    def is_late(self, read: Read) -> bool:
        return self.lean and self.body.is_weight(read) and self.is_fixed(self.body.dims_of(read.vars))

    def eviction(self, read: Read, stage: int) -> str | None:
        """The cache's hint for a load that an earlier stage has made. It also keeps Triton from merging the two."""
        body = self.body
        row = tuple(dim for dim in body.spanned(read) if not dim.outer)
        if not (row and (self.rereads or self.loops(row))) or stage not in body.stages_of.get(read, ())[1:]:
            return None
        is_done = stage == body.stages_of[read][-1] and read in body.data and not body.finishing
        return "evict_first" if is_done else "evict_last" if self.rereads else None

    def unsummed(self, task: Task) -> Sweep:
        """The reduced dims whose blocks each give a column a partial result of their own."""
        apart = [dim for loop in self.loops(task.terms[0][0]) if not task.reduced.issuperset(loop) for dim in loop]
        return tuple(dim for dim in (*self.grid, *apart) if dim in task.reduced)
