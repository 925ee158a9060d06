"""Which of the three backends runs a call."""

import os
import threading
from typing import Any

from topsc.grammar.errors import TopsError

NAMES = ("triton", "interpret", "torch")
VARIABLE = "TOPSC_BACKEND"


class BackendError(TopsError, RuntimeError):
    """A backend that cannot run this call on this machine."""


class _Choice(threading.local):
    name: str | None = None
    outer: tuple[str | None, ...] = ()


choice = _Choice()


def _checked(name: str, what: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{what} must be 'triton', 'interpret' or 'torch', not {name!r}")
    return name


class backend:
    """Within `with topsc.backend(name)`, this thread's ops run on that backend, and so do their backward passes.

    `"triton"` launches compiled kernels on a GPU, `"interpret"` runs the same source in Triton's interpreter on CPU
    tensors, and `"torch"` evaluates the same graph as PyTorch ops.
    """

    def __init__(self, name: str) -> None:
        self.name = _checked(name, "the backend")

    def __enter__(self) -> None:
        choice.outer = (*choice.outer, choice.name)
        choice.name = self.name

    def __exit__(self, *_: Any) -> None:
        choice.name = choice.outer[-1]
        choice.outer = choice.outer[:-1]


def chosen() -> str | None:
    """The backend that the user asked for, if any."""
    if choice.name is not None:
        return choice.name
    name = os.environ.get(VARIABLE)
    return _checked(name, VARIABLE) if name else None
