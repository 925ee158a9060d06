"""Chooses the calls that a package's test makes: small ones that still reach the tuned and the general kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from topsc.dsl.check.spec import Spec, TensorType
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.semantics.settings import USUAL
from topsc.dsl.symbolic.facts import Relation
from topsc.dsl.symbolic.sizes import Values
from topsc.export.variants import floats
from topsc.export.variants.calls import Variant, VariantRequest, symbols_of, variants_of
from topsc.export.variants.equality import FLOATS
from topsc.export.variants.passes import plan_passes

_SMALL, _LARGEST = 1 << 10, 1 << 24
"""In elements of a call's largest value. The reference holds many such values in float64."""
_SHORTEST = 3


@dataclass(frozen=True)
class StoredCall:
    """`arguments` is plain data, and None if the kernels serve no call that is small enough to work out."""

    name: str
    spec: Spec
    arguments: Mapping[str, Any] | None
    frozen: frozenset[str]
    orders: Mapping[str, tuple[int, ...]]


def calls_to_store(requests: Sequence[VariantRequest], arch: str) -> Iterator[StoredCall]:
    """One for each tuned plan, in the dtype that was asked for, and one at odd sizes in f32 for each variant."""
    for spec in dict.fromkeys(request.spec for request in requests):
        own = [request for request in requests if request.spec is spec]
        asked = next((dtype for dtype in _dtypes(own[0].arguments) if dtype in FLOATS), floats.STORED)
        for variant in variants_of(own):
            if variant.spec.settings != USUAL:
                continue
            stem = "-".join([spec.name, *variant.traits])
            guards = _guards(variant, arch)
            for tuning in variant.tunings:
                kept = [guard for guard in guards if symbols_of(guard) <= tuning.values.keys()]
                values = _Sizes(variant, tuning.values, [g for g in kept if g.evaluate(tuning.values)]).shrunk()
                arguments = _arguments(variant, values, asked)
                yield StoredCall(f"{stem}-tuned", spec, arguments, variant.frozen, tuning.orders)
            values = _Sizes(variant, _Sizes(variant, variant.values).shrunk()).odd()
            yield StoredCall(f"{stem}-general", spec, _arguments(variant, values, DType.f32), variant.frozen, {})


def _dtypes(arguments: Mapping[str, Any]) -> Iterator[DType]:
    for value in arguments.values():
        yield from (x.dtype for x in (value if isinstance(value, list) else [value]) if isinstance(x, TensorType))


def _guards(variant: Variant, arch: str) -> list[Relation]:
    if not (variant.tunings and variant.instance.graph.outputs):
        return []
    return [guard for branch in plan_passes(variant, arch).branches for guard in branch.guards]


class _Sizes:
    """A call's sizes, which change only in ways that keep its variant and the `guards`."""

    def __init__(self, variant: Variant, values: Values, guards: Sequence[Relation] = ()) -> None:
        graph = variant.instance.graph
        self.instance, self.values, self.guards = variant.instance, dict(values), guards
        self.shapes = {node.shape for node in (*graph.inputs, *graph.nodes())}
        self.shaping = {symbol.name for shape in self.shapes for extent in shape for symbol in extent.symbols()}

    def largest(self, values: Values) -> int:
        return max((math.prod(extent.evaluate(values) for extent in shape) for shape in self.shapes), default=0)

    def _groups(self) -> Iterator[Sequence[str]]:
        """Each size, largest first; then those that are equal; then all ints, for one that is a sum of others."""
        numbers = [name for name, n in self.values.items() if type(n) is int and n >= _SHORTEST]
        sizes = sorted(self.shaping.intersection(numbers), key=lambda name: (-self.values[name], name))
        yield from ([name] for name in sizes)
        for size in dict.fromkeys(self.values[name] for name in sizes):
            yield [name for name in numbers if self.values[name] == size]
        yield numbers

    def _change(self, names: Sequence[str], to: Callable[[int], int]) -> bool:
        trial = self.values | {name: to(self.values[name]) for name in names}
        if not (names and all(trial[name] >= _SHORTEST for name in names) and self.instance.serves(trial)):
            return False
        if any(extent.evaluate(trial) < 0 for shape in self.shapes for extent in shape):
            return False
        if is_kept := all(guard.evaluate(trial) for guard in self.guards):
            self.values = trial
        return is_kept

    def shrunk(self) -> Values:
        for step in (lambda n: n // 2, lambda n: n * 3 // 4, lambda n: n * 7 // 8):
            while self.largest(self.values) > _SMALL and any(self._change(names, step) for names in self._groups()):
                pass
        return self.values

    def odd(self) -> Values:
        """Sizes that fill no block, and so try the masks."""
        for names in list(self._groups()):
            if not any(self.values[name] % 2 for name in names):
                self._change(names, lambda n: n + 1)
        return self.values


def _arguments(variant: Variant, values: Values, dtype: DType) -> dict[str, Any] | None:
    """`dtype` is for the floats of a variant that serves several."""
    if _Sizes(variant, values).largest(values) > _LARGEST:
        return None
    instance, signature = variant.instance, variant.spec.definition.signature
    types = {
        (source.parameter, source.index): TensorType(tuple(n.evaluate(values) for n in node.shape), node.dtype)
        for source, node in zip(instance.sources, instance.graph.inputs, strict=True)
    }

    def resized(name: str, value: Any, index: int | None = None) -> Any:
        if isinstance(value, list):
            return [resized(name, item, place) for place, item in enumerate(value)]
        if isinstance(value, TensorType):
            return types[name, index]
        return values[signature.item_name(name, index)] if type(value) in (int, float) else value

    arguments = {name: resized(name, value) for name, value in variant.arguments.items()}
    groups = variant.floats.groups if variant.floats else ()
    return floats.retyped(arguments, groups, [dtype] * len(groups))
