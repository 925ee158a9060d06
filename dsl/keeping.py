"""Chooses what a region of a larger program keeps for its backward pass, knowing what becomes of its tensors.

The choice is a minimum cut, in bytes, between the region's inputs and the values that its gradients read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from topsc.dsl.algebra import apply, constant_under, is_zero, substitute
from topsc.dsl.gradients import Backward
from topsc.dsl.graph import Graph, Input, Map, Node, Reduce, Scatter, topological
from topsc.dsl.min_cut import min_cut
from topsc.dsl.rounding import carried_over
from topsc.dsl.sizes import Values, product
from topsc.dsl.stored import row_values, under_jumps

Fate = Literal["kept", "private", "volatile"]
"""`kept` stays alive and unchanged until backward in any case. `private` would be freed. `volatile` may change, so only
a copy of it can be kept."""

_COSTS: dict[Fate, int] = {"kept": 1, "private": 256, "volatile": 260}
"""For a byte. One that must first be written, like a copy, costs 1/64 more, and any that is read costs a little."""


@dataclass(frozen=True)
class Fates:
    """One for each input of a graph, and one for each output."""

    inputs: tuple[Fate, ...]
    outputs: tuple[Fate, ...]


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
    wide = (under_jumps(nodes) | row_values(own).keys()) - _rounded([*own, *nodes])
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


def with_masks_from_results(forward: Graph, whole: Backward) -> Backward:
    """`x <= 0` is `relu(x) <= 0`, so a result that is kept in any case can stand in for `x`."""
    masks: dict[Node, Node] = {}
    for output in forward.outputs:
        result = inner = output.node
        if isinstance(inner, Map) and inner.op == "cast" and inner.args[0].dtype is inner.dtype:
            inner = inner.args[0]
        match inner:
            case Map("where", (Map("le", (x, bound)) as mask, zero, chosen)) if chosen is x:
                if is_zero(bound) and is_zero(zero):
                    masks |= {mask: apply("le", result, 0), inner: inner, result: result}
    graph = whole.graph
    new = substitute((output.node for output in graph.outputs), masks)
    graph = replace(
        graph,
        outputs=tuple(replace(output, node=new[output.node]) for output in graph.outputs),
        origins={new.get(node, node): origin for node, origin in graph.origins.items()},
        rounding={**graph.rounding, **carried_over(graph.rounding, new)},
    )
    return replace(whole, graph=graph)
