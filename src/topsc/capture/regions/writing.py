"""Writes a region as the text of one op. The text depends on what the region computes, and on no name in the model."""

from __future__ import annotations

import ast
import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from topsc.capture.aten.extents import expression
from topsc.capture.aten.terms import Leaf, Term, spelling, walk
from topsc.capture.regions.naming import Unknowns
from topsc.capture.regions.phrasing import TermPhrase, literal, phrase
from topsc.capture.trace.nodes import example
from topsc.dsl.symbolic.sizes import Shape

_LONGEST_INLINED = 44
_WIDTH = 120
_PLAIN_OPS = ("clone", "to_copy", "pow", "mul", "add", "neg", "sub", "div")
_KEYWORD = re.compile(r"\b(True|False)\b")


@dataclass(frozen=True)
class Written:
    """`arguments` are the op's, in order: leaves, then Dynamo's symbolic numbers."""

    name: str
    text: str
    arguments: list[Any]


def write(
    results: Sequence[Term],
    orders: Sequence[tuple[int, ...]],
    exact: Sequence[bool],
    resolve: Callable[[Term], Term],
    ops: Sequence[str],
    updates: Mapping[Term, Term],
) -> Written:
    """`resolve` looks through the leaves that lie inside the region. `ops` are ATen's names for the work in it.

    The results that have no order are the last, and are handed out as views. `updates` has the last value of each
    leaf that is written in place.
    """
    writer = _Writer(results, resolve, updates)
    returned = [writer.result(term, order) for term, order in zip(writer.results, orders, strict=False)]
    returned = [f"exact({text})" if is_exact else text for text, is_exact in zip(returned, exact, strict=True)]
    if views := [writer.texts[term] for term in writer.results[len(orders) :]]:
        last = "The last result is a view" if len(views) == 1 else f"The last {len(views)} results are views"
        writer.lines.append(f"# {last}, through which the backward pass gets what each reader sends back.")
    returned += views
    ending = f"return {', '.join(returned)}"
    if len(ending) + 4 > _WIDTH and len(returned) > 1:
        ending = f"return ({_listed(returned, 4)})"
    body = "".join(f"    {line}\n" for line in [*writer.lines, *[ending] * bool(returned)])
    body = _KEYWORD.sub(lambda match: match[0].lower(), body).replace("'", '"')
    parameters = [f"{name}: {kind}" for name, kind, _ in writer.parameters]
    types = [writer.type_of(term) for term in writer.results]
    name = f"{_title(ops)}_{hashlib.sha256(repr((parameters, types, body)).encode()).hexdigest()[:4]}"
    result = f" -> {types[0]}" if len(types) == 1 else f" -> ({', '.join(types)})" * bool(types)
    header = f"op {name}({', '.join(parameters)}){result} {{"
    if len(header) > _WIDTH:
        header = f"op {name}({_listed(parameters, 0)}){result} {{"
    return Written(name, f"{header}\n{body}}}\n", [value for *_, value in writer.parameters])


def _listed(items: Sequence[str], indent: int) -> str:
    """What stands between brackets that have one item to a line."""
    return "".join(f"\n{' ' * indent}    {item}," for item in items) + "\n" + " " * indent


def _title(ops: Sequence[str]) -> str:
    words = list(dict.fromkeys(re.sub(r"native_|fused_|_legit.*|_nd$|_forward$", "", op).strip("_") for op in ops))
    notable = sorted(words, key=lambda word: word in _PLAIN_OPS)[:3]
    return "_".join(word for word in words if word in notable) or "gather_gradients"


