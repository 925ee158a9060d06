"""What an expression can be worth while an op is checked, and the ways in which checking it can stop.

A tensor is a graph `Node`. An integer is an `int`, or a `Size` that is not constant. A float is a `float` or a `Real`.
Lists, tuples, strings, bools and None are Python's own.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Node
from topsc.dsl.symbolic import host_floats
from topsc.dsl.symbolic.facts import Relation
from topsc.dsl.symbolic.host_floats import FloatSymbol, Formula, Number
from topsc.dsl.symbolic.sizes import Size, Values
from topsc.grammar.errors import Diagnostic
from topsc.grammar.source import Span

Value = Any

COMPARE: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


class Unknown:
    """A value that only a call fixes, or whose expression has a mistake. All that is made from it is unknown too."""


UNKNOWN = Unknown()


@dataclass(frozen=True)
class UnknownList:
    """A list whose length only a call fixes. `item` stands for any one of its items."""

    item: Value


@dataclass(frozen=True)
class OpenDType:
    """A dtype that only a call fixes."""


@dataclass(frozen=True)
class Unbound:
    """A size or dtype name that this call's arguments give no value."""


@dataclass(frozen=True)
class Placed:
    """A tensor, with the wishes of `layout`, `view` and `exact` for the case that it is returned."""

    node: Node
    order: tuple[int, ...] | None = None
    like: str | None = None
    alias: str = "never"
    exact: bool = False


class Ints(list[Any]):
    """A list that holds integers even when it is empty."""


@dataclass(frozen=True)
class RealRelation:
    """A comparison of numbers of which one is a float. It stands wherever a `Relation` does."""

    op: str
    left: Number
    right: Number
    negated: bool = False

    def __invert__(self) -> RealRelation:
        return RealRelation(self.op, self.left, self.right, not self.negated)

    def evaluate(self, values: Values, memo: Any = None) -> bool:
        return (
            COMPARE[self.op](host_floats.evaluate(self.left, values), host_floats.evaluate(self.right, values))
            != self.negated
        )

    def __str__(self) -> str:
        text = f"{number_text(self.left)} {self.op} {number_text(self.right)}"
        return f"not {text}" if self.negated else text


Test = Relation | RealRelation


class Undecided(Exception):
    """Only a call can say how to go on, so the expression's value is unknown for now."""


class Mistake(Exception):
    """A fault in an op or in its call. The checker fills in `span` and `notes` as it passes outward.

    `argument` and `item` say which argument of a call, and which item of it, gets the caret. A `spelling` mistake
    is one whatever the arguments are, and after a `fatal` one no more is checked.
    """

    def __init__(
        self,
        message: str,
        hint: str | None = None,
        *,
        span: Span | None = None,
        label: str | None = None,
        argument: str | None = None,
        item: int | None = None,
        spelling: bool = False,
        fatal: bool = False,
    ) -> None:
        super().__init__(message)
        self.message, self.hint, self.span, self.label = message, hint, span, label
        self.argument, self.item, self.spelling, self.fatal = argument, item, spelling, fatal
        self.notes: list[tuple[str, Span]] = []
        self.failed: Test | None = None

    @property
    def diagnostic(self) -> Diagnostic:
        return Diagnostic(self.message, self.span, self.hint, self.label, tuple(self.notes))


def too_large(what: str, limit: int, span: Span | None = None) -> Mistake:
    return Mistake(f"{what} is past the limit of {limit:,}", span=span, fatal=True)


# A union that is written inside a function is built at each call, which takes longer than the test.
_NUMBERS = (int, float, Size, FloatSymbol, Formula, Relation, RealRelation)
_TENSORS = (Node, Placed)


def is_integer(value: Value) -> bool:
    return type(value) is int or isinstance(value, Size)


def is_number(value: Value) -> bool:
    return isinstance(value, _NUMBERS)


def is_tensor(value: Value) -> bool:
    return isinstance(value, _TENSORS)


def plain(size: Size) -> int | Size:
    return size if size.constant is None else size.constant


def number_text(number: Number) -> str:
    match number:
        case FloatSymbol(name):
            return name
        case Formula(op, args) if op.isidentifier():
            return f"{op}({', '.join(map(number_text, args))})"
        case Formula(op, args):
            return f"({f' {op} '.join(f'({a})' if isinstance(a, Size) else number_text(a) for a in args)})"
    return str(number)


def kind_of(value: Value) -> str:
    """The value's kind, as an error names it."""
    kinds: list[tuple[Any, str]] = [
        (Node | Placed, "a tensor"),
        (bool | Relation | RealRelation, "a bool"),
        (int | Size, "an int"),
        (float | FloatSymbol | Formula, "a float"),
        (list | UnknownList, "a list"),
        (tuple, "a tuple"),
        (str, "a string"),
        (DType | OpenDType, "a dtype"),
        (type(None), "None"),
    ]
    return next((name for kind, name in kinds if isinstance(value, kind)), f"a {type(value).__name__}")


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
