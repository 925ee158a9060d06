"""Matches values with declared types, on symbols: the arguments of an inlined call, and an op's results."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from topsc.dsl.builtins.table import convert
from topsc.dsl.check.signature import Axis, Parameter, Signature, solving_order
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Node
from topsc.dsl.semantics import equating, operators
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.values import (
    UNKNOWN,
    Mistake,
    OpenDType,
    Unbound,
    Undecided,
    UnknownList,
    Value,
    count,
    is_integer,
    is_number,
    plain,
)
from topsc.dsl.symbolic.facts import at_most
from topsc.dsl.symbolic.sizes import Shape, Size, Symbol, size

Scope = dict[str, Value]
"""Values by name. The axes of `...` are under that key."""

_CONVERSIONS = {"float": "Number", "bool": "bool", "str": "str", "dtype": "AnyDType", "int": "Size"}


@dataclass(frozen=True)
class _Use:
    """A tensor, and the type declared for it."""

    declared: Parameter
    node: Node
    item: int | None = None

    @property
    def label(self) -> str:
        return self.declared.name if self.item is None else f"{self.declared.name}[{self.item}]"

    def mistake(self, context: Context, op: str, fault: str, hint: str | None = None) -> Mistake:
        message = f"{self.label} of {op} is declared {self.declared.type_text}, but {fault}"
        label = f"{context.name(self.node, 'this')} is {context.shape(self.node.shape)}"
        return Mistake(message, hint, label=label, argument=self.declared.name, item=self.item)


def bind_parameters(context: Context, op: str, signature: Signature, arguments: Scope, lenient: bool) -> Scope:
    """The scope in which an inlined op's body starts. With `lenient`, a number may stand for a tensor."""
    scope: Scope = dict.fromkeys((*signature.sizes, *signature.dtypes, "..."), Unbound())
    uses: list[_Use] = []
    for parameter in signature.parameters:
        value = arguments.get(parameter.name, parameter.default)
        if value is None and parameter.optional:
            scope.setdefault(parameter.name, None)
        elif lenient and parameter.kind == "tensor" and is_number(value):
            scope[parameter.name] = value
        else:
            try:
                scope[parameter.name] = _converted(context, parameter, value, f"{op}'s {parameter.name}", uses)
                if parameter.name in signature.sizes:
                    context.extent(scope[parameter.name], parameter.name)
            except Mistake as mistake:
                mistake.argument = parameter.name
                raise
    _match(context, op, uses, scope)
    for use in uses:
        pattern = use.declared.pattern
        if pattern and any(axis.or_one for axis in pattern.axes):
            widened = _widened(context, use, scope)
            if use.item is None:
                scope[use.declared.name] = widened
            elif isinstance(scope[use.declared.name], list):
                scope[use.declared.name][use.item] = widened
    return scope


def _converted(context: Context, declared: Parameter, value: Value, what: str, uses: list[_Use]) -> Value:
    kind = "int" if declared.takes_one_int and is_integer(value) else declared.kind
    if kind in ("bool", "str") and value is UNKNOWN:
        return value
    if kind in _CONVERSIONS:
        value = convert(context, _CONVERSIONS[kind], value, what)
        if kind == "float":
            return operators.binary(context, "*", value, 1.0) if isinstance(value, int | Size) else value
        return plain(value) if kind == "int" else value
    if kind == "ints":
        if not isinstance(value, UnknownList):
            convert(context, "list[Size]", value, what)
        return value
    if kind == "tensor":
        uses.append(_Use(declared, convert(context, "Node", value, what)))
        return uses[-1].node
    is_known = not isinstance(value, UnknownList)
    items = convert(context, "list[Node]", value if is_known else [context.sample(value)], what)
    uses += [_Use(declared, node, position) for position, node in enumerate(items)]
    return items if is_known else value


def check_results(context: Context, op: str, signature: Signature, value: Value, scope: Scope) -> None:
    """`scope` is the one that the op's body started with."""
    if signature.results is None or value is UNKNOWN or (signature.returns_tuple and isinstance(value, UnknownList)):
        return
    values = value if isinstance(value, tuple) or (signature.returns_tuple and isinstance(value, list)) else [value]
    if len(values) != len(signature.results):
        raise Mistake(f"{op} is declared with {count(len(signature.results), 'result')}, but returns {len(values)}")
    for position, (declared, result) in enumerate(zip(signature.results, values, strict=True)):
        uses: list[_Use] = []
        try:
            _converted(context, declared, result, declared.name, uses)
            _match(context, op, uses, dict(scope), solve=False)
        except Undecided:
            pass
        except Mistake as mistake:
            mistake.item = position if signature.returns_tuple else None
            raise


