"""Makes a captured checkpoint a real one again, around its fused body.

Dynamo's op only marks its body for AOTAutograd. Run as it is, it saves everything in torch 2.11, and in later versions
draws other random numbers when it recomputes, so that `dropout` gets a wrong gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

from topsc.capture.trace import modes

Compiler = Callable[[fx.GraphModule], Callable[..., Any]]


def restore_checkpoints(graph: fx.Graph, module: fx.GraphModule, compiler: Compiler) -> None:
    """`module` holds the bodies that the graph calls. Those of other higher-order ops stay unfused."""
    fused: set[nn.Module] = set()
    with modes.followed() as follow:  # a body is traced in the modes that it will run in
        for node in graph.nodes:
            if not follow(node) and node.target is torch.ops.higher_order.tag_activation_checkpoint:
                body = module.get_submodule(node.args[0].target)
                assert isinstance(body, fx.GraphModule)
                node.target, node.args = _checkpointing(compiler(body), body.meta), node.args[1:]
                node.meta["is_checkpoint"] = True
                fused.update(body.modules())
    for other in module.children():
        if isinstance(other, fx.GraphModule) and other not in fused:
            restore_checkpoints(other.graph, other, _unfused)
            other.recompile()


def _unfused(body: fx.GraphModule) -> Callable[..., Any]:
    restore_checkpoints(body.graph, body, _unfused)
    body.recompile()
    return body.forward


def _checkpointing(body: Callable[..., Any], meta: dict[str, Any]) -> Callable[..., Any]:
    def checkpointed(*args: Any, **options: Any) -> Any:
        # Dynamo made arguments of all that the body reads. As the checkpoint's, weights would be copied by saved-tensor
        # hooks, and buffers could not change.
        tensors = {place: x for place, x in enumerate(args) if isinstance(x, torch.Tensor)}
        places = [place for place, x in tensors.items() if x.requires_grad and not isinstance(x, nn.Parameter)]
        devices = {x.device for x in tensors.values()} - {tensors[place].device for place in places}
        anchors = [torch.empty(0, device=device) for device in devices]  # a checkpoint finds generators through tensors
        closed_over = {place: argument for place, argument in enumerate(args) if place not in places}

        def run(*given: Any) -> Any:
            rest = iter(given)
            return body(*[closed_over[place] if place in closed_over else next(rest) for place in range(count)])

        count, options["use_reentrant"] = len(args), False
        if "_checkpoint_context_fn" in meta:
            options["context_fn"] = meta["_checkpoint_context_fn"]
        return checkpoint(run, *[args[place] for place in places], *anchors, **options)

    return checkpointed
