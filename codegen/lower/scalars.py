"""Scalar expressions: one element of a value, as a function of loop variables.

A scalar's `dtype` is how it is really held, and every change of it is a `convert`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, cast

from topsc.codegen.lower.indices import Index, Place, Predicate, Probe, Var
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Interned, Node
from topsc.dsl.symbolic.host_floats import Number


class Scalar(metaclass=Interned):
    """`vars` and `loads` are all those that the value depends on, and `scans` the running sums.

    With `probes`, it exists only inside the loops that make them.
    """

    scans = probes = cast("frozenset[Any]", frozenset())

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
        if isinstance(self, Running) or any(operand.scans for operand in operands):
            self.__dict__["scans"] = frozenset([self] * isinstance(self, Running)).union(*(x.scans for x in operands))
        probes = {term for index in indices for term in index.lookups if isinstance(term, Probe)}
        if probes or any(operand.probes for operand in operands):
            own = self.probe.terms if isinstance(self, Probing) else ()
            self.__dict__["probes"] = frozenset(probes.union(*(x.probes for x in operands)).difference(own))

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


class Running(Scalar):
    """The running sum of `x` along a variable that spans the axis of the scan `node`."""

    x: Scalar
    along: Index
    reverse: bool
    dtype: DType
    node: Node | None = None

    def _args(self) -> tuple[Scalar, ...]:
        return (self.x,)

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.along,)


class Probing(Scalar):
    """A loop of its own, in which `entry` is worked out at each position of a `Probe`.

    With no `stop`, it bisects for the first position at which the entry is true. With one, it sums the entries from
    the probe's value up to there.
    """

    probe: Index
    entry: Scalar
    stop: Scalar | None
    dtype: DType

    def _args(self) -> tuple[Scalar, ...]:
        return (self.entry,) if self.stop is None else (self.entry, self.stop)

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.probe,)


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
