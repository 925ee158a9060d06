"""Builds the graph that runs: the nodes that stay with PyTorch, and a call of an op for each region."""

from __future__ import annotations

import functools
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx

from topsc.api.loading import loads
from topsc.api.ops import Op
from topsc.capture import partial_gradients
from topsc.capture.aten.terms import Inexpressible, Leaf, Reshape, Stored, Term, formula, reshape
from topsc.capture.observing import observer
from topsc.capture.regions.cutting import RegionCut, Step, cut
from topsc.capture.regions.fates import Custody
from topsc.capture.regions.gathering import with_hubs
from topsc.capture.regions.writing import Written, write
from topsc.capture.trace.nodes import example, examples, line_of
from topsc.capture.trace.precision import Precision
from topsc.capture.trace.roles import Covered, ViewRole, Work
from topsc.capture.trace.survey import Survey
from topsc.capture.trace.symbols import Numbers
from topsc.dsl.transforms.keeping import Fate, Fates
from topsc.grammar.errors import SpecError


class GraphBuilder:
    """The tensors in `hubless` get no hub. The graph is of no use if it adds to those, or has `refused` any node."""

    def __init__(self, found: Survey, numbers: Numbers, breaks: bool, hubless: Collection[fx.Node]) -> None:
        self.roles, self.numbers, self.graph = found.roles, numbers, fx.Graph()
        self.memory, self.custody, self.precision = found.memory, Custody(found), Precision(found.roles, breaks)
        self.bypassed: set[fx.Node] = set()
        self.made: dict[fx.Node, Any] = {}
        self.handed: dict[Step, dict[fx.Node, Any]] = defaultdict(dict)
        self.refused: dict[fx.Node, str] = {}
        self.hubless: set[fx.Node] = set()
        steps = with_hubs(cut(self.roles, self.memory), found, hubless)
        self.biases = {
            node: bias for step in steps if isinstance(step, RegionCut) for node, bias in step.biases.items()
        }
        for step in steps:
            if isinstance(step, fx.Node):
                self._keep(step)
                continue
            try:
                self._call(step)
            except (Inexpressible, SpecError) as error:
                self._refuse(step, error)
        if not self.refused and not self.hubless:
            self._drop_unread_views()

    def _keep(self, node: fx.Node) -> None:
        if node.op == "output":
            self._watch(node.all_input_nodes)
        given = {source: self._given(source, node) for source in node.all_input_nodes}
        if (bias := self.biases.get(node)) is not None:
            given[bias] = self.graph.call_method("detach", (given[bias],))
        self.made[node] = self.graph.node_copy(node, given.__getitem__)

    def _given(self, node: fx.Node, reader: Step) -> Any:
        return self.handed[reader][node] if node in self.handed[reader] else self.made[node]

    def _refuse(self, region: RegionCut, error: Exception) -> None:
        self.made |= dict.fromkeys(region.members)
        if region.handouts or region.biases:
            self.hubless |= {*region.biases, *(handout.path[0] for handout in region.handouts)}
            return
        reason = f"its region could not be written as an op: {error}"
        warnings.warn(f"topsc leaves {len(region.members)} calls to PyTorch: {reason}", stacklevel=2)
        self.refused |= dict.fromkeys(region.members, reason)

    def _drop_unread_views(self) -> None:
        for node, role in reversed(self.roles.items()):
            made = self.made.get(node)
            if isinstance(role, ViewRole) and isinstance(made, fx.Node) and not made.users:
                self.graph.erase_node(made)

    def _watch(self, returned: list[fx.Node]) -> None:
        for node in returned:
            if self.memory.original(node) in self.bypassed and isinstance(example(node), Tensor):
                self.graph.call_function(partial_gradients.watch, (self.made[node], line_of(node)))

    def _covered(self, node: fx.Node) -> Covered:
        role = self.roles[node]
        assert isinstance(role, Covered)
        return role

    def _tensor_of(self, node: fx.Node, region: RegionCut) -> fx.Node:
        """What the region is given of a tensor that it writes, perhaps several times."""
        while node in region.members and (into := self._covered(node).into) is not None:
            node = into
        return node

    def _updates(self, region: RegionCut) -> dict[Term, Term]:
        last: dict[fx.Node, Term] = {}
        for node in region.members:
            role = self._covered(node)
            last |= {self._tensor_of(node, region): role.terms[0]} if role.into else role.statistics
        return {_leaf(tensor): term for tensor, term in last.items()}

    def _written(self, region: RegionCut, work: list[Work]) -> Written:
        inside = region.views.union(region.members).difference(self.handed[region])
        inputs: dict[tuple[fx.Node, int | None], Term] = {}
        merged: dict[Term, Term] = {}
        unbiased = {node: _leaf(node) for node in region.biases}
        for node, bias in region.biases.items():
            inputs[node, None] = formula(
                "with_bias({0}, {1})", "biased", example(node).dtype, unbiased[node], _leaf(bias)
            )

        def resolve(term: Term) -> Term:
            while isinstance(term, Leaf) and term.node in inside:
                term = self.roles[term.node].terms[term.item or 0]  # type: ignore[union-attr]
            if isinstance(term, Stored) and not self.precision.is_rounded(term):
                return resolve(term.operands[0])
            if isinstance(term, Reshape) and isinstance(inner := resolve(term.operands[0]), Reshape):
                return merged.setdefault(term, reshape(inner.operands[0], term.shape))
            if isinstance(term, Leaf) and term is not unbiased.get(term.node):
                return inputs.setdefault((term.node, term.item), term)
            return term

        results = [self._covered(node) for node in region.results]
        terms = [term for result in results for term in result.terms]
        orders = [order for result in results for order in result.orders]
        exact = [self.precision.is_exact(term) for term in terms]
        views = [_leaf(handout.path[-1]) for handout in region.handouts]
        return write([*terms, *views], orders, exact, resolve, [item.op for item in work], self._updates(region))

    def _call(self, region: RegionCut) -> None:
        work = [item for node in region.members for item in self._covered(node).work]
        written = self._written(region, work)
        leaves = [argument.node for argument in written.arguments if isinstance(argument, Leaf)]
        op = _load(written.name, written.text, self._fates(region, leaves))
        self.bypassed |= set(map(self.memory.original, region.read_for_gradients())).intersection(region.members)
        device = None if leaves else examples(region.members)[0].device
        line = line_of(region.members[-1] if region.members else region.handouts[-1].path[-1])
        call = self.graph.call_function(
            _caller(op, written.text, device, work, line),
            tuple(self._argument(argument, region) for argument in written.arguments),
        )
        count = sum(len(self._covered(node).terms) for node in region.results) + len(region.handouts)
        items = iter([call] if count == 1 else [self._item(call, index) for index in range(count)])
        for node in region.results:
            value = example(node)
            self.made[node] = next(items) if isinstance(value, Tensor) else [next(items) for _ in value]
        self.made |= {x: self.made[self._tensor_of(x, region)] for x in region.members if self._covered(x).into}
        for handout in region.handouts:
            self.handed[handout.reader][handout.path[-1]] = next(items)

    def _fates(self, region: RegionCut, inputs: list[fx.Node]) -> Fates | None:
        if not region.handouts and not any(tensor.requires_grad for tensor in examples(region.results)):
            return None
        results = [node for node in region.results for _ in self._covered(node).terms]
        read = {source for node in (*region.members, *region.views) for source in node.all_input_nodes}
        unread = set(region.biases.values()) - read

        known: dict[fx.Node, Fate] = dict.fromkeys(unread, "kept")
        known |= {target: "volatile" for node in region.members for target in self._covered(node).targets}

        def fates(nodes: list[fx.Node]) -> tuple[Fate, ...]:
            return tuple(known.get(node) or self.custody.fate(node, region.members) for node in nodes)

        return Fates(
            fates(inputs), fates(results), tuple([*inputs, *results].index(h.path[0]) for h in region.handouts)
        )

    def _item(self, source: Any, index: int) -> Any:
        if isinstance(source, tuple | list):
            return source[index]
        return self.graph.call_function(operator.getitem, (source, index))

    def _argument(self, value: Any, region: RegionCut) -> Any:
        if isinstance(value, Leaf):
            source = self._given(value.node, region)
            if any(value.node in self._covered(node).statistics for node in region.members):
                return self.graph.call_function(getattr, (source, "data"))  # as in eager, its version stays
            return source if value.item is None else self._item(source, value.item)
        given = (source for node in (*region.members, *region.views) for source in node.all_input_nodes)
        return self.numbers.node(value, self.graph, self.made.__getitem__, given)


def _leaf(node: fx.Node) -> Leaf:
    return Leaf(tuple(example(node).shape), example(node).dtype, (), node, None)


@functools.lru_cache(maxsize=1024)
def _load(name: str, text: str, fates: Fates | None) -> Op:
    """Equal regions share their programs, whatever becomes of their tensors."""
    if fates is None:
        return loads(text, f"<{name}>")[name]
    op = Op(_load(name, text, None).spec)
    op.fates = fates
    return op


def _caller(op: Op, text: str, device: torch.device | None, work: list[Work], line: str) -> Callable[..., Any]:
    """`device` is given for an op that takes no tensor, and would otherwise run on the default one."""

    def on_device(*args: Any) -> Any:
        with device:  # type: ignore[union-attr]
            return op(*args)

    run: Callable[..., Any] = op if device is None else on_device

    def region(*args: Any) -> Any:
        if (watching := observer()) is None:
            return run(*args)
        follow = watching.region(_load(op.__name__, text, None), op, text, args, work, line)
        follow(results := run(*args))
        return results

    region.__name__ = region.__qualname__ = op.__name__
    return region
