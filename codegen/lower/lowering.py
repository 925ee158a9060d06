"""Each primitive's index map: from a node and a place in it to the scalar expression for that element.

Every graph lowers with no cut at all, to selects and divisions. A demanding lowering raises the `Cut` or `Factor`
that would remove one instead.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Generator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from topsc.codegen.lower.indices import ORIGIN, Choice, Index, Lookup, Place, Predicate, Probe, Var, compare, index_of
from topsc.codegen.lower.ranges import Partition, Ranges, row_major, unroll
from topsc.codegen.lower.scalars import Apply, Holds, Literal, Load, Position, Probing, Running, Scalar, convert
from topsc.dsl.elementwise import COMPARISONS
from topsc.dsl.ir.algebra import constant_under
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import (
    Broadcast,
    Concat,
    Constant,
    Input,
    Iota,
    Map,
    Node,
    Origin,
    Pad,
    Permute,
    Put,
    Reduce,
    Reshape,
    Rising,
    Scan,
    Scatter,
    Search,
    SegmentSum,
    Slice,
    Take,
)
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import ZERO, Size, minimum

MOST_SELECTS = 16  # a longer concat that cannot be cut is stored
MOST_UNROLLED = 8
LOADED = (Input, Reduce, Scatter, Put)
_NARROW = 1 << 29  # within which an index and each of its terms fit in 32 bits


class Element(NamedTuple):
    """The node and the place that a scalar is best known as."""

    origin: Origin
    node: Node
    place: Place


Request = tuple[Node, Place, Predicate]
Steps = Generator[Request, Scalar, Scalar]


@dataclass(eq=False)
class MustStore(Exception):
    """A value cannot be worked out where it is read, as when a concat has too many parts to select among."""

    node: Node


def replaced(place: Place, axis: int, index: Index) -> Place:
    return (*place[:axis], index, *place[axis + 1 :])


def held_as(tensor: Node) -> DType:
    """The dtype of a tensor in memory: intermediate values are not rounded."""
    return tensor.dtype if isinstance(tensor, Input) else tensor.dtype.wide


def rotation(node: Concat) -> Node | None:
    """The one node that a concat's parts are all slices of, as in a roll."""
    first = node.parts[0]
    if not isinstance(first, Slice) or len(node.parts) > MOST_SELECTS:
        return None
    alike = (isinstance(part, Slice) and part.x is first.x and part.axis == node.axis for part in node.parts)
    return first.x if all(alike) else None


