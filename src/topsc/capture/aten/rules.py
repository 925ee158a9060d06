"""The table from ATen ops to terms.

A rule takes the op's fake result and then the op's own arguments, with terms for tensors. It must have the op's
gradient as well as its values, also at ties and kinks, or else raise `Inexpressible`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

AtenRule = Callable[..., Any]

RULES: dict[str, AtenRule] = {}
"""By name: `add` stands for all overloads, and `max.dim` for one."""

DECOMPOSED = frozenset(
    """addcdiv addcmul binary_cross_entropy_with_logits channel_shuffle glu huber_loss mse_loss nan_to_num
    nll_loss_forward nll_loss2d_forward pixel_shuffle pixel_unshuffle repeat smooth_l1_loss tril triu""".split()  # noqa: SIM905
)
"""Ops that are read through PyTorch's decompositions. These promise values only, so the tests hold each gradient."""


def rule(names: str) -> Callable[[AtenRule], AtenRule]:
    def register(function: AtenRule) -> AtenRule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def axis_of(rank: int, dim: int) -> int:
    return dim % max(rank, 1)


def axes_of(rank: int, dims: Any) -> list[int]:
    """As in ATen's reductions, no axes means all, and a 0-d tensor has none."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % rank for dim in dims) if dims and rank else list(range(rank))


def from_end(rank: int, axes: list[int]) -> str:
    """An `axis` argument. It counts from the end when that is nearer, as a person would."""
    numbers = [axis - rank if axes[-1] == rank - 1 else axis for axis in axes]
    return str(numbers[0] if len(numbers) == 1 else numbers)
