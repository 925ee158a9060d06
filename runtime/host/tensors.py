"""What the runtime asks of a tensor before it reads that tensor's memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from topsc.grammar.errors import ShapeError
from topsc.runtime.host import private

Strided = tuple[int, tuple[int, ...], tuple[int, ...], int]
"""A view: a number for its base, its shape, its strides and its offset."""


def fingerprint(tensor: Tensor) -> tuple[Any, ...]:
    """All that a prepared call assumes of a tensor. It raises for most tensors that have no plain memory."""
    address = tensor.data_ptr()
    return (
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        address & 15 if address else None,
        tensor.is_neg(),
        type(tensor),
    )


def are_aligned(tensors: Sequence[Tensor]) -> bool:
    """Whether each has memory, on a 16-byte boundary: the part of a fingerprint that `private.likeness` leaves out."""
    for tensor in tensors:
        address = tensor.data_ptr()
        if address & 15 or not address:
            return False
    return True


def is_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether kernels can be launched on these tensors directly, without the dispatcher."""
    return private.is_plain_eager() and not any(t is not None and private.dispatches(t) for t in tensors)


def in_memory(op: str, names: Sequence[str], tensors: Sequence[Any]) -> Sequence[Any]:
    """The same sequence; or a new one, if PyTorch has put off working out the elements of some tensor in it."""
    found = [t if t is None else _in_memory(t, f"{op}: {name}") for name, t in zip(names, tensors, strict=False)]
    return tensors if all(new is old for new, old in zip(found, tensors, strict=True)) else found


def _in_memory(tensor: Tensor, what: str) -> Tensor:
    if tensor.is_sparse:
        return tensor.to_dense()
    tensor = private.unwrap_if_dead(tensor)
    if private.is_lazy_zero(tensor):
        return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    if not tensor.is_meta and tensor.numel():
        needed = tensor.storage_offset() * tensor.itemsize + extent(tensor)
        try:
            held = tensor.untyped_storage().nbytes()
        except NotImplementedError:
            hint = "in place of is_grads_batched=True or vectorize=True, use torch.func.vmap or torch.func.jacrev"
            raise ShapeError(f"{what} has no memory for a kernel to read\nhint: {hint}") from None
        if held < needed:
            raise ShapeError(f"{what} needs {needed} bytes, but its storage has been cut to {held}")
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def overlapping(views: Iterable[Strided]) -> Iterator[Strided]:
    """The dense views that share elements with an earlier dense one. Autograd would take both as `.grad`."""
    ends: dict[int, int] = {}
    for view in sorted(views, key=lambda view: view[3]):
        base, shape, strides, start = view
        count = math.prod(shape)
        if count and count == 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)):
            if start < ends.get(base, start):
                yield view
            ends[base] = max(ends.get(base, 0), start + count)


def extent(tensor: Tensor) -> int:
    """The bytes from the start of its first element to the end of its last."""
    if not tensor.numel():
        return 0
    return (
        1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    ) * tensor.itemsize
