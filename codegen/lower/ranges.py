"""Simplifies indices from the ranges of their variables, and says which change of loops would simplify them more."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

from topsc.codegen.lower.indices import ORIGIN, Choice, Div, Index, Lookup, Mod, Place, Term, Var, flatten, index_of
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import ONE, ZERO, Shape, Size, product


@dataclass(eq=False)
class Cut(Exception):
    """Asks for a loop to become several, each a start and an extent."""

    var: Var
    spans: tuple[tuple[Size, Size], ...]


@dataclass(eq=False)
class Factor(Exception):
    """Asks for a loop to become two nested ones, the inner of extent `inner`."""

    var: Var
    inner: Size


@dataclass
class Partition:
    """An axis in parts: `offsets` has where each starts, and then the end."""

    offsets: Sequence[Size]
    extents: Sequence[Size]
    numbers: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.starting = {offset: part for part, offset in enumerate(self.offsets)}


def unroll(var: Var, count: int) -> Cut:
    return Cut(var, tuple((ZERO + at, ONE) for at in range(count)))


def row_major(shape: Shape) -> Shape:
    strides = [ONE]
    for extent in reversed(shape[1:]):
        strides.append(strides[-1] * extent)
    return tuple(reversed(strides))[: len(shape)]


def reshape_groups(new: Shape, old: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes of two shapes that hold the same elements, leaving out axes of literal size 1."""
    left, right = ([axis for axis, extent in enumerate(shape) if extent != 1] for shape in (new, old))
    groups = []
    while left and right:
        runs = ((m, n) for m in range(1, len(left) + 1) for n in range(1, len(right) + 1))
        equal = ((m, n) for m, n in runs if product(new[a] for a in left[:m]) == product(old[a] for a in right[:n]))
        if (run := next(equal, None)) is None:
            break
        groups.append((left[: run[0]], right[: run[1]]))
        left, right = left[run[0] :], right[run[1] :]
    tail = []
    while len(left) > 1 and len(right) > 1 and new[left[-1]] == old[right[-1]]:
        tail.append(([left.pop()], [right.pop()]))
    return groups + [(left, right)] * bool(left or right) + tail[::-1]


