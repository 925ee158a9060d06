"""Works out Dynamo's symbolic numbers from a graph's arguments, so that asking for a size needs no tensor to exist."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from topsc.capture.aten.extents import expression
from topsc.capture.aten.terms import Inexpressible
from topsc.capture.trace.nodes import example, name_of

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
    """Adds to a graph the nodes that compute a symbolic number."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.sources = graph, sources(graph)
        placeholders = list(graph.find_nodes(op="placeholder"))
        self.holders = {name: (placeholders[place], axis) for name, (place, axis) in self.sources.items()}

    def node(
        self, number: Any, graph: fx.Graph, translate: Callable[[fx.Node], fx.Node], others: Iterable[fx.Node] = ()
    ) -> Any:
        """A number, or a node at the insertion point of `graph`, in which `translate` finds this graph's nodes.

        `others` may hold numbers that no argument gives, such as the result of `item()`.
        """
        value = expression(number)
        if value.is_number:
            return float(value) if isinstance(number, torch.SymFloat) else int(value)
        given = {expression(example(x)): x for x in others if isinstance(example(x), torch.SymInt | torch.SymFloat)}
        if value in given:
            return translate(given[value])
        holders = {name: (holder, None) for name, holder in given.items()} | self.holders
        if not value.free_symbols <= holders.keys():
            raise Inexpressible(f"no node of the graph holds the number {number}")
        tracer, known = fx.proxy.GraphAppendingTracer(graph), {}
        for name in sorted(value.free_symbols, key=str):
            holder, axis = holders[name]
            argument = fx.Proxy(translate(holder), tracer)
            known[name] = argument if axis is None else argument.size(axis)
        return sympy_interp(PythonReferenceAnalysis, known, value).node

    def _knows(self, size: Any) -> bool:
        return isinstance(size, int | torch.SymInt) and expression(size).free_symbols <= self.holders.keys()

    def answer_size_questions(self) -> None:
        """Replaces `x.size()` and its kin, which would make a region store `x`."""
        for node in list(self.graph.nodes):
            asks = name_of(node) in _QUESTIONS or (node.target is getattr and node.args[1] == "shape")
            answer = example(node)
            numbers = list(answer) if isinstance(answer, tuple) else [answer]
            if not (asks and node.op.startswith("call") and all(map(self._knows, numbers))):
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
