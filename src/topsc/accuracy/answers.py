"""What two ways of working out an op are compared on."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

Answers = list[Tensor | None]
"""Each result, and then the gradient of each input, or None where it has none."""


def with_gradients(results: Sequence[Tensor], inputs: Sequence[Tensor | None], cotangents: Sequence[Tensor]) -> Answers:
    """There is a cotangent for each result, in any dtype. A result of another shape is compared, but not derived."""
    pairs = [(y, g.to(y)) for y, g in zip(results, cotangents, strict=True) if y.requires_grad and y.shape == g.shape]
    leaves = {place: x for place, x in enumerate(inputs) if x is not None and x.requires_grad}
    found: dict[int, Tensor] = {}
    if pairs and leaves:
        ends, seeds = zip(*pairs, strict=True)
        found.update(zip(leaves, torch.autograd.grad(ends, [*leaves.values()], seeds, allow_unused=True), strict=True))
    return [*(y.detach() for y in results), *map(found.get, range(len(inputs)))]
