"""The `torch` backend: runs a graph as PyTorch ops, and so gives each primitive its meaning."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from topsc.dsl.elementwise import ELEMENTWISE
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import (
    NOWHERE,
    Broadcast,
    Concat,
    Constant,
    Custom,
    Graph,
    Input,
    Iota,
    Map,
    Node,
    Pad,
    Permute,
    Put,
    Reduce,
    Reshape,
    Rising,
    Scan,
    Scatter,
    Search,
    SegmentSum,
    Slice,
    Take,
    TopK,
)
from topsc.dsl.symbolic.sizes import Values
from topsc.runtime.host import private
from topsc.runtime.host.dtypes import TORCH_DTYPES
from topsc.runtime.launch.unguarded import Unguarded

_LOW_BITS = 0xFFFFFFFF
_WORKED_OUT = (Reduce, Scatter, Scan, TopK, Search, SegmentSum)


def _mix(h: Tensor) -> Tensor:
    h = (h ^ (h >> 16)) * 0x7FEB352D & _LOW_BITS
    h = (h ^ (h >> 15)) * 0x846CA68B & _LOW_BITS
    return h ^ (h >> 16)


def _uniform(seed: Tensor, counter: Tensor) -> Tensor:
    """The kernels' hash. PyTorch has little u32 arithmetic, so this works in the low half of an i64."""
    seed, counter = seed.long(), counter.long()
    h = _mix((counter ^ seed) & _LOW_BITS)
    h = _mix((h + (((counter >> 32) * 0x9E3779B9) ^ (seed >> 32))) & _LOW_BITS)
    return (h >> 8).float() * 2.0**-24


_MAPS = {op: getattr(torch, row.in_torch or op) for op, row in ELEMENTWISE.items()} | {"uniform": _uniform}


@dataclass(frozen=True)
class _Step:
    """One node to work out, and the values that are dead after it.

    A value that is `stored` only moves on its way to the outputs, so it takes its own dtype at once. That keeps the
    bits of NaNs, which a round trip through `dtype.wide` would not.
    """

    node: Node
    stored: bool
    dead: tuple[Node, ...]


_STEPS: WeakKeyDictionary[Graph, list[_Step]] = WeakKeyDictionary()


def evaluate(
    graph: Graph, tensors: Sequence[Tensor | None], values: Values, device: torch.device | str
) -> list[Tensor]:
    """The graph's outputs, with any strides; they may alias the inputs and each other.

    `tensors` has one entry for each of the graph's inputs, which may be None where nothing reads it.
    """
    if graph not in _STEPS:
        _STEPS[graph] = _steps(graph)
    held: dict[Node, Tensor] = {node: t for node, t in zip(graph.inputs, tensors, strict=True) if t is not None}
    call = _Call(values, device)
    for step in _STEPS[graph]:
        node = step.node
        if isinstance(node, Input):
            if node not in held:
                raise ValueError(f"{graph.name} reads {node.name}, but no tensor was given for it")
            continue
        dtype = TORCH_DTYPES[node.dtype if step.stored else node.dtype.wide]
        result = call.run(node, [held[operand] for operand in node.operands], dtype)
        held[node] = result.to(dtype) if step.stored else result
        for dead in step.dead:
            del held[dead]
    return [held[output.node].to(TORCH_DTYPES[output.node.dtype]) for output in graph.outputs]


def _steps(graph: Graph) -> list[_Step]:
    live = {output.node for output in graph.outputs}
    computed_on: set[Node] = set()
    steps = []
    for node in reversed(graph.nodes()):
        moves = node.op in ("where", "detach") if isinstance(node, Map) else not isinstance(node, _WORKED_OUT)
        if node in computed_on or not moves:
            computed_on.update(node.operands)
        dead = tuple(dict.fromkeys(operand for operand in node.operands if operand not in live))
        live.update(dead)
        steps.append(_Step(node, node not in computed_on, dead))
    return steps[::-1]


