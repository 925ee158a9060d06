"""Where brackets go around Python's operators, which are the language's too."""

from __future__ import annotations

from typing import NamedTuple

ANY, COMPARISON, OR, XOR, AND, SHIFT, SUM, PRODUCT, UNARY, POWER, ATOM = range(11)
"""How strongly an expression holds together."""

BINDING = {"|": OR, "^": XOR, "&": AND, "<<": SHIFT, ">>": SHIFT, "+": SUM, "-": SUM, "**": POWER}
BINDING |= dict.fromkeys(["*", "/", "//", "%"], PRODUCT) | dict.fromkeys(["==", "!=", "<", "<=", ">", ">="], COMPARISON)


class Text(NamedTuple):
    text: str
    binding: int = ATOM

    def at(self, binding: int) -> str:
        """As an operand that must hold together so strongly."""
        return self.text if self.binding >= binding else f"({self.text})"


def sides(binding: int) -> tuple[int, int]:
    """How strongly the left and right operands of an operator must hold together."""
    if binding == POWER:
        return ATOM, UNARY
    return (SUM, SUM) if binding == COMPARISON else (binding, binding + 1)


def joined(left: Text, operator: str, right: Text) -> Text:
    first, second = sides(BINDING[operator])
    return Text(f"{left.at(first)} {operator} {right.at(second)}", BINDING[operator])
