"""What the transforms need to know of a primitive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from topsc.dsl.ir.graph import Node
from topsc.dsl.primitives.shards import Shard, Shards
from topsc.dsl.symbolic.sizes import Size

Shares = Sequence[Node | None]


@dataclass(frozen=True)
class Rules:
    """Each rule is given the node `y`.

    `gradient(g, y)` gives each operand's share of the cotangent `g`, or None for no share. `batched(y, args, batch)` is
    the same primitive on operands that all have a new first axis. `sharded(y, shard, shards)` is one rank's part, where
    an operand has that shard; it says in `shards` where the result lies otherwise. `is_linear(y, terms)` says whether
    it can be done to each rank's term apart, where `terms` marks the operands that are sums over ranks.
    """

    gradient: Callable[[Node, Any], Shares]
    batched: Callable[[Any, list[Node], Size], Node]
    sharded: Callable[[Any, Shard, Shards], Node]
    is_linear: Callable[[Any, list[bool]], bool] = lambda y, terms: all(terms)


def shifted(axes: Sequence[int]) -> tuple[int, ...]:
    """Where axes go when a batch axis comes first."""
    return tuple(axis + 1 for axis in axes)
