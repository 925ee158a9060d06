"""The gradient of each primitive, as PyTorch has it at ties, kinks, zeros and NaN.

A rule takes the cotangent `g` and the node `y`, and gives each operand's share of it, or None for no share. A
broadcast's share is left to `gradients.py` to sum, which chooses the form that takes the fewest sweeps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

from topsc.dsl.ir.algebra import add, apply, broadcast, div, full, literal, mul, neg, promote, reshape, sub, where
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Broadcast, Concat, Map, Node, Pad, Permute, Reduce, Reshape, Scatter, Slice, Take
from topsc.dsl.symbolic.sizes import ONE, Size, product

Shares = Sequence[Node | None]

_MOST_ZEROS = 3
"""The derivatives of `prod` are exact up to one order above this, and at any order in a row with no more zeros."""


def _over(a: Node, b: Node) -> Node:
    """a / b, with one reciprocal for all the elements that share a divisor."""
    return mul(a, div(1, b)) if isinstance(b, Broadcast) else div(a, b)


def _mul(g: Node, y: Node, a: Node, b: Node) -> Shares:
    if a is not b:
        return mul(g, b), mul(g, a)
    return mul(mul(g, 2), a), None


def _pow(g: Node, y: Node, a: Node, b: Node) -> Shares:
    flat = apply("and", apply("eq", a, 0), apply("ge", b, 0))
    return (
        None if literal(b) == 0 else where(apply("eq", b, 0), 0, mul(g, mul(b, apply("pow", a, sub(b, 1))))),
        mul(g, where(flat, 0, mul(y, apply("log", a)))),
    )


def _extreme(g: Node, loses: str, a: Node, b: Node) -> Shares:
    """A tie gives each side half. With a NaN neither side loses."""
    share = where(apply("eq", a, b), mul(g, 0.5), g)
    return where(apply(loses, a, b), 0, share), where(apply(loses, b, a), 0, share)


MAPS: dict[str, Callable[..., Shares]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, neg(g)),
    "mul": _mul,
    "div": lambda g, y, a, b: (_over(g, b), neg(_over(mul(g, y), b))),
    "floordiv": lambda g, y, a, b: (None, None),
    "mod": lambda g, y, a, b: (g, neg(mul(g, apply("floordiv", a, b)))),
    "pow": _pow,
    "maximum": lambda g, y, a, b: _extreme(g, "lt", a, b),
    "minimum": lambda g, y, a, b: _extreme(g, "gt", a, b),
    "neg": lambda g, y, x: (neg(g),),
    "abs": lambda g, y, x: (mul(g, apply("sign", x)),),
    "sign": lambda g, y, x: (None,),
    "floor": lambda g, y, x: (None,),
    "exp": lambda g, y, x: (mul(g, y),),
    "expm1": lambda g, y, x: (mul(g, add(y, 1)),),
    "log": lambda g, y, x: (div(g, x),),
    "log1p": lambda g, y, x: (div(g, add(x, 1)),),
    "sqrt": lambda g, y, x: (div(g, mul(y, 2)),),
    "rsqrt": lambda g, y, x: (mul(mul(g, -0.5), mul(mul(y, y), y)),),
    "sin": lambda g, y, x: (mul(g, apply("cos", x)),),
    "cos": lambda g, y, x: (neg(mul(g, apply("sin", x))),),
    "tanh": lambda g, y, x: (mul(g, sub(1, mul(y, y))),),
    "erf": lambda g, y, x: (mul(mul(g, 2 / math.sqrt(math.pi)), apply("exp", neg(mul(x, x)))),),
    "sigmoid": lambda g, y, x: (mul(mul(g, sub(1, y)), y),),
    "where": lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    "cast": lambda g, y, x: (promote(g, x.dtype),),
    "promote": lambda g, y, x: (promote(g, x.dtype),),
    "detach": lambda g, y, x: (None,),
    "uniform": lambda g, y, seed, counter: (None, None),
}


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


REDUCES: dict[str, Callable[[Node, Reduce], Node]] = {
    "sum": _spread,
    "prod": _prod,
    "max": _ties,
    "min": _ties,
    "var": _var,
    "sumexp": _sumexp,
}


def _slice(g: Node, y: Slice) -> Shares:
    start, step = y.start, y.step
    if (-step).is_nonnegative:
        g, start, step = Slice(g, y.axis, y.extent - 1, y.extent, -ONE), start + (y.extent - 1) * step, -step
    return (Pad(g, y.axis, start, y.x.shape[y.axis], step),)


def _concat(g: Node, y: Concat) -> Shares:
    return [Slice(g, y.axis, start, part.shape[y.axis], ONE) for part, start in zip(y.parts, y.offsets, strict=False)]


_PRIMITIVES: dict[type[Node], Callable[[Node, Any], Shares]] = {
    Map: lambda g, y: MAPS[y.op](g, y, *y.args),
    Reduce: lambda g, y: (REDUCES[y.op](g, y),),
    Reshape: lambda g, y: (reshape(g, y.x.shape),),
    Permute: lambda g, y: (Permute(g, tuple(y.axes.index(axis) for axis in range(len(y.axes)))),),
    Broadcast: lambda g, y: (g,),
    Slice: _slice,
    Pad: lambda g, y: (Slice(g, y.axis, y.start, y.x.shape[y.axis], y.step),),
    Concat: _concat,
    Take: lambda g, y: (Scatter(g, y.index, y.axis, y.x.shape[y.axis]), None),
    Scatter: lambda g, y: (Take(g, y.index, y.axis), None),
}


def shares(g: Node, y: Node) -> list[tuple[Node, Node]]:
    """The nodes that `y`'s cotangent `g` goes to, each with its share."""
    if (total := _softmax_total(y)) is not None:
        return [(total.x, mul(y, sub(g, _spread(Reduce("sum", mul(g, y), total.axes), total))))]
    pairs = zip(y.operands, _PRIMITIVES[type(y)](g, y), strict=True)
    return [(operand, share) for operand, share in pairs if share is not None]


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
