"""Writes sizes, floats and guards as Python that the host runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from topsc.dsl.facts import Relation
from topsc.dsl.reals import FloatSymbol, Formula, Number
from topsc.dsl.sizes import ZERO, Atom, Opaque, Size, Symbol
from topsc.dsl.values import RealRelation, Test
from topsc.export.python import Globals, tupled

_LONGEST_INLINE = 48
_ATOM, _PRODUCT, _SUM = 2, 1, 0
Text = tuple[str, int]
"""An expression, and how tightly it binds."""


def _at(text: Text, binding: int) -> str:
    return text[0] if text[1] >= binding else f"({text[0]})"


class Block:
    """Lines of host code. A long part of a size gets a line and a name, which is safe since no part can raise."""

    def __init__(self, names: Globals, symbol: Callable[[str], str], fresh: Callable[[str], str]) -> None:
        self.names, self.symbol, self.fresh = names, symbol, fresh
        self.lines: list[str] = []
        self._known: dict[Atom, Text] = {}

    def nested(self) -> Block:
        block = Block(self.names, self.symbol, self.fresh)
        block._known = dict(self._known)
        return block

    def size(self, size: Size) -> str:
        return self._size(size)[0]

    def sizes(self, sizes: Sequence[Size]) -> str:
        return tupled([self.size(size) for size in sizes])

    def divided(self, op: str, a: Size, b: Size) -> Text:
        if b.constant:
            return f"{_at(self._size(a), _PRODUCT)} {'%' if op == 'mod' else '//'} {b}", _PRODUCT
        return f"{self.names.helper(op)}({self.size(a)}, {self.size(b)})", _ATOM

    def _size(self, size: Size) -> Text:
        if quotient := size.as_quotient():
            return self.divided("floordiv", *quotient)
        if (factor := size.as_atom) is not None:
            return self._atom(factor)
        text = ""
        for monomial, c in sorted(size.terms, key=lambda term: (term[1] < 0, not term[0])):
            factors = [self._atom(factor) for factor, power in monomial for _ in range(power)]
            parts = [_at(factor, _PRODUCT if len(factors) == 1 == c else _ATOM) for factor in factors]
            body = " * ".join([str(abs(c))] * (abs(c) != 1 or not parts) + parts)
            text += (" - " if c < 0 else " + ") + body if text else "-" * (c < 0) + body
        return text or "0", _SUM if len(size.terms) > 1 else _PRODUCT if size.constant is None else _ATOM

    def _atom(self, factor: Atom) -> Text:
        if isinstance(factor, Symbol):
            return self.symbol(factor.name), _ATOM
        assert isinstance(factor, Opaque)
        if factor not in self._known:
            if factor.op in ("min", "max"):
                text = f"{self.names.builtin(factor.op)}({', '.join(map(self.size, factor.args))})", _ATOM
            else:
                text = self._size(factor.args[0]) if factor.op == "group" else self.divided(factor.op, *factor.args)
            if len(text[0]) > _LONGEST_INLINE:
                self.lines.append(f"{(name := self.fresh('count'))} = {text[0]}")
                text = name, _ATOM
            self._known[factor] = text
        return self._known[factor]

    def number(self, number: Number) -> str:
        return self._number(number)[0]

    def real(self, number: Number) -> str:
        """The number as a float."""
        return self.number(number) if _is_float(number) else f"{self.names.builtin('float')}({self.number(number)})"

    def _number(self, number: Number) -> Text:
        match number:
            case Size():
                return self._size(number)
            case FloatSymbol(name):
                return self.symbol(name), _ATOM
            case Formula("+" | "-" | "*" as op, (a, b)):
                binding = _PRODUCT if op == "*" else _SUM
                left = self._number(a) if _is_float(a) or _is_float(b) else (self.real(a), _ATOM)
                return f"{_at(left, binding)} {op} {_at(self._number(b), binding + 1)}", binding
            case Formula("/", args):
                return f"{self.names.helper('divide')}({', '.join(map(self.number, args))})", _ATOM
            case Formula(op, args):
                name = "pow" if op == "**" else op
                return f'{self.names.helper("real")}("{name}", {", ".join(map(self.number, args))})', _ATOM
        return self.names.literal(number), _ATOM

    def test(self, test: Test) -> str:
        if isinstance(test, RealRelation):
            text = f"{self.number(test.left)} {test.op} {self.number(test.right)}"
            if test.negated and test.op in ("==", "!="):
                return self.test(RealRelation("!=" if test.op == "==" else "==", test.left, test.right))
            return f"not {text}" if test.negated else text
        left, op, right = test.left, str(test.op), test.right
        if left.constant is not None:
            left, op, right = right, op.replace("<", ">"), left
        return f"{self.size(left)} {op} {self.size(right)}"


def _is_float(number: Number) -> bool:
    return isinstance(number, float | FloatSymbol | Formula)


def tightest(guards: Sequence[Relation]) -> list[Relation]:
    """The guards less those that follow from others: looser bounds, and what holds for a size that is fixed."""
    fixed = {
        name: guard.right
        for guard in guards
        if guard.op == "==" and guard.right.constant is not None and (name := guard.left.as_symbol)
    }
    kept: dict[object, tuple[int, Relation]] = {}
    for guard in guards:
        if not (guard.op == "==" and guard.left.as_symbol in fixed and guard.right == fixed[guard.left.as_symbol]):
            guard = Relation(guard.op, guard.left.substitute(fixed), guard.right.substitute(fixed))
        if guard.decided():
            continue
        gap = guard.right - guard.left
        slack = dict(gap.terms).get((), 0) if guard.op == "<=" and not gap.as_quotient() else 0
        key = (guard.op, gap - (ZERO + int(slack)))
        if key not in kept or slack < kept[key][0]:
            kept[key] = int(slack), guard
    return [guard for _, guard in kept.values()]
