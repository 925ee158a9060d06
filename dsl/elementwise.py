"""The element-wise primitives, one row each. A row without a sign is also a builtin of the language."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Elementwise:
    """All that any stage knows of an op.

    `takes` says what its operands may be; an integer is promoted for one that takes only floats. `gradient` gets the
    cotangent `g`, the result `y` and the operands, as `Symbolic` values, and gives each operand's share, or None.
    That is PyTorch's, also at ties, kinks, zeros and NaN. With no `gradient`, no operand has a share.

    | field | says | by default |
    | --- | --- | --- |
    | `sign` | its operator, in specs and in Python | it is a call |
    | `in_torch` | PyTorch's function | its own name |
    | `in_kernels` | the library's functions for f32 and f64, or None where Triton's is right | Triton's, by its name |
    | `pole` | where it is -inf, if the `math` module has it: that works it out on a number | nowhere |
    | `length` | about how many instructions it takes | 1 |
    | `edge` | what the last bit of an operand can do: see `dsl/ir/rounding.py` | no harm |
    | `magnifies` | whether a last operand that should cancel to 0 must not be left with a product's last bit | no |
    | `is_nonnegative` | whether its result is never below 0 | no |
    """

    operands: int
    takes: Literal["floats", "numbers", "bits", "anything"]
    gradient: Callable[..., Any] | None = None
    _: KW_ONLY
    sign: str = ""
    in_torch: str = ""
    in_kernels: tuple[str | None, str | None] = (None, None)
    pole: float | None = None
    length: int = 1
    edge: Literal["step", "kink", "root"] | None = None
    magnifies: bool = False
    is_nonnegative: bool = False


def _product(g: Any, y: Any, a: Any, b: Any) -> Any:
    return (g * 2 * a, None) if a.node is b.node else (g * b, g * a)


def _power(g: Any, y: Any, a: Any, b: Any) -> Any:
    return (
        None if b.literal == 0 else b.eq(0).where(0, g * (b * a.pow(b - 1))),
        g * (a.eq(0) & b.ge(0)).where(0, y * a.log()),
    )


def _extreme(g: Any, a: Any, b: Any, a_loses: Any, b_loses: Any) -> Any:
    """A tie gives each side half. With a NaN neither side loses."""
    share = a.eq(b).where(g * 0.5, g)
    return a_loses.where(0, share), b_loses.where(0, share)


_Row = Elementwise
_SLOPE_OF_ERF = 2 / math.sqrt(math.pi)
_COMPARISONS = dict(eq="==", ne="!=", lt="<", le="<=", gt=">", ge=">=")

ELEMENTWISE = {
    "add": _Row(2, "numbers", lambda g, y, a, b: (g, g), sign="+"),
    "sub": _Row(2, "numbers", lambda g, y, a, b: (g, -g), sign="-"),
    "mul": _Row(2, "numbers", _product, sign="*"),
    "div": _Row(2, "floats", lambda g, y, a, b: (g.over(b), -(g * y).over(b)), sign="/", length=4),
    # These two round as Python's do.
    "floordiv": _Row(2, "numbers", sign="//", in_torch="floor_divide", edge="step"),
    "mod": _Row(
        2, "numbers", lambda g, y, a, b: (g, -(g * a.floordiv(b))), sign="%", in_torch="remainder", edge="step"
    ),
    "pow": _Row(2, "numbers", _power, sign="**", length=8, edge="root", magnifies=True),
    "maximum": _Row(2, "numbers", lambda g, y, a, b: _extreme(g, a, b, a.lt(b), b.lt(a)), edge="kink"),
    "minimum": _Row(2, "numbers", lambda g, y, a, b: _extreme(g, a, b, a.gt(b), b.gt(a)), edge="kink"),
    "neg": _Row(1, "numbers", lambda g, y, x: -g, sign="-"),
    "abs": _Row(1, "numbers", lambda g, y, x: g * x.sign(), edge="kink", is_nonnegative=True),
    "sign": _Row(1, "numbers", edge="step"),
    "floor": _Row(1, "numbers", in_kernels=("floor", None), edge="step"),
    "ceil": _Row(1, "numbers", in_kernels=("ceil", None), edge="step"),
    "round": _Row(1, "numbers", in_kernels=("nearest", "nearest_f64"), length=5, edge="step"),
    "exp2": _Row(
        1, "floats", lambda g, y, x: g * y * math.log(2),
        in_kernels=("exp2", None), length=5, magnifies=True, is_nonnegative=True,
    ),
    "exp": _Row(
        1, "floats", lambda g, y, x: g * y, in_kernels=("exp", None), length=8, magnifies=True, is_nonnegative=True
    ),
    "expm1": _Row(
        1, "floats", lambda g, y, x: g * (y + 1), in_kernels=("expm1", "expm1_f64"), length=18, magnifies=True
    ),
    "log": _Row(1, "floats", lambda g, y, x: g / x, length=20, pole=0, edge="root"),
    "log2": _Row(1, "floats", lambda g, y, x: g / (x * math.log(2)), length=20, pole=0, edge="root"),
    "log1p": _Row(
        1, "floats", lambda g, y, x: g / (x + 1), in_kernels=("log1p", "log1p"), length=30, pole=-1, edge="root"
    ),
    "sqrt": _Row(1, "floats", lambda g, y, x: g / (y * 2), edge="root", is_nonnegative=True),
    "rsqrt": _Row(1, "floats", lambda g, y, x: g * -0.5 * (y * y * y), edge="root", is_nonnegative=True),
    "sin": _Row(1, "floats", lambda g, y, x: g * x.cos(), length=20, magnifies=True),
    "cos": _Row(1, "floats", lambda g, y, x: -(g * x.sin()), length=20, magnifies=True),
    "tanh": _Row(
        1, "floats", lambda g, y, x: g * (1 - y * y),
        in_kernels=("tanh", "tanh_f64"), length=15, magnifies=True,
    ),
    "erf": _Row(
        1, "floats", lambda g, y, x: g * _SLOPE_OF_ERF * (-(x * x)).exp(),
        in_kernels=("erf", None), length=17, magnifies=True,
    ),
    "sigmoid": _Row(
        1, "floats", lambda g, y, x: g * (1 - y) * y,
        in_kernels=("sigmoid", None), length=10, magnifies=True, is_nonnegative=True,
    ),
    **{op: _Row(2, "anything", sign=sign, edge="step") for op, sign in _COMPARISONS.items()},
    "and": _Row(2, "bits", sign="&", in_torch="bitwise_and"),
    "or": _Row(2, "bits", sign="|", in_torch="bitwise_or"),
    "xor": _Row(2, "bits", sign="^", in_torch="bitwise_xor"),
    "lshift": _Row(2, "bits", sign="<<", in_torch="bitwise_left_shift"),
    "rshift": _Row(2, "bits", sign=">>", in_torch="bitwise_right_shift"),
    "not": _Row(1, "bits", sign="~", in_torch="bitwise_not"),
}  # fmt: skip

COMPARISONS = frozenset(_COMPARISONS)
"""Their result is a bool. Any other op's operands and result share one dtype."""


TO_WHOLE = frozenset(["floor", "ceil", "round"])
"""They leave an integer as it is."""


def operators() -> dict[str, str]:
    """The sign of each op that stands between its operands."""
    return {op: row.sign for op, row in ELEMENTWISE.items() if row.operands == 2 and row.sign}


def ops_that(holds: Callable[[Elementwise], object]) -> frozenset[str]:
    return frozenset(op for op, row in ELEMENTWISE.items() if holds(row))
