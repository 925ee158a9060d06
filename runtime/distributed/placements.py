"""Chooses how one call is spread over a mesh of ranks. It works on plain data, and all ranks choose alike."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from topsc.dsl.symbolic.facts import all_hold
from topsc.dsl.symbolic.sizes import Values
from topsc.dsl.transforms.sharding import Sharding, Spread
from topsc.runtime.programs import derivatives
from topsc.runtime.programs.programs import Program

ShardedAxes = tuple[int | None, ...]
"""For each input of a graph, the axis that one dimension of the mesh shards, or None."""


@dataclass(frozen=True)
class Distribution:
    """This rank's program and sizes. The lists have an entry for each dimension of the mesh."""

    program: Program
    values: Values
    inputs: list[ShardedAxes]
    outputs: list[tuple[Spread, ...]]
    shares_random: list[bool]


def distribute(
    program: Program,
    values: Values,
    given: Sequence[ShardedAxes],
    parameters: Sequence[str | None],
    mesh: Sequence[int],
    coordinate: Sequence[int],
) -> Distribution:
    """Keeps as much of the `given` sharding as needs no communication. The other inputs must be made whole."""
    everyones = [values]
    whole: tuple[Spread, ...] = tuple("whole" for _ in program.graph.outputs)
    inputs, outputs, shares_random = [], [], []
    for axes, ranks, rank in zip(given, mesh, coordinate, strict=True):
        kept, found = _most(program, axes, parameters, everyones, ranks)
        inputs.append(kept)
        outputs.append(found[1].outputs if found else whole)
        shares_random.append(found[1].shares_random if found else True)
        if found:
            program, sharding = found
            values, everyones = sharding.values_at(values, rank, ranks), _on_all(sharding, everyones, ranks)
    return Distribution(program, values, inputs, outputs, shares_random)


def _on_all(sharding: Sharding, everyones: list[Values], ranks: int) -> list[Values]:
    return [sharding.values_at(values, rank, ranks) for values in everyones for rank in range(ranks)]


def _most(
    program: Program, axes: ShardedAxes, parameters: Sequence[str | None], everyones: list[Values], ranks: int
) -> tuple[ShardedAxes, tuple[Program, Sharding] | None]:
    """All of the sharding; or else that of the largest parameters which go together, since the rest are gathered."""

    def attempt(tried: ShardedAxes) -> tuple[Program, Sharding] | None:
        found = derivatives.sharded(program, tried)
        if found and found[1].conditions:
            return found if all(all_hold(found[1].conditions, v) for v in _on_all(found[1], everyones, ranks)) else None
        return found

    groups = defaultdict(list)
    for place, axis in enumerate(axes):
        if axis is not None:
            groups[parameters[place], axis].append(place)
    if groups and (found := attempt(axes)):
        return axes, found

    def elements(places: list[int]) -> int:
        shapes = (program.graph.inputs[place].shape for place in places)
        return sum(math.prod(size.evaluate(everyones[0]) for size in shape) for shape in shapes)

    kept: ShardedAxes = (None,) * len(axes)
    best = None
    for places in map(set, sorted(groups.values(), key=elements, reverse=True)):
        more = tuple(axes[place] if place in places else axis for place, axis in enumerate(kept))
        if found := attempt(more):
            kept, best = more, found
    return kept, best
