"""Rules for the ATen ops that follow the order of an axis, or of the values along it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from topsc.capture.aten import terms
from topsc.capture.aten.extents import Extent, constant
from topsc.capture.aten.rules import axis_of, from_end, rule
from topsc.capture.aten.terms import Inexpressible, Term, cast, formula, norm, reduce, reshape, spelling

_MOST_RANKS = 16  # each is a round of a maximum
_LONGEST_RANKED = 8192  # in a longer row, each round is a launch
_MOST_BINS = 1024  # each is compared with every element


@rule("cumsum.default")
def cumsum(out: Tensor, x: Term, dim: int, dtype: torch.dtype | None = None) -> Term:
    if not x.shape or out.dtype == torch.bool:
        raise Inexpressible("it is over a 0-d or boolean tensor")
    x = cast(x, out.dtype)
    axis = from_end(len(x.shape), [axis_of(len(x.shape), dim)])
    summed = x if x.dtype.is_floating_point else cast(x, torch.int64)
    return cast(norm(f"cumsum({{0}}, axis={axis})", "running", summed), out.dtype)


def _reversed(x: Term) -> Term:
    """Keys that are in the opposite order. A NaN, which is the largest float, gets the smallest."""
    if not x.dtype.is_floating_point:
        return formula("~{0}", "keys", x.dtype, x)
    x = cast(x, torch.promote_types(x.dtype, torch.float32))
    dtype = torch.int32 if x.dtype == torch.float32 else torch.int64
    kind = spelling(dtype)
    bits = formula(f"bitcast({{0}}, {kind})", "bits", dtype, x)
    template = f"where({{0}} != {{0}}, lowest({kind}), where({{1}} < 0, {{1}} & highest({kind}), -{{1}}))"
    return formula(template, "keys", dtype, x, bits)


@rule("topk.default")
def topk(out: Sequence[Tensor], x: Term, k: Extent, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """PyTorch promises no order among equal values, nor any order at all unless `sorted`."""
    if not x.shape or x.dtype == torch.bool:
        raise Inexpressible("it is over a 0-d or boolean tensor")
    axis, count = axis_of(len(x.shape), dim), constant(k)
    if count is None or count > _MOST_RANKS or x.shape[axis] > _LONGEST_RANKED:
        raise Inexpressible(f"only a constant k of up to {_MOST_RANKS}, out of up to {_LONGEST_RANKED:,}, is captured")
    places = terms.Ranking(tuple(out[1].shape), torch.int64, (x if largest else _reversed(x),), axis)
    return [terms.TakeAlong(places.shape, x.dtype, (x, places), axis), places]


@rule("histc.default")
def histc(out: Tensor, x: Term, bins: int = 100, min: Any = 0, max: Any = 0) -> Term:
    """The last bin has its upper edge too."""
    if not all(type(number) in (int, float) for number in (bins, min, max)) or not min < max or bins > _MOST_BINS:
        raise Inexpressible(f"only a constant range with up to {_MOST_BINS:,} bins is captured")
    line = reshape(x, [math.prod(x.shape), 1])
    low, high, is_whole = min, max, type(min) is int and type(max) is int
    if x.dtype in (torch.float32, torch.float64):
        if not (is_whole and -(2**23) < min < max < 2**23):  # the width is a difference of rounded edges
            low, high = (cast(terms.Full((), torch.float64, (edge,)), x.dtype) for edge in (min, max))
        place = formula("floor(({0} - {1}) * {3} / ({2} - {1}))", "place", x.dtype, line, low, high, bins)
    elif x.dtype in (torch.int32, torch.int64) and out.device.type == "cuda" and is_whole:
        line = cast(line, torch.int64)
        place = formula("({0} - {1}) * {2} // {3}", "place", torch.int64, line, min, bins, max - min)
    else:
        raise Inexpressible(f"a histogram of {x.dtype} is not captured")
    template = "(minimum({0}, {1}) == {2}) & ({3} >= {4}) & ({3} <= {5})"
    named = formula(
        template, "mask", torch.bool, place, bins - 1, terms.Arange((bins,), torch.int64, ()), line, low, high
    )
    return cast(reduce("sum", named, [0], False, torch.int64), out.dtype)
