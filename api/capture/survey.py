"""Gives each node of Dynamo's graph its role: a computation that the language covers, a view, or PyTorch's business."""

from __future__ import annotations

import contextlib
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor

from topsc.capture import reasons
from topsc.capture.extents import constant, dense_order, is_same
from topsc.capture.recording import Recording, Work, record, storage, tensors_in
from topsc.capture.terms import Inexpressible, Leaf, Term


@dataclass(frozen=True)
class View:
    """It moves no data. A region that reads it does so through `terms`; anything else gets PyTorch's own view."""

    terms: list[Term]


@dataclass(frozen=True)
class Covered:
    """It makes new dense tensors, one for each term, with their axes in memory in `orders`."""

    terms: list[Term]
    orders: list[tuple[int, ...]]
    work: list[Work]
    overwrites: bool = False


@dataclass(frozen=True)
class Kept:
    """It runs as Dynamo wrote it. No work is moved across a barrier. With no reason, it is not worth a mention."""

    reason: str | None = None
    is_barrier: bool = False
    work: list[Work] = field(default_factory=list)
    writes: frozenset[int] = frozenset()


Role = View | Covered | Kept

_HARMLESS = (torch._C._log_api_usage_once,)
_TRACEABLE = ("torch", "torch.functional", "torch.nn.functional", "torch._tensor", "_operator", "operator")
_NATIVE = ("torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._C._fft")


def example(node: fx.Node) -> Any:
    """What Dynamo had for the node. Graphs from `make_fx` and `torch.export` have it under another name."""
    return node.meta.get("example_value", node.meta.get("val"))


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))


def survey(graph: fx.Graph, refused: Mapping[fx.Node, str]) -> dict[fx.Node, Role]:
    """It also points later readers of a tensor at the in-place op that last wrote it, which changes no meaning."""
    surveyor = _Surveyor(graph, refused)
    with _followed_modes() as follow:
        for node in graph.nodes:
            surveyor.roles[node] = Kept(is_barrier=True) if follow(node) else surveyor.role(node)
    surveyor.protect_backward()
    return surveyor.roles


@contextlib.contextmanager
def _followed_modes() -> Iterator[Any]:
    """A function that carries out a node that switches the grad mode or autocast, and says whether it was one."""
    amp, grad = torch.amp, torch.autograd.grad_mode
    entered: dict[Any, Any] = {}

    def follow(node: fx.Node) -> bool:
        target: Any = node.target
        if target is torch._C._set_grad_enabled:
            target(*node.args)
        elif target in (amp._enter_autocast, grad._enter_inference_mode):
            entered[node] = target(*node.args)
        elif target in (amp._exit_autocast, grad._exit_inference_mode):
            if node.args[0] in entered:
                target(entered.pop(node.args[0]))
        else:
            return False
        return True

    with torch.set_grad_enabled(torch.is_grad_enabled()):
        try:
            yield follow
        finally:
            for mode in reversed(entered.values()):
                mode.__exit__(None, None, None)


