"""Writes sizes and floats in the language, with the lines that must come first for them to be read back alike."""

from __future__ import annotations

from collections.abc import Callable

from topsc.dsl.symbolic.host_floats import FloatSymbol, Formula, Number
from topsc.dsl.symbolic.sizes import Atom, Opaque, Shape, Size, Symbol, same, symbol
from topsc.dsl.text.precedence import ANY, ATOM, BINDING, SUM, UNARY, sides

_LONGEST_GROUP = 8


def _groups(size: Size) -> list[Opaque]:
    return [factor for factor in size.atoms() if isinstance(factor, Opaque) and factor.op == "group"]


class NumberPrinter:
    """`fresh` turns a name into one that is free in the text. `builtins` collects the builtins that the text calls."""

    def __init__(self, fresh: Callable[[str], str], builtins: set[str]) -> None:
        self.fresh = fresh
        self.builtins = builtins
        self.symbols: dict[str, str] = {}
        self.floats: dict[str, str] = {}
        self.preamble: dict[str, None] = {}
        self._totals: dict[Atom, Size] = {}
        self._locals: set[Symbol] = set()

    def size(self, size: Size) -> str:
        if self._long_sums(size):
            self._name_long_sums(size)
            size = size.substitute({}, self._totals)
        text = size.text(self._name, ("minimum", "maximum"))
        if quotient := size.as_quotient():
            self.preamble[f"require {self.number(quotient[1], ATOM)} * ({text}) == {self.size(quotient[0])}"] = None
        return text

    def shape(self, shape: Shape) -> str:
        return f"[{', '.join(map(self.size, shape))}]"

    def declared(self, shape: Shape) -> str:
        """A parameter's shape, where the name of a long sum is not yet known."""
        return f"[{', '.join('_' if self._long_sums(extent) else self.size(extent) for extent in shape)}]"

    def equate(self, a: Size, b: Size) -> None:
        """States that two sizes are equal, where only a condition made them so: in a spec, names are rigid."""
        if a != b and (self._long_sums(a - b) or not same(a, b)):
            self.preamble[f"require {self.size(a)} == {self.size(b)}"] = None

    def number(self, number: Number, needed: int = ANY) -> str:
        match number:
            case bool():
                return str(number).lower()
            case FloatSymbol(name):
                return self.floats.get(name) or self.floats.setdefault(name, self.fresh(name))
            case Size():
                text = self.size(number)
                strength = ATOM if text.isidentifier() or text.isdigit() else SUM
            case Formula(op, (a, b)) if op in BINDING:
                strength = BINDING[op]
                left, right = sides(strength)
                text = f"{self.number(a, left)} {op} {self.number(b, right)}"
            case Formula(op, args):
                self.builtins.add(op)
                return f"{op}({', '.join(map(self.number, args))})"
            case _:
                text = repr(number)
                strength = UNARY if text.startswith("-") else ATOM
        return text if strength >= needed else f"({text})"

    def _name(self, factor: Symbol) -> str:
        if factor in self._locals:
            return factor.name.removeprefix("=")
        return self.symbols.get(factor.name) or self.symbols.setdefault(factor.name, self.fresh(factor.name))

    @staticmethod
    def _long_sums(size: Size) -> list[Opaque]:
        return [group for group in _groups(size) if len(group.args[0].terms) > _LONGEST_GROUP or _groups(group.args[0])]

    def _name_long_sums(self, size: Size) -> None:
        """Running sums share their groups, so writing them out would take quadratic space."""
        pending = self._long_sums(size)
        while pending:
            group = pending[-1]
            if inner := [factor for factor in self._long_sums(group.args[0]) if factor not in self._totals]:
                pending += inner
            elif pending.pop() not in self._totals:
                terms = ", ".join(self.size(Size({monomial: c})) for monomial, c in group.args[0].terms)
                name = self.fresh(f"offset_{len(self._locals) + 1}")
                self.builtins.add("sum")
                self.preamble[f"{name} = sum([{terms}])"] = None
                self._totals[group] = symbol(f"={name}")
                self._locals |= self._totals[group].symbols()
