"""The cases that Liger Kernel has an op for, written with that op. Liger is optional: `pip install liger-kernel`."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@functools.cache
def _ops() -> Any:
    return importlib.import_module("liger_kernel.ops")


def swiglu(x: Tensor) -> Tensor:
    """The packed op's backward pass works only on a matrix."""
    if hasattr(_ops(), "LigerFusedGateUpSiLUMulFunction"):  # older versions take the halves apart, and copy them
        return _ops().LigerFusedGateUpSiLUMulFunction.apply(x.flatten(0, -2), False).unflatten(0, x.shape[:-1])
    return _ops().LigerSiLUMulFunction.apply(*x.chunk(2, -1))


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """It overwrites q and k, and in backward their cotangents."""
    return _ops().LigerRopeFunction.apply(q, k, cos[None], sin[None])


def add_rms_norm(x: Tensor, residual: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    return _ops().LigerFusedAddRMSNormFunction.apply(x, residual, w, 1e-6, 0.0, "llama", False)


def unet_skip(x: Tensor, skip: Tensor, w: Tensor, b: Tensor, G: int) -> Tensor:
    return F.silu(_ops().LigerGroupNormFunction.apply(torch.cat([x, skip], 1), w, b, len(w), G, 1e-5))


def patch_merge(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    merged = torch.cat([x[:, ::2, ::2], x[:, 1::2, ::2], x[:, ::2, 1::2], x[:, 1::2, 1::2]], -1)
    return _ops().LigerLayerNormFunction.apply(merged, w, b, 1e-5)


def scaled_rms_norm(x: Tensor, w: Tensor) -> Tensor:
    return _ops().LigerRMSNormFunction.apply(x, w, 1e-6, 0.0, "llama", False)


def scaled_layer_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return _ops().LigerLayerNormFunction.apply(x, w, b, 1e-5)


def row_softmax(x: Tensor) -> Tensor:
    return _ops().LigerSoftmaxFunction.apply(x)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Its forward pass works out the gradient too."""
    return _ops().LigerCrossEntropyFunction.apply(logits, target, None, -100, 0.0, 0.0, "none")[0].float()


_WORKLOADS = swiglu, rope, add_rms_norm, unet_skip, patch_merge
_COMMON = scaled_rms_norm, scaled_layer_norm, row_softmax, cross_entropy
PEERS: dict[str, Callable[..., Any]] = {peer.__name__: peer for peer in (*_WORKLOADS, *_COMMON)}
"""By the name of the op."""


def is_installed() -> bool:
    return importlib.util.find_spec("liger_kernel") is not None


def liger_peer(name: str) -> Callable[..., Any] | None:
    return PEERS.get(name) if is_installed() else None
