"""Calls that PyTorch's tracing takes apart in a way that hides what they do, each said again in plain ops.

A paraphrase takes the call's arguments, and gives None for a case that it does not know.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from topsc.capture.aten.extents import is_equal
from topsc.runtime.host.private import hint


def _dropout(input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    """With nothing to drop it returns its input. Traced, it would seem to copy it, and to draw where all is dropped."""
    if training and p == 1 and not inplace:
        return input * torch.zeros((), dtype=input.dtype, device=input.device)
    return input if not training or p == 0 else None


def _interpolate(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", *_: Any, **__: Any
) -> Tensor | None:
    """Nearest neighbours repeat each pixel, where the factor is a power of two and so no rounding comes into it."""
    extents, wanted = input.shape[2:], scale_factor if size is None else size
    factors = list(wanted) if isinstance(wanted, tuple | list) else [wanted] * len(extents)
    if size is not None:
        whole = [hint(new) // max(hint(old), 1) for old, new in zip(extents, factors, strict=True)]
        factors = whole if all(map(is_equal, factors, (n * k for n, k in zip(extents, whole, strict=True)))) else [0]
    if mode != "nearest" or not all(type(k) in (int, float) and k in (1, 2, 4, 8, 16, 32) for k in factors):
        return None
    pairs = [(extent, int(factor)) for extent, factor in zip(extents, factors, strict=True)]
    spread = input[(..., *[slice(None), None] * len(pairs))].expand(-1, -1, *(n for pair in pairs for n in pair))
    return spread.clone(memory_format=torch.contiguous_format).view(*input.shape[:2], *(n * k for n, k in pairs))


def _one_hot(tensor: Tensor, num_classes: Any = -1) -> Tensor | None:
    """Traced, it would not check its classes. Looking them up does."""
    if tensor.dtype != torch.int64 or not num_classes > 0:
        return None
    classes = torch.arange(num_classes, device=tensor.device)
    return (classes.index_select(0, tensor.reshape(-1)).view(*tensor.shape, 1) == classes).long()


PARAPHRASES: dict[Any, Callable[..., Tensor | None]] = {
    F.dropout: _dropout,
    torch.dropout: lambda input, p, train: _dropout(input, p, train),
    F.interpolate: _interpolate,
    F.one_hot: _one_hot,
}
