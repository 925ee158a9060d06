"""When two sizes must be equal: whether that is a mistake or a condition, and what follows from it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.values import Mistake
from topsc.dsl.symbolic.facts import equal, multiple
from topsc.dsl.symbolic.sizes import ONE, Opaque, Size, same

Strictness = Literal["axis", "total", "required"]
"""Two axes; an element count or a sum of parts, which may also be pinned to a number; or the user's own `require`."""

RIGID_HINT = "different names are different sizes; use one name for both, or state `require A == B`"


def equate(
    context: Context, a: Size, b: Size, reason: str, explain: Callable[[], Mistake], strictness: Strictness = "axis"
) -> None:
    if a == b:
        return
    left, right = context.resolve(a), context.resolve(b)
    if left == right or left - right in context.zero or same(left, right):
        return
    if strictness != "required" and context.forms_are_complete and _rigidly_differ(a, b, strictness):
        mistake = explain()
        if mistake.hint is None and a.constant is None and b.constant is None:
            mistake.hint = RIGID_HINT
        raise mistake
    context.require(equal(a, b), reason, explain)
    _learn(context, left, right, explain)


def divide(context: Context, whole: Size, divisor: Size, reason: str, explain: Callable[[], Mistake]) -> Size:
    """The quotient, on the condition that there is no remainder."""
    if divisor == 0:
        raise explain()
    quotient = whole.exactdiv(divisor)
    if fraction := quotient.as_quotient():
        context.require(multiple(*fraction), reason, explain)
    return quotient


def broadcast(context: Context, a: Size, b: Size, explain: Callable[[], Mistake], one_way: bool = False) -> Size:
    """The size of an axis along which `a` and `b` meet. With `one_way`, only `a` may be repeated."""
    if a in (b, ONE):
        return b
    if b == ONE and not one_way:
        return a
    stretchy = [side for side in ((a,) if one_way else (a, b)) if side.symbols() & context.elastic]
    if stretchy and context.facts:
        if context.facts.peek(a) != context.facts.peek(b):
            for side in stretchy:
                if context.facts.peek(side) == 1 and context.ask(equal(side, 1)):
                    _learn(context, context.resolve(side), ONE, explain)
                    return b if side is a else a
        context.ask(equal(a, b))  # a call at which they differ may broadcast, so it needs a graph of its own
    equate(context, a, b, "operands have one shape", explain)
    return b if one_way or (_is_flexible(a) and not _is_flexible(b)) else a


def _is_flexible(value: Size) -> bool:
    return any(symbol.kind != "named" for symbol in value.symbols())


def _rigidly_differ(a: Size, b: Size, strictness: Strictness) -> bool:
    if _is_flexible(a) or _is_flexible(b):
        return False
    gap = (a - b).ungrouped()
    pinned = a.constant is not None or b.constant is not None
    if any(isinstance(factor, Opaque) for factor in gap.atoms()):
        return not (pinned or a.symbols() & b.symbols())
    if strictness == "total":
        return not (pinned or (len(gap.terms) == 2 and not gap.terms[0][0]))
    return True


def _learn(context: Context, left: Size, right: Size, explain: Callable[[], Mistake]) -> None:
    """Gives the two sizes one form from here on, where there is a way."""
    pairs = [(right.as_symbol, left), (left.as_symbol, right)]
    for kinds in (("signed",), ("flexible", "entry"), ("named",)):
        for name, other in pairs:
            if name and name.kind in kinds and name not in other.symbols():
                context.replace(name, other)
                return
    gap = left - right
    context.zero |= {gap, -gap}
    floors = sorted({factor for factor in gap.atoms() if isinstance(factor, Opaque) and factor.op == "floordiv"})
    exact = {floor: floor.args[0].exactdiv(floor.args[1]) for floor in floors}
    signs = {c > 0 for monomial, c in gap.terms if any(factor in floors for factor, _ in monomial)}
    # Every remainder moves the gap the same way, so if it closes when there are none, it closes only then.
    if (len(signs) == 1 or len(floors) == 1) and gap.substitute({}, dict(exact.items())) == 0:
        for floor, quotient in exact.items():
            context.require(multiple(floor.args[0], floor.args[1]), "the division is exact", explain)
            context.replace(floor, quotient)
