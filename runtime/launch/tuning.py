"""The block sizes and warp counts that `topsc bench --tune` found fastest, kept in the disk cache for later plans."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from topsc.codegen.cost.target import Target
from topsc.dsl.ir.graph import Graph, Node
from topsc.dsl.symbolic.sizes import Values
from topsc.runtime.launch import cache

_FILE = "tuning.json"
_FORMAT = 1

edition = 0
"""Goes up when a choice is kept, so that this process reads the cache again."""
_trial: Tuned | None = None


@dataclass(frozen=True)
class Tuned:
    """What tuning sets of a `Target`."""

    tile: int = Target.tile
    warps: int | None = Target.warps
    choice: int = Target.choice


class Choices:
    """What is kept for one graph on one chip. Where that is nothing, it costs one look for a file."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        kept = _read(graph, target)
        self.by_magnitude: dict[str, Any] = kept.get(structure(graph), {}) if kept else {}

    def target_for(self, values: Values) -> Target:
        choice = _trial
        if choice is None and self.by_magnitude and (found := self.by_magnitude.get(_magnitude(self.graph, values))):
            choice = Tuned(**found)
        return self.target if choice is None else replace(self.target, **vars(choice))


@contextlib.contextmanager
def trying(choice: Tuned) -> Iterator[None]:
    """New plans use this choice. It holds in all threads, since autograd runs a GPU's backward pass in its own."""
    global _trial
    previous, _trial = _trial, choice
    try:
        yield
    finally:
        _trial = previous


def keep(graph: Graph, values: Values, target: Target, choice: Tuned) -> None:
    """Later plans of this graph for this chip use the choice, at sizes of the magnitude of these."""
    global edition
    kept = _read(graph, target)
    kept.setdefault(structure(graph), {})[_magnitude(graph, values)] = vars(choice)
    cache.write(_key(graph, target), {_FILE: json.dumps(kept).encode()})
    edition += 1


def structure(graph: Graph) -> str:
    """A digest of the graph's nodes that is the same in every process."""
    numbers = {node: number for number, node in enumerate(graph.nodes())}

    def plain(value: Any) -> Any:
        if isinstance(value, Node):
            return numbers[value]
        if isinstance(value, Graph):
            return structure(value)
        return [plain(item) for item in value] if isinstance(value, tuple) else str(value)

    nodes = [(type(node).__name__, plain(node.fields)) for node in numbers]
    return hashlib.sha256(repr((nodes, [numbers[output.node] for output in graph.outputs])).encode()).hexdigest()


def _magnitude(graph: Graph, values: Values) -> str:
    """The elements of the largest input or result, and the length of its last axis, each down to a power of two."""
    ends = (*graph.inputs, *(output.node for output in graph.outputs))
    shape = max(([size.evaluate(values) for size in node.shape] or [1] for node in ends), key=math.prod, default=[1])
    return f"2^{math.prod(shape).bit_length() - 1} by 2^{shape[-1].bit_length() - 1}"


def _key(graph: Graph, target: Target) -> str:
    return hashlib.sha256(repr((_FILE, _FORMAT, graph.name, target)).encode()).hexdigest()


def _read(graph: Graph, target: Target) -> dict[str, Any]:
    files = cache.read(_key(graph, target))
    return json.loads(files[_FILE]) if files else {}
