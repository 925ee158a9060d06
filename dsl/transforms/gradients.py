"""Derives a graph's gradients as another graph, which can be derived again. The rules are in `derivatives.py`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from topsc.dsl.ir.graph import Graph, Input, Output
from topsc.dsl.rewrite.rewrites import Simplifier, simplify
from topsc.dsl.text.names import unused_name
from topsc.dsl.transforms.custom import has_linear_gradients
from topsc.dsl.transforms.pullback import pull_back
from topsc.grammar.errors import ShapeError


@dataclass(frozen=True)
class BackwardSource:
    """What an input of a backward graph is: the forward graph's input or output `index`, or that output's cotangent.

    `layout` is an input that is not read, and is there only because its gradient is laid out `like` it.
    """

    kind: Literal["input", "output", "cotangent", "layout"]
    index: int


@dataclass(frozen=True, eq=False)
class Backward:
    """A backward pass.

    `gradients` gives, for each wanted input's name, the index of its gradient among the graph's outputs, or None where
    that is a symbolic zero. `sources` describes each of the graph's inputs.
    """

    graph: Graph
    gradients: Mapping[str, int | None]
    sources: tuple[BackwardSource, ...]


@dataclass(frozen=True, eq=False)
class Tangents:
    """A forward-mode pass. The graph takes the op's inputs, and then one tangent for each of the inputs asked for.

    `tangents` gives, for each of the op's outputs, its index among the graph's outputs, or None for a symbolic zero.
    """

    graph: Graph
    tangents: tuple[int | None, ...]


def backward(graph: Graph, wanted: Sequence[str], present: Sequence[int]) -> Backward:
    """The gradients of the inputs named in `wanted`, given cotangents for the outputs numbered in `present`.

    The new graph takes all of `graph`'s inputs, and then those cotangents.
    """
    inputs = _named(graph, wanted)
    taken = {node.name for node in graph.inputs} | {output.name for output in graph.outputs}
    names = {name: unused_name(f"d_{name}", taken) for name in inputs}
    simplifier = Simplifier(graph.origins)
    seeds, cotangents = [], []
    for index in present:
        output = graph.outputs[index]
        cotangent = Input(unused_name(f"d_{output.name}", taken), output.node.shape, output.node.dtype)
        cotangents.append(cotangent)
        seeds += [(output.node, cotangent)] * (output.alias != "into")
    found = pull_back(seeds, inputs.values(), simplifier)

    outputs = [
        Output(names[name], found[node], like=name, alias="may") for name, node in inputs.items() if node in found
    ]
    result = Graph(
        f"{graph.name}_backward",
        (*graph.inputs, *cotangents),
        tuple(outputs),
        simplifier.origins,
        f"The gradient of {graph.title}" if graph.title else "",
        frozenset(cotangent.name for cotangent in cotangents),
    )
    sources = [BackwardSource("input", i) for i in range(len(graph.inputs))] + [
        BackwardSource("cotangent", i) for i in present
    ]
    return Backward(simplify(result), gradient_indices(inputs, outputs), tuple(sources))


def gradient_indices(wanted: Iterable[str], outputs: Sequence[Output]) -> dict[str, int | None]:
    indices = {output.like: index for index, output in enumerate(outputs)}
    return {name: indices.get(name) for name in wanted}


def jvp(graph: Graph, present: Sequence[str]) -> Tangents:
    """The outputs' tangents, given tangents for the inputs named in `present`.

    The backward pass is linear in its cotangents, so its own gradient with respect to them is the forward mode.
    """
    if not has_linear_gradients(graph):
        raise ShapeError(f"{graph.name}: forward-mode AD needs each backward block to be linear in its cotangents")
    inputs = _named(graph, present)
    reverse = backward(graph, present, range(len(graph.outputs)))
    cotangents = reverse.graph.inputs[len(graph.inputs) :]
    taken = {node.name for node in reverse.graph.inputs} | {output.name for output in graph.outputs}
    given = {name: Input(unused_name(f"t_{name}", taken), node.shape, node.dtype) for name, node in inputs.items()}
    seeds = [(reverse.graph.outputs[i].node, given[name]) for name, i in reverse.gradients.items() if i is not None]
    simplifier = Simplifier(reverse.graph.origins)
    found = pull_back(seeds, cotangents, simplifier)

    outputs: list[Output] = []
    tangents: list[int | None] = []
    for output, cotangent in zip(graph.outputs, cotangents, strict=True):
        tangents.append(len(outputs) if cotangent in found else None)
        if cotangent in found:
            name = unused_name(f"t_{output.name}", taken)
            outputs.append(replace(output, name=name, node=found[cotangent], alias="never"))
    title = f"The tangent of {graph.title}" if graph.title else ""
    result = Graph(f"{graph.name}_jvp", (*graph.inputs, *given.values()), tuple(outputs), simplifier.origins, title)
    return Tangents(simplify(result), tuple(tangents))


def _named(graph: Graph, names: Sequence[str]) -> dict[str, Input]:
    inputs = {node.name: node for node in graph.inputs}
    for name in names:
        if name not in inputs:
            raise ValueError(f"{graph.name} has no input named {name!r}")
    return {name: inputs[name] for name in names}
