"""The cheapest set of nodes that lies across every path from a graph's inputs to some readers."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

from topsc.dsl.ir.graph import Input, Node

Port = tuple[Node | None, bool]
"""Where flow enters a node (false) or leaves it (true). `None` is the source when it is left, else the sink."""

_SOURCE: Port = (None, True)
_SINK: Port = (None, False)
_UNBOUNDED = 1 << 200


def min_cut(nodes: Sequence[Node], read: Iterable[Node], cost: Callable[[Node], int | None]) -> list[Node]:
    """Of equal cuts, the nearest to the inputs. A node whose cost is None is never cut; each input must have one."""
    room: dict[Port, dict[Port, int]] = defaultdict(dict)

    def connect(start: Port, end: Port, capacity: int | None = None) -> None:
        room[start][end] = _UNBOUNDED if capacity is None else capacity
        room[end].setdefault(start, 0)

    for node in nodes:
        connect((node, False), (node, True), cost(node))
        for start in [_SOURCE] if isinstance(node, Input) else [(operand, True) for operand in node.operands]:
            connect(start, (node, False))
    for node in read:
        connect((node, True), _SINK)

    while _SINK in (came_from := _reachable(room)):
        path, port = [], _SINK
        while port != _SOURCE:
            path.append((came_from[port], port))
            port = came_from[port]
        flow = min(room[start][end] for start, end in path)
        for start, end in path:
            room[start][end] -= flow
            room[end][start] += flow
    return [node for node in nodes if (node, False) in came_from and (node, True) not in came_from]


def _reachable(room: dict[Port, dict[Port, int]]) -> dict[Port, Port]:
    """The ports that more flow could reach, each with the one before it on a shortest path."""
    came_from, pending = {_SOURCE: _SOURCE}, deque([_SOURCE])
    while pending and _SINK not in came_from:
        start = pending.popleft()
        for end, capacity in room[start].items():
            if capacity and end not in came_from:
                came_from[end] = start
                pending.append(end)
    return came_from
