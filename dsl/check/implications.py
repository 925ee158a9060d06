"""Finds the conditions that are worth showing to a person: those that do not follow from the others.

A relation follows when its opposite makes linear inequalities that contradict each other. Each product of atoms counts
as one unknown, and `//`, `%`, `min` and `max` add what is known of them. Calls check every condition all the same.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

from topsc.dsl.semantics.context import Condition
from topsc.dsl.symbolic.facts import Relation, at_most, equal
from topsc.dsl.symbolic.sizes import Opaque, Size, atom

_MOST_CONDITIONS, _MOST_CASES, _MOST_ROWS = 40, 16, 200  # beyond these, a condition is shown

Assumed = list[list[Size]]
"""Cases, of which at least one holds. In a case, each size is at least 0."""


def essential(conditions: Sequence[Condition]) -> list[Condition]:
    """Of two that say the same, the earlier stays."""
    kept = list(conditions)
    for premises in (0, _MOST_CONDITIONS):  # without those that always hold, the other proofs are short
        for condition in reversed(kept[:_MOST_CONDITIONS]):
            others = [other.relation for other in kept[:premises] if other is not condition]
            if isinstance(condition.relation, Relation) and follows(condition.relation, others):
                kept.remove(condition)
    return [_tidied(condition) for condition in kept]


def follows(claim: Relation, known: Iterable[object]) -> bool:
    """True only with a proof."""
    remainder = claim.left.as_atom
    if claim.op == "==" and claim.right == 0 and isinstance(remainder, Opaque) and remainder.op == "mod":
        dividend, divisor = remainder.args
        claim = equal(_congruent(dividend, divisor) % divisor, 0)
    relations = [~claim]
    for relation in known:
        if isinstance(relation, Relation) and relation.op != "!=":
            shared = (relation.left - relation.right).symbols() & (claim.left - claim.right).symbols()
            relations += [relation] * bool(shared)
    choices = [_choice(relation) for relation in relations]
    choices += _definitions([row for choice in choices for case in choice for row in case])
    cases = list(itertools.islice(itertools.product(*choices), _MOST_CASES + 1))
    return len(cases) <= _MOST_CASES and all(_contradict({row for rows in case for row in rows}) for case in cases)


def _congruent(value: Size, divisor: Size) -> Size:
    """A size with the same remainder, in which `a % divisor` has become `a`. Padding to a multiple then cancels."""
    for monomial, coefficient in value.terms:
        inner = Size({monomial: 1}).as_atom
        if isinstance(inner, Opaque) and inner.op == "mod" and inner.args[1] == divisor and type(coefficient) is int:
            value += (_congruent(inner.args[0], divisor) - atom(inner)) * coefficient
    return value


def _choice(relation: Relation) -> Assumed:
    gap = relation.right - relation.left
    return {"<=": [[gap]], "==": [[gap, -gap]], "!=": [[gap - 1], [-gap - 1]]}[relation.op]


def _definitions(rows: list[Size]) -> Iterator[Assumed]:
    seen: set[Opaque] = set()
    for row in rows:
        for factor in row.atoms():
            if isinstance(factor, Opaque) and factor not in seen and len(seen) < _MOST_ROWS:
                seen.add(factor)
                choice = _definition(factor)
                rows += [more for case in choice for more in case]
                yield choice


def _definition(factor: Opaque) -> Assumed:
    value, a, b = atom(factor), factor.args[0], factor.args[-1]
    if factor.op == "group":
        return [[value - a, a - value]]
    if factor.op in ("min", "max"):
        sign = 1 if factor.op == "min" else -1
        return [[value - one, one - value, (other - one) * sign] for one, other in ((a, b), (b, a))]
    if (b.constant or 0) > 0:
        rest = a - b * (a // b)
        return [[rest, b - 1 - rest, *([value - rest, rest - value] if factor.op == "mod" else [])]]
    return [[a - value] if a.is_nonnegative and b.is_nonnegative else []]


def _contradict(rows: set[Size]) -> bool:
    """Fourier-Motzkin elimination."""
    unknowns = sorted({monomial for row in rows for monomial, _ in row.terms if monomial})
    rows |= {alone for monomial in unknowns if (alone := Size({monomial: 1})).is_nonnegative}
    for monomial in unknowns:
        slopes = {row: dict(row.terms).get(monomial, 0) for row in rows}
        rising, falling = (
            [row * Size({(): Fraction(sign) / slope}) for row, slope in slopes.items() if slope * sign > 0]
            for sign in (1, -1)
        )
        if len(rising) * len(falling) > _MOST_ROWS:
            return False
        rows = {row for row, slope in slopes.items() if not slope} | {up + down for up in rising for down in falling}
    return any(coefficient < 0 for row in rows for _, coefficient in row.terms)


def _tidied(condition: Condition) -> Condition:
    """`2 <= S`, not `0 <= S - 2`."""
    relation = condition.relation
    if not isinstance(relation, Relation) or relation.op != "<=" or relation.left.constant is None:
        return condition
    gap = relation.right - relation.left
    left = Size({monomial: -coefficient for monomial, coefficient in gap.terms if coefficient < 0})
    return replace(condition, relation=at_most(left, gap + left))
