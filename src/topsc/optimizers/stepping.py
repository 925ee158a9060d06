"""One step of a fused optimizer: the updates that kernels can make, and PyTorch's own step for the others."""

from __future__ import annotations

import inspect
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from topsc.grammar.errors import ShapeError
from topsc.optimizers import batches
from topsc.optimizers.methods import SHAPED, ParameterGroup, ParameterUpdate, UpdateMethod
from topsc.runtime.host import private

_PLAIN = frozenset([Tensor, nn.Parameter])
_FLOATS = frozenset([torch.float16, torch.bfloat16, torch.float32, torch.float64])
_RUNS_HOOKS = Optimizer.profile_hook_step(lambda: None).__code__

_Left = list[tuple[ParameterGroup, Tensor]]


def own_step(kind: type[Optimizer]) -> Callable[..., Any]:
    """A class's `step`, without the wrapper in which PyTorch runs the hooks."""
    step: Callable[..., Any] = kind.step
    return inspect.unwrap(step, stop=lambda function: getattr(function, "__code__", None) is not _RUNS_HOOKS)


class Stepper:
    """It keeps no tensor between steps, since users replace the state, the groups and the parameters' data at will."""

    def __init__(self, method: type[UpdateMethod]) -> None:
        self.method = method
        self._budget = batches.PlanBudget()
        self._warned: set[str] = set()

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update(optimizer)
        return loss

    @torch.compiler.disable
    @torch.no_grad()
    def _update(self, optimizer: Optimizer) -> None:
        method = self.method(optimizer)
        alike, left = self._sorted(optimizer, method)
        for cause, pairs in left.items():
            self._leave(optimizer, pairs, cause)
        is_whole = self._budget.allows([update.parameter for updates in alike.values() for update in updates])
        for (device, _), updates in alike.items():
            for batch in (batches.whole if is_whole else batches.by_layout)(updates):
                try:
                    arguments = batches.update_all(method, batch, device)
                except ShapeError as error:  # nothing has been written
                    cause = f"the update refuses its tensors ({str(error).splitlines()[0]})"
                    self._leave(optimizer, [(update.group, update.parameter) for update in batch], cause)
                else:
                    method.finish(batch, arguments)

    def _sorted(
        self, optimizer: Optimizer, method: UpdateMethod
    ) -> tuple[dict[tuple[torch.device, tuple[str, ...]], list[ParameterUpdate]], dict[str, _Left]]:
        """The updates that can share a call, and by cause the parameters that PyTorch must update."""
        alike: dict[tuple[torch.device, tuple[str, ...]], list[ParameterUpdate]] = defaultdict(list)
        left: dict[str, _Left] = defaultdict(list)
        for group in optimizer.param_groups:
            refusal = _group_refusal(optimizer, group, method)
            placed: dict[torch.device, list[Tensor]] = defaultdict(list)
            has_others = False
            for p in group["params"]:
                if (grad := p.grad) is None:
                    continue
                if refusal or not _is_usual(p, grad):
                    if cause := refusal or _refusal(p, grad):
                        left[cause].append((group, p))
                        continue
                    has_others = True
                placed[p.device].append(p)
            for device, ps in placed.items():
                updates = list(method.updates(group, ps, device))
                alike[device, updates[0].lists] += map(_made_usual, updates) if has_others else updates
        return alike, left

    def _leave(self, optimizer: Optimizer, pairs: _Left, cause: str) -> None:
        """Runs PyTorch's step on a stand-in that has the optimizer's state, and only these parameters."""
        if cause not in self._warned:
            self._warned.add(cause)
            what = f"{len(pairs)} parameter{'s' * (len(pairs) > 1)} of this {type(optimizer).__name__}"
            warnings.warn(f"topsc.fuse leaves {what} to PyTorch's own step: {cause}", stacklevel=_outside())
        groups = {id(group): {**group, "params": []} for group, _ in pairs}
        for group, p in pairs:
            groups[id(group)]["params"].append(p)
        plain = object.__new__(self.method.kind)
        vars(plain).update(vars(optimizer), param_groups=list(groups.values()))
        own_step(self.method.kind)(plain)


def _group_refusal(optimizer: Optimizer, group: ParameterGroup, method: UpdateMethod) -> str | None:
    if group["differentiable"] or optimizer.defaults["differentiable"]:
        return "differentiable=True"
    return "grad_scale or found_inf, for a group without fused=True" if method.scaling and not group["fused"] else None


def _is_usual(p: Tensor, grad: Tensor) -> bool:
    is_plain = type(p) in _PLAIN and type(grad) is Tensor and grad.layout is torch.strided
    return is_plain and p.dtype in _FLOATS and p.ndim > 0


def _refusal(p: Tensor, grad: Tensor) -> str | None:
    if _is_sharded(p) and _is_sharded(grad):
        places = [(tensor.device_mesh, tensor.placements) for tensor in (p, grad)]  # type: ignore[attr-defined]
        if places[0] != places[1] or any(placement.is_partial() for placement in places[0][1]):
            return "a DTensor whose shards cannot each be updated alone"
        p, grad = _local(p), _local(grad)
    for tensor in (p, grad):
        kind: Any = type(tensor)
        has_own_functions = kind not in _PLAIN and kind.__torch_function__ is not nn.Parameter.__torch_function__
        if private.dispatches(tensor) or has_own_functions:
            return f"the tensor subclass {kind.__name__}"
    if grad.layout is not torch.strided:
        return "a sparse gradient"
    if p.is_complex():
        return "a complex gradient"
    return None if p.dtype in _FLOATS else f"the dtype {p.dtype}"


def _made_usual(update: ParameterUpdate) -> ParameterUpdate:
    """With this rank's shards, and with an axis: a 0-d tensor's new values would go through scratch."""
    count = sum(name in SHAPED for name in update.lists)
    own: Sequence[Tensor] = update.tensors[:count]
    if _is_sharded(update.parameter):
        torch.autograd.graph.increment_version([own[0], *own[2:]])  # a shard has a counter of its own
        own = [_local(tensor) for tensor in own]
    own = [tensor if tensor.ndim else tensor[None] for tensor in own]
    return update._replace(tensors=(*own, *update.tensors[count:]))


def _is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if _is_sharded(tensor) else tensor


def _outside() -> int:
    """The `stacklevel` of the first caller that is neither PyTorch's nor topsc's."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "topsc"):
        level, frame = level + 1, frame.f_back
    return level
