"""Questions about Dynamo's sizes and strides, each of which is an int or a `SymInt`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from topsc.runtime.host.private import hint

Extent = Any
"""An int, or a `SymInt` that has a value in the traced call."""


def expression(number: Any) -> sympy.Expr:
    return number.node.expr if isinstance(number, torch.SymInt | torch.SymFloat) else sympy.sympify(number)


def constant(extent: Extent) -> int | None:
    """The extent's value, if it is the same in every call that the graph serves."""
    if isinstance(extent, int):
        return extent
    return int(value) if (value := expression(extent)).is_number else None


def depends_on_data(extent: Extent) -> bool:
    return isinstance(extent, torch.SymInt) and constant(extent) is None and extent.node.hint is None


def is_same(a: Extent, b: Extent) -> bool:
    """Whether they are equal in every call that the graph serves. It adds no guard."""
    return hint(a) == hint(b) and statically_known_true(a == b)


def is_equal(a: Extent, b: Extent) -> bool:
    """Whether they are equal in the traced call. If so, that becomes a guard."""
    return hint(a) == hint(b) and bool(a == b)


def is_one(extent: Extent) -> bool:
    return is_equal(extent, 1)


def hints(extents: Sequence[Extent]) -> list[int]:
    return [hint(extent) for extent in extents]


def is_row_major(tensor: torch.Tensor) -> bool:
    """Whether its strides never grow from one axis to the next, broadcast axes apart."""
    strides = [stride for stride in hints(tensor.stride()) if stride]
    return strides == sorted(strides, reverse=True)


def dense_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The axes from the outermost in memory to the innermost; None if there are gaps or overlaps."""
    shape, strides = hints(tensor.shape), hints(tensor.stride())
    order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))
    step = 1
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != step:
            return None
        step *= shape[axis]
    # Where axes of size 1 lie moves no element. Only of images does PyTorch look at it, to tell channels-last ones.
    long_axes = [axis for axis in order if shape[axis] != 1]
    if long_axes == sorted(long_axes) and not (len(shape) in (4, 5) and order == _channels_last(shape)):
        return tuple(range(len(shape)))
    return tuple(order)


def _channels_last(shape: Sequence[int]) -> list[int]:
    return [0, *range(2, len(shape)), 1]
