"""Finds out whether one set of kernels can serve an op in f16, bf16 and f32.

Such kernels are planned for two stand-ins, which the module replaces at each call: `STORED` is the dtype that holds
all of the call's floats, and `ROUNDED` is the one that the op casts to, where that depends on its arguments.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from topsc.dsl.check.spec import Instance, Spec, TensorType
from topsc.dsl.ir.algebra import promote
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Graph, Map, Node, topological
from topsc.dsl.ir.rebuilding import rewritten
from topsc.export.variants.equality import FLOATS, Structure
from topsc.grammar.errors import ShapeError

STORED, ROUNDED = DType.bf16, DType.f16

ArgumentPlace = tuple[str, int | None]
"""A parameter, or an item of one."""
FloatGroup = tuple[ArgumentPlace, ...]
"""Arguments that have one dtype."""

_MOST_GROUPS = 12
_MOST_ITEMS = 4


@dataclass(frozen=True)
class FloatGroups:
    """Each of `groups` takes any of `FLOATS`. A result or a cast takes the promotion of some of them, by number."""

    groups: tuple[FloatGroup, ...]
    results: tuple[tuple[int, ...], ...]
    rounding: tuple[int, ...] = ()

    def joined(self) -> FloatGroups:
        """For calls whose floats all have one dtype."""
        places = tuple(place for group in self.groups for place in group)
        return FloatGroups((places,), tuple((0,) * bool(result) for result in self.results), (0,) * bool(self.rounding))


def groups_of(spec: Spec, arguments: Mapping[str, Any]) -> list[FloatGroup]:
    """The arguments that are one of `FLOATS` in this call, though the op does not say which."""
    groups: dict[Any, list[ArgumentPlace]] = {}
    for parameter in spec.parameters:
        name, value = parameter.name, arguments[parameter.name]
        if parameter.kind == "dtype" and value in FLOATS:
            groups.setdefault(name, []).append((name, None))
        elif parameter.kind in ("tensor", "list") and value and not isinstance(parameter.dtype, DType):
            items = list(enumerate(value)) if isinstance(value, list) else [(None, value)]
            for index, item in items:
                if item.dtype in FLOATS:
                    key = parameter.dtype or (name, index if len(items) <= _MOST_ITEMS else None)
                    groups.setdefault(key, []).append((name, index))
    return [tuple(places) for places in groups.values()]


def retyped(arguments: Mapping[str, Any], groups: Sequence[FloatGroup], dtypes: Sequence[DType]) -> dict[str, Any]:
    chosen = {place: dtype for group, dtype in zip(groups, dtypes, strict=True) for place in group}

    def changed(value: Any, name: str, index: int | None = None) -> Any:
        if isinstance(value, list):
            return [changed(item, name, place) for place, item in enumerate(value)]
        if (name, index) not in chosen:
            return value
        return replace(value, dtype=chosen[name, index]) if isinstance(value, TensorType) else chosen[name, index]

    return {name: changed(value, name) for name, value in arguments.items()}


def generalised(spec: Spec, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], FloatGroups] | None:
    """The same call in `STORED`, if the op does the same in each of `FLOATS` and names no 16-bit float itself."""
    groups = groups_of(spec, arguments)
    count, likeness = len(groups), Structure()

    def instance(dtypes: Sequence[DType]) -> Instance | None:
        try:
            return spec.bind(retyped(arguments, groups, dtypes)).instance
        except ShapeError:
            return None

    base, widest = instance([STORED] * count), instance([DType.f32] * count)
    if not groups or base is None or widest is None:
        return None
    if any(node.dtype in (STORED, ROUNDED) for node in topological([*widest.graph.inputs, *widest.graph.nodes()])):
        return None
    stored = [output.node.dtype is STORED for output in base.graph.outputs]
    ours = {dtype: likeness.describe(base, rounding=dtype) for dtype in FLOATS}

    def predicts(floats: FloatGroups, dtypes: Sequence[DType]) -> bool:
        def promoted(numbers: Sequence[int], otherwise: DType) -> DType:
            found = {dtypes[number] for number in numbers} or {otherwise}
            return found.pop() if len(found) == 1 else DType.f32

        other = instance(dtypes)
        if other is None or likeness.describe(other) != ours[promoted(floats.rounding, STORED)]:
            return False
        outputs = zip(floats.results, base.graph.outputs, other.graph.outputs, strict=True)
        return all(promoted(numbers, own.node.dtype) is output.node.dtype for numbers, own, output in outputs)

    every = tuple(range(count))
    alike = FloatGroups(
        tuple(groups), tuple(every * each for each in stored), every * (ours[STORED] != ours[DType.f32])
    )
    if not all(predicts(alike, [dtype] * count) for dtype in FLOATS):
        return None

    def one_of(dtype: DType, among: DType) -> list[list[DType]]:
        return [[dtype if other == number else among for other in every] for number in every]

    floats = alike.joined()
    if 1 < count <= _MOST_GROUPS:
        widened = [found for dtypes in one_of(DType.f32, STORED) if (found := instance(dtypes))]
        if len(widened) == count and all(len(found.graph.outputs) == len(stored) for found in widened):
            results = tuple(
                tuple(n for n in every if each and widened[n].graph.outputs[place].node.dtype is not STORED)
                for place, each in enumerate(stored)
            )
            mixed = FloatGroups(
                alike.groups, results, tuple(n for n in every if likeness.describe(widened[n]) != ours[STORED])
            )
            trials = [*one_of(DType.f32, STORED), *one_of(DType.f16, STORED), *one_of(DType.f16, DType.f32)]
            if all(predicts(mixed, dtypes) for dtypes in (*trials, [DType.f32] * count, [DType.f16] * count)):
                floats = mixed
    return retyped(arguments, groups, [STORED] * count), floats


def with_own_rounding(graph: Graph) -> Graph:
    """The graph with its casts to `STORED` going to `ROUNDED`, which tells them from stores in a kernel."""

    def rounded(_: Node, node: Node) -> Node:
        is_cast = isinstance(node, Map) and node.op == "cast" and node.dtype is STORED
        return promote(Map("cast", node.operands, ROUNDED), STORED) if is_cast else node

    return rewritten(graph, rounded)
