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
    Broadcast,
    Concat,
    Constant,
    Graph,
    Input,
    Iota,
    Map,
    Node,
    Pad,
    Permute,
    Reduce,
    Reshape,
    Scatter,
    Slice,
    Take,
)
from topsc.dsl.symbolic import host_floats
from topsc.dsl.symbolic.sizes import Atom, Size, Values
from topsc.runtime.host.dtypes import TORCH_DTYPES

_LOW_BITS = 0xFFFFFFFF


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
        moves = node.op in ("where", "detach") if isinstance(node, Map) else not isinstance(node, Reduce | Scatter)
        if node in computed_on or not moves:
            computed_on.update(node.operands)
        dead = tuple(dict.fromkeys(operand for operand in node.operands if operand not in live))
        live.update(dead)
        steps.append(_Step(node, node not in computed_on, dead))
    return steps[::-1]


class _Call:
    """Runs primitives with the numbers of one call. An operand is held either in its dtype or in `dtype.wide`."""

    def __init__(self, values: Values, device: torch.device | str) -> None:
        self.values = values
        self.device = device
        self.memo: dict[Atom, int] = {}

    def number(self, size: Size) -> int:
        return size.evaluate(self.values, self.memo)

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
            case Map(op):
                return _MAPS[op](*map(_widened, args))
            case Constant(value):
                return self.constant(host_floats.evaluate(value, self.values), node.dtype)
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
            case Take(_, _, axis):
                return _moved(lambda x: x.gather(axis, _wrapped(args[1], x.shape[axis])), args[0])
            case Scatter(_, _, axis, extent):
                x, length = _widened(args[0]), self.number(extent)
                return _zeros(x, axis, length).scatter_add_(axis, _wrapped(args[1], length), x)
        raise TypeError(f"{node!r} is not a primitive")

    def constant(self, value: float, dtype: DType) -> Tensor:
        # torch.full refuses a value that its dtype cannot hold, where a conversion overflows or wraps.
        exact = torch.float64 if dtype.is_float or isinstance(value, float) else torch.int64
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


def _wrapped(index: Tensor, extent: int) -> Tensor:
    """The index counted from the start. On a GPU, PyTorch's own device assertion checks its range."""
    index = index.long()
    if index.device.type == "cpu":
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
