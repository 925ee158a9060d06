"""The table of builtins. A builtin is a function whose annotations say what each argument must be.

| annotation | the function gets |
| --- | --- |
| `Node`, `bool`, `str`, `Number` | a tensor, a flag, a string, a number |
| `int` | an integer, fixed at this call under a guard |
| `Size` | an integer that stays symbolic |
| `Operand` | a tensor or a number |
| `AnyDType` | a dtype |
| `AxisNumbers` | one `int` or a list of them, as a list |
| `list[...]`, `... \\| None` | a list of those; also None |
| `Value` | anything, unchecked |

A builtin is never called with an unknown argument: its result is then unknown too.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Node
from topsc.dsl.semantics import operators, scalars
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.values import (
    UNKNOWN,
    Mistake,
    OpenDType,
    Placed,
    RealRelation,
    Undecided,
    UnknownList,
    Value,
    is_integer,
    is_number,
    is_tensor,
    kind_of,
)
from topsc.dsl.symbolic.facts import Relation
from topsc.dsl.symbolic.host_floats import Number
from topsc.dsl.symbolic.sizes import size

Operand = Node | Number
AnyDType = DType | OpenDType
AxisNumbers = list[int]
Function = TypeVar("Function", bound=Callable[..., Any])

_KINDS: dict[str, tuple[str, Callable[[Value], bool], Callable[[Context, Value], Value]]] = {
    "Node": ("a tensor", is_tensor, lambda _, value: value.node if isinstance(value, Placed) else value),
    "Operand": ("a tensor or a number", lambda value: is_tensor(value) or is_number(value), operators.operand),
    "Number": ("a number", is_number, scalars.number),
    "int": ("an int", is_integer, Context.fix),
    "Size": ("an int", is_integer, lambda _, value: size(value)),
    "bool": ("true or false", lambda value: isinstance(value, bool | Relation | RealRelation), scalars.number),
    "str": ("a string", lambda value: isinstance(value, str), lambda _, value: value),
    "AnyDType": ("a dtype", lambda value: isinstance(value, AnyDType), lambda _, value: value),
}
_PLURALS = {"Node": "tensors", "int": "ints", "Size": "ints", "Value": "values"}


def convert(context: Context, kind: str, value: Value, what: str) -> Value:
    """The value as the annotation `kind` promises it. `what` names it in an error."""
    if value is UNKNOWN:
        raise Undecided
    if kind.endswith(" | None"):
        return None if value is None else convert(context, kind.removesuffix(" | None"), value, what)
    if kind == "Value":
        return value
    if kind == "AxisNumbers":
        if isinstance(value, list | tuple | UnknownList):
            return convert(context, "list[int]", value, what)
        return [convert(context, "int", value, what)]
    if kind.startswith("list["):
        return _convert_list(context, kind[5:-1], value, what)
    expected, accepts, change = _KINDS[kind]
    if not accepts(value):
        raise Mistake(f"{what} must be {expected}, but is {kind_of(value)}", _hint(kind, value))
    return change(context, value)


def _convert_list(context: Context, kind: str, value: Value, what: str) -> list[Value]:
    if isinstance(value, UnknownList):
        raise Undecided
    if not isinstance(value, list | tuple):
        hint = "put the items in square brackets: [a, b]"
        raise Mistake(f"{what} must be a list of {_PLURALS[kind]}, but is {kind_of(value)}", hint)
    context.steps += len(value) // 4
    items = []
    for position, item in enumerate(value):
        try:
            items.append(item if kind == "Value" else convert(context, kind, item, f"item {position} of {what}"))
        except Mistake as mistake:
            mistake.item = position
            raise
    return items


def _hint(kind: str, value: Value) -> str | None:
    if kind in ("int", "Size") and kind_of(value) == "a float":
        return "write // to divide sizes"
    if kind == "AnyDType" and isinstance(value, str):
        return "write the dtype without quotes, as in bf16"
    if kind in ("Node", "Operand") and value is None:
        return "test an optional parameter first: `x if bias is None else x + bias`"
    if kind in ("Node", "Operand") and isinstance(value, list | tuple | UnknownList):
        return "take the items one by one: `a, b = ...`, or [f(x) for x in xs]"
    return "make a tensor of it with full([], value)" if kind == "Node" and is_number(value) else None


class Builtin:
    def __init__(self, name: str, function: Callable[..., Value]) -> None:
        self.name, self.function = name, function

    @cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.function).parameters.items())[1:])

    @cached_property
    def formals(self) -> list[inspect.Parameter]:
        """The parameters that a spec can give."""
        return [parameter for name, parameter in self._parameters.items() if name != "names_on_left"]

    def call(self, context: Context, arguments: dict[str, Value], names_on_left: int | None) -> Value:
        """Arguments that no parameter names go to `*` or `**`, under the keys "0", "1" and so on, or their own."""
        converted, undecided = {}, False
        for name, value in arguments.items():
            parameter = self._parameters.get(name)
            kind = (parameter or self.formals[-1]).annotation
            try:
                converted[name] = convert(context, kind, value, f"{self.name}'s {name if parameter else 'argument'}")
            except Undecided:
                undecided = True
            except Mistake as mistake:
                mistake.argument = name
                raise
        if undecided:
            return UNKNOWN
        if "names_on_left" in self._parameters:
            converted["names_on_left"] = names_on_left
        numbered = [converted.pop(name) for name in list(converted) if name.isdigit()]
        return self.function(context, *numbered, **converted)


BUILTINS: dict[str, Builtin] = {}


def builtin(function: Function) -> Function:
    """Adds a function to the table, under its name less any trailing underscore."""
    register(function.__name__.rstrip("_"), function)
    return function


def register(name: str, function: Callable[..., Value]) -> None:
    BUILTINS[name] = Builtin(name, function)
