"""Says a plan's guards in as few and as plain tests as a person would write. They admit exactly the same calls."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from topsc.dsl.symbolic.facts import Relation, at_most, equal
from topsc.dsl.symbolic.sizes import ZERO, Atom, Monomial, Opaque, Size, Symbol, atom, product, size

_LONGEST_RANGE = 4096
"""Guards on one size are compared value by value if no more values than this keep its bounds."""


def tightest(guards: Iterable[Relation]) -> list[Relation]:
    """The guards less those that follow from others, with the fixed sizes first and the limits on offsets last."""
    kept = _normalised(guards, {})
    while True:
        fixed = fixed_sizes(kept)
        rest = _compared_by_value(_without_weaker(_normalised(kept, fixed)))
        kept = [*(equal(atom(name), value) for name, value in fixed.items()), *rest]
        if fixed_sizes(kept) == fixed:
            return sorted(kept, key=lambda guard: (guard.op != "==", guard.right.constant or 0))


def fixed_sizes(guards: Iterable[Relation]) -> dict[Symbol, Size]:
    fixed: dict[Symbol, Size] = {}
    for guard in guards:
        if guard.op == "==" and guard.right.constant is not None and (name := guard.left.as_symbol):
            fixed.setdefault(name, guard.right)
    return fixed


class Divisors:
    """What some guards show to divide a size."""

    def __init__(self, guards: Sequence[Relation] = ()) -> None:
        self.fixed = fixed_sizes(guards)
        self._known: dict[Size, int] = defaultdict(lambda: 1)
        self._groups: dict[Atom, int] = {}
        self._memo: dict[Atom, Size] = {}
        for guard in guards:
            self.learn(guard)

    def learn(self, guard: Relation) -> None:
        if claim := _divisibility(guard):
            self._known[claim[0]] = math.lcm(self._known[claim[0]], claim[1])

    def put_in(self, value: Size) -> Size:
        """The value, with the number of each size that the guards fix."""
        return value.substitute(self.fixed, self._memo) if self.fixed else value

    def of(self, value: Size) -> int:
        """A number that divides the value; 0 if the value is 0."""
        value = self.put_in(value)
        if quotient := value.as_quotient():
            above, below = self.of(quotient[0]), quotient[1].constant
            common = above // below if below and above % below == 0 else 1
        else:
            common = math.gcd(*(int(c) * self._of_product(monomial) for monomial, c in value.terms))
        return math.lcm(common, self._known[value])

    def _of_product(self, monomial: Monomial) -> int:
        return math.lcm(
            self._known[Size({monomial: 1})], math.prod(self._of_atom(factor) ** power for factor, power in monomial)
        )

    def _of_atom(self, factor: Atom) -> int:
        if isinstance(factor, Opaque) and factor.op == "group" and factor not in self._groups:
            self._groups[factor] = self.of(factor.args[0])
        return math.lcm(self._groups.get(factor, 1), self._known[atom(factor)])


def _divisibility(guard: Relation) -> tuple[Size, int] | None:
    """`value` and `n`, if the guard is `value % n == 0`."""
    factor = guard.left.as_atom
    if guard.op == "==" and guard.right == 0 and isinstance(factor, Opaque) and factor.op == "mod":
        return (factor.args[0], divisor) if (divisor := factor.args[1].constant or 0) > 0 else None
    return None


def _normalised(guards: Iterable[Relation], fixed: dict[Symbol, Size]) -> list[Relation]:
    if fixed:
        memo: dict[Atom, Size] = {}
        guards = [Relation(g.op, g.left.substitute(fixed, memo), g.right.substitute(fixed, memo)) for g in guards]
    return [guard for guard in dict.fromkeys(map(_normal, guards)) if not guard.decided()]


def _normal(guard: Relation) -> Relation:
    """With no common factor, no term on both sides and no minus sign."""
    gap = guard.right - guard.left
    if gap.as_quotient():
        return guard
    gap = sum((product(_divided_out(f) for f, n in m for _ in range(n)) * int(c) for m, c in gap.terms), ZERO)
    if gap.as_quotient():
        return guard
    terms = {monomial: int(c) for monomial, c in gap.terms}
    constant = terms.pop((), 0)
    common = math.gcd(*terms.values()) or 1
    if guard.op != "<=" and constant % common:
        return guard
    constant //= common
    left = Size({monomial: -c // common for monomial, c in terms.items() if c < 0})
    right = Size({monomial: c // common for monomial, c in terms.items() if c > 0})
    left, right = (left - constant, right) if constant < 0 else (left, right + constant)
    if guard.op != "<=" and left.constant is not None:
        left, right = right, left
    return Relation(guard.op, left, right)


def _divided_out(factor: Atom) -> Size:
    """(n*a + b) // n = a + b // n, and (n*a + b) % n = b % n, for a constant b."""
    if isinstance(factor, Opaque) and factor.op in ("floordiv", "mod") and factor.args[1].constant:
        dividend, divisor = factor.args
        if not dividend.as_quotient():
            rest = size(int(dict(dividend.terms).get((), 0)))
            if (whole := (dividend - rest).divided(divisor)) is not None:
                return rest % divisor if factor.op == "mod" else whole + rest // divisor
    return atom(factor)


