"""Scalar expressions: one element of a value, as a function of loop variables.

A scalar's `dtype` is how it is really held, and every change of it is a `convert`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from topsc.codegen.lower.indices import Index, Place, Predicate, Var
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Interned, Node
from topsc.dsl.symbolic.host_floats import Number


class Scalar(metaclass=Interned):
    """`vars` and `loads` are all those that the value depends on."""

    def __post_init__(self) -> None:
        self.dtype: DType
        self.operands: tuple[Scalar, ...]
        self.vars: frozenset[Var]
        self.loads: tuple[Load, ...]
        indices = self.indices
        operands = self._args() + tuple(lookup.value for index in indices for lookup in index.lookups)
        found: frozenset[Var] = frozenset()
        loads: tuple[Load, ...] = ()
        for index in indices:
            found |= index.vars
        for operand in operands:
            found = operand.vars if found <= operand.vars else found | operand.vars
            if operand.loads and operand.loads is not loads:
                loads = tuple(dict.fromkeys(loads + operand.loads)) if loads else operand.loads
        self.__dict__.update(operands=operands, vars=found, loads=(*loads, self) if isinstance(self, Load) else loads)

    def _args(self) -> tuple[Scalar, ...]:
        return ()

    @property
    def indices(self) -> tuple[Index, ...]:
        """The indices that it uses itself."""
        return ()


class Literal(Scalar):
    value: Number
    dtype: DType


class Position(Scalar):
    """An index as a value."""

    index: Index
    dtype: DType

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


class Holds(Scalar):
    predicate: Predicate
    dtype: DType

    @property
    def indices(self) -> tuple[Index, ...]:
        return tuple(test.index for test in self.predicate)


class Apply(Scalar):
    """An op of `Map` or of `instructions.py`, or `convert`, which rounds."""

    op: str
    args: tuple[Scalar, ...]
    dtype: DType

    def _args(self) -> tuple[Scalar, ...]:
        return self.args


class Load(Scalar):
    """An element of an input, or of a node that other pieces work out. Where `predicate` fails it is not read."""

    tensor: Node
    place: Place
    predicate: Predicate
    dtype: DType

    @property
    def indices(self) -> tuple[Index, ...]:
        return (*self.place, *(test.index for test in self.predicate))


def convert(value: Scalar, dtype: DType) -> Scalar:
    """`value` held as `dtype`. The narrow floats convert only from and to f32, where every target agrees."""
    if value.dtype is dtype:
        return value
    if DType.f32 not in (value.dtype, dtype) and (value.dtype.wide is not value.dtype or dtype.wide is not dtype):
        return convert(convert(value, DType.f32), dtype)
    return Apply("convert", (value,), dtype)


def ordered(roots: Iterable[Scalar], known: Callable[[Scalar], bool] = lambda value: False) -> list[Scalar]:
    """The scalars under `roots` that are not `known`, each after its operands."""
    order: list[Scalar] = []
    seen: set[Scalar] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, finished = stack.pop()
        if finished:
            order.append(value)
        elif value not in seen and not known(value):
            seen.add(value)
            stack.append((value, True))
            stack.extend((operand, False) for operand in reversed(value.operands))
    return order
