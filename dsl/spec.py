"""An op as its callers see it: parameters, and a graph for each kind of call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from topsc.dsl.dtypes import DType
from topsc.dsl.facts import Relation
from topsc.dsl.graph import Graph
from topsc.dsl.reals import Number
from topsc.dsl.sizes import Size, Values
from topsc.grammar.source import Span


@dataclass(frozen=True)
class TensorType:
    """All that binding needs to know of a tensor."""

    shape: tuple[int, ...]
    dtype: DType


@dataclass(frozen=True)
class Parameter:
    """`default` is plain data. `shape` (its axes as text) and `dtype` (a DType, or a name such as "T") are as declared."""

    name: str
    kind: Literal["tensor", "list", "int", "ints", "float", "bool", "dtype", "str"]
    has_default: bool = False
    default: Any = None
    shape: tuple[str, ...] | None = None
    dtype: DType | str | None = None


@dataclass(frozen=True)
class InputSource:
    """Where a graph input comes from: a parameter, or item `index` of it. With no parameter it is the 0-d i64 seed."""

    parameter: str | None
    index: int | None = None


@dataclass(frozen=True)
class Result:
    """One returned item: "tensor" is `outputs[0]`, "list" is `outputs`, "ints" is `numbers`, "number" is `numbers[0]`."""

    kind: Literal["tensor", "list", "ints", "number"]
    outputs: tuple[int, ...] = ()
    numbers: tuple[Number, ...] = ()


@dataclass(frozen=True)
class Results:
    """What an op returns: a tuple of `items` if `is_tuple`, else its one item."""

    items: tuple[Result, ...]
    is_tuple: bool


class Instance:
    graph: Graph
    sources: tuple[InputSource, ...]
    results: Results
    conditions: tuple[Any, ...]  # each has .relation (a Relation) and .text
    guards: tuple[Relation, ...]


@dataclass(frozen=True)
class Call:
    instance: Instance
    values: Values


class Spec:
    name: str
    doc: str
    span: Span
    parameters: tuple[Parameter, ...]
    signature: str
    conditions: tuple[str, ...]

    def bind(self, arguments: Mapping[str, Any]) -> Call:
        raise NotImplementedError

    def example_arguments(
        self, sizes: Mapping[str, Any], dtype: DType = DType.f32, large: bool = False
    ) -> dict[str, Any]:
        raise NotImplementedError
