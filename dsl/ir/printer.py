"""Prints a graph as a `.tops` op in the user's names. How each primitive is written is in `print_nodes.py`."""

from __future__ import annotations

import keyword
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from topsc.dsl.ir.graph import Graph, Input, Node, Output
from topsc.dsl.ir.print_nodes import NodePrinter, Phrase, Quoted
from topsc.dsl.symbolic.sizes import Opaque, Size
from topsc.dsl.text.names import unused_name
from topsc.dsl.text.precedence import ATOM
from topsc.dsl.text.wrap import INDENT, WIDTH, laid_out

_LONGEST_INLINED = 72
_RESERVED = {"op", "require", "true", "false", "inf", "nan", "tensor", "list", "int", "ints", "float", "dtype", "_"}


@dataclass(frozen=True)
class GraphListing:
    """An op's text. `tensors` names the parameter for each of the graph's inputs, and `numbers` maps each `int` and
    `float` parameter to the symbol whose value it takes."""

    text: str
    name: str
    tensors: tuple[str, ...]
    numbers: dict[str, str]


def to_tops(graph: Graph, defaults: Mapping[str, float] | None = None) -> str:
    """Text that loads again as an op with the same values. `defaults` has those of `int` and `float` parameters."""
    return listing(graph, defaults).text


def listing(graph: Graph, defaults: Mapping[str, float] | None = None) -> GraphListing:
    # A name hides the builtin that is spelled alike, so a first draft finds the builtins that the text calls.
    draft = _Printer(graph, set())
    draft.body()
    return _Printer(graph, draft.phrases.builtins).listing(defaults or {})


def _identifier(text: str) -> str:
    name = text if text.isidentifier() else re.sub(r"\W+", "_", text).strip("_")
    name = name if name.isidentifier() else f"n{name}"
    return f"{name}_" if keyword.iskeyword(name) or name in _RESERVED else name


class _Printer:
    def __init__(self, graph: Graph, builtins: set[str]) -> None:
        self.graph = graph
        self.taken = set(builtins)
        self.name = unused_name(_identifier(graph.name), set(builtins))
        self.tensors = {node.name: self.fresh(node.name) for node in graph.inputs}
        self.phrases = NodePrinter(self.fresh)
        self.numbers = self.phrases.numbers

    def fresh(self, name: str) -> str:
        return unused_name(_identifier(name), self.taken)

    def listing(self, defaults: Mapping[str, float]) -> GraphListing:
        inputs, updates = self.graph.inputs, self.graph.updates
        parameters = [
            f"{'mut ' * (x in updates)}{self.tensors[x.name]}: {x.dtype}{self.numbers.declared(x.shape)}"
            for x in inputs
        ]
        body = self.body()
        solved = _solved([extent for node in inputs for extent in node.shape])
        ints = {name: symbol for symbol, name in self.numbers.symbols.items() if symbol not in solved}
        floats = {name: symbol for symbol, name in self.numbers.floats.items()}
        for name, symbol in (ints | floats).items():
            default = f" = {defaults[symbol]}" if symbol in defaults else ""
            parameters.append(f"{name}: {'int' if name in ints else 'float'}{default}")
        head = f"op {self.name}({', '.join(parameters)}) {{"
        if len(head) > WIDTH:
            head = f"op {self.name}(\n    " + ",\n    ".join(parameters) + "\n) {"
        text = "\n".join([head, *laid_out(INDENT + line for line in body), "}\n"])
        return GraphListing(text, self.name, tuple(self.tensors.values()), ints | floats)

    def body(self) -> list[str]:
        outputs = self.graph.outputs
        phrases = dict(self.in_order())
        uses = Counter([output.node for output in outputs] + [x.node for p in phrases.values() for x in p.operands])
        output_names = {output.node: output.name for output in reversed(outputs)}
        lines: list[str] = []
        written: dict[Node, tuple[str, int]] = {}

        def write(part: str | Quoted) -> str:
            if isinstance(part, str):
                return part
            text, strength = written[part.node]
            return text if strength >= part.strength else f"({text})"

        for node, phrase in phrases.items():
            if isinstance(node, Input):
                written[node] = self.tensors[node.name], ATOM
                continue
            text = "".join(map(write, phrase.parts))
            origin = self.graph.origins.get(node)
            name = origin.name if origin else None
            if node in output_names and (len(outputs) > 1 or outputs[0].alias == "may"):
                name = output_names[node] if outputs[0].alias == "may" else name or output_names[node]
            if name is None and uses[node] == 1 and (len(text) <= _LONGEST_INLINED or node in output_names):
                written[node] = text, phrase.strength
            else:
                written[node] = self.fresh(name or phrase.noun), ATOM
                lines.append(f"{written[node][0]} = {text}")
        texts = {output: written[output.node][0] for output in outputs}
        return [*self.numbers.preamble, *lines, *self.ending(texts)]

    def ending(self, texts: dict[Output, str]) -> list[str]:
        """One assignment makes all updates, and first takes each result that is not yet worked out."""
        updates = {self.tensors[node.name]: texts.pop(output) for node, output in self.graph.updates.items()}
        for output, text in texts.items() if updates else ():
            if text in updates or not text.isidentifier():
                texts[output] = self.fresh(output.name)
                updates[texts[output]] = text
        results = ", ".join(self.result(output, text) for output, text in texts.items())
        lines = [f"{', '.join(updates)} = {', '.join(updates.values())}"] * bool(updates)
        return lines + [f"return {results or '[]'}"] * (bool(results) or not updates)

    def in_order(self) -> Iterator[tuple[Node, Phrase]]:
        """The nodes that the text mentions, each after those that its own phrase does."""
        seen: set[Node] = set()
        stack: list[tuple[Node, Phrase | None]] = [(output.node, None) for output in reversed(self.graph.outputs)]
        while stack:
            node, phrase = stack.pop()
            if phrase is not None:
                yield node, phrase
            elif node not in seen:
                seen.add(node)
                phrase = self.phrases.of(node)
                stack += [(node, phrase), *((operand.node, None) for operand in reversed(phrase.operands))]

    def result(self, output: Output, text: str) -> str:
        if output.exact:
            self.phrases.builtins.add("exact")
            text = f"exact({text})"
        if output.alias == "must":
            self.phrases.builtins.add("view")
            return f"view({text})"
        if output.order is None and (output.like is None or output.alias == "may"):
            return text
        self.phrases.builtins.add("layout")
        if output.order is not None:
            return f"layout({text}, {list(output.order)})"
        return f"layout({text}, like={self.tensors[output.like or '']})"


def _solved(extents: list[Size]) -> set[str]:
    """The symbols that the shapes determine: each is in turn the one unknown of an axis, and is linear there."""
    solved: set[str] = set()
    while True:
        known = len(solved)
        for extent in extents:
            if extent.as_quotient() or any(isinstance(factor, Opaque) for factor in extent.atoms()):
                continue
            unknown = [symbol for symbol in extent.symbols() if symbol.name not in solved]
            if len(unknown) == 1 and all(dict(term).get(unknown[0], 1) == 1 for term, _ in extent.terms):
                solved.add(unknown[0].name)
        if len(solved) == known:
            return solved
