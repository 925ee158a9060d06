"""The backend of `torch.compile(backend="topsc")`: Dynamo's graph again, with an op in the place of each region."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from topsc.api.loading import loads
from topsc.api.ops import Op
from topsc.capture import explanation, partial_gradients
from topsc.capture.aten.terms import Inexpressible, Leaf, Reshape, Stored, Term, reshape
from topsc.capture.checkpoints import restore_checkpoints
from topsc.capture.regions.cutting import RegionCut, cut
from topsc.capture.regions.fates import Custody
from topsc.capture.regions.writing import Written, write
from topsc.capture.trace import modes
from topsc.capture.trace.nodes import example, examples, line_of, name_of
from topsc.capture.trace.precision import Precision
from topsc.capture.trace.roles import Covered, Kept, Work
from topsc.capture.trace.survey import Survey, survey
from topsc.capture.trace.symbols import Numbers
from topsc.dsl.transforms.keeping import Fates
from topsc.grammar.errors import SpecError
from topsc.runtime.dispatch.autograd import Fused

# A fused function may call `backward()`, and Dynamo would then trace the runtime. This costs nothing per call.
_frames: Any = torch._C._dynamo.eval_frame
_frames.set_code_exec_strategy(Fused.backward.__code__, _frames._FrameExecStrategy(*[_frames._FrameAction.SKIP] * 2))


def compile_graph(module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Regions are cut before autograd sees the graph, so each is differentiated whole, by topsc.

    `settings` are `torch.compile`'s `mode` and `options`, which are Inductor's and change nothing here.
    """
    numbers = Numbers(module.graph)
    numbers.answer_size_questions()
    ending = getattr(module, "compile_subgraph_reason", None)
    graph_break = ending.reason if ending is not None and ending.graph_break else None
    refused: dict[fx.Node, str] = {}
    dropout = bool((settings.get("options") or {}).get("dropout"))
    while True:
        builder = _Builder(survey(module.graph, refused, dropout), numbers, graph_break is not None)
        if not builder.refused:
            break
        refused |= builder.refused
    if any(tensor.requires_grad for tensor in examples(module.graph.nodes)):
        # Newest first, a checkpoint might be recomputed by a later graph, which saves other tensors.
        _frames._set_lru_cache(False)
    restore_checkpoints(builder.graph, module)
    run, roles = fx.GraphModule(module, builder.graph, "Fused").forward, builder.roles
    if modes.has_switches(module.graph):
        run = modes.restoring(run)
    kept = [
        (name_of(node), role, line_of(node)) for node, role in roles.items() if isinstance(role, Kept) and role.reason
    ]

    def fused(*args: Any) -> Any:
        if (observer := explanation.observer.get()) is None:
            return run(*args)
        with observer.graph(numbers.sources, args, kept, graph_break):
            return run(*args)

    return fused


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

    def region(*args: Any) -> Any:
        if (observer := explanation.observer.get()) is not None:
            observer.enter_region(_load(op.__name__, text, None), op, text, args, work, line)
        if device is None:
            return op(*args)
        with device:
            return op(*args)

    region.__name__ = region.__qualname__ = op.__name__
    return region


class _Builder:
    def __init__(self, found: Survey, numbers: Numbers, breaks: bool) -> None:
        self.roles, self.numbers, self.graph = found.roles, numbers, fx.Graph()
        self.memory, self.custody, self.precision = found.memory, Custody(found), Precision(found.roles, breaks)
        self.bypassed: set[fx.Node] = set()
        self.made: dict[fx.Node, Any] = {}
        self.refused: dict[fx.Node, str] = {}
        for step in cut(self.roles):
            if isinstance(step, fx.Node):
                if step.op == "output":
                    self._watch(step.all_input_nodes)
                self.made[step] = self.graph.node_copy(step, self.made.__getitem__)
                continue
            try:
                self._call(step)
            except (Inexpressible, SpecError) as error:
                reason = f"its region could not be written as an op: {error}"
                warnings.warn(f"topsc leaves {len(step.members)} calls to PyTorch: {reason}", stacklevel=2)
                self.refused |= dict.fromkeys(step.members, reason)
                self.made |= dict.fromkeys(step.results)

    def _watch(self, returned: list[fx.Node]) -> None:
        for node in returned:
            if self.memory.original(node) in self.bypassed and isinstance(example(node), Tensor):
                self.graph.call_function(partial_gradients.watch, (self.made[node], line_of(node)))

    def _covered(self, node: fx.Node) -> Covered:
        role = self.roles[node]
        assert isinstance(role, Covered)
        return role

    def _written(self, region: RegionCut, work: list[Work]) -> Written:
        inside = region.views.union(region.members)
        inputs: dict[tuple[fx.Node, int | None], Term] = {}
        merged: dict[Term, Term] = {}

        def resolve(term: Term) -> Term:
            while isinstance(term, Leaf) and term.node in inside:
                term = self.roles[term.node].terms[term.item or 0]  # type: ignore[union-attr]
            if isinstance(term, Stored) and not self.precision.is_rounded(term):
                return resolve(term.operands[0])
            if isinstance(term, Reshape) and isinstance(inner := resolve(term.operands[0]), Reshape):
                return merged.setdefault(term, reshape(inner.operands[0], term.shape))
            return inputs.setdefault((term.node, term.item), term) if isinstance(term, Leaf) else term

        results = [self._covered(node) for node in region.results]
        terms = [term for result in results for term in result.terms]
        orders = [order for result in results for order in result.orders]
        exact = [self.precision.is_exact(term) for term in terms]
        return write(terms, orders, exact, resolve, [item.op for item in work])

    def _call(self, region: RegionCut) -> None:
        work = [item for node in region.members for item in self._covered(node).work]
        written = self._written(region, work)
        leaves = [argument.node for argument in written.arguments if isinstance(argument, Leaf)]
        op = _load(written.name, written.text, self._fates(region, leaves))
        self.bypassed |= set(map(self.memory.original, region.read_for_gradients())).intersection(region.members)
        device = None if leaves else examples(region.members)[0].device
        call = self.graph.call_function(
            _caller(op, written.text, device, work, line_of(region.members[-1])),
            tuple(self._argument(argument, region) for argument in written.arguments),
        )
        count = sum(len(self._covered(node).terms) for node in region.results)
        items = iter([call] if count == 1 else [self._item(call, index) for index in range(count)])
        for node in region.results:
            value = example(node)
            self.made[node] = next(items) if isinstance(value, Tensor) else [next(items) for _ in value]

    def _fates(self, region: RegionCut, inputs: list[fx.Node]) -> Fates | None:
        if not any(tensor.requires_grad for tensor in examples(region.results)):
            return None
        results = [node for node in region.results for _ in self._covered(node).terms]
        return Fates(*(tuple(self.custody.fate(node, region.members) for node in side) for side in (inputs, results)))

    def _item(self, source: Any, index: int) -> Any:
        if isinstance(source, tuple | list):
            return source[index]
        return self.graph.call_function(operator.getitem, (source, index))

    def _argument(self, value: Any, region: RegionCut) -> Any:
        if isinstance(value, Leaf):
            return self.made[value.node] if value.item is None else self._item(self.made[value.node], value.item)
        given = (source for node in (*region.members, *region.views) for source in node.all_input_nodes)
        return self.numbers.node(value, self.graph, self.made.__getitem__, given)
