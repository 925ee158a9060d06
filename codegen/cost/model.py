"""Estimates of what a chip does with a schedule. Its figures are an H100's, in proportion to the target's tile."""

from __future__ import annotations

from topsc.codegen.cost.target import Target
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import Size, minimum

COLUMNS = 64  # how many neighbouring columns a program takes when it reduces down them
MOST_WARPS = 16  # of a program that needs more than 64 registers for each thread

_REGISTERS, _WARPS = 65536, 64  # of a processor
_TEMPORARIES = 32  # registers of a thread, beside the tiles that it keeps and a quarter as many again
_IN_FLIGHT = 32  # bytes of loads for each element of the target's tile: 32 KiB keep memory busy
_DEEPEST = 4
_FLOPS_FOR_A_BYTE = 5  # a processor has 11 instruction slots for each byte that it moves, and a flop takes about 2
_LAUNCH_BYTES = 6 << 20  # what the chip moves in the time that a launch takes
_PROCESSORS_THAT_FILL = 1 / 3  # of all, since each can draw about three times its share of the bandwidth
_MOST_CHUNKS = 7


def suits_one_program(rows: Size, length: Size, neighbours: Size, facts: Facts, target: Target) -> bool:
    """Whether a program can take whole rows: they are short, or there are enough of them to fill the chip.

    `neighbours` counts the rows that lie side by side in memory, which is 1 where each row is contiguous.
    """
    taken = minimum(neighbours, COLUMNS)
    return facts.at_most(length * taken, 4 * target.row) or facts.at_most(taken * target.processors, rows)


def has_too_many_segments(count: int, target: Target) -> bool:
    """Whether a row in so many parts is split among programs, since one body would grow too long."""
    return count > target.branches


def resident_programs(warps: int, live: int, target: Target) -> int:
    """How many programs a processor holds at once, if each keeps `live` values in registers."""
    registers = live * 5 // 4 * Target.tile // target.tile + 32 * warps * _TEMPORARIES
    return max(1, min(_WARPS // warps, _REGISTERS // registers))


def pipeline_depth(turn: int, resident: int, reduces: bool, target: Target) -> int:
    """How many turns of a loop are under way at once, if each loads `turn` bytes, and perhaps `reduces` a row.

    A plain loop has its loads in flight only while it waits for them. That is most of the time where several programs
    take turns at little arithmetic, and least where the warps of a lone program all meet at a reduction's barriers.
    """
    wanted, asked = _IN_FLIGHT * target.tile, turn * resident
    waiting = 1 / 4 if reduces and resident == 1 else 1 if resident >= 4 and not reduces else 1 / 2
    if not asked or asked * waiting >= 3 / 4 * wanted:
        return 1
    return 1 + min(max(2, -(-wanted // asked)), _DEEPEST - 1, target.buffers // asked)


def exact_chunks(length: int, per_warp: int, registers: int) -> tuple[int, int] | None:
    """The warps that share a row, and in how many chunks they take it, if that beats one block of a power of two.

    Padding takes registers, and so programs off the processor. A row that one warp takes alone needs no barrier.
    A thread keeps `registers` for each chunk.
    """
    options = []
    for warps in (1, 2, 4, 8, MOST_WARPS):
        count = -(-length // (warps * per_warp))
        if count <= _MOST_CHUNKS and count * registers <= (112 if warps < MOST_WARPS else 80):
            is_alone = warps == 1 and count <= 5
            if count > 1 and (is_alone or count.bit_count() > 1):
                options.append((warps * count, not is_alone, count, warps))
    return (min(options)[3], min(options)[2]) if options else None


def missed(between: float, target: Target) -> float:
    """The share of a second read that comes from DRAM, if the chip reads so many bytes `between` the two.

    It starts where the first ended. Half of the cache is taken to go to stores and to other data.
    """
    return max(0, 1 - target.cache / 2 / between) if between else 0


def limit_of(moved: int, flops: int, programs: int, target: Target) -> str:
    """What a launch should wait for most. Each time is in the bytes that the chip could move meanwhile."""
    busy = min(1, max(1, programs) / target.processors)
    times = {"the launch": _LAUNCH_BYTES, "memory": moved, "arithmetic": flops / _FLOPS_FOR_A_BYTE}
    starved = max(moved * _PROCESSORS_THAT_FILL, times["arithmetic"]) / busy
    return "too few programs" if starved > 2 * max(times.values()) else max(times, key=times.__getitem__)
