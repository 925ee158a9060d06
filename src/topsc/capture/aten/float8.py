"""Casts to 8-bit floats. Devices and versions of PyTorch differ in what they make of a value that is out of range."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from topsc.capture.aten.terms import Inexpressible, Term, cast, formula

_EDGES = {torch.float8_e4m3fn: (464.0, 448.0), torch.float8_e5m2: (61439.99609375, math.inf)}
"""The largest f32 that rounds to a number in range, and what the language makes of a larger one."""


def narrowed(x: Term, dtype: torch.dtype, device: torch.device) -> Term:
    """As in PyTorch, every dtype goes by way of f32."""
    x, (edge, own) = cast(x, torch.float32), _EDGES[dtype]
    beyond = overflow(dtype, device)
    if beyond is not None and math.isnan(beyond):
        x = formula("where(abs({0}) > {1}, {2}, {0})", "bounded", x.dtype, x, edge, math.nan)
    elif beyond != own:
        raise Inexpressible(f"this device has its own way with values beyond {dtype}")
    return cast(x, dtype)


@functools.cache
def overflow(dtype: torch.dtype, device: torch.device) -> float | None:
    """What PyTorch's cast gives for all values above the edge, and negated for all below minus that; else None."""
    if device.type == "meta":
        return None
    with _disable_current_modes():
        edge = torch.tensor([_EDGES[dtype][0]], dtype=torch.float32, device=device)
        sizes = torch.cat([edge, edge.nextafter(edge * 2), edge * 1e6, edge * math.inf])
        found: Tensor = torch.stack([sizes.to(dtype).float(), -(-sizes).to(dtype).float()]).cpu()
        beyond = found[:, 1:]
        is_one_way = beyond.isnan().all() or (beyond == beyond[0, 0]).all()
        return float(beyond[0, 0]) if is_one_way and (found[:, 0] == torch.finfo(dtype).max).all() else None
