"""Rules for the ATen ops that give a tensor with some elements replaced, or added to, by an index."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from topsc.capture.aten import terms
from topsc.capture.aten.extents import is_equal
from topsc.capture.aten.movement import filled, merged, never_negative
from topsc.capture.aten.rules import axis_of, rule
from topsc.capture.aten.terms import Inexpressible, Term, cut, expand, formula, replaced, reshape


def _axis(x: Term, dim: int) -> int:
    if torch.are_deterministic_algorithms_enabled():
        raise Inexpressible("PyTorch's deterministic scatter sorts its indices, which is quicker")
    if not x.shape:
        raise Inexpressible("it is over a 0-d tensor")
    return axis_of(len(x.shape), dim)


def _added(x: Term, index: Term, values: Term, axis: int) -> Term:
    """`index` and `values` have one shape."""
    if x.dtype.itemsize < 4 and not x.dtype.is_floating_point:
        raise Inexpressible("there is no atomic sum of booleans or of narrow integers")
    sums = terms.ScatterAdd(x.shape, x.dtype, (x, index, values), axis)
    return formula("{0} + {1}", "total", x.dtype, x, sums)


def _along(x: Term, dim: int, index: Term, values: Any) -> tuple[Term, Term, int]:
    """The index, the values that it has places for, and the axis."""
    along = _axis(x, dim)
    if not index.shape or (isinstance(values, Term) and not values.shape):
        raise Inexpressible("it is over a 0-d tensor")
    if not all(axis == along or is_equal(extent, x.shape[axis]) for axis, extent in enumerate(index.shape)):
        raise Inexpressible("its index spans only a part of the other axes")
    values = values if isinstance(values, Term) else filled(index.shape, x.dtype, values)
    for axis, extent in enumerate(index.shape):
        if not is_equal(extent, values.shape[axis]):
            values = cut(values, axis, 0, extent)
    return never_negative(index), values, along


@rule("scatter.src scatter.value")
def scatter(out: Tensor, x: Term, dim: int, index: Term, source: Any) -> Term:
    index, values, axis = _along(x, dim, index, source)
    return terms.PutAlong(x.shape, x.dtype, (x, index, values), axis)


@rule("scatter_add")
def scatter_add(out: Tensor, x: Term, dim: int, index: Term, source: Term) -> Term:
    return _added(x, *_along(x, dim, index, source))


def _into_slices(x: Term, index: Term, values: Term, axis: int, adds: bool = False) -> Term:
    """`values` broadcast to what a take would give."""
    shape = replaced(x.shape, axis, *index.shape)
    if values.dtype != x.dtype or len(values.shape) > len(shape):
        raise Inexpressible("its values have another dtype, or too many axes")
    values = expand(values, shape)
    if not adds:
        return terms.Put(x.shape, x.dtype, (x, index, values), axis)
    count = math.prod(index.shape)
    values = reshape(values, replaced(x.shape, axis, count))
    places = expand(reshape(index, replaced([1] * len(x.shape), axis, count)), values.shape)
    return _added(x, places, values, axis)


def _line(index: Term) -> Term:
    return index if index.shape else reshape(index, [1])


@rule("index_add.default")
def index_add(out: Tensor, x: Term, dim: int, index: Term, source: Term, alpha: Any = 1) -> Term:
    if alpha != 1:
        if not x.dtype.is_floating_point:
            raise Inexpressible("`alpha` is captured only where it scales floats")
        source = formula("{0} * {1}", "scaled", source.dtype, source, alpha)
    return _into_slices(x, never_negative(_line(index)), source, _axis(x, dim), adds=True)


@rule("index_copy.default")
def index_copy(out: Tensor, x: Term, dim: int, index: Term, source: Term) -> Term:
    return _into_slices(x, never_negative(_line(index)), source, _axis(x, dim))


@rule("index_fill.int_Scalar")
def index_fill(out: Tensor, x: Term, dim: int, index: Term, value: Any) -> Term:
    return _into_slices(x, _line(index), filled((), x.dtype, value), _axis(x, dim))


@rule("index_put.default")
def index_put(out: Tensor, x: Term, indices: Sequence[Term | None], values: Term, accumulate: bool = False) -> Term:
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        *before, mask = indices
        if (
            any(before)
            or mask is None
            or mask.dtype != torch.bool
            or accumulate
            or values.shape
            or values.dtype != x.dtype
        ):
            raise Inexpressible("its index is a mask")
        mask = reshape(mask, [*mask.shape, *[1] * (len(x.shape) - len(before) - len(mask.shape))])
        return formula("where({0}, {1}, {2})", "masked", x.dtype, mask, values, x)
    table, index, axis = merged(x, indices)
    return reshape(_into_slices(table, index, values, _axis(table, axis), accumulate), x.shape)
