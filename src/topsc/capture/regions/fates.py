"""Says what becomes of a region's tensors before its backward pass, which decides what the region may keep.

A tensor that code outside the graph can reach is relied on only where eager relies on it too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from torch import fx, nn

from topsc.capture.trace.nodes import example, examples
from topsc.capture.trace.roles import Kept, ViewRole
from topsc.capture.trace.survey import Survey
from topsc.dsl.transforms.keeping import Fate


class Custody:
    def __init__(self, survey: Survey) -> None:
        self.roles, self.memory = survey.roles, survey.memory
        self.savers: dict[fx.Node, set[fx.Node]] = defaultdict(set)
        for node, saves in survey.saves.items():
            for saved in [*saves.arguments, *[node] * saves.result]:
                self.savers[self._base(saved)].add(node)
        given = [node for node in self.roles if node.op in ("placeholder", "get_attr")]
        returned = [source for node in self.roles if node.op == "output" for source in node.all_input_nodes]
        self.exposed = self.memory.of(*given, *returned)
        self.state = self.memory.of(*filter(_is_state, given))

    def _base(self, node: fx.Node) -> fx.Node:
        """The node whose work made the tensor that this one is, or is a view of."""
        while isinstance(role := self.roles[node], ViewRole) or (isinstance(role, Kept) and not role.work):
            place = self.memory.of(node)
            if (base := next((x for x in node.all_input_nodes if self.memory.of(x) & place), None)) is None:
                break
            node = base
        return node

    def fate(self, node: fx.Node, members: Collection[fx.Node]) -> Fate:
        """Of an input or a result of the region that has these members."""
        base, place = self._base(node), self.memory.of(node)
        savers = self.savers[base]
        if place & self.state:
            # Through `.data`, or by batch norm, it can change with no new version, so another saver is no proof.
            readers = (member for member in members if base in map(self._base, member.all_input_nodes))
            return "kept" if savers.issuperset(readers) else "volatile"
        if place & self.exposed:
            return "kept" if savers else "volatile"
        return "kept" if savers.difference(members) else "private"


def _is_state(node: fx.Node) -> bool:
    """Whether it may be a parameter or a buffer, and so not the activation of an earlier layer."""
    return isinstance(example(node), nn.Parameter) or not any(tensor.requires_grad for tensor in examples([node]))
