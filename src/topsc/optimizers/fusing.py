"""Gives one optimizer a fused `step`. It keeps its class, and so everything but the step is PyTorch's."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from topsc.optimizers.methods import METHODS, UpdateMethod
from topsc.optimizers.stepping import Stepper, own_step

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def fuse_optimizer(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Makes the step of an AdamW, an Adam or an SGD a launch or two. It is changed in place, and returned."""
    if isinstance(optimizer, getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", ())):
        wrapper: Any = optimizer
        fuse_optimizer(wrapper.optimizer)
        wrapper.__setstate__({})  # with a GradScaler it holds the step that it has wrapped, and this takes it anew
    elif not isinstance(getattr(vars(optimizer).get("__reduce_ex__"), "__self__", None), _FusedStep):
        step = _FusedStep(optimizer, _method_of(optimizer))
        vars(optimizer).update(step=step, __reduce_ex__=step.reduced)
    return optimizer


def _method_of(optimizer: Optimizer) -> type[UpdateMethod]:
    kind, name = type(optimizer), type(optimizer).__name__
    method = next((method for method in METHODS if isinstance(optimizer, method.kind)), None)
    if method is None:
        raise TypeError(f"topsc.fuse takes the AdamW, Adam or SGD of torch.optim, not {kind.__module__}.{name}")
    if own_step(kind) is not own_step(method.kind):
        raise TypeError(f"topsc.fuse cannot fuse {name}, which overrides step; a step hook can do the rest of its work")
    if any("_init_group" in vars(base) and not base.__module__.startswith("torch.optim.") for base in kind.__mro__):
        raise TypeError(f"topsc.fuse cannot fuse {name}, which overrides _init_group, a part of its step")
    if (step := vars(optimizer).get("step")) is not None:
        is_schedulers = hasattr(step, "_wrapped_by_lr_sched")
        if getattr(step, "__wrapped__" if is_schedulers else "__func__", None) is not kind.step:
            raise TypeError(f"the step of this {name} has been replaced; call topsc.fuse before whatever replaces it")
    return method


class _FusedStep:
    """It holds its optimizer weakly, so that the state is freed as soon as the optimizer is dropped.

    An LR scheduler wraps `step` to learn that it has been called. This does that wrapper's work, so it serves the
    schedulers that were made before it and those that come later.
    """

    _wrapped_by_lr_sched = True

    def __init__(self, optimizer: Optimizer, method: type[UpdateMethod]) -> None:
        self._held = weakref.ref(optimizer)
        self._step = Optimizer.profile_hook_step(Stepper(method).step)
        self.__name__, self.__doc__ = "step", method.kind.step.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(self._called(), *args, **kwargs)

    @torch.compiler.disable  # the Dynamo of torch 2.11 fails on setting an attribute of what is held weakly
    def _called(self) -> Optimizer:
        optimizer = self._optimizer()
        optimizer._opt_called = True
        return optimizer

    def reduced(self, protocol: int) -> Any:
        """A copy or a pickle of the optimizer gets a step of its own."""
        optimizer = self._optimizer()
        recipe = type(optimizer).__reduce_ex__(optimizer, protocol)  # type: ignore[call-arg]
        match recipe:
            case (make, arguments, dict(state), *rest):
                state = {name: value for name, value in state.items() if name not in ("step", "__reduce_ex__")}
                return _made_fused, (make, arguments), state, *rest
        return recipe

    def _optimizer(self) -> Any:
        if (optimizer := self._held()) is None:
            raise ReferenceError("the optimizer of this step is gone: keep the optimizer, and not only its step")
        return optimizer


def _made_fused(make: Callable[..., Optimizer], arguments: tuple[Any, ...]) -> Optimizer:
    """An optimizer that is yet to get its state. Users' pickles name this function and hold its two arguments."""
    return fuse_optimizer(make(*arguments))
