"""Rules for the ATen ops that view, copy, join, look up and make tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from topsc.capture.aten import float8, terms
from topsc.capture.aten.extents import Extent, constant, is_equal
from topsc.capture.aten.rules import AtenRule, axis_of, rule
from topsc.capture.aten.terms import FLOAT8, Inexpressible, Term, cast, cut, formula, replaced, reshape


@rule("clone alias lift_fresh_copy")
def same(out: Tensor, x: Term, **_: Any) -> Term:
    return x


@rule("_to_copy")
def to(out: Tensor, x: Term, **_: Any) -> Term:
    if x.dtype == out.dtype:
        return x
    if out.dtype in FLOAT8:
        return float8.narrowed(x, out.dtype, out.device)
    return cast(cast(x, torch.float32) if x.dtype in FLOAT8 else x, out.dtype)


@rule("detach")
def detach(out: Tensor, x: Term) -> Term:
    return formula("detach({0})", "detached", x.dtype, x) if x.dtype.is_floating_point else x


@rule("view.default _unsafe_view _reshape_alias unsqueeze squeeze")
def view(out: Tensor, x: Term, *_: Any) -> Term:
    return reshape(x, out.shape)


@rule("expand")
def expand(out: Tensor, x: Term, *_: Any, implicit: bool = False) -> Term:
    return terms.expand(x, out.shape)


@rule("permute")
def permute(out: Tensor, x: Term, dims: Sequence[int]) -> Term:
    return terms.permute(x, [axis_of(len(dims), dim) for dim in dims])


@rule("transpose t")
def transpose(out: Tensor, x: Term, a: int = 0, b: int = -1) -> Term:
    a, b = axis_of(len(x.shape), a), axis_of(len(x.shape), b)
    return terms.permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(len(x.shape))])


def _position(index: Extent, extent: Extent) -> Extent:
    if index >= 0:
        return index
    return extent + index if extent + index >= 0 else 0


@rule("slice")
def slice_(out: Tensor, x: Term, dim: int = 0, start: Extent = None, end: Extent = None, step: Extent = 1) -> Term:
    axis = axis_of(len(x.shape), dim)
    return cut(x, axis, 0 if start is None else _position(start, x.shape[axis]), out.shape[axis], int(step))


@rule("select")
def select(out: Tensor, x: Term, dim: int, index: Extent) -> Term:
    axis = axis_of(len(x.shape), dim)
    return reshape(cut(x, axis, _position(index, x.shape[axis]), 1), out.shape)


@rule("split split_with_sizes unsafe_split")
def split(out: Sequence[Tensor], x: Term, sizes: Any, dim: int = 0) -> list[Term]:
    axis, start, parts = axis_of(len(x.shape), dim), 0, []
    for part in out:
        parts.append(cut(x, axis, start, part.shape[axis]))
        start = start + part.shape[axis]
    return parts


@rule("unbind")
def unbind(out: Sequence[Tensor], x: Term, dim: int = 0) -> list[Term]:
    return [select(part, x, dim, index) for index, part in enumerate(out)]


@rule("cat")
def cat(out: Tensor, xs: Sequence[Term], dim: int = 0) -> Term:
    """Empty inputs, such as a KV cache before its first token, count only towards the dtype."""
    parts = tuple(cast(x, out.dtype) for x in xs if not any(constant(n) == 0 for n in x.shape))
    return parts[0] if len(parts) == 1 else terms.Concat(tuple(out.shape), out.dtype, parts, axis_of(out.ndim, dim))


@rule("stack")
def stack(out: Tensor, xs: Sequence[Term], dim: int = 0) -> Term:
    axis = axis_of(out.ndim, dim)
    return cat(out, [reshape(x, replaced(out.shape, axis, 1)) for x in xs], axis)


@rule("flip")
def flip(out: Tensor | None, x: Term, dims: Sequence[int]) -> Term:
    return terms.shift(f"flip({{0}}, {list(dims)})", "flipped", x) if x.shape and dims else x


@rule("roll")
def roll(out: Tensor, x: Term, shifts: Sequence[Extent], dims: Sequence[int] = ()) -> Term:
    if not dims:
        return reshape(roll(out, reshape(x, [out.numel()]), shifts, [0]), x.shape)
    places = ", ".join(f"{{{place + 1}}}" for place in range(len(shifts)))
    return terms.shift(f"roll({{0}}, [{places}], {list(dims)})", "rolled", x, *shifts)


@rule("constant_pad_nd")
def pad(out: Tensor, x: Term, widths: Sequence[Extent], value: Any = 0) -> Term:
    if not isinstance(value, int | float):
        raise Inexpressible("its padding value varies")
    value = value if x.dtype.is_floating_point else bool(value) if x.dtype == torch.bool else int(value)
    for axis, before, after in zip(reversed(range(out.ndim)), widths[::2], widths[1::2], strict=False):
        start, end = (0 if width >= 0 else -width for width in (before, after))
        if constant(start) != 0 or constant(end) != 0:
            if not x.shape[axis] - start - end > 0:
                raise Inexpressible("its padding cuts away the whole tensor")
            x = cut(x, axis, start, x.shape[axis] - start - end)
        before, after = before + start, after + end
        if constant(before) != 0 or constant(after) != 0:
            x = terms.Pad(replaced(x.shape, axis, out.shape[axis]), x.dtype, (x,), axis, before, after, value)
    return x


def _edge_padding(mirrors: bool) -> AtenRule:
    def border(x: Term, axis: int, width: Extent, is_front: bool) -> Term:
        extent = x.shape[axis]
        if mirrors:
            return flip(None, cut(x, axis, 1 if is_front else extent - 1 - width, width), [axis])
        return terms.expand(cut(x, axis, 0 if is_front else extent - 1, 1), replaced(x.shape, axis, width))

    def apply(out: Tensor, x: Term, widths: Sequence[Extent]) -> Term:
        if not all(width >= 0 for width in widths):
            raise Inexpressible("its padding is negative")
        for axis, before, after in zip(reversed(range(out.ndim)), widths[::2], widths[1::2], strict=False):
            front = [border(x, axis, before, True)] if before > 0 else []
            back = [border(x, axis, after, False)] if after > 0 else []
            x = terms.Concat(replaced(x.shape, axis, out.shape[axis]), x.dtype, (*front, x, *back), axis)
        return x

    return apply


rule("reflection_pad1d reflection_pad2d reflection_pad3d")(_edge_padding(mirrors=True))
rule("replication_pad1d replication_pad2d replication_pad3d")(_edge_padding(mirrors=False))


def never_negative(index: Term) -> Term:
    """The language counts a negative index from the end. Where PyTorch refuses it, it is sent out of range."""
    return formula("where({0} < 0, highest(i32), {0})", "index", index.dtype, index)


def _take(x: Term, index: Term, axis: int) -> Term:
    return terms.Take(replaced(x.shape, axis, *index.shape), x.dtype, (x, index), axis)


@rule("embedding")
def embedding(out: Tensor, table: Term, index: Term, padding: Extent = -1, *_: Any) -> Term:
    """The row for padding gets no gradient. `reasons.against_gradients` sees to the other arguments."""
    rows = _take(table, never_negative(index), 0)
    if constant(padding) == -1 or not (torch.is_grad_enabled() and table.dtype.is_floating_point):
        return rows
    is_padding = formula("{0} == {1}", "mask", torch.bool, reshape(index, [*index.shape, 1]), padding)
    return formula("where({0}, detach({1}), {1})", "detached", rows.dtype, is_padding, rows)


@rule("index_select")
def index_select(out: Tensor, x: Term, dim: int, index: Term) -> Term:
    if not x.shape or not index.shape:
        raise Inexpressible("it is over a 0-d tensor")
    return _take(x, never_negative(index), axis_of(len(x.shape), dim))


@rule("index.Tensor")
def index(out: Tensor, x: Term, indices: Sequence[Term | None]) -> Term:
    return _take(*merged(x, indices))


def merged(x: Term, indices: Sequence[Term | None]) -> tuple[Term, Term, int]:
    """Several index tensors become one, into their axes merged. Each is checked against its own axis."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    first, last = min(given), max(given)
    if len(given) == 1:
        return x, given[first], first
    if len(given) != last - first + 1:
        raise Inexpressible("its index tensors are not for neighbouring axes")
    extents = x.shape[first : last + 1]
    places = [
        formula("where({0} < 0, {0} + {1}, {0})", "place", torch.int64, cast(index, torch.int64), extent)
        for index, extent in zip(given.values(), extents, strict=True)
    ]
    whole = places[0]
    for place, extent in zip(places[1:], extents[1:], strict=True):
        whole = formula("{0} * {1} + {2}", "place", torch.int64, whole, extent, place)
    for place, extent in zip(places, extents, strict=True):
        whole = formula(
            "where(({0} < 0) | ({0} >= {1}), highest(i64), {2})", "place", torch.int64, place, extent, whole
        )
    return reshape(x, [*x.shape[:first], math.prod(extents), *x.shape[last + 1 :]]), whole, first


