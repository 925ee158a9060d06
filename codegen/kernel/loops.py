"""Writes a body's loops: from the program id and loop counters to each variable's tile of indices and its mask."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from topsc.codegen.kernel.builder import FunctionBuilder
from topsc.codegen.kernel.formals import Formals
from topsc.codegen.kernel.ir import Expr, Loop, TileAxis
from topsc.codegen.kernel.tiles import cast, chain, filled, infix, intrinsic, literal, name
from topsc.codegen.lower.indices import Var
from topsc.codegen.naming.words import phrase
from topsc.codegen.schedule.bodies import Dim, Sweep
from topsc.codegen.schedule.ir import PARTS
from topsc.dsl.ir.dtypes import DType


class LoopWriter:
    """`part` is which of the programs that share a loop this one is. `chunk` and `stage` are those at hand."""

    def __init__(self, builder: FunctionBuilder, formals: Formals) -> None:
        self.builder, self.tiling, self.formals = builder, formals.group.tiling, formals
        self.dims = self.tiling.body.dims
        self.part: Expr | None = None
        self.chunk = self.stage = 0
        self._swept: set[Sweep] = set()

    def chunks(self, among: range) -> Iterator[None]:
        """Has each of these chunks at hand in turn."""
        for self.chunk in among:
            yield
        self.chunk = 0

    def chunked(self, hint: str, variables: Iterable[Var]) -> str:
        """A name with the number of the chunk at hand, if each has its own."""
        is_own = self.tiling.chunks > 1 and not all(dim.outer for dim in self.tiling.body.dims_of(variables))
        return f"{hint}_{self.chunk}" if is_own else hint

    def key(self, thing: Hashable, variables: Iterable[Var]) -> Hashable:
        """What the builder keeps a thing under.

        One that varies along the row has a value for each chunk, and for each stage that reads the row anew.
        """
        copy = self.chunk, self.stage * self.tiling.rereads
        return (
            (thing, copy) if any(copy) and not all(dim.outer for dim in self.tiling.body.dims_of(variables)) else thing
        )

    def axis(self, dim: Dim, interleave: int = 1) -> TileAxis:
        """An interleaving comes after all other axes, where a reshape can take it apart."""
        length, position = self.formals.block(dim, self.tiling.blocks[dim]), self.dims.index(dim)
        return (
            TileAxis(position, length)
            if interleave == 1
            else TileAxis(position + interleave * len(self.dims), infix(interleave, "*", length))
        )

    def axes(self, dims: Iterable[Dim]) -> tuple[TileAxis, ...]:
        return tuple(sorted(self.axis(dim) for dim in dims if self.tiling.is_tiled(dim)))

    def count(self, dim: Dim) -> Expr:
        """How many blocks a dim has."""
        extent = self.formals.size(dim.extent)
        if not self.tiling.is_tiled(dim):
            return extent
        blocks = intrinsic("cdiv", extent, self.axis(dim).length)
        if extent.weak:
            return literal(-(-extent.attribute // self.tiling.blocks[dim]))
        return self.builder.define(f"{self.formals.labels[dim]}_blocks", blocks)

    def block(self, dim: Dim) -> Expr:
        """Which block of a dim is at hand."""
        return self.builder.find(("block", dim))

    def _deal(self, counter: Expr, dims: Sweep) -> None:
        """Takes a counter apart into a block of each dim, the last fastest."""
        for at in reversed(range(len(dims))):
            count = self.count(dims[at]) if at else None
            self.builder.keep(("block", dims[at]), counter if count is None else infix(counter, "%", count))
            if count is not None:
                counter = infix(counter, "//", count)
                counter = self.builder.define("rest", counter) if at > 1 else counter
        for dim in dims:
            self._introduce(dim)

    def _introduce(self, dim: Dim) -> None:
        for var in dim.vars:
            self.var(var)
        self.live(dim)

    def start(self, pid: Expr) -> None:
        grid = self.tiling.grid
        if self.tiling.has_parts:
            others = chain("*", map(self.count, grid))
            others = others and self.builder.define("tiles", others)
            self.part = self.builder.define("part", infix(pid, "//", others)) if others else pid
            is_index = len(grid) == 1 and not self.tiling.is_tiled(grid[0])
            hint = self.formals.labels[grid[0]] if is_index else "tile"
            pid = self.builder.define(hint, infix(pid, "%", others)) if others else pid
        self._deal(pid, grid)
        for dim in self.dims:
            if dim in self.tiling.one_block:
                self._introduce(dim)

    @contextmanager
    def loop(self, dims: Sweep, shared: bool = False, backwards: bool = False, stages: int = 1) -> Iterator[None]:
        """One loop over all blocks of these dims; if `shared`, over every `parts`-th."""
        builder, wide = self.builder, self.formals.wide
        end = chain("*", map(self.count, dims))
        assert end is not None
        first, step = infix(end, "-", 1) if backwards else literal(0), literal(1)
        first = filled((), first, DType.i64) if wide and first.weak else first
        if shared:
            assert self.part is not None
            first, step = self.part, self.formals.size(PARTS)
        label = self.formals.labels[dims[0]]
        hint = "block" if len(dims) > 1 else f"{label}_block" if self.tiling.is_tiled(dims[0]) else label
        counter = builder.fresh(hint + "_again" * (dims in self._swept), builder.depth)
        self._swept.add(dims)
        builder.open()
        self._deal(name(counter, depth=builder.depth), dims)
        yield
        builder.close(Loop(counter, first, None if backwards else end, step, (), stages))

    def index(self, dim: Dim, interleave: int = 1) -> Expr:
        """A dim's indices; with `interleave`, those of an interleaving that many times as long."""
        if known := self.builder.find(self.key(("index", dim, interleave), dim.vars)):
            return known
        index = self.block(dim)
        if self.tiling.is_tiled(dim):
            axis = self.axis(dim, interleave)
            lanes = replace(intrinsic("arange", literal(0), axis.length), axes=(axis,))
            lanes = cast(lanes, DType.i64) if self.formals.wide else lanes
            if dim not in self.tiling.one_block:
                index = infix(infix(index, "*", axis.length), "+", lanes)
            elif self.chunk and not dim.outer:
                index = infix(infix(self.chunk, "*", axis.length) if self.chunk > 1 else axis.length, "+", lanes)
            else:
                index = lanes
        hint = self.chunked(self.formals.labels[dim] + "_interleaved" * (interleave > 1), dim.vars)
        return self.builder.keep(self.key(("index", dim, interleave), dim.vars), self.builder.define(hint, index))

    def var(self, var: Var) -> Expr:
        if known := self.builder.find(self.key(var, [var])):
            return known
        dim = next(dim for dim in self.dims if var in dim.vars)
        index, at = self.index(dim), dim.vars.index(var)
        for inner in reversed(dim.vars[at + 1 :]):
            index = infix(index, "//", self.formals.size(inner.extent))
        index = infix(index, "%", self.formals.size(var.extent)) if at else index
        return self.builder.keep(self.key(var, [var]), self.builder.define(self.formals.labels[var], index))

    def live(self, dim: Dim, interleave: int = 1) -> Expr | None:
        if dim in self.tiling.unmasked or (not dim.outer and self.chunk < self.tiling.chunks - 1):
            return None
        extent = self.formals.size(dim.extent)
        end = extent if interleave == 1 else infix(interleave, "*", extent)
        index = self.index(dim, interleave)
        return self.builder.define(f"{index.attribute}_live", infix(index, "<", end))

    def mask(self, axes: Iterable[TileAxis], *more: Expr) -> Expr | None:
        """Which elements of a tile with these axes exist, and pass the tests in `more`."""
        lives: list[Expr] = []
        for axis in sorted(axes):
            interleave, position = divmod(axis.position, len(self.dims))
            lives += filter(None, [self.live(self.dims[position], interleave or 1)])
        mask = chain("&", [*lives, *more])
        tested = next((x.attribute for test in more for x in test.walk() if x.op == "name"), None)
        hint = phrase(tested and tested.replace("_safe", ""), "mask") if more else "live"
        return mask and self.builder.define(hint, mask)

    def reaches(self, variables: Iterable[Var]) -> bool:
        """Whether the loops over these variables are open."""
        return all(dim in self.tiling.one_block or self.block(dim) for dim in self.tiling.body.dims_of(variables))