class Lowering:
    """Lowers each node once for each place. Reductions, scatters and `stored` nodes are loaded, not looked into.

    A node in `aliases` is read as the one beside it.
    """

    def __init__(
        self,
        facts: Facts,
        stored: Container[Node],
        origins: Mapping[Node, Origin],
        strides: Callable[[Node], tuple[Size, ...]] = lambda node: row_major(node.shape),
    ) -> None:
        self.facts = facts
        self.strides = strides
        self.stored = stored
        self.aliases: dict[Node, Node] = {}
        self.node_origins = origins
        self.elements: dict[Scalar, Element] = {}
        self._ranges = Ranges(facts)
        self._plain: dict[Request, Scalar] = {}  # those that no cut would improve
        self._masked: dict[Request, Scalar] = {}
        self._partitions: dict[Node, Partition] = {}

    def lower(self, node: Node, place: Place, demanding: bool = False, inside: bool = False) -> Scalar:
        """One element of a node. `inside` looks into the node itself even if it is stored."""
        self._ranges.demanding = demanding
        memo = self._plain if demanding else self._masked
        request: Request = (node, place, ())
        if not inside and (value := self._plain.get(request) or memo.get(request)) is not None:
            return value
        stack = [(request, self._steps(*request, inside))]
        answer: Scalar | None = None
        while stack:
            request, steps = stack[-1]
            try:
                needed = steps.send(answer)  # type: ignore[arg-type]
            except StopIteration as stop:
                answer = stop.value
                stack.pop()
                if stack or not inside:
                    memo[request] = stop.value
                self._name(request[0], request[1], stop.value)
            else:
                answer = self._plain.get(needed) or memo.get(needed)
                if answer is None:
                    stack.append((needed, self._steps(*needed, False)))
        assert answer is not None
        return answer

    def through(self, view: Node, place: Place, demanding: bool) -> Place:
        """Where an element of a view lies in the tensor that is some moves beneath it."""
        self._ranges.demanding = demanding
        while isinstance(view, Reshape | Permute | Slice):
            place, view = self._beneath(view, place), view.x
        return place

    def _beneath(self, node: Reshape | Permute | Slice, place: Place) -> Place:
        match node:
            case Reshape(x, shape):
                return self._ranges.reshape(place, shape, x.shape)
            case Permute(_, axes):
                return tuple(place[axes.index(axis)] for axis in range(len(axes)))
            case Slice(_, axis, start, _, step):
                return replaced(place, axis, place[axis] * step + start)

    def lookup(self, position: Scalar, extent: Size, predicate: Predicate, optional: bool) -> tuple[Index, Predicate]:
        """A checked index, and the predicate under which to use it: a bad one becomes 0, which an empty axis lacks."""
        index = index_of(Lookup(convert(position, DType.i64), extent, predicate, optional))
        is_plain = not optional and self.facts.at_most(1, extent)
        return index, predicate if is_plain else (*predicate, compare("<", index, extent))

    def _checking(self, position: Index, value: Scalar) -> Scalar:
        """A kernel checks an index where it uses it. If all rows are alike no address does, so a select must."""
        for load in value.loads:
            for index, stride in zip(load.place, self.strides(load.tensor), strict=True):
                if stride != 0 and position.lookups[0] in index.lookups:
                    return value
        return _select(Holds((compare(">=", position, ZERO),), DType.bool), value, value)

    def _name(self, node: Node, place: Place, value: Scalar) -> None:
        """The first name wins, but that of a part says more than that of the whole."""
        origin, known = self.node_origins.get(node), self.elements.get(value)
        if origin is None or isinstance(node, Input):
            return
        if known is None:
            self.elements[value] = Element(origin, node, place)
        elif origin.name and known.origin.name and _is_part(node):
            self.elements[value] = Element(Origin(origin.name, known.origin.span), node, place)
        elif (merged := known.origin.merged(origin)) is not known.origin:
            self.elements[value] = Element(merged, node, place)

    def _is_safe(self, tensor: Node, place: Place, predicate: Predicate) -> bool:
        """Whether an element, such as a row's statistic, is the same under a predicate as beside it, and exists."""
        tested = frozenset[Var]().union(*(test.index.vars for test in predicate))
        if not predicate or not all(index.is_affine and tested.isdisjoint(index.vars) for index in place):
            return False
        spans = zip(map(self._ranges.bounds, place), tensor.shape, strict=True)
        return all(span and self.facts.at_most(0, span[0]) and self.facts.at_most(span[1], n) for span, n in spans)

    def _narrowed(self, sides: list[Scalar]) -> list[Scalar]:
        """The sides of a comparison of positions, such as a causal mask, in 32 bits if they fit."""
        indices = [index for index in map(_as_index, sides) if index is not None]
        if len(indices) < len(sides) or not any(index.terms for index in indices):
            return sides
        for index in indices:
            span = None if index.lookups else self._ranges.bounds(index)
            if not (span and self.facts.at_most(-_NARROW, span[0]) and self.facts.at_most(span[1], _NARROW)):
                return sides
        return [Position(index, DType.i32) for index in indices]

    def _steps(self, node: Node, place: Place, predicate: Predicate, inside: bool) -> Steps:
        if node in self.aliases:
            return (yield self.aliases[node], place, predicate)
        if isinstance(node, LOADED) or (node in self.stored and not inside):
            return Load(node, place, () if self._is_safe(node, place, predicate) else predicate, held_as(node))
        match node:
            case Constant(value, dtype):
                return Literal(value, dtype.wide)
            case Iota():
                return Position(place[0], DType.i64)
            case Map(_, args):
                values = []
                for arg in args:
                    values.append((yield arg, place, predicate))
                return _apply(node, self._narrowed(values) if node.op in COMPARISONS else values)
            case Reshape() | Permute() | Slice():
                return (yield node.x, self._beneath(node, place), predicate)
            case Broadcast(x):
                return (yield x, tuple(ORIGIN if n == 1 else i for i, n in zip(place, x.shape, strict=True)), predicate)
            case Take(x, index, axis, optional):
                position, predicate = self.lookup((yield index, place, predicate), x.shape[axis], predicate, optional)
                taken = yield x, replaced(place, axis, position), predicate
                return _or_zero(predicate[-1:], taken) if optional else self._checking(position, taken)
            case Rising(x):
                return (yield x, place, predicate)
            case Scan():
                return (yield from self._scan(node, place, predicate))
            case Search(rows, x, right):
                sought = _widened((yield x, place, predicate))
                probe = _probe(sought, rows.shape[-1], place, predicate)
                entry = _widened((yield rows, (*place[:-1], probe), predicate))
                return Probing(probe, Apply("gt" if right else "ge", (entry, sought), DType.bool), None, DType.i64)
            case SegmentSum(x, offsets, axis):
                start = yield offsets, place[: axis + 1], predicate
                stop = yield offsets, (*place[:axis], place[axis] + 1), predicate
                probe = _probe(start, x.shape[axis], place, predicate)
                within = (compare("<", probe, x.shape[axis]),)
                entry = _widened((yield x, replaced(place, axis, probe), predicate + within))
                return Probing(probe, _or_zero(within, entry), stop, entry.dtype)
            case Concat():
                return (yield from self._concat(node, place, predicate))
            case Pad():
                return (yield from self._pad(node, place, predicate))
        raise NotImplementedError(f"{node} has no index map")

    def _scan(self, node: Scan, place: Place, predicate: Predicate) -> Steps:
        """It is made across a tile, so one variable must walk its axis, and nothing else of its place."""
        index, extent = place[node.axis], node.shape[node.axis]
        if extent == 1:
            return (yield node.x, place, predicate)
        var = next(iter(index.terms), None)
        others = (*replaced(place, node.axis, ORIGIN), *(test.index for test in predicate))
        is_alone = isinstance(var, Var) and index == index_of(var) and all(var not in each.vars for each in others)
        if not (is_alone and isinstance(var, Var) and self.facts.equal(var.extent, extent)):
            raise MustStore(node)
        value = _widened((yield node.x, place, predicate))
        return Running(value, index, node.reverse, value.dtype, node)

    def _parts(self, node: Node, index: Index) -> tuple[Partition, range]:
        if node not in self._partitions:
            self._partitions[node] = self._partition(node)
        partition = self._partitions[node]
        parts = self._ranges.parts(index, partition)
        if len(parts) > 1:
            self._ranges.demand_cut(index, partition, parts)
        return partition, parts

    def _partition(self, node: Node) -> Partition:
        if isinstance(node, Concat):
            return Partition(node.offsets, [part.shape[node.axis] for part in node.parts])
        assert isinstance(node, Pad)
        # The filled part is widened to whole steps, so that the pads of `x[::2]` and `x[1::2]` have the same cuts.
        start = node.start
        if node.step.constant is not None:
            start -= int(dict(start.terms).get((), 0)) % node.step.constant
        start = start if self.facts.at_most(0, start) else node.start
        end = start + node.x.shape[node.axis] * node.step
        end = end if node.step == 1 or self.facts.at_most(end, node.extent) else minimum(end, node.extent)
        return Partition([ZERO, start, end, node.extent], [start, end - start, node.extent - end])

    def _concat(self, node: Concat, place: Place, predicate: Predicate) -> Steps:
        index = place[node.axis]
        partition, parts = self._parts(node, index)
        offsets = partition.offsets
        if len(parts) > MOST_SELECTS:
            raise MustStore(node)
        if len(parts) > 1 and (source := rotation(node)) is not None:
            chosen: Index | None = None
            for at in reversed(parts):
                part = node.parts[at]
                assert isinstance(part, Slice)
                moved = (index - offsets[at]) * part.step + part.start
                before = compare("<", index, offsets[at + 1])
                chosen = moved if chosen is None else index_of(Choice(before, moved, chosen, source.shape[node.axis]))
            assert chosen is not None
            return (yield source, replaced(place, node.axis, chosen), predicate)
        values = []
        for at in parts:
            tests = _between(index, partition, at, parts)
            values.append((yield node.parts[at], replaced(place, node.axis, index - offsets[at]), predicate + tests))
        result = values.pop()
        for at in reversed(parts[:-1]):
            result = _select(Holds((compare("<", index, offsets[at + 1]),), DType.bool), values.pop(), result)
        return result

    def _pad(self, node: Pad, place: Place, predicate: Predicate) -> Steps:
        index, zero = place[node.axis], Literal(0.0 if node.dtype.is_float else 0, node.dtype.wide)
        partition, parts = self._parts(node, index)
        if 1 not in parts:
            return zero
        tests = _between(index, partition, 1, parts)
        position, phase = self._ranges.divide(index - partition.offsets[1], node.step)
        wanted = node.start - partition.offsets[1]
        if phase.terms or not self.facts.equal(phase.offset, wanted):
            if not phase.terms and not self.facts.general:
                return zero
            var = next(iter(phase.terms), None)
            may_unroll = self._ranges.demanding and not self.facts.general
            if may_unroll and isinstance(var, Var) and self.facts.at_most(var.extent, MOST_UNROLLED):
                raise unroll(var, self.facts.fix(var.extent))
            tests += (compare("==", phase, wanted),)
        value = yield node.x, replaced(place, node.axis, position), predicate + tests
        return _select(Holds(tests, DType.bool), value, zero) if tests else value


