"""Chooses what a region of a larger program keeps for its backward pass, knowing what becomes of its tensors.

The choice is a minimum cut, in bytes, between the region's inputs and the values that its gradients read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from topsc.dsl.ir.algebra import apply, constant_under, is_zero, literal, mul, substitute, where
from topsc.dsl.ir.graph import Graph, Input, Map, Node, Reduce, Scatter, topological
from topsc.dsl.ir.rounding import carried_over
from topsc.dsl.symbolic.sizes import Values, product
from topsc.dsl.transforms.gradients import Backward
from topsc.dsl.transforms.min_cut import min_cut
from topsc.dsl.transforms.stored import row_values, under_jumps

Fate = Literal["kept", "private", "volatile"]
"""`kept` stays alive and unchanged until backward in any case. `private` would be freed. `volatile` may change, so only
a copy of it can be kept."""

_COSTS: dict[Fate, int] = {"kept": 1, "private": 256, "volatile": 260}
"""For a byte. One that must first be written, like a copy, costs 1/64 more, and any that is read costs a little."""


@dataclass(frozen=True)
class Fates:
    """One for each input of a graph, and one for each result that is stored.

    Any further results are views. `views` has what each is a view of, by place among the inputs and then the results.
    """

    inputs: tuple[Fate, ...]
    outputs: tuple[Fate, ...]
    views: tuple[int, ...] = ()


@dataclass(frozen=True)
class Residuals:
    """`results` are read from the outputs with those indices. `extra` are to be stored, in their own dtypes or wide."""

    results: dict[Node, int]
    extra: list[Node]
    wide: set[Node]


def choose_residuals(
    forward: Graph, whole: Backward, fates: Fates, values: Values, earlier: Mapping[Node, int]
) -> Residuals:
    """`earlier` are residuals that `forward` has as outputs already. Inputs in the cut are kept as they are."""
    roots = [output.node for output in whole.graph.outputs]
    nodes = topological(roots)
    linear: set[Node] = {
        node for node, source in zip(whole.graph.inputs, whole.sources, strict=True) if source.kind == "cotangent"
    }
    for node in nodes:
        if not linear.isdisjoint(node.operands):
            linear.add(node)
    read = [operand for node in nodes if node in linear for operand in node.operands if operand not in linear]
    read += [node for node in roots if node not in linear]

    own = forward.nodes()
    differentiable = set(own)
    signs = {apply(op, output.node, 0) for output in forward.outputs for op in ("le", "gt")}  # rounding keeps these
    wide = (under_jumps(node for node in nodes if node not in signs) | row_values(own).keys()) - _rounded(
        [*own, *nodes]
    )
    stored: dict[Node, Fate] = dict(zip(forward.inputs, fates.inputs, strict=True))
    places: dict[Node, int] = {}
    for index, (output, fate) in enumerate(zip(forward.outputs, fates.outputs, strict=False)):
        if output.node not in wide and _COSTS[fate] < _COSTS[stored.get(output.node, "volatile")]:
            stored[output.node], places[output.node] = fate, index
    stored |= dict.fromkeys(earlier, "kept")
    places |= earlier

    def cost(node: Node) -> int | None:
        # A second derivative needs the gradient of what is kept, and only the forward pass's own values have one.
        if node.dtype.is_float and node not in differentiable:
            return None
        dtype = node.dtype.wide if node in wide else node.dtype
        return max(1, product(node.shape).evaluate(values)) * dtype.itemsize * _COSTS[stored.get(node, "volatile")]

    cut = min_cut([node for node in nodes if node not in linear], read, cost)
    results = {node: places[node] for node in cut if node in places}
    return Residuals(results, [node for node in cut if stored.get(node, "volatile") == "volatile"], wide)


def _rounded(nodes: Sequence[Node]) -> set[Node]:
    """The values that lose nothing when they are stored in their own dtypes."""
    found: set[Node] = set()
    for node in nodes:
        op = node.op if isinstance(node, Map | Reduce) else "add" if isinstance(node, Scatter) else ""
        if node.dtype is node.dtype.wide or isinstance(node, Input) or op == "cast" or is_zero(node):
            found.add(node)
        elif op in ("", "where", "neg", "abs", "detach", "max", "min") and constant_under(node) is None:
            found.update([node] * found.issuperset(node.operands))
    return found


def through_results(forward: Graph, whole: Backward, fates: Fates) -> Backward:
    """The backward pass with values worked out from the results that are kept in any case, where they can be."""
    jumping = under_jumps(whole.graph.nodes())
    found: dict[Node, Node] = {}
    for output, fate in zip(forward.outputs, fates.outputs, strict=False):
        result = inner = output.node
        if isinstance(inner, Map) and inner.op == "cast" and inner.args[0].dtype is inner.dtype:
            inner = inner.args[0]
        if fate == "kept":
            found |= _inverses(inner, result) | {inner: inner if inner in jumping else result, result: result}
    graph = whole.graph
    new = substitute((output.node for output in graph.outputs), found)
    graph = replace(
        graph,
        outputs=tuple(replace(output, node=new[output.node]) for output in graph.outputs),
        origins={new.get(node, node): origin for node, origin in graph.origins.items()},
        rounding={**graph.rounding, **carried_over(graph.rounding, new)},
    )
    return replace(whole, graph=graph)


def _inverses(activation: Node, result: Node) -> dict[Node, Node]:
    """What the gradients of ReLU, leaky ReLU and ELU read, from their results, which have their inputs' signs."""
    match activation:
        case Map("where", (Map("le", (x, bound)) as mask, low, high)) if high is x and is_zero(bound) and is_zero(low):
            return {mask: apply("le", result, 0)}
        case Map("where", (Map("gt", (x, bound)) as mask, high, low)) if is_zero(bound) and _unscaled(high)[0] is x:
            positive, (curve, factor) = apply("gt", result, 0), _unscaled(low)
            if curve is x:
                return {mask: positive}
            if isinstance(curve, Map) and curve.op == "expm1" and _unscaled(curve.args[0])[0] is where(mask, 0, x):
                return {mask: positive, curve: where(positive, 0, mul(result, 1 / factor))}
    return {}


def _unscaled(node: Node) -> tuple[Node, float]:
    """A node without its positive literal factor, and that factor."""
    if isinstance(node, Map) and node.op == "mul" and (factor := literal(node.args[1]) or 0) > 0:
        return node.args[0], factor
    return node, 1
