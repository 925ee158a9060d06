"""Writes a body's loops: from the program id and loop counters to each variable's tile of indices and its mask."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from topsc.codegen.kernel.arguments import Arguments, loop_name
from topsc.codegen.kernel.sheet import Axis, Code, Sheet, call, chain, infix
from topsc.codegen.lower.indices import Var
from topsc.codegen.schedule.bodies import Dim, Sweep
from topsc.codegen.schedule.tiling import Tiling


class LoopWriter:
    """`part` is which of the programs that share a loop this one is."""

    def __init__(self, sheet: Sheet, tiling: Tiling, arguments: Arguments) -> None:
        self.sheet, self.tiling, self.arguments = sheet, tiling, arguments
        self.dims = tiling.group.body.dims
        self.part: Code | None = None
        filling = tiling.group.fillings[0]
        for dim in self.dims:
            default = "col" if dim.lane else "row" if dim.outer else "step"
            for var, letter in zip(dim.vars, "ijkmnpqrstuv" * len(dim.vars), strict=False):
                arguments.labels[var] = loop_name(filling, var, letter if len(dim.vars) > 1 else default)
            arguments.labels[dim] = default if len(dim.vars) > 1 else arguments.labels[dim.vars[0]]

    def axis(self, dim: Dim, ways: int = 1) -> Axis:
        """An interleaving comes after all other axes, where a reshape can take it apart."""
        length, position = self.arguments.block(dim, self.tiling.blocks[dim]), self.dims.index(dim)
        return Axis(position, length) if ways == 1 else Axis(position + ways * len(self.dims), f"{ways} * {length}")

    def axes(self, dims: Iterable[Dim]) -> tuple[Axis, ...]:
        return tuple(sorted(self.axis(dim) for dim in dims if self.tiling.is_tiled(dim)))

    def count(self, dim: Dim) -> Code:
        """How many blocks a dim has."""
        extent = self.arguments.size(dim.extent)
        if not self.tiling.is_tiled(dim):
            return extent
        blocks = call("tl.cdiv", extent, self.axis(dim).length)
        if extent.weak:
            return Code(str(-(-int(extent.text) // self.tiling.blocks[dim])), weak=True)
        return self.sheet.define(f"{self.arguments.labels[dim]}_blocks", blocks)

    def block(self, dim: Dim) -> Code:
        """Which block of a dim is at hand."""
        return self.sheet.find(("block", dim))

    def _deal(self, counter: Code, dims: Sweep) -> None:
        """Takes a counter apart into a block of each dim, the last fastest."""
        for at in reversed(range(len(dims))):
            count = self.count(dims[at]) if at else None
            self.sheet.keep(("block", dims[at]), counter if count is None else infix(counter, "%", count))
            if count is not None:
                counter = infix(counter, "//", count)
                counter = self.sheet.define("rest", counter) if at > 1 else counter
        for dim in dims:
            self._introduce(dim)

    def _introduce(self, dim: Dim) -> None:
        for var in dim.vars:
            self.var(var)
        self.live(dim)

    def start(self, pid: Code) -> None:
        grid = self.tiling.grid
        if self.tiling.parts is not None:
            others = chain("*", map(self.count, grid))
            others = others and self.sheet.define("tiles", others)
            self.part = self.sheet.define("part", infix(pid, "//", others)) if others else pid
            pid = self.sheet.define("tile", infix(pid, "%", others)) if others else pid
        self._deal(pid, grid)
        for dim in self.dims:
            if dim in self.tiling.covered:
                self._introduce(dim)

    @contextmanager
    def loop(self, dims: Sweep, shared: bool = False, backwards: bool = False) -> Iterator[None]:
        """One loop over all blocks of these dims; if `shared`, over every `parts`-th. (`range` fails to interpret.)"""
        sheet = self.sheet
        end = chain("*", map(self.count, dims))
        assert end is not None
        first, step = "tl.full([], 0, tl.int64)" if self.arguments.wide else "0", "1"
        if shared:
            assert self.part is not None and self.tiling.parts is not None
            first, step = self.part.text, self.arguments.size(self.tiling.parts).text
        label = self.arguments.labels[dims[0]]
        hint = "block" if len(dims) > 1 else f"{label}_block" if self.tiling.is_tiled(dims[0]) else label
        counter = sheet.fresh(hint, sheet.depth)
        sheet.open()
        self._deal(Code(counter, depth=sheet.depth), dims)
        yield
        if backwards:
            last = f"tl.full([], {end.text} - 1, tl.int64)" if self.arguments.wide and end.weak else f"{end.text} - 1"
            sheet.close([f"{counter} = {last}", f"while {counter} >= 0:"], f"{counter} -= 1")
        else:
            sheet.close([f"{counter} = {first}", f"while {counter} < {end.text}:"], f"{counter} += {step}")

    def index(self, dim: Dim, ways: int = 1) -> Code:
        """A dim's indices; with `ways`, those of an interleaving that many times as long."""
        if known := self.sheet.find(("index", dim, ways)):
            return known
        code = self.block(dim)
        if self.tiling.is_tiled(dim):
            axis = self.axis(dim, ways)
            lanes = Code(f"tl.arange(0, {axis.length})" + ".to(tl.int64)" * self.arguments.wide, (axis,))
            length = Code(axis.length if ways == 1 else f"({axis.length})")
            code = lanes if dim in self.tiling.covered else infix(infix(code, "*", length), "+", lanes)
        name = self.arguments.labels[dim] + "_interleaved" * (ways > 1)
        return self.sheet.keep(("index", dim, ways), self.sheet.define(name, code))

    def var(self, var: Var) -> Code:
        if known := self.sheet.find(var):
            return known
        dim = next(dim for dim in self.dims if var in dim.vars)
        code, at = self.index(dim), dim.vars.index(var)
        for inner in reversed(dim.vars[at + 1 :]):
            code = infix(code, "//", self.arguments.size(inner.extent))
        code = infix(code, "%", self.arguments.size(var.extent)) if at else code
        return self.sheet.keep(var, self.sheet.define(self.arguments.labels[var], code))

    def live(self, dim: Dim, ways: int = 1) -> Code | None:
        if dim in self.tiling.exact:
            return None
        extent = self.arguments.size(dim.extent)
        end = extent if ways == 1 else infix(Code(str(ways), weak=True), "*", extent)
        index = self.index(dim, ways)
        return self.sheet.define(f"{index.text}_live", infix(index, "<", end))

    def mask(self, axes: Iterable[Axis], *more: Code) -> Code | None:
        """Which elements of a tile with these axes exist, and pass the tests in `more`."""
        lives: list[Code] = []
        for axis in sorted(axes):
            ways, position = divmod(axis.position, len(self.dims))
            lives += filter(None, [self.live(self.dims[position], ways or 1)])
        mask = chain("&", [*lives, *more])
        return mask and self.sheet.define("wanted" if more else "live", mask)

    def dims_of(self, variables: Iterable[Var]) -> Sweep:
        variables = set(variables)
        return tuple(dim for dim in self.dims if not variables.isdisjoint(dim.vars))

    def reaches(self, variables: Iterable[Var]) -> bool:
        """Whether the loops over these variables are open."""
        return all(dim in self.tiling.covered or self.block(dim) for dim in self.dims_of(variables))