def _as_index(value: Scalar) -> Index | None:
    """A position or a whole number, or one of them moved by such a number."""
    match value:
        case Position(index, DType.i64):
            return index
        case Literal(Size() | int() as number, DType.i64):
            return ORIGIN + number
        case Apply("add" | "sub" as op, (Position(index, DType.i64), Literal(Size() | int() as number, DType.i64))):
            return index + (number if op == "add" else -number)
        case Apply("sub", (Position(a, DType.i64), Position(b, DType.i64))):
            return a + b * -1
    return None


def _between(index: Index, partition: Partition, part: int, parts: range) -> Predicate:
    after = (compare(">=", index, partition.offsets[part]),) if part > parts[0] else ()
    before = (compare("<", index, partition.offsets[part + 1]),) if part < parts[-1] else ()
    return after + before


def _select(condition: Scalar, then: Scalar, otherwise: Scalar) -> Scalar:
    """Values that are held alike stay as they are, so that movement keeps every bit."""
    if then.dtype is not otherwise.dtype:
        then, otherwise = convert(then, then.dtype.wide), convert(otherwise, otherwise.dtype.wide)
    return Apply("where", (condition, then, otherwise), then.dtype)


def _or_zero(tests: Predicate, value: Scalar) -> Scalar:
    return _select(Holds(tests, DType.bool), value, Literal(0.0 if value.dtype.is_float else 0, value.dtype))


