"""The kernel IR: functions of statements over trees of expressions, close to Triton and free of its spelling."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from topsc.codegen.kernel.parameters import KernelParameter
from topsc.codegen.kernel.tables import LookupTable
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.symbolic.sizes import Size
from topsc.grammar.source import Span

COMPARISONS = frozenset(["==", "!=", "<", "<=", ">", ">="])
LOGICAL = frozenset(["&", "|", "^"])


@dataclass(frozen=True)
class Expr:
    """A value. Besides Python's binary operators, `op` is one of:

    | op | `args` | `attribute` |
    | --- | --- | --- |
    | `name` | | a parameter's or a variable's name |
    | `int`, `float`, `bool`, `string`, `type` | | the constant, or the `DType` |
    | `list` | the items, as of a shape | |
    | `neg`, `not` | the operand | |
    | `expand` | a tile | for each axis of the result, whether the tile has it |
    | `cast`, `bitcast` | a value and a type | |
    | `load` | pointers, and perhaps a mask and an eviction | the parameter that the pointers start from |
    | `eviction` | | Triton's name for the policy |
    | `intrinsic` | the operands | its name in Triton's language |
    | `any_given` | names of pointers | none: it is whether any of them is not None, which the compiler knows |
    | `keep_nan` | | none: it is the last operand of a `maximum` or `minimum` that keeps NaN |
    | `function`, `call` | for a call, the function and its operands | for a function, its name in the library |

    It has a dimension for each of `axes` only, and can be placed `depth` loops in, or deeper. A `weak` one is a Python
    number to Triton, with no methods, which takes the type of what it meets.
    """

    op: str
    args: tuple[Expr, ...] = ()
    attribute: Any = None
    axes: tuple[TileAxis, ...] = field(default=(), compare=False)
    depth: int = field(default=0, compare=False)
    weak: bool = field(default=False, compare=False)

    def walk(self) -> Iterator[Expr]:
        yield self
        for arg in self.args:
            yield from arg.walk()


@dataclass(frozen=True)
class TileAxis:
    position: int
    length: Expr

    def __lt__(self, other: TileAxis) -> bool:
        return self.position < other.position


@dataclass(frozen=True)
class Statement:
    """`span` is the statement of the spec that it stems from."""

    span: Span | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Comment(Statement):
    text: str


@dataclass(frozen=True)
class Assignment(Statement):
    """With an `operator`, the one target is combined with the value, as by `+=`."""

    targets: tuple[str, ...]
    value: Expr
    operator: str = ""


@dataclass(frozen=True)
class Store(Statement):
    """`tensor` is the parameter that the pointers start from. An `atomic` store adds."""

    tensor: str
    pointers: Expr
    value: Expr
    mask: Expr | None
    atomic: bool = False


@dataclass(frozen=True)
class Assert(Statement):
    condition: Expr
    message: str


@dataclass(frozen=True)
class Barrier(Statement):
    """No thread of the program goes on until all have made the accesses before it."""


@dataclass(frozen=True)
class Loop(Statement):
    """`counter` goes from `first` by `step` while it is below `end`; with no `end`, by -1 down to 0.

    With several `stages`, the loads of later turns are issued early. `iterator` stands in for Triton's `range` then.
    """

    counter: str
    first: Expr
    end: Expr | None
    step: Expr
    body: Statements
    stages: int = 1
    iterator: str | None = None


@dataclass(frozen=True)
class If(Statement):
    """The first of `bodies` whose condition holds. If the last has no condition, it runs otherwise."""

    conditions: tuple[Expr, ...]
    bodies: tuple[Statements, ...]


@dataclass(frozen=True)
class Invocation(Statement):
    """A call of another function of the kernel, which returns nothing."""

    function: str
    args: tuple[Expr, ...]


Statements = tuple[Statement, ...]


@dataclass(frozen=True)
class Declaration:
    """A parameter. One with no `dtype` takes that of its argument."""

    name: str
    is_constexpr: bool = False
    dtype: DType | None = None


@dataclass(frozen=True)
class Function:
    """Triton must not compile another binary for special values of the `unspecialised` parameters."""

    name: str
    parameters: tuple[Declaration, ...]
    doc: str
    body: Statements
    unspecialised: tuple[str, ...] = ()


@dataclass(frozen=True)
class Kernel:
    """The last of `functions` is launched, on `programs` programs, and takes `parameters`. It may call the others."""

    functions: tuple[Function, ...]
    parameters: tuple[KernelParameter, ...]
    programs: Size
    tables: tuple[LookupTable, ...]

    def statements(self) -> Iterator[Statement]:
        return (statement for function in self.functions for statement in nested(function.body))

    def expressions(self) -> Iterator[Expr]:
        return (expr for statement in self.statements() for root in operands(statement) for expr in root.walk())

    def arguments_of(self, function: Function) -> dict[str, list[str]]:
        """For each parameter of a function that the last one calls, the names that are passed for it."""
        found: dict[str, list[str]] = {}
        for call in nested(self.functions[-1].body):
            if isinstance(call, Invocation) and call.function == function.name:
                for parameter, argument in zip(function.parameters, call.args, strict=True):
                    found.setdefault(parameter.name, []).extend([argument.attribute] * (argument.op == "name"))
        return found


def nested(body: Iterable[Statement]) -> Iterator[Statement]:
    """Each statement, and after it those inside it."""
    for statement in body:
        yield statement
        match statement:
            case Loop():
                yield from nested(statement.body)
            case If():
                yield from nested(inner for branch in statement.bodies for inner in branch)


def operands(statement: Statement) -> Iterator[Expr]:
    """A statement's own expressions, without those of the statements inside it."""
    for value in vars(statement).values():
        yield from (item for item in (value if isinstance(value, tuple) else (value,)) if isinstance(item, Expr))


def names_read(body: Iterable[Statement]) -> set[str]:
    roots = (root for statement in nested(body) for root in operands(statement))
    return {x.attribute for root in roots for x in root.walk() if x.op == "name"}
