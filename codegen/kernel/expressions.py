"""Writes a body's scalar expressions, addresses, loads and stores in the kernel IR."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import groupby

from topsc.codegen.kernel import tiles
from topsc.codegen.kernel.arithmetic import applied, number, strong
from topsc.codegen.kernel.builder import FunctionBuilder
from topsc.codegen.kernel.formals import Formals
from topsc.codegen.kernel.ir import Assert, Expr, Store, TileAxis
from topsc.codegen.kernel.loops import LoopWriter
from topsc.codegen.kernel.probes import ProbeWriter
from topsc.codegen.kernel.reductions import Reducer
from topsc.codegen.kernel.tiles import (
    axes_of,
    cast,
    chain,
    infix,
    intrinsic,
    literal,
    over,
    permuted,
    prefix,
    reshaped,
    shape_of,
    type_of,
    widened,
)
from topsc.codegen.lower.indices import Choice, Div, Index, Lookup, Mod, Predicate, Term, Var, index_of
from topsc.codegen.lower.scalars import Apply, Holds, Literal, Position, Probing, Running, Scalar, ordered
from topsc.codegen.naming.words import phrase
from topsc.codegen.schedule.bodies import Access, Dim, Folded, Phase, Read, Total, Write
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import NOWHERE
from topsc.dsl.symbolic.host_floats import FloatSymbol, Formula, Number, evaluate
from topsc.dsl.symbolic.sizes import Size
from topsc.grammar.source import Span

LONGEST_INLINE = 56
_NAME_WIDTH = 6


def _is_known(number: Number) -> bool:
    if isinstance(number, Formula):
        return all(map(_is_known, number.args))
    return number.constant is not None if isinstance(number, Size) else not isinstance(number, FloatSymbol)


def _width(x: Expr) -> int:
    """About how many characters it takes, with all names alike, so that no name changes the code."""
    own = _NAME_WIDTH if x.op in ("name", "load") else len(str(x.attribute or ""))
    return own + sum(3 + _width(arg) for arg in x.args)


def _as(x: Expr, dtype: DType) -> Expr:
    """Unlike `cast`, it takes a Python number too, which is what Triton may make of an argument."""
    return intrinsic("cast", x, type_of(dtype))


def _joined(phases: list[Expr]) -> Expr:
    return intrinsic("join", _joined(phases[::2]), _joined(phases[1::2])) if phases[1:] else phases[0]


def _reassociated(pointers: Expr) -> Expr:
    """p + (a - b) = p + a - b, for scalars a and b."""
    if pointers.op != "+":
        return pointers
    left, right = pointers.args
    if right.op in ("+", "-") and not right.axes:
        first = _reassociated(replace(pointers, args=(left, right.args[0])))
        return replace(pointers, op=right.op, args=(first, right.args[1]))
    op, right = ("-", right.args[0]) if right.op == "neg" else ("+", right)
    return replace(pointers, op=op, args=(_reassociated(left), right))


class ExpressionWriter:
    """A value gets a name if the spec gave it one, or it is used twice, or its text grows long."""

    def __init__(self, builder: FunctionBuilder, loops: LoopWriter, formals: Formals) -> None:
        self.builder, self.loops, self.formals = builder, loops, formals
        group = formals.group
        self.body, self.elements, self.names = group.body, group.uses[0].elements, formals.value_names
        self.uses = Counter(operand for value in self.body.scalars for operand in value.operands)
        self.uses.update(value for task in self.body.tasks for _, value in task.terms)
        for value in self.body.scalars if group.tiling.chunks > 1 else ():  # each chunk uses a row's own values
            if self._is_in_row(value):
                self.uses.update(x for x in value.operands if isinstance(x, Apply) and not self._is_in_row(x))
        # A load and its conversion to f32 are one line.
        self.widening: dict[Scalar, Scalar] = {
            value.args[0]: value
            for value in self.body.scalars
            if isinstance(value, Apply) and value.op == "convert"
            if isinstance(value.args[0], Read) and self.uses[value.args[0]] == 1
        }
        self._defined: set[tuple[Scalar, int]] = set()  # with their chunks
        self._probes: frozenset[Term] = frozenset()  # whose loops are open

    def _is_in_row(self, value: Scalar) -> bool:
        return not all(dim.outer for dim in self.body.dims_of(value.vars))

    def prefetch(self, roots: list[Scalar], late: bool = False) -> None:
        """Issues the loads that can be made now, so that they are in flight together; if asked, the `late` ones too."""
        waiting: set[Scalar] = set()
        for value in ordered(roots):
            if (isinstance(value, Total) and not self._known(value)) or not waiting.isdisjoint(value.operands):
                waiting.add(value)
            elif not isinstance(value, Read) or value.probes or not self.loops.reaches(value.vars):
                continue
            elif late or not self.loops.tiling.is_late(value):
                self.value(self.widening.get(value, value))

    def _known(self, value: Scalar) -> Expr:
        return self.builder.find(self.loops.key(value, value.vars))

    def value(self, root: Scalar) -> Expr:
        for value in ordered([root], lambda value: self._known(value) is not None):
            if not value.probes <= self._probes or self._known(value) is not None:  # its loop will make it, or has
                continue
            made = self._built(value)
            if value not in self.widening:
                made = self._named(value, made)
            self.builder.keep(self.loops.key(value, value.vars), made)
        return self._known(root)

    def span(self, value: Scalar) -> Span | None:
        element = self.elements.get(value)
        if element is None and isinstance(value, Apply) and value.op == "convert":
            return self.span(value.args[0])
        return element.origin.span if element else None

    def _named(self, value: Scalar, made: Expr) -> Expr:
        loaded = isinstance(value, Apply) and self.widening.get(value.args[0]) is value
        read = value.operands[0] if loaded else value
        if isinstance(read, Read):
            return self.builder.define(self._chosen(value, self.names.of_load(value, read), made), made)
        is_marker = isinstance(value, Literal) and value.value == NOWHERE
        is_conversion = isinstance(value, Apply) and value.op == "convert"
        is_wanted = is_marker or value in self.names.given or self.uses[value] > 1
        if not is_wanted and (is_conversion or _width(made) <= LONGEST_INLINE):
            return made
        return self.builder.define(self._chosen(value, self.names.of_value(value), made), made, self.span(value))

    def _chosen(self, value: Scalar, wishes: list[str], made: Expr) -> str:
        wishes = [self.loops.chunked(wish, value.vars) for wish in wishes]
        if (value, self.loops.chunk) in self._defined:
            wishes.insert(1, f"{wishes[0]}_again")
        self._defined.add((value, self.loops.chunk))
        return self.builder.names.choose(wishes, made.depth)

    def _built(self, value: Scalar) -> Expr:
        match value:
            case Literal():
                return self._literal(value)
            case Position(index, dtype):
                made = self.index(index)
                return made if made.axes and dtype is DType.i32 else _as(made, dtype)
            case Holds(predicate):
                tests = chain("&", self.tests(predicate))
                assert tests is not None
                return tests
            case Apply("asserted", (claim,)):
                self._assert(self._known(claim), [], "index out of range: offsets decrease or pass the end")
                return self._known(claim)
            case Apply(_, args):
                return applied(self.builder, value, [self._known(arg) for arg in args])
            case Running():
                return self._running(value)
            case Folded(op, x, along, dtype):
                axis, reducer = self.loops.axes(self.body.dims_of(along.vars)), Reducer(self.builder, op, dtype, "")
                tile = reducer.masked(self._known(x), self.loops.mask(axis))
                return reducer.result(reducer.fold([widened(tile, tuple(sorted({*tile.axes, *axis})))], axis))
            case Probing():
                return self._probing(value)
            case Read():
                return self._read(value)
            case Phase(read, which):
                return self.builder.find(self.loops.key(("phase", read, which), read.vars))
        raise AssertionError(f"{value} is used before it is reduced")

    def _running(self, value: Running) -> Expr:
        (dim,), x = self.body.dims_of(value.along.vars), strong(self._known(value.x), value.dtype)
        if value.reverse and (live := self.loops.live(dim)):
            x = intrinsic("where", live, x, number(0, value.dtype))
        x = widened(x, tuple(sorted({*x.axes, self.loops.axis(dim)})))
        return intrinsic("cumsum", x, literal(x.axes.index(self.loops.axis(dim))), *[literal(True)] * value.reverse)

    def _probing(self, value: Probing) -> Expr:
        (probe,) = value.probe.terms
        assert isinstance(probe, Lookup)

        def entry(position: Expr) -> Expr:
            outer, self._probes = self._probes, self._probes | {probe}
            self.builder.keep(self.loops.key(probe, value.probe.vars), position)
            made = strong(self.value(value.entry), value.entry.dtype)
            self._probes = outer
            return made

        counting = DType.i64 if self.formals.wide else DType.i32
        writer = ProbeWriter(self.builder, self.formals.size(probe.extent), counting, entry)
        axes = self.loops.axes(self.body.dims_of(value.vars))
        if value.stop is None:
            return writer.bisected(axes)
        start, stop = (strong(self._known(offset), DType.i64) for offset in (probe.value, value.stop))
        tests = self.tests(probe.predicate)
        return writer.summed(start, stop, self.loops.mask(axes_of([start, stop, *tests]), *tests), axes, value.dtype)

    def _literal(self, value: Literal) -> Expr:
        known, dtype = value.value, value.dtype
        if isinstance(known, Size) and not dtype.is_float:
            constant = self.formals.constant(known)
            if constant is not None:
                return number(constant, dtype)
            formal = self.formals.size(known, wide=True)
            return infix(formal, "!=", 0) if dtype is DType.bool else _as(formal, dtype)
        if _is_known(known):
            return number(evaluate(known, {}), dtype)
        made = self.formals.real(known, wide=dtype is DType.f64)
        if dtype.is_float:
            return made if dtype is DType.f32 else strong(made, dtype)
        return applied(self.builder, Apply("convert", (Literal(known, DType.f32),), dtype), [made])

    def tests(self, predicate: Predicate) -> list[Expr]:
        """Each is a tensor even if both sides are known to the host."""
        size = self.formals.size
        sides = ((self.index(test.index), test.op, size(test.bound)) for test in predicate)
        return [infix(_as(left, DType.i64) if left.weak else left, op, right) for left, op, right in sides]

    def _term(self, term: Term) -> Expr:
        if isinstance(term, Var):
            return self.loops.var(term)
        if known := self.builder.find(self.loops.key(term, index_of(term).vars)):
            return known
        match term:
            case Div(x, by) | Mod(x, by):
                dividend = self.builder.define("flat", self.index(x))
                made = infix(dividend, "//" if isinstance(term, Div) else "%", self.formals.size(by))
                made = self.builder.define("quotient" if isinstance(term, Div) else "remainder", made)
            case Choice(test, then, otherwise):
                choice = intrinsic("where", *self.tests((test,)), self.index(then), self.index(otherwise))
                made = self.builder.define("source", choice)
            case Lookup():
                made = self._lookup(term)
        return self.builder.keep(self.loops.key(term, index_of(term).vars), made)

    def _assert(self, claim: Expr, tests: list[Expr], message: str) -> None:
        mask = self.loops.mask(axes_of([claim, *tests]), *tests)
        claim = claim if mask is None else infix(claim, "|", prefix("not", mask))
        self.builder.write(Assert(claim, message), claim.depth)

    def _lookup(self, term: Lookup) -> Expr:
        builder, extent, zero = self.builder, self.formals.size(term.extent), literal(0)
        stem = self.names.of_index(term.value)
        index = given = builder.define(stem, strong(self.value(term.value), DType.i64))
        wrapped = intrinsic("where", infix(index, "<", zero), infix(index, "+", extent), index)
        index = builder.define(f"{stem}_wrapped", wrapped)
        fine = builder.define(f"{stem}_in_range", infix(infix(index, ">=", zero), "&", infix(index, "<", extent)))
        if term.optional:
            claim = infix(fine, "|", infix(given, "==", builder.define("nowhere", number(NOWHERE, DType.i64))))
        self._assert(claim if term.optional else fine, self.tests(term.predicate), "index out of range")
        safe = intrinsic("where", fine, index, extent if term.optional else zero)
        safe = safe if self.formals.wide else cast(safe, DType.i32)
        return builder.define(f"{stem}_safe", safe)

    def _summands(self, index: Index, lane: tuple[Dim, int] | None = None) -> list[Expr]:
        """An index as a sum for each shape of tile, from the smallest. `lane` is walked as an interleaving."""
        signed: list[tuple[bool, Expr]] = []
        for term, step in index.terms.items():
            if lane is not None and term is lane[0].vars[0]:
                signed.append((False, self.loops.index(*lane)))
            elif (constant := self.formals.constant(step)) != 0:
                made = self._term(term)
                signed.append(
                    (constant == -1, made if constant in (1, -1) else infix(made, "*", self.formals.size(step)))
                )
        if (constant := self.formals.constant(index.offset)) != 0:
            known = constant is not None and constant < 0
            signed.append((known, literal(-constant) if known and constant else self.formals.size(index.offset)))
        sums = []
        signed.sort(key=lambda item: (len(item[1].axes), item[1].axes, item[0]))
        for _, alike in groupby(signed, key=lambda item: item[1].axes):
            (negative, made), *others = alike
            made = prefix("neg", made) if negative else made
            for negative, other in others:
                made = infix(made, "-" if negative else "+", other)
            sums.append(made)
        return sums

    def index(self, index: Index) -> Expr:
        return chain("+", self._summands(index)) or literal(0)

    def _interleaved(self, access: Access) -> tuple[Dim, int] | None:
        """The lane of an interleaving, if a tile has it as an axis."""
        lane = self.body.lane(access)
        if access.interleave == 1 or lane is None or not self.loops.tiling.is_tiled(lane):
            return None
        return lane, access.interleave

    def locate(
        self, access: Access, more: list[Expr], tests: list[Expr], repeats: tuple[TileAxis, ...] = ()
    ) -> tuple[Expr, Expr | None]:
        """An access's pointers, moved on by `more` and repeated along some axes, and its mask, narrowed by `tests`."""
        parts = [self.formals.pointer(access.slot)]
        for part in [*more, *self._summands(access.address, self._interleaved(access))]:
            is_sum = part.axes and part.op in ("+", "-", "neg")
            parts.append(self.builder.find(part) or self._offsets(access, part) if is_sum else part)
        tests = [*self.tests(access.predicate), *tests]
        pointers = chain("+", parts)
        assert pointers is not None
        axes = axes_of([pointers, *tests])
        mask, everything = self.loops.mask(axes, *tests), tuple(sorted({*axes, *repeats}))
        return widened(_reassociated(pointers), everything), mask and over(mask, everything)

    def _offsets(self, access: Access, part: Expr) -> Expr:
        """Names a part of an address after its tensor; or after its loops, if another tensor has it too."""
        made = {term: self.builder.find(self.loops.key(term, index_of(term).vars)) for term in access.address.terms}
        own = {term: index for term, index in made.items() if index and index.axes == part.axes}
        if not self.formals.is_common(access.slot, {term: access.address.terms[term] for term in own}):
            return self.builder.define(f"{self.names.tensors[access.slot]}_offsets", part)
        labels = [self.formals.labels[term] for term in own if isinstance(term, Var)]
        return self.builder.define(phrase(*labels, "offsets"), part)

    def _read(self, read: Read) -> Expr:
        def load(*more: Expr) -> Expr:
            pointers, mask = self.locate(read, list(more), [], self.loops.axes(self.loops.tiling.repeats(read)))
            policy = self.loops.tiling.eviction(read, self.loops.stage)
            options = filter(None, [mask, Expr("eviction", (), policy) if policy else None])
            loaded = tiles.load(self.formals.pointer(read.slot).attribute, pointers, *options)
            return replace(loaded, depth=self.builder.depth) if self.loops.tiling.is_late(read) else loaded

        if read.interleave == 1:
            return load()
        name = self.names.tensors[read.slot]
        phases = [Phase(read, which, read.dtype) for which in range(read.interleave)]
        hints = [self.loops.chunked(self.names.of_phase(phase), read.vars) for phase in phases]
        if (lane := self._interleaved(read)) is None:
            whole = load()
            parts = [self.builder.define(hint, load(literal(at)) if at else whole) for at, hint in enumerate(hints)]
            whole = parts[0]
        else:
            whole = self.builder.define(name, load())
            axes = (*whole.axes[:-1], self.loops.axis(lane[0]))
            parts = self._split(reshaped(whole, axes, *[2] * (read.interleave.bit_length() - 1)), hints, name)
            parts = [self.builder.define(part.attribute, permuted(part, tuple(sorted(axes)))) for part in parts]
        for which, part in enumerate(parts):
            self.builder.keep(self.loops.key(("phase", read, which), read.vars), part)
        return whole

    def _split(self, tile: Expr, hints: list[str], stem: str) -> list[Expr]:
        """The phases of a tile whose last axes are pairs."""
        halves = self.builder.unpack(
            hints if len(hints) == 2 else [f"{stem}_even", f"{stem}_odd"], intrinsic("split", tile)
        )
        if len(hints) == 2:
            return halves
        even, odd = (self._split(half, hints[at::2], half.attribute) for at, half in enumerate(halves))
        return [phase for pair in zip(even, odd, strict=True) for phase in pair]

    def store(
        self, write: Write, values: list[Expr], more: list[Expr], tests: list[Expr], atomic: bool = False
    ) -> list[Store]:
        """The stores of these values, of which an interleaving has several."""
        values = [strong(value, write.dtype) for value in values]
        if (lane := self._interleaved(write)) is not None:
            tile = self.loops.axes(self.body.dims_of(write.address.vars))
            axes = tuple(sorted(tile, key=lambda axis: axis == self.loops.axis(lane[0])))
            full = [permuted(widened(value, tile), axes) for value in values]
            joined = self.builder.define("joined", _joined(full))
            axes = (*axes[:-1], self.loops.axis(*lane))
            values = [reshaped(joined, axes)]
        stores = []
        for phase, value in enumerate(values):
            # Every element of an atomic add counts, even if several go to one address.
            spanning = (
                [replace(intrinsic("zeros", shape_of(axes), type_of(DType.i32)), axes=axes)]
                if (axes := self._unspanned(write))
                else []
            )
            pointers, mask = self.locate(write, more + [literal(phase)] * bool(phase) + spanning, tests)
            if atomic:  # unlike a store, it does not add the leading axes
                value, mask = widened(value, pointers.axes), mask and widened(mask, pointers.axes)
            axes, tensor = axes_of([pointers, value, *filter(None, [mask])]), self.formals.pointer(write.slot).attribute
            stores.append(Store(tensor, over(pointers, axes), over(value, axes), mask and over(mask, axes), atomic))
        return stores

    def _unspanned(self, write: Write) -> tuple[TileAxis, ...]:
        """The axes of a store's tile along which its address stays the same."""
        task = next(task for task in self.body.tasks if task.write is write)
        dims = [dim for dim in self.body.dims if (dim.outer or dim in task.terms[0][0]) and dim not in task.reduced]
        return self.loops.axes(dim for dim in dims if write.address.vars.isdisjoint(dim.vars))
