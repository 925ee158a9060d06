"""Keeps the writes that regions make in order with all else that touches the same memory.

Work may share a region with a write only if it reads that very tensor, or views of it. The region's text then says
which value each reader sees.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from torch import fx

from topsc.capture.trace.mutation import Aliases
from topsc.capture.trace.roles import Covered, Role, ViewRole, viewed_by


class Writes:
    """Of one stretch, whose nodes it takes in order. `after` has the covered readers that must precede each write."""

    def __init__(self, roles: Mapping[fx.Node, Role], memory: Aliases) -> None:
        self.roles, self.memory = roles, memory
        self.after: dict[fx.Node, list[fx.Node]] = {}
        self._origins: dict[fx.Node, fx.Node] = {}  # of the stretch's nodes: itself, or what it is a view of
        self._latest: dict[int, fx.Node | None] = {}
        self._readers: dict[int, list[tuple[fx.Node, fx.Node]]] = defaultdict(list)

    def _reads(self, node: fx.Node) -> list[tuple[int, fx.Node]]:
        return [(place, self._origins.get(x, x)) for x in node.all_input_nodes for place in self.memory.of(x)]

    def admits(self, node: fx.Node) -> bool:
        """If not, all that came before must have run before it does."""
        if self._latest and any(self._latest.get(place, origin) is not origin for place, origin in self._reads(node)):
            return False
        role = self.roles[node]
        for target in role.targets if isinstance(role, Covered) else ():
            maker = self.roles[target]
            if target in self._origins and isinstance(maker, Covered) and maker.into is None:
                return False
            if any(origin is not target for place in self.memory.of(target) for _, origin in self._readers[place]):
                return False
        return True

    def add(self, node: fx.Node) -> None:
        role = self.roles[node]
        sources = viewed_by(role) if isinstance(role, ViewRole) else {node}
        self._origins[node] = next(self._origins.get(source, source) for source in sources)
        if not isinstance(role, Covered):
            return
        for place, origin in self._reads(node):
            self._readers[place].append((node, origin))
        for place in self.memory.of(*role.targets):
            self.after.setdefault(node, []).extend(reader for reader, _ in self._readers.pop(place))
            self._latest[place] = node if role.into else None
