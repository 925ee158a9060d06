"""Counts the memory that waiting work keeps alive, against the most that eager holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from torch import Tensor, fx

from topsc.capture.aten.extents import constant, depends_on_data
from topsc.capture.trace.nodes import examples, is_plain, storage
from topsc.runtime.host.private import hint


class Holding:
    """The graph's own arguments are the caller's, and count for nothing.

    Sizes are those of the traced call, but each that can change is `growth` times larger.
    """

    def __init__(self, nodes: Sequence[fx.Node], growth: int) -> None:
        self.places = {node: place for place, node in enumerate(nodes)}
        self.bytes: dict[int, int] = {}
        self.last_use: dict[int, int] = {}
        change: Counter[int] = Counter()
        for place, node in enumerate(nodes):
            for tensor in filter(is_plain, examples([node, *node.all_input_nodes])):
                if (memory := storage(tensor)) not in self.bytes:
                    self.bytes[memory] = 0 if node.op in ("placeholder", "get_attr") else _bytes(tensor, growth)
                    change[place] += self.bytes[memory]
                self.last_use[memory] = place
        for memory, place in self.last_use.items():
            change[place + 1] -= self.bytes[memory]
        self.eager_peak = held = 0
        for place in range(len(nodes)):
            held += change[place]
            self.eager_peak = max(self.eager_peak, held)

    def is_too_much(self, held: Iterable[fx.Node], before: fx.Node) -> bool:
        """Whether those of these tensors that eager has freed by now come to more than eager's own peak."""
        memories = {storage(tensor) for tensor in examples(held) if is_plain(tensor)}
        overdue = (memory for memory in memories if self.last_use[memory] < self.places[before])
        return sum(self.bytes[memory] for memory in overdue) > self.eager_peak


def _bytes(tensor: Tensor, growth: int) -> int:
    """A size that depends on data is taken to be large, so that many such tensors do not wait."""
    count = 1
    for extent in tensor.shape:
        count *= 1024 if depends_on_data(extent) else hint(extent) * (growth if constant(extent) is None else 1)
    return count * tensor.itemsize
