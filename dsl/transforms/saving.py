"""Chooses what the forward pass keeps for the backward pass: some inputs, some results and small statistics.

A region of a larger program may keep values from its middle instead, as `keeping.py` chooses.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from topsc.dsl.ir.algebra import constant_under, is_zero, neg, promote, substitute, zeros
from topsc.dsl.ir.graph import Graph, Input, Map, Node, Output, Reduce, TopK, topological
from topsc.dsl.ir.rebuilding import rewritten
from topsc.dsl.ir.rounding import carried_over, with_rounding
from topsc.dsl.rewrite.rewrites import Simplifier, simplify
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.text.names import unused_name
from topsc.dsl.transforms.custom import has_linear_gradients
from topsc.dsl.transforms.gradients import Backward, BackwardSource, backward, gradient_indices
from topsc.dsl.transforms.keeping import Fates, choose_residuals, through_results
from topsc.dsl.transforms.stored import irreproducible, results_to_read, statistics_to_save


class Training:
    """An op's two passes, and what goes from one to the other.

    `forward` has the op's outputs, then any residuals, then the statistics. The first `count` of them take cotangents.
    `needs` lists the inputs and outputs of `forward` that any backward pass may read, so nothing else has to be kept.
    """

    def __init__(self, forward: Graph, fast: Backward, differentiable: Backward) -> None:
        self.forward = forward
        self.count = sum(source.kind == "cotangent" for source in fast.sources)
        self._whole = {False: fast, True: differentiable}
        self._passes: dict[tuple[tuple[int, ...], bool], Backward] = {}
        read = {source for whole in self._whole.values() for source in _trimmed(whole).sources}
        self.needs = tuple(sorted((s for s in read if s.kind in ("input", "output")), key=lambda s: (s.kind, s.index)))

    def backward(self, present: Sequence[int], create_graph: bool = False) -> Backward:
        """The backward pass given cotangents for the outputs numbered in `present`.

        Under `create_graph` it reads no statistic, since those have no gradient of their own.
        """
        key = (tuple(present), create_graph)
        if key not in self._passes:
            self._passes[key] = _trimmed(_given(self._whole[create_graph], key[0], has_linear_gradients(self.forward)))
        return self._passes[key]


def plan_saving(graph: Graph, wanted: Sequence[str], facts: Facts, fates: Fates | None = None) -> Training:
    """The passes that give gradients for the inputs named in `wanted`."""
    graph = simplify(graph)
    if fates is None:
        whole = backward(graph, wanted, range(len(graph.outputs)))
        results = results_to_read(graph, [output.node for output in whole.graph.outputs], facts)
    else:
        graph, whole, results = _with_residuals(graph, wanted, facts, fates)
    roots = [output.node for output in whole.graph.outputs]
    taken = _names(graph, whole)
    fixed = [node for node in irreproducible(graph, roots, results) if node not in results]
    for index, output in enumerate(graph.outputs):
        if output.node in fixed and output.alias == "never" and isinstance(output.node, TopK):
            results[output.node] = index
            fixed.remove(output.node)
    copies = [Output(unused_name(_copy_name(graph, node), taken), node) for node in fixed]
    results |= {node: len(graph.outputs) + number for number, node in enumerate(fixed)}
    graph = replace(graph, outputs=(*graph.outputs, *copies))
    statistics = statistics_to_save(graph, roots, results, facts)
    extra = [
        Output(
            unused_name(_statistic_name(graph, node), taken),
            promote(node, node.dtype.wide),
            order=tuple(range(len(node.shape))),
        )
        for node in statistics
    ]
    forward = with_rounding(replace(graph, outputs=(*graph.outputs, *extra)))
    whole = replace(whole, graph=replace(whole.graph, rounding=forward.rounding))
    differentiable = _reading(whole, forward, results)
    saved = {node: len(graph.outputs) + number for number, node in enumerate(statistics)}
    return Training(
        forward, _reading(whole, forward, {**results, **saved}) if saved else differentiable, differentiable
    )


def _with_residuals(
    graph: Graph, wanted: Sequence[str], facts: Facts, fates: Fates
) -> tuple[Graph, Backward, dict[Node, int]]:
    """The graph with its residuals as further outputs, their backward pass, and the outputs that this reads.

    A second derivative sends gradients to the residuals, and those may need other values, so the choice is repeated.
    """
    stored: dict[Node, int] = {}
    while True:
        whole = through_results(graph, backward(graph, wanted, range(len(graph.outputs))), fates)
        chosen = choose_residuals(graph, whole, fates, facts.values, stored)
        if not chosen.extra:
            return graph, whole, chosen.results
        taken = _names(graph, whole)
        for node in chosen.extra:
            stored[node] = len(graph.outputs)
            held = promote(node, node.dtype.wide) if node in chosen.wide else node
            graph = replace(graph, outputs=(*graph.outputs, Output(unused_name(_copy_name(graph, node), taken), held)))


def _names(graph: Graph, whole: Backward) -> set[str]:
    return {node.name for node in whole.graph.inputs} | {o.name for o in (*graph.outputs, *whole.graph.outputs)}


def _copy_name(graph: Graph, node: Node) -> str:
    return f"{node.name}_copy" if isinstance(node, Input) else _statistic_name(graph, node)


def _statistic_name(graph: Graph, node: Node) -> str:
    origin = graph.origins.get(node)
    if origin is not None and origin.name:
        return origin.name
    match node:
        case Map("div", (Reduce("sum"), _)):
            return "saved_mean"
        case Map("where" | "add" | "sub" | "mul" | "div" | "detach" | "promote" | "cast"):
            nearest = topological([node], lambda inner: isinstance(inner, Reduce))
            node = next((inner for inner in nearest if isinstance(inner, Reduce)), node)
    return f"saved_{getattr(node, 'op', 'value')}"


def _reading(whole: Backward, forward: Graph, stored: Mapping[Node, int]) -> Backward:
    """The backward pass, reading each node in `stored` from the output of `forward` with that index."""
    if not stored:
        return whole
    outputs = [forward.outputs[index] for index in stored.values()]
    inputs = [Input(output.name, output.node.shape, output.node.dtype) for output in outputs]
    graph = whole.graph
    new = substitute(
        (output.node for output in graph.outputs),
        {node: promote(read, node.dtype) for node, read in zip(stored, inputs, strict=True)},
    )
    graph = replace(
        graph,
        inputs=(*graph.inputs, *inputs),
        outputs=tuple(replace(output, node=new[output.node]) for output in graph.outputs),
        origins={new[node]: origin for node, origin in graph.origins.items() if node in new and node not in stored},
        rounding=carried_over(graph.rounding, new),
    )
    return Backward(
        graph, whole.gradients, (*whole.sources, *(BackwardSource("output", index) for index in stored.values()))
    )


def _given(whole: Backward, present: tuple[int, ...], is_linear: bool) -> Backward:
    """The backward pass with the other cotangents zero. Cut from the whole pass, it never reads more than that."""
    graph = whole.graph
    sources = dict(zip(graph.inputs, whole.sources, strict=True))
    cotangents = {source.index: node for node, source in sources.items() if source.kind == "cotangent"}
    inputs = [node for node, source in sources.items() if source.kind != "cotangent"] + [cotangents[i] for i in present]
    absent = set(cotangents.values()).difference(inputs)
    if absent and is_linear:
        graph = _with_zeros(graph, cotangents.values(), absent)
    elif absent:
        graph = simplify(rewritten(graph, lambda _, node: zeros(node.shape, node.dtype) if node in absent else node))
    graph = replace(graph, inputs=tuple(inputs), viewable=frozenset(cotangents[index].name for index in present))
    return Backward(graph, gradient_indices(whole.gradients, graph.outputs), tuple(sources[node] for node in inputs))


def _with_zeros(graph: Graph, cotangents: Iterable[Input], absent: set[Input]) -> Graph:
    """The backward graph with symbolic zeros for the `absent` cotangents, less the outputs that are then zero."""
    simplifier = Simplifier(graph.origins)
    linear: set[Node] = set(cotangents)
    new: dict[Node, Node] = {node: zeros(node.shape, node.dtype) for node in absent}
    for node in graph.nodes():
        carriers = [operand for operand in node.operands if operand in linear]
        if carriers:
            linear.add(node)
        if not any(operand in new for operand in carriers):
            continue
        result = node.with_operands(lambda operand: new.get(operand, operand))
        if all(is_zero(new.get(operand, operand)) for operand in carriers):
            result = zeros(node.shape, node.dtype)
        elif isinstance(result, Map) and result.op in ("add", "sub"):
            a, b = result.args
            result = a if is_zero(b) else result if not is_zero(a) else b if result.op == "add" else neg(b)
        new[node] = simplifier(result, graph.origins.get(node))
    outputs = [replace(output, node=new.get(output.node, output.node)) for output in graph.outputs]
    kept = tuple(output for output in outputs if constant_under(output.node) is None)
    return simplify(replace(graph, outputs=kept, origins=simplifier.origins))


def _trimmed(whole: Backward) -> Backward:
    """The same pass without the saved tensors that it does not read."""
    graph = whole.graph
    read = set(topological(output.node for output in graph.outputs))
    models = {output.like for output in graph.outputs}
    sources: dict[Input, BackwardSource] = {}
    for node, source in zip(graph.inputs, whole.sources, strict=True):
        if node in read or source.kind == "cotangent":
            sources[node] = source
        elif node.name in models:
            sources[node] = BackwardSource("layout", source.index)
    return Backward(replace(graph, inputs=tuple(sources)), whole.gradients, tuple(sources.values()))
