"""Tells whether two instances of an op do the same work, so that one set of kernels can serve both.

Nodes are compared as runs of elements in row-major order. A reshape is then nothing, and an axis is the interval
between the count of elements outside it and that count with it, so neighbouring axes that act together are one.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from topsc.dsl.check.spec import Instance
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import (
    Broadcast,
    Concat,
    Input,
    Map,
    Node,
    Pad,
    Permute,
    Put,
    Reduce,
    Reshape,
    Rising,
    Scan,
    Scatter,
    Search,
    SegmentSum,
    Slice,
    Take,
    TopK,
)
from topsc.dsl.semantics.values import RealRelation
from topsc.dsl.symbolic.facts import Relation
from topsc.dsl.symbolic.host_floats import Formula
from topsc.dsl.symbolic.sizes import Shape, Size, Symbol, product

FLOATS = (DType.bf16, DType.f16, DType.f32)
"""The dtypes whose values are all carried in f32. They differ only where a value is stored or cast."""


class Structure:
    """Descriptions that one object gives can be compared with `==`."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def describe(
        self, instance: Instance, sizes: Mapping[Symbol, Size] | None = None, rounding: DType | None = None
    ) -> object:
        """All but the results' shapes, layouts and dtypes. `sizes` are put in, and casts to bf16 go to `rounding`."""
        reader = _Reader(sizes or {}, rounding)
        known: dict[Node, int] = {}
        for node in instance.graph.nodes():
            operands = tuple(known[operand] for operand in node.operands)
            work = reader.work(node)
            known[node] = operands[0] if work is None else self._number((work, operands))
        return (
            [
                (known[output.node], output.alias, output.like if output.alias == "into" else None)
                for output in instance.graph.outputs
            ],
            [(item.kind, item.outputs, reader.plain(item.numbers)) for item in instance.results.items],
            reader.tests(instance.guards),
            reader.tests(condition.relation for condition in instance.conditions),
        )

    def _number(self, description: Hashable) -> int:
        return self._numbers.setdefault(description, len(self._numbers))


class _Reader:
    def __init__(self, sizes: Mapping[Symbol, Size], rounding: DType | None) -> None:
        self.sizes, self.rounding = sizes, rounding

    def plain(self, value: Any) -> Any:
        match value:
            case Size():
                return value.substitute(self.sizes) if self.sizes else value
            case tuple():
                return tuple(map(self.plain, value))
            case Formula(op, args):
                return op, self.plain(args)
            case DType():
                return DType.f32 if value in FLOATS else value
            case float():
                return repr(value)
        return value

    def tests(self, tests: Iterable[Relation | RealRelation]) -> set[Hashable]:
        found: set[Hashable] = set()
        for test in tests:
            left, right = self.plain((test.left, test.right))
            if isinstance(test, RealRelation):
                found.add((test.op, left, right, test.negated))
            elif not (relation := Relation(test.op, left, right)).decided():
                found.add(relation)
        return found

    def runs(self, shape: Shape, axes: Iterable[int]) -> tuple[tuple[Size, Size], ...]:
        runs: list[tuple[Size, Size]] = []
        for axis in axes:
            start, end = self.plain((product(shape[:axis]), product(shape[: axis + 1])))
            if start != end:
                runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, end))
        return tuple(runs)

    def work(self, node: Node) -> Hashable | None:
        """What the node does to its operands; None if it leaves the run of elements as it is."""
        head = type(node), self.plain(node.dtype), self.plain(product(node.shape))
        match node:
            case Input(name):
                return head, name
            case Reshape():
                return None
            case Broadcast(x, shape):
                runs = self.runs(shape, (axis for axis, extent in enumerate(x.shape) if extent != shape[axis]))
                return (head, runs) if runs else None
            case Permute(x, axes):
                return (head, runs) if len(runs := self.runs(x.shape, axes)) > 1 else None
            case Reduce(op, x, axes):
                return head, op, self.runs(x.shape, axes)
            case Slice() | Pad() | Concat() | Take() | Scatter() | Put() | Scan() | TopK() | SegmentSum():
                along = (product(node.shape[: node.axis]), *(each.shape[node.axis] for each in (node, *node.operands)))
                return head, self.plain(along), self.plain(tuple(f for f in node.fields if isinstance(f, Size | bool)))
            case Search(rows, x, right):
                return head, self.plain((rows.shape[-1], x.shape[-1])), right
            case Rising(x, end):
                return head, self.plain((x.shape[-1], end))
            case Map("cast" | "promote" as op, (x,), dtype) if dtype in FLOATS:
                rounded = (self.rounding or dtype) if dtype is DType.bf16 else dtype
                if op == "cast" and rounded is not DType.f32:
                    return head, rounded
                return None if x.dtype in FLOATS else (head, "to float")
            case Map(op):
                return head, op
        return head, self.plain(node.fields)