def _match(context: Context, op: str, uses: list[_Use], scope: Scope, solve: bool = True) -> None:
    equations: list[tuple[Axis, _Use, int]] = []
    for use in uses:
        _match_dtype(context, op, use, scope)
        pattern, shape = use.declared.pattern, use.node.shape
        if pattern is None:
            continue
        if not pattern.fits(len(shape)):
            least = "at least " * (pattern.ellipsis is not None)
            raise use.mistake(context, op, f"has {context.rank(use.node)}, not {least}{len(pattern.axes)}")
        if pattern.ellipsis is not None:
            _match_ellipsis(context, op, use, shape[pattern.ellipsis :][: len(shape) - len(pattern.axes)], scope)
        equations += [
            (axis, use, i) for i, axis in enumerate(pattern.spread(len(shape))) if axis and axis.size is not None
        ]

    def explain(axis: Axis, use: _Use, i: int, expected: Size | None = None) -> Mistake:
        shape = use.node.shape
        wanted = axis.text if expected is None or str(expected) == axis.text else f"{axis.text}, which is "
        wanted += context.show(expected) if expected is not None and wanted != axis.text else ""
        return use.mistake(
            context, op, f"its axis {context.axis_number(i, shape)} has size {context.show(shape[i])}, not {wanted}"
        )

    known = [name for name, value in scope.items() if not isinstance(value, Unbound)]
    solving = solving_order([axis for axis, _, _ in equations], known) if solve else []
    for position, name in solving:
        axis, use, i = equations[position]
        if axis.or_one:
            axis, use, i = next(
                (e for e in equations if e[0].size == axis.size and e[1].node.shape[e[2]] != 1), equations[position]
            )
        slope, rest = (_value(part, scope) for part in axis.linear[name])
        failure = partial(explain, axis, use, i)
        solution = equating.divide(context, use.node.shape[i] - rest, slope, f"it is {axis.text} in {op}", failure)
        if rest != 0:
            context.require(at_most(0, solution), f"it is {name} in {op}", failure)
        scope[name] = plain(solution)
    for axis, use, i in equations:
        assert axis.size is not None
        actual, expected = use.node.shape[i], _value(axis.size, scope)
        failure = partial(explain, axis, use, i, expected)
        if axis.or_one:
            equating.broadcast(context, actual, expected, failure, one_way=True)
        else:
            equating.equate(context, expected, actual, f"{use.declared.name} of {op} is as declared", failure)


def _value(pattern: Size, scope: Scope) -> Size:
    values: dict[Symbol, Size] = {}
    for name in pattern.symbols():
        value = scope[name.name]
        if value is UNKNOWN:
            raise Undecided
        if not is_integer(value):
            raise Mistake(f"the size {name.name} has no value here, since what determines it is None or empty")
        values[name] = size(value)
    return pattern.substitute(values)


def _match_dtype(context: Context, op: str, use: _Use, scope: Scope) -> None:
    wanted = use.declared.dtype
    if isinstance(wanted, str):
        if scope[wanted] is None or isinstance(scope[wanted], Unbound):
            scope[wanted] = OpenDType() if context.is_open(use.node) else use.node.dtype
        wanted = scope[wanted]
    if isinstance(wanted, DType) and use.node.dtype is not wanted:
        mistake = use.mistake(context, op, f"is {use.node.dtype}, not {wanted}", f"convert it with cast(x, {wanted})")
        context.refuse_dtype([use.node], mistake, wanted)


def _match_ellipsis(context: Context, op: str, use: _Use, actual: Shape, scope: Scope) -> None:
    if isinstance(scope["..."], Unbound):
        scope["..."] = actual
    expected = scope["..."]

    def explain() -> Mistake:
        fault = f"its ... is {context.shape(actual)}, not {context.shape(expected)}"
        return use.mistake(context, op, fault, "every ... in an op is the same axes")

    if len(actual) != len(expected):
        raise explain()
    for a, b in zip(expected, actual, strict=True):
        equating.equate(context, a, b, f"the ... of {op} agree", explain)


def _widened(context: Context, use: _Use, scope: Scope) -> Node:
    """The tensor with each `B|1` axis at its full size."""
    assert use.declared.pattern
    x = use.node
    shape = tuple(
        _value(axis.size, scope) if axis and axis.or_one and axis.size is not None else extent
        for axis, extent in zip(use.declared.pattern.spread(len(x.shape)), x.shape, strict=True)
    )
    return operators.conform(operators.spread_over(context, x, shape), x.dtype, shape)
