"""Estimates of what a chip does with a schedule. Its rates and latencies are an H100's."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from topsc.codegen.cost.target import Target
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import Size, minimum

COLUMNS = 64  # how many neighbouring columns a program takes when it reduces down them
MOST_WARPS = 16  # of a program that needs more than 64 registers for each thread

_REGISTERS, _WARPS, _PROGRAMS = 65536, 64, 32  # of a processor
_RATE = 11.5  # bytes of DRAM's bandwidth for a processor, in a clock
_HIT = 0.15  # what a byte from the last cache costs, beside one from DRAM
_SLOTS = 3  # instructions of a warp that a processor issues in a clock: of its 4, what stalls leave
_LATENCY, _CACHED, _SHUFFLE, _BARRIER = 1200, 200, 24, 40  # clocks
_ENOUGH, _STARVED = 26 << 10, 16 << 10  # bytes of loads in flight on a processor
_LONG = 2000  # instructions of a thread, beyond which a kernel is slow to compile and to fetch
_FLOPS_FOR_A_BYTE = 5  # a processor has 11 instruction slots for each byte that it moves, and a flop takes about 2
_LAUNCH_BYTES = 6 << 20  # what the chip moves in the time that a launch takes
_PROCESSORS_THAT_FILL = 1 / 3  # of all, since each can draw about three times its share of the bandwidth


@dataclass
class Turn:
    """A program's work on one tile, which it does `count` times, with `depth` of them under way at once.

    Bytes are the program's, and instructions a thread's. Weights come from the cache, and reloaded data may.
    `room` is what all its loads take, with the lanes that are masked off.
    """

    count: int = 1
    depth: int = 1
    room: int = 0
    loaded: float = 0
    reloaded: float = 0
    weights: int = 0
    stored: int = 0
    instructions: int = 0
    waits: float = 0
    cached_waits: float = 0
    shuffles: int = 0
    barriers: int = 0

    def clocks(self, warps: int) -> float:
        """For a program that is alone on its processor, whose four schedulers each take a warp at a time."""
        busy = self.instructions * max(1, warps / 4) + self.shuffles * _SHUFFLE + self.barriers * _BARRIER
        whole = busy + self.waits * _LATENCY + self.cached_waits * _CACHED
        return whole if self.depth == 1 else max(busy + 2 * _BARRIER, whole / (self.depth - 1))


@dataclass(frozen=True)
class Demand:
    """What a program asks of a processor, to take so many `rows`. `registers` are a thread's."""

    warps: int
    registers: int
    rows: int
    turns: tuple[Turn, ...]
    chunks: int

    @property
    def buffers(self) -> int:
        """The bytes of shared memory that its pipelines fill."""
        return max((turn.depth - 1) * turn.room for turn in self.turns)

    @property
    def most_registers(self) -> int:
        return min(255, _REGISTERS // (32 * self.warps))

    @property
    def fits(self) -> bool:
        return self.registers <= self.most_registers

    @property
    def penalty(self) -> float:
        """A factor for spills and long code. Among equals, it favours few registers, few chunks and no pipeline."""
        spilled = max(0, self.registers / self.most_registers - 1)
        long = max(0, sum(turn.instructions for turn in self.turns) - _LONG) / (5 * _LONG)
        plainness = self.registers / 1200 + self.chunks / 200 + max(turn.depth for turn in self.turns) / 80
        return 1 + (spilled > 0) / 2 + 8 * spilled + long + plainness


def suits_one_program(rows: Size, length: Size, neighbours: Size, facts: Facts, target: Target) -> bool:
    """Whether a program can take whole rows: they are short, or there are enough of them to fill the chip.

    `neighbours` counts the rows that lie side by side in memory, which is 1 where each row is contiguous.
    """
    taken = minimum(neighbours, COLUMNS)
    return facts.at_most(length * taken, 4 * target.row) or facts.at_most(taken * target.processors, rows)


def holds_totals(length: Size, totals: int, data: int, facts: Facts, target: Target) -> bool:
    """Whether a program can keep totals for a long row, which it then reads twice. The bytes are for each element.

    Of its data, only so much is in flight at a time.
    """
    return facts.at_most(length * max(12, totals + min(data, 8)), 24 * target.row) and facts.divides(16, length)


def has_too_many_segments(count: int, target: Target) -> bool:
    """Whether a row in so many parts is split among programs, since one body would grow too long."""
    return count > target.branches


def resident_programs(demand: Demand, target: Target) -> int:
    """How many a processor holds at once. A thread's registers are dealt out in eights."""
    registers = 32 * demand.warps * -(-min(demand.registers, demand.most_registers) // 8) * 8
    by_buffers = target.buffers // demand.buffers if demand.buffers else _PROGRAMS
    return max(1, min(_WARPS // demand.warps, _REGISTERS // registers, by_buffers, _PROGRAMS))


def clocks_for_each_row(demand: Demand, resident: int, target: Target) -> float:
    """A processor's, when there are rows enough to keep the chip busy.

    A turn takes as long as its bytes or its instructions do. With too few loads in flight, bytes come more slowly.
    """
    # ptxas may need fewer registers than was thought, and more programs then share the cache.
    crowd = min(2 * resident, resident_programs(replace(demand, registers=1), target))
    between = target.processors * crowd * sum(turn.count * turn.loaded for turn in demand.turns)
    clocks = 0.0
    for turn in demand.turns:
        alone, issue = turn.clocks(demand.warps), turn.instructions * demand.warps / _SLOTS
        cached = turn.reloaded + turn.weights * (turn.depth > 1)  # a plain load of a weight stops at the first cache
        memory = (turn.loaded + turn.stored + missed(between, target) * turn.reloaded + _HIT * cached) / _RATE
        if loads := turn.loaded + turn.reloaded:
            flight = resident * max(loads, (loads + turn.stored) / 2) * _LATENCY / alone
            if (turn.depth - 1) * loads * resident >= _ENOUGH:  # they wait in buffers, however slow the turn
                flight = max(flight, _STARVED * 1.1)
            memory *= max(1, math.sqrt(_ENOUGH / flight), _STARVED / flight)
        bounds = memory, issue, alone / resident
        clocks += turn.count * (max(bounds) + sum(bounds) / 16)  # they never overlap in full
    return clocks * demand.penalty / demand.rows


def clocks_alone(demand: Demand, rows: float) -> float:
    """For a launch with so few rows for each processor that it takes as long as one program does."""
    serial = sum(turn.count * turn.clocks(demand.warps) for turn in demand.turns)
    issue = math.ceil(rows / demand.rows) * sum(t.count * t.instructions for t in demand.turns) * demand.warps / _SLOTS
    fetch = max(rows, demand.rows) / demand.rows * sum(turn.count * turn.loaded for turn in demand.turns) / (4 * _RATE)
    return (max(serial, issue) + fetch) * demand.penalty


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
