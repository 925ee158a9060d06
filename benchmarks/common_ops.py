"""The ops that most models have, at common widths. Where PyTorch has a fused op of its own, the reference calls it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from cases import Case
from torch import Tensor

COMMON: dict[str, Case] = {}


def _add(name: str, op: str, reference: Callable[..., Any], build: Callable[..., Any], *full: int, reads: int) -> None:
    """The first size counts rows, and backward moves `reads` tensors as large as the first argument."""
    small, medium = (5, *(min(size, 40) for size in full[1:])), (min(160, max(2, 2**19 // full[-1])), *full[1:])
    floor = lambda n: reads * next(iter(vars(n).values()))  # noqa: E731
    COMMON[name] = Case(name, reference, build, small, medium, full, floor, launches=(2, 2), op=op)


def _ids(t: Callable[..., Tensor], count: int, end: int) -> Tensor:
    return torch.randint(end, (count,), device=t(0).device)


def bias_gelu(x: Tensor, b: Tensor, approximate: str) -> Tensor:
    return F.gelu(x + b, approximate=approximate)


def rms_norm(x: Tensor, w: Tensor) -> Tensor:
    return F.rms_norm(x, w.shape, w, 1e-6)


def layer_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.layer_norm(x, w.shape, w, b)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target, reduction="none")


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    return F.embedding(ids, table)


def dropout_add_norm(x: Tensor, residual: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return layer_norm(F.dropout(x, 0.1) + residual, w, b)


def capped_softmax(scores: Tensor, keep: Tensor) -> Tensor:
    queries, keys = (torch.arange(length, device=keep.device) for length in scores.shape[2:])
    visible = keep[:, None, None] & (keys <= queries[:, None] + (len(keys) - len(queries)))
    return torch.where(visible, 50 * torch.tanh(scores / 50), torch.finfo(scores.dtype).min).softmax(-1)


def _gelu_arguments(approximate: str, t: Callable[..., Tensor], n: int, h: int) -> dict[str, Any]:
    return dict(x=t(n, h), b=t(h), approximate=approximate)


_add("gelu_erf", "bias_gelu", bias_gelu, partial(_gelu_arguments, "none"), 8192, 16384, reads=3)
_add("gelu_tanh", "bias_gelu", bias_gelu, partial(_gelu_arguments, "tanh"), 8192, 16384, reads=3)
for width in (768, 4096, 5120, 7168, 16384):
    rows = 65536 if width < 1024 else 8192
    _add(f"rms_{width}", "scaled_rms_norm", rms_norm, lambda t, n, d: dict(x=t(n, d), w=t(d)), rows, width, reads=3)
    _add(
        f"layer_{width}",
        "scaled_layer_norm",
        layer_norm,
        lambda t, n, d: dict(x=t(n, d), w=t(d), b=t(d)),
        *(rows, width),
        reads=3,
    )
for rows, width in ((32768, 2048), (4096, 32768), (2048, 131072)):
    _add(f"softmax_{width}", "row_softmax", softmax, lambda t, n, k: dict(x=t(n, k)), rows, width, reads=3)
_add(
    "cross_entropy",
    "cross_entropy",
    cross_entropy,
    lambda t, n, v: dict(logits=t(n, v), target=_ids(t, n, v)),
    *(4096, 128256),
    reads=2,
)
_add(
    "dropout_add_norm",
    "dropout_add_norm",
    dropout_add_norm,
    lambda t, n, d: dict(x=t(n, d), residual=t(n, d), w=t(d), b=t(d)),
    *(32768, 1024),
    reads=5,
)
_add(
    "capped_softmax",
    "capped_softmax",
    capped_softmax,
    lambda t, s, k: dict(scores=20 * t(2, 16 if s == k else 2, s, max(s, k)), keep=t(2, max(s, k)) > -2),
    *(2048, 2048),
    reads=3,
)
COMMON["embedding"] = Case(
    "embedding",
    embedding,
    lambda t, n, v, d: dict(table=t(v, d), ids=_ids(t, n, v)),
    small=(5, 11, 40),
    medium=(160, 100, 4096),
    full=(8192, 128256, 4096),
    backward_floor=lambda n: n.out + n.table,
    forward_floor=lambda n: 2 * n.out + n.ids,
    launches=(1, 3),
    constants=frozenset(),
)
