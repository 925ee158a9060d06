"""The bytes that a pass moves, beside two counts made from its graph alone: the floor, and running it op by op."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from topsc.codegen.lower.buffers import Buffer
from topsc.dsl.ir.graph import (
    Broadcast,
    Constant,
    Graph,
    Input,
    Map,
    Node,
    Output,
    Permute,
    Reshape,
    Rising,
    Slice,
    Take,
    topological,
)
from topsc.dsl.ir.rebuilding import values_only
from topsc.dsl.symbolic.sizes import Values
from topsc.dsl.transforms.changes import changes
from topsc.reports.dependence import TooIntricate, Tracer

if TYPE_CHECKING:
    from topsc.reports.inspection import Inspection, Pass

_MOST_MARKS = 1 << 26


@dataclass(frozen=True)
class Traffic:
    launches: int
    bytes_read: int
    bytes_written: int
    floor_bytes: int
    eager_bytes: int
    eager_launches: int


def of_passes(found: Inspection) -> dict[str, Traffic]:
    """By the name of the pass."""
    written = found.written
    statistics = {output.name for output in found.forward_pass.graph.outputs[len(written.outputs) :]}
    passes = {"forward": (found.forward_pass, found.forward), "backward": (found.backward_pass, found.backward)}
    traffic = {}
    for name, (each, launches) in passes.items():
        if each is not None:
            stored = [output for output in _stored(each) if output.name not in statistics]
            graph = written if name == "forward" else each.graph
            names = {output.name for output in stored}
            graph = values_only(graph)
            stores, indices = _updates(values_only(each.graph))
            results = [output.node for output in graph.outputs if output.name in names]
            traffic[name] = Traffic(
                len(launches),
                sum(launch.bytes_read for launch in launches),
                sum(launch.bytes_written for launch in launches),
                floor([*(output.node for output in stored), *stores], each.values, statistics, indices),
                *op_by_op(graph, [*results, *stores], each.values),
            )
    return traffic


def _stored(each: Pass) -> list[Output]:
    """Views cost nothing, and equal gradients are written once."""
    stored: dict[Buffer, Output] = {}
    for output, result in zip(each.graph.outputs, each.plan.results, strict=True):
        if isinstance(result, Buffer) and result not in each.plan.inputs:
            stored.setdefault(result, output)
    return list(stored.values())


def _updates(graph: Graph) -> tuple[list[Node], list[Node]]:
    """The values that are written in place, and the indices that say where."""
    found = [each for x, output in graph.updates.items() for each in changes(output.node, x, lambda a, b: False)]
    operands = [each.value.operands if each.is_indexed else (each.value,) for each in found]
    return [each[0] for each in operands], [index for each in operands for index in each[1:]]


def elements(node: Node, values: Values) -> int:
    return math.prod(extent.evaluate(values) for extent in node.shape)


def floor(results: list[Node], values: Values, statistics: Container[str] = (), indices: Sequence[Node] = ()) -> int:
    """Each element that the results depend on is read once, and each of theirs written once. Statistics are extra."""
    tracer = Tracer(values, bool, _MOST_MARKS)
    inputs = [
        node for node in topological([*results, *indices]) if isinstance(node, Input) and node.name not in statistics
    ]
    try:
        needed = tracer.backward(
            [(node, tracer.uniform(node, True)) for node in (*results, *indices)], few_lookups=True
        )
    except TooIntricate:
        needed = {node: tracer.uniform(node, True) for node in inputs}
    read = sum(
        elements(node, values) * int(needed[node].sum()) // needed[node].size * node.dtype.itemsize
        for node in inputs
        if node in needed
    )
    return read + sum(elements(node, values) * node.dtype.itemsize for node in results)


def op_by_op(graph: Graph, results: list[Node], values: Values) -> tuple[int, int]:
    """The bytes and launches when each primitive reads its operands and stores its value.

    Views are free. So is a value of a backward pass that no cotangent reaches, which autograd would have kept.
    """
    held: dict[Node, int] = {}  # the distinct bytes behind each value
    computed: set[Node] = {node for node in graph.inputs if node.name in graph.viewable}
    fresh: set[Node] = set()
    moved = launches = 0
    for node in topological(results):
        size = elements(node, values) * node.dtype.itemsize
        is_view = isinstance(node, Reshape | Permute | Slice | Broadcast | Rising)
        is_view |= isinstance(node, Map) and node.op in ("promote", "detach")
        if is_view:
            held[node] = min(size, held[node.operands[0]])
        else:
            held[node] = size * (not isinstance(node, Constant) and any(held[x] for x in node.operands))
            held[node] = size if isinstance(node, Input) else held[node]
        if computed.isdisjoint(node.operands):
            continue
        computed.add(node)
        if isinstance(node, Reshape) and node.x in fresh:
            fresh.add(node)
        if not is_view and size:
            read = {operand: held[operand] for operand in node.operands}
            if isinstance(node, Take):
                read[node.x] = min(read[node.x], size)
            moved, launches = moved + size + sum(read.values()), launches + 1
            fresh.add(node)
    for node in results:
        if node not in fresh and (size := elements(node, values) * node.dtype.itemsize):
            moved, launches = moved + held[node] + size, launches + 1
    return moved, launches
