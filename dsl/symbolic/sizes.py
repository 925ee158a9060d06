"""Sizes: polynomials in an op's symbols, in one canonical form, so that equality is a comparison.

A division that is known to be exact stays inside the algebra, as a fraction or a negative power: `2 * (D / 2)` is `D`.
Such a size is an integer as a whole, though its terms need not be. Other divisions, `min` and `max` are opaque atoms.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, Literal

Values = Mapping[str, Any]
"""The numbers of one call, by symbol name."""

SymbolKind = Literal["named", "flexible", "entry", "signed"]
"""Where a symbol comes from: a name in a shape; `_`, `tensor` or `list`; an entry of an `ints`; an `int` parameter
that is no size. Only the last may be negative."""

_LONGEST_KEY = 200
_LONGEST_SUM = 8
_LONGEST_PRODUCT = 64


class Atom(str):
    """A factor that the algebra does not look into. The string is its identity, which orders and hashes at C speed."""

    signed: bool


class Symbol(Atom):
    """A number that is known only at the call."""

    name: str
    kind: SymbolKind

    def __new__(cls, name: str, kind: SymbolKind = "named") -> Symbol:
        self = super().__new__(cls, f"{name}\0{kind}")
        self.name, self.kind, self.signed = name, kind, kind == "signed"
        return self

    def __getnewargs__(self) -> tuple[str, SymbolKind]:  # type: ignore[override]
        return self.name, self.kind


class Opaque(Atom):
    """`floordiv`, `mod`, `min` or `max` of two sizes, or `group`: one size, kept whole."""

    op: str
    args: tuple[Size, ...]

    def __new__(cls, op: str, *args: Size) -> Opaque:
        key = f"~{op}{[arg.terms for arg in args]}"
        self = super().__new__(cls, key if len(key) <= _LONGEST_KEY else "~" + hashlib.sha1(key.encode()).hexdigest())
        self.op, self.args = op, args
        signs = [arg.is_nonnegative for arg in args]
        self.signed = not (any(signs) if op == "max" else signs[1] if op == "mod" else all(signs))
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.op, *self.args


Monomial = tuple[tuple[Atom, int], ...]
Coefficient = int | Fraction


class Size:
    """An integer that depends on symbols. `==` compares forms; ask `Facts` about values."""

    __slots__ = ("_hash", "_quotient", "constant", "terms")

    terms: tuple[tuple[Monomial, Coefficient], ...]
    constant: int | None

    def __init__(self, terms: Mapping[Monomial, Coefficient]) -> None:
        found = [(m, c if type(c) is int or c.denominator != 1 else c.numerator) for m, c in terms.items() if c]
        found.sort()
        self.terms = tuple(found)
        self.constant = None
        if not found:
            self.constant = 0
        elif len(found) == 1 and not found[0][0] and isinstance(found[0][1], int):
            self.constant = found[0][1]
        self._hash = hash(self.terms if self.constant is None else self.constant)
        self._quotient: tuple[Size, Size] | Literal[False] | None = None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Size):
            return self._hash == other._hash and self.terms == other.terms
        return isinstance(other, int) and self.constant == other

    def __bool__(self) -> bool:
        raise TypeError("a size has no truth value; ask Facts")

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (dict(self.terms),)

    def __add__(self, other: Size | int) -> Size:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return _add(self, size(other), 1)

    def __mul__(self, other: Size | int) -> Size:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        factor = size(other)
        return self if factor.constant == 1 else factor if self.constant == 1 else _multiply(self, factor)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return _multiply(self, _MINUS_ONE)

    def __sub__(self, other: Size | int) -> Size:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return _add(self, size(other), -1)

    def __rsub__(self, other: int) -> Size:
        return _add(size(other), self, -1)

    def __floordiv__(self, other: Size | int) -> Size:
        divisor = size(other)
        if self.constant is not None and divisor.constant is not None:
            return size(_floordiv(self.constant, divisor.constant))
        whole = self.divided(divisor)
        return whole if whole is not None else atom(Opaque("floordiv", self, divisor))

    def __mod__(self, other: Size | int) -> Size:
        divisor = size(other)
        if self.constant is not None and divisor.constant is not None:
            return size(_mod(self.constant, divisor.constant))
        return ZERO if self.divided(divisor) is not None else atom(Opaque("mod", self, divisor))

    def ceildiv(self, other: Size | int) -> Size:
        whole = self.divided(size(other))
        return whole if whole is not None else (self + other - 1) // other

    def exactdiv(self, other: Size | int) -> Size:
        """The quotient, where a condition or a guard ensures that there is no remainder."""
        divisor = size(other)
        if divisor == 0:
            return ZERO
        quotient = _long_division(self, divisor)
        return quotient if quotient is not None else self * Size({((Opaque("group", divisor), -1),): 1})

    def divided(self, divisor: Size) -> Size | None:
        """The quotient, if the forms alone show that it is an integer."""
        if divisor == 1:
            return self
        if divisor.constant and any(c % divisor.constant for _, c in self.terms):
            return None
        quotient = None if divisor == 0 else _long_division(self, divisor)
        return quotient if quotient is not None and not quotient.as_quotient() else None

    def as_quotient(self) -> tuple[Size, Size] | Literal[False]:
        """Numerator and denominator, both free of exact divisions; False if this size is free of them itself."""
        if self._quotient is None:
            scale = math.lcm(*(c.denominator for _, c in self.terms))
            powers: dict[Atom, int] = {}
            for monomial, _ in self.terms:
                for factor, power in monomial:
                    if power < 0:
                        powers[factor] = max(powers.get(factor, 0), -power)
            if scale == 1 and not powers:
                self._quotient = False
            else:
                denominator = Size({tuple(sorted(powers.items())): scale})
                self._quotient = (self * denominator, denominator)
        return self._quotient

    @property
    def is_nonnegative(self) -> bool:
        """Whether the form alone shows that the size is at least 0."""
        for monomial, c in self.terms:
            if c < 0:
                return False
            for factor, power in monomial:
                if factor.signed and power % 2:
                    return False
        return True

    @property
    def is_negative(self) -> bool:
        """Whether the form alone shows that the size is at most -1."""
        return bool(self.terms) and not self.terms[0][0] and self.terms[0][1] < 0 and (-1 - self).is_nonnegative

    @property
    def as_atom(self) -> Atom | None:
        match self.terms:
            case ((((factor, 1),), 1),):
                return factor
        return None

    @property
    def as_symbol(self) -> Symbol | None:
        factor = self.as_atom
        return factor if isinstance(factor, Symbol) else None

    def atoms(self) -> Iterator[Atom]:
        return (factor for monomial, _ in self.terms for factor, _ in monomial)

    def symbols(self) -> set[Symbol]:
        """Every symbol, also inside opaque atoms."""
        seen: set[Atom] = set()
        pending = [self]
        while pending:
            for factor in pending.pop().atoms():
                if factor not in seen and isinstance(factor, Opaque):
                    pending.extend(factor.args)
                seen.add(factor)
        return {factor for factor in seen if isinstance(factor, Symbol)}

    def substitute(self, mapping: Mapping[Symbol, Size], memo: dict[Atom, Size] | None = None) -> Size:
        """This size with symbols replaced. Calls with one mapping may share a `memo`."""
        known = {} if memo is None else memo

        def replace(factor: Atom) -> Size:
            if isinstance(factor, Symbol):
                return mapping[factor] if factor in mapping else atom(factor)
            assert isinstance(factor, Opaque)
            if factor not in known:
                known[factor] = _BUILD[factor.op](*(arg.substitute(mapping, known) for arg in factor.args))
            return known[factor]

        return self._rebuild(replace)

    def ungrouped(self) -> Size:
        """The same value with every group multiplied out."""

        def replace(factor: Atom) -> Size:
            return factor.args[0].ungrouped() if isinstance(factor, Opaque) and factor.op == "group" else atom(factor)

        return self._rebuild(replace)

    def _rebuild(self, replace: Callable[[Atom], Size]) -> Size:
        if self.constant is not None:
            return self
        if quotient := self.as_quotient():
            return quotient[0]._rebuild(replace).exactdiv(quotient[1]._rebuild(replace))
        result = ZERO
        for monomial, c in self.terms:
            result += product(replace(factor) for factor, power in monomial for _ in range(power)) * int(c)
        return result

    def evaluate(self, values: Values, memo: dict[Atom, int] | None = None) -> int:
        """The value at one call, taking `n // 0` as 0 and `n % 0` as `n`. Equal calls may share a `memo`."""
        if self.constant is not None:
            return self.constant
        known = {} if memo is None else memo
        if quotient := self.as_quotient():
            return _floordiv(quotient[0].evaluate(values, known), quotient[1].evaluate(values, known))
        result: Any = 0
        for monomial, term in self.terms:
            for factor, power in monomial:
                if isinstance(factor, Symbol):
                    value = values[factor.name]
                elif (value := known.get(factor)) is None:
                    assert isinstance(factor, Opaque)
                    value = known[factor] = _APPLY[factor.op](*[arg.evaluate(values, known) for arg in factor.args])
                term = term * (value if power == 1 else value**power)
            result = result + term
        return result

    def text(self, name: Callable[[Symbol], str] = lambda s: s.name, calls: tuple[str, str] = ("min", "max")) -> str:
        """An expression in Python's syntax, with `calls` as the names of min and max."""

        def operand(part: Size) -> str:
            bare = isinstance(part.as_atom, Symbol) or (part.constant is not None and part.constant >= 0)
            return part.text(name, calls) if bare else f"({part.text(name, calls)})"

        def factor_text(factor: Atom, alone: bool) -> str:
            if isinstance(factor, Symbol):
                return name(factor)
            assert isinstance(factor, Opaque)
            if factor.op in ("min", "max"):
                return f"{calls[factor.op == 'max']}({', '.join(arg.text(name, calls) for arg in factor.args)})"
            if factor.op == "group":
                return factor.args[0].text(name, calls) if alone else operand(factor.args[0])
            inner = f"{operand(factor.args[0])} {'%' if factor.op == 'mod' else '//'} {operand(factor.args[1])}"
            return inner if alone else f"({inner})"

        if quotient := self.as_quotient():
            return f"{operand(quotient[0])} // {operand(quotient[1])}"
        text = ""
        for monomial, c in sorted(self.terms, key=lambda term: (term[1] < 0, not term[0])):
            factors = [factor for factor, power in monomial for _ in range(power)]
            parts = [factor_text(factor, len(factors) == 1 and c == 1) for factor in factors]
            body = "*".join([str(abs(c))] * (abs(c) != 1 or not parts) + parts)
            text += (" - " if c < 0 else " + ") + body if text else "-" * (c < 0) + body
        return text or "0"

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__


