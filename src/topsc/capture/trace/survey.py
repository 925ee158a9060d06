"""Gives each node of Dynamo's graph its role."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map_only

from topsc.capture.aten.extents import constant, dense_order, depends_on_data, hints, is_row_major, is_same
from topsc.capture.aten.terms import Inexpressible, Leaf, walk
from topsc.capture.trace import assignments, complex_products, modes, nodes, reasons, rehearsal, seeds
from topsc.capture.trace.mutation import Aliases
from topsc.capture.trace.nodes import example, examples, name_of, tensors_in
from topsc.capture.trace.recording import Recording, record
from topsc.capture.trace.rehearsal import Saves
from topsc.capture.trace.roles import Covered, Kept, Role, ViewRole, Work, is_barrier

_READERS = 8  # of one cast, which is fewer than a hub serves


@dataclass(frozen=True)
class Survey:
    """`roles` is in the graph's order. `saves` has the calls that autograd records, among those `differentiated`."""

    roles: dict[fx.Node, Role]
    saves: dict[fx.Node, Saves]
    memory: Aliases
    differentiated: set[fx.Node]


def survey(graph: fx.Graph, refused: Mapping[fx.Node, str], dropout: bool = False, is_ahead: bool = False) -> Survey:
    """The nodes in `refused` stay with PyTorch, for the reasons given.

    It edits the graph in ways that change no meaning: later readers of a tensor are pointed at the in-place op that
    last wrote it, and complex products and autocast's casts are written out. With `dropout`, masks come from seeds.
    A graph that `is_ahead` of its calls may be asked for gradients that its examples do not need.
    """
    assignments.say_as_ops(graph)
    complex_products.say_in_real_ops(graph)
    if dropout:
        seeds.deal_seeds(graph)
    surveyor = _Surveyor(graph, refused, is_ahead)
    with modes.followed() as follow:
        for node in list(graph.nodes):
            surveyor.assign(node, Kept(is_barrier=True) if follow(node) else surveyor.role(node))
    surveyor.memory.protect_backward(surveyor.differentiated)
    return Survey(
        {node: surveyor.roles[node] for node in graph.nodes}, surveyor.saves, surveyor.memory, surveyor.differentiated
    )


