"""Keeps a recomputation's dropout masks those of its first pass.

A draw follows from a seed where it is captured, and has eager's bits where it is not. So both passes must capture the
same draws, though a reentrant checkpoint runs them from other callers and in other grad modes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch

from topsc.capture.trace.seeds import custom_codes

_NO_BACKWARD = -1


@dataclass
class _Count:
    """Of the seeds that one fused call has drawn. `task` is the backward pass that it runs in."""

    task: int
    seeds: int = 0


_count: ContextVar[_Count | None] = ContextVar("count", default=None)


def is_in_custom_function(code: CodeType, caller: FrameType | None, entry: CodeType) -> bool:
    """Whether the code runs in either pass of a custom `autograd.Function` that began after the nearest fused call.

    Its backward pass may run the code again with nothing to capture it, or with something where the first had nothing.
    """
    while not _is_custom(code.co_filename, code.co_firstlineno):
        if caller is None or caller.f_code is entry:
            return False
        code, caller = caller.f_code, caller.f_back
    return True


@functools.lru_cache(maxsize=4096)
def _is_custom(file: str, line: int) -> bool:
    """It goes by a function's place, since the code that Dynamo makes cannot be hashed."""
    codes = (*custom_codes("forward"), *custom_codes("backward"))
    return any((code.co_filename, code.co_firstlineno) == (file, line) for code in codes)


def counting(run: Callable[..., Any], seeds: int) -> Callable[..., Any]:
    """`run` is a graph that draws so many seeds."""

    def counted(*args: Any) -> Any:
        if (count := _count.get()) is not None:
            count.seeds += seeds
        return run(*args)

    return counted


def checking_draws(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Refuses a reentrant recomputation that draws a number of seeds which no first pass did."""
    seen: set[int] = set()

    def checked(*args: Any, **kwargs: Any) -> Any:
        outer, count = _count.get(), _Count(torch._C._current_graph_task_id())
        token = _count.set(count)
        try:
            result = function(*args, **kwargs)
        finally:
            _count.reset(token)
        is_within = outer is not None and outer.task == count.task
        if outer is not None and is_within:
            outer.seeds += count.seeds
        if not torch.is_grad_enabled():
            seen.add(count.seeds)
        elif seen and count.seeds not in seen and not is_within and _is_reentrant(count.task):
            raise RuntimeError(
                f"topsc.fuse: `{name}` is recomputed with other dropout masks than it drew at first, since Dynamo "
                "captures other parts of it with gradients than without\n"
                "hint: checkpoint it with use_reentrant=False, or fuse it without dropout=True"
            )
        return result

    return checked


def _is_reentrant(task: int) -> bool:
    """The other kind of checkpoint recomputes under a hook on saved tensors, and by the graphs of its first pass."""
    autograd: Any = torch._C._autograd
    return task != _NO_BACKWARD and autograd._top_saved_tensors_default_hooks(True) is None
