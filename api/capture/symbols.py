"""Works out Dynamo's symbolic numbers from a graph's arguments, so that asking for a size needs no tensor to exist."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from topsc.capture.extents import constant, expression
from topsc.capture.nodes import example, name_of

_QUESTIONS = ("size", "numel", "nelement", "sym_size", "sym_size.int", "sym_numel", "sym_numel.default")


def sources(graph: fx.Graph) -> dict[sympy.Symbol, tuple[int, int | None]]:
    """For each symbol, the argument that is it, or else an argument and the axis whose size it is."""
    found: dict[sympy.Symbol, tuple[int, int | None]] = {}
    for place, node in enumerate(graph.find_nodes(op="placeholder")):
        value = example(node)
        for axis, number in enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]:
            is_symbol = isinstance(number, torch.SymInt) and expression(number).is_symbol
            if is_symbol and (axis is None or expression(number) not in found):
                found[expression(number)] = place, axis
    return found


def values_at(found: dict[sympy.Symbol, tuple[int, int | None]], args: Sequence[Any]) -> dict[sympy.Symbol, int]:
    return {name: args[place] if axis is None else args[place].shape[axis] for name, (place, axis) in found.items()}


class Numbers:
    """Adds to a graph the nodes that compute a symbolic int."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.sources = graph, sources(graph)
        self.placeholders = list(graph.find_nodes(op="placeholder"))

    def knows(self, number: Any) -> bool:
        return isinstance(number, int) or (
            isinstance(number, torch.SymInt) and expression(number).free_symbols <= self.sources.keys()
        )

    def node(self, number: Any, graph: fx.Graph, translate: Callable[[fx.Node], fx.Node]) -> Any:
        """An int, or a node at the insertion point of `graph`, in which `translate` finds this graph's arguments."""
        if (value := constant(number)) is not None:
            return value
        tracer, known = fx.proxy.GraphAppendingTracer(graph), {}
        for name in sorted(expression(number).free_symbols, key=str):
            place, axis = self.sources[name]
            argument = fx.Proxy(translate(self.placeholders[place]), tracer)
            known[name] = argument if axis is None else argument.size(axis)
        return sympy_interp(PythonReferenceAnalysis, known, expression(number)).node

    def answer_size_questions(self) -> None:
        """Replaces `x.size()` and its kin, which would make a region store `x`."""
        for node in list(self.graph.nodes):
            asks = name_of(node) in _QUESTIONS or (node.target is getattr and node.args[1] == "shape")
            answer = example(node)
            numbers = list(answer) if isinstance(answer, tuple) else [answer]
            if not (asks and node.op.startswith("call") and all(map(self.knows, numbers))):
                continue
            if node.all_input_nodes[0].op == "placeholder":
                continue
            with self.graph.inserting_before(node):
                made = [self.node(number, self.graph, lambda argument: argument) for number in numbers]
                replacement = self.graph.call_function(_shape if isinstance(answer, tuple) else _number, tuple(made))
            replacement.meta.update(node.meta)
            node.replace_all_uses_with(replacement)
            self.graph.erase_node(node)


def _shape(*sizes: int) -> torch.Size:
    return torch.Size(sizes)


def _number(value: int) -> int:
    return value


def evaluate(extent: Any, values: dict[sympy.Symbol, int]) -> int:
    """The extent at one call; 0 if it depends on the values in a tensor."""
    value = expression(extent).xreplace({name: sympy.Integer(number) for name, number in values.items()})
    return int(value) if value.is_number else 0
