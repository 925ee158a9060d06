"""The shape of each kind of term in a region's own size names, and its expression in the language."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from topsc.capture.aten import terms
from topsc.capture.aten.extents import Extent, constant, is_one, is_same
from topsc.capture.aten.rules import from_end
from topsc.capture.aten.terms import Term, replaced, spelling
from topsc.capture.regions.naming import Unknowns
from topsc.dsl.symbolic.sizes import ONE, ZERO, Shape, Size, product, size

_REDUCED = {"sum": "total", "mean": "average", "max": "largest", "min": "smallest", "var": "variance"}


@dataclass(frozen=True)
class TermPhrase:
    """`template` has `{0}`, `{1}` for the operands and `{s[0]}`, `{s[1]}` for `sizes`. `name` suits a variable."""

    shape: Shape
    template: str
    name: str
    sizes: Sequence[Size] = ()


def literal(value: bool | int | float) -> str:
    if isinstance(value, bool):
        return str(value)
    return "inf - inf" if value != value else repr(value)


def phrase(term: Term, shapes: Sequence[Shape], unknowns: Unknowns) -> TermPhrase:
    """`shapes` are those of the operands that are tensors."""
    x = shapes[0] if shapes else ()
    match term:
        case terms.Formula():
            return TermPhrase(_broadcast(term, shapes, unknowns), term.template, term.name)
        case terms.Stored():
            return TermPhrase(x, f"cast({{0}}, {spelling(term.dtype)})", "rounded")
        case terms.Reduce(function=function, axes=axes, keepdims=keepdims):
            shape = tuple(ONE if axis in axes else n for axis, n in enumerate(x) if keepdims or axis not in axes)
            named = f", axis={from_end(len(x), list(axes))}" * bool(axes) + ", keepdims=True" * keepdims
            return TermPhrase(shape, f"{function}({{0}}{named}{term.options})", _REDUCED.get(function, "reduced"))
        case terms.Reshape():
            return _reshape(term, x, unknowns)
        case terms.Expand():
            padded = (*[1] * (len(term.shape) - len(x)), *term.operands[0].shape)
            axes_ = zip(padded, (ONE,) * (len(padded) - len(x)) + x, term.shape, strict=True)
            shape = tuple(unknowns.fresh(new) if is_one(old) else own for old, own, new in axes_)
            return TermPhrase(shape, "{0}" if shape == x else f"broadcast({{0}}, {_places(shape)})", "repeated", shape)
        case terms.Permute(axes=axes):
            moved = [axis for place, axis in enumerate(axes) if place != axis]
            text = f"transpose({{0}}, {moved[1]}, {moved[0]})" if len(moved) == 2 else f"permute({{0}}, {list(axes)})"
            return TermPhrase(tuple(x[axis] for axis in axes), text, "moved")
        case terms.Slice():
            return _slice(term, x, unknowns)
        case terms.Concat(axis=axis):
            _equate_off(axis, shapes, unknowns)
            parts = ", ".join(f"{{{place}}}" for place in range(len(shapes)))
            shape = replaced(x, axis, sum((part[axis] for part in shapes), ZERO))
            return TermPhrase(shape, f"concat([{parts}], axis={from_end(len(x), [axis])})", "joined")
        case terms.Splice():
            return _splice(term, shapes, unknowns)
        case terms.Pad(axis=axis):
            widths = unknowns.like(term.before), unknowns.like(term.after)
            text = f"pad({{0}}, {{s[0]}}, {{s[1]}}, axis={axis}, value={literal(term.value)})"
            return TermPhrase(replaced(x, axis, x[axis] + widths[0] + widths[1]), text, "padded", widths)
        case terms.Take(axis=axis):
            return TermPhrase(replaced(x, axis, *shapes[1]), f"take({{0}}, {{1}}, axis={axis})", "taken")
        case terms.TakeAlong(axis=axis):
            _equate_off(axis, shapes, unknowns)
            return TermPhrase(shapes[1], f"take_along({{0}}, {{1}}, axis={axis})", "taken")
        case terms.Put(axis=axis):
            for a, b in zip(replaced(x, axis, *shapes[1]), shapes[2], strict=True):
                unknowns.equate(a, b)
            return TermPhrase(x, f"put({{0}}, {{1}}, {{2}}, axis={axis})", "replaced")
        case terms.PutAlong(axis=axis) | terms.ScatterAdd(axis=axis):
            _equate_off(axis, shapes, unknowns)
            unknowns.equate(shapes[1][axis], shapes[2][axis])
            if isinstance(term, terms.PutAlong):
                return TermPhrase(x, f"put_along({{0}}, {{1}}, {{2}}, axis={axis})", "replaced")
            return TermPhrase(x, f"scatter_add({{2}}, {{1}}, {{s[0]}}, axis={axis})", "sums", [x[axis]])
        case terms.Ranking(axis=axis):
            count = unknowns.like(term.shape[axis])
            return TermPhrase(replaced(x, axis, count), f"topk({{0}}, {{s[0]}}, axis={axis})[1]", "places", [count])
    shape = tuple(map(unknowns.borrowed, term.shape))
    if isinstance(term, terms.Arange):
        return TermPhrase(shape, "arange({s[0]})", "positions", shape)
    if isinstance(term, terms.Uniform):
        counter = f"reshape(arange({{s[{len(shape)}]}}), {_places(shape)})"
        return TermPhrase(shape, f"uniform({{0}}, {counter})", "drawn", (*shape, product(shape)))
    return TermPhrase(shape, f"full({_places(shape)}, {{0}}, {spelling(term.dtype)})", "filled", shape)


def _places(sizes: Sequence[Size]) -> str:
    return f"[{', '.join(f'{{s[{place}]}}' for place in range(len(sizes)))}]"


def _equate_off(axis: int, shapes: Sequence[Shape], unknowns: Unknowns) -> None:
    for shape in shapes[1:]:
        for other, (a, b) in enumerate(zip(shapes[0], shape, strict=True)):
            if other != axis:
                unknowns.equate(a, b)


def _broadcast(term: Term, shapes: Sequence[Shape], unknowns: Unknowns) -> Shape:
    shape = [ONE] * len(term.shape)
    for operand in shapes:
        for axis in range(-len(operand), 0):
            if shape[axis] == 1:
                shape[axis] = operand[axis]
            elif operand[axis] != 1:
                unknowns.equate(shape[axis], operand[axis])
    return tuple(shape)


def _groups(old: Sequence[Extent], new: Sequence[Extent]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape. Axes of size 1 are in none."""
    left, right = ([axis for axis, n in enumerate(shape) if not is_one(n)] for shape in (old, new))
    while left and right:
        ends = (
            (i, j)
            for i in range(1, len(left) + 1)
            for j in range(1, len(right) + 1)
            if is_same(math.prod(old[axis] for axis in left[:i]), math.prod(new[axis] for axis in right[:j]))
        )
        i, j = next(ends, (len(left), len(right)))
        yield left[:i], right[:j]
        left, right = left[i:], right[j:]


