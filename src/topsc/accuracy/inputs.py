"""Makes the tensors for a call that is known as plain data: copies of the user's, and random ones for the rest."""

from __future__ import annotations

from collections.abc import Container, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from topsc.dsl.check.spec import Call, TensorType
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import NOWHERE, Graph, Input, Map, Node, Output, Put, Rising, Scatter, Search, Take, topological
from topsc.runtime.host.dtypes import TORCH_DTYPES
from topsc.runtime.launch.evaluate import evaluate

_ALIGNMENT = 16


def make_arguments(
    arguments: Mapping[str, Any],
    call: Call,
    device: Any,
    frozen: Container[str | None],
    positive: bool,
    own: Mapping[Any, Tensor] = MappingProxyType({}),
) -> dict[str, Any]:
    """Floats are normal, or between 0 and 1 if `positive`. Integers that end up as indices are in range.

    `own` has the tensors that are not to be drawn, by their parameter and their place in its list.
    """
    device = torch.device(device)
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
    graph = call.instance.graph
    updates = graph.updates
    places = zip(graph.inputs, ((source.parameter, source.index) for source in call.instance.sources), strict=True)
    fixed = {node: laid_out_as(own[place], device) for node, place in places if place in own}
    made = {x: fixed[x] if x in fixed else _random(x, call, device, generator, positive) for x in graph.inputs}
    if generator is not None:
        _order_offsets(made, fixed, call, generator)
        _bring_indices_in_range(made, fixed, call, generator)
    by_source = {
        (source.parameter, source.index): made[node].requires_grad_(
            node.dtype.is_float and source.parameter not in frozen and node not in updates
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


def laid_out_as(tensor: Tensor, device: Any, dtype: torch.dtype | None = None) -> Tensor:
    """A copy in memory of its own, with the same strides and alignment, since a plan depends on those."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    offset = int(tensor.storage_offset()) % _ALIGNMENT
    memory = torch.empty(offset + span, dtype=dtype or tensor.dtype, device=device)
    memory[offset:].copy_(tensor.as_strided((span,), (1,)))
    return memory.as_strided(tensor.shape, tensor.stride(), offset).detach()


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


def _bring_indices_in_range(
    made: dict[Input, Tensor], fixed: Container[Input], call: Call, generator: torch.Generator
) -> None:
    """An index may be computed from an input, so the input's range shrinks until the index itself fits."""
    graph = call.instance.graph
    limits: dict[Input, int] = {}
    distinct: set[Input] = set()
    for node in graph.nodes():
        if not isinstance(node, Take | Scatter | Put):
            continue
        extent = (node.x if isinstance(node, Take) else node).shape[node.axis].evaluate(call.values)
        # What a take yields comes from its table, whatever its own index was.
        feeding = topological([node.index], lambda above: isinstance(above, Take))
        feeding += topological(above.x for above in feeding if isinstance(above, Take))
        sources = [x for x in feeding if isinstance(x, Input) and x.dtype.is_integer and x not in fixed]
        if any(isinstance(above, Rising | Search) for above in feeding):
            continue
        distinct.update(sources if isinstance(node, Put) or node.unique else ())
        limit = extent
        while sources and limit:
            for x in sources:
                limits[x] = min(limit, limits.get(x, limit), torch.iinfo(made[x].dtype).max)
                made[x].random_(0, limits[x], generator=generator)
                if x in distinct:  # as far as there are places
                    places = torch.randperm(limits[x], generator=generator, device=generator.device)
                    made[x].view(-1).copy_(places[torch.arange(made[x].numel(), device=places.device) % limits[x]])
            limit = 0 if _fits(node.index, extent, made, call, generator.device) else limit // 2


def _fits(index: Node, extent: int, made: dict[Input, Tensor], call: Call, device: torch.device) -> bool:
    graph = Graph("index", tuple(made), (Output("index", index),))
    (found,) = evaluate(graph, list(made.values()), call.values, device)
    return bool(((found.long() >= -extent) & (found.long() < extent) | (found == NOWHERE)).all())


def _order_offsets(made: dict[Input, Tensor], fixed: Container[Input], call: Call, generator: torch.Generator) -> None:
    """Offsets run from 0 to the end, and rows that are searched are sorted, if they are inputs."""
    ends: dict[Node, int] = {}
    for node in call.instance.graph.nodes():
        source = node.operands[0] if isinstance(node, Rising | Search) else node
        while isinstance(source, Map) and source.op == "promote":
            source = source.args[0]
        if source is node or not isinstance(source, Input) or source in fixed:
            continue
        if isinstance(node, Rising):
            end = ends[source] = min(node.end.evaluate(call.values), ends.get(source, 2**31))
            made[source].random_(0, end + 1, generator=generator)
            made[source][..., -1], made[source][..., 0] = end, 0
        made[source] = made[source].sort().values
