"""Finds out whether an op's `...` can be flattened to one axis, so that one set of kernels serves every rank."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from topsc.dsl.check.signature import Pattern
from topsc.dsl.check.spec import Call, Spec, TensorType
from topsc.dsl.symbolic.sizes import Size, Symbol, product, symbol
from topsc.export.variants.equality import Structure
from topsc.grammar.errors import ShapeError

MOST_AXES = 6


@dataclass(frozen=True)
class Flattening:
    """`rows` stands for all of `...`, which may have any of `lengths`. A result's shape has it whole, or not at all."""

    rows: Symbol
    lengths: range


def ellipsis(spec: Spec, arguments: Mapping[str, Any]) -> tuple[list[Symbol], tuple[int, ...]] | None:
    """The symbols and sizes of `...` in this call; None if it gives no tensor that has one."""
    for parameter in spec.parameters:
        pattern, value = parameter.pattern, arguments[parameter.name]
        if pattern and pattern.ellipsis is not None and value:
            index, shape = (0, value[0].shape) if isinstance(value, list) else (None, value.shape)
            axes = [axis for axis, declared in enumerate(pattern.spread(len(shape))) if declared is None]
            name = spec.definition.signature.axis_name
            return [Symbol(name(parameter.name, index, axis)) for axis in axes], tuple(shape[axis] for axis in axes)
    return None


def flattened(spec: Spec, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], Flattening] | None:
    """The same call with one axis for `...`, if the op does the same at each length of it."""
    if (found := ellipsis(spec, arguments)) is None:
        return None
    count = math.prod(found[1])
    flat = _with_ellipsis(spec, arguments, (count,))
    try:
        call = spec.bind(flat)
    except ShapeError:
        return None
    (rows,), _ = ellipsis(spec, flat) or found
    outputs = call.instance.graph.outputs
    if any(output.order is not None or output.like is not None or output.alias == "must" for output in outputs):
        return None

    def serves(length: int) -> bool:
        return _serves(spec, flat, call, rows, _with_ellipsis(spec, flat, (count, *[1] * length)[:length]))

    if not all(map(serves, range(2, MOST_AXES + 1))):
        return None
    lengths = range(0 if serves(0) else 1, MOST_AXES + 1)
    return (flat, Flattening(rows, lengths)) if len(found[1]) in lengths else None


def _with_ellipsis(spec: Spec, arguments: Mapping[str, Any], sizes: tuple[int, ...]) -> dict[str, Any]:
    def reshaped(value: Any, pattern: Pattern | None) -> Any:
        if isinstance(value, list):
            return [reshaped(item, pattern) for item in value]
        if not isinstance(value, TensorType) or pattern is None or (start := pattern.ellipsis) is None:
            return value
        end = start + len(value.shape) - len(pattern.axes)
        return replace(value, shape=(*value.shape[:start], *sizes, *value.shape[end:]))

    return {parameter.name: reshaped(arguments[parameter.name], parameter.pattern) for parameter in spec.parameters}


def _serves(spec: Spec, flat: Mapping[str, Any], call: Call, rows: Symbol, arguments: Mapping[str, Any]) -> bool:
    try:
        other = spec.bind(arguments).instance
    except ShapeError:
        return False
    names, _ = ellipsis(spec, arguments) or ([], ())
    axes = [symbol(f"...{place}") for place in range(len(names))]
    theirs = dict(zip(names, axes, strict=True)) | _moved_axes(spec, flat, len(axes) - 1)
    ours = {rows: product(axes)}
    likeness = Structure()
    if likeness.describe(call.instance, ours) != likeness.describe(other, theirs):
        return False
    for own, output in zip(call.instance.graph.outputs, other.graph.outputs, strict=True):
        spread = [
            n for extent in own.node.shape for n in (axes if extent.as_symbol == rows else [extent.substitute(ours)])
        ]
        if (
            spread != [extent.substitute(theirs) for extent in output.node.shape]
            or own.node.dtype is not output.node.dtype
        ):
            return False
    return True


def _moved_axes(spec: Spec, flat: Mapping[str, Any], shift: int) -> dict[Symbol, Size]:
    """A `_` is named after its axis, whose number changes with the length of a `...` before it."""
    name, moved = spec.definition.signature.axis_name, {}
    for parameter in spec.parameters:
        pattern, value = parameter.pattern, flat[parameter.name]
        if pattern and pattern.ellipsis is not None and value:
            for index in range(len(value)) if isinstance(value, list) else [None]:
                for axis in range(pattern.ellipsis + 1, len(pattern.axes) + 1):
                    there = Symbol(name(parameter.name, index, axis + shift), "flexible")
                    moved[there] = symbol(name(parameter.name, index, axis), "flexible")
    return moved
