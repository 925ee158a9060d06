"""The rules of `Map`. Those of each op are its row in `dsl/elementwise.py`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, partialmethod

from topsc.dsl.elementwise import ELEMENTWISE
from topsc.dsl.ir.algebra import apply, literal, promote, where
from topsc.dsl.ir.graph import Broadcast, Map, Node
from topsc.dsl.primitives.rules import Rules, Shares
from topsc.dsl.primitives.shards import apart


@dataclass(frozen=True, eq=False)
class Symbolic:
    """A node with Python's operators, and each element-wise op as a method, so that a gradient reads as a formula."""

    node: Node

    def _apply(self, op: str, *others: Symbolic | float) -> Symbolic:
        return Symbolic(apply(op, self.node, *(x.node if isinstance(x, Symbolic) else x for x in others)))

    def __getattr__(self, op: str) -> Callable[..., Symbolic]:
        return partial(self._apply, op)

    __add__, __sub__, __mul__, __truediv__, __and__, __neg__ = (
        partialmethod(lambda self, op, *others: self._apply(op, *others), op)
        for op in ("add", "sub", "mul", "div", "and", "neg")
    )

    __radd__, __rsub__, __rmul__, __rtruediv__ = (
        partialmethod(lambda self, op, number: Symbolic(apply(op, number, self.node)), op)
        for op in ("add", "sub", "mul", "div")
    )

    @property
    def literal(self) -> float | None:
        return literal(self.node)

    def over(self, divisor: Symbolic) -> Symbolic:
        """A quotient, with one reciprocal for all the elements that share a divisor."""
        return (
            self.mul(Symbolic(apply("div", 1, divisor.node)))
            if isinstance(divisor.node, Broadcast)
            else self.div(divisor)
        )


def _gradient(g: Node, y: Map) -> Shares:
    match y:
        case Map("where", (condition, _, _)):
            return None, where(condition, g, 0), where(condition, 0, g)
        case Map("cast" | "promote", (x,)):
            return (promote(g, x.dtype),)
    rule = None if y.op in ("detach", "uniform", "bitcast") else ELEMENTWISE[y.op].gradient
    if rule is None:
        return [None] * len(y.args)
    shares = rule(*map(Symbolic, (g, y, *y.args)))
    return [share and share.node for share in (shares if len(y.args) > 1 else [shares])]


def _is_linear(y: Map, terms: list[bool]) -> bool:
    match y.op:
        case "mul":
            return not all(terms)
        case "div":
            return terms == [True, False]
    return y.op in ("add", "sub", "neg", "promote", "detach") and all(terms)


RULES = {Map: Rules(_gradient, lambda y, args, batch: Map(y.op, tuple(args), y.dtype), apart, _is_linear)}
