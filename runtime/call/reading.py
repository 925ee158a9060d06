"""Reads a call's arguments on the hot path, where a loop over the parameters would cost more than the launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from operator import index
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from topsc.dsl.check.spec import Spec
from topsc.grammar.limits import LIST_LENGTH
from topsc.runtime.call import arguments
from topsc.runtime.host import private

Reader = Callable[..., tuple[Hashable, list[Tensor], list[float]]]
"""Takes an op's arguments, and gives a key, the tensors (those of `out` last) and the floats.

Calls with one key, whose tensors have the same fingerprints, pass the same checks. A bad call may raise anything.
"""

_MISSING: Any = object()

# For each kind of parameter: what it adds to the key, to the tensors and to the floats. Types are in the key, since
# True equals 1, but is no int.
_PARTS = {
    "tensor": ("", "{0},", ""),
    "list": ("type({0}), len({0}),", "*sequence({0}),", ""),
    "float": ("type({0}),", "", "{0} if type({0}) is float else as_float({0}),"),
    "ints": ("type({0}), {0} if type({0}) is int else as_ints({0}),", "", ""),
}
_OTHERS = ("type({0}), {0},", "", "")


def reader(spec: Spec, takes_out: bool) -> Reader:
    """A function with the op's own parameters, so that Python does the binding."""
    code = _code(tuple((parameter.kind, parameter.optional) for parameter in spec.parameters), takes_out)
    names = tuple(parameter.name for parameter in spec.parameters)
    function = FunctionType(
        code.replace(co_varnames=(*names, *code.co_varnames[len(names) :])),  # they need not be Python identifiers
        _SCOPE,
        argdefs=tuple(arguments.default_of(p) if p.has_default else _MISSING for p in spec.parameters),
    )
    function.__kwdefaults__ = {"out": None}
    return function


@functools.lru_cache(maxsize=256)
def _code(parameters: tuple[tuple[str, bool], ...], takes_out: bool) -> CodeType:
    header, parts = "", ["", "", ""]
    for place, (kind, is_optional) in enumerate(parameters):
        name = f"p{place}"
        header += f"{name}, "
        parts[0] += f"{name} is None," * is_optional
        for column, template in enumerate(_PARTS.get(kind, _OTHERS)):
            text = template.format(name)
            parts[column] += f"*(() if {name} is None else ({text}))," if text and is_optional else text
    key, tensors, floats = parts
    lines = [f"def read({header}{'*, out' * takes_out}):", f"tensors = [{tensors}]"]
    lines += ["placed = tensors[0].shape if tensors else default_device()"]
    lines += ["if out is not None: tensors += flat_out('', out)"] * takes_out
    lines += [f"return (surroundings(), placed, len(tensors), {key}{'out is None' * takes_out}), tensors, [{floats}]"]
    scope: dict[str, Any] = {}
    exec("\n    ".join(lines), scope)
    return scope["read"].__code__


def _as_float(value: Any) -> float:
    if isinstance(value, (Tensor, str)):
        raise TypeError
    return float(value)


def _sequence(value: Any) -> Any:
    if not isinstance(value, (list, tuple, range)) or len(value) > LIST_LENGTH:
        raise TypeError  # an iterator must not be used up, nor a list read that will be refused
    return value


def _as_ints(value: Any) -> tuple[int, ...]:
    if isinstance(value, Tensor) and value.is_cpu and value.dtype is not torch.bool:
        value = value.tolist()
    if bool in map(type, _sequence(value)):
        raise TypeError
    return tuple(map(index, value))


_SCOPE = {
    "as_float": _as_float,
    "as_ints": _as_ints,
    "default_device": torch.get_default_device,
    "flat_out": arguments.flat_out,
    "sequence": _sequence,
    "surroundings": private.surroundings,
}
