"""Checks an op when it is loaded, with stand-ins for all that only a call fixes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from topsc.dsl.check.checker import Checker
from topsc.dsl.check.definition import Definition
from topsc.dsl.check.instance import check_returnable
from topsc.dsl.check.matching import Scope
from topsc.dsl.check.signature import Parameter
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Input, Node, Origin
from topsc.dsl.semantics.context import Condition, Context
from topsc.dsl.semantics.values import (
    UNKNOWN,
    Ints,
    Mistake,
    OpenDType,
    Placed,
    Unbound,
    UnknownList,
    Value,
    is_integer,
    is_tensor,
    kind_of,
)
from topsc.dsl.symbolic.facts import Relation
from topsc.dsl.symbolic.host_floats import FloatSymbol
from topsc.dsl.symbolic.sizes import Size, symbol
from topsc.grammar import limits, syntax
from topsc.grammar.source import Span

_ELLIPSIS_RANKS = (2, 1, 3, 4)


@dataclass(frozen=True)
class Findings:
    """What checking with `rank` axes for `...` found. `wanted_dtypes` are those that some parameters need."""

    rank: int
    mistakes: list[Mistake]
    result: str
    conditions: tuple[Condition, ...]
    deferred: tuple[str, ...]
    wanted_dtypes: dict[str, DType]
    steps: int


@contextmanager
def within_the_stack(span: Span) -> Iterator[None]:
    """Nesting that is within the limits can still exhaust the stack of a caller that is deep in its own."""
    try:
        yield
    except RecursionError:
        message = f"this op is nested too deeply; the limit is {limits.DEPTH} levels, or what Python's stack has left"
        raise Mistake(message, span=span, fatal=True) from None


def check(definition: Definition, steps: int) -> Findings:
    """An op is sound if it is so for some length of `...`; the others are refused when they are called.

    `steps` have been spent on the file's other ops.
    """
    first = check_at_rank(definition, _ELLIPSIS_RANKS[0], steps)
    if definition.signature.has_ellipsis and first.mistakes and not any(m.fatal for m in first.mistakes):
        best = first
        for rank in _ELLIPSIS_RANKS[1:]:
            if len((report := check_at_rank(definition, rank, steps)).mistakes) < len(best.mistakes):
                best = report
        return best
    return first


def check_at_rank(definition: Definition, rank: int, steps: int = 0) -> Findings:
    context, value = Context(), UNKNOWN
    context.steps = steps
    mistakes: list[Mistake] = []
    try:
        with within_the_stack(definition.op.name.span):
            value = Checker(context, definition.visible, _scope(context, definition, rank)).run(definition, mistakes)
            if not mistakes and definition.op.body and isinstance(definition.op.body[-1], syntax.Return):
                check_returnable(value, definition.op.body[-1].value)
    except Mistake as mistake:
        mistakes.append(mistake)
    hidden = context.stand_ins | {name for extent in context.ellipsis for name in extent.symbols()}
    conditions = tuple(
        condition
        for test, condition in context.conditions.items()
        if not (isinstance(test, Relation) and (test.left.symbols() | test.right.symbols()) & hidden)
    )
    result = "" if mistakes else _type_text(context, value)
    return Findings(rank, mistakes, result, conditions, tuple(context.deferred), context.wanted_dtypes, context.steps)


def _scope(context: Context, definition: Definition, rank: int) -> Scope:
    signature = definition.signature
    scope: Scope = {name: symbol(name) for name in signature.sizes}
    scope |= {name: OpenDType() for name in signature.dtypes}
    if signature.has_ellipsis:
        context.ellipsis = tuple(symbol(f"...[{axis}]") for axis in range(rank))
    scope["..."] = context.ellipsis if signature.has_ellipsis else Unbound()
    for parameter in signature.parameters:
        if parameter.optional and parameter.kind != "tensor":
            scope[parameter.name] = UNKNOWN
        elif parameter.name not in scope:
            scope[parameter.name] = _stand_in(context, definition, parameter)
    return scope


def _stand_in(context: Context, definition: Definition, parameter: Parameter) -> Value:
    name, pattern = parameter.name, parameter.pattern
    if pattern is None:
        if parameter.kind == "ints" and not parameter.takes_one_int:
            return UnknownList(context.stand_in(signed=True))
        values = {"int": symbol(name, "signed"), "float": FloatSymbol(name), "dtype": OpenDType()}
        return UnknownList(UNKNOWN) if parameter.kind == "list" else values.get(parameter.kind, UNKNOWN)
    rank = len(pattern.axes) + len(context.ellipsis) * (pattern.ellipsis is not None)
    middle = iter(context.ellipsis)
    shape: list[Size] = []
    for i, axis in enumerate(pattern.spread(rank)):
        if axis is None or axis.size is not None:
            shape.append(next(middle) if axis is None or axis.size is None else axis.size)
        elif parameter.kind == "list":
            shape.append(context.stand_in())
        else:
            shape.append(
                symbol(
                    f"shape({name})[{i if pattern.ellipsis is None or i < pattern.ellipsis else i - rank}]", "flexible"
                )
            )
    node = Input(name, tuple(shape), parameter.dtype if isinstance(parameter.dtype, DType) else DType.f32)
    context.open_dtypes[node] = not isinstance(parameter.dtype, DType)
    context.names[node], context.origins[node] = name, Origin(name, parameter.span)
    if parameter.optional:
        context.optional.add(node)
    return UnknownList(node) if parameter.kind == "list" else node


def _type_text(context: Context, value: Value, outermost: bool = True) -> str:
    """The value's type as it would be declared, or ? where only a call can tell."""
    if value is None and outermost:
        return "?"
    if isinstance(value, tuple) and outermost:
        return f"({', '.join(_type_text(context, item, False) for item in value)})"
    if is_tensor(value):
        node: Node = value.node if isinstance(value, Placed) else value
        shape = context.shape([_named_form(context, extent) for extent in node.shape])
        return "tensor" if "...[" in shape else f"{'' if context.is_open(node) else node.dtype}{shape}"
    if isinstance(value, list | tuple | UnknownList):
        items = [value.item] if isinstance(value, UnknownList) else value
        if isinstance(value, Ints) or (items and all(map(is_integer, items))):
            return "ints"
        shapes = {context.shape(item.shape) if isinstance(item, Node) else "...[" for item in items}
        return "list" + "".join(shape for shape in shapes if len(shapes) == 1 and "...[" not in shape)
    return "?" if value is UNKNOWN else kind_of(value).split()[-1]


def _named_form(context: Context, extent: Size) -> Size:
    """A size that comes from a `_`, by the name that it has been found to equal, or else as `_`."""
    forms = (extent, context.resolve(extent))
    return next((n for n in forms if all(name.kind != "flexible" for name in n.symbols())), context.stand_in())
