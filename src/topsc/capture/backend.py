"""The backend of `torch.compile(backend="topsc")`: Dynamo's graph again, with an op in the place of each region."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing

from topsc.capture import coverage, recomputing
from topsc.capture.building import GraphBuilder
from topsc.capture.checkpoints import restore_checkpoints
from topsc.capture.observing import observer
from topsc.capture.overlaps import checking_overlaps
from topsc.capture.trace import modes, reasons, seeds
from topsc.capture.trace.nodes import examples, line_of, name_of
from topsc.capture.trace.products import write_out_copies
from topsc.capture.trace.roles import Covered, Kept
from topsc.capture.trace.survey import Survey, survey
from topsc.capture.trace.symbols import Numbers
from topsc.runtime.dispatch.autograd import Fused

# A fused function may call `backward()`, and Dynamo would then trace the runtime. This costs nothing per call.
_frames: Any = torch._C._dynamo.eval_frame
_frames.set_code_exec_strategy(Fused.backward.__code__, _frames._FrameExecStrategy(*[_frames._FrameAction.SKIP] * 2))


@_disable_saved_tensors_hooks_during_tracing()  # a checkpoint around the first call would count fake tensors
def compile_graph(module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Regions are cut before autograd sees the graph, so each is differentiated whole, by topsc.

    `settings` are `torch.compile`'s `mode` and `options`, which are Inductor's and change nothing here.
    """
    restore_checkpoints(module.graph, module, lambda body: compile_graph(body, (), **settings))
    ending = getattr(module, "compile_subgraph_reason", None)
    graph_break = ending.reason if ending is not None and ending.graph_break else None
    dropout = bool((settings.get("options") or {}).get("dropout"))
    builder = build(module.graph, lambda refused: survey(module.graph, refused, dropout), graph_break is not None)
    if any(tensor.requires_grad for tensor in examples(module.graph.nodes)):
        # Newest first, a checkpoint might be recomputed by a later graph, which saves other tensors.
        _frames._set_lru_cache(False)
    run, roles = fx.GraphModule(module, builder.graph, "Fused").forward, builder.roles
    if any(isinstance(role, Covered) and role.targets for role in roles.values()):
        run = checking_overlaps(run, module)
    if modes.has_switches(module.graph):
        run = modes.restoring(run)
    if drawn := sum(map(seeds.is_seed, roles)):
        run = recomputing.counting(run, drawn)
    kept = [
        (name_of(node), role, line_of(node))
        for node, role in roles.items()
        if isinstance(role, Kept) and role.reason not in (None, reasons.CHECKPOINT)
    ]
    coverage.note(roles.values())

    def fused(*args: Any) -> Any:
        if (watching := observer()) is None:
            return run(*args)
        with watching.graph(builder.numbers.sources, args, kept, graph_break):
            return run(*args)

    return fused


def build(graph: fx.Graph, surveyed: Callable[[dict[fx.Node, str]], Survey], breaks: bool = False) -> GraphBuilder:
    """Tries again until each region can be written. `surveyed` takes the nodes that are refused, with the reasons."""
    numbers = Numbers(graph)
    numbers.answer_size_questions()
    write_out_copies(graph, numbers)
    refused: dict[fx.Node, str] = {}
    hubless: set[fx.Node] = set()
    while True:
        builder = GraphBuilder(surveyed(refused), numbers, breaks, hubless)
        if not builder.refused and not builder.hubless:
            return builder
        refused |= builder.refused
        hubless |= builder.hubless
