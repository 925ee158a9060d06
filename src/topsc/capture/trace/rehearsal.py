"""Runs one call of Dynamo's graph as eager would, to learn its real layouts and what it saves."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from topsc.capture.aten.extents import dense_order, depends_on_data, hints
from topsc.capture.trace.nodes import call, example, storage, tensors_in
from topsc.runtime.host.bounded import Bounded

StrideOrders = list[tuple[int, ...] | None]

_orders: Bounded[str, StrideOrders | None] = Bounded(4096)


@dataclass(frozen=True)
class Saves:
    """What eager keeps of a call for its backward pass, apart from tensors that the call makes for that alone."""

    arguments: frozenset[fx.Node] = frozenset()
    result: bool = False


def saves(node: fx.Node, values: Mapping[fx.Node, Any]) -> Saves:
    """`values` has a fake value for each input of the node. A call that cannot be rehearsed seems to save nothing."""
    packed: list[Tensor] = []
    with _apart(), contextlib.suppress(Exception), FakeTensorMode(allow_non_fake_inputs=True):
        given = {source: _blank(value) for source, value in values.items()}
        for source, value in given.items():
            for mine, traced in zip(tensors_in(value), tensors_in(example(source)), strict=True):
                if traced.requires_grad:  # an op in place would refuse a leaf
                    _Differentiable.apply(mine, torch.empty((), requires_grad=True))
        with _packing(packed):
            made = set(map(storage, tensors_in(call(node, given))))
        kept = set(map(storage, packed))
        arguments = [source for source, value in given.items() if set(map(storage, tensors_in(value))) & kept - made]
        return Saves(frozenset(arguments), bool(made & kept))
    return Saves()


@contextlib.contextmanager
def _packing(packed: list[Tensor]) -> Iterator[None]:
    """All hooks on saved tensors are idle while a graph is compiled."""
    were_idle = torch._C._autograd._saved_tensors_hooks_set_tracing(False)  # type: ignore[attr-defined]
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: packed.append(tensor.detach()), lambda _: _):
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(were_idle)  # type: ignore[attr-defined]


class _Differentiable(torch.autograd.Function):
    """Makes a tensor require a gradient without being a leaf, and keeps its strides."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, leaf: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor


def real_orders(node: fx.Node, values: Mapping[fx.Node, Any]) -> StrideOrders | None:
    """How each result lies in memory when the real kernel runs on tensors that lie as `values` do. None if it fails.

    Fake tensors work this out from decompositions, which need not keep a layout that the kernel keeps.
    """

    def described(tensor: Tensor) -> tuple[Any, ...]:
        return *_geometry(tensor), tensor.dtype, tensor.device, torch.is_autocast_enabled(tensor.device.type)

    arguments = fx.node.map_arg(
        (node.args, node.kwargs), lambda source: tree_map_only(Tensor, described, values[source])
    )
    key = repr((node.target, arguments, torch.is_grad_enabled()))
    if key not in _orders:
        found = None
        with _apart(), contextlib.suppress(Exception):
            made = call(node, {source: _blank(value, torch.Tensor.zero_) for source, value in values.items()})
            found = [dense_order(tensor) for tensor in tensors_in(made)]
        _orders.keep(key, found)
    return _orders[key]


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    with _disable_current_modes(), warnings.catch_warnings(action="ignore"):
        yield


def _geometry(tensor: Tensor) -> tuple[list[int], list[int]]:
    return hints(tensor.shape), hints(tensor.stride())


def _blank(value: Any, fill: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Any:
    """The value at the traced call's sizes. It adds no guard, and so fails for a number that depends on data."""

    def tensor_like(tensor: Tensor) -> Tensor:
        if any(map(depends_on_data, (*tensor.shape, *tensor.stride()))):
            raise ValueError("a size depends on data")
        return fill(torch.empty_strided(*_geometry(tensor), dtype=tensor.dtype, device=tensor.device))

    numbers = torch.SymInt, torch.SymFloat, torch.SymBool
    return tree_map_only(Tensor, tensor_like, tree_map_only(numbers, lambda n: n.node.pytype(n.node.hint), value))
