"""Reads the `NAME=VALUE` words of a command line, by what each name is in an op."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from topsc.cli.errors import UsageError
from topsc.dsl.check.examples import DTYPES
from topsc.dsl.check.spec import Parameter, Spec, TensorType
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.semantics.promotion import DTYPE_NAMES
from topsc.export.variants import ranks
from topsc.grammar.errors import ShapeError

ELLIPSIS = "..."
_BOOLS = {"true": True, "false": False, "1": True, "0": False}


def names(spec: Spec) -> list[str]:
    """What can be given a value."""
    signature = spec.definition.signature
    every = [*signature.sizes, *[ELLIPSIS] * signature.has_ellipsis, *signature.dtypes]
    return list(dict.fromkeys([*every, *(parameter.name for parameter in spec.parameters)]))


def dtype_of(text: str, what: str = "--dtype") -> DType:
    dtype = DTYPE_NAMES.get(text.removeprefix("torch.").replace("fp", "f", 1))
    if dtype is None:
        raise UsageError(f"{what} must be one of {' '.join(map(str, DType))}, not {text!r}")
    return dtype


def arguments(
    spec: Spec, words: Mapping[str, str], dtype: DType, large: bool, known: Mapping[str, Any] = MappingProxyType({})
) -> dict[str, Any]:
    """Valid arguments as plain data, with these words, those `known` already, and typical ones for the rest."""
    parameters = {parameter.name: parameter for parameter in spec.parameters}
    given: dict[str, Any] = {}
    dtypes: dict[str, DType] = {}
    for name, text in words.items():
        parameter = parameters.get(name)
        if parameter and parameter.optional and text.lower() == "none":
            given[name] = None
        elif parameter and parameter.kind in ("tensor", "list"):
            chosen, shapes = tensor_word(parameter, text)
            if chosen:
                dtypes[name] = chosen
            if parameter.kind == "list" and isinstance(shapes, list):
                given[name] = [TensorType(tuple(shape), chosen or dtype) for shape in shapes]
            elif shapes is not None:
                given[name] = shapes
        else:
            kind = parameter.kind if parameter else "dtype" if name in spec.definition.signature.dtypes else "size"
            given[name] = _value(name, kind, text)
    for name, chosen in dtypes.items():
        if isinstance(variable := parameters[name].dtype, str):
            given.setdefault(variable, chosen)
    for name, value in known.items():
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, TensorType) and isinstance(variable := parameters[name].dtype, str):
            given.setdefault(variable, first.dtype)
        given[name] = 0 if value == [] and parameters[name].kind == "list" else value
    stated = given.get(ELLIPSIS)
    _add_implied_sizes(spec, given)
    try:
        found = spec.example_arguments(given | {DTYPES: dtypes}, dtype, large)
        found |= {name: _retyped(found[name], chosen) for name, chosen in dtypes.items()}
        values = spec.bind(found).values
    except ShapeError as error:
        if not (words or known):
            raise ShapeError(f"{error}\nhint: found no valid sizes for {spec.name}; give them as NAME=VALUE") from None
        raise UsageError(str(error)) from None
    for name in spec.definition.signature.sizes:
        if name in words and given[name] is not None and values.get(name, given[name]) != given[name]:
            raise UsageError(f"{spec.name}: {name} is given as {given[name]}, but the shapes make it {values[name]}")
    if known and stated is not None and (axes := ranks.ellipsis(spec, found)) and list(axes[1]) != stated:
        raise UsageError(f"{spec.name}: ... is given as {stated}, but the shapes make it {list(axes[1])}")
    return found


def tensor_word(parameter: Parameter, text: str) -> tuple[DType | None, Any]:
    """The dtype and the shape, if the text has them. For a shape, a list has its length or its items' shapes."""
    prefix, rest = re.fullmatch(r"([a-z][\w.]*)?(.*)", text, re.S).groups()  # type: ignore[union-attr]
    dtype = dtype_of(prefix, f"the dtype of {parameter.name}") if prefix else None
    if prefix and not rest:
        return dtype, None
    if parameter.kind == "tensor":
        return dtype, _shape(parameter.name, rest)
    if rest.isdecimal() and len(rest) < 19:
        return dtype, int(rest)
    return dtype, [_shape(parameter.name, item) for item in rest.strip("[]").split(",") if item]


def _value(name: str, kind: str, text: str) -> Any:
    try:
        if name == ELLIPSIS:
            return _shape(name, text)
        if kind == "ints":
            return [int(item) for item in _items(text)] if "," in text or not text[-1:].isdigit() else int(text)
        if kind in ("size", "int"):
            return int(text)
        if kind == "float":
            return float(text)
        if kind == "bool":
            return _BOOLS[text.lower()]
    except (ValueError, KeyError):
        wanted = {"ints": f"ints, as in {name}=3,2,4", "float": "a number", "bool": "true or false"}.get(kind, "an int")
        raise UsageError(f"{name} must be {wanted}, not {text!r}") from None
    return dtype_of(text, name) if kind == "dtype" else text


def _items(text: str) -> list[str]:
    return [item for item in re.split(r"[,x\s]+", text.strip("[]() ")) if item]


def _shape(name: str, text: str) -> list[int]:
    if not all(item.isdecimal() and len(item) < 19 for item in _items(text)):
        raise UsageError(f"{name} must be a shape, as in {name}=2x3, not {text!r}")
    return [int(item) for item in _items(text)]


def _add_implied_sizes(spec: Spec, given: dict[str, Any]) -> None:
    """A shape that is given settles the sizes in its declaration, so that the other tensors are made to fit."""
    equations = []
    for parameter in spec.parameters:
        value, pattern = given.get(parameter.name), parameter.pattern
        value = list(value.shape) if isinstance(value, TensorType) else value
        if pattern is None or not isinstance(value, list):
            continue
        for shape in [value] if parameter.kind == "tensor" else [item.shape for item in value]:
            if pattern.fits(len(shape)):
                axes = list(zip(pattern.spread(len(shape)), shape, strict=True))
                equations += [(axis, n) for axis, n in axes if axis and not (axis.or_one and n == 1)]
                if pattern.ellipsis is not None:
                    given.setdefault(ELLIPSIS, [n for axis, n in axes if axis is None])
    for _ in equations:
        for axis, extent in equations:
            unknown = [name for name in axis.names if given.get(name) is None]
            if len(unknown) == 1 and unknown[0] in axis.linear:
                slope, rest = (part.evaluate(given) for part in axis.linear[unknown[0]])
                if slope and (extent - rest) // slope >= 0:
                    given[unknown[0]] = (extent - rest) // slope
        equations = [equation for equation in equations if any(given.get(name) is None for name in equation[0].names)]


def _retyped(value: Any, dtype: DType) -> Any:
    return [replace(item, dtype=dtype) for item in value] if isinstance(value, list) else replace(value, dtype=dtype)
