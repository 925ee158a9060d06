"""Writes the loops whose positions come from data: a bisection, and a sum over a segment."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from topsc.codegen.kernel.builder import FunctionBuilder
from topsc.codegen.kernel.ir import Assignment, Expr, Loop
from topsc.codegen.kernel.tiles import TileAxes, cast, chain, filled, infix, intrinsic, literal, name, over
from topsc.dsl.ir.dtypes import DType

_AT_ONCE = 4  # rows of a segment whose loads are in flight together


class ProbeWriter:
    """`entry` writes the value at a position, which is of the dtype `counting` and at most `extent`."""

    def __init__(self, builder: FunctionBuilder, extent: Expr, counting: DType, entry: Callable[[Expr], Expr]) -> None:
        self.builder, self.extent, self.counting, self.entry = builder, extent, counting, entry

    def _carried(self, hint: str, axes: TileAxes, dtype: DType) -> Expr:
        return self.builder.unpack([hint], replace(filled(axes, literal(0), dtype), depth=self.builder.depth))[0]

    def _open(self, hint: str) -> Expr:
        counter = self.builder.fresh(hint, self.builder.depth)
        self.builder.open()
        return name(counter, depth=self.builder.depth)

    def _close(self, counter: Expr, end: Expr, step: Expr) -> None:
        self.builder.close(Loop(counter.attribute, filled((), literal(0), self.counting), end, step, ()))

    def bisected(self, axes: TileAxes) -> Expr:
        """All lanes take the same steps, and stay in range whatever the entries are."""
        builder, found = self.builder, self._carried("found", axes, self.counting)
        ruled_out = self._open("ruled_out")
        half = builder.define("half", infix(infix(infix(self.extent, "-", ruled_out), "+", 1), "//", 2))
        is_past = self.entry(builder.define("probe", infix(infix(found, "+", half), "-", 1)))
        builder.write(Assignment((found.attribute,), over(intrinsic("where", is_past, literal(0), half), axes), "+"))
        self._close(ruled_out, self.extent, half)
        return cast(found, DType.i64)

    def summed(self, start: Expr, stop: Expr, live: Expr | None, axes: TileAxes, dtype: DType) -> Expr:
        """The loop runs as long as the tile's longest segment."""
        builder, extent = self.builder, self.extent

        def clamped(hint: str, offset: Expr) -> Expr:
            inside = intrinsic("minimum", intrinsic("maximum", offset, literal(0)), extent)
            return builder.define(hint, cast(inside, self.counting))

        start = clamped("start", start)
        length = infix(clamped("stop", stop), "-", start)
        length = builder.define("length", intrinsic("where", live, length, literal(0)) if live else length)
        longest = builder.define("longest", replace(intrinsic("max", length), axes=()) if length.axes else length)
        total = self._carried("segment_sum", axes, dtype)
        done, terms = self._open("done"), []
        for way in range(_AT_ONCE):
            step = infix(done, "+", way) if way else done
            row = intrinsic("where", infix(step, "<", length), infix(start, "+", step), extent)
            terms.append(builder.define("term", self.entry(builder.define("probe", row))))
            builder.scopes[-1].known.clear()
        together = chain("+", terms)
        assert together
        builder.write(Assignment((total.attribute,), over(together, axes), "+"))
        self._close(done, longest, literal(_AT_ONCE))
        return total
