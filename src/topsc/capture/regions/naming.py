"""Gives a region its own size names, as general as its ops allow, whichever sizes Dynamo kept symbolic.

Each axis of an input starts as an unknown, and the ops equate them. So equal regions get equal text in any layer and
for any batch. An unknown remembers its extent in Dynamo's graph, which is what a caller passes if no shape gives it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from topsc.capture.aten.extents import Extent, constant, expression, is_one
from topsc.dsl.symbolic.sizes import ONE, ZERO, Shape, Size, Symbol, size, symbol

_LETTERS = {1: "D", 2: "ND", 3: "BSD", 4: "BHSD"}
_SPARE = "MKPQRLEFGUVWXYZ"


class Unknowns:
    def __init__(self) -> None:
        self.extents: dict[Symbol, Extent] = {}
        self.solutions: dict[Symbol, Size] = {}
        self.required: list[tuple[Size, Size]] = []
        self.borrowers: set[Size] = set()
        self.names: dict[Symbol, str] = {}

    def fresh(self, extent: Extent) -> Size:
        if is_one(extent):
            return ONE
        made = symbol(f"n{len(self.extents):05}")
        assert made.as_symbol
        self.extents[made.as_symbol] = extent
        return made

    def borrowed(self, extent: Extent) -> Size:
        """The length of a tensor that is made from nothing, most likely taken from an input's shape."""
        made = self.fresh(extent)
        self.borrowers.add(made)
        return made

    def like(self, extent: Extent) -> Size:
        """A number that was written in the program, and so is kept if it is constant."""
        return self.fresh(extent) if (value := constant(extent)) is None else size(value)

    def resolve(self, value: Size) -> Size:
        while value.symbols() & self.solutions.keys():
            value = value.substitute(self.solutions)
        return value

    def pin(self, value: Size) -> None:
        """Turns the unknowns in it that Dynamo holds constant into numbers."""
        for unknown in self.resolve(value).symbols():
            if (number := constant(self.extents[unknown])) is not None:
                self.solutions[unknown] = size(number)

    def equate(self, a: Size, b: Size) -> None:
        """The two are equal in every call that Dynamo's graph serves."""
        if self._solve(a - b):
            return
        self._merge_twins(a - b)
        if self._solve(a - b):
            return
        self.pin(a - b)
        if not self._solve(a - b):
            self.required.append((a, b))

    def _solve(self, gap: Size) -> bool:
        gap = self.resolve(gap)
        if gap == 0:
            return True
        for unknown in sorted(gap.symbols(), reverse=True):
            if line := _linear(gap, unknown):
                solution = (-line[1]).divided(line[0])
                if solution is not None and solution != 0 and solution.is_nonnegative and _is_polynomial(solution):
                    self.solutions[unknown] = solution
                    return True
        return False

    def _merge_twins(self, value: Size) -> None:
        first: dict[object, Symbol] = {}
        for unknown in sorted(self.resolve(value).symbols()):
            if constant(extent := self.extents[unknown]) is None:
                twin = first.setdefault(expression(extent), unknown)
                if twin is not unknown:
                    self.solutions[unknown] = symbol(twin.name)

    def settle(self, inputs: Sequence[Shape], others: Iterable[Size]) -> list[Symbol]:
        """Names the unknowns, and gives those that the caller must pass. No size may be equated after this."""
        axes = [extent for shape in inputs for extent in shape]
        passed: list[Symbol] = []
        everything = [*axes, *others, *itertools.chain(*self.required)]
        while True:
            solved = _solvable([self.resolve(extent) for extent in axes], passed)
            open_ = sorted({unknown for value in everything for unknown in self.resolve(value).symbols()} - solved)
            if not open_:
                break
            fixed = [unknown for unknown in open_ if constant(self.extents[unknown]) is not None]
            unknown = (fixed or open_)[-1]
            twins = [
                other
                for other in sorted(solved)
                if expression(self.extents[other]) == expression(self.extents[unknown])
            ]
            if twins and (not fixed or (len(twins) == 1 and symbol(unknown.name) in self.borrowers)):
                self.solutions[unknown] = symbol(twins[0].name)
            elif fixed:
                self.pin(symbol(unknown.name))
            else:
                passed.append(unknown)
        shapes = [[self.resolve(extent) for extent in shape] for shape in inputs]
        for shape in sorted(shapes, key=len, reverse=True):
            for extent, letter in zip(shape, _LETTERS.get(len(shape), "?" * len(shape)), strict=True):
                for unknown in sorted(extent.symbols()):
                    self._name(unknown, letter)
        for unknown in sorted(passed):
            self._name(unknown, "?")
        return sorted(passed)

    def _name(self, unknown: Symbol, wish: str) -> None:
        if unknown not in self.names:
            choices = itertools.chain(wish.strip("?"), _SPARE, (f"N{number}" for number in itertools.count(2)))
            self.names[unknown] = next(name for name in choices if name not in self.names.values())

    def text(self, value: Size) -> str:
        return self.resolve(value).text(self.names.__getitem__)


def _is_polynomial(value: Size) -> bool:
    return all(isinstance(factor, Symbol) for factor in value.atoms())


def _linear(value: Size, unknown: Symbol) -> tuple[Size, Size] | None:
    """`a` and `b` such that the value is `a * unknown + b`."""
    rest = value.substitute({unknown: ZERO})
    slope = value.substitute({unknown: ONE}) - rest
    return (slope, rest) if slope != 0 and slope * symbol(unknown.name) + rest == value else None


def _solvable(axes: list[Size], given: list[Symbol]) -> set[Symbol]:
    """The unknowns that a call's shapes determine, as the language solves them."""
    solved = set(given)
    while found := {
        unknown
        for axis in axes
        for unknown in axis.symbols()
        if axis.symbols() - solved == {unknown} and _linear(axis, unknown)
    }:
        solved |= found
    return solved
