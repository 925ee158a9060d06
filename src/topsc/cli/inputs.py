"""Makes random tensors for a call that is known as plain data."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from topsc.dsl.check.spec import Call, TensorType
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Graph, Input, Node, Output, Scatter, Take, topological
from topsc.runtime.host.dtypes import TORCH_DTYPES
from topsc.runtime.launch.evaluate import evaluate


def make_arguments(
    arguments: Mapping[str, Any], call: Call, device: Any, frozen: Container[str | None], positive: bool
) -> dict[str, Any]:
    """Floats are normal, or between 0 and 1 if `positive`. Integers that end up as indices are in range."""
    device = torch.device(device)
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
    graph = call.instance.graph
    made = {node: _random(node, call, device, generator, positive) for node in graph.inputs}
    if generator is not None:
        _bring_indices_in_range(made, call, generator)
    by_source = {
        (source.parameter, source.index): made[node].requires_grad_(
            node.dtype.is_float and source.parameter not in frozen
        )
        for source, node in zip(call.instance.sources, graph.inputs, strict=True)
    }

    def argument(name: str, value: Any, index: int | None = None) -> Any:
        if isinstance(value, list):
            return [argument(name, item, place) for place, item in enumerate(value)]
        if isinstance(value, TensorType):
            return by_source[name, index]
        return TORCH_DTYPES[value] if isinstance(value, DType) else value

    return {name: argument(name, value) for name, value in arguments.items()}


def _random(node: Input, call: Call, device: torch.device, generator: torch.Generator | None, positive: bool) -> Tensor:
    shape, dtype = [extent.evaluate(call.values) for extent in node.shape], TORCH_DTYPES[node.dtype]
    if generator is None:
        return torch.empty(shape, dtype=dtype, device=device)
    if node.dtype.is_float:
        drawn = torch.empty(shape, dtype=TORCH_DTYPES[node.dtype.wide], device=device)
        return (drawn.uniform_(0.1, 0.9, generator=generator) if positive else drawn.normal_(generator=generator)).to(
            dtype
        )
    low, high = (0, 2) if node.dtype is DType.bool else (1, 10)  # never 0, since it may be a divisor
    return torch.randint(low, high, shape, generator=generator, device=device).to(dtype)


def _bring_indices_in_range(made: dict[Input, Tensor], call: Call, generator: torch.Generator) -> None:
    """An index may be computed from an input, so the input's range shrinks until the index itself fits."""
    graph = call.instance.graph
    limits: dict[Input, int] = {}
    for node in graph.nodes():
        if not isinstance(node, Take | Scatter):
            continue
        extent = (node.x.shape[node.axis] if isinstance(node, Take) else node.extent).evaluate(call.values)
        # What a take yields comes from its table, whatever its own index was.
        feeding = topological([node.index], lambda above: isinstance(above, Take))
        feeding += topological(above.x for above in feeding if isinstance(above, Take))
        sources = [x for x in feeding if isinstance(x, Input) and x.dtype.is_integer]
        limit = extent
        while sources and limit:
            for x in sources:
                limits[x] = min(limit, limits.get(x, limit), torch.iinfo(made[x].dtype).max)
                made[x].random_(0, limits[x], generator=generator)
            limit = 0 if _fits(node.index, extent, made, call, generator.device) else limit // 2


def _fits(index: Node, extent: int, made: dict[Input, Tensor], call: Call, device: torch.device) -> bool:
    graph = Graph("index", tuple(made), (Output("index", index),))
    (found,) = evaluate(graph, list(made.values()), call.values, device)
    return bool(((found.long() >= -extent) & (found.long() < extent)).all())
