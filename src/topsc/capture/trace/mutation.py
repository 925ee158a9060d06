"""Tracks which nodes share memory, and so what a write in place means for the regions around it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

import torch
from torch import Tensor, fx

from topsc.capture.aten.terms import Leaf
from topsc.capture.trace import reasons
from topsc.capture.trace.nodes import example, examples, is_plain, storage
from topsc.capture.trace.roles import Covered, Kept, Role, ViewRole


class Aliases:
    def __init__(self, roles: dict[fx.Node, Role]) -> None:
        """`roles` has the nodes that have been surveyed so far, in order."""
        self.roles = roles
        self.holders: dict[int, list[fx.Node]] = defaultdict(list)
        self.joined: dict[int, int] = {}

    def under(self, tensors: Iterable[Tensor]) -> frozenset[int]:
        places = (storage(tensor) for tensor in tensors if is_plain(tensor))
        return frozenset(self.joined.get(place, place) for place in places)

    def of(self, *nodes: fx.Node) -> frozenset[int]:
        return self.under(examples(nodes))

    def join(self, copy: Tensor, original: Tensor) -> None:
        """For where Dynamo's example is a copy, but the real call gives a view."""
        (self.joined[storage(copy)],) = self.under([original])

    def note(self, node: fx.Node) -> None:
        for place in self.of(node):
            self.holders[place].append(node)

    def is_private(self, target: fx.Node, writer: fx.Node) -> bool:
        """Whether an in-place op may make a new tensor instead.

        It may not if anything could still see the old one: the caller, an opaque call, a view of it, or autograd.
        """
        if example(target).requires_grad and not torch.is_grad_enabled():
            return False
        (place,) = self.of(target)
        origin = self.original(target)
        for holder in self.holders[place]:
            is_outside = holder.op in ("placeholder", "get_attr")
            is_exposed = any(_is_opaque(self.roles.get(node)) for node in (holder, *holder.users))
            is_other_view = self.original(holder) is not origin and any(self._is_later(x, writer) for x in holder.users)
            if is_outside or is_exposed or is_other_view:
                return False
        return True

    def is_of_unknown_origin(self, node: fx.Node) -> bool:
        return any(_is_opaque(self.roles.get(holder)) for place in self.of(node) for holder in self.holders[place])

    def redirect(self, target: fx.Node, writer: fx.Node) -> None:
        """Points the later readers of `target` at the in-place op that writes it."""
        (place,) = self.of(target)
        for holder in self.holders[place]:
            if self.original(holder) is self.original(target):
                holder.replace_all_uses_with(writer, lambda user: self._is_later(user, writer))

    def _is_later(self, user: fx.Node, writer: fx.Node) -> bool:
        return user is not writer and user not in self.roles

    def original(self, node: fx.Node) -> fx.Node:
        """The first node to hold this very tensor: `x.to(x.dtype)` returns `x`."""
        while isinstance(role := self.roles[node], ViewRole) and len(role.terms) == 1:
            term = role.terms[0]
            if not isinstance(term, Leaf) or example(term.node) is not example(node):
                break
            node = term.node
        return node

    def protect_backward(self, differentiated: Collection[fx.Node]) -> None:
        """A region's backward pass may need any of its inputs or results, so none may be overwritten later."""
        overwritten: set[int] = set()
        for node, role in reversed(list(self.roles.items())):
            touched = self.of(node, *node.all_input_nodes) if overwritten and node in differentiated else frozenset()
            if isinstance(role, Covered) and overwritten & touched - self.of(*role.targets):
                writes = self.of(node) if role.overwrites else self.of(*role.statistics)
                self.roles[node] = role = Kept(reasons.OVERWRITTEN, bool(writes), role.work, writes)
            if isinstance(role, Kept):
                overwritten |= role.writes
            elif isinstance(role, Covered) and role.into is not None:
                overwritten |= self.of(node)


def _is_opaque(role: Role | None) -> bool:
    """Whether the call may hold on to a tensor. One that is a barrier for what it writes is known not to."""
    return isinstance(role, Kept) and role.is_barrier and not role.writes
