"""Writes a body's scalar expressions, addresses, loads and stores as Triton."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import groupby

from topsc.codegen.kernel.arguments import Arguments
from topsc.codegen.kernel.arithmetic import number, spelled, strong, type_name
from topsc.codegen.kernel.loops import LoopWriter
from topsc.codegen.kernel.sheet import (
    ATOM,
    SUM,
    Axis,
    Code,
    Sheet,
    call,
    chain,
    infix,
    permuted,
    shape_of,
    together,
    widened,
)
from topsc.codegen.lower.indices import Choice, Div, Guard, Index, Lookup, Mod, Term, Var
from topsc.codegen.lower.scalars import Apply, Holds, Literal, Position, Scalar, ordered
from topsc.codegen.schedule.bodies import Access, Dim, Read, Total, Way, Write
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.symbolic.reals import FloatSymbol, Formula, Number, evaluate
from topsc.dsl.symbolic.sizes import Size
from topsc.grammar.source import Span

LONGEST_INLINE = 56
_NOUNS = {"add": "plus", "sub": "minus", "mul": "times", "div": "over", "where": "chosen", "convert": "cast"}
_NOUNS |= {"fma": "plus", "div_rn": "over", "sqrt_rn": "sqrt", "pow_rn": "pow", "quick_exp": "exp"}


def _is_known(number: Number) -> bool:
    if isinstance(number, Formula):
        return all(map(_is_known, number.args))
    return number.constant is not None if isinstance(number, Size) else not isinstance(number, FloatSymbol)


class ExpressionWriter:
    """A value gets a name if the spec gave it one, or it is used twice, or its text grows long."""

    def __init__(self, sheet: Sheet, loops: LoopWriter, arguments: Arguments) -> None:
        self.sheet, self.loops, self.arguments = sheet, loops, arguments
        group = arguments.group
        self.body, self.origins = group.body, group.fillings[0].origins
        self.checks_indices = False
        self.uses = Counter(operand for value in self.body.scalars for operand in value.operands)
        self.uses.update(value for task in self.body.tasks for _, value in task.terms)
        # A load and its conversion to f32 are one line.
        self.widening: dict[Scalar, Scalar] = {
            value.args[0]: value
            for value in self.body.scalars
            if isinstance(value, Apply) and value.op == "convert"
            if isinstance(value.args[0], Read) and self.uses[value.args[0]] == 1
        }
        self.stems: dict[Scalar, str] = {}

    def prefetch(self, roots: list[Scalar]) -> None:
        """Issues the loads that can be made now, so that they are in flight together."""
        waiting: set[Scalar] = set()
        for value in () if self.loops.tiling.lean else ordered(roots):
            if (isinstance(value, Total) and not self.sheet.find(value)) or not waiting.isdisjoint(value.operands):
                waiting.add(value)
            elif isinstance(value, Read) and self.loops.reaches(value.vars):
                self.value(self.widening.get(value, value))

    def value(self, root: Scalar) -> Code:
        for value in ordered([root], lambda value: self.sheet.find(value) is not None):
            code = self._spell(value)
            if value not in self.widening:
                code = self._named(value, code)
            self.sheet.keep(value, code)
        return self.sheet.find(root)

    def span(self, value: Scalar) -> Span | None:
        origin = self.origins.get(value)
        if origin is None and isinstance(value, Apply) and value.op == "convert":
            return self.span(value.args[0])
        return origin.span if origin else None

    def _named(self, value: Scalar, code: Code) -> Code:
        loaded = isinstance(value, Apply) and self.widening.get(value.args[0]) is value
        origin = self.origins.get(value) or (self.origins.get(value.operands[0]) if loaded else None)
        read = value.operands[0] if loaded else value
        carriers = sorted(value.operands, key=lambda operand: not operand.dtype.is_float)  # data before masks
        stem = next((self.stems[operand] for operand in carriers if operand in self.stems), None)
        if origin and origin.name and not isinstance(value, Literal):
            hint = self.stems[value] = origin.name
        elif isinstance(read, Read):
            hint = self.stems[value] = self.arguments.buffers[read.slot][0].name
        else:
            noun = _NOUNS.get(value.op, value.op) if isinstance(value, Apply) else type(value).__name__.lower()
            hint = f"{stem}_{noun}" if stem else noun
            self.stems |= {value: stem} if stem and noun != "uniform" else {}
            if self.uses[value] <= 1 and len(code.text) <= LONGEST_INLINE:
                return code
        return self.sheet.define(hint, code, None if isinstance(read, Read) else self.span(value))

    def _spell(self, value: Scalar) -> Code:
        match value:
            case Literal():
                return self._literal(value)
            case Position(index):
                return call("tl.cast", self.index(index), "tl.int64")
            case Holds(guard):
                tests = chain("&", self.tests(guard))
                assert tests is not None
                return tests
            case Apply(_, args):
                return spelled(self.sheet, value, [self.sheet.find(arg) for arg in args])
            case Read():
                return self._read(value)
            case Way(read, which):
                return self.sheet.find(("way", read, which))
        raise AssertionError(f"{value} is used before it is reduced")

    def _literal(self, value: Literal) -> Code:
        known, dtype = value.value, value.dtype
        if isinstance(known, Size) and not dtype.is_float:
            constant = self.arguments.constant(known)
            if constant is not None:
                return number(constant, dtype)
            argument = self.arguments.size(known, wide=True)
            return (
                infix(argument, "!=", Code("0")) if dtype is DType.bool else call("tl.cast", argument, type_name(dtype))
            )
        if _is_known(known):
            return number(evaluate(known, {}), dtype)
        code = self.arguments.real(known, wide=dtype is DType.f64)
        if dtype.is_float:
            return code if dtype is DType.f32 else strong(code, dtype)
        return spelled(self.sheet, Apply("convert", (Literal(known, DType.f32),), dtype), [code])

    def tests(self, guard: Guard) -> list[Code]:
        """Each is a tensor even if both sides are known to the host."""
        size = self.arguments.size
        sides = ((self.index(test.index), test.op, size(test.bound)) for test in guard)
        return [infix(call("tl.cast", left, "tl.int64") if left.weak else left, op, right) for left, op, right in sides]

    def _term(self, term: Term) -> Code:
        if isinstance(term, Var):
            return self.loops.var(term)
        if known := self.sheet.find(term):
            return known
        match term:
            case Div(x, by) | Mod(x, by):
                dividend = self.sheet.define("flat", self.index(x))
                code = infix(dividend, "//" if isinstance(term, Div) else "%", self.arguments.size(by))
                code = self.sheet.define("quotient" if isinstance(term, Div) else "remainder", code)
            case Choice(test, then, otherwise):
                choice = call("tl.where", *self.tests((test,)), self.index(then), self.index(otherwise))
                code = self.sheet.define("source", choice)
            case Lookup():
                code = self._lookup(term)
        return self.sheet.keep(term, code)

    def _lookup(self, term: Lookup) -> Code:
        sheet, extent, zero = self.sheet, self.arguments.size(term.extent), Code("0", weak=True)
        index = sheet.define("index", strong(self.value(term.value), DType.i64))
        index = sheet.define("wrapped", call("tl.where", infix(index, "<", zero), infix(index, "+", extent), index))
        fine = sheet.define("in_range", infix(infix(index, ">=", zero), "&", infix(index, "<", extent)))
        tests = self.tests(term.guard)
        mask = self.loops.mask(together([fine, *tests])[1], *tests)
        claim = fine if mask is None else infix(fine, "|", Code(f"~{mask.at(ATOM)}", mask.axes, mask.depth))
        sheet.write(f'tl.device_assert({claim.text}, "index out of range")', claim.depth)
        self.checks_indices = True
        safe = call("tl.where", fine, index, zero)
        safe = replace(safe, text=safe.text + ".to(tl.int32)" * (not self.arguments.wide))
        return sheet.define("position", safe)

    def _summands(self, index: Index, lane: tuple[Dim, int] | None = None) -> list[Code]:
        """An index as a sum for each shape of tile, from the smallest. `lane` is walked as an interleaving."""
        signed: list[tuple[bool, Code]] = []
        for term, step in index.terms.items():
            if lane is not None and term is lane[0].vars[0]:
                signed.append((False, self.loops.index(*lane)))
            elif (constant := self.arguments.constant(step)) != 0:
                code = self._term(term)
                signed.append(
                    (constant == -1, code if constant in (1, -1) else infix(code, "*", self.arguments.size(step)))
                )
        if (constant := self.arguments.constant(index.offset)) != 0:
            known = constant is not None and constant < 0
            signed.append(
                (known, Code(str(-constant), weak=True) if known and constant else self.arguments.size(index.offset))
            )
        sums = []
        signed.sort(key=lambda item: (len(item[1].axes), item[1].axes, item[0]))
        for _, alike in groupby(signed, key=lambda item: item[1].axes):
            (negative, code), *others = alike
            code = replace(code, text=f"-{code.at(ATOM)}", binding=SUM) if negative else code
            for negative, other in others:
                code = infix(code, "-" if negative else "+", other)
            sums.append(code)
        return sums

    def index(self, index: Index) -> Code:
        return chain("+", self._summands(index)) or Code("0", weak=True)

    def _interleaved(self, access: Access) -> tuple[Dim, int] | None:
        """The lane of an interleaving, if a tile has it as an axis."""
        lane = self.body.lane(access)
        if access.ways == 1 or lane is None or not self.loops.tiling.is_tiled(lane):
            return None
        return lane, access.ways

    def locate(
        self, access: Access, more: list[Code], tests: list[Code], repeats: tuple[Axis, ...] = ()
    ) -> tuple[Code, Code | None]:
        """An access's pointers, moved on by `more` and repeated along some axes, and its mask, narrowed by `tests`."""
        name = self.arguments.buffers[access.slot][0].name
        parts = [self.arguments.pointer(access.slot)]
        for part in [*more, *self._summands(access.address, self._interleaved(access))]:
            if part.axes and part.binding == SUM:
                part = self.sheet.define(f"{name}_rows", part)
            parts.append(replace(part, binding=SUM + 1) if part.binding == SUM and part.text[0] != "-" else part)
        tests = [*self.tests(access.guard), *tests]
        pointers = chain("+", parts)
        assert pointers is not None
        _, axes, _ = together([pointers, *tests])
        mask, everything = self.loops.mask(axes, *tests), tuple(sorted({*axes, *repeats}))
        return widened(pointers, everything), mask and mask.over(everything)

    def _read(self, read: Read) -> Code:
        def load(*more: Code) -> Code:
            pointers, mask = self.locate(read, list(more), [], self.loops.axes(self.loops.tiling.repeats(read)))
            loaded = call("tl.load", pointers, *filter(None, [mask]))
            return replace(loaded, depth=self.sheet.depth) if self.loops.tiling.lean else loaded

        if read.ways == 1:
            return load()
        name = self.arguments.buffers[read.slot][0].name
        ways = [Way(read, which, read.dtype) for which in range(read.ways)]
        hints = [(self.origins[way].name if way in self.origins else None) or f"{name}_{way.which}" for way in ways]
        if (lane := self._interleaved(read)) is None:
            whole = load()
            parts = [self.sheet.define(hint, load(Code(str(at))) if at else whole) for at, hint in enumerate(hints)]
            whole = parts[0]
        else:
            whole = self.sheet.define(name, load())
            axes = (*whole.axes[:-1], self.loops.axis(lane[0]))
            pairs = Code(
                f"tl.split(tl.reshape({whole.text}, {shape_of(axes, *['2'] * (read.ways // 2))}))", axes, whole.depth
            )
            parts = self.sheet.unpack(hints if read.ways == 2 else [f"{name}_even", f"{name}_odd"], pairs)
            if read.ways == 4:
                even, odd = (self.sheet.unpack(hints[at::2], call("tl.split", half)) for at, half in enumerate(parts))
                parts = [even[0], odd[0], even[1], odd[1]]
            parts = [self.sheet.define(part.text, permuted(part, tuple(sorted(axes)))) for part in parts]
        for which, part in enumerate(parts):
            self.sheet.keep(("way", read, which), part)
        return whole

    def store(
        self, write: Write, values: list[Code], more: list[Code], tests: list[Code], atomic: bool = False
    ) -> list[str]:
        """The lines that store values, one for each way."""
        values = [strong(value, write.dtype) for value in values]
        if (lane := self._interleaved(write)) is not None:
            tile = self.loops.axes(self.loops.dims_of(write.address.vars))
            axes = tuple(sorted(tile, key=lambda axis: axis == self.loops.axis(lane[0])))
            full = [permuted(widened(value, tile), axes) for value in values]
            if write.ways == 4:
                full = [call("tl.join", full[0], full[2]), call("tl.join", full[1], full[3])]
            joined = self.sheet.define("joined", call("tl.join", *full))
            axes = (*axes[:-1], self.loops.axis(*lane))
            values = [Code(f"tl.reshape({joined.text}, {shape_of(axes)})", axes, joined.depth)]
        lines = []
        for way, value in enumerate(values):
            # Every element of an atomic add counts, even if several go to one address.
            spanning = [Code(f"tl.zeros({shape_of(axes)}, tl.int32)", axes)] if (axes := self._unspanned(write)) else []
            pointers, mask = self.locate(write, more + [Code(str(way))] * bool(way) + spanning, tests)
            if atomic:  # unlike a store, it does not add the leading axes
                value, mask = widened(value, pointers.axes), mask and widened(mask, pointers.axes)
            options: list[Code | str] = [*filter(None, [mask]), *['sem="relaxed"'] * atomic]
            lines.append(call("tl.atomic_add" if atomic else "tl.store", pointers, value, *options).text)
        return lines

    def _unspanned(self, write: Write) -> tuple[Axis, ...]:
        """The axes of a store's tile along which its address stays the same."""
        task = next(task for task in self.body.tasks if task.write is write)
        dims = [dim for dim in self.body.dims if (dim.outer or dim in task.terms[0][0]) and dim not in task.reduced]
        return self.loops.axes(dim for dim in dims if write.address.vars.isdisjoint(dim.vars))
