"""`topsc.fuse` of a program from `torch.export`."""

from __future__ import annotations

import copy
import operator
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

from topsc.capture.aten.extents import depends_on_data
from topsc.capture.backend import build
from topsc.capture.trace import nodes
from topsc.capture.trace.survey import survey
from topsc.grammar.errors import ShapeError

_UNKNOWN_NUMBER = "it takes a number that an op in a graph would have to fix"


def fuse_program(program: ExportedProgram, dropout: bool) -> ExportedProgram:
    """A new program with the same signature and weights. Its regions are cut for inference, but have gradients."""
    graph = fx.GraphModule(program.graph_module, copy.deepcopy(program.graph)).graph
    # These were met while tracing, and each would make a region store the tensor that it looks at.
    for check in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        graph.erase_node(check)
    fake_mode: Any = detect_fake_mode([node.meta.get("val") for node in graph.nodes])
    guards = fake_mode.shape_env.guards if fake_mode.shape_env else []
    before, targets = len(guards), {node.target for node in graph.nodes}
    with torch.enable_grad():  # with gradients off, some ops are written in forms that have other gradients
        with fake_mode:
            for node in graph.nodes:
                node.meta["val"] = tree_map_only(Tensor, Tensor.detach, node.meta.get("val"))
        unknown = {
            each: _UNKNOWN_NUMBER
            for node in graph.nodes
            if _is_unknown(node.meta["val"])
            for each in (node, *node.users)
        }
        builder = build(graph, lambda refused: survey(graph, unknown | refused, dropout, is_ahead=True))
        with fake_mode:
            fused = _in_ops(builder.graph, targets)
    if added := [str(guard.expr) for guard in guards[before:]]:
        del guards[before:]
        raise ShapeError(
            f"topsc.fuse: the fused program would be right only where {' and '.join(added)}\n"
            "hint: export with static sizes, or with a range for each dynamic size that keeps this"
        )

    for node, original in zip(*(each.find_nodes(op="placeholder") for each in (fused, program.graph)), strict=True):
        node.name = original.name  # a copy renames one that hides a builtin, such as `input`
    results: Any = fused.output_node().args[0]
    specs = [
        replace(spec, arg=replace(spec.arg, name=result.name)) if isinstance(result, fx.Node) else spec
        for spec, result in zip(program.graph_signature.output_specs, results, strict=True)
    ]
    module = fx.GraphModule(program.graph_module, fused)
    fused.eliminate_dead_code(
        lambda node: not isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool) or node.is_impure()
    )
    module.recompile()
    return program._update(module, ExportGraphSignature(program.graph_signature.input_specs, specs))


def _is_unknown(value: Any) -> bool:
    """Whether it is a symbolic float, or has a size that depends on a tensor's values."""
    sizes = [size for leaf in tree_leaves(value) for size in (leaf.shape if isinstance(leaf, Tensor) else [leaf])]
    return any(isinstance(n, torch.SymFloat) or (isinstance(n, torch.SymInt) and depends_on_data(n)) for n in sizes)


def _in_ops(built: fx.Graph, targets: Collection[Any]) -> fx.Graph:
    """Only the calls that are new are traced. Tracing a `no_grad` block again would leave gradients off after it."""
    graph = fx.Graph()
    made: dict[fx.Node, Any] = {}
    for node in built.nodes:
        source: Any = fx.map_arg(node.args[0], made.__getitem__) if node.target is operator.getitem else None
        if isinstance(source, list | tuple):
            made[node] = source[node.args[1]]  # type: ignore[index]
        elif node.target in targets and "val" in node.meta:
            made[node] = graph.node_copy(node, made.__getitem__)
        else:
            made[node] = _traced(node, made, graph)
    return graph


def _traced(node: fx.Node, made: dict[fx.Node, Any], graph: fx.Graph) -> Any:
    """Adds the ops of a node's call to the graph, and gives the nodes of its results."""
    arguments = {source: made[source] for source in node.all_input_nodes}
    inputs = list(dict.fromkeys(leaf for leaf in tree_leaves([*arguments.values()]) if isinstance(leaf, fx.Node)))

    def call(*values: Any) -> Any:
        given = dict(zip(inputs, values, strict=True))
        return nodes.call(node, {source: fx.map_arg(made, given.__getitem__) for source, made in arguments.items()})

    traced = make_fx(call, pre_dispatch=True)(*(each.meta["val"] for each in inputs)).graph
    results = graph.graph_copy(traced, dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True)))
    return traced.process_outputs(results)
