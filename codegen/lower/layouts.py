"""How a graph's inputs lie in memory, and how its outputs will: dense in some order of axes, or as views."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from topsc.codegen.lower.buffers import Buffer, Placement, View, stride_name
from topsc.codegen.lower.indices import ORIGIN, Var, flatten, index_of
from topsc.codegen.lower.lowering import Lowering, MustStore
from topsc.codegen.lower.ranges import reshape_groups
from topsc.codegen.lower.scalars import Load
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import (
    Custom,
    Graph,
    Input,
    Map,
    Node,
    Output,
    Permute,
    Reshape,
    Rising,
    Scan,
    Search,
    SegmentSum,
    Take,
    TopK,
    topological,
)
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import ONE, ZERO, Shape, product, symbol
from topsc.grammar.errors import ShapeError

Order = tuple[int, ...]
"""Axes from the outermost in memory to the innermost."""


def dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    strides, step = [ONE] * len(shape), ONE
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def given_layout(name: str, shape: Shape, dtype: DType, facts: Facts) -> tuple[Buffer, Order]:
    """A caller's tensor. A stride that follows from the sizes is written in them, so that merges can be proved."""
    logical = tuple(range(len(shape)))
    actual = [symbol(stride_name(name, axis)) for axis in logical]
    if facts.general:
        return Buffer(name, dtype, shape, tuple(actual), given=True), logical
    if any(facts.peek(extent) == 0 for extent in shape) and facts.equal(product(shape), 0):
        return Buffer(name, dtype, shape, dense_strides(shape, logical), given=True), logical
    order = _stride_order([facts.peek(extent) for extent in shape], [facts.peek(stride) for stride in actual])
    strides, expected, placed = list(actual), ONE, []
    for axis in reversed(order):
        # The stride of an axis of size 1 is arbitrary, and must not make a new plan.
        if facts.equal((actual[axis] - expected) * (shape[axis] - 1), 0):
            strides[axis] = expected
        elif facts.equal(actual[axis], 0):
            strides[axis] = ZERO
            continue
        expected = strides[axis] * shape[axis]
        placed.append(axis)
    for inner, outer in pairwise(placed):
        if strides[outer] == actual[outer]:
            facts.at_most(strides[inner], strides[outer])
    return Buffer(name, dtype, shape, tuple(strides), given=True), order


def _stride_order(extents: list[int], strides: list[int]) -> Order:
    """Axes by falling stride. One of size 1 or stride 0 says nothing, and stays beside its neighbour."""
    rank = len(extents)
    order = sorted((a for a in range(rank) if extents[a] > 1 and strides[a]), key=lambda axis: -strides[axis])
    if order == sorted(order):
        return tuple(range(rank))
    for axis in reversed(range(rank)):
        if axis not in order:
            later = [other for other in range(axis + 1, rank) if other in order]
            before = order.index(later[0]) if later else order.index(max(order)) + 1
            order.insert(before if axis else 0, axis)
    return tuple(order)


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def sources_of_channels(node: Node) -> list[Input]:
    """The inputs of the same rank whose axis 1 becomes axis 1 of `node`."""
    axes: dict[Node, set[int]] = {node: {1}}
    sources = []
    for current in reversed(topological([node])):
        if not (mine := axes.get(current)):
            continue
        if isinstance(current, Input) and 1 in mine and len(current.shape) == len(node.shape):
            sources.append(current)
        for operand in current.operands[:1] if isinstance(current, Take | SegmentSum | Custom) else current.operands:
            if isinstance(current, Permute):
                theirs = {current.axes[axis] for axis in mine}
            elif isinstance(current, Reshape):
                groups = reshape_groups(current.shape, operand.shape)
                theirs = {axis for new, old in groups if mine.intersection(new) for axis in old}
            else:
                theirs = {axis for axis in mine if operand.shape[axis] != 1}
            axes.setdefault(operand, set()).update(theirs)
    return sources


@dataclass(frozen=True)
class _Ends:
    """Where the search for a view stops: at a result, and at arithmetic, which no view can hold."""

    result: Node | None

    def __contains__(self, node: object) -> bool:
        is_worked_out = isinstance(node, Map) and node.op not in ("detach", "promote", "cast")
        return node is self.result or is_worked_out or isinstance(node, Scan | TopK | Search | SegmentSum | Rising)


