"""Lists the variants of call that a module serves: those asked for, and those a flag or an optional argument away."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from topsc.codegen.kernel.builder import identifier
from topsc.dsl.check.binding import Binding
from topsc.dsl.check.spec import Instance, Parameter, Spec, TensorType
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.semantics.settings import DEFAULT_FLOATS, Settings
from topsc.dsl.semantics.values import Test
from topsc.dsl.symbolic import host_floats
from topsc.dsl.symbolic.facts import Relation
from topsc.dsl.symbolic.sizes import Size, Values
from topsc.export.variants import floats, ranks
from topsc.export.variants.equality import FLOATS
from topsc.grammar.errors import ShapeError

MOST_NEIGHBOURS = 16
"""For each call that is asked for."""
_MOST_TRAITS = 4
_TYPICAL = {"float": 0.25, "int": 1, "dtype": DType.f32}
"""For a parameter that the call leaves at None."""


@dataclass(frozen=True)
class VariantRequest:
    """A call to tune for. `orders` has the tensors that are not contiguous, and `frozen` those with no gradient."""

    spec: Spec
    arguments: Mapping[str, Any]
    orders: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    frozen: frozenset[str] = frozenset()
    keeps_rank: bool = False


@dataclass(frozen=True)
class Tuning:
    """The numbers of a call that gets a plan of its own."""

    values: Values
    orders: Mapping[str, tuple[int, ...]]


@dataclass(eq=False)
class Variant:
    """All calls that share a graph. `arguments` and `values` are those of one of them.

    `traits` are words for how it differs from the op's first kind.
    """

    spec: Spec
    arguments: Mapping[str, Any]
    instance: Instance
    values: Values
    flattening: ranks.Flattening | None
    floats: floats.FloatGroups | None
    frozen: frozenset[str]
    tunings: list[Tuning] = field(default_factory=list)
    traits: tuple[str, ...] = ()

    @property
    def stem(self) -> str:
        """The start of the names of its kernels and its class."""
        return "_".join(identifier(word).rstrip("_") for word in (self.spec.name, *self.traits))


def variants_of(requests: Sequence[VariantRequest]) -> list[Variant]:
    """The variants of one op, in the order in which a call tries them."""
    variants: dict[Hashable, Variant] = {}

    def add(request: VariantRequest, arguments: Mapping[str, Any], frozen: frozenset[str], tuned: bool) -> None:
        for variant in _widened(request, arguments, frozen):
            default = variant.instance.default_float
            key = (_key(variant.spec, variant.arguments), variant.flattening, variant.floats, variant.frozen, default)
            known = variants.setdefault(key, variant)
            if tuned and (tuning := Tuning(variant.values, request.orders)) not in known.tunings:
                known.tunings.append(tuning)
            tuned = False

    for request in requests:
        add(request, request.arguments, request.frozen, tuned=True)
    for request in requests:
        for arguments in _neighbourhood(request.spec, request.arguments):
            add(request, arguments, frozenset(), tuned=False)
    for default in DEFAULT_FLOATS[1:] if any(variant.instance.default_float for variant in variants.values()) else ():
        for request in requests:
            spec = request.spec.under(Settings(default))
            for arguments in _neighbourhood(spec, request.arguments):
                add(replace(request, spec=spec), arguments, frozenset(), tuned=False)
    first, *others = variants.values()
    for variant in others:
        variant.traits = tuple(dict.fromkeys(_traits(variant, first)))[:_MOST_TRAITS]
    return sorted(variants.values(), key=lambda variant: (variant.flattening is not None, -len(variant.frozen)))


def _traits(variant: Variant, first: Variant) -> Iterator[str]:
    if variant.instance.default_float not in (None, DType.f32):
        yield f"under_{variant.instance.default_float}"
    for name, value in variant.arguments.items():
        other = first.arguments[name]
        if (value is None) != (other is None):
            yield f"no_{name}" if value is None else f"with_{name}"
        elif isinstance(value, bool) and value != other:
            yield name if value else f"not_{name}"
        elif isinstance(value, list) and isinstance(other, list) and len(value) != len(other):
            yield f"{name}{len(value)}"
        elif isinstance(value, TensorType) and value.dtype is not other.dtype:
            yield str(value.dtype)
        elif isinstance(value, str | DType) and value != other:
            yield str(value).lower()
    if first.frozen and not variant.frozen:
        yield "all_grads"


def _widened(request: VariantRequest, arguments: Mapping[str, Any], frozen: frozenset[str]) -> Iterator[Variant]:
    """The variants that serve this call at any rank and in any of `FLOATS`; the first serves the call itself."""
    spec = request.spec
    flat = None if request.keeps_rank or request.orders else ranks.flattened(spec, arguments)
    arguments, flattening = flat or (arguments, None)
    choices: list[tuple[Mapping[str, Any], floats.FloatGroups | None]]
    if general := floats.generalised(spec, arguments):
        choices = [general]
    else:
        groups = floats.groups_of(spec, arguments)
        others = [floats.retyped(arguments, groups, [dtype] * len(groups)) for dtype in FLOATS]
        choices = [(each, None) for each in (arguments, *others) if _key(spec, each)]
    for each, typing in choices:
        call = spec.bind(each)
        yield Variant(spec, each, call.instance, call.values, flattening, typing, frozen)


def _key(spec: Spec, arguments: Mapping[str, Any]) -> Hashable | None:
    """What the graph depends on; None for a call that the op refuses."""
    try:
        return Binding(spec.name, spec.definition.signature, arguments).key, spec.bind(arguments).instance.guards
    except ShapeError:
        return None


def _neighbourhood(spec: Spec, first: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """One call of each kind, nearest first."""
    found, pending = {_key(spec, first): first}, deque([first])
    while pending and len(found) < MOST_NEIGHBOURS:
        for arguments in _neighbours(spec, pending.popleft()):
            if len(found) < MOST_NEIGHBOURS and (key := _key(spec, arguments)) and key not in found:
                found[key] = arguments
                pending.append(arguments)
    return list(found.values())


def _neighbours(spec: Spec, arguments: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    call = spec.bind(arguments)
    for parameter in spec.parameters:
        name, value = parameter.name, arguments[parameter.name]
        if parameter.optional and value is not None:
            yield {**arguments, name: None}
        if parameter.kind == "bool":
            yield {**arguments, name: not value}
        elif value is None and parameter.kind in _TYPICAL:
            yield {**arguments, name: _TYPICAL[parameter.kind]}
        if isinstance(value, TensorType) and parameter.pattern:
            for place, axis in enumerate(parameter.pattern.spread(len(value.shape))):
                if axis and axis.or_one and axis.size is not None:
                    extent = axis.size.evaluate(call.values) if value.shape[place] == 1 else 1
                    shape = (*value.shape[:place], extent, *value.shape[place + 1 :])
                    yield {**arguments, name: replace(value, shape=shape)}
    axis_name = spec.definition.signature.axis_name
    unchanging = fixed_parameters(spec, call.instance).keys() | {
        axis_name(parameter.name, index, place)
        for parameter in spec.parameters
        for index, item in enumerate(arguments[parameter.name] or () if parameter.kind == "list" else ())
        for place in range(len(item.shape))
    }
    for guard in call.instance.guards:
        sides = [host_floats.evaluate(side, call.values) for side in (guard.left, guard.right)]
        for name in sorted(symbols_of(guard) - unchanging):
            now = call.values[name]
            steps = (1, -1) if type(now) is int else (0.25, -0.25)
            numbers = [*(side + step for side in sides for step in (0, *steps)), 0, 1, 2, 2 * now, now + steps[0]]
            for number in dict.fromkeys(type(now)(number) for number in numbers if abs(number) < 2**62):
                if not guard.evaluate(values := {**call.values, name: number}):
                    yield {p.name: _resized(spec, p, arguments[p.name], call.values, values) for p in spec.parameters}


def _resized(spec: Spec, parameter: Parameter, value: Any, old: Values, new: Values) -> Any:
    """The argument for other numbers. The items of a list keep their own sizes: each would be another kind."""

    def tensor(item: TensorType, own_sizes: Values) -> TensorType:
        rank, shape = len(item.shape), list(item.shape)
        for place, axis in enumerate(parameter.pattern.spread(rank) if parameter.pattern else [None] * rank):
            if axis is None or axis.size is None:
                shape[place] = own_sizes.get(
                    spec.definition.signature.axis_name(parameter.name, None, place), shape[place]
                )
            elif axis.size.evaluate(old) == shape[place]:
                shape[place] = axis.size.evaluate(new)
        return replace(item, shape=tuple(max(extent, 0) for extent in shape))

    if parameter.kind == "list" and value:
        return [tensor(item, {}) for item in value]
    if isinstance(value, TensorType):
        return tensor(value, new)
    return new[parameter.name] if type(value) in (int, float) else value


def symbols_of(test: Test) -> set[str]:
    def names(number: host_floats.Number) -> set[str]:
        match number:
            case Size():
                return {symbol.name for symbol in number.symbols()}
            case host_floats.FloatSymbol(name):
                return {name}
            case host_floats.Formula(_, args):
                return set().union(*map(names, args))
        return set()

    return names(test.left) | names(test.right)


def fixed_parameters(spec: Spec, instance: Instance) -> dict[str, str]:
    """The numbers that the graph was made for, such as an axis, each with the parameter that gives it."""
    signature = spec.definition.signature
    fixed = {}
    for guard in instance.guards:
        if isinstance(guard, Relation) and guard.op == "==" and guard.right.constant is not None:
            for symbol in guard.left.symbols():
                for parameter in spec.parameters:
                    stem = signature.item_name(parameter.name, 0)[:-1]
                    is_item = parameter.kind == "ints" and symbol.name.removeprefix(stem).isdecimal()
                    if symbol.name == parameter.name or is_item:
                        fixed[symbol.name] = parameter.name
    return fixed
