"""Makes a captured checkpoint a real one again.

Dynamo's op only marks its body for AOTAutograd. Run as it is, it saves everything in torch 2.11, and in later versions
draws other random numbers when it recomputes, so that `dropout` gets a wrong gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx, nn
from torch.utils.checkpoint import checkpoint


def restore_checkpoints(graph: fx.Graph, module: fx.GraphModule) -> None:
    """In the graph, and in the bodies that it calls, which `module` holds."""
    _restore(graph)
    for body in module.modules():
        if body is not module and isinstance(body, fx.GraphModule) and _restore(body.graph):
            body.recompile()


def _restore(graph: fx.Graph) -> bool:
    marks = [node for node in graph.nodes if node.target is torch.ops.higher_order.tag_activation_checkpoint]
    for node in marks:
        node.target = _checkpointed
    return bool(marks)


def _checkpointed(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    # Dynamo made arguments of all that the body reads. As the checkpoint's, weights would be copied by saved-tensor
    # hooks, and buffers could not change.
    tensors = {place: x for place, x in enumerate(args) if isinstance(x, torch.Tensor)}
    places = [place for place, x in tensors.items() if x.requires_grad and not isinstance(x, nn.Parameter)]
    devices = {x.device for x in tensors.values()} - {tensors[place].device for place in places}
    anchors = [torch.empty(0, device=device) for device in devices]  # a checkpoint finds generators through tensors
    closed_over = {place: argument for place, argument in enumerate(args) if place not in places}

    def run(*given: Any) -> Any:
        rest = iter(given)
        return body.forward(*[closed_over[place] if place in closed_over else next(rest) for place in range(count)])

    count, options["use_reentrant"] = len(args), False
    if "_checkpoint_context_fn" in body.meta:
        options["context_fn"] = body.meta["_checkpoint_context_fn"]
    return checkpoint(run, *[args[place] for place in places], *anchors, **options)
