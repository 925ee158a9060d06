"""Why an op stays with PyTorch, in the words that `topsc.explain` prints."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from topsc.capture.aten.terms import FLOAT8

MATRIX_PRODUCT = "a matrix product"
CONVOLUTION = "a convolution"
POOLING = "pooling"
ATTENTION = "attention"
HEAVY = (MATRIX_PRODUCT, CONVOLUTION, POOLING, ATTENTION)
"""The work that regions lie between."""

RANDOM = "it draws random numbers"
MUTATION = "it writes into a tensor that is seen elsewhere"
FEW_ELEMENTS = "it writes some elements in place, where a region would copy them all"
OVERWRITTEN = "a tensor that its backward pass could need is overwritten later"
UNSEEN = "it runs outside the graphs that Dynamo captured"
AUTOGRAD = "autograd runs it outside the regions"
CALL_TO_AUTOGRAD = "it is a call to autograd"
CHECKPOINT = "it is a checkpoint, whose body is fused on its own"
OWN_OP = "it is a topsc op already"
DATA_DEPENDENT = "a size or a number depends on the values in a tensor"

_NATURES = {
    MATRIX_PRODUCT: re.compile(r"(add|badd|_scaled_|_int_|_grouped_)?b?mm|(add)?mv|v?dot|_trilinear"),
    CONVOLUTION: re.compile(r".*convolution.*"),
    POOLING: re.compile(r".*_pool\dd.*"),
    ATTENTION: re.compile(r".*attention.*"),
}


def by_nature(op: OpOverload) -> str | None:
    for reason, pattern in _NATURES.items():
        if pattern.fullmatch(op.overloadpacket.__name__):
            return reason
    return RANDOM if torch.Tag.nondeterministic_seeded in op.tags else None


def against_gradients(name: str, named: dict[str, Any], tensors: Sequence[torch.Tensor]) -> str | None:
    """Why an op whose values are captured is not if it needs a gradient. `named` are its arguments."""
    if name == "embedding" and (named.get("sparse") or named.get("scale_grad_by_freq")):
        return "its gradient is sparse, or is scaled by frequency"
    if name == "embedding" and torch.are_deterministic_algorithms_enabled():
        return "PyTorch's deterministic gradient of a table sorts its indices, which is quicker"
    if name == "histc":
        return "it has no gradient"
    return "eager rounds its gradient to 8 bits" if any(tensor.dtype in FLOAT8 for tensor in tensors) else None


def without_rule(op: OpOverload) -> str:
    return (
        "it is a constant" if op.overloadpacket.__name__ == "lift_fresh" else f"{op} has no counterpart in the language"
    )
