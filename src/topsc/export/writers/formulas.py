"""Writes sizes, floats and guards as Python that the host runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import islice

from topsc.dsl.semantics.values import RealRelation, Test
from topsc.dsl.symbolic.host_floats import FloatSymbol, Formula, Number
from topsc.dsl.symbolic.sizes import Atom, Opaque, Size, Symbol
from topsc.dsl.text.precedence import ATOM, PRODUCT, SUM, Text, joined
from topsc.export.writers.python import Locals, constancy, tupled

_LONGEST_INLINE = 48
_RECENT = 16  # how many named sums a new one may build on, which keeps the work linear in a list's length
_MIRRORED = {"<=": ">=", "<": ">", ">=": "<=", ">": "<", "==": "==", "!=": "!="}


class Block:
    """Lines of host code. A long part of a size gets a line and a name, which is safe since no part can raise."""

    def __init__(self, local: Locals, symbol: Callable[[str], str]) -> None:
        self.local, self.names, self.symbol = local, local.names, symbol
        self.lines: list[str] = []
        self._known: dict[Atom, Text] = {}
        self._named: dict[Size, str] = {}
        self._wishes: Counter[str] = Counter()

    def nested(self) -> Block:
        block = Block(self.local, self.symbol)
        block._known, block._named, block._wishes = dict(self._known), dict(self._named), Counter(self._wishes)
        return block

    def _define(self, wish: str, text: str) -> str:
        """Blocks that are not one inside the other may use the same names."""
        self._wishes[wish] += 1
        name = self.local(f"part {self._wishes[wish]}", wish)
        self.lines.append(f"{name} = {text}")
        return name

    def name(self, size: Size, wish: str, longest: int) -> None:
        """Gives the size a line of its own if its text is longer than that. Later sums build on it."""
        factor = size.as_atom
        text = (
            self._opaque(factor).text if isinstance(factor, Opaque) and factor not in self._known else self.size(size)
        )
        if len(text) > longest and not text.isidentifier():
            self._named[size] = self._define(wish, text)
            if factor is not None:
                self._known[factor] = Text(self._named[size])

    def size(self, size: Size) -> str:
        return self._size(size).text

    def sizes(self, sizes: Sequence[Size]) -> str:
        return tupled([self.size(size) for size in sizes])

    def divided(self, op: str, a: Size, b: Size) -> Text:
        if op == "floordiv" and b != 1 and _rounds_up(a, b):
            return Text(f"{self.names.helper('cdiv')}({self.size(a - b + 1)}, {self.size(b)})")
        if b.constant:
            return Text(f"{self._size(a).at(PRODUCT)} {'%' if op == 'mod' else '//'} {b}", PRODUCT)
        return Text(f"{self.names.helper(op)}({self.size(a)}, {self.size(b)})")

    def _size(self, size: Size) -> Text:
        if size in self._named:
            return Text(self._named[size])
        for part in islice(reversed(self._named), _RECENT) if len(size.terms) > 1 else ():
            if set(part.terms) < set(size.terms):
                return Text(f"{self._named[part]} + {self.size(size - part)}", SUM)
        if quotient := size.as_quotient():
            return self.divided("floordiv", *quotient)
        if (factor := size.as_atom) is not None:
            return self._atom(factor)
        if len(size.terms) > 1 and (shared := _shared_factors(size)) != 1:
            return Text(f"{self._size(shared).at(PRODUCT)} * {self._size(size.exactdiv(shared)).at(ATOM)}", PRODUCT)
        text = ""
        for monomial, c in sorted(size.terms, key=lambda term: (term[1] < 0, not term[0])):
            factors = [self._atom(factor) for factor, power in monomial for _ in range(power)]
            parts = [factor.at(PRODUCT if len(factors) == 1 == c else ATOM) for factor in factors]
            body = " * ".join([str(abs(c))] * (abs(c) != 1 or not parts) + parts)
            text += (" - " if c < 0 else " + ") + body if text else "-" * (c < 0) + body
        return Text(text or "0", SUM if len(size.terms) > 1 else PRODUCT if size.constant is None else ATOM)

    def _atom(self, factor: Atom) -> Text:
        if isinstance(factor, Symbol):
            return Text(self.symbol(factor.name))
        assert isinstance(factor, Opaque)
        if factor not in self._known:
            text = self._opaque(factor)
            self._known[factor] = Text(self._define("count", text.text)) if len(text.text) > _LONGEST_INLINE else text
        return self._known[factor]

    def _opaque(self, factor: Opaque) -> Text:
        if factor.op in ("min", "max"):
            helper = self.names.helper(factor.op)
            return Text(reduce(lambda a, b: f"{helper}({a}, {b})", map(self.size, factor.args)))
        return self._size(factor.args[0]) if factor.op == "group" else self.divided(factor.op, *factor.args)

    def number(self, number: Number) -> str:
        return self._number(number).text

    def real(self, number: Number) -> str:
        """The number as a float."""
        text = self.number(number)
        if isinstance(number, Size) and number.constant is not None:
            return f"{text}.0"
        return text if _is_float(number) else f"{self.names.builtin('torch')}.sym_float({text})"

    def _number(self, number: Number) -> Text:
        match number:
            case Size():
                return self._size(number)
            case FloatSymbol(name):
                return Text(self.symbol(name))
            case Formula("+" | "-" | "*" as op, (a, b)):
                left = self._number(a) if _is_float(a) or _is_float(b) else Text(self.real(a))
                return joined(left, op, self._number(b))
            case Formula("/", args):
                return Text(f"{self.names.helper('divide')}({', '.join(map(self.number, args))})")
            case Formula(op, args):
                name = "pow" if op == "**" else op
                return Text(f'{self.names.helper("real")}("{name}", {", ".join(map(self.number, args))})')
        return Text(self.names.literal(number))

    def test(self, test: Test) -> str:
        left, op, right = self.number(test.left), str(test.op), self.number(test.right)
        negated = isinstance(test, RealRelation) and test.negated
        if negated and op in ("==", "!="):
            op, negated = "!=" if op == "==" else "==", False
        if constancy(left) > constancy(right):
            left, op, right = right, _MIRRORED[op], left
        return f"not {left} {op} {right}" if negated else f"{left} {op} {right}"


def _is_float(number: Number) -> bool:
    return isinstance(number, float | FloatSymbol | Formula)


def _shared_factors(size: Size) -> Size:
    first, *others = (dict(monomial) for monomial, _ in size.terms)
    powers = {factor: min(power, *(other.get(factor, 0) for other in others)) for factor, power in first.items()}
    return Size({tuple((factor, power) for factor, power in powers.items() if power): 1})


def _rounds_up(a: Size, b: Size) -> bool:
    """Whether `a` reads as `n + b - 1`."""
    if b.constant is not None:
        return dict(a.terms).get(()) == b.constant - 1
    return len((a - b + 1).terms) < len(a.terms)
