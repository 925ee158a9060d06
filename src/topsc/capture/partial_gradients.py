"""Warns whoever looks at the gradient of a tensor that a region both returns and reads.

A region is one autograd node, so what its own ops send back to that tensor never passes through it.
"""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import unserializable_hook


def watch(tensor: Tensor, line: str) -> None:
    """`line` is where the user's code made the tensor."""
    if not tensor.requires_grad or tensor._backward_hooks:  # one tensor may be returned twice
        return
    itself = weakref.ref(tensor)

    def check(_: Tensor | None) -> None:
        alive = itself()
        if len(hooks() or ()) > 1 or (alive is not None and (alive.retains_grad or _is_asked_for(alive))):
            warnings.warn(
                f"topsc.fuse: the gradient seen at the tensor made at {line} lacks the share of the ops that read it "
                "in the same fused region. Gradients of inputs and parameters are whole. To see all of it, call "
                "register_hook inside the fused code, or fuse the code before and after it apart.",
                stacklevel=2,
            )

    hooks = tensor.register_hook(unserializable_hook(check)).hooks_dict_ref


def _is_asked_for(tensor: Tensor) -> bool:
    """Whether `torch.autograd.grad` is to return its gradient. Only the caller's frame, on any thread, tells that."""
    asked: list[Any] = tree_leaves([frame.f_locals["inputs"] for frame in _calls_of_grad()])
    return any(each is tensor or each is tensor.grad_fn for each in asked)


def _calls_of_grad() -> Iterator[FrameType]:
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_code is torch.autograd.grad.__code__:
                yield frame
            frame = frame.f_back