def _without_weaker(guards: Sequence[Relation]) -> list[Relation]:
    dropped: set[Relation] = set()
    divisors = Divisors()
    claims = {guard: claim for guard in guards if (claim := _divisibility(guard))}
    for guard in sorted(claims, key=lambda guard: (_intricacy(claims[guard][0]), -claims[guard][1])):
        if divisors.of(claims[guard][0]) % claims[guard][1]:
            divisors.learn(guard)
        else:
            dropped.add(guard)

    gaps = {guard: guard.right - guard.left for guard in guards if guard.op == "<="}
    sharing: dict[Monomial, list[Relation]] = defaultdict(list)
    for guard, gap in gaps.items():
        for monomial, _ in gap.terms:
            sharing[monomial] += [guard] if monomial else []

    def follows(claim: Relation, own: Relation) -> bool:
        gap = claim.right - claim.left
        others = (other for monomial, _ in gap.terms[-1:] for other in sharing[monomial])
        return gap.is_nonnegative or any(
            other != own and other not in dropped and (gap - gaps[other]).is_nonnegative for other in others
        )

    for guard in gaps:
        least = guard.left.as_atom
        parts = least.args if isinstance(least, Opaque) and least.op == "min" else ()
        is_trivial = _without_quotient(gaps[guard], divisors).is_nonnegative
        if is_trivial or any(follows(at_most(part, guard.right), guard) for part in (guard.left, *parts)):
            dropped.add(guard)
    return [guard for guard in guards if guard not in dropped]


def _without_quotient(gap: Size, divisors: Divisors) -> Size:
    """A positive multiple of the gap, by n * ((a + b) // n) = a, where n divides a and 0 <= b < n."""
    for monomial, c in () if gap.as_quotient() else gap.terms:
        factor = Size({monomial: 1}).as_atom
        if isinstance(factor, Opaque) and factor.op == "floordiv" and not factor.args[0].as_quotient():
            dividend, n = factor.args[0], factor.args[1].constant or 0
            rest = int(dict(dividend.terms).get((), 0))
            if 0 <= rest < n and divisors.of(dividend - rest) % n == 0:
                return (gap - atom(factor) * int(c)) * n + (dividend - rest) * int(c)
    return gap


def _intricacy(value: Size) -> tuple[bool, int]:
    return any(isinstance(factor, Opaque) for factor in value.atoms()), sum(len(m) + (c != 1) for m, c in value.terms)


def _compared_by_value(guards: Sequence[Relation]) -> list[Relation]:
    """Of the guards on one size that has an upper bound, keeps those that turn some value away."""
    tops: dict[Symbol, int] = {}
    for guard in guards:
        name, top = guard.left.as_symbol, guard.right.constant
        if guard.op == "<=" and name and not name.signed and top is not None and top <= _LONGEST_RANGE:
            tops[name] = top
    on: dict[Symbol, list[Relation]] = defaultdict(list)
    for guard in guards if tops else ():
        if len(symbols := guard.left.symbols() | guard.right.symbols()) == 1:
            on[symbols.pop()].append(guard)
    kept = list(guards)
    for name, top in tops.items():
        own = on[name]
        values = range(top + 2)
        refused = {guard: {n for n in values if not guard.evaluate({name.name: n})} for guard in own}
        admitted = set(values).difference(*refused.values())
        if len(admitted) == 1:
            kept = [equal(atom(name), admitted.pop()), *(guard for guard in kept if guard not in refused)]
            continue
        for guard in sorted(own, key=lambda guard: -len(guard.text())):
            others = [each for other, each in refused.items() if other != guard]
            if guard != at_most(atom(name), top) and not refused[guard].difference(*others):
                del refused[guard]
                kept.remove(guard)
    return kept
