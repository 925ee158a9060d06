"""The syntax tree. Every node has the span of its text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from types import EllipsisType

from topsc.grammar.source import Source, Span


@dataclass(frozen=True, eq=False)
class Expression:
    span: Span

    def children(self) -> list[Expression]:
        found: list[Expression] = []
        for field in self.__dict__.values():
            if isinstance(field, Expression):
                found.append(field)
            elif isinstance(field, tuple):
                found += [item for item in field if isinstance(item, Expression)]
        return found

    def walk(self) -> Iterator[Expression]:
        """This node and all beneath it, in the order of the text."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            if type(node) not in (Name, Literal):
                pending += node.children()[::-1]


@dataclass(frozen=True, eq=False)
class Name(Expression):
    name: str


@dataclass(frozen=True, eq=False)
class Literal(Expression):
    value: bool | int | float | str | EllipsisType | None


@dataclass(frozen=True, eq=False)
class Broken(Expression):
    """Text whose mistake has been reported."""


@dataclass(frozen=True, eq=False)
class Parentheses(Expression):
    inner: Expression


@dataclass(frozen=True, eq=False)
class List(Expression):
    items: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Tuple(Expression):
    items: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Unary(Expression):
    operator: str
    operand: Expression


@dataclass(frozen=True)
class Operator:
    span: Span
    text: str


@dataclass(frozen=True, eq=False)
class Run(Expression):
    """Operands with operators of one precedence between them. It is flat, so a long sum is not a deep tree."""

    operands: tuple[Expression, ...]
    operators: tuple[Operator, ...]


class Arithmetic(Run):
    """Arithmetic and bitwise operators, from left to right."""


class Comparison(Run):
    """`a < b <= c` is `a < b and b <= c`."""


class Logic(Run):
    """All `and`, or all `or`."""


@dataclass(frozen=True, eq=False)
class Conditional(Expression):
    then: Expression
    test: Expression
    otherwise: Expression


@dataclass(frozen=True, eq=False)
class Keyword(Expression):
    name: str
    value: Expression


@dataclass(frozen=True, eq=False)
class Call(Expression):
    function: Expression
    arguments: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Slice(Expression):
    start: Expression | None
    stop: Expression | None
    step: Expression | None


@dataclass(frozen=True, eq=False)
class Index(Expression):
    value: Expression
    items: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Replaced(Expression):
    """What `x[i] = e` assigns to `x`."""

    place: Index
    value: Expression


@dataclass(frozen=True, eq=False)
class Attribute(Expression):
    """Never valid. It is parsed so that `x.sum()` and `torch.cat` get a hint."""

    value: Expression
    name: str


@dataclass(frozen=True, eq=False)
class Targets:
    """Names that take the items of a value apart, as `a, (b, c)` does."""

    span: Span
    items: tuple[Name | Targets, ...]


def names_in(target: Name | Targets) -> list[Name]:
    return [target] if isinstance(target, Name) else [name for item in target.items for name in names_in(item)]


@dataclass(frozen=True, eq=False)
class Loop(Expression):
    target: Name | Targets
    items: Expression
    test: Expression | None


@dataclass(frozen=True, eq=False)
class Comprehension(Expression):
    item: Expression
    loops: tuple[Loop, ...]


@dataclass(frozen=True, eq=False)
class Statement:
    span: Span
    value: Expression


@dataclass(frozen=True, eq=False)
class Assign(Statement):
    target: Name | Targets


@dataclass(frozen=True, eq=False)
class Invoke(Statement):
    """A call that is made for what it does to its `mut` arguments."""


@dataclass(frozen=True, eq=False)
class Require(Statement):
    message: str | None


@dataclass(frozen=True, eq=False)
class Return(Statement):
    pass


@dataclass(frozen=True, eq=False)
class Parameter:
    span: Span
    name: str
    type: Expression
    default: Expression | None
    mutable: bool = False


@dataclass(frozen=True, eq=False)
class Backward:
    """An op's own gradient. Its span is that of its header."""

    span: Span
    cotangents: tuple[Name, ...]
    body: tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Op:
    span: Span
    name: Name
    parameters: tuple[Parameter, ...]
    result: Expression | None
    body: tuple[Statement, ...]
    doc: str = ""
    backward: Backward | None = None

    @property
    def statements(self) -> tuple[Statement, ...]:
        """Those of the body, and of any backward block."""
        return (*self.body, *(self.backward.body if self.backward else ()))


@dataclass(frozen=True, eq=False)
class Import:
    span: Span
    path: str


@dataclass(frozen=True, eq=False)
class File:
    """`unparsed` names the ops whose headers have mistakes, and are therefore not among `items`."""

    source: Source
    items: tuple[Import | Op, ...]
    comments: tuple[Span, ...]
    unparsed: frozenset[str] = frozenset()
