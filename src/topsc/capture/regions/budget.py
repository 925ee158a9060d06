"""Says when a run of covered work has grown enough, and what it has made should be stored.

Model code stays far below these limits. They are for unrolled loops, where fusing everything would work the same
values out again and again, in kernels that take minutes to compile.
"""

from __future__ import annotations

from torch import fx

from topsc.capture.aten import terms
from topsc.capture.trace.nodes import is_item
from topsc.capture.trace.roles import Covered, Kept, Role

_MOST_NODES = 256
_MOST_ROUTES = 8  # each step of a stencil multiplies the places at which the steps before it are worked out
_MOST_REDUCTIONS = 6  # in a chain; each one may take a launch that works out all that came before

_MOVING = (terms.Slice, terms.Splice, terms.Pad, terms.Shift, terms.Take, terms.TakeAlong, terms.Put, terms.PutAlong)
_REDUCING = (terms.Reduce, terms.Norm, terms.Ranking, terms.ScatterAdd)

Route = tuple[fx.Node, ...]
"""The moves through which a node reads something that is not stored."""


class Budget:
    def __init__(self) -> None:
        self._renew()

    def _renew(self) -> None:
        self.nodes = 0
        self.routes: dict[fx.Node, set[Route]] = {}
        self.depths: dict[fx.Node, int] = {}

    def is_spent_by(self, node: fx.Node, role: Role) -> bool:
        """Takes the nodes in order. It starts afresh once it is spent, and wherever PyTorch does some work."""
        if isinstance(role, Kept):
            if role.work or role.is_barrier:
                self._renew()
            return False
        parts, sources = list(terms.walk(role.terms)), node.all_input_nodes
        step = (node,) if is_item(node) or any(isinstance(part, _MOVING) for part in parts) else ()
        self.routes[node] = {route + step for source in sources for route in self.routes.get(source, ())}
        reduces = any(isinstance(part, _REDUCING) for part in parts)
        self.depths[node] = reduces + max((self.depths.get(source, 0) for source in sources), default=0)
        if not isinstance(role, Covered):
            return False
        self.routes[node].add(())
        self.nodes += 1
        if self.nodes < _MOST_NODES and len(self.routes[node]) <= _MOST_ROUTES and self.depths[node] < _MOST_REDUCTIONS:
            return False
        self._renew()
        return True
