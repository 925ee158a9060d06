"""Finds the sizes and pointers that are multiples of 16 bytes, which is what lets Triton emit wide accesses."""

from __future__ import annotations

from topsc.codegen.lower.buffers import address_name
from topsc.codegen.schedule.bodies import Access
from topsc.codegen.schedule.ir import Alignment, Group
from topsc.codegen.schedule.tiling import ACCESS_BYTES
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import Size, symbol


def align(group: Group, facts: Facts) -> tuple[Alignment, list[str]]:
    """The alignment, and the reasons why any data moves in narrow accesses.

    The large accesses are wide together or not at all, so that odd sizes cost a variant or two, not one for each mix.
    """
    tiling, body, buffers = group.tiling, group.body, group.buffers
    multiples: dict[Size, int] = {}
    slots: set[int] = set()
    notes = []
    late: dict[Access | None, list[Size]] = {}
    for number, place in group.slices.items():
        late.setdefault(body.tasks[number].write, []).extend((place.start, place.pitch, place.width))

    def parameters(access: Access) -> list[tuple[Size, int]]:
        """Those that must be multiples, each with how many elements one unit of it is."""
        lane = body.lane(access)
        assert lane
        var, address = lane.vars[0], access.address
        sizes = [address.offset, *late.get(access, ()), *(step for t, step in address.terms.items() if t is not var)]
        for test in access.predicate:
            if var in test.index.terms:
                sizes += [test.bound, *(step for term, step in test.index.terms.items() if term is not var)]
        return [(size, 1) for size in sizes] + [(lane.extent, access.interleave)] * (lane not in tiling.unmasked)

    def widen(accesses: list[Access]) -> str | None:
        """Marks what these accesses need, or returns what stands in the way."""
        for buffer in dict.fromkeys(buffer for access in accesses for buffer in buffers[access.slot]):
            if buffer.given and not facts.equal(symbol(address_name(buffer.name)), 0):
                return f"{buffer.name} does not start on a 16-byte boundary"
        slots.update(access.slot for access in accesses)
        needed = list(dict.fromkeys(item for access in accesses for item in parameters(access)))
        full = max(ACCESS_BYTES // access.dtype.itemsize for access in accesses)
        reason = None
        for width in (full, 4) if full > 4 else (full,):
            wanted = [(size, max(1, width // unit)) for size, unit in needed]
            values = ((value, step) for size, step in wanted for value in dict.fromkeys(group.values(size)))
            odd = next(((value, step) for value, step in values if not facts.divides(step, value)), None)
            if odd is None:
                for size, step in wanted:
                    multiples[size] = max(step, multiples.get(size, 1))
                break
            reason = reason or f"{odd[0]} is not a multiple of {odd[1]}"
        return reason

    if facts.general:
        return Alignment(), []
    contiguous = [access for access in body.accesses if body.lane(access) and not body.counts_splits(body.lane(access))]
    data = [access for access in contiguous if access in body.data]
    if data and (reason := widen(data)):
        notes.append(f"accesses are narrower than 16 bytes because {reason}")
    for access in contiguous:
        if access not in data:
            widen([access])
    for access in body.data:
        if not body.lane(access) and access.address.terms:
            name = buffers[access.slot][0].name
            notes.append(f"accesses to {name} are narrow because neighbouring lanes are not neighbours in it")
    return Alignment(multiples, frozenset(slots)), notes
