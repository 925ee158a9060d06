"""What can be told about a node of Dynamo's graph without running it."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from topsc import capture
from topsc.capture.trace import reasons

_LIBRARIES = tuple(package.__path__[0] + os.sep for package in (torch, capture))
_TRACEABLE = ("torch", "torch.functional", "torch.nn.functional", "torch._tensor", "_operator", "operator")
_NATIVE = ("torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._C._fft")
_WATCHING = ("register_hook", "_register_hook_trampoline", "retain_grad", "backward", "grad", "_autograd_grad")


def example(node: fx.Node) -> Any:
    """What Dynamo had for the node. Graphs from `make_fx` and `torch.export` have it under another name."""
    return node.meta.get("example_value", node.meta.get("val"))


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def examples(nodes: Iterable[Any]) -> list[Tensor]:
    return [tensor for node in nodes if isinstance(node, fx.Node) for tensor in tensors_in(example(node))]


def call(node: fx.Node, values: Mapping[fx.Node, Any], function: Any = None) -> Any:
    """Makes the node's call on these values of its inputs, or calls another function with its arguments."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    target: Any = function or node.target
    if isinstance(target, str):
        target, args = getattr(args[0], target), args[1:]
    return target(*args, **kwargs)


def storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))


def line_of(node: fx.Node) -> str:
    """Where the call was made, as `file:line`: in the user's code, if any of it is on the stack."""
    frames = [f"{path}:{line}" for path, line in re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")]
    own = [frame for frame in frames if not frame.startswith(_LIBRARIES)]
    return (own or frames or [""])[-1]


def is_plain(tensor: Any) -> bool:
    if type(tensor) is not FakeTensor or tensor.layout != torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_neg())


def is_item(node: fx.Node) -> bool:
    """Whether it picks from a tuple or list."""
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, fx.Node) and isinstance(example(source), tuple | list)


def is_traceable(node: fx.Node) -> bool:
    """Whether the ATen ops are all there is to the call. Other code may switch modes or have a backward of its own."""
    target = node.target
    if node.op == "call_method":
        return isinstance(example(node.all_input_nodes[0]), Tensor) and not watches_gradients(node)
    if isinstance(target, OpOverload | OpOverloadPacket):
        return str(target).startswith("aten.")
    module = getattr(target, "__module__", None)
    return node.op == "call_function" and (module in _TRACEABLE or module in _NATIVE or target is getattr)


def watches_gradients(node: fx.Node) -> bool:
    """Whether it asks for the whole gradient of an argument, which autograd must then see every use of."""
    return node.op.startswith("call") and name_of(node) in _WATCHING


def may_write(node: fx.Node) -> bool:
    """For a node that is not traceable."""
    target = node.target
    if isinstance(target, OpOverloadPacket):
        return any(getattr(target, overload)._schema.is_mutable for overload in target.overloads())
    return target._schema.is_mutable if isinstance(target, OpOverload) else "mutation" in name_of(node)


def changes_metadata(node: fx.Node) -> bool:
    name = name_of(node).partition(".")[0]
    if not node.op.startswith("call") or not name.endswith("_") or name.startswith("__"):
        return False
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.inplace_view in getattr(packet, x).tags for x in packet.overloads())


def why_opaque(node: fx.Node) -> str:
    name = name_of(node)
    if watches_gradients(node):
        return reasons.CALL_TO_AUTOGRAD
    if isinstance(node.target, HigherOrderOperator):
        if "autograd_function" in name:
            return "a custom autograd.Function keeps its own backward"
        return "it has a graph of its own"
    if "is_checkpoint" in node.meta:
        return reasons.CHECKPOINT
    return reasons.OWN_OP if name == "call_in_graph" else "it is not one of PyTorch's own ops"
