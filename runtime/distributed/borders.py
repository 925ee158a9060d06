"""Carries tensors and their gradients across the border between DTensors and one rank's work on its shards.

Along a dimension of the mesh that shards some input, each rank does its own part of the work. So a whole input's
gradient is a sum over ranks, and a whole result, which all of them compute, gives each an equal share of its cotangent.

DTensor's own `to_local` and `from_local` differ between versions in how they treat partial gradients, and hide edits in
place from autograd. `Unwrap` and `Wrap` are each other's backward pass, which also gives higher derivatives.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from topsc.runtime.host import private

Placements = tuple[Placement, ...]

_OWNER = "_topsc_dtensor"


@dataclass(frozen=True)
class Border:
    """One tensor as the local work has it. `split` marks the mesh's dimensions that divide that work.

    If it has a `destination`, it is redistributed to that on its way out.
    """

    mesh: DeviceMesh
    split: tuple[bool, ...]
    placements: Placements
    shape: torch.Size
    destination: Placements | None = None

    def shared(self) -> list[bool]:
        return [split and p.is_replicate() for split, p in zip(self.split, self.placements, strict=True)]

    def wrapped(self, shard: Tensor) -> DTensor:
        strides = _whole_strides(self.shape, shard)
        tensor = DTensor.from_local(shard.detach(), self.mesh, self.placements, shape=self.shape, stride=strides)
        return _placed(tensor, self.destination or self.placements)


class Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, border: Border) -> Tensor:
        ctx.border, ctx.given = border, tensor.placements
        ctx.set_materialize_grads(False)
        return private.arrived(_placed(tensor, border.placements).to_local()).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        border = ctx.border
        found = tuple(Partial() if shared else p for shared, p in zip(border.shared(), border.placements, strict=True))
        destination = tuple(
            Replicate() if given.is_partial() else mine if given.is_replicate() else given
            for given, mine in zip(ctx.given, found, strict=True)
        )
        border = replace(border, placements=found, destination=destination)
        if torch.is_grad_enabled():
            return Wrap.apply([border], (), (), gradient)[0], None
        return _handed_on(gradient, border), None


class Wrap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, borders: Sequence[Border], inputs: Sequence[DTensor], kept: Sequence[int], *shards: Tensor
    ) -> tuple[DTensor, ...]:
        """`kept` says whose shards the local backward pass reads, by place among the inputs and then the results."""
        ctx.borders = borders
        ctx.set_materialize_grads(False)
        results = tuple(map(Border.wrapped, borders, shards))
        known = (*inputs, *results)
        ctx.save_for_backward(*[known[place] for place in kept if place < len(known)])
        ctx.mark_non_differentiable(*[y for y, shard in zip(results, shards, strict=True) if not shard.requires_grad])
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: DTensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # an edit in place counts against the DTensor's version, not against its shard's
        return None, None, None, *map(_share, cotangents, ctx.borders)


def _share(cotangent: DTensor | None, border: Border) -> Tensor | None:
    if cotangent is None:
        return None
    placements = tuple(Replicate() if p.is_partial() else p for p in border.placements)
    shard = Unwrap.apply(cotangent, replace(border, placements=placements))
    vars(shard)[_OWNER] = cotangent, placements
    copies = math.prod(ranks for ranks, shared in zip(border.mesh.shape, border.shared(), strict=True) if shared)
    return shard if copies == 1 else shard / copies


def _handed_on(gradient: Tensor, border: Border) -> DTensor:
    """Autograd takes a gradient that it alone holds as `.grad`, to add into, and cannot see that two DTensors share a
    shard. So a shard holds on to its one DTensor, and any other gets a copy."""
    if _OWNER not in vars(gradient):
        vars(gradient)[_OWNER] = border.wrapped(gradient), border.placements
    owner, placements = vars(gradient)[_OWNER]
    if (placements, owner.placements, owner.shape) == (border.placements, border.destination, border.shape):
        return owner
    return border.wrapped(gradient.clone())


def _placed(tensor: DTensor, placements: Placements) -> DTensor:
    return tensor if tensor.placements == placements else tensor.redistribute(placements=placements)


def _whole_strides(shape: Sequence[int], shard: Tensor) -> tuple[int, ...]:
    """With the shard's order of axes, gaps and repeats, since `view` and autograd go by a DTensor's strides."""
    sizes, own = ([private.hint(number) for number in numbers] for numbers in (shard.shape, shard.stride()))
    is_contiguous, order = shard.is_contiguous(), list(reversed(range(shard.ndim)))
    if not is_contiguous:
        order.sort(key=own.__getitem__)
    strides, step, own_step = [0] * len(shape), 1, 1
    for axis in order:
        if sizes[axis] > 1 and not is_contiguous:
            if not own[axis]:
                continue
            step, own_step = step * -(-own[axis] // own_step), own[axis] * sizes[axis]
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)
