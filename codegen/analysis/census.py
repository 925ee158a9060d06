"""Counts the elements that accesses visit, for one call's sizes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from topsc.codegen.lower.indices import Choice, Div, Index, Lookup, Mod, Place, Predicate, Probe, Var, index_of
from topsc.codegen.lower.pieces import volume
from topsc.codegen.lower.scalars import Apply, Load
from topsc.dsl.ir.graph import Node
from topsc.dsl.symbolic.sizes import Atom, Size, Values, minimum, product

if TYPE_CHECKING:
    from numpy.typing import NDArray

MOST_POINTS = 1 << 25  # beyond this many indices along coupled axes, accesses are taken not to overlap


@dataclass(frozen=True)
class Visit:
    place: Place
    predicate: Predicate


def _without_probes(access: Visit, tensor: Node) -> Visit:
    """A search, or a sum over a segment, may visit all of an axis."""
    probed = [any(isinstance(term, Probe) or term.value.probes for term in index.lookups) for index in access.place]
    if not any(probed):
        return access
    extents = map(_most_named, access.place, tensor.shape)
    whole = (index_of(Var(f"probe{axis}", extent)) for axis, extent in enumerate(extents))
    return Visit(tuple(new if hit else old for hit, old, new in zip(probed, access.place, whole, strict=True)), ())


def _most_named(index: Index, extent: Size) -> Size:
    """An index that is loaded, as an embedding bag's is, names no more elements than its tensor has."""
    term, *others = index.terms or [None]
    value = term.value if isinstance(term, Lookup) and not isinstance(term, Probe) and not others else None
    if isinstance(value, Apply) and value.op == "convert":
        value = value.args[0]
    return minimum(extent, product(value.tensor.shape)) if isinstance(value, Load) else extent