Shape = tuple[Size, ...]
_OPERANDS = (Size, int)


@lru_cache(maxsize=4096)
def _constant(value: int) -> Size:
    return Size({(): value})


def size(value: Size | int) -> Size:
    return value if isinstance(value, Size) else _constant(int(value))


def atom(factor: Atom) -> Size:
    return Size({((factor, 1),): 1})


@lru_cache(maxsize=1 << 14)
def symbol(name: str, kind: SymbolKind = "named") -> Size:
    return atom(Symbol(name, kind))


ZERO, ONE, _MINUS_ONE = size(0), size(1), size(-1)


def product(sizes: Iterable[Size | int]) -> Size:
    """A product of many sums is grouped as it grows, since each would multiply its terms."""
    result = ONE
    for factor in map(size, sizes):
        is_long = len(factor.terms) > 1 and len(result.terms) * len(factor.terms) > _LONGEST_PRODUCT
        result = (group(result) if is_long else result) * factor
    return result


def running_sums(sizes: Iterable[Size | int]) -> list[Size]:
    """0, a, a + b and so on. Long sums are grouped as they grow, which keeps the work linear in their number."""
    return list(_running_sums(tuple(sizes)))


@lru_cache(maxsize=64)
def _running_sums(sizes: tuple[Size | int, ...]) -> tuple[Size, ...]:
    sums, base, recent = [ZERO], ZERO, ZERO
    blocks: list[tuple[int, Size]] = []  # merged like the digits of a binary counter, so that groups nest shallowly
    for term in sizes:
        recent += term
        if len(recent.terms) > _LONGEST_SUM:
            level, block = 0, group(recent)
            while blocks and blocks[-1][0] == level:
                level, block = level + 1, group(blocks.pop()[1] + block)
            blocks.append((level, block))
            base, recent = group(sum((block for _, block in blocks), ZERO)), ZERO
        sums.append(base + recent)
    return tuple(sums)


