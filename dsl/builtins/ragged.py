"""Builtins on rows that are packed one segment after another, with offsets that stay on the device.

Each is a take, and so is its gradient, which is its partner's value: nothing is zeroed first or added atomically.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from topsc.dsl.builtins.table import builtin
from topsc.dsl.ir.algebra import add, along, apply, mul, promote, sub, where, window
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import NOWHERE, Iota, Node, Rising, SegmentSum, Take
from topsc.dsl.primitives.sequences import segment_of_each
from topsc.dsl.semantics import equating, lookups, nodes, operators, overriding
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.values import Mistake, count
from topsc.dsl.symbolic.facts import at_most
from topsc.dsl.symbolic.sizes import Size, total

Nodes = Sequence[Node]


def _rows(context: Context, x: Node, name: str, rank: int = 1) -> Size:
    if len(x.shape) < rank:
        raise Mistake(f"{name} needs at least {count(rank, 'axis', 'axes')}, but {context.name(x)} has {len(x.shape)}")
    return x.shape[0]


def _offsets(context: Context, offsets: Node, rows: Size, rank: int = 1) -> Node:
    if len(offsets.shape) != rank:
        message = f"offsets are one row of B + 1 integers, but these are {context.shape(offsets.shape)}"
        raise Mistake(message, argument="offsets")
    empty = Mistake("offsets need at least one entry, which is where the first segment starts", argument="offsets")
    context.require(at_most(1, offsets.shape[-1]), "offsets have a first entry", lambda: empty)
    return Rising(lookups.as_index(context, offsets, "offsets", "offsets"), rows)


def _offsets_of_each(context: Context, name: str, offsets: Nodes, rows: Sequence[Size]) -> list[Node]:
    if not rows or len(offsets) != len(rows):
        given = f"{count(len(rows), 'part')} and {count(len(offsets), 'tensor')} of offsets"
        raise Mistake(f"{name} needs offsets for each of one or more parts, but got {given}", argument="offsets")
    checked = [_offsets(context, *pair) for pair in zip(offsets, rows, strict=True)]
    first = checked[0].shape[0]

    def explain(other: Size) -> Mistake:
        lengths = f"{context.show(first)} and {context.show(other)}"
        return Mistake(f"the parts must have equally many segments, but have {lengths} offsets", argument="offsets")

    for other in checked:
        equating.equate(
            context, first, other.shape[0], "the parts have the same segments", partial(explain, other.shape[0])
        )
    return checked


def _segments(context: Context, offsets: Node, rows: Size) -> Node:
    return context.hint("segment", segment_of_each(offsets, rows))


def _start(context: Context, offsets: Node, segments: Node) -> Node:
    return context.hint("start", Take(window(offsets, 0, 0, 1), segments, 0, True))


def _stop(context: Context, offsets: Node, segments: Node) -> Node:
    return context.hint("stop", Take(window(offsets, 0, 1, 1), segments, 0, True))


def _taken(context: Context, x: Node, rows: Node, named: Node) -> Node:
    return lookups.take(context, x, where(named, rows, NOWHERE), 0, optional=True)


def _joined(context: Context, xs: Nodes, offsets: Nodes) -> list[Node]:
    rows = total(x.shape[0] for x in xs)
    joint = reduce(add, offsets)
    segments = _segments(context, joint, rows)
    place = sub(Iota(rows), reduce(add, (_start(context, each, segments) for each in offsets)))
    result = None
    for x, own in zip(xs, offsets, strict=True):
        start = _start(context, own, segments)
        length = context.hint("length", sub(_stop(context, own, segments), start))
        context.hint("place", place)
        named = context.hint("inside", apply("and", apply("ge", place, 0), apply("lt", place, length)))
        part = _taken(context, x, add(start, place), named)
        result = part if result is None else where(along(named, 0, part.shape), part, result)
        place = sub(place, length)
    assert result
    return [result]


def _parted(context: Context, x: Node, offsets: Nodes, sizes: Sequence[Size]) -> list[Node]:
    """A row moves on by all that the earlier parts have up to its segment's end, and the later ones before it."""
    parts = []
    for number, rows in enumerate(sizes):
        segments = _segments(context, offsets[number], rows)
        before = [_stop(context, each, segments) for each in offsets[:number]]
        before += [_start(context, each, segments) for each in offsets[number + 1 :]]
        parts.append(_taken(context, x, reduce(add, [Iota(rows), *before]), apply("ne", segments, NOWHERE)))
    return parts


