"""Divides an op's inputs and results into regions, and finds which input regions each result region is made from.

Two elements of a result share a region if they come through the same parts of the same concats and pads. Two of an
input do if they go through the same slices to the same regions.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from topsc.dsl.ir.graph import Graph, Node, Reduce, Slice
from topsc.dsl.symbolic.sizes import Values
from topsc.reports.dependence import Marks, TooIntricate, Tracer

MOST_TENSORS = 24
MOST_REGIONS = 64
_MOST_MARKS = 1 << 21


@dataclass(frozen=True, eq=False)
class Divided:
    """A tensor. `cells` has each element's region, as a place in `regions`, and size 1 where that does not vary."""

    name: str
    type: str
    shape: tuple[int, ...]
    cells: Marks
    regions: tuple[str, ...]


@dataclass(frozen=True)
class Flow:
    """A link goes from an input region to a result region. Each side's regions are numbered through its tensors.

    Those in `reduced` go only by way of a reduction.
    """

    inputs: tuple[Divided, ...]
    results: tuple[Divided, ...]
    links: tuple[tuple[int, int], ...]
    reduced: frozenset[tuple[int, int]]


def flow(graph: Graph, values: Values) -> Flow | None:
    """None if there is more than a picture can show."""
    if max(len(graph.inputs), len(graph.outputs)) > MOST_TENSORS:
        return None
    try:
        return _flow(graph, Tracer(values, object, _MOST_MARKS))
    except TooIntricate:
        return None


def _flow(graph: Graph, tracer: Tracer) -> Flow:
    parts: dict[tuple[Node, int], int] = {}
    roots = [output.node for output in graph.outputs]
    routes = tracer.forward(roots, lambda node, part: parts.setdefault((node, part), 1 << len(parts)))
    results = [_divided(output.name, output.node, tracer, routes[output.node]) for output in graph.outputs]

    seeds, count = [], 0
    for node, result in zip(roots, results, strict=True):
        bits = np.array([1 << (count + region) for region in range(len(result.regions))], object)
        seeds.append((node, np.asarray(bits[result.cells], object)))
        count += len(bits)
    reached = tracer.backward(seeds)
    direct = tracer.backward(seeds, stop=lambda node: isinstance(node, Reduce))
    # What only some repeats of an element go through, as a row's mean does, must not set that element apart.
    slices: list[Node] = [node for node in graph.nodes() if isinstance(node, Slice)]
    cuts = {node: 1 << (count + i) for i, node in enumerate(slices)}
    through = tracer.backward([(node, tracer.uniform(node, 0)) for node in roots], np.bitwise_and, cuts)

    inputs: list[Divided] = []
    links: list[tuple[int, int]] = []
    reduced: set[tuple[int, int]] = set()
    for node in graph.inputs:
        nothing = tracer.uniform(node, 0)
        marks = tracer.either(reached.get(node, nothing), through.get(node, nothing))
        first = sum(len(earlier.regions) for earlier in inputs)
        inputs.append(_divided(node.name, node, tracer, marks))
        near, cells = np.broadcast_arrays(direct.get(node, nothing), inputs[-1].cells)
        for region, mark in enumerate(dict.fromkeys(marks.flat)):
            own = np.bitwise_or.reduce(near[cells == region])
            links += [(first + region, target) for target in range(count) if mark >> target & 1]
            reduced.update((first + region, target) for target in range(count) if (mark & ~own) >> target & 1)
    if max(count, sum(len(tensor.regions) for tensor in inputs)) > MOST_REGIONS:
        raise TooIntricate
    return Flow(tuple(inputs), tuple(results), tuple(links), frozenset(reduced))


def _divided(name: str, node: Node, tracer: Tracer, marks: Marks) -> Divided:
    numbers: dict[int, int] = {}
    cells = np.array([numbers.setdefault(mark, len(numbers)) for mark in marks.flat]).reshape(marks.shape)
    if len(numbers) > MOST_REGIONS:
        raise TooIntricate
    shape = tracer.shape(node)
    regions = tuple(_described(name, np.asarray(cells == number), number) for number in range(len(numbers)))
    return Divided(name, f"{node.dtype}{list(shape)}", shape, cells, regions)


def _described(name: str, inside: Marks, number: int) -> str:
    """As a slice of the tensor, if it is one."""
    if inside.all():
        return name
    axes = range(inside.ndim)
    taken = [np.flatnonzero(inside.any(tuple(other for other in axes if other != axis))) for axis in axes]
    steps = [set(np.diff(places).tolist()) or {1} for places in taken]
    if np.prod([len(places) for places in taken]) != inside.sum() or any(len(step) > 1 for step in steps):
        return f"{name}, part {number + 1}"
    windows = []
    for places, (step,), extent in zip(taken, steps, inside.shape, strict=True):
        start, stop = places[0] or "", (places[-1] // step + 1) * step if places[-1] + step < extent else ""
        windows.append(f"{start}:{stop}" + f":{step}" * (step > 1))
    while windows[-1] == ":":
        windows.pop()
    if len(windows) == inside.ndim > 2 and windows[:-1] == [":"] * (inside.ndim - 1):
        windows[:-1] = ["..."]
    return f"{name}[{', '.join(windows)}]"
