"""`out=` and `mut`: checks that the caller's tensors can take what is written, and that writing harms nothing."""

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
from topsc.runtime.launch.prepared import Floats, PreparedCall
from topsc.runtime.programs.programs import Job

_SEARCH_STEPS = 1 << 20
_MANY_TENSORS = 32  # with fewer, NumPy's calls cost more than a loop


def check(op: str, job: Job, inputs: Sequence[Tensor], out: Sequence[Tensor]) -> None:
    """Raises unless each tensor has its result's shape, dtype and device, and no gradient is wanted."""
    outputs = job.program.results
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


def check_mutable(op: str, job: Job, inputs: Sequence[Tensor]) -> None:
    """Raises unless each `mut` argument can be written."""
    for place in job.program.mutated:
        tensor, name = inputs[place], job.program.given[place]
        if _requires_grad(tensor) and torch.is_grad_enabled():
            raise GradientError(
                f"{op}: {name} is written in place, so it cannot carry a gradient, but it requires one; "
                "call the op under torch.no_grad()"
            )
        if tensor.is_neg() or private.is_lazy_zero(tensor):
            raise ShapeError(f"{op}: {name} is written in place, but is not a plain strided tensor")


def _requires_grad(tensor: Tensor) -> bool:
    """At any level of `torch.func`."""
    inner = torch.func.debug_unwrap(tensor, recurse=False)
    return tensor.requires_grad or (inner is not tensor and _requires_grad(inner))


class OverlapError(ShapeError):
    """`reader` is the one of the two tensors that is only read, if any."""

    reader: Tensor | None = None


class GradientError(ShapeError, RuntimeError):
    """`out=` or `mut` where a gradient is wanted. PyTorch's own ops raise a `RuntimeError` there."""


class Writer:
    """Runs a measured job that writes the caller's tensors. Overlap depends on addresses, so each call checks."""

    def __init__(self, op: str, job: Job, tensors: Sequence[Tensor]) -> None:
        self.op, first = op, len(job.program.graph.inputs)
        count = len(tensors) - first
        self.names = job.program.given[:first] + [_name(index, count) for index in range(count)]
        self.written = [*job.program.mutated, *range(first, len(tensors))]
        self.alone = dict.fromkeys([*job.program.apart, *self.written])
        for name, tensor in ((self.names[place], tensors[place]) for place in self.alone):
            if _repeats_elements(tensor):
                raise ShapeError(f"{op}: elements of {name} overlap each other (its strides are {tensor.stride()})")
        self.cleared: list[int] = []  # the addresses of the last call
        self.extents = [(place, extent(t)) for place, t in enumerate(tensors) if t.numel() and not t.is_meta]
        self.lengths = np.array([length for _, length in self.extents], np.uint64)
        self.is_alone = np.array([place in self.alone for place, _ in self.extents], bool)
        self.apart: Bounded[tuple[int, int, int], bool] = Bounded(4096)
        self.prepared = job.prepare()

    def __call__(self, tensors: Sequence[Tensor], floats: Floats) -> list[Tensor]:
        addresses = [tensors[place].data_ptr() for place, _ in self.extents]
        if addresses != self.cleared:
            if len(addresses) < _MANY_TENSORS or self._ranges_meet(addresses):
                self._check_overlap(tensors, addresses)
            self.cleared = addresses
        results = self.prepared(tensors, floats)
        torch.autograd.graph.increment_version([tensors[place] for place in self.written])
        return results

    def _ranges_meet(self, addresses: list[int]) -> bool:
        """Whether the span of a tensor that must be alone meets another's. Gradients move at each step of a model."""
        starts = np.array(addresses, np.uint64)
        order = starts.argsort()
        starts, is_alone = starts[order], self.is_alone[order]
        ends = starts + self.lengths[order]
        starts_inside = starts[1:] < np.maximum.accumulate(ends)[:-1]
        return bool((starts_inside & is_alone[1:]).any() or ((starts[1:] < ends[:-1]) & is_alone[:-1]).any())

    def _check_overlap(self, tensors: Sequence[Tensor], addresses: list[int]) -> None:
        open_ranges: list[tuple[int, int, int]] = []
        for start, (place, length) in sorted(zip(addresses, self.extents, strict=True)):
            open_ranges = [other for other in open_ranges if other[1] > start]
            for other_start, _, other in open_ranges:
                key = (place, other, start - other_start)
                if (place in self.alone or other in self.alone) and key not in self.apart:
                    if _share_memory(tensors[place], tensors[other]):
                        low, high = sorted((place, other))
                        error = OverlapError(f"{self.op}: {self.names[high]} overlaps {self.names[low]}")
                        error.reader = next((tensors[at] for at in (low, high) if at not in self.alone), None)
                        raise error
                    self.apart.keep(key, True)
            open_ranges.append((start, start + length, place))


def prepare(job: Job, tensors: Sequence[Tensor]) -> Writer | PreparedCall:
    """What runs a measured job."""
    program = job.program
    return Writer(program.graph.name, job, tensors) if program.writes or program.apart else job.prepare()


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
