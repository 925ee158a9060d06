"""Checks a contender's results and gradients against the right answer, before it is timed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from topsc.accuracy import errors
from topsc.accuracy.answers import Answers, with_gradients
from topsc.bench.workload import Contender, Workload, differentiable, tensors
from topsc.runtime.host.dtypes import DTYPES

_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_EIGHT_BITS = 0.1


def cotangents_for(results: Any) -> list[Tensor]:
    """Laid out as the results, with values that depend on their shapes alone and that bf16 holds exactly."""
    made = []
    for place, result in enumerate(differentiable(results)):
        generator = torch.Generator(result.device).manual_seed(1 + place)
        drawn = torch.randn(result.shape, generator=generator, device=result.device).bfloat16()
        made.append(torch.empty_like(result).copy_(drawn))
    return made


class Answer:
    """A workload's results and gradients. `tolerance` is the error that the narrowest float among them explains."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        given = workload.arguments(device)
        with torch.no_grad():
            ends = tensors([given, workload.op(*workload.arguments("meta"))])
        floats = [_TOLERANCES.get(tensor.dtype, _EIGHT_BITS) for tensor in ends if tensor.is_floating_point()]
        self.tolerance = max(floats, default=0.0)
        self.changed = [at for at, each in enumerate(workload.op.spec.parameters[: len(given)]) if each.mutable]
        self.expected = _run(
            workload.exact or workload.reference, given if workload.exact else _widened(given), self.changed
        )

    def error_of(self, function: Contender) -> float:
        """The worst, over results and gradients, of the norm of the error over the norm of the answer."""
        found = _run(function, self.workload.arguments(self.device), self.changed)
        if len(found) != len(self.expected):
            return math.inf
        return max(map(_error, found, self.expected), default=0.0)


def _run(function: Contender, given: Sequence[Any], changed: Sequence[int]) -> Answers:
    """The results, the arguments that are `changed` in place, and then the gradients if they are on."""
    torch.manual_seed(0)  # for dropout
    results = function(*given)
    ends = [*tensors(results), *tensors([given[place] for place in changed])]
    if not torch.is_grad_enabled():
        return [*ends]
    cotangents = iter(cotangents_for(results))
    return with_gradients(ends, differentiable(given), [next(cotangents) if y.requires_grad else y for y in ends])


def _widened(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_widened(item) for item in value]
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.detach().to(_wider(value)).requires_grad_(value.requires_grad)
    return value


def _wider(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.itemsize < 4 else torch.float64


def _error(found: Tensor | None, expected: Tensor | None) -> float:
    model = expected if found is None else found
    if model is None:
        return 0.0
    error = errors.measured("", DTYPES[model.dtype], found, expected, 0).error
    return math.inf if error and not model.is_floating_point() else error