class _Surveyor:
    def __init__(self, graph: fx.Graph, refused: Mapping[fx.Node, str]) -> None:
        self.refused = refused
        self.roles: dict[fx.Node, Role] = {}
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        self.stand_ins: dict[fx.Node, Any] = {}
        self.differentiated: set[fx.Node] = set()
        self.holders: dict[int, list[fx.Node]] = defaultdict(list)
        self.reshaped = {
            id(tensor) for node in graph.nodes if _changes_metadata(node) for tensor in _examples(node.args[:1])
        }
        everything = _examples(list(graph.nodes))
        self.fake_mode = next((tensor.fake_mode for tensor in everything if _is_plain(tensor)), None)
        self.has_accelerator = any(tensor.device.type not in ("cpu", "meta") for tensor in everything)
        self.has_gradients = any(tensor.requires_grad for tensor in everything)

    def role(self, node: fx.Node) -> Role:
        role = self._role(node)
        for memory in _storages([node]):
            self.holders[memory].append(node)
        if self.has_gradients and torch.is_grad_enabled():
            self.differentiated.add(node)
        return role

    def _role(self, node: fx.Node) -> Role:
        if node.op in ("placeholder", "get_attr", "output") or node.target in _HARMLESS:
            return Kept()
        inputs, results = _examples(node.all_input_nodes), _examples([node])
        if node.target is operator.getitem and isinstance(example(node.all_input_nodes[0]), tuple | list):
            return self._item(node)
        if not _is_traceable(node):
            if not inputs and not results and example(node) is not None:
                return Kept()
            writes = _storages(node.all_input_nodes) if _may_write(node) else frozenset()
            return Kept(_why_opaque(node) if inputs or results else None, True, writes=writes)
        if not results and example(node) is not None:
            return Kept()
        if not all(map(_is_plain, inputs + results)):
            return Kept("a tensor is of a subclass, or is not a plain strided one", True)
        if any(id(tensor) in self.reshaped for tensor in inputs + results):
            return Kept("a tensor's shape or strides are changed in place", True)
        if self.fake_mode is None or any(example(source) is None for source in node.all_input_nodes):
            return Kept("an argument's type is not known" if inputs else None, True)
        recording = record(node, {source: self._stand_in(source) for source in node.all_input_nodes}, self.fake_mode)
        try:
            return self._understood(node, recording)
        except Inexpressible as refusal:
            writes = frozenset(map(storage, recording.written))
            is_barrier = bool(writes) or not recording.is_complete or not results or name_of(node).endswith("_")
            is_free = recording.is_complete and not recording.work
            return Kept(None if is_free else str(refusal), is_barrier, recording.work, writes)

    def _stand_in(self, node: fx.Node) -> Any:
        """A new object for the node's value. Dynamo may have one for two nodes whose gradients differ."""
        if node not in self.stand_ins:
            with self.fake_mode:  # type: ignore[union-attr]
                value = example(node)
                self.stand_ins[node] = torch.utils._pytree.tree_map_only(Tensor, Tensor.detach, value)
        return self.stand_ins[node]

    def _item(self, node: fx.Node) -> Role:
        source, index = node.args
        assert isinstance(source, fx.Node)
        value = example(node)
        if isinstance(self.roles[source], Kept) or not isinstance(index, int) or not isinstance(value, Tensor):
            return Kept()
        return View([Leaf(tuple(value.shape), value.dtype, (), source, index % len(example(source)))])

    def _understood(self, node: fx.Node, recording: Recording) -> View | Covered:
        if reason := recording.reason or self.refused.get(node):
            raise Inexpressible(reason)
        value = example(node)
        expected, made = tensors_in(value), tensors_in(recording.result)
        if not made or not (isinstance(value, Tensor) or (type(value) in (tuple, list) and len(value) == len(made))):
            raise Inexpressible(reasons.MUTATION if recording.written else "it does not return plain tensors")
        if len(made) != len(expected) or not all(map(_agree, made, expected)):
            raise Inexpressible("tracing it again gave another dtype or shape")
        terms = [recording.term_of(tensor) for tensor in made]
        outside = _storages(node.all_input_nodes)
        if not recording.work and not name_of(node).endswith("_") and _storages([node]) <= outside:
            return View(terms)
        orders: list[Any] = [dense_order(tensor) for tensor in expected]
        if None in orders:
            raise Inexpressible(reasons.MUTATION if recording.written else "its result is not dense")
        self._check_gradients(node, recording)
        if self.has_accelerator and expected[0].device.type == "cpu":
            raise Inexpressible("it runs on the host")
        if recording.written:
            self._replace_target(node, recording)
        elif not recording.work or _storages([node]) & outside or len(_storages([node])) != len(made):
            raise Inexpressible("its results share memory")
        return Covered(terms, orders, recording.work, bool(recording.written))

    def _check_gradients(self, node: fx.Node, recording: Recording) -> None:
        if node.kwargs.get("requires_grad") or node.kwargs.get("pin_memory"):
            raise Inexpressible("it makes a tensor that is pinned or requires a gradient")
        wanted = [x for x in _examples(node.all_input_nodes) if x.requires_grad and torch.is_grad_enabled()]
        if wanted and any(work.op == "embedding" for work in recording.work):
            raise Inexpressible("the gradient of an embedding table is PyTorch's, which is deterministic")
        if any(constant(extent) == 0 for tensor in wanted for extent in tensor.shape):
            raise Inexpressible("an empty tensor needs a gradient")

    def _replace_target(self, node: fx.Node, recording: Recording) -> None:
        """An in-place op may make a new tensor instead if nothing that comes later can see the old one."""
        target = next((x for x in node.all_input_nodes if self.stand_ins[x] is recording.result), None)
        if target is None or any(tensor is not recording.result for tensor in recording.written):
            raise Inexpressible(reasons.MUTATION)
        if example(target).requires_grad and not torch.is_grad_enabled():
            raise Inexpressible("it changes a tensor behind autograd's back")
        holders, place = self.holders[storage(example(target))], self.places[node]
        origin = self._original(target)
        for holder in holders:
            role = self.roles[holder]
            if holder.op in ("placeholder", "get_attr") or (isinstance(role, Kept) and role.is_barrier):
                raise Inexpressible(reasons.MUTATION)
            if self._original(holder) is not origin and any(self.places[user] > place for user in holder.users):
                raise Inexpressible(reasons.MUTATION)
            if any(isinstance(use := self.roles.get(user), Kept) and use.is_barrier for user in holder.users):
                raise Inexpressible(reasons.MUTATION)
        for holder in holders:
            holder.replace_all_uses_with(node, lambda user: self.places[user] > place)

    def _original(self, node: fx.Node) -> fx.Node:
        """The first node to hold this very tensor: `x.to(x.dtype)` returns `x`."""
        while isinstance(role := self.roles[node], View) and len(role.terms) == 1:
            term = role.terms[0]
            if not isinstance(term, Leaf) or example(term.node) is not example(node):
                break
            node = term.node
        return node

    def protect_backward(self) -> None:
        """A region's backward pass may need any of its inputs or results, so none may be overwritten later."""
        overwritten: set[int] = set()
        for node, role in reversed(list(self.roles.items())):
            if isinstance(role, Covered) and node in self.differentiated:  # noqa: SIM102
                if overwritten & _storages([node, *node.all_input_nodes]):
                    writes = _storages([node]) if role.overwrites else frozenset()
                    reason = "a tensor that its backward pass could need is overwritten later"
                    self.roles[node] = role = Kept(reason, role.overwrites, role.work, writes)
            if isinstance(role, Kept):
                overwritten |= role.writes