class _Writer:
    def __init__(self, results: Sequence[Term], resolve: Callable[[Term], Term], updates: Mapping[Term, Term]) -> None:
        self.resolve, self.results = resolve, [resolve(term) for term in results]
        self.unknowns = Unknowns()
        self.shapes: dict[Term, Shape] = {}
        self.texts: dict[Any, str] = {}
        self.taken: Counter[str] = Counter()
        self.parameters: list[tuple[str, str, Any]] = []
        self.lines: list[str] = []

        self.updates = {resolve(leaf): resolve(term) for leaf, term in updates.items()}
        order = list(walk([*self.results, *self.updates.values(), *self.updates], resolve))
        leaves = [term for term in order if isinstance(term, Leaf)]
        for leaf in leaves:
            self.shapes[leaf] = tuple(map(self.unknowns.fresh, leaf.shape))
        phrases = {term: self._phrase(term) for term in order if not isinstance(term, Leaf)}
        for tensor, value in self.updates.items():
            for old, new in zip(self.shapes[tensor], self.shapes[value], strict=True):
                self.unknowns.equate(old, new)
        mentioned = itertools.chain(*self.shapes.values(), *(said.sizes for said in phrases.values()))
        passed = self.unknowns.settle([self.shapes[leaf] for leaf in leaves], mentioned)

        for leaf in leaves:
            is_weight = isinstance(example(leaf.node), torch.nn.Parameter)
            self.texts[leaf] = self._fresh("weight" if is_weight else "state" if leaf in self.updates else "x")
            self.parameters.append(("mut " * (leaf in self.updates) + self.texts[leaf], self.type_of(leaf), leaf))
        self.parameters += [(self.unknowns.names[size], "int", self.unknowns.extents[size]) for size in passed]
        for pair in dict.fromkeys(tuple(map(self.unknowns.text, pair)) for pair in self.unknowns.required):
            if pair[0] != pair[1]:
                self.lines.append(f"require {pair[0]} == {pair[1]}")
        uses = self._uses(phrases)
        for term, said in phrases.items():
            self._say(term, said, uses[term])
        self._update()

    def _update(self) -> None:
        """All at once and at the end, so that every other line sees the old values."""
        names = [self.texts[leaf] for leaf in self.updates]
        values = [self.texts[term] for term in self.updates.values()]
        for term in self.results:
            if self.texts[term] in names:
                self.lines.append(f"{(old := self._fresh('old'))} = {self.texts[term]}")
                self.texts[term] = old
        if names:
            self.lines.append(f"{', '.join(names)} = {', '.join(values)}")

    def _phrase(self, term: Term) -> TermPhrase:
        said = phrase(term, [self.shapes[self.resolve(x)] for x in term.operands if isinstance(x, Term)], self.unknowns)
        self.shapes[term] = said.shape
        return said

    def _uses(self, phrases: dict[Term, TermPhrase]) -> Counter[Term]:
        """How often each term's text would appear. A result counts twice, so that it gets a name."""
        uses = Counter([*self.results, *self.updates.values()] * 2)
        for term, said in reversed(phrases.items()):
            for place, operand in enumerate(term.operands):
                if isinstance(operand, Term):
                    times = uses[term] if said.template == "{0}" else said.template.count(f"{{{place}}}")
                    uses[self.resolve(operand)] += times
        return uses

    def _say(self, term: Term, said: TermPhrase, uses: int) -> None:
        operands = [f"({self._operand(operand)})" for operand in term.operands]
        text = said.template.format(*operands, s=[self.unknowns.text(size) for size in said.sizes])
        text = ast.unparse(ast.parse(text))  # the language's expressions are Python's, so this drops spare brackets
        if not text.isidentifier() and (uses > 1 or len(text) > _LONGEST_INLINED):
            name = self._fresh(said.name)
            self.lines.append(f"{name} = {text}")
            text = name
        self.texts[term] = text

    def _operand(self, operand: Any) -> str:
        if isinstance(operand, Term):
            return self.texts[self.resolve(operand)]
        if isinstance(operand, int | float):
            return literal(operand)
        is_float, value = isinstance(operand, torch.SymFloat), expression(operand)
        if value.is_number:
            return literal(float(value) if is_float else int(value))
        if value not in self.texts:
            self.texts[value] = self._fresh("number" if is_float else "count")
            self.parameters.append((self.texts[value], "float" if is_float else "int", operand))
        return self.texts[value]

    def _fresh(self, name: str) -> str:
        self.taken[name] += 1
        return name if self.taken[name] == 1 else f"{name}{self.taken[name]}"

    def type_of(self, term: Term) -> str:
        return f"{spelling(term.dtype)}[{', '.join(map(self.unknowns.text, self.shapes[term]))}]"

    def result(self, term: Term, order: tuple[int, ...]) -> str:
        """Left to itself, an image would come out channels-last if an input is."""
        is_default = list(order) == sorted(order) and len(order) not in (4, 5)
        return self.texts[term] if is_default else f"layout({self.texts[term]}, {list(order)})"
