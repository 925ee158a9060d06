"""Indices: sums of loop variables times sizes, with division, choice and look-up where nothing simpler will do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from topsc.dsl.ir.graph import Interned
from topsc.dsl.symbolic.sizes import ONE, ZERO, Size, size

if TYPE_CHECKING:
    from topsc.codegen.lower.scalars import Scalar


class Term(metaclass=Interned):
    """An integer that varies inside a piece."""

    @property
    def indices(self) -> tuple[Index, ...]:
        """The indices that it is made from."""
        return ()


class Var(Term):
    """A loop variable, from 0 to `extent` - 1."""

    name: str
    extent: Size

    def __repr__(self) -> str:
        return self.name


class Div(Term):
    """`x // by`, where `x` is not negative."""

    x: Index
    by: Size

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.x,)

    def __repr__(self) -> str:
        return f"(({self.x}) // ({self.by}))"


class Mod(Term):
    """`x % by`, where `x` is not negative."""

    x: Index
    by: Size

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.x,)

    def __repr__(self) -> str:
        return f"(({self.x}) % ({self.by}))"


class Choice(Term):
    """`then` where `test` holds, else `otherwise`; either way below `extent`."""

    test: IndexTest
    then: Index
    otherwise: Index
    extent: Size

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.test.index, self.then, self.otherwise

    def __repr__(self) -> str:
        return f"({self.then} if {self.test} else {self.otherwise})"


class Lookup(Term):
    """A position read from data. Where `predicate` holds it is checked against `extent`, and it never lies beyond.

    An `optional` one may also be `NOWHERE`. Then, or if it is bad, it is `extent`, and what uses it tests for that.
    """

    value: Scalar
    extent: Size
    predicate: Predicate
    optional: bool = False

    @property
    def indices(self) -> tuple[Index, ...]:
        return tuple(test.index for test in self.predicate)

    def __repr__(self) -> str:
        return "lookup"


class Probe(Lookup):
    """The position that a `Probing` is at, in each turn of its loop. `level` counts the loops that it lies in."""

    level: int = 0


class Index:
    """`offset` plus each term times its coefficient. `vars` has the variables at every depth."""

    __slots__ = ("_hash", "is_affine", "lookups", "offset", "terms", "vars")

    def __init__(self, terms: Mapping[Term, Size], offset: Size = ZERO) -> None:
        self.terms = {term: step for term, step in terms.items() if step.constant != 0}
        self.offset = offset
        self._hash = hash((frozenset(self.terms.items()), offset))
        self.is_affine = True
        self.lookups: tuple[Lookup, ...] = ()
        found: set[Var] = set()
        for term in self.terms:
            if isinstance(term, Var):
                found.add(term)
                continue
            self.is_affine = False
            if isinstance(term, Lookup):
                found |= term.value.vars
                self.lookups += (term,)
            for inner in term.indices:
                found |= inner.vars
                self.lookups = tuple(dict.fromkeys(self.lookups + inner.lookups))
        self.vars: frozenset[Var] = frozenset(found)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.offset == other.offset and self.terms == other.terms

    def __add__(self, other: Index | Size | int) -> Index:
        if not isinstance(other, Index):
            return self if other == 0 else Index(self.terms, self.offset + other)
        return weighted(((self, ONE), (other, ONE)))

    def __sub__(self, other: Size | int) -> Index:
        return self + -other

    def __mul__(self, factor: Size | int) -> Index:
        return self if factor == 1 else weighted(((self, size(factor)),))

    def step(self, term: Term) -> Size:
        return self.terms.get(term, ZERO)

    def substitute(self, mapping: Mapping[Var, Index]) -> Index:
        """An affine index with some variables replaced."""
        if self.vars.isdisjoint(mapping):
            return self
        parts = ((mapping.get(var) or index_of(var), step) for var, step in self.terms.items())  # type: ignore[call-overload]
        return weighted(parts, self.offset)

    def walk(self) -> Iterator[Index]:
        """This index and those inside its terms, short of looked-up values."""
        seen, pending = {self}, [self]
        while pending:
            index = pending.pop()
            yield index
            inside = [inner for term in index.terms for inner in term.indices if inner not in seen]
            seen.update(inside)
            pending.extend(inside)

    def __repr__(self) -> str:
        parts = [f"{term}" if step == 1 else f"{term}*({step})" for term, step in self.terms.items()]
        return " + ".join(parts + [str(self.offset)] * (self.offset != 0 or not parts))


class IndexTest(metaclass=Interned):
    """`index < bound`, `index >= bound` or `index == bound`."""

    __test__ = False  # not for pytest

    op: str
    index: Index
    bound: Size

    def __repr__(self) -> str:
        return f"{self.index} {self.op} {self.bound}"


Predicate = tuple[IndexTest, ...]
"""Tests that all hold."""

Place = tuple[Index, ...]
"""One element of a tensor: an index for each axis."""

ORIGIN = Index({})


def index_of(term: Term) -> Index:
    return Index({term: ONE})


def weighted(parts: Iterable[tuple[Index, Size]], offset: Size = ZERO) -> Index:
    """`offset` plus each index times its weight."""
    terms: dict[Term, Size] = {}
    for index, weight in parts:
        offset = offset + index.offset * weight
        for term, step in index.terms.items():
            terms[term] = terms[term] + step * weight if term in terms else step * weight
    return Index(terms, offset)


def flatten(place: Place, strides: Iterable[Size], offset: Size = ZERO) -> Index:
    """The sum of indices times strides, in which `x // n * n + x % n` is `x` again."""
    index = weighted(zip(place, strides, strict=True), offset)
    while not index.is_affine:
        for term, step in index.terms.items():
            if isinstance(term, Mod) and index.step(quotient := Div(term.x, term.by)) == step * term.by:
                rest = {other: weight for other, weight in index.terms.items() if other not in (term, quotient)}
                index = Index(rest, index.offset) + term.x * step
                break
        else:
            break
    return index


def compare(op: str, index: Index, bound: Size) -> IndexTest:
    return IndexTest(op, Index(index.terms), bound - index.offset)
