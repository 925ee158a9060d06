"""Rules for ATen's random ops, in which each element is a hash of a seed and of its place in row-major order.

`trace/seeds.py` gives each call its seed, and works the same numbers out for one that stays with PyTorch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from topsc.capture.aten.rules import AtenRule
from topsc.capture.aten.terms import Term, Uniform, cast, formula

aten = torch.ops.aten


def steps_of(dtype: torch.dtype) -> int:
    """How many evenly spaced values in [0, 1) a float holds. Rounded to the nearest, a draw could come to 1."""
    return int(2 / torch.finfo(dtype).eps)


def scale_of(p: float) -> float:
    """What dropout multiplies by."""
    return 0.0 if p == 1 else 1 / (1 - p)


def _uniform(out: Tensor, seed: Term) -> Term:
    return Uniform(tuple(out.shape), torch.float32, (seed,))


def _chance(out: Tensor, p: float, seed: Term) -> Term:
    return formula("{0} < {1}", "mask", torch.bool, _uniform(out, seed), p)


def rand(out: Tensor, *_: Any, seed: Term, **__: Any) -> Term:
    if out.dtype == torch.float32:
        return _uniform(out, seed)
    stepped = formula("floor({0} * {1}) / {1}", "drawn", torch.float32, _uniform(out, seed), steps_of(out.dtype))
    return cast(stepped, out.dtype)


def bernoulli(out: Tensor, x: Term, p: float = 0.5, *, seed: Term, **_: Any) -> Term:
    return cast(_chance(out, p, seed), out.dtype)


def dropout(out: Sequence[Tensor], x: Term, p: float, train: bool | None, *, seed: Term) -> list[Term]:
    """It multiplies, as eager does, so a NaN that is dropped stays one."""
    kept = _chance(out[0], 1 - p, seed)
    return [formula("{0} * {1} * {2}", "dropped", x.dtype, x, kept, scale_of(p)), kept]


DRAWS: dict[Any, AtenRule] = {
    aten.rand.default: rand,
    aten.rand_like.default: rand,
    aten.bernoulli.p: bernoulli,
    aten.bernoulli_.float: bernoulli,
    aten.native_dropout.default: dropout,
}


def has_rule(op: Any, named: dict[str, Any], result: Tensor) -> bool:
    """`named` are the op's arguments. The hash has 24 bits, and one number costs no more to draw than its seed."""
    if op not in DRAWS or named.get("generator") is not None or named.get("train") is False:
        return False
    if DRAWS[op] is rand:
        return result.dtype in (torch.float32, torch.float16, torch.bfloat16) and result.ndim > 0
    return 0 <= named.get("p", 0.5) <= 1 and (DRAWS[op] is bernoulli or result.dtype.is_floating_point)
