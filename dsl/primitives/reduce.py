"""The rules of `Reduce`. Its gradients are PyTorch's, also at ties, zeros and NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from itertools import accumulate

from topsc.dsl.ir.algebra import add, apply, broadcast, div, full, literal, mul, promote, sub, where
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import (
    Broadcast,
    Map,
    Node,
    Reduce,
)
from topsc.dsl.primitives.rules import Rules, shifted
from topsc.dsl.primitives.shards import Shard, Shards, apart, require
from topsc.dsl.symbolic.sizes import Size, product

_MOST_ZEROS = 3
"""The derivatives of `prod` are exact up to one order above this, and at any order in a row with no more zeros."""


def _count(y: Reduce) -> Size:
    return product(y.x.shape[axis] for axis in y.axes)


def _spread(row: Node, y: Reduce) -> Node:
    return broadcast(row, y.x.shape)


def _ties(g: Node, y: Reduce) -> Node:
    """Shared evenly among the elements that equal the extreme. None equals a NaN, which makes the whole row NaN."""
    hits = promote(apply("eq", y.x, _spread(y, y)), y.dtype)
    return mul(_spread(div(g, Reduce("sum", hits, y.axes)), y), hits)


def _prod(g: Node, y: Reduce) -> Node:
    """The product of the other elements, without dividing by a zero.

    The other zeros stay in it as variables, so that its own derivatives are right. Newton's identities give their
    product from the sums of their powers. That of more than `_MOST_ZEROS` is flat to that order, and taken as 0.
    """
    is_zero = apply("eq", y.x, 0)

    def over_others(x: Node) -> Node:
        return sub(_spread(Reduce("sum", x, y.axes), y), x)

    nonzero = where(is_zero, 1, y.x)
    others = div(_spread(Reduce("prod", nonzero, y.axes), y), nonzero)
    count, zeros = over_others(promote(is_zero, DType.i64)), where(is_zero, y.x, 0)
    power_sums = [over_others(power) for power in accumulate([zeros] * _MOST_ZEROS, mul)]
    products = [full(zeros.shape, 1, y.dtype)]
    factor = promote(apply("eq", count, 0), y.dtype)
    for k in range(1, _MOST_ZEROS + 1):
        terms = [mul(mul(products[k - 1 - i], power_sums[i]), (-1) ** i / k) for i in range(k)]
        products.append(reduce(add, terms))
        factor = where(apply("eq", count, k), products[k], factor)
    return mul(_spread(g, y), mul(others, factor))


def _var(g: Node, y: Reduce) -> Node:
    count = full(y.shape, _count(y), y.dtype)
    mean = div(Reduce("sum", y.x, y.axes), count)
    return mul(_spread(mul(g, div(2, count)), y), sub(y.x, _spread(mean, y)))


def _sumexp(g: Node, y: Reduce) -> Node:
    top = apply("detach", Reduce("max", y.x, y.axes))
    peak = where(apply("lt", apply("abs", top), math.inf), top, 0)
    return mul(_spread(g, y), apply("exp", sub(y.x, _spread(peak, y))))


GRADIENTS: dict[str, Callable[[Node, Reduce], Node]] = {
    "sum": _spread,
    "prod": _prod,
    "max": _ties,
    "min": _ties,
    "var": _var,
    "sumexp": _sumexp,
}


def _sharded(y: Reduce, shard: Shard, shards: Shards) -> Node:
    """A sum over the sharded axis leaves each rank a term."""
    if shard.axis in y.axes:
        require(y.op == "sum")
        del shards.of[y]
        shards.partial.add(y)
    return apart(y, shard, shards)


RULES = {
    Reduce: Rules(
        gradient=lambda g, y: (GRADIENTS[y.op](g, y),),
        batched=lambda y, args, batch: Reduce(y.op, args[0], shifted(y.axes)),
        sharded=_sharded,
        is_linear=lambda y, terms: y.op == "sum",
    )
}


def softmax_share(g: Node, y: Node) -> tuple[Node, Node] | None:
    """If `y` is a softmax: its operand, and that one's share of the cotangent."""
    if (total := _softmax_total(y)) is None:
        return None
    return total.x, mul(y, sub(g, _spread(Reduce("sum", mul(g, y), total.axes), total)))


def _is_peak(node: Node, top: Node) -> bool:
    """Whether a node is `where(abs(top) < inf, top, 0)`."""
    match node:
        case Map("where", (Map("lt", (Map("abs", (tested,)), limit)), chosen, otherwise)):
            return tested is top and chosen is top and literal(limit) == math.inf and literal(otherwise) == 0
    return False


def _softmax_total(y: Node) -> Reduce | None:
    """The `sumexp(x)` in `y = exp(x - peak) / (sumexp(x) + (top - top))`, as the prelude's softmax has it.

    That quotient's gradient needs only `y`, and half the arithmetic that its parts' gradients would take.
    """
    match y:
        case Map(
            "div", (Map("exp", (Map("sub", (x, Broadcast(peak))),)), Broadcast(Map("add", (Reduce() as total, poison))))
        ):
            top = apply("detach", Reduce("max", x, total.axes))
            if _is_peak(peak, top) and total is Reduce("sumexp", x, total.axes) and poison is sub(top, top):
                return total
    return None
