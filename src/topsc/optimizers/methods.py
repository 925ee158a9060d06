"""What each optimizer's step is in terms of `updates.tops`: its state, as PyTorch keeps it, and its rows of options."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from topsc.api.loading import Ops, load
from topsc.runtime.launch import tables

ParameterGroup = dict[str, Any]
SHAPED = ("ps", "gs", "ms", "vs", "peaks", "buffers")
"""The lists whose items have their parameter's shape. They come before the others."""


@functools.cache
def ops() -> Ops:
    return load(Path(__file__).with_name("updates.tops"))


class ParameterUpdate(NamedTuple):
    """One parameter's part of a launch. `tensors` has its item of each of the op's `lists`, and `row` its options."""

    group: ParameterGroup
    parameter: Tensor
    lists: tuple[str, ...]
    tensors: tuple[Tensor, ...]
    row: tuple[float, ...]


class UpdateMethod:
    """One step of one optimizer. `scaling` has the tensors that a `GradScaler` has left on it."""

    kind: type[Optimizer]
    op: str

    def __init__(self, optimizer: Optimizer) -> None:
        self.state = optimizer.state
        found = {name: getattr(optimizer, name, None) for name in ("grad_scale", "found_inf")}
        self.scaling = {name: tensor for name, tensor in found.items() if tensor is not None}

    def updates(self, group: ParameterGroup, ps: Sequence[Tensor], device: torch.device) -> Iterator[ParameterUpdate]:
        """For parameters of one group on one device. A step that is not taken must find the state as good as before."""
        raise NotImplementedError

    def finish(self, updates: Sequence[ParameterUpdate], arguments: dict[str, Any]) -> None:
        """After the op has been called for these updates, with these arguments."""
        raise NotImplementedError


class AdamMethod(UpdateMethod):
    kind, op = Adam, "adam"

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._steps: dict[int, Tensor] = {}  # by the parameter's id

    def updates(self, group: ParameterGroup, ps: Sequence[Tensor], device: torch.device) -> Iterator[ParameterUpdate]:
        if tables.is_capturing(device) and not group["capturable"]:
            raise RuntimeError("a CUDA graph can capture an optimizer's step only if it has capturable=True")
        counts_there = bool(group["fused"] or group["capturable"])
        given = {"lrs": group["lr"], "beta1s": group["betas"][0], "beta2s": group["betas"][1]}
        there = _on_device(given, device) if counts_there else {}
        lr, beta1, beta2 = (0.0 if name in there else float(value) for name, value in given.items())
        weight_decay = float(group["weight_decay"])
        decays = (0.0, weight_decay) if group["decoupled_weight_decay"] else (weight_decay, 0.0)
        options = (lr, _sign(group), *decays, 1 - beta1, 1 - beta2, float(group["eps"]))
        row_at = functools.cache(lambda count: (*options, 1 - beta1**count, 1 - beta2**count))
        amsgrad, shared = bool(group["amsgrad"]), tuple(there.values())
        lists = ("ps", "gs", "ms", "vs", *["peaks"] * amsgrad, *["steps"] * counts_there, *there)
        for p in ps:
            state = self.state[p] or self._begin(group, p)
            tensors: Any = p, p.grad, state["exp_avg"], state["exp_avg_sq"]
            if amsgrad:
                tensors += (state["max_exp_avg_sq"],)
            if counts_there:
                yield ParameterUpdate(group, p, lists, (*tensors, state["step"], *shared), row_at(0))
            else:
                step = self._steps[id(p)] = state["step"]
                yield ParameterUpdate(group, p, lists, tensors, row_at(step.item() + 1))

    def _begin(self, group: ParameterGroup, p: Tensor) -> dict[str, Tensor]:
        is_wide = torch.get_default_dtype() is torch.float64 and not group["fused"]
        device = p.device if group["fused"] or group["capturable"] else "cpu"
        state: dict[str, Tensor] = self.state[p]
        state["step"] = torch.zeros((), dtype=torch.float64 if is_wide else torch.float32, device=device)
        for name in ("exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group["amsgrad"])):
            state[name] = torch.zeros_like(p)
        return state

    def finish(self, updates: Sequence[ParameterUpdate], arguments: dict[str, Any]) -> None:
        if "steps" in arguments:
            ops().count(arguments["steps"], arguments.get("found_inf"))
        else:
            steps = [self._steps[id(update.parameter)] for update in updates]
            # Given a number, PyTorch would make a tensor of it for each count.
            torch._foreach_add_(steps, [torch.ones((), device="cpu")] * len(steps))


class SGDMethod(UpdateMethod):
    kind, op = SGD, "sgd"

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._begun: dict[Tensor, Tensor] = {}

    def updates(self, group: ParameterGroup, ps: Sequence[Tensor], device: torch.device) -> Iterator[ParameterUpdate]:
        there = _on_device({"lrs": group["lr"]}, device) if group["fused"] else {}
        momentum, shared = float(group["momentum"]), tuple(there.values())
        options = (0.0 if there else float(group["lr"]), _sign(group), float(group["weight_decay"]), momentum)
        first, later = ((*options, rate, float(group["nesterov"])) for rate in (1.0, 1 - float(group["dampening"])))
        lists = ("ps", "gs", *["buffers"] * (momentum != 0), *there)
        for p in ps:
            grad: Any = p.grad
            if momentum == 0:
                yield ParameterUpdate(group, p, lists, (p, grad, *shared), later)
            elif (buffer := self.state[p].get("momentum_buffer")) is not None:
                yield ParameterUpdate(group, p, lists, (p, grad, buffer, *shared), later)
            else:
                buffer = self._begun[p] = torch.zeros_like(grad)
                yield ParameterUpdate(group, p, lists, (p, grad, buffer, *shared), first)

    def finish(self, updates: Sequence[ParameterUpdate], arguments: dict[str, Any]) -> None:
        """The first gradient is not dampened, so only a step that was taken leaves a buffer."""
        begun = [update.parameter for update in updates if update.parameter in self._begun] if self._begun else []
        if begun and not arguments.get("found_inf"):
            for p in begun:
                self.state[p]["momentum_buffer"] = self._begun[p]


METHODS = AdamMethod, SGDMethod


def _sign(group: ParameterGroup) -> float:
    return -1.0 if group["maximize"] else 1.0


def _on_device(options: dict[str, Any], device: torch.device) -> dict[str, Tensor]:
    """The options that the kernel reads. The host would wait for them, and a CUDA graph would not follow them."""
    tensors = {name: value for name, value in options.items() if isinstance(value, Tensor)}
    return {name: value.to(device).reshape(()) for name, value in tensors.items() if value.device.type == device.type}