class _Surveyor:
    def __init__(self, graph: fx.Graph, refused: Mapping[fx.Node, str], is_ahead: bool) -> None:
        self.refused, self.is_ahead = refused, is_ahead
        self.roles: dict[fx.Node, Role] = {}
        self.memory = Aliases(self.roles)
        self.stand_ins: dict[fx.Node, Any] = {}
        self.mislaid: set[fx.Node] = set()  # whose examples lie otherwise than the real tensors
        self.saves: dict[fx.Node, Saves] = {}
        self.casts: dict[tuple[fx.Node, torch.dtype], fx.Node] = {}
        self.differentiated: set[fx.Node] = set()
        self.reshaped = {id(x) for node in graph.nodes if nodes.changes_metadata(node) for x in examples(node.args[:1])}
        everything: list[Any] = examples(graph.nodes)
        self.fake_mode: Any = next((tensor.fake_mode for tensor in everything if nodes.is_plain(tensor)), None)
        self.has_accelerator = any(tensor.device.type not in ("cpu", "meta") for tensor in everything)
        self.has_gradients = any(tensor.requires_grad for tensor in everything)

    def assign(self, node: fx.Node, role: Role) -> None:
        if isinstance(role, Covered) and "eager_work" in node.meta:  # the node was written here, not by Dynamo
            role = replace(role, work=node.meta["eager_work"])
        self.roles[node] = role
        if node in self.mislaid:
            for real, traced in zip(tensors_in(self.stand_ins[node]), examples([node]), strict=True):
                self.memory.join(real, traced)
        if isinstance(role, ViewRole) and self.memory.original(node) is node and _is_returned_for_gradients(node):
            self.roles[node] = Kept()  # read through, the view would get no gradient from its readers
        self.memory.note(node)
        if is_barrier(role) or (isinstance(role, Covered) and role.targets):
            self.casts.clear()
        if self.has_gradients and torch.is_grad_enabled():
            self.differentiated.add(node)

    def role(self, node: fx.Node) -> Role:
        if node.op in ("placeholder", "get_attr", "output") or node.target is torch._C._log_api_usage_once:
            return Kept()
        if seeds.is_seed(node):
            self.saves[node] = Saves(result=True)  # so that no mask is the cheaper thing to keep
            return Kept(reasons.RANDOM, work=self._record(node).work)
        if nodes.is_item(node):
            return self._item(node)
        inputs, results = examples(node.all_input_nodes), examples([node])
        is_number = not results and example(node) is not None
        if not (
            nodes.is_traceable(node) or isinstance(node.target, seeds.Seeded) or node.target is assignments.setitem_
        ):
            if is_number and not inputs:
                return Kept()
            writes = self.memory.under(inputs if nodes.may_write(node) else [])
            return Kept(nodes.why_opaque(node) if inputs or results else None, True, writes=writes)
        if is_number:
            return Kept()
        if obstacle := self._obstacle(node, inputs + results):
            return Kept(obstacle if inputs else None, True)
        recording = self._record(node)
        if recording.reason in reasons.HEAVY and self._write_out_casts(node, recording):
            recording = self._record(node)
        if recording.is_complete:
            self._rehearse(node, recording)
        try:
            return self._understood(node, recording)
        except Inexpressible as refusal:
            writes = self.memory.under(recording.written)
            blocks = bool(writes) or not recording.is_complete or not results or name_of(node).endswith("_")
            is_free = recording.is_complete and not recording.work
            return Kept(None if is_free else str(refusal), blocks, recording.work, writes)

    def _obstacle(self, node: fx.Node, tensors: list[Tensor]) -> str | None:
        if not all(map(nodes.is_plain, tensors)):
            return "a tensor is of a subclass, or is not a plain strided one"
        if any(id(tensor) in self.reshaped for tensor in tensors):
            return "a tensor's shape or strides are changed in place"
        if self.fake_mode is None or any(example(source) is None for source in node.all_input_nodes):
            return "an argument's type is not known"
        return None

    def _values(self, node: fx.Node) -> dict[fx.Node, Any]:
        """Each input gets an object of its own. Dynamo may have one for two nodes whose gradients differ."""
        with self.fake_mode:
            for source in node.all_input_nodes:
                if source not in self.stand_ins:
                    self.stand_ins[source] = tree_map_only(Tensor, Tensor.detach, example(source))
        return {source: self.stand_ins[source] for source in node.all_input_nodes}

    def _record(self, node: fx.Node) -> Recording:
        return record(node, self._values(node), self.fake_mode)

    def _rehearse(self, node: fx.Node, recording: Recording) -> None:
        """Notes what eager saves of the call, and gives its readers the layouts that its results really have."""
        values = self._values(node)
        if recording.work and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in examples([node])):
            saves = rehearsal.saves(node, values)
            relied_on = frozenset(x for x in saves.arguments if id(values[x]) not in recording.unread)
            self.saves[node] = Saves(relied_on, saves.result)
        given, made, traced = tensors_in(list(values.values())), tensors_in(recording.result), examples([node])
        if any(depends_on_data(extent) for tensor in given + made for extent in (*tensor.shape, *tensor.stride())):
            return
        if len(made) != len(traced) or not all(map(_agree, made, traced)):
            return
        orders = None
        is_repeatable = recording.work and (recording.statistics or not recording.written) and not recording.draws
        if is_repeatable and not all(map(is_row_major, given)):
            orders = rehearsal.real_orders(node, values)
        real = dict(zip(made, orders or (), strict=False))
        with self.fake_mode:
            laid = tree_map_only(Tensor, lambda x: _laid_out(x, real.get(x)), recording.result)
        if any(hints(a.stride()) != hints(b.stride()) for a, b in zip(tensors_in(laid), traced, strict=True)):
            self.stand_ins[node] = laid
            self.mislaid.add(node)

    def _item(self, node: fx.Node) -> Role:
        source, index = node.args
        assert isinstance(source, fx.Node)
        value = example(node)
        if source in self.stand_ins and isinstance(index, int) and isinstance(value, Tensor):
            with self.fake_mode:
                self.stand_ins[node] = self.stand_ins[source][index].detach()
            self.mislaid.update([node] * (source in self.mislaid))
        if isinstance(self.roles[source], Kept) or not isinstance(index, int) or not isinstance(value, Tensor):
            return Kept()
        return ViewRole([Leaf(tuple(value.shape), value.dtype, (), source, index % len(example(source)))])

    def _write_out_casts(self, node: fx.Node, recording: Recording) -> bool:
        """Moves autocast's casts out of a heavy call, so that the region before it stores the narrow dtype at once."""
        if inspect.isfunction(node.target):  # Python code may go by its arguments' dtypes or identities
            return False
        sources = [x for x in node.all_input_nodes if recording.autocast_to(self.stand_ins[x]) and self._is_computed(x)]
        for source in sources:
            key: Any = source, recording.autocast_to(self.stand_ins[source])
            # As the cast's hub, its region adds the readers' gradients up in the wide dtype, as eager does.
            if key not in self.casts or (example(source).requires_grad and len(self.casts[key].users) >= _READERS):
                with node.graph.inserting_before(self.casts.get(key, node)), self.fake_mode:
                    self.casts[key] = made = node.graph.call_method("to", key)
                    made.meta.update(example_value=example(source).to(key[1]), stack_trace=node.stack_trace)
                self.assign(made, self.role(made))
            node.replace_input_with(source, self.casts[key])
        return bool(sources)

    def _is_computed(self, node: fx.Node) -> bool:
        role = self.roles[node]
        return isinstance(role, Covered) or (
            isinstance(role, ViewRole) and any(map(self._is_computed, node.all_input_nodes))
        )

    def _is_stored_whole(self, node: fx.Node) -> bool:
        """Whether a region writes all of it in any case."""
        role = self.roles[self.memory.original(node)]
        return isinstance(role, Covered) and role.into is None and not _scatters(role.work)

    def _understood(self, node: fx.Node, recording: Recording) -> ViewRole | Covered:
        if reason := recording.reason or self.refused.get(node):
            raise Inexpressible(reason)
        value = example(node)
        expected, made = tensors_in(value), tensors_in(recording.result)
        if not made or not (isinstance(value, Tensor) or (isinstance(value, tuple | list) and len(value) == len(made))):
            raise Inexpressible(reasons.MUTATION if recording.written else "it does not return plain tensors")
        if len(made) != len(expected) or not all(map(_agree, made, expected)):
            raise Inexpressible("tracing it again gave another dtype or shape")
        terms = [recording.term_of(tensor) for tensor in made]
        outside = self.memory.of(*node.all_input_nodes)
        if not recording.work and not name_of(node).endswith("_") and self.memory.under(made) <= outside:
            for seen, real in zip(expected, made, strict=True):
                self.memory.join(seen, real)
            return ViewRole(terms)
        orders: list[Any] = [dense_order(tensor) for tensor in tensors_in(self.stand_ins.get(node, value))]
        is_in_place = bool(recording.written) and not recording.statistics
        if None in orders and not is_in_place:
            raise Inexpressible("its result is not dense")
        self._check_gradients(node, recording)
        if self.has_accelerator and expected[0].device.type == "cpu":
            raise Inexpressible("it runs on the host")
        places = self.memory.of(node) if self.mislaid.isdisjoint(node.all_input_nodes) else self.memory.under(made)
        if is_in_place:
            return self._in_place(node, self._target(node, recording), Covered(terms, orders, recording.work, True))
        if not recording.work or places & outside or len(places) != len(made):
            raise Inexpressible("its results share memory")
        for target in recording.statistics:
            self._check_target(node, target)
        self._make_whole(list(recording.statistics))
        return Covered(terms, orders, recording.work, statistics=recording.statistics)

    def _in_place(self, node: fx.Node, target: fx.Node, role: Covered) -> Covered:
        """The op makes a new tensor if nothing can tell and that costs no more. Otherwise its region writes the old."""
        needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in examples(node.all_input_nodes))
        is_partial = _scatters(role.work) or (node.target is assignments.setitem_ and not needs_gradients)
        is_cheap = not is_partial or self._is_stored_whole(target)
        if is_cheap and None not in role.orders and self.memory.is_private(target, node):
            self.memory.redirect(target, node)
            return role
        if needs_gradients:
            raise Inexpressible(reasons.MUTATION if is_cheap else reasons.FEW_ELEMENTS)
        self._check_target(node, target)
        self._make_whole([target])
        self.memory.redirect(target, node)
        return replace(role, into=target)

    def _check_target(self, node: fx.Node, target: fx.Node) -> None:
        """An op refuses arguments that overlap what it writes, and an opaque call may return anyone's memory."""
        if self.is_ahead:  # an op that writes in place has no gradient
            raise Inexpressible(reasons.MUTATION)
        others = [source for source in node.all_input_nodes if source is not target]
        if self.memory.of(*others) & self.memory.of(target) or self.memory.is_of_unknown_origin(target):
            raise Inexpressible(reasons.MUTATION)

    def _make_whole(self, targets: list[fx.Node]) -> None:
        """A region is given the very view that it writes, and does not read through it."""
        self.roles |= {target: Kept() for target in targets if isinstance(self.roles[target], ViewRole)}

    def _check_gradients(self, node: fx.Node, recording: Recording) -> None:
        if node.kwargs.get("requires_grad") or node.kwargs.get("pin_memory"):
            raise Inexpressible("it makes a tensor that is pinned or requires a gradient")
        wanted = [x for x in examples(node.all_input_nodes) if x.requires_grad and torch.is_grad_enabled()]
        if (wanted or self.is_ahead) and recording.reason_with_gradients:
            raise Inexpressible(recording.reason_with_gradients)
        if recording.written and not recording.statistics:
            target, term = self._target(node, recording), recording.term_of(recording.result)
            is_read = any(isinstance(part, Leaf) and part.node is target for part in walk([term]))
            is_blanked = not is_read and self._had_gradients(target)
        else:
            is_blanked = name_of(node).startswith("bernoulli") or any(
                work.op in ("zero", "fill") for work in recording.work
            )
        if any(is_blanked or 0 in map(constant, tensor.shape) for tensor in wanted):
            raise Inexpressible("a tensor that it does not read needs a gradient")

    def _had_gradients(self, node: fx.Node) -> bool:
        """Its example needs one as soon as a later op writes something into it that does."""
        is_given = node.op in ("placeholder", "get_attr")
        return example(node).requires_grad and (
            is_given or any(x.requires_grad for x in examples(node.all_input_nodes))
        )

    def _target(self, node: fx.Node, recording: Recording) -> fx.Node:
        """The argument that an in-place op writes and returns."""
        target = next((x for x in node.all_input_nodes if self.stand_ins[x] is recording.result), None)
        is_through_views = node.target is assignments.setitem_
        if target is None or not (is_through_views or all(tensor is recording.result for tensor in recording.written)):
            raise Inexpressible(reasons.MUTATION)
        return target


def _scatters(work: Sequence[Work]) -> bool:
    return any(item.op.startswith(("scatter", "index_")) and item.op != "index_select" for item in work)


def _is_returned_for_gradients(node: fx.Node) -> bool:
    value = example(node)
    return isinstance(value, Tensor) and value.requires_grad and any(user.op == "output" for user in node.users)


def _laid_out(tensor: Tensor, order: tuple[int, ...] | None) -> Tensor:
    if order is None or order == dense_order(tensor):
        return tensor.detach()
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)


def _agree(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.device, a.ndim) == (b.dtype, b.device, b.ndim) and all(map(is_same, a.shape, b.shape))
