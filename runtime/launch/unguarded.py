"""Works out sizes and floats from symbolic sizes with no guard on them, for a graph whose guards nothing will check."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from topsc.dsl.symbolic import host_floats
from topsc.dsl.symbolic.host_floats import Formula, Number
from topsc.dsl.symbolic.sizes import Atom, Opaque, Size, Values
from topsc.runtime.host.backends import BackendError

_EXTREMES = {"min": torch.sym_min, "max": torch.sym_max}
_OF_FLOATS: dict[str, Any] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "pow": operator.pow,
    "sqrt": lambda a: a**0.5,
    "rsqrt": lambda a: a**-0.5,
}


class Unguarded(dict[Atom, int]):
    """As the memo of `Size.evaluate`, it answers for `min` and `max`, where Python's own would compare."""

    def __init__(self, values: Values) -> None:
        self.given = values

    def get(self, factor: Atom, default: Any = None) -> Any:
        if factor not in self and isinstance(factor, Opaque) and factor.op in _EXTREMES:
            self[factor] = functools.reduce(_EXTREMES[factor.op], map(self.size, factor.args))
        return super().get(factor, default)

    def size(self, size: Size) -> Any:
        return size.evaluate(self.given, self)

    def number(self, number: Number) -> Any:
        if isinstance(number, Size):
            return self.size(number)
        if not isinstance(number, Formula):
            return host_floats.evaluate(number, self.given)
        args = [self.number(arg) for arg in number.args]
        if not any(isinstance(arg, torch.SymInt | torch.SymFloat) for arg in args):
            return host_floats.evaluate(Formula(number.op, tuple(args)), {})
        if number.op not in _OF_FLOATS:
            raise BackendError(f"{number.op}() of a size cannot be exported while that size is dynamic")
        return _OF_FLOATS[number.op](*map(torch.sym_float, args))
