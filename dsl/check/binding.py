"""Checks one call's arguments against an op's parameters, and solves its sizes. It works on numbers alone."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from topsc.dsl.check.signature import Axis, Parameter, Signature, solving_order
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.semantics import hints
from topsc.dsl.semantics.values import count
from topsc.grammar import limits
from topsc.grammar.errors import ShapeError

_EXPECTED = {
    "tensor": "a tensor",
    "list": "a list or tuple of tensors",
    "int": "an int",
    "ints": "a list of ints",
    "float": "a number",
    "bool": "a bool",
    "dtype": "a dtype",
    "str": "a string",
}


@dataclass(frozen=True)
class TensorType:
    """All that binding needs to know of a tensor."""

    shape: tuple[int, ...]
    dtype: DType


def label(name: str, index: int | None) -> str:
    return name if index is None else f"{name}[{index}]"


class Binding:
    """One call's arguments, checked.

    `values` has the number of each symbol. `key` is all that the graph depends on beyond those: ranks, list lengths,
    dtypes, flags, which `B|1` axes broadcast and which entries of an `ints` are negative.
    """

    def __init__(self, op: str, signature: Signature, given: Mapping[str, Any]) -> None:
        self.op, self.signature = op, signature
        self.values: dict[str, Any] = {}
        self.dtypes: dict[str, DType] = {}
        self.ellipsis: tuple[int, ...] | None = None
        self._sources: dict[str, tuple[Parameter, int | None, int | None]] = {}
        self._equations: list[tuple[Axis, int, Parameter, int | None, int]] = []
        self._key: list[Any] = []

        self._refuse_strangers(given)
        self.arguments = {p.name: self._argument(p, given) for p in signature.parameters}
        for parameter, index, tensor in self.tensors():
            self._tensor(parameter, index, tensor)
        self._solve()
        self.key = tuple(self._key)

    def tensors(self) -> Iterator[tuple[Parameter, int | None, TensorType]]:
        for parameter in self.signature.parameters:
            value = self.arguments[parameter.name]
            if parameter.kind == "tensor" and value is not None:
                yield parameter, None, value
            elif parameter.kind == "list" and value is not None:
                yield from ((parameter, index, tensor) for index, tensor in enumerate(value))

    def source(self, name: str) -> str:
        """Where a size's or a dtype's value comes from."""
        parameter, index, axis = self._sources[name]
        return f"{'' if axis is None else f'axis {axis} of '}{label(parameter.name, index)}"

    def provenance(self, names: list[str], said: str = "") -> str:
        """As in "D = 10, from axis 1 of x", for the solved names whose source has not been `said`."""
        solved = [name for name in names if name in self.signature.sizes and name in self._sources]
        solved = [name for name in solved if f"{self.source(name)} has" not in said]
        return "; ".join(f"{name} = {self.values[name]}, from {self.source(name)}" for name in solved)

    def _error(self, message: str) -> ShapeError:
        return ShapeError(f"{self.op}: {message}")

    def _refuse_strangers(self, given: Mapping[str, Any]) -> None:
        names = [parameter.name for parameter in self.signature.parameters]
        for name in sorted(given.keys() - names):
            raise self._error(f"there is no parameter {name}\nhint: {hints.for_keyword(name, names)}")

    def _argument(self, parameter: Parameter, given: Mapping[str, Any]) -> Any:
        name, kind = parameter.name, parameter.kind
        if name not in given and not parameter.has_default:
            raise self._error(f"the argument {name} is missing; it is declared {parameter.type_text}")
        value = given.get(name, parameter.default)
        if value is None and parameter.optional:
            self._key.append(None)
        elif kind in ("list", "ints") and isinstance(value, list | tuple | range):
            if len(value) > limits.LIST_LENGTH:
                raise self._error(f"{name} has {len(value):,} items, past the limit of {limits.LIST_LENGTH:,}")
            value = [self._single(item, "tensor" if kind == "list" else "int", name, i) for i, item in enumerate(value)]
            self._key.append(len(value))
            if kind == "ints":
                self.values.update((self.signature.item_name(name, i), item) for i, item in enumerate(value))
                self._key.append(tuple(i for i, item in enumerate(value) if item < 0))
        else:
            value = self._single(value, "int" if parameter.takes_one_int else kind, name)
            self._key.append(value if kind in ("bool", "dtype", "str") else ...)
            if kind in ("int", "ints", "float"):
                self.values[name] = value
            elif kind == "dtype":
                self.dtypes[name] = value
            if name in self.signature.sizes and value < 0:
                raise self._error(f"{name} is a size, so it must not be negative, but is {value}")
            if name in self.signature.sizes or name in self.signature.dtypes:
                self._sources[name] = parameter, None, None
        return value

    def _single(self, value: Any, kind: str, name: str, index: int | None = None) -> Any:
        if type(value) is {"tensor": TensorType, "bool": bool, "dtype": DType, "str": str, "float": float}.get(kind):
            return value
        if kind in ("int", "float") and not isinstance(value, bool):
            if isinstance(value, numbers.Integral) and not -limits.INTEGER <= int(value) < limits.INTEGER:
                raise self._error(f"{label(name, index)} does not fit in 64 bits")
            if isinstance(value, numbers.Integral if kind == "int" else numbers.Real):
                return int(value) if kind == "int" else float(value)  # type: ignore[call-overload]
        actual = "a tensor" if isinstance(value, TensorType) else "None" if value is None else type(value).__name__
        shown = f" {value!r}" if isinstance(value, int | float | str) else ""
        raise self._error(f"{label(name, index)} must be {_EXPECTED[kind]}, but got {actual}{shown}")

    def _tensor(self, parameter: Parameter, index: int | None, tensor: TensorType) -> None:
        shape, pattern = tensor.shape, parameter.pattern
        self._key += (len(shape), tensor.dtype)
        if len(shape) > limits.RANK:
            raise self._error(f"{label(parameter.name, index)} has rank {len(shape)}, past the limit of {limits.RANK}")
        wanted, why = parameter.dtype, ""
        if isinstance(wanted, str):
            self._sources.setdefault(wanted, (parameter, index, None))
            why = f" ({wanted}, from {self.source(wanted)})"
            wanted = self.dtypes.setdefault(wanted, tensor.dtype)
        if wanted is not None and tensor.dtype is not wanted:
            raise self._error(f"{label(parameter.name, index)} must have dtype {wanted}{why}, but has {tensor.dtype}")
        if pattern and not pattern.fits(len(shape)):
            expected = "at least " * (pattern.ellipsis is not None) + count(len(pattern.axes), "axis", "axes")
            raise self._mismatch(parameter, index, f"must have {expected}, but has rank {len(shape)}")
        is_first = self.ellipsis is None
        if pattern and pattern.ellipsis is not None:
            self._ellipsis(
                parameter, index, pattern.ellipsis, shape[pattern.ellipsis :][: len(shape) - len(pattern.axes)]
            )
        declared = pattern.spread(len(shape)) if pattern else [None] * len(shape)
        for i, (axis, extent) in enumerate(zip(declared, shape, strict=True)):
            if axis and axis.size is not None:
                self._equations.append((axis, extent, parameter, index, i))
            elif axis or not pattern or is_first:
                self.values[self.signature.axis_name(parameter.name, index, i)] = extent

    def _mismatch(self, parameter: Parameter, index: int | None, fault: str, axis: int | None = None) -> ShapeError:
        value, name = self.arguments[parameter.name], label(parameter.name, index)
        shape = list((value if index is None else value[index]).shape)
        subject = name if axis is None else f"axis {axis} of {name}"
        return self._error(
            f"{subject} {fault}\n    {parameter.name} is declared {parameter.type_text}, and {name} is {shape}"
        )

    def _ellipsis(self, parameter: Parameter, index: int | None, start: int, axes: tuple[int, ...]) -> None:
        if self.ellipsis is None:
            self.ellipsis, self._sources["..."] = tuple(axes), (parameter, index, None)
        origin = f"... is {list(self.ellipsis)}, from {self.source('...')}"
        if len(axes) != len(self.ellipsis):
            raise self._mismatch(parameter, index, f"has {list(axes)} for its ..., but {origin}")
        for i, (actual, expected) in enumerate(zip(axes, self.ellipsis, strict=True)):
            if actual != expected:
                raise self._mismatch(parameter, index, f"must be {expected}, but is {actual} ({origin})", start + i)

    def _solve(self) -> None:
        values, equations = self.values, self._equations
        for position, name in solving_order([equation[0] for equation in equations], self._sources):
            axis, actual, parameter, index, i = equations[position]
            if axis.or_one and actual == 1:
                wider = (other for other in equations if other[0].size == axis.size and other[1] != 1)
                axis, actual, parameter, index, i = next(wider, equations[position])
            slope, rest = (part.evaluate(values) for part in axis.linear[name])
            solution, remainder = divmod(actual - rest, slope) if slope else (0, actual - rest)
            if remainder or solution < 0:
                others = self.provenance(sorted(axis.names - {name}))
                need = f"a multiple of {slope}" if slope and not rest else f"{slope}*{name} + {rest} for a size {name}"
                fault = f"is {axis.text}, so it must be {need}, but is {actual}" + (f" ({others})" if others else "")
                raise self._mismatch(parameter, index, fault, i)
            values[name], self._sources[name] = solution, (parameter, index, i)
        for axis, actual, parameter, index, i in equations:
            assert axis.size is not None
            if missing := sorted(name for name in axis.names if name not in values):
                fault = f"is {axis.text}, and no argument of this call determines {' and '.join(missing)}"
                raise self._mismatch(parameter, index, fault, i)
            expected = axis.size.evaluate(values)
            if axis.or_one:
                self._key.append(actual == expected)
            if actual != expected and not (axis.or_one and actual == 1):
                origin = self.provenance(sorted(axis.names))
                fault = f"must be {expected}{' or 1' * axis.or_one}, but is {actual}"
                raise self._mismatch(parameter, index, fault + (f" ({origin})" if origin else ""), i)