class Ranges:
    """With `demanding`, a division or a choice that other loops would remove raises `Factor` or `Cut`."""

    def __init__(self, facts: Facts, demanding: bool = False) -> None:
        self.facts = facts
        self.demanding = demanding

    def bounds(self, index: Index) -> tuple[Size, Size] | None:
        """The least value of an index, and one more than the greatest."""
        low, end = index.offset, index.offset + 1
        for term, step in index.terms.items():
            if (top := self._greatest(term)) is None:
                return None
            if self.facts.at_most(0, step):
                end += step * top
            elif self.facts.at_most(step, 0):
                low += step * top
            else:
                return None
        return low, end

    def _greatest(self, term: Term) -> Size | None:
        if isinstance(term, Div):
            inner = self.bounds(term.x)
            return None if inner is None else inner[1].ceildiv(term.by) - 1
        if isinstance(term, Mod):
            return term.by - 1
        assert isinstance(term, Var | Choice | Lookup)
        return term.extent - 1

    def quotient(self, value: Size, by: Size) -> Size | None:
        """`value / by`, if that is an integer. A mere coincidence, such as 1 / D at D = 1, is not asked about."""
        if (whole := value.divided(by)) is not None:
            return whole
        exact = value.exactdiv(by)
        if len(by.terms) > 1 and by.as_quotient() and exact * by != value:
            return None  # A / ((A + B) / G) would never cancel again, and cuts made from it would not meet
        parts = exact.as_quotient()
        plausible = parts and (parts[0].constant is None or abs(parts[0].constant) > 4) and by.constant != 0
        return exact if plausible and self.facts.divides(by, value) else None

    def floor(self, value: Size, by: Size) -> Size:
        """`value // by`, in as plain a form as can be found."""
        if value.constant is not None and by.constant is not None:
            return value // by
        if (whole := value.divided(by)) is not None:
            return whole
        terms = (Size(dict([term])).divided(by) for term in value.terms)
        whole = sum((term for term in terms if term is not None), ZERO)
        rest = value - whole * by
        if rest.constant is not None and by.constant is not None:
            return whole + rest // by
        if self.facts.at_most(0, rest) and self.facts.at_most(rest + 1, by):
            return whole
        exact = self.quotient(value, by)
        return exact if exact is not None else value // by

    def _split(self, index: Index, by: Size) -> tuple[Index, Index, Size, Size] | None:
        """`high`, `low` and the bounds of `low`, with `index = high * by + low` and `low` starting in [0, by)."""
        high: dict[Term, Size] = {}
        low: dict[Term, Size] = {}
        for term, step in index.terms.items():
            whole = self.quotient(step, by)
            (low if whole is None else high)[term] = step if whole is None else whole
        if (span := self.bounds(Index(low, index.offset))) is None:
            return None
        whole = self.floor(span[0], by)
        taken = whole * by
        return Index(high, whole), Index(low, index.offset - taken), span[0] - taken, span[1] - taken

    def divide(self, index: Index, by: Size) -> tuple[Index, Index]:
        """The quotient and remainder of an index that is not negative."""
        if by == 1:
            return index, ORIGIN
        if (split := self._split(index, by)) is None:
            return index_of(Div(index, by)), index_of(Mod(index, by))
        high, low, start, end = split
        if not low.terms or (by - end).is_nonnegative:
            return high, low
        term, step = self._coarsest(low)
        if step != 1 and (count := self.quotient(by, step)) is not None:
            coarse = self._split(low, step)
            if coarse is not None and self.facts.at_most(coarse[3], step):
                quotient, remainder = self.divide(coarse[0], count)
                return high + quotient, remainder * step + coarse[1]
        alone = step == 1 and len(low.terms) == 1 and start == 0
        if self.demanding and alone and isinstance(term, Var) and self.quotient(term.extent, by) is not None:
            # Two sizes that merely happen to be equal would factor each other for ever.
            by_chance = term.extent.divided(by) is None and self.facts.at_most(term.extent, by)
            if not by_chance:
                raise Factor(term, by)
        if self.facts.at_most(end, by):
            return high, low
        return high + index_of(Div(low, by)), index_of(Mod(low, by))

    def _coarsest(self, index: Index) -> tuple[Term, Size]:
        """The term with the longest step, and that step without its sign."""

        def length(term: Term) -> tuple[int, int]:
            step = index.terms[term]
            return abs(self.facts.peek(step)), max(sum(power for _, power in monomial) for monomial, _ in step.terms)

        term = max(index.terms, key=length)
        step = index.terms[term]
        return term, step if self.facts.at_most(0, step) else -step

    def reshape(self, place: Place, new: Shape, old: Shape) -> Place:
        """Where the element at `place` in shape `new` lies in shape `old`."""
        result = [ORIGIN] * len(old)
        for new_axes, old_axes in reshape_groups(new, old):
            flat = flatten(tuple(place[a] for a in new_axes), row_major(tuple(new[a] for a in new_axes)))
            for axis in reversed(old_axes[1:]):
                flat, result[axis] = self.divide(flat, old[axis])
            if old_axes:
                result[old_axes[0]] = flat
        return tuple(result)

    def parts(self, index: Index, partition: Partition) -> range:
        """The parts that an index may fall in. Forms decide before numbers, so that an empty part changes nothing."""
        offsets, extents, count = partition.offsets, partition.extents, len(partition.extents)
        if (span := self.bounds(index)) is None:
            return range(count)
        start, end = span

        def guess(position: Size) -> int:
            partition.numbers = partition.numbers or [self.facts.peek(offset) for offset in offsets]
            return bisect_right(partition.numbers, self.facts.peek(position), 1, count) - 1

        first = partition.starting.get(start, count)
        if first == count:
            first = guess(start)
            while first and not self.facts.at_most(offsets[first], start):
                first -= 1
        if (offsets[first] + extents[first] - end).is_nonnegative:
            return range(first, first + 1)
        last = partition.starting.get(end, 0) - 1
        if last < 0:
            last = guess(end - 1)
            while last < count - 1 and not self.facts.at_most(end, offsets[last + 1]):
                last += 1
        return range(first, max(first, last) + 1)

    def demand_cut(self, index: Index, partition: Partition, parts: range) -> None:
        """Raises the cut after which an index stays in one part at a time, if there is one."""
        if not self.demanding or not index.terms or (span := self.bounds(index)) is None:
            return
        var, step = self._coarsest(index)
        if not isinstance(var, Var):
            return
        rest = Index({term: weight for term, weight in index.terms.items() if term is not var})
        inner = self.bounds(rest)
        if inner is None or not self.facts.at_most(inner[1] - inner[0], step):
            return
        points = [ZERO]
        for part in parts[1:]:
            distance = partition.offsets[part] - span[0]
            point = self.quotient(distance, step) if rest.terms else distance.ceildiv(step)
            if point is None:
                return
            points.append(point)
        from_start = partition.offsets[parts[0]] == span[0]
        to_end = partition.offsets[parts[-1] + 1] == span[1]
        if not (from_start or self.facts.at_most(0, points[1])):
            return
        if not (to_end or self.facts.at_most(points[-1], var.extent)):
            return
        extents = [after - before for before, after in zip(points, [*points[1:], var.extent], strict=True)]
        if step == 1:  # a long list's offsets are grouped, so their differences do not simplify
            for at in range(not from_start, len(parts) - (not to_end)):
                extents[at] = partition.extents[parts[at]]
        spans = list(zip(points, extents, strict=True))
        if index.terms[var] != step:
            spans = [(var.extent - start - extent, extent) for start, extent in reversed(spans)]
        raise Cut(var, tuple(span for span in spans if span[1] != 0))
