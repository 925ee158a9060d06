"""Counts the launches and the distinct bytes of each pass, on meta tensors. Nothing here is a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from topsc.bench.workload import (
    EAGER,
    TOPSC,
    Contender,
    Record,
    Workload,
    differentiable,
    gradients,
    inspected,
    tensors,
)
from topsc.reports import traffic

_FILLS = ("zeros", "zeros_like", "full", "full_like")
_TAKES = ("index", "index_select", "gather", "embedding")
_PUTS = {"index_copy_": 1, "index_put_": 1, "scatter_": 1, "index_add_": 2, "scatter_add_": 2}
_OVERWRITES = ("copy_", "fill_", "zero_")


def count(workload: Workload, arch: str) -> Record:
    given = workload.arguments("meta")
    report = inspected(workload.op, given, arch)
    moved = [[each.bytes_read + each.bytes_written for each in side] for side in (report.forward, report.backward)]
    again = sum(each.dram_bytes for each in (*report.forward, *report.backward)) - sum(map(sum, moved))
    if (floor := workload.floor) is None:
        passes = traffic.of_passes(report)
        floor = passes["forward"].floor_bytes, passes["backward"].floor_bytes if "backward" in passes else 0
    return {
        "floor": list(floor),
        "allowed": list(workload.allowed or floor),
        "saved_bytes": report.saved_bytes,
        "counts": {TOPSC: totals(moved, again), EAGER: totals(_eager(workload.reference, given))},
    }


def totals(passes: Sequence[Sequence[int]], again: int = 0) -> Record:
    """From the distinct bytes of each launch of each pass, and those that both should read `again` from DRAM."""
    return {"launches": [len(moved) for moved in passes], "bytes": [sum(moved) for moved in passes], "again": again}


class _Meter(TorchDispatchMode):
    """Takes each ATen op that is not a view or an allocation as one launch, which touches each of its tensors once.

    One that works in place also reads what it writes. An index reaches no more than the op gives or is given.
    """

    def __init__(self) -> None:
        super().__init__()
        self.moved: list[int] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.name()
        if not (op.is_view or "_unsafe_view" in name or "empty" in name):
            touched = {id(t): t for t in tensors([result] if name.endswith(_FILLS) else [result, args, kwargs])}
            if any(tensor.is_meta for tensor in touched.values()):
                self.moved.append(sum(map(_distinct_bytes, touched.values())) + _correction(name, args, result))
        return result


class _AsOnCuda(TorchFunctionMode):
    """`rms_norm` is one kernel on CUDA, and many on meta tensors. So `layer_norm`, with its traffic, stands in."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_one_norm if function in (functional.rms_norm, torch.rms_norm) else function)(*args, **(kwargs or {}))


def _one_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    return functional.layer_norm(input, normalized_shape, weight)


def _correction(name: str, args: Sequence[Any], result: Any) -> int:
    """What an op touches of its first argument, less its size."""
    name = name.removeprefix("aten::").partition(".")[0]
    whole = sum(map(_distinct_bytes, tensors(args[:1])))
    if name in _TAKES:
        return min(0, _distinct_bytes(result) - whole)
    if name in _PUTS:
        return _PUTS[name] * min(whole, tensors(args)[-1].numel() * result.itemsize) - whole
    return whole if name.endswith("_") and name not in _OVERWRITES else 0


def _distinct_bytes(tensor: Tensor) -> int:
    return tensor.itemsize * math.prod(n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def _eager(reference: Contender, given: Sequence[Any]) -> tuple[list[int], list[int]]:
    # An op with no tensor among its arguments makes its results on the default device.
    with nullcontext() if tensors(given) else torch.device("meta"), _AsOnCuda(), _Meter() as forward:
        results = reference(*given)
    cotangents = [torch.empty_like(result) for result in differentiable(results)]
    with _Meter() as backward:
        gradients(results, given, cotangents)
    return forward.moved, backward.moved
