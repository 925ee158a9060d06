"""Runs a graph unfused when its arguments share memory otherwise than those that it was traced with.

Dynamo has no guard for that, and a region that writes an argument may have been moved past the readers of another.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from topsc.capture.trace.nodes import example, is_plain, storage


def checking_overlaps(run: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    given = [example(node) for node in module.graph.find_nodes(op="placeholder")]
    places = [place for place, value in enumerate(given) if is_plain(value)]
    traced = [storage(given[place]) for place in places]
    module.recompile()

    def checked(*args: Any) -> Any:
        memories = [torch._C._storage_id(args[place]) for place in places]  # type: ignore[attr-defined]
        if len(set(zip(memories, traced, strict=True))) == len(set(memories)):
            return run(*args)
        warnings.warn(
            "topsc.fuse: this call is not fused, since it writes in place, and has tensors that share memory "
            "where those of the first call did not",
            stacklevel=2,
        )
        return module.forward(*args)

    return checked
