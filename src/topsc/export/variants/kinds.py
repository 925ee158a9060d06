"""Lists the kinds of call that a module serves: those asked for, and those a flag or an optional argument away."""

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
from topsc.dsl.symbolic import reals
from topsc.dsl.symbolic.facts import Relation
from topsc.dsl.symbolic.sizes import Size, Values
from topsc.export.variants import floats, ranks
from topsc.export.variants.likeness import FLOATS
from topsc.grammar.errors import ShapeError

MOST_NEIGHBOURS = 16
"""For each call that is asked for."""
_MOST_TRAITS = 4
_TYPICAL = {"float": 0.25, "int": 1, "dtype": DType.f32}
"""For a parameter that the call leaves at None."""


@dataclass(frozen=True)
class Request:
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
class Kind:
    """All calls that share a graph. `arguments` and `values` are those of one of them.

    `traits` are words for how it differs from the op's first kind.
    """

    spec: Spec
    arguments: Mapping[str, Any]
    instance: Instance
    values: Values
    flattening: ranks.Flattening | None
    floats: floats.Floats | None
    frozen: frozenset[str]
    tunings: list[Tuning] = field(default_factory=list)
    traits: tuple[str, ...] = ()

    @property
    def stem(self) -> str:
        """The start of the names of its kernels and its class."""
        return "_".join(identifier(word).rstrip("_") for word in (self.spec.name, *self.traits))


def kinds_of(requests: Sequence[Request]) -> list[Kind]:
    """The kinds of one op, in the order in which a call tries them."""
    kinds: dict[Hashable, Kind] = {}

    def add(request: Request, arguments: Mapping[str, Any], frozen: frozenset[str], tuned: bool) -> None:
        for kind in _widened(request, arguments, frozen):
            default = kind.instance.default_float
            key = (_key(kind.spec, kind.arguments), kind.flattening, kind.floats, kind.frozen, default)
            known = kinds.setdefault(key, kind)
            if tuned and (tuning := Tuning(kind.values, request.orders)) not in known.tunings:
                known.tunings.append(tuning)
            tuned = False

    for request in requests:
        add(request, request.arguments, request.frozen, tuned=True)
    for request in requests:
        for arguments in _neighbourhood(request.spec, request.arguments):
            add(request, arguments, frozenset(), tuned=False)
    for default in DEFAULT_FLOATS[1:] if any(kind.instance.default_float for kind in kinds.values()) else ():
        for request in requests:
            spec = request.spec.under(Settings(default))
            for arguments in _neighbourhood(spec, request.arguments):
                add(replace(request, spec=spec), arguments, frozenset(), tuned=False)
    first, *others = kinds.values()
    for kind in others:
        kind.traits = tuple(dict.fromkeys(_traits(kind, first)))[:_MOST_TRAITS]
    return sorted(kinds.values(), key=lambda kind: (kind.flattening is not None, -len(kind.frozen)))


def _traits(kind: Kind, first: Kind) -> Iterator[str]:
    if kind.instance.default_float not in (None, DType.f32):
        yield f"under_{kind.instance.default_float}"
    for name, value in kind.arguments.items():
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
    if first.frozen and not kind.frozen:
        yield "all_grads"


def _widened(request: Request, arguments: Mapping[str, Any], frozen: frozenset[str]) -> Iterator[Kind]:
    """The kinds that serve this call at any rank and in any of `FLOATS`; the first serves the call itself."""
    spec = request.spec
    flat = None if request.keeps_rank or request.orders else ranks.flattened(spec, arguments)
    arguments, flattening = flat or (arguments, None)
    choices: list[tuple[Mapping[str, Any], floats.Floats | None]]
    if general := floats.generalised(spec, arguments):
        choices = [general]
    else:
        groups = floats.groups_of(spec, arguments)
        others = [floats.retyped(arguments, groups, [dtype] * len(groups)) for dtype in FLOATS]
        choices = [(each, None) for each in (arguments, *others) if _key(spec, each)]
    for each, typing in choices:
        call = spec.bind(each)
        yield Kind(spec, each, call.instance, call.values, flattening, typing, frozen)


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
    fixed = fixed_parameters(spec, call.instance)
    for guard in call.instance.guards:
        sides = [reals.evaluate(side, call.values) for side in (guard.left, guard.right)]
        for name in sorted(symbols_of(guard) - fixed.keys()):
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
    def names(number: reals.Number) -> set[str]:
        match number:
            case Size():
                return {symbol.name for symbol in number.symbols()}
            case reals.FloatSymbol(name):
                return {name}
            case reals.Formula(_, args):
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
