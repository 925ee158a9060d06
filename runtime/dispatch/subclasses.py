"""Finds the handler for a tensor subclass that needs more than the dispatcher gives it, such as a sharded tensor."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

Handler = Callable[[Any, dict[str, Any], list[Tensor] | None], Any]
"""Takes the op, its arguments by name and the tensors of `out` (or None), and gives what the call returns."""

_handlers: dict[str, Callable[[], Handler]] = {}


def register(class_path: str, handler: Callable[[], Handler]) -> None:
    """Sends calls with a tensor of the class `module.Name` to `handler()`. Neither is imported until then."""
    _handlers[class_path] = handler


def handler_for(tensors: Iterable[Tensor]) -> Handler | None:
    for kind in dict.fromkeys(map(type, tensors)):
        for base in kind.__mro__:
            if handler := _handlers.get(f"{base.__module__}.{base.__name__}"):
                return handler()
    return None


register("torch.distributed.tensor.DTensor", lambda: importlib.import_module("topsc.runtime.distributed.calling").call)
