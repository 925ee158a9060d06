"""Turns a nest's loop variables into the axes of its tiles: merges neighbours, finds lanes, flattens the rest."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from topsc.codegen.lower.indices import Index, Var
from topsc.codegen.lower.memory import Memory
from topsc.codegen.schedule.fusion import LoopNest
from topsc.dsl.symbolic.sizes import Size


@dataclass(frozen=True)
class Loops:
    """`extents` has the variables that are left, each grown by those merged into it. `dims` groups them."""

    extents: dict[Var, Size]
    merged: dict[Var, list[Var]]
    lanes: list[Var]
    dims: list[tuple[Var, ...]]


def _roles(nest: LoopNest) -> dict[Var, Hashable]:
    """Variables can share a dim only if the same sweeps visit them and the same columns reduce them."""
    roles: dict[Var, list[Hashable]] = {var: ["outer"] for var in nest.outer}
    for number, member in enumerate(nest.members):
        for part, segment in enumerate(member.piece.segments):
            for var in nest.row(member.piece, segment):
                roles.setdefault(var, []).append((number, part))
            if member.partials:
                for var in segment.axes:
                    roles[var].append(number)
    return {var: tuple(role) for var, role in roles.items()}


def _merge(roles: dict[Var, Hashable], indices: list[Index]) -> tuple[dict[Var, Size], dict[Var, list[Var]]]:
    """Two variables are one where every index steps over the whole of the inner for one step of the outer."""
    extents = {var: var.extent for var in roles}
    merged = {var: [var] for var in roles}
    users = {var: [index for index in indices if var in index.terms] for var in roles}
    while True:
        pairs = (
            (outer, inner)
            for inner in reversed(extents)
            for outer in extents
            if outer is not inner and roles[outer] == roles[inner] and len(users[outer]) == len(users[inner])
            if all(index.step(outer) == index.step(inner) * extents[inner] for index in users[inner])
        )
        if (pair := next(pairs, None)) is None:
            return extents, merged
        outer, inner = pair
        extents[inner] *= extents.pop(outer)
        merged[inner] = merged.pop(outer) + merged[inner]


def arrange(
    nest: LoopNest, memory: Memory, indices: list[Index], data: list[Index], minor: list[Index], scanned: set[Var]
) -> Loops:
    """`indices` are all that the nest uses; `data` are its large accesses' addresses, and `minor` the others.

    Each of the `scanned` variables is a dim of its own.
    """
    roles = _roles(nest)
    extents, merged = _merge(roles, indices)
    peek = memory.facts.peek

    def by_memory_order(address: Index, variables: list[Var]) -> list[Var]:
        return sorted(variables, key=lambda var: -abs(peek(address.step(var))))

    lanes: list[Var] = []
    for address in data:
        lane = memory.lane(address, extents)
        if lane and lane not in lanes and sum(roles[own] == roles[lane] for own in lanes) < 1 + (lane in nest.outer):
            lanes.append(lane)
    if not lanes and data and (visited := [var for var in extents if var in data[0].vars]):
        lanes.append(by_memory_order(data[0], [var for var in visited if var in data[0].terms] or visited)[-1])

    groups: dict[Hashable, list[Var]] = {}
    for var in extents:
        if var not in lanes:
            groups.setdefault(var if var in scanned else roles[var], []).append(var)

    def flattened(variables: list[Var]) -> tuple[Var, ...]:
        """In the order of some large access; best, one whose neighbouring rows share their tables and weights."""
        orders = [by_memory_order(address, variables) for address in data if address.vars.issuperset(variables)]
        return tuple(min(orders or [variables], key=lambda order: sum(order[-1] in index.vars for index in minor)))

    def outer_first(dims: list[tuple[Var, ...]]) -> list[tuple[Var, ...]]:
        return sorted(dims, key=lambda dim: dim[0] not in nest.outer)

    rest = [flattened(variables) for variables in groups.values()]
    if data:
        rest.sort(key=lambda dim: -abs(peek(data[0].step(dim[-1]))))
    return Loops(extents, merged, lanes, outer_first(rest) + outer_first([(lane,) for lane in reversed(lanes)]))
