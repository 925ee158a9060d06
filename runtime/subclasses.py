"""The hook for tensor subclasses that need more than the dispatcher gives them, such as sharded tensors."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

Handler = Callable[[Any, dict[str, Any], Any], Any]
"""Takes the op, its arguments by name and `out` (or None), and gives what the call returns."""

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
