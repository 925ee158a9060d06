"""Short ways to make graph nodes, which leave out those that would do nothing. They check no shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Broadcast, Concat, Constant, Iota, Map, Node, Permute, Reshape, Slice
from topsc.dsl.semantics.promotion import finite_range, scalar_dtype
from topsc.dsl.semantics.values import Mistake, plain, too_large
from topsc.dsl.symbolic.host_floats import Number
from topsc.dsl.symbolic.sizes import ONE, Shape, Size, product, size
from topsc.grammar import limits


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    if len(shape) > limits.RANK:
        raise too_large(f"a rank of {len(shape)}", limits.RANK)
    shape = tuple(shape)
    if x.shape != shape and isinstance(x, Reshape):
        x = x.x
    return x if x.shape == shape else Reshape(x, shape)


def unsqueeze(x: Node, axis: int) -> Node:
    return reshape(x, (*x.shape[:axis], ONE, *x.shape[axis:]))


def permute(x: Node, axes: Sequence[int]) -> Node:
    return x if list(axes) == sorted(axes) else Permute(x, tuple(axes))


def expand(x: Node, shape: Shape) -> Node:
    """Adds leading axes, and repeats those of literal size 1. Any other axis is taken to be equal already."""
    if x.shape == shape:
        return x
    if len(x.shape) != len(shape):
        x = reshape(x, (ONE,) * (len(shape) - len(x.shape)) + x.shape)
    for a, b in zip(x.shape, shape, strict=True):
        if a.constant == 1 and b.constant != 1:
            return Broadcast(x, shape)
    return x


def cut(x: Node, axis: int, start: Size | int, extent: Size | int, step: Size | int = 1) -> Node:
    if start == 0 and step == 1 and extent == x.shape[axis]:
        return x
    return Slice(x, axis, size(start), size(extent), size(step))


def join(parts: Sequence[Node], axis: int) -> Node:
    return parts[0] if len(parts) == 1 else Concat(tuple(parts), axis)


def positions(shape: Shape) -> Node:
    """Each element's place in row-major order."""
    return reshape(Iota(product(shape)), shape)


def constant(value: Number, dtype: DType, shape: Shape = ()) -> Node:
    """The number as a tensor, converted as a cast would, except that a float is not rounded."""
    value = plain(value) if isinstance(value, Size) else value
    node: Node
    if isinstance(value, (int, float)):
        node = Constant(_converted(value, dtype), dtype)
    elif dtype.is_float or (dtype is DType.i64 and isinstance(value, Size)):
        node = Constant(value, dtype)
    else:
        node = Map("cast", (Constant(value, DType.f64 if scalar_dtype(value).is_float else DType.i64),), dtype)
    return expand(node, shape)


def _converted(value: int | float, dtype: DType) -> bool | int | float:
    if not dtype.is_integer:
        return float(value) if dtype.is_float else bool(value)
    if not math.isfinite(value):
        raise Mistake(f"{value} is no value of {dtype}", f"use lowest({dtype}) or highest({dtype})")
    low, high = finite_range(dtype)
    return (int(value) - low) % (high - low + 1) + low
