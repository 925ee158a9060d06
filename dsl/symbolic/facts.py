"""Questions about sizes that symbols cannot answer, answered from one call's numbers and recorded as guards."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from topsc.dsl.symbolic.sizes import Atom, Size, Symbol, Values, size


@dataclass(frozen=True)
class Relation:
    """`left <= right`, `left == right` or `left != right`."""

    op: Literal["<=", "==", "!="]
    left: Size
    right: Size

    def __invert__(self) -> Relation:
        if self.op == "<=":
            return Relation("<=", self.right + 1, self.left)
        return Relation("!=" if self.op == "==" else "==", self.left, self.right)

    def decided(self) -> bool | None:
        """The answer, where the forms alone give it."""
        left, right = self.left.constant, self.right.constant
        if left is not None and right is not None:
            return left <= right if self.op == "<=" else (left == right) == (self.op == "==")
        gap = self.right - self.left
        if self.op == "<=":
            return True if gap.is_nonnegative else False if gap.is_negative else None
        if gap == 0:
            return self.op == "=="
        return self.op == "!=" if (gap - 1).is_nonnegative or gap.is_negative else None

    def evaluate(self, values: Values, memo: dict[Atom, int] | None = None) -> bool:
        left, right = self.left.evaluate(values, memo), self.right.evaluate(values, memo)
        return left <= right if self.op == "<=" else (left == right) == (self.op == "==")

    def text(self, name: Callable[[Symbol], str] = lambda s: s.name) -> str:
        return f"{self.left.text(name)} {self.op} {self.right.text(name)}"

    def __str__(self) -> str:
        return self.text()


def at_most(left: Size | int, right: Size | int) -> Relation:
    return Relation("<=", size(left), size(right))


def equal(left: Size | int, right: Size | int) -> Relation:
    return Relation("==", size(left), size(right))


def multiple(value: Size, divisor: Size | int) -> Relation:
    return equal(value % divisor, 0)


def all_hold(guards: Iterable[Relation], values: Values) -> bool:
    """Whether a call keeps every guard. They are tried in order, since one may rest on an earlier one."""
    memo: dict[Atom, int] = {}
    return all(guard.evaluate(values, memo) for guard in guards)


class Facts:
    """The one source of concrete sizes. Whatever was built from its answers is right for each call that keeps `guards`.

    With `general`, only what the forms prove holds and nothing is recorded, so the outcome serves every call. A pass
    must therefore be right when told "no": it may act on a relation only after hearing "yes".
    """

    def __init__(self, values: Values, general: bool = False) -> None:
        self.values = values
        self.general = general
        self._answers: dict[Relation, bool] = {}
        self._guards: list[Relation] = []
        self._memo: dict[Atom, int] = {}

    @property
    def guards(self) -> tuple[Relation, ...]:
        return tuple(self._guards)

    def holds(self, relation: Relation) -> bool:
        answer = self._answers.get(relation)
        if answer is None:
            answer = relation.decided()
            if answer is None and not self.general:
                answer = relation.evaluate(self.values, self._memo)
                self._guards.append(relation if answer else ~relation)
            answer = self._answers[relation] = bool(answer)
        return answer

    def at_most(self, left: Size | int, right: Size | int) -> bool:
        return self.holds(at_most(left, right))

    def equal(self, left: Size | int, right: Size | int) -> bool:
        return left == right or self.holds(equal(left, right))

    def divides(self, divisor: Size | int, value: Size) -> bool:
        return self.holds(multiple(value, divisor))

    def fix(self, value: Size) -> int:
        """The size's number, with a guard that it stays so."""
        number = self.peek(value)
        if not self.equal(value, number):
            raise ValueError(f"{value} has no fixed value in a general plan")
        return number

    def peek(self, value: Size) -> int:
        """The size's number, with no guard: only for choosing which question to ask, or among equally right ways."""
        return value.evaluate(self.values, self._memo)
