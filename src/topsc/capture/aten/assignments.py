"""What a tensor holds after a write through a view of it, and the rules of the ops that do nothing but write."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from topsc.capture.aten import terms
from topsc.capture.aten.extents import is_equal
from topsc.capture.aten.rules import rule
from topsc.capture.aten.terms import FLOAT8, Inexpressible, Leaf, Term, cast


def assigned(view: Term, value: Term) -> tuple[Leaf, Term]:
    """The tensor beneath the view, and its value once the view has been given this one."""
    match view:
        case Leaf():
            return view, value
        case terms.Reshape(operands=(x,)):
            return assigned(x, terms.reshape(value, x.shape))
        case terms.Permute(operands=(x,), axes=axes):
            return assigned(x, terms.permute(value, [axes.index(axis) for axis in range(len(axes))]))
        case terms.Slice(operands=(x,), axis=axis, start=start, step=1):
            if is_equal(view.shape[axis], x.shape[axis]):
                return assigned(x, value)
            return assigned(x, terms.Splice(x.shape, x.dtype, (x, value), axis, start))
    raise Inexpressible("it writes through a view that is not one block of its tensor")


@rule("copy fill.Tensor")
def copy(out: Tensor, x: Term, source: Any, non_blocking: bool = False) -> Term:
    if not isinstance(source, Term) or {x.dtype, source.dtype} & set(FLOAT8):
        raise Inexpressible("it copies a number, or 8-bit floats")
    return terms.expand(cast(source, x.dtype), x.shape)