class Census:
    """A looked-up index is taken to name a new element each time, as far as the axis has them: the most that it can."""

    def __init__(self, values: Values) -> None:
        import numpy

        self.np = numpy
        self.values = values
        self.memo: dict[Atom, int] = {}
        self._starts: dict[tuple[Hashable, Size], int] = {}

    def number(self, size: Size) -> int:
        return size.evaluate(self.values, self.memo)

    def volume(self, variables: Iterable[Var]) -> int:
        return math.prod(max(0, self.number(var.extent)) for var in variables)

    def distinct(self, tensor: Node, strides: tuple[Size, ...], accesses: list[Visit]) -> int:
        """How many elements of a tensor some access visits.

        Axes that share no variable vary apart, so an access is a product of sets, one for each group of coupled axes.
        """
        accesses, self._starts = [_without_probes(access, tensor) for access in accesses], {}
        axes = [axis for axis, stride in enumerate(strides) if self.number(stride)]
        extents = [self.number(extent) for extent in tensor.shape]
        whole = math.prod(extents[axis] for axis in axes)
        visits = [self.volume(frozenset[Var]().union(*(a.place[axis].vars for axis in axes))) for a in accesses]
        if not whole:
            return 0
        for access, count in zip(accesses, visits, strict=True):
            plain = not access.predicate and all(index.is_affine for index in access.place)
            if plain and (count == whole or len(accesses) == 1):
                return count
        groups = self._coupled(axes, accesses)
        sets = [[self._points(access, group, extents) for access in accesses] for group in groups]
        if any(points is None for each in sets for points in each):
            return min(whole, sum(visits))
        return self._union(sets, frozenset(range(len(accesses))), {})

    def _coupled(self, axes: list[int], accesses: list[Visit]) -> list[list[int]]:
        groups = [{axis} for axis in axes]
        for access in accesses:
            linked = [frozenset([var]) for axis in axes for var in access.place[axis].vars]
            for variables in linked + [test.index.vars for test in access.predicate]:
                touched = [g for g in groups if any(variables & access.place[axis].vars for axis in g)]
                if len(touched) > 1:
                    groups = [group for group in groups if group not in touched] + [set().union(*touched)]
        return [sorted(group) for group in groups] or [[]]

    def _points(self, access: Visit, axes: list[int], extents: list[int]) -> NDArray[Any] | None:
        np = self.np
        own = frozenset[Var]().union(*(access.place[axis].vars for axis in axes))
        everything = frozenset[Var]().union(*(index.vars for index in access.place))
        tests = [test for test in access.predicate if test.index.vars & own or not test.index.vars & everything]
        variables = list(own.union(*(test.index.vars for test in tests)))
        if self.volume(variables) > MOST_POINTS:
            return None
        grid = dict(zip(variables, np.ix_(*(np.arange(self.number(var.extent)) for var in variables)), strict=True))
        flat: Any = np.zeros((), np.int64)
        for axis in axes:
            flat = flat * extents[axis] + self._evaluate(access.place[axis], grid)
        live: Any = np.ones([self.volume([var]) for var in variables], bool)
        for test in tests:
            live = live & self._holds(test.op, self._evaluate(test.index, grid), self.number(test.bound))
        points = np.broadcast_to(flat, live.shape)[live]
        if (room := math.prod(extents[axis] for axis in axes)) > 8 * len(points):
            return np.unique(points)
        seen = np.zeros(room, bool)  # much faster than sorting
        seen[points[(points >= 0) & (points < room)]] = True  # others belong to an access that is never made
        return np.flatnonzero(seen)

    def _holds(self, op: str, index: Any, bound: int) -> Any:
        return index < bound if op == "<" else index >= bound if op == ">=" else index == bound

    def _evaluate(self, index: Index, grid: dict[Var, Any]) -> Any:
        result: Any = self.number(index.offset)
        for term, step in index.terms.items():
            value: Any = 0
            match term:
                case Var():
                    value = grid[term]
                case Div(x, by):
                    value = self._evaluate(x, grid) // max(1, self.number(by))
                case Mod(x, by):
                    value = self._evaluate(x, grid) % max(1, self.number(by))
                case Choice(test, then, otherwise):
                    holds = self._holds(test.op, self._evaluate(test.index, grid), self.number(test.bound))
                    value = self.np.where(holds, self._evaluate(then, grid), self._evaluate(otherwise, grid))
                case Lookup(position, extent):
                    for var in sorted(position.vars, key=lambda var: var.name):
                        value = value * self.number(var.extent) + grid[var]
                    value = (value + self._start(term)) % max(1, self.number(extent))
            result = result + value * self.number(step)
        return result

    def _start(self, lookup: Lookup) -> int:
        """Where its elements are taken to begin: after those of other indices, but not of the same in other loops."""
        value = lookup.value
        key = tuple((load.tensor, *(index.offset for index in load.place)) for load in value.loads), volume(value.vars)
        if key not in self._starts:
            self._starts[key] = sum(self.number(count) for _, count in self._starts)
        return self._starts[key]

    def _union(self, sets: list[list[Any]], among: frozenset[int], known: dict[Any, int]) -> int:
        """The size of a union of products: points of the first group that lie in the same sets count alike."""
        if not among or not sets:
            return int(bool(among))
        if (key := (len(sets), among)) not in known:
            np, first = self.np, sets[0]
            alike: dict[bytes, list[int]] = {}
            for member in among:
                alike.setdefault(first[member].tobytes(), []).append(member)
            kinds = list(alike.values())
            points = np.unique(np.concatenate([first[members[0]] for members in kinds]))
            labels = np.zeros(len(points), np.int64)
            owners: list[frozenset[int]] = [frozenset()]
            for members in kinds:
                where = np.searchsorted(points, first[members[0]])
                old, new = np.unique(labels[where], return_inverse=True)
                labels[where] = len(owners) + new
                owners += [owners[label].union(members) for label in old]
            counts = np.bincount(labels)
            known[key] = sum(int(n) * self._union(sets[1:], owners[at], known) for at, n in enumerate(counts) if n)
        return known[key]
