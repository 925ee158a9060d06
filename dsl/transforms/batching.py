"""Adds a leading batch axis to a graph, for `torch.func.vmap`."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import replace

from topsc.dsl.ir.algebra import broadcast, reshape
from topsc.dsl.ir.graph import (
    Custom,
    Graph,
    Input,
    Node,
)
from topsc.dsl.primitives.rules import shifted
from topsc.dsl.primitives.table import RULES
from topsc.dsl.rewrite.rewrites import simplify
from topsc.dsl.symbolic.sizes import ONE, Size


def vmap(graph: Graph, batched: Collection[str], batch: Size) -> Graph:
    """The graph with a first axis of size `batch` on the inputs named in `batched`, and on every output."""
    names = set(batched)
    if unknown := names.difference(node.name for node in graph.inputs):
        raise ValueError(f"{graph.name} has no input named {min(unknown)!r}")
    new: dict[Node, Node] = {x: Input(x.name, (batch, *x.shape), x.dtype) for x in graph.inputs if x.name in names}

    def with_batch(node: Node) -> Node:
        return new[node] if node in new else broadcast(reshape(node, (ONE, *node.shape)), (batch, *node.shape))

    @functools.cache  # the results of one function are known by their rule
    def batched_rule(rule: Graph) -> Graph:
        return vmap(rule, [node.name for node in rule.inputs], batch)

    for node in graph.nodes():
        if not any(operand in new for operand in node.operands):
            continue
        operands = [with_batch(operand) for operand in node.operands]
        if isinstance(node, Custom):
            new[node] = Custom(operands[0], tuple(operands[1:]), batched_rule(node.rule), node.number)
        else:
            new[node] = RULES[type(node)].batched(node, operands, batch)
    outputs = tuple(
        replace(
            output,
            node=with_batch(output.node),
            order=None if output.order is None else (0, *shifted(output.order)),
            like=output.like if output.like in names else None,
        )
        for output in graph.outputs
    )
    inputs = tuple(Input(x.name, (batch, *x.shape), x.dtype) if x in new else x for x in graph.inputs)
    origins = {new.get(node, node): origin for node, origin in graph.origins.items()}
    return simplify(replace(graph, inputs=inputs, outputs=outputs, origins=origins))
