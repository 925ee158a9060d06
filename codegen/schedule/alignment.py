"""Finds the sizes and pointers that are multiples of 16 bytes, which is what lets Triton emit wide accesses."""

from __future__ import annotations

from dataclasses import dataclass, field

from topsc.codegen.plan import Buffer, address_name
from topsc.codegen.schedule.bodies import Access
from topsc.codegen.schedule.tiling import ACCESS_BYTES, Tiling
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import Size, symbol


@dataclass
class Alignment:
    """What each hole is a multiple of, the slots whose pointers are aligned, and why data moves in narrow accesses."""

    multiples: dict[Size, int] = field(default_factory=dict)
    slots: set[int] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)


def align(tiling: Tiling, buffers: list[list[Buffer]], late: dict[Access, list[Size]], facts: Facts) -> Alignment:
    """`buffers` has each slot's buffer in each program; `late` has more holes that an access's address adds.

    The large accesses are wide together or not at all, so that odd sizes cost a variant or two, not one for each mix.
    """
    group, body = tiling.group, tiling.group.body
    found = Alignment()

    def holes(access: Access) -> list[tuple[Size, int]]:
        """Those that must be multiples, each with how many elements one unit of it is."""
        lane = body.lane(access)
        assert lane
        var, address = lane.vars[0], access.address
        sizes = [address.offset, *late.get(access, ()), *(step for t, step in address.terms.items() if t is not var)]
        for test in access.guard:
            if var in test.index.terms:
                sizes += [test.bound, *(step for term, step in test.index.terms.items() if term is not var)]
        return [(size, 1) for size in sizes] + [(lane.extent, access.ways)] * (lane not in tiling.exact)

    def widen(accesses: list[Access]) -> str | None:
        """Marks what these accesses need, or returns what stands in the way."""
        for buffer in dict.fromkeys(buffer for access in accesses for buffer in buffers[access.slot]):
            if buffer.given and not facts.equal(symbol(address_name(buffer.name)), 0):
                return f"{buffer.name} does not start on a 16-byte boundary"
        found.slots.update(access.slot for access in accesses)
        needed = list(dict.fromkeys(item for access in accesses for item in holes(access)))
        full = max(ACCESS_BYTES // access.dtype.itemsize for access in accesses)
        reason = None
        for width in (full, 4) if full > 4 else (full,):
            wanted = [(hole, max(1, width // unit)) for hole, unit in needed]
            values = ((value, step) for hole, step in wanted for value in dict.fromkeys(group.values(hole)))
            odd = next(((value, step) for value, step in values if not facts.divides(step, value)), None)
            if odd is None:
                for hole, step in wanted:
                    found.multiples[hole] = max(step, found.multiples.get(hole, 1))
                break
            reason = reason or f"{odd[0]} is not a multiple of {odd[1]}"
        return reason

    if facts.general:
        return found
    accesses: list[Access] = [*body.reads, *body.writes]
    contiguous = [access for access in accesses if body.lane(access) and not body.counts_shares(body.lane(access))]
    data = [access for access in contiguous if access in body.data]
    if data and (reason := widen(data)):
        found.notes.append(f"accesses are narrower than 16 bytes because {reason}")
    for access in contiguous:
        if access not in data:
            widen([access])
    for access in body.data:
        if not body.lane(access) and access.address.terms:
            name = buffers[access.slot][0].name
            found.notes.append(f"accesses to {name} are narrow because neighbouring lanes are not neighbours in it")
    return found