def _examples(nodes: Any) -> list[Tensor]:
    return [tensor for node in nodes if isinstance(node, fx.Node) for tensor in tensors_in(example(node))]


def _storages(nodes: Any) -> frozenset[int]:
    return frozenset(storage(tensor) for tensor in _examples(nodes) if _is_plain(tensor))


def _is_plain(tensor: Any) -> bool:
    if type(tensor) is not FakeTensor or tensor.layout != torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_neg())


def _agree(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.device, a.ndim) == (b.dtype, b.device, b.ndim) and all(map(is_same, a.shape, b.shape))


def _is_traceable(node: fx.Node) -> bool:
    """Whether the ATen ops are all there is to the call. Other code may switch modes or have a backward of its own."""
    target = node.target
    if node.op == "call_method":
        return isinstance(example(node.all_input_nodes[0]), Tensor) and target not in ("backward", "register_hook")
    if isinstance(target, OpOverload | OpOverloadPacket):
        return str(target).startswith("aten.")
    module = getattr(target, "__module__", None)
    return node.op == "call_function" and (module in _TRACEABLE or module in _NATIVE or target is getattr)


def _may_write(node: fx.Node) -> bool:
    target = node.target
    if isinstance(target, OpOverloadPacket):
        return any(getattr(target, overload)._schema.is_mutable for overload in target.overloads())
    return target._schema.is_mutable if isinstance(target, OpOverload) else "mutation" in name_of(node)


def _changes_metadata(node: fx.Node) -> bool:
    name = name_of(node).partition(".")[0]
    if not node.op.startswith("call") or not name.endswith("_") or name.startswith("__"):
        return False
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.inplace_view in getattr(packet, x).tags for x in packet.overloads())


def _why_opaque(node: fx.Node) -> str:
    name = name_of(node)
    if isinstance(node.target, HigherOrderOperator):
        if "autograd_function" in name:
            return "a custom autograd.Function keeps its own backward"
        return "a checkpointed function runs as it is" if "checkpoint" in name else "it has a graph of its own"
    return "it is a topsc op already" if name == "call_in_graph" else "it is not one of PyTorch's own ops"
