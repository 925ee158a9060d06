"""The door through which an op enters a `torch.compile` graph. It is imported only while Dynamo traces a call.

Dynamo does not look behind it. The later stages do, with fake tensors, and find a `torch.library` op and views.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from topsc.runtime.host import backends
from topsc.runtime.programs import recipes


@torch.compiler.allow_in_graph
def call_in_graph(token: str, backend: str | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return _call(token, backend, args, kwargs)


@torch.compiler.disable  # after a graph break the call runs eagerly, and Dynamo must not trace it a second time
def _call(token: str, backend: str | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with contextlib.nullcontext() if backend is None else backends.backend(backend):
        return recipes.loaded(token).operator(*args, **kwargs)
