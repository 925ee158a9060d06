"""Cuts a surveyed graph into regions, and orders them among the nodes that stay with PyTorch.

Those nodes keep their order, so random numbers and side effects come as they did. Covered work waits until one of
them needs it, and all that is then due becomes one region. That joins q, k and v after their three projections, and
sinks `1 + weight` into its reader. Waiting work that must be stored in any case comes along, to spare it a launch.
It waits no longer once the tensors that it keeps alive outweigh eager's peak.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import fx

from topsc.capture.regions.budget import Budget
from topsc.capture.regions.holding import Holding
from topsc.capture.regions.writes import Writes
from topsc.capture.trace.mutation import Aliases
from topsc.capture.trace.nodes import examples, watches_gradients
from topsc.capture.trace.roles import Covered, Kept, Role, ViewRole, is_barrier

Path = tuple[fx.Node, ...]
"""A tensor, and then views, each of the one before."""


@dataclass(frozen=True)
class Handout:
    """A region's own view of a tensor, which one reader gets in the place of the path's last node."""

    path: Path
    reader: Step


@dataclass(eq=False)
class RegionCut:
    """One region. It computes `members`, reads through `views`, and stores `results`.

    As a hub it also gives `handouts`, and works out the gradients of the `biases` that matrix products have added.
    """

    members: list[fx.Node]
    views: set[fx.Node]
    results: list[fx.Node]
    handouts: list[Handout] = field(default_factory=list)
    biases: dict[fx.Node, fx.Node] = field(default_factory=dict)

    def read_for_gradients(self) -> set[fx.Node]:
        """The members and views to which its own backward pass sends gradients, out of autograd's sight."""
        inside, pending = self.views.union(self.members), list(self.results)
        found: set[fx.Node] = set()
        while pending:
            node = pending.pop()
            if any(tensor.requires_grad for tensor in examples([node])):
                fresh = inside.intersection(node.all_input_nodes) - found
                found |= fresh
                pending += fresh
        return found


Step = fx.Node | RegionCut


def cut(roles: Mapping[fx.Node, Role], memory: Aliases) -> list[Step]:
    """Regions and single nodes, in the order in which they are to run."""
    steps: list[Step] = []
    stretch: list[fx.Node] = []
    budget, holdings = Budget(), [Holding(list(roles), growth) for growth in (1, 1024)]
    writes = Writes(roles, memory)
    for node, role in roles.items():
        if not writes.admits(node):
            steps += _Stretch(stretch, roles, holdings, writes.after).steps
            stretch, writes = [], Writes(roles, memory)
        stretch.append(node)
        writes.add(node)
        # A hook on a tensor would miss the gradient from readers inside the region that makes it.
        is_watched = any(map(watches_gradients, node.users))
        if budget.is_spent_by(node, role) or node.op == "output" or is_barrier(role) or is_watched:
            steps += _Stretch(stretch, roles, holdings, writes.after).steps
            stretch, writes = [], Writes(roles, memory)
    return steps


class _Stretch:
    """A run of nodes at whose end all that is needed later must have been stored.

    `writers` has the nodes that write a tensor in place, each with the earlier readers of that tensor.
    """

    def __init__(
        self,
        nodes: list[fx.Node],
        roles: Mapping[fx.Node, Role],
        holdings: list[Holding],
        writers: Mapping[fx.Node, list[fx.Node]],
    ) -> None:
        self.writers = writers
        self.roles, self.places = roles, {node: place for place, node in enumerate(nodes)}
        self.steps: list[Step] = []
        self.waiting: dict[fx.Node, None] = {}

        self.due: dict[fx.Node, int] = {}
        for node in reversed(nodes):
            if isinstance(roles[node], Kept):
                self.due[node] = self.places[node]
            elif times := [self._due(user) for user in node.users if user in self.due or user not in self.places]:
                self.due[node] = min(times)
            elif node in writers:
                self.due[node] = len(nodes) - 1

        for node in nodes:
            if node in self.due and not isinstance(roles[node], Kept):
                self.waiting[node] = None
            if node is nodes[-1]:
                self._provide([x for x in nodes if x in self.waiting and self._is_seen_at_end(x)])
            if isinstance(roles[node], Kept):
                self._provide(node.all_input_nodes)
                waiting = self._beneath(x for x in self.waiting if isinstance(roles[x], Covered))
                held = {source for x in waiting for source in x.all_input_nodes}.difference(waiting)
                if any(holding.is_too_much(held, node) for holding in holdings):
                    self._run_regions(waiting)
                self.steps.append(node)

    def _due(self, node: fx.Node) -> int:
        """The place of the first PyTorch node that needs it."""
        return self.due[node] if node in self.places else len(self.places) - 1

    def _is_seen_at_end(self, node: fx.Node) -> bool:
        last = len(self.places) - 1
        return node in self.writers or any(
            user not in self.places or (self.places[user] == last and isinstance(self.roles[user], Kept))
            for user in node.users
        )

    def _readers(self, node: fx.Node) -> list[fx.Node]:
        """The live nodes that read it, directly or through views."""
        readers, pending = [], [node]
        while pending:
            for user in pending.pop().users:
                if user not in self.places:
                    readers.append(user)
                elif user in self.due:
                    (pending if isinstance(self.roles[user], ViewRole) else readers).append(user)
        return readers

    def _is_in_place(self, node: fx.Node) -> bool:
        role = self.roles[node]
        return isinstance(role, Covered) and role.into is not None

    def _is_stored_anyway(self, node: fx.Node) -> bool:
        return self._is_in_place(node) or any(
            reader not in self.places or isinstance(self.roles[reader], Kept) or self.due[reader] != self.due[node]
            for reader in self._readers(node)
        )

    def _beneath(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        """These nodes and all that they are made from, as far as those have not run."""
        found: set[fx.Node] = set()
        pending = list(nodes)
        while pending:
            node = pending.pop()
            is_view = node in self.places and isinstance(self.roles[node], ViewRole)
            if node not in found and (node in self.waiting or is_view):
                found.add(node)
                pending += [*node.all_input_nodes, *self.writers.get(node, ())]
        return sorted(found, key=self.places.__getitem__)

    def _provide(self, needed: list[fx.Node]) -> None:
        if any(isinstance(self.roles[node], Covered) for node in self._beneath(needed)):
            stored = [x for x in self.waiting if isinstance(self.roles[x], Covered) and self._is_stored_anyway(x)]
            self._run_regions(self._beneath([*needed, *stored]))
        for node in self._beneath(needed):
            if node in self.waiting:
                del self.waiting[node]
                self.steps.append(node)

    def _run_regions(self, nodes: list[fx.Node]) -> None:
        views = {node for node in nodes if isinstance(self.roles[node], ViewRole)}
        by_device: dict[object, list[fx.Node]] = {}
        for node in nodes:
            if node not in views:
                by_device.setdefault(examples([node])[0].device, []).append(node)
                del self.waiting[node]
        for members in by_device.values():
            inside = set(members)
            results = [x for x in members if not (self._is_in_place(x) or inside.issuperset(self._readers(x)))]
            self.steps.append(RegionCut(members, views, results))
