"""Puts sizes, host floats and places into words, and finds one name for several things."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from fractions import Fraction
from itertools import takewhile

from topsc.dsl.symbolic.host_floats import FloatSymbol, Formula, Number
from topsc.dsl.symbolic.sizes import Coefficient, Monomial, Size, Symbol

LONGEST = 28
"""The most characters in a name that is put together from others."""
_MOST_PLACES = 16
_NUMERALS: dict[float | Fraction, str] = {1: "one", 2: "two", 3: "three", 4: "four", 5: "five", 6: "six", 8: "eight"}
_FACTORS = _NUMERALS | {Fraction(1, 4): "quarter", Fraction(1, 2): "half", 1: "", 2: "twice"}
_OPERATORS = {"+": "plus", "-": "minus", "*": "times", "/": "over"}

Offsets = tuple[Size, ...]


def phrase(*words: str | None) -> str:
    return "_".join(filter(None, words))


def shared_start(texts: Iterable[Sequence[str]]) -> list[str]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))]


def common_name(names: Iterable[str], taken: Container[str] = ()) -> str:
    """`w` for `wq` and `wk`, unless that is taken; `d_cos_or_sin` for two gradients; `item` for many that differ."""
    distinct = list(dict.fromkeys(names))
    if len(distinct) == 1:
        return distinct[0]
    stems = {name.rstrip("0123456789").rstrip("_") for name in distinct}
    if len(stems) == 1 and (stem := stems.pop()) and (stem in distinct or stem not in taken):
        return stem
    words = [name.split("_") for name in distinct]
    spare = min(map(len, words)) - 1
    head = shared_start(words)[:spare]
    tail = shared_start([each[::-1] for each in words])[: spare - len(head)][::-1]
    middles = ["_".join(each[len(head) : len(each) - len(tail)]) for each in words]
    stem = "".join(shared_start(middles))
    if stem and max(map(len, middles)) == len(stem) + 1 and phrase(*head, stem, *tail) not in taken:
        return phrase(*head, stem, *tail)
    either = phrase(*head, "_or_".join(middles), *tail)
    return either if len(middles) == 2 and len(either) <= LONGEST else phrase(*head, "item", *tail)


def size_in_words(value: Size) -> str | None:
    """`half_D`, `D_Hq` or `M_plus_N`, for a size that is so plain."""
    if symbol := value.as_symbol:
        return symbol.name if symbol.name.isidentifier() else None
    if len(value.terms) > 3 or any("_" in symbol.name for symbol in value.symbols()):
        return None
    words: list[str] = []
    for monomial, coefficient in sorted(value.terms, key=lambda term: (term[1] < 0, not term[0])):
        if (term := _term_in_words(monomial, max(coefficient, -coefficient))) is None:
            return None
        words += ["minus" if coefficient < 0 else "plus" * bool(words), term]
    text = phrase(*words)
    return text if text.isidentifier() and len(text) <= LONGEST else None


def _term_in_words(monomial: Monomial, coefficient: Coefficient) -> str | None:
    if not monomial:
        return str(coefficient)
    names = [factor.name if isinstance(factor, Symbol) else "" for factor, power in monomial for _ in range(power)]
    is_plain = coefficient in _FACTORS and len(names) >= len(monomial) and all(map(str.isidentifier, names))
    return phrase(_FACTORS[coefficient], *names) if is_plain else None


def number_in_words(number: Number) -> str:
    """`inverse_D` or `one_minus_p`; for a longer formula, what it is made from."""
    match number:
        case Formula("/", (1, divisor)):
            return f"inverse_{number_in_words(divisor)}"
        case Formula("*", (-1, x) | (x, -1)) if word := plain_number(x):
            return f"minus_{word}"
        case Formula(op, (a, b)) if op in _OPERATORS and (left := plain_number(a)) and (right := plain_number(b)):
            return phrase(left, _OPERATORS[op], right)
        case Formula(_, args):
            inner = next((number_in_words(a) for a in args if not isinstance(a, int | float)), "constants")
            return "from_" + inner.removeprefix("from_")
    return plain_number(number) or ("count" if isinstance(number, Size) else "constant")


def plain_number(number: Number) -> str | None:
    """Its name, if that can be a part of another."""
    match number:
        case Size():
            return size_in_words(number)
        case FloatSymbol(name):
            return name
        case Formula("/", (1, Size() | FloatSymbol())):
            return number_in_words(number)
        case int() | float() if abs(number) in _NUMERALS:
            return phrase("minus" * (number < 0), _NUMERALS[abs(number)])
    return None


def place_tags(places: Iterable[Offsets]) -> dict[Offsets, str]:
    """`lo` and `hi` for two places in one tensor, and for more their numbers, if it is plain which comes first."""
    distinct = set(places)
    if not 1 < len(distinct) <= _MOST_PLACES:
        return {}
    ranks = {place: sum(_precedes(other, place) for other in distinct) for place in distinct}
    if len(set(ranks.values())) < len(ranks):
        return {}
    return {place: ("lo", "hi")[rank] if len(ranks) == 2 else str(rank) for place, rank in ranks.items()}


def _precedes(a: Offsets, b: Offsets) -> bool:
    return next(((y - x).is_nonnegative for x, y in zip(a, b, strict=True) if x != y), False)
