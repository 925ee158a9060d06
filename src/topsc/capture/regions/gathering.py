"""Brings the backward pass's glue into regions: sums over a tensor's readers, the gradients of views, and of biases.

One region becomes the tensor's *hub*, and hands each other reader a view of it as a result of its own. Its backward
pass then gets all their gradients, and adds, joins and sums them as it writes the tensor's. The hub is the region that
makes the tensor, or else the one that reads it first, or else a new one, whose forward pass launches nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from topsc.capture.aten import terms
from topsc.capture.aten.extents import constant, depends_on_data, is_same
from topsc.capture.regions.cutting import Handout, Path, RegionCut, Step
from topsc.capture.trace import reasons
from topsc.capture.trace.nodes import example, examples, is_plain
from topsc.capture.trace.roles import Covered, Kept, ViewRole, is_barrier, viewed_by
from topsc.capture.trace.survey import Survey

_MOST_HANDOUTS = 12
"""Of one tensor. Their gradients are all alive at once, where autograd would add each as it comes."""


@dataclass
class _Uses:
    """The paths by which each step reads a tensor. If it `escapes`, its gradient also comes from out of sight."""

    paths: dict[Step, list[Path]]
    escapes: bool = False


def with_hubs(steps: list[Step], survey: Survey, refused: Collection[fx.Node]) -> list[Step]:
    """The tensors in `refused` get no hub. The regions are changed in place."""
    gatherer = _Gatherer(steps, survey)
    for node in survey.roles:
        if node not in refused and gatherer.may_have_a_hub(node):
            gatherer.gather(node)
    return [each for step in steps for each in (*gatherer.hubs_before.get(step, {}).values(), step)]


class _Gatherer:
    def __init__(self, steps: list[Step], survey: Survey) -> None:
        self.roles, self.memory, self.recorded = survey.roles, survey.memory, survey.saves
        self.differentiated = survey.differentiated
        self.places = {step: place for place, step in enumerate(steps)}
        self.steps = {node: step for step in steps for node in _nodes(step)}
        self.hubs_before: dict[Step, dict[object, RegionCut]] = {}
        self.unsafe = self.memory.of(
            *(x for node in self.roles if is_barrier(self.roles[node]) for x in node.all_input_nodes)
        )
        self.unsafe |= self.memory.of(
            *(x for role in self.roles.values() if isinstance(role, Covered) for x in role.targets)
        )
        self.ends: dict[Step, frozenset[fx.Node]] = {}
        for step in reversed(steps):
            self.ends[step] = frozenset().union(*map(self._ends, _nodes(step)))

    def _ends(self, node: fx.Node) -> frozenset[fx.Node]:
        """What the graph returns, or gives to opaque calls, from which a backward pass could reach the node."""
        found: set[fx.Node] = set()
        for user in node.users if any(tensor.requires_grad for tensor in examples([node])) else ():
            if user.op == "output" or is_barrier(self.roles[user]):
                found.add(node)
            if isinstance(self.roles[user], ViewRole):
                found |= self._ends(user)
            elif user in self.steps:
                found |= self.ends.get(self.steps[user], frozenset())
        return frozenset(found)

    def may_have_a_hub(self, node: fx.Node) -> bool:
        value = example(node)
        if not is_plain(value) or not value.requires_grad or isinstance(value, nn.Parameter) or node not in self.steps:
            return False
        if value.dtype not in terms.SPELLINGS or any(constant(n) == 0 or depends_on_data(n) for n in value.shape):
            return False
        return not isinstance(self.roles[node], ViewRole) and self.unsafe.isdisjoint(self.memory.of(node))

    def gather(self, tensor: fx.Node) -> None:
        uses, maker = _Uses({}), self.steps[tensor]
        self._follow((tensor,), uses)
        uses.paths.pop(maker, None)
        readers = sorted(uses.paths, key=self.places.__getitem__)
        if not readers:
            return
        handouts = {reader: self._handouts(reader, uses.paths[reader]) for reader in readers}
        paths = [handout.path for each in handouts.values() for handout in each]
        bias = None if uses.escapes else self._bias(tensor)
        slices, first = any(map(self._slices, paths)), readers[0]
        if len(paths) > _MOST_HANDOUTS:
            return
        # Had a reader a backward pass of its own, that would free what the hub has saved, and all that is before it.
        are_together = all(self.ends[reader] <= self.ends[first] for reader in readers)
        if isinstance(maker, RegionCut) and not uses.escapes:
            hub, is_worth = maker, len(paths) > 1 or slices or any(map(self._reorders, paths))
        elif isinstance(first, RegionCut) and are_together:
            hub, is_worth = first, len(readers) > 1
            del handouts[first]
        else:
            hub, is_worth = RegionCut([], set(), []), len(paths) > 2 or (len(paths) > 1 and slices)
        if not (is_worth or bias):
            return
        if not hub.members:
            company = example(tensor).device if are_together else tensor  # q, k and v share a launch
            hub = self.hubs_before.setdefault(first, {}).setdefault(company, hub)
        if bias:
            hub.biases[tensor] = bias
        for each in handouts.values():
            hub.handouts += each
            hub.views = hub.views.union(*(handout.path[1:] for handout in each))
        for reader in readers:
            if isinstance(reader, RegionCut):  # it may have read a view that PyTorch made before a barrier
                reader.views = reader.views.union(*(path[1:] for path in uses.paths[reader]))

    def _follow(self, path: Path, uses: _Uses) -> None:
        node = path[-1]
        for user in node.users:
            role, step = self.roles[user], self.steps.get(user)
            needs_gradients = any(tensor.requires_grad for tensor in examples([user]))
            if user.op == "output":
                uses.escapes = True
            elif not needs_gradients and not self._is_recorded(step):
                continue
            elif isinstance(role, ViewRole):
                is_differentiable = example(user) is example(node) or (user in self.differentiated and needs_gradients)
                if node in viewed_by(role) and is_differentiable:
                    self._follow((*path, user), uses)
            elif step and self._is_recorded(step) and (isinstance(step, RegionCut) or self._takes_any_view(user, path)):
                uses.paths.setdefault(step, []).append(path)
            elif step is not None:
                uses.escapes = True

    def _is_recorded(self, step: Step | None) -> bool:
        return step is not None and any(node in self.recorded for node in _nodes(step))

    def _takes_any_view(self, call: fx.Node, path: Path) -> bool:
        """A convolution goes by strides that a view made in another way need not have: those of axes of size 1."""
        is_image = getattr(self.roles[call], "reason", None) in (reasons.CONVOLUTION, reasons.POOLING)
        if not isinstance(value := example(path[-1]), Tensor) or (
            is_image and path[1:] and 1 in map(constant, value.shape)
        ):
            return False
        return 0 not in map(constant, value.shape) and self.memory.of(call).isdisjoint(
            self.memory.of(*call.all_input_nodes)
        )

    def _handouts(self, reader: Step, paths: list[Path]) -> list[Handout]:
        """A call of PyTorch's gets the very view that it reads, and a region the part that it reads through views."""
        if isinstance(reader, RegionCut):
            parts = [next((p[:end] for end in range(len(p) + 1) if self._is_part(p[:end])), None) for p in paths]
            paths = [paths[0][:1]] if None in parts else [part for part in parts if part]
        return [Handout(path, reader) for path in dict.fromkeys(paths)]

    def _is_part(self, path: Path) -> bool:
        return self._slices(path) and isinstance(example(path[-1]), Tensor)

    def _moves(self, path: Path) -> Iterator[terms.Term]:
        for view in path[1:]:
            role = self.roles[view]
            assert isinstance(role, ViewRole)
            yield from terms.walk(role.terms)

    def _slices(self, path: Path) -> bool:
        """Whether the gradient would be padded with zeros."""
        cuts = (move for move in self._moves(path) if isinstance(move, terms.Slice))
        return any(not is_same(cut.shape[cut.axis], cut.operands[0].shape[cut.axis]) for cut in cuts)

    def _reorders(self, path: Path) -> bool:
        """Whether the gradient may have to be copied or summed."""
        kinds = set(map(type, self._moves(path)))
        return terms.Expand in kinds or {terms.Permute, terms.Reshape} <= kinds

    def _bias(self, node: fx.Node) -> fx.Node | None:
        """The vector that a linear layer adds, if it needs a gradient."""
        role = self.roles[node]
        if not isinstance(role, Kept) or role.reason != reasons.MATRIX_PRODUCT or example(node).ndim < 2:
            return None
        given = [*node.args, *node.kwargs.values()]
        if node.target is F.linear:
            bias = node.args[2] if len(node.args) > 2 else node.kwargs.get("bias")
        else:
            bias = node.args[0] if node.target is torch.addmm and not node.kwargs else None
        if not isinstance(bias, fx.Node) or given.count(bias) > 1 or not example(bias).requires_grad:
            return None
        fits = example(bias).ndim == 1 and is_same(example(bias).shape[0], example(node).shape[-1])
        return bias if fits and self._may_be_read_later(bias) else None

    def _may_be_read_later(self, bias: fx.Node) -> bool:
        """The hub reads it after the product, and not through a handout. Its gradient must still go the same way."""
        places = self.memory.of(bias)
        holders = (self.roles[holder] for place in places for holder in self.memory.holders[place])
        is_product = any(isinstance(role, Kept) and role.reason == reasons.MATRIX_PRODUCT for role in holders)
        return self.unsafe.isdisjoint(places) and not is_product


def _nodes(step: Step) -> list[fx.Node]:
    return step.members if isinstance(step, RegionCut) else [step]