class _Call:
    """Runs primitives with the numbers of one call. An operand is held either in its dtype or in `dtype.wide`."""

    def __init__(self, values: Values, device: torch.device | str) -> None:
        self.device = device
        self.numbers = Unguarded(values)
        self.number = self.numbers.size

    def run(self, node: Node, args: list[Tensor], dtype: torch.dtype) -> Tensor:
        """The node's value. Where it joins several operands, it does so in `dtype`."""
        match node:
            case Map("where"):
                return _moved(lambda a, b: torch.where(args[0], a, b), args[1].to(dtype), args[2].to(dtype))
            case Map("detach"):
                return args[0].detach()
            case Map("cast"):
                return args[0].to(TORCH_DTYPES[node.dtype])
            case Map("promote"):
                return args[0].to(TORCH_DTYPES[node.dtype.wide])
            case Map("bitcast", (source,)):
                return args[0].to(TORCH_DTYPES[source.dtype]).view(TORCH_DTYPES[node.dtype])
            case Map(op):
                return _MAPS[op](*map(_widened, args))
            case Constant(value):
                return self.constant(self.numbers.number(value), node.dtype)
            case Iota(extent):
                return torch.arange(self.number(extent), device=self.device)
            case Reshape(_, shape):
                return args[0].reshape([self.number(extent) for extent in shape])
            case Permute(_, axes):
                return args[0].permute(axes)
            case Broadcast(_, shape):
                return args[0].expand([self.number(extent) for extent in shape])
            case Slice(_, axis, start, extent, step):
                return _window(args[0], axis, self.number(start), self.number(extent), self.number(step))
            case Pad(_, axis, start, extent, step):
                return _moved(
                    lambda x: _pad(x, axis, self.number(start), self.number(extent), self.number(step)), *args
                )
            case Concat(_, axis):
                return _moved(lambda *parts: torch.cat(parts, axis), *(part.to(dtype) for part in args))
            case Reduce(op, _, axes):
                x = _widened(args[0])
                # To PyTorch, no axes means all of them.
                return _reduce(op, x, axes) if axes else _reduce(op, x[None], (0,))[0]
            case Take(_, _, axis, optional):
                return _moved(lambda x: _take(x, args[1], axis, optional), args[0])
            case Scatter(_, _, axis, extent, optional):
                x, length = _widened(args[0]), self.number(extent)
                sums = _zeros(x, axis, length + optional).scatter_add_(axis, _wrapped(args[1], length, optional), x)
                return sums.narrow(axis, 0, length)
            case Put(_, _, _, axis):
                return _moved(lambda base, x: _put(base, x, args[2], axis), args[0].to(dtype), args[1].to(dtype))
            case Scan(_, axis, reverse):
                x = _widened(args[0])
                return x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)
            case TopK(_, axis, count):
                return _widened(args[0]).sort(dim=axis, descending=True, stable=True).indices.narrow(axis, 0, count)
            case Search(_, _, right):
                return torch.searchsorted(*(_widened(x).contiguous() for x in args), right=right)
            case SegmentSum(_, _, axis):
                return segment_sum(_widened(args[0]), args[1], axis)
            case Rising(_, end):
                return _rising(args[0], self.number(end))
            case Custom():
                return args[0]
        raise TypeError(f"{node!r} is not a primitive")

    def constant(self, value: float, dtype: DType) -> Tensor:
        # torch.full refuses a value that its dtype cannot hold, where a conversion overflows or wraps.
        exact = torch.float64 if dtype.is_float or isinstance(value, float | torch.SymFloat) else torch.int64
        if _may_lack_f64(self.device):
            return torch.full((), value, dtype=exact, device="cpu").to(TORCH_DTYPES[dtype.wide]).to(self.device)
        return torch.full((), value, dtype=exact, device=self.device).to(TORCH_DTYPES[dtype.wide])


