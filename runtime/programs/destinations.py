"""`out=`: checks that the caller's tensors can take the results, and that writing them harms nothing."""

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from topsc.grammar.errors import ShapeError
from topsc.runtime.host import private
from topsc.runtime.host.bounded import Bounded
from topsc.runtime.host.dtypes import TORCH_DTYPES
from topsc.runtime.host.tensors import extent
from topsc.runtime.launch.prepared import Floats
from topsc.runtime.programs.programs import Job

_SEARCH_STEPS = 1 << 20


def check(op: str, job: Job, inputs: Sequence[Tensor], out: Sequence[Tensor]) -> None:
    """Raises unless each tensor has its result's shape, dtype and device, and no gradient is wanted."""
    outputs = job.program.graph.outputs
    if len(out) != len(outputs):
        raise ShapeError(f"{op}: out has {len(out)} tensors, but the op gives {len(outputs)}")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *out)):
        raise GradientError(
            f"{op}: out= cannot carry a gradient, but a tensor requires one; "
            "call it under torch.no_grad(), or without out="
        )
    for index, (tensor, output) in enumerate(zip(out, outputs, strict=True)):
        name, dtype = _name(index, len(out)), TORCH_DTYPES[output.node.dtype]
        shape = [size.evaluate(job.values) for size in output.node.shape]
        if list(tensor.shape) != shape:
            raise ShapeError(f"{op}: {name} has shape {list(tensor.shape)}, but the result has {shape}")
        if tensor.dtype != dtype:
            raise ShapeError(f"{op}: {name} is {tensor.dtype}, but the result is {dtype}")
        if tensor.device != job.device:
            raise ShapeError(f"{op}: {name} is on {tensor.device}, but the inputs are on {job.device}")
        if tensor.layout != torch.strided or tensor.is_neg() or private.is_lazy_zero(tensor):
            raise ShapeError(f"{op}: {name} is not a plain strided tensor")


class GradientError(ShapeError, RuntimeError):
    """`out=` where a gradient is wanted. PyTorch's own ops raise a `RuntimeError` there."""


class Writer:
    """Runs a measured job whose results are the caller's tensors. Overlap depends on addresses, so each call checks."""

    def __init__(self, op: str, job: Job, tensors: Sequence[Tensor]) -> None:
        self.op, self.first = op, len(job.program.graph.inputs)
        count = len(tensors) - self.first
        self.names = job.program.given[: self.first] + [_name(index, count) for index in range(count)]
        for name, tensor in zip(self.names[self.first :], tensors[self.first :], strict=True):
            if _repeats_elements(tensor):
                raise ShapeError(f"{op}: elements of {name} overlap each other (its strides are {tensor.stride()})")
        self.extents = [(place, extent(t)) for place, t in enumerate(tensors) if t.numel() and not t.is_meta]
        self.apart: Bounded[tuple[int, int, int], bool] = Bounded(4096)
        self.prepared = job.prepare()

    def __call__(self, tensors: Sequence[Tensor], floats: Floats) -> list[Tensor]:
        open_ranges: list[tuple[int, int, int]] = []
        for start, length, place in sorted(
            [(tensors[place].data_ptr(), length, place) for place, length in self.extents]
        ):
            open_ranges = [other for other in open_ranges if other[1] > start]
            for other_start, _, other in open_ranges:
                key = (place, other, start - other_start)
                if max(place, other) >= self.first and key not in self.apart:
                    if _share_memory(tensors[place], tensors[other]):
                        low, high = sorted((place, other))
                        raise ShapeError(f"{self.op}: {self.names[high]} overlaps {self.names[low]}")
                    self.apart.keep(key, True)
            open_ranges.append((start, start + length, place))
        results = self.prepared(tensors, floats)
        torch.autograd.graph.increment_version(results)
        return results


def _name(index: int, count: int) -> str:
    return "out" if count == 1 else f"out[{index}]"


def _repeats_elements(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return bool(tensor.numel())
        reach += stride * (size - 1)
    return False


def _share_memory(a: Tensor, b: Tensor) -> bool:
    """Two slices of one cache interleave without touching. NumPy tells from addresses alone, and reads nothing."""

    def outline(tensor: Tensor) -> np.ndarray:
        strides = tuple(stride * tensor.itemsize for stride in tensor.stride())
        interface = {"data": (tensor.data_ptr(), True), "shape": (*tensor.shape,), "strides": strides, "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface | {"typestr": f"<u{tensor.itemsize}"}))

    try:
        return np.shares_memory(outline(a), outline(b), max_work=_SEARCH_STEPS)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