def _widened(value: Scalar) -> Scalar:
    return convert(value, value.dtype.wide)


def _probe(value: Scalar, extent: Size, place: Place, predicate: Predicate) -> Index:
    around = (term for index in (*place, *(test.index for test in predicate)) for term in index.lookups)
    levels = [probe.level for term in around for probe in (term, *term.value.probes) if isinstance(probe, Probe)]
    return index_of(Probe(value, extent, predicate, False, 1 + max(levels, default=-1)))


def _is_zero(value: Scalar) -> bool:
    return isinstance(value, Literal) and isinstance(value.value, int | float) and value.value == 0


def _apply(node: Map, values: list[Scalar]) -> Scalar:
    match node.op:
        case "detach":
            return values[0]
        case "cast":
            return convert(values[0], node.dtype)
        case "promote":
            return values[0] if values[0].dtype.wide is node.dtype.wide else convert(values[0], node.dtype.wide)
        case "bitcast":
            return Apply("bitcast", (convert(values[0], node.args[0].dtype),), node.dtype)
        case "where" if isinstance(values[0], Literal) and isinstance(values[0].value, int):
            return values[1 if values[0].value else 2]
        case "where":
            return _select(*values)
        case "add" if any(map(_is_zero, values)) and any(isinstance(arg, Pad | Map) for arg in node.args):
            # The gaps of a pad are absent gradients, not numbers to add.
            return values[1] if _is_zero(values[0]) else values[0]
        case "fma" if _is_zero(values[2]) and constant_under(node.args[2]) is None:
            return _apply(Map("mul", node.args[:2], node.dtype), values[:2])
    return _without_negation(node.op, [*map(_widened, values)], node.dtype.wide)


def _without_negation(op: str, args: list[Scalar], dtype: DType) -> Scalar:
    """a + -b * c = a - b * c, which a cut through a concat lays bare."""
    match op, args:
        case "neg", [Apply("neg", (a,))]:
            return a
        case ("mul", [Apply("neg", (a,)), b]) | ("mul", [a, Apply("neg", (b,))]):
            return Apply("neg", (Apply("mul", (a, b), dtype),), dtype)
        case ("add", [a, Apply("neg", (b,))]) | ("add", [Apply("neg", (b,)), a]):
            return Apply("sub", (a, b), dtype)
    return Apply(op, tuple(args), dtype)


def _is_part(node: Node) -> bool:
    while isinstance(node, Reshape):
        node = node.x
    return isinstance(node, Slice | Take)
