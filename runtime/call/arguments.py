"""Turns a Python call's arguments into the plain data that a spec binds."""

import difflib
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from topsc.dsl.check.spec import Parameter, Spec, TensorType
from topsc.dsl.ir.dtypes import DType
from topsc.grammar import limits
from topsc.grammar.errors import ShapeError
from topsc.runtime.host.dtypes import DTYPES, TORCH_DTYPES


class ArgumentError(ShapeError, TypeError):
    """An argument that is missing, unknown or of the wrong type."""


def default_of(parameter: Parameter) -> Any:
    return TORCH_DTYPES[parameter.default] if isinstance(parameter.default, DType) else parameter.default


def named(spec: Spec, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every parameter's value, in the spec's order: a tensor, a list of tensors or ints, a dtype, a scalar or None."""
    names = [parameter.name for parameter in spec.parameters]
    if len(args) > len(names):
        raise ArgumentError(f"{spec.name}: takes {len(names)} arguments ({', '.join(names)}), but got {len(args)}")
    given = dict(zip(names, args, strict=False))
    for name, value in kwargs.items():
        if name in given:
            raise ArgumentError(f"{spec.name}: got two values for {name}")
        if name not in names:
            close = difflib.get_close_matches(name, names, 1)
            hint = f"did you mean {close[0]}?" if close else f"its parameters are {', '.join(names)}"
            raise ArgumentError(f"{spec.name}: has no parameter {name}; {hint}")
        given[name] = value
    if missing := [p.name for p in spec.parameters if p.name not in given and not p.has_default]:
        raise ArgumentError(f"{spec.name}: missing {', '.join(missing)}")
    return {p.name: _checked(spec.name, p, given.get(p.name, default_of(p))) for p in spec.parameters}


def plain(spec: Spec, arguments: Mapping[str, Any], number: Callable[[Any], Any] = int) -> dict[str, Any]:
    """The same with types for tensors. Each size and integer passes through `number`."""

    def convert(value: Any) -> Any:
        if isinstance(value, Tensor):
            return TensorType(tuple(map(number, value.shape)), DTYPES[value.dtype])
        if isinstance(value, list):
            return [convert(item) for item in value]
        if isinstance(value, torch.dtype):
            return DTYPES[value]
        return number(value) if isinstance(value, torch.SymInt) else value

    return {name: convert(value) for name, value in arguments.items()}


def common_device(op: str, arguments: Mapping[str, Any]) -> torch.device | None:
    first: tuple[str, torch.device] | None = None
    for parameter, value in arguments.items():
        for index, item in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(item, Tensor) and (first is None or item.device != first[1]):
                name = f"{parameter}[{index}]" if isinstance(value, list) else parameter
                if first is not None:
                    raise ShapeError(f"{op}: {name} is on {item.device}, but {first[0]} is on {first[1]}")
                first = name, item.device
    return first and first[1]


def flat_out(op: str, out: Any) -> list[Tensor]:
    if isinstance(out, Tensor):
        return [out]
    if not isinstance(out, (list, tuple)):
        raise _wrong(op, "out", "a tensor, or a tuple of them for several results", out)
    return [tensor for item in out for tensor in flat_out(op, item)]


def _wrong(op: str, name: str, wanted: str, value: Any) -> ArgumentError:
    got = f"a {value.dtype} tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    return ArgumentError(f"{op}: {name} must be {wanted}, not {'None' if value is None else got}")


def _checked(op: str, parameter: Parameter, value: Any) -> Any:
    name = parameter.name
    if value is None and parameter.has_default and parameter.default is None:
        return None
    is_list = isinstance(value, (list, tuple, range)) or (isinstance(value, (Tensor, np.ndarray)) and value.ndim == 1)
    if is_list and parameter.kind in ("list", "ints") and len(value) > limits.LIST_LENGTH:
        raise ShapeError(f"{op}: {name} has {len(value):,} items, past the limit of {limits.LIST_LENGTH:,}")
    match parameter.kind, value:
        case "tensor", _:
            return _tensor(op, name, value)
        case "list", list() | tuple():
            return [_tensor(op, f"{name}[{index}]", item) for index, item in enumerate(value)]
        case "int", _:
            return _integer(op, name, value)
        case "ints", numbers.Integral() | torch.SymInt() if parameter.takes_one_int:
            return _integer(op, name, value)
        case "ints", Tensor():
            if not value.is_cpu:
                raise ArgumentError(
                    f"{op}: {name} must be on the CPU, since shapes depend on it, not on {value.device}"
                )
            if value.ndim == 1 and value.dtype in DTYPES and DTYPES[value.dtype].is_integer:
                return value.tolist()
        case "ints", list() | tuple() | range() | np.ndarray(ndim=1):
            return [_integer(op, f"{name}[{index}]", item) for index, item in enumerate(value)]
        case "float", numbers.Real() | torch.SymFloat() | torch.SymInt() if not isinstance(value, bool):
            return float(value)
        case "bool", bool() | np.bool_() | torch.SymBool():
            return bool(value)
        case "dtype", torch.dtype():
            return _dtype(op, name, value)
        case "str", str():
            return value
    raise _wrong(op, name, _WANTED[parameter.kind], value)


_WANTED = {
    "list": "a list or tuple of tensors",
    "ints": "a list of ints, or a CPU int tensor of rank 1",
    "float": "a number",
    "bool": "True or False",
    "dtype": "a torch dtype",
    "str": "a string",
}


def _tensor(op: str, name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise _wrong(op, name, "a tensor", value)
    if value.layout != torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise ArgumentError(f"{op}: {name} must be a strided tensor, but is {kind}")
    _dtype(op, name, value.dtype)
    return value


def _dtype(op: str, name: str, dtype: torch.dtype) -> torch.dtype:
    if dtype not in DTYPES:
        raise ArgumentError(f"{op}: {name} is {dtype}, but topsc takes only {' '.join(map(str, DType))}")
    return dtype


def _integer(op: str, name: str, value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise _wrong(op, name, "an int", value)
    if not -(2**63) <= int(value) < 2**63:
        raise ShapeError(f"{op}: {name} does not fit in 64 bits")
    return int(value)
