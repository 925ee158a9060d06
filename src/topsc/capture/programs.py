"""`topsc.fuse` of a program from `torch.export`."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from topsc.capture.backend import compile_graph
from topsc.grammar.errors import ShapeError

_DYNAMIC_FLOAT = "it takes a float that follows from a dynamic size, which an op in a graph would fix"


def fuse_program(program: ExportedProgram, dropout: bool) -> ExportedProgram:
    """A new program with the same signature and weights. Its regions are cut for inference, but have gradients."""
    module = fx.GraphModule(program.graph_module, copy.deepcopy(program.graph))
    # These were met while tracing, and each would make a region store the tensor that it looks at.
    for check in module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        module.graph.erase_node(check)
    old = list(module.graph.find_nodes(op="placeholder"))
    fake_mode: Any = detect_fake_mode([node.meta["val"] for node in old])
    guards = fake_mode.shape_env.guards if fake_mode.shape_env else []
    before = len(guards)
    with torch.no_grad():
        with fake_mode:
            for node in module.graph.nodes:
                node.meta["val"] = tree_map_only(Tensor, Tensor.detach, node.meta.get("val"))
        examples = [node.meta["val"] for node in old]
        floats = [node for node in module.graph.nodes if isinstance(node.meta["val"], torch.SymFloat)]
        refused = {user: _DYNAMIC_FLOAT for node in floats for user in node.users}
        run = compile_graph(module, examples, options={"dropout": dropout}, refused=refused)
        with fake_mode:
            traced = make_fx(lambda *inputs: run(*inputs), pre_dispatch=True)(*examples)
    if added := [str(guard.expr) for guard in guards[before:]]:
        del guards[before:]
        raise ShapeError(
            f"topsc.fuse: the fused program would be right only where {' and '.join(added)}\n"
            "hint: export with static sizes, or with a range for each dynamic size that keeps this"
        )

    originals = program.graph.find_nodes(op="placeholder")
    fused = fx.Graph()
    made: dict[fx.Node, fx.Node] = {}
    for node, original in zip(traced.graph.find_nodes(op="placeholder"), originals, strict=True):
        made[node] = fused.node_copy(original)
    results: Any = fused.graph_copy(traced.graph, made)
    fused.output(tuple(results))
    specs = [
        replace(spec, arg=replace(spec.arg, name=result.name)) if isinstance(result, fx.Node) else spec
        for spec, result in zip(program.graph_signature.output_specs, results, strict=True)
    ]
    signature = ExportGraphSignature(program.graph_signature.input_specs, specs)
    module = fx.GraphModule(traced, fused)
    fused.eliminate_dead_code(
        lambda node: not isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool) or node.is_impure()
    )
    module.recompile()
    return program._update(module, signature)
