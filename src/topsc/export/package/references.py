"""Works out what a package's test expects: the graph as written, as PyTorch ops in float64. No kernel is run.

A large call is stored small. An input repeats a short run of values, and of an answer only a sample is kept.
`shipped_checks.py` reads what this writes.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from topsc.accuracy import errors
from topsc.accuracy.comparing import Trial, drawn
from topsc.accuracy.inputs import make_arguments
from topsc.dsl.check.binding import label
from topsc.dsl.check.spec import Call
from topsc.dsl.ir.graph import Node, Put, Rising, Scatter, Search, Take, topological
from topsc.dsl.symbolic import host_floats
from topsc.dsl.text.names import unused_name
from topsc.export.package.cases import StoredCall
from topsc.grammar.errors import TopsError
from topsc.runtime.host.dtypes import TORCH_DTYPES

_PERIOD = 8191  # a prime, so that neighbouring rows differ
_SAMPLE = 4096


@dataclass
class References:
    """`omissions` has a sentence for each call that has none."""

    cases: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    omissions: list[str] = field(default_factory=list)

    def as_json(self) -> str:
        return json.dumps(self.cases, indent=2, allow_nan=False) + "\n"

    def as_safetensors(self) -> bytes:
        return save(self.tensors)


def work_out(calls: Iterable[StoredCall]) -> References:
    found, names = References(), set[str]()
    for stored in calls:
        name = unused_name(stored.name, names)
        try:
            with torch.random.fork_rng(devices=[]):
                trial = _trial(stored)
        except TopsError as error:
            found.omissions.append(f"{name} is not tested: {error}")
        else:
            found.cases[name] = _Case(name, stored, trial, found.tensors).described()
    return found


def _trial(stored: StoredCall) -> Trial:
    if (plain := stored.arguments) is None:
        raise TopsError("its kernels serve no call that is small enough to work out in float64")
    call = stored.spec.bind(plain)
    whole = _addressing(call)

    def draw(device: str, positive: bool) -> dict[str, Any]:
        arguments = make_arguments(plain, call, device, stored.frozen, positive)
        for node, source in zip(call.instance.graph.inputs, call.instance.sources, strict=True):
            if source.parameter and node not in whole:
                value = arguments[source.parameter]
                _repeat((value if source.index is None else value[source.index]).detach())
        return arguments

    generator, cotangents = torch.Generator().manual_seed(1), {}
    for place, output in enumerate(call.instance.graph.outputs):
        values = torch.randn([extent.evaluate(call.values) for extent in output.node.shape], generator=generator)
        cotangents[place] = _repeat(values).to(TORCH_DTYPES[output.node.dtype])
    return drawn(stored.spec, call, draw, "cpu", cotangents)


def _addressing(call: Call) -> set[Node]:
    """The values that indices and offsets are made from, which need not stay valid if they are repeated."""
    roots: list[Node] = []
    for node in call.instance.graph.nodes():
        roots += [node.index] if isinstance(node, Take | Scatter | Put) else []
        roots += node.operands[:1] if isinstance(node, Rising | Search) else []
    searches = any(isinstance(node, Search) for node in call.instance.graph.nodes())
    return {node for node in topological(roots) if searches or not node.dtype.is_float}


def _repeat(tensor: Tensor) -> Tensor:
    flat = tensor.view(-1)
    flat.copy_(flat[:_PERIOD].repeat(math.ceil(flat.numel() / _PERIOD))[: flat.numel()])
    return tensor


class _Case:
    """One entry of `cases.json`, whose tensors go into `tensors`."""

    def __init__(self, name: str, stored: StoredCall, trial: Trial, tensors: dict[str, Tensor]) -> None:
        self.name, self.stored, self.trial, self.tensors = name, stored, trial, tensors

    def described(self) -> dict[str, Any]:
        trial, instance = self.trial, self.trial.instance
        outputs, sources = instance.graph.outputs, instance.sources
        labels = {
            node.name: label(source.parameter or "", source.index)
            for node, source in zip(instance.graph.inputs, sources, strict=True)
        }
        seeds = [int(x) for x, source in zip(trial.inputs, sources, strict=True) if source.parameter is None]
        numbers = [n for item in instance.results.items for n in item.numbers]
        gradients = {
            name: self._answer(place, f"gradient of {name}")
            for place, (name, x) in enumerate(zip(labels.values(), trial.inputs, strict=True), len(outputs))
            if x.requires_grad
        }
        results = {output.name: place for place, output in enumerate(outputs) if output.alias != "into"}
        return {
            "op": trial.spec.name,
            "elements": max((x.numel() for x in (*trial.inputs, *trial.exact) if x is not None), default=0),
            "arguments": {name: self._argument(name, value) for name, value in trial.arguments.items()},
            "seed": seeds[0] if seeds else None,
            "results": {name: self._answer(place, f"result {name}") for name, place in results.items()},
            "numbers": [self._argument("", host_floats.evaluate(n, trial.call.values)) for n in numbers],
            "changed": {
                labels[output.like]: self._answer(place, f"changed {labels[output.like]}")
                for place, output in enumerate(outputs)
                if output.alias == "into" and output.like
            },
            "cotangents": {
                name: self._given(f"cotangent of {name}", trial.cotangents[place])
                for name, place in results.items()
                if gradients and outputs[place].node.dtype.is_float
            },
            "gradients": gradients,
        }

    def _argument(self, name: str, value: Any, index: int | None = None) -> Any:
        if isinstance(value, list):
            return [self._argument(name, item, place) for place, item in enumerate(value)]
        if isinstance(value, Tensor):
            order = self.stored.orders.get(name)
            return self._given(label(name, index), value) | ({"order": order} if order else {})
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value

    def _given(self, title: str, tensor: Tensor) -> dict[str, Any]:
        flat = tensor.detach().flatten()
        bits = flat.view(torch.uint8)
        is_repeated = flat.numel() > _PERIOD and torch.equal(_repeat(flat.clone()).view(torch.uint8), bits)
        return {"values": self._kept(title, flat[:_PERIOD] if is_repeated else flat), "shape": list(tensor.shape)}

    def _answer(self, place: int, title: str) -> Mapping[str, Any]:
        """An absent gradient is zero."""
        trial = self.trial
        node, exact = trial.nodes[place], trial.exact[place]
        shape = [extent.evaluate(trial.call.values) for extent in node.shape]
        flat = torch.zeros(math.prod(shape)) if exact is None else exact.detach().flatten()
        step = max(1, math.ceil(flat.numel() / _SAMPLE))
        while math.gcd(step, max(1, flat.numel())) > 1:  # so that the sample meets every column
            step += 1
        limit = trial.limit(place)
        if exact is not None:
            limit = max(limit, errors.widest_limit(trial.pytorchs_error(place)))
        # f32 is far finer than the limit, and hides the last bits of a sum, which depend on the number of threads.
        kept = node.dtype.wide if node.dtype.is_float else node.dtype
        return {
            "values": self._kept(title, flat[::step].to(TORCH_DTYPES[kept])),
            "step": step,
            "shape": shape,
            "dtype": node.dtype.torch_name,
            "limit": float(f"{limit:.1e}"),
        }

    def _kept(self, title: str, tensor: Tensor) -> str:
        self.tensors[key := f"{self.name}: {title}"] = tensor.clone(memory_format=torch.contiguous_format)
        return key