@functools.cache
def _may_lack_f64(device: torch.device | str) -> bool:
    """Apple's GPUs have none, nor do some of Intel's."""
    return torch.device(device).type in ("mps", "xpu")


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _moved(move: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`move(*tensors)`, on narrow floats as integers: PyTorch's kernels may lack them, or rewrite their NaNs."""
    dtype = tensors[0].dtype
    if dtype.is_floating_point and dtype.itemsize < 4:
        bits = torch.uint8 if dtype.itemsize == 1 else torch.int16
        return move(*(tensor.view(bits) for tensor in tensors)).view(dtype)
    return move(*tensors)


def _window(x: Tensor, axis: int, start: int, extent: int, step: int) -> Tensor:
    if extent == 0:
        return x.narrow(axis, 0, 0)
    last = start + (extent - 1) * step
    if step < 0:
        return _moved(lambda forwards: forwards.flip(axis), _window(x, axis, last, extent, -step))
    return x[(slice(None),) * axis + (slice(start, last + 1, step),)]


def _zeros(like: Tensor, axis: int, extent: int) -> Tensor:
    return like.new_zeros((*like.shape[:axis], extent, *like.shape[axis + 1 :]))


def _pad(x: Tensor, axis: int, start: int, extent: int, step: int) -> Tensor:
    result = _zeros(x, axis, extent)
    _window(result, axis, start, x.shape[axis], step).copy_(x)
    return result


def _take(x: Tensor, index: Tensor, axis: int, optional: bool) -> Tensor:
    extent = x.shape[axis]
    places = _wrapped(index, extent, optional)
    if not optional:
        return x.gather(axis, places)
    named = index != NOWHERE
    taken = (x if extent else _zeros(x, axis, 1)).gather(axis, torch.where(named, places, 0))
    return torch.where(named, taken, taken.new_zeros(()))


def _put(base: Tensor, x: Tensor, index: Tensor, axis: int) -> Tensor:
    extent = base.shape[axis]
    longer = torch.cat([base, _zeros(base, axis, 1)], axis)
    return longer.scatter(axis, _wrapped(index, extent, True), x).narrow(axis, 0, extent)


def put_in_place(tensor: Tensor, x: Tensor, index: Tensor, axis: int) -> None:
    named = (index != NOWHERE).nonzero(as_tuple=True)
    places = (*named[:axis], _wrapped(index[named], tensor.shape[axis], False), *named[axis + 1 :])
    _moved(lambda tensor, x: tensor.index_put_(places, x[named]), tensor, x.to(tensor.dtype))


def segment_sum(x: Tensor, offsets: Tensor, axis: int) -> Tensor:
    count = offsets.shape[-1]
    rows = torch.arange(x.shape[axis], device=x.device).expand(x.shape[: axis + 1])
    passed = torch.searchsorted(offsets.contiguous(), rows.contiguous(), right=True)
    index = passed.reshape(*passed.shape, *[1] * (x.ndim - axis - 1)).expand(x.shape)
    return _zeros(x, axis, count + 1).scatter_add(axis, index, x).narrow(axis, 1, count - 1)


def _rising(offsets: Tensor, end: int) -> Tensor:
    is_fine = ((offsets >= 0) & (offsets <= end)).all() & (offsets.diff() >= 0).all()
    message = f"index out of range: offsets must not decrease, and must lie between 0 and {end}"
    if offsets.device.type != "cpu" or private.is_traced(offsets):
        torch._assert_async(is_fine, message)
    elif not is_fine:
        raise IndexError(message)
    return offsets


def _wrapped(index: Tensor, extent: int, optional: bool) -> Tensor:
    """The index counted from the start, with `extent` for `NOWHERE` if that is allowed.

    On a GPU or in a graph, PyTorch's own assertion checks its range.
    """
    index = index.long()
    if optional:
        named = index != NOWHERE
        places = _wrapped(torch.where(named, index, 0), max(1, extent), False)
        if not extent and index.is_cpu:
            _wrapped(index[named], extent, False)
        return torch.where(named, places + (places >= extent), extent)  # a bad one stays bad
    if index.device.type == "cpu" and not private.is_traced(index):
        outside = (index < -extent) | (index >= extent)
        if outside.any():
            raise IndexError(f"index {int(index[outside][0])} is out of range for an axis of size {extent}")
    return torch.where(index < 0, index + extent, index)


def _reduce(op: str, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    match op:
        case "sum":
            return x.sum(axes, keepdim=True, dtype=x.dtype)
        case "prod":
            for axis in axes:
                x = x.prod(axis, keepdim=True, dtype=x.dtype)
            return x
        case "var":
            return (x - x.mean(axes, keepdim=True)).square().mean(axes, keepdim=True)
        case "sumexp":
            peak = _reduce("max", x.detach(), axes).nan_to_num(0.0, 0.0, 0.0)
            return (x - peak).exp().sum(axes, keepdim=True)
    if all(x.shape[axis] for axis in axes):
        return x.amax(axes, keepdim=True) if op == "max" else x.amin(axes, keepdim=True)
    low, high = _limits(x.dtype)
    return x.new_full([1 if axis in axes else n for axis, n in enumerate(x.shape)], low if op == "max" else high)


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
