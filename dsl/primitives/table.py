"""The rules of every primitive that has operands."""

from __future__ import annotations

from topsc.dsl.ir.graph import Node
from topsc.dsl.primitives import arithmetic, indexing, movement, reduce, sequences
from topsc.dsl.primitives.rules import Rules

RULES: dict[type[Node], Rules] = {
    primitive: rules
    for family in (arithmetic, indexing, movement, reduce, sequences)
    for primitive, rules in family.RULES.items()
}
"""`Custom` holds a whole graph, so each transform has a case of its own for it."""


def shares(g: Node, y: Node) -> list[tuple[Node, Node]]:
    """The nodes that `y`'s cotangent `g` goes to, each with its share."""
    if fused := reduce.softmax_share(g, y):
        return [fused]
    pairs = zip(y.operands, RULES[type(y)].gradient(g, y), strict=True)
    return [(operand, share) for operand, share in pairs if share is not None]