def total(sizes: Iterable[Size | int]) -> Size:
    return _running_sums(tuple(sizes))[-1]


def group(value: Size) -> Size:
    """The same value as one atom."""
    return value if len(value.terms) <= 1 else atom(Opaque("group", value))


def minimum(a: Size | int, b: Size | int) -> Size:
    return _extreme("min", size(a), size(b))


def maximum(a: Size | int, b: Size | int) -> Size:
    return _extreme("max", size(a), size(b))


def extreme_of(op: Literal["min", "max"], sizes: Sequence[Size | int]) -> Size:
    """The least or greatest of some sizes. Many are compared in pairs, so that they nest shallowly, and grouped."""
    level = [size(value) for value in sizes]
    while len(level) > 1:
        level = [_extreme(op, *level[at : at + 2]) for at in range(0, len(level) - 1, 2)] + level[len(level) // 2 * 2 :]
    return level[0] if len(sizes) <= _LONGEST_SUM or level[0].constant is not None else atom(Opaque("group", level[0]))


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal for all values of their symbols, looking inside groups."""
    if a == b:
        return True
    difference = a - b
    return (quotient[0] if (quotient := difference.as_quotient()) else difference).ungrouped() == 0


def _extreme(op: str, a: Size, b: Size) -> Size:
    for low, high in ((a, b), (b, a)):
        if (high - low).is_nonnegative:
            return low if op == "min" else high
    return atom(Opaque(op, *sorted((a, b), key=lambda arg: arg.terms)))


def _add(a: Size, b: Size, sign: int) -> Size:
    if not b.terms:
        return a
    return b if not a.terms and sign == 1 else _sum(a, b, sign)


@lru_cache(maxsize=1 << 14)
def _sum(a: Size, b: Size, sign: int) -> Size:
    terms = dict(a.terms)
    for monomial, c in b.terms:
        terms[monomial] = terms.get(monomial, 0) + sign * c
    return Size(terms)


def _times(a: Monomial, b: Monomial) -> Monomial:
    if not a or not b:
        return a or b
    powers = dict(a)
    for factor, power in b:
        powers[factor] = powers.get(factor, 0) + power
    return tuple(sorted(item for item in powers.items() if item[1]))


@lru_cache(maxsize=1 << 14)
def _multiply(a: Size, b: Size) -> Size:
    terms: dict[Monomial, Coefficient] = {}
    for left, c in a.terms:
        for right, d in b.terms:
            monomial = _times(left, right)
            terms[monomial] = terms.get(monomial, 0) + c * d
    return Size(terms)


@lru_cache(maxsize=1 << 12)
def _long_division(dividend: Size, divisor: Size) -> Size | None:
    """The size whose product with `divisor` is `dividend`, if there is one."""

    def inverse(term: tuple[Monomial, Coefficient]) -> Size:
        return Size({tuple((factor, -power) for factor, power in term[0]): 1 / Fraction(term[1])})

    if len(divisor.terms) == 1:
        return dividend * inverse(divisor.terms[0])
    order = sorted({*dividend.atoms(), *divisor.atoms()})

    def leading(value: Size) -> tuple[Monomial, Coefficient]:
        return max(value.terms, key=lambda term: [dict(term[0]).get(factor, 0) for factor in order])

    quotient, scale = ZERO, inverse(leading(divisor))
    for _ in range(len(dividend.terms) + 1):
        if not dividend.terms:
            return quotient
        step = Size(dict([leading(dividend)])) * scale
        quotient, dividend = quotient + step, dividend - step * divisor
    return None


def _floordiv(a: int, b: int) -> int:
    return a // b if b else 0


def _mod(a: int, b: int) -> int:
    return a % b if b else a


_APPLY: dict[str, Callable[..., int]] = {
    "floordiv": _floordiv,
    "mod": _mod,
    "min": min,
    "max": max,
    "group": lambda a: a,
}
_BUILD: dict[str, Callable[..., Size]] = {
    "floordiv": Size.__floordiv__,
    "mod": Size.__mod__,
    "min": minimum,
    "max": maximum,
    "group": group,
}