@rule("gather")
def gather(out: Tensor, x: Term, dim: int, index: Term, sparse_grad: bool = False) -> Term:
    if sparse_grad or not x.shape or not index.shape:
        raise Inexpressible("its gradient is sparse" if sparse_grad else "it is over a 0-d tensor")
    along = axis_of(len(x.shape), dim)
    for axis, extent in enumerate(index.shape):
        if axis != along and not is_equal(extent, x.shape[axis]):
            x = cut(x, axis, 0, extent)
    return terms.TakeAlong(index.shape, x.dtype, (x, never_negative(index)), along)


@rule("arange")
def arange(out: Tensor, *bounds: Any, **_: Any) -> Term:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if not all(isinstance(number, int | torch.SymInt) for number in (start, step)):
        raise Inexpressible("devices differ in how they round a range with a float start or step")
    values: Term = terms.Arange(tuple(out.shape), torch.int64, ())
    if constant(step) != 1:
        values = formula("{0} * {1}", "positions", torch.int64, values, step)
    if constant(start) != 0:
        values = formula("{0} + {1}", "positions", torch.int64, values, start)
    return cast(values, out.dtype)


def filled(shape: Sequence[Extent], dtype: torch.dtype, value: Any) -> Term:
    if isinstance(value, int | float) and not dtype.is_floating_point:
        value = bool(value) if dtype == torch.bool else int(value)
    elif not isinstance(value, int | float | torch.SymInt) and not dtype.is_floating_point:
        raise Inexpressible("it puts a float that varies into a tensor of integers")
    return terms.Full(tuple(shape), dtype, (value,))


rule("zeros zeros_like new_zeros zero")(lambda out, *_, **__: filled(out.shape, out.dtype, 0))
rule("ones ones_like new_ones")(lambda out, *_, **__: filled(out.shape, out.dtype, 1))
rule("full full_like new_full scalar_tensor fill.Scalar")(
    lambda out, *args, **_: filled(out.shape, out.dtype, args[-1])
)
