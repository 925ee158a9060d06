"""Follows a graph's switches of the grad mode and of autocast, so that each node is traced as it will run."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

_ENTER = (torch.amp._enter_autocast, torch.autograd.grad_mode._enter_inference_mode)
_EXIT = (torch.amp._exit_autocast, torch.autograd.grad_mode._exit_inference_mode)


@contextlib.contextmanager
def followed() -> Iterator[Callable[[fx.Node], bool]]:
    """Gives a function that carries out a node if it is such a switch, and says whether it was one."""
    entered: dict[Any, Any] = {}

    def follow(node: fx.Node) -> bool:
        target: Any = node.target
        if target in _ENTER:
            entered[node] = target(*node.args)
        elif target in _EXIT:
            if node.args[0] in entered:
                target(entered.pop(node.args[0]))
        elif target is torch._C._set_grad_enabled:
            torch.set_grad_enabled(bool(node.args[0]))
        else:
            return False
        return True

    with torch.set_grad_enabled(torch.is_grad_enabled()):
        try:
            yield follow
        finally:
            for mode in reversed(entered.values()):
                mode.__exit__(None, None, None)


def has_switches(graph: fx.Graph) -> bool:
    return any(node.target in (*_ENTER, torch._C._set_grad_enabled) for node in graph.nodes)


def restoring(run: Callable[..., Any]) -> Callable[..., Any]:
    """A graph has no `finally`. After an error, this leaves the `with` blocks that the graph's code was in."""

    def guarded(*args: Any) -> Any:
        had_gradients = torch.is_grad_enabled()
        try:
            return run(*args)
        except BaseException as error:
            # The generated code lets go of a mode as it leaves it.
            _, (frame, _), *_ = traceback.walk_tb(error.__traceback__)
            for value in reversed(list(frame.f_locals.values())):
                if isinstance(value, torch.autocast | torch.inference_mode | torch._C._InferenceMode):
                    value.__exit__(None, None, None)
            torch.set_grad_enabled(had_gradients)
            raise

    return guarded