def _reshape(term: Term, x: Shape, unknowns: Unknowns) -> TermPhrase:
    shape = [ONE] * len(term.shape)
    for old, new in _groups(term.operands[0].shape, term.shape):
        whole = product(x[axis] for axis in old)
        if len(new) == 1:
            shape[new[0]] = whole
        else:
            for axis in new:
                shape[axis] = unknowns.fresh(term.shape[axis])
            unknowns.equate(whole, product(shape[axis] for axis in new))
    items, rest = [], list(x)
    for extent in shape:
        is_old = bool(rest) and rest[0] == extent
        items.append(":" if is_old else "None" if extent == 1 else "?")
        rest = rest[is_old:]
    if rest or "?" in items:
        return TermPhrase(tuple(shape), f"reshape({{0}}, {_places(shape)})", "reshaped", shape)
    while items and items[-1] == ":":
        items.pop()
    return TermPhrase(tuple(shape), f"{{0}}[{', '.join(items)}]" if items else "{0}", "widened")


def _splice(term: terms.Splice, shapes: Sequence[Shape], unknowns: Unknowns) -> TermPhrase:
    axis, (x, part) = term.axis, shapes
    _equate_off(axis, shapes, unknowns)
    is_last = is_same(term.start + term.operands[1].shape[axis], term.shape[axis])
    start = x[axis] - part[axis] if is_last else unknowns.like(term.start)
    lead = ":, " * axis
    before, after = [f"{{0}}[{lead}:{{s[0]}}]"] * (start != 0), [f"{{0}}[{lead}{{s[1]}}:]"] * (not is_last)
    text = f"concat([{', '.join([*before, '{1}', *after])}], axis={axis})"
    return TermPhrase(x, text, "updated", (start, start + part[axis]))


def _slice(term: terms.Slice, x: Shape, unknowns: Unknowns) -> TermPhrase:
    axis, step = term.axis, term.step
    extent, count, whole = term.operands[0].shape[axis], term.shape[axis], x[axis]
    if step == 1 and is_same(count, extent):
        return TermPhrase(x, "{0}", "whole")
    # With numbers, two halves are seen to be equally long, and share their loads.
    unknowns.pin(whole)

    def position(place: Extent) -> Size:
        behind = constant(extent - place)
        return whole - behind if behind is not None and constant(place) is None else unknowns.like(place)

    start, end = position(term.start), term.start + (count - 1) * step + 1
    last = constant(extent - end)
    if step == 1 and constant(count) is None and last is not None:
        length = whole - last - start
    else:
        length = unknowns.like(count)
    if is_one(count):
        length = ONE
    stop = start + (length - 1) * step + 1
    is_open = last is not None and last < step and (step == 1 or constant(extent) is not None)
    if is_open and step == 1:
        unknowns.equate(stop, whole)
    bounds = f"{'' if start == 0 else '{s[0]}'}:{'' if is_open else '{s[1]}'}{f':{step}' * (step != 1)}"
    before = ["..."] if 0 < axis == len(x) - 1 else [":"] * axis
    return TermPhrase(replaced(x, axis, length), f"{{0}}[{', '.join([*before, bounds])}]", "part", (start, size(stop)))
