"""Simplifies a graph, by applying the rewrite rules until none fits.

The rules are in `movement_rules.py` and `arithmetic_rules.py`. The one that looks at a whole sum is in `sums.py`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from topsc.dsl.ir.algebra import constant_under, keeps_ones
from topsc.dsl.ir.graph import Graph, Input, Node, Origin, topological
from topsc.dsl.ir.rounding import carried_over
from topsc.dsl.rewrite import arithmetic_rules, movement_rules  # noqa: F401  (importing them fills the table)
from topsc.dsl.rewrite.rules import EARLY_RULES, RULES, Rule
from topsc.dsl.rewrite.sums import sums_of_pads


def simplify(graph: Graph, fired: list[str] | None = None) -> Graph:
    """A graph with the same values and gradients. The name of each rule that applies is appended to `fired`."""
    simplifier = Simplifier(graph.origins, fired)
    roots = [simplifier(output.node) for output in graph.outputs]
    while joined := _keeping_ones(sums_of_pads(roots)):
        if fired is not None:
            fired += ["join_padded_slices"] * len(joined)
        simplifier = Simplifier(simplifier.origins, fired, joined)
        roots = [simplifier(root) for root in roots]
    return simplifier.finish(graph, roots)


class Simplifier:
    """Gives nodes their simplest forms, and remembers them. A new node takes the origin of what it replaces."""

    def __init__(
        self,
        origins: Mapping[Node, Origin],
        fired: list[str] | None = None,
        replacements: Mapping[Node, Node] | None = None,
    ) -> None:
        self.origins = dict(origins)
        self._fired = fired
        self._simplest: dict[Node, Node] = {}
        self._next: dict[Node, Node] = dict(replacements or {})

    def __call__(self, root: Node, origin: Origin | None = None) -> Node:
        """The simplest form of `root`. Nodes not seen before get `origin`'s span, and the result gets its name."""
        simplest = self._simplest
        stack = [(root, None if origin is None or origin.span is None else Origin(None, origin.span))]
        while stack:
            node, inherited = stack[-1]
            if node in simplest:
                stack.pop()
                continue
            own = self.origins.get(node)
            if own is None:
                self._credit(node, inherited)
            elif own.span is not None:
                inherited = own if own.name is None and own.hint is None else Origin(None, own.span)
            if node not in self._next:
                waiting = [operand for operand in node.operands if operand not in simplest]
                step = self._rewritten(node, EARLY_RULES) if waiting else self._step(node)
                if step is None:
                    if not waiting:
                        simplest[node] = node
                    stack += [(operand, inherited) for operand in reversed(waiting)]
                    continue
                self._next[node] = step
            step = self._next[node]
            if step in simplest:
                simplest[node] = simplest[step]
                self._credit(simplest[node], self.origins.get(node))
            else:
                stack.append((step, inherited))
        self._credit(simplest[root], origin)
        return simplest[root]

    def finish(self, graph: Graph, roots: Sequence[Node]) -> Graph:
        """`graph` with `roots` as its outputs' nodes, and the origins of the nodes under them."""
        outputs = tuple(replace(output, node=root) for output, root in zip(graph.outputs, roots, strict=True))
        origins = {node: self.origins[node] for node in (*graph.inputs, *topological(roots)) if node in self.origins}
        return replace(graph, outputs=outputs, origins=origins, rounding=carried_over(graph.rounding, self._simplest))

    def _step(self, node: Node) -> Node | None:
        if any(self._simplest[operand] is not operand for operand in node.operands):
            return node.with_operands(self._simplest.__getitem__)
        return self._rewritten(node, RULES)

    def _rewritten(self, node: Node, table: Mapping[type[Node], list[Rule]]) -> Node | None:
        for rule in table.get(type(node), ()):
            result = rule(node)
            if result is not None and result is not node and keeps_ones(node, result):
                if self._fired is not None:
                    self._fired.append(rule.__name__)
                return result
        return None

    def _credit(self, node: Node, origin: Origin | None) -> None:
        if origin is None or isinstance(node, Input) or constant_under(node) is not None:
            return
        known = self.origins.get(node)
        self.origins[node] = origin if known is None else known.merged(origin)


def _keeping_ones(replacements: dict[Node, Node]) -> dict[Node, Node]:
    return {old: new for old, new in replacements.items() if keeps_ones(old, new)}
