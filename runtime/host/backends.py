"""Which of the three backends runs a call."""

import os
import sys
from typing import Any

from topsc.grammar.errors import TopsError
from topsc.runtime.host.private_threads import borrowed_choice, choice, lend_choice, recall_choice

NAMES = ("triton", "interpret", "torch")
VARIABLE = "TOPSC_BACKEND"


class BackendError(TopsError, RuntimeError):
    """A backend that cannot run this call on this machine."""


def _checked(name: str, what: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{what} must be 'triton', 'interpret' or 'torch', not {name!r}")
    return name


def _is_traced() -> bool:
    """Whether Dynamo is reading this code. Choosing a backend does not import torch."""
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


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
        if not _is_traced():
            lend_choice()

    def __exit__(self, *_: Any) -> None:
        choice.name = choice.outer[-1]
        choice.outer = choice.outer[:-1]
        if not (choice.outer or _is_traced()):
            recall_choice()


def chosen() -> str | None:
    """The backend that the user asked for, if any."""
    if name := choice.name or borrowed_choice():
        return name
    name = os.environ.get(VARIABLE)
    return _checked(name, VARIABLE) if name else None


def __getattr__(name: str) -> str | None:
    """`borrowed` is `borrowed_choice()` in a form that Dynamo can guard on: it cannot trace the call."""
    if name != "borrowed":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return borrowed_choice()
