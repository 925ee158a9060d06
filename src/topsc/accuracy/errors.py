"""How far a result may lie from the right answer, and how far it does."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Map, Node
from topsc.runtime.host.dtypes import DTYPES, TORCH_DTYPES

LIMITS = {DType.f64: 1e-12, DType.f32: 1e-5, DType.f16: 2e-3, DType.bf16: 1e-2, DType.f8e4m3: 1e-1, DType.f8e5m2: 2e-1}
"""On the norm of the error over the norm of the answer."""
_ILL_CONDITIONED = 4  # times the error that PyTorch makes itself
_NOISE = 1e-12  # an answer this small is float64's rounding of 0, since inputs are near 1


@dataclass(frozen=True, eq=False)
class Comparison:
    name: str
    type: str
    error: float
    limit: float
    note: str = ""

    @property
    def holds(self) -> bool:
        return self.error <= self.limit


def limit(dtype: DType, nodes: Iterable[Node]) -> float:
    """That of the coarsest float on the way, since backward may read a rounded result. Integers must be exact."""
    if not dtype.is_float:
        return 0.0
    made = [node.dtype for node in nodes if isinstance(node, Map) and node.dtype.is_float]
    return max(LIMITS[each] for each in (dtype, *made))


def measured(name: str, dtype: DType, got: Tensor | None, want: Tensor | None, limit: float) -> Comparison:
    """An absent gradient is zero."""
    model: Any = want if got is None else got
    title = f"{dtype if got is None else DTYPES[got.dtype]}{list(model.shape)}"
    mine, exact = (torch.zeros_like(model) if tensor is None else tensor for tensor in (got, want))
    if mine.shape != exact.shape:
        return Comparison(name, title, math.inf, limit, f"its shape should be {list(exact.shape)}")
    if not dtype.is_float:
        wrong = int((mine != exact).sum())
        return Comparison(name, title, wrong / max(1, mine.numel()), limit, f"{wrong:,} differ" if wrong else "")
    mine, exact, stored = mine.double(), exact.double(), exact.to(TORCH_DTYPES[dtype]).double()
    finite = mine.isfinite() & stored.isfinite()
    if wrong := int((~finite & (mine != stored) & ~(mine.isnan() & stored.isnan())).sum()):
        return Comparison(name, title, math.inf, limit, f"{wrong:,} differ in being NaN or infinite")
    note = "" if finite.all() else f"{int((~finite).sum()):,} are NaN or infinite in both"
    mine, exact = mine[finite], exact[finite]
    if torch.equal(mine, exact):
        return Comparison(name, title, 0.0, limit, note)
    if (peak := float(exact.abs().max())) < _NOISE:
        return Comparison(name, title, float((mine - exact).abs().max()), limit, "absolute, since the answer is 0")
    return Comparison(name, title, float(((mine - exact) / peak).norm() / (exact / peak).norm()), limit, note)


def is_near_miss(found: Comparison) -> bool:
    """Whether it fails in a way that rounding might explain."""
    return not found.holds and math.isfinite(found.error) and found.limit > 0


def widest_limit(pytorchs_error: float) -> float:
    """What an ill-conditioned value may be off by."""
    return _ILL_CONDITIONED * pytorchs_error if math.isfinite(pytorchs_error) else 0.0


def excused(found: Comparison, pytorchs_error: float) -> Comparison:
    """With a wider limit, if PyTorch does about as badly."""
    wider = widest_limit(pytorchs_error)
    if not found.error <= wider:
        return found
    return replace(found, limit=wider, note=f"ill-conditioned: PyTorch's own error is {pytorchs_error:.1e}")
