"""Orders positions along an axis by their forms alone, also where `running_sums` has grouped them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from topsc.dsl.symbolic.sizes import Atom, Opaque, Size, atom

_TYPICAL_SIZE = 720_720  # has many divisors, so that exact divisions stay exact


class Offsets:
    """Compares sizes. It remembers the groups that it has seen, so that long running sums cost linear time."""

    def __init__(self) -> None:
        self._typical: dict[str, int] = defaultdict(lambda: _TYPICAL_SIZE)
        self._values: dict[Atom, int] = {}
        self._depths: dict[Atom, int] = {}
        self._symbols: dict[Atom, frozenset[Atom]] = {}

    def guess(self, size: Size) -> int:
        """A number to sort by. Only `ordered` shows that the order is right."""
        self._learn(size)
        return size.evaluate(self._typical, self._values)

    def ordered(self, low: Size, high: Size) -> bool:
        """Whether `low <= high` for all values of the symbols."""
        return any(gap.is_nonnegative for gap in self._forms(high - low))

    def equal(self, a: Size, b: Size) -> bool:
        """Whether `a == b` for all values of the symbols."""
        return a == b or (self.guess(a) == self.guess(b) and any(gap == 0 for gap in self._forms(a - b)))

    def _forms(self, size: Size) -> Iterator[Size]:
        """The size, with more and more of its groups opened. The outermost go first, as what they hold may cancel."""
        self._learn(size)
        while self._may_cancel(size):
            yield size
            groups = [
                (self._depths[factor], factor, coefficient)
                for monomial, coefficient in size.terms
                for factor, power in monomial
                if len(monomial) == power == 1 and isinstance(factor, Opaque) and factor.op == "group"
            ]
            if not groups:
                return
            _, outermost, coefficient = max(groups)
            size = size + (outermost.args[0] - atom(outermost)) * Size({(): coefficient})

    def _may_cancel(self, size: Size) -> bool:
        """Whether each negative term shares a symbol with a positive one. If not, opening groups is wasted work."""
        terms = [(self._held(factor for factor, _ in monomial), c > 0) for monomial, c in size.terms if monomial]
        positive = [symbols for symbols, is_positive in terms if is_positive]
        return all(not all(map(symbols.isdisjoint, positive)) for symbols, is_positive in terms if not is_positive)

    def _held(self, factors: Iterable[Atom]) -> frozenset[Atom]:
        sets = [self._symbols.get(factor) or frozenset([factor]) for factor in factors]
        return sets[0] if len(sets) == 1 else frozenset().union(*sets)

    def _unseen(self, *sizes: Size) -> Iterator[Opaque]:
        return (a for size in sizes for a in size.atoms() if isinstance(a, Opaque) and a not in self._depths)

    def _learn(self, size: Size) -> None:
        pending = list(self._unseen(size))
        while pending:
            factor = pending[-1]
            if inner := list(self._unseen(*factor.args)):
                pending += inner
                continue
            pending.pop()
            self._depths[factor] = 1 + max(
                (self._depths.get(a, 0) for arg in factor.args for a in arg.atoms()), default=0
            )
            self._symbols[factor] = self._held(a for arg in factor.args for a in arg.atoms())
            atom(factor).evaluate(self._typical, self._values)