def _padded(context: Context, x: Node, offsets: Node, length: Size) -> list[Node]:
    shape = (offsets.shape[0] - 1, length)
    rows = add(along(window(offsets, 0, 0, 1), 0, shape), along(Iota(length), 1, shape))
    return [_taken(context, x, rows, apply("lt", rows, along(window(offsets, 0, 1, 1), 0, shape)))]


def _packed(context: Context, x: Node, offsets: Node, rows: Size) -> list[Node]:
    segments, length = _segments(context, offsets, rows), x.shape[1]
    place = context.hint("place", sub(Iota(rows), _start(context, offsets, segments)))
    named = apply("and", apply("ne", segments, NOWHERE), apply("lt", place, length))
    flat = nodes.reshape(x, [x.shape[0] * length, *x.shape[2:]])
    return [_taken(context, flat, add(mul(apply("maximum", segments, 0), length), place), named)]


def _with_transpose(context: Context, args: Nodes, results: Nodes, transpose: Callable[..., Nodes]) -> list[Node]:
    cotangents = [overriding.formal(context, result) for result in results]
    return overriding.with_gradients(context, results, cotangents, [*zip(args, transpose(*cotangents), strict=True)])


@builtin
def ragged_concat(context: Context, xs: list[Node], offsets: list[Node]) -> Node:
    sizes = [_rows(context, x, "ragged_concat") for x in xs]
    checked = _offsets_of_each(context, "ragged_concat", offsets, sizes)

    def explain(x: Node) -> Mistake:
        shapes = f"{context.shape(xs[0].shape)} and {context.shape(x.shape)}"
        return Mistake(f"ragged_concat's inputs may differ only on axis 0, but are {shapes}", argument="xs")

    for x in xs:
        if len(x.shape) != len(xs[0].shape):
            raise explain(x)
        for a, b in zip(xs[0].shape[1:], x.shape[1:], strict=True):
            equating.equate(context, a, b, "concat inputs agree off the axis", partial(explain, x))
    parts = [promote(x, operators.common_dtype(context, xs)) for x in xs]
    joined = _joined(context, parts, checked)
    return _with_transpose(context, parts, joined, lambda g: _parted(context, g, checked, sizes))[0]


@builtin
def ragged_split(context: Context, x: Node, offsets: list[Node], sizes: list[Size]) -> list[Node]:
    rows, extents = _rows(context, x, "ragged_split"), [context.extent(size, "a part's size") for size in sizes]
    checked = _offsets_of_each(context, "ragged_split", offsets, extents)

    def explain() -> Mistake:
        message = f"the sizes add up to {context.show(total(extents))}, but there are {context.show(rows)} rows"
        return Mistake(message, argument="sizes")

    equating.equate(context, rows, total(extents), "the sizes add up to the rows", explain, "total")
    parts = _parted(context, x, checked, extents)
    return _with_transpose(context, [x], parts, lambda *gs: _joined(context, gs, checked))


@builtin
def to_padded(context: Context, x: Node, offsets: Node, L: Size) -> Node:
    rows = _rows(context, x, "to_padded")
    checked = _offsets(context, offsets, rows)
    padded = _padded(context, x, checked, context.extent(L, "the padded length"))
    return _with_transpose(context, [x], padded, lambda g: _packed(context, g, checked, rows))[0]


@builtin
def from_padded(context: Context, x: Node, offsets: Node, N: Size) -> Node:
    segments, rows = _rows(context, x, "from_padded", 2), context.extent(N, "the number of rows")
    checked = _offsets(context, offsets, rows)

    def explain() -> Mistake:
        counts = f"{context.show(segments)} segments need one more offset than that, but there are "
        return Mistake(counts + context.show(checked.shape[0]), argument="offsets")

    equating.equate(context, segments + 1, checked.shape[0], "each segment has an offset", explain)
    packed = _packed(context, x, checked, rows)
    return _with_transpose(context, [x], packed, lambda g: _padded(context, g, checked, x.shape[1]))[0]


@builtin
def segment_sum(context: Context, x: Node, offsets: Node, axis: int = 0) -> Node:
    """The offsets may also have the axes before `axis`."""
    axis = context.axis(axis, x)
    checked = _offsets(context, offsets, x.shape[axis], axis + 1 if len(offsets.shape) == axis + 1 else 1)
    checked = operators.stretch(context, checked, (*x.shape[:axis], checked.shape[-1]))
    return SegmentSum(x if x.dtype.is_float else promote(x, DType.i64), checked, axis)