class _Placer:
    def __init__(self, graph: Graph, facts: Facts) -> None:
        self.graph, self.facts = graph, facts
        self.buffers: dict[Node, Buffer] = {}
        self.orders: dict[str, Order] = {}
        for node in graph.inputs:
            self.buffers[node], self.orders[node.name] = given_layout(node.name, node.shape, node.dtype, facts)
        self.has_channels_last = any(len(o) in (4, 5) and o == channels_last(len(o)) for o in self.orders.values())
        self.written: dict[Node, Buffer] = {}
        self.lowerings: dict[Node | None, Lowering] = {}

    def order(self, output: Output) -> Order:
        rank = len(output.node.shape)
        if output.order is not None:
            return output.order
        if output.like is not None:
            return self.orders[output.like]
        if self.has_channels_last and rank in (4, 5):
            # An input with one channel or one pixel is in both orders at once.
            sources = [
                self.orders[node.name] == channels_last(rank)
                for node in sources_of_channels(output.node)
                if not self.facts.at_most(node.shape[1], 1)
                and not self.facts.at_most(product(node.shape[2:]), 1)
                and self.buffers[node].strides[1] != 0
            ]
            if sources and all(sources):
                return channels_last(rank)
        return tuple(range(rank))

    def dense(self, output: Output) -> Buffer:
        node = output.node
        buffer = Buffer(output.name, node.dtype, node.shape, dense_strides(node.shape, self.order(output)))
        self.written.setdefault(node, buffer)
        return buffer

    def view(self, node: Node, result: Node | None = None) -> View | None:
        """A node is a view exactly when it lowers to one bare load, whose address rises evenly along each axis.

        It may be a view of an input, or of `result`.
        """
        if isinstance(node, Map) and node.op != "detach" and node is not result:
            return None
        if result not in self.lowerings:
            self.lowerings[result] = Lowering(self.facts, _Ends(result), {})
        lowering = self.lowerings[result]
        axes = [Var(f"i{axis}", extent) for axis, extent in enumerate(node.shape)]
        try:
            value = lowering.lower(node, tuple(ORIGIN if var.extent == 1 else index_of(var) for var in axes))
        except MustStore:
            return None
        if not isinstance(value, Load) or value.predicate:
            return None
        source = value.tensor
        if source is result:
            base = self.written[source]
        elif isinstance(source, Input) and source.name in self.graph.viewable:
            base = self.buffers[source]
        else:
            return None
        address = flatten(value.place, base.strides)
        strides = tuple(ONE if var.extent == 1 else address.step(var) for var in axes)
        if base.dtype is node.dtype and address.is_affine and all(self.facts.at_most(0, step) for step in strides):
            return View(base, node.shape, strides, address.offset)
        return None

    def demanded_view(self, output: Output) -> View:
        for result in (None, *self.written):
            if (view := self.view(output.node, result)) is not None:
                return view
        origin = self.graph.origins.get(output.node)
        where = f" ({origin.span})" if origin and origin.span else ""
        raise ShapeError(
            f"{self.graph.name}: view({output.name}){where} is not a strided view of an input or of another result "
            "at these strides\nhint: return it without view() to get a dense copy"
        )


def place(graph: Graph, facts: Facts, out: frozenset[str] = frozenset()) -> Placement:
    """The buffers and views of a graph's inputs and outputs. `out` names those given."""
    placer = _Placer(graph, facts)
    buffers: dict[str | None, Buffer] = {buffer.name: buffer for buffer in placer.buffers.values()}
    results: dict[str, Buffer | View] = {}
    for output in graph.outputs:
        node = output.node
        if output.name in out:
            results[output.name] = given_layout(output.name, node.shape, node.dtype, facts)[0]
        elif output.alias == "into":
            results[output.name] = buffers[output.like]
        elif output.alias == "may":
            results[output.name] = placer.view(node) or placer.written.get(node) or placer.dense(output)
        elif output.alias == "never":
            results[output.name] = placer.dense(output)
    return Placement(
        tuple(placer.buffers[node] for node in graph.inputs),
        tuple(results.get(output.name) or placer.demanded_view(output) for output in graph.outputs),
    )
