"""Counts what a tiling asks of a processor: registers, bytes, instructions and waits."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from topsc.codegen.cost.model import Demand, Turn
from topsc.codegen.lower.scalars import Apply, Literal, Scalar, ordered
from topsc.codegen.schedule.bodies import Body, Dim, Read, Sweep, Task, Total
from topsc.codegen.schedule.ir import STATES
from topsc.codegen.schedule.tiling import ACCESS_BYTES, Tiling
from topsc.dsl.elementwise import ELEMENTWISE, ops_that
from topsc.dsl.ir.dtypes import DType

_FUNCTIONS = ops_that(lambda row: row.takes == "floats")
_F64_FUNCTION = 100
_LENGTHS = {op: row.length for op, row in ELEMENTWISE.items()}
_LENGTHS |= {"pow_rn": 40, "div_rn": 8, "quick_exp": 3, "uniform": 20}
_STATE = 6  # instructions that take a value into a running variance or sumexp
_PROLOGUE, _DIVISION = 30, 20  # instructions before a tile's first load, and for each further outer variable
_TEMPORARIES = 28  # registers of a thread, beside its tiles
_IN_FLIGHT = 48  # registers for loads that no barrier follows; ptxas issues further ones later

Amounts = Counter[Sweep]
"""A number for each element of the tiles that have these dims."""


def length_of(value: Scalar) -> int:
    """About how many instructions it takes. A chip has none for a function of an f64."""
    if not isinstance(value, Apply):
        return 0 if isinstance(value, Literal | Total) else 1
    return _F64_FUNCTION if value.dtype is DType.f64 and value.op in _FUNCTIONS else _LENGTHS.get(value.op, 1)


@dataclass
class _Work:
    """Bytes of data and of weights that are loaded, and instructions."""

    data: Amounts = field(default_factory=Counter)
    weights: Amounts = field(default_factory=Counter)
    instructions: Amounts = field(default_factory=Counter)


@dataclass(eq=False)
class _Pass:
    """One stage's sweep. `whole` is all its work, and `new` what no earlier pass has done.

    `kept` has the bytes of values that it leaves in registers for later ones.
    """

    stage: int
    sweep: Sweep
    tasks: list[Task]
    whole: _Work
    new: _Work
    stored: Amounts = field(default_factory=Counter)
    kept: Amounts = field(default_factory=Counter)


class Profile:
    """A body's work, sorted so that each of its tilings is quick to count. `lengths` are those of its row dims."""

    def __init__(self, body: Body, lengths: Mapping[Dim, int]) -> None:
        self.body, self.lengths = body, lengths
        self.outer = tuple(dim for dim in body.dims if dim.outer)
        self.passes: list[_Pass] = []
        self._dims: dict[frozenset[object], Sweep] = {}
        self._demands: dict[Tiling, Demand] = {}
        first: dict[Scalar, int] = {}
        last: dict[Scalar, int] = {}
        for stage, sweep in sorted(
            dict.fromkeys((task.stage, sweep) for task in body.tasks for sweep, _ in task.terms), key=lambda key: key[0]
        ):
            tasks = [task for task in body.tasks if task.stage == stage and any(own == sweep for own, _ in task.terms)]
            roots = [value for task in tasks for own, value in task.terms if own == sweep]
            values = ordered(roots)
            new = [value for value in values if value not in first]
            first |= dict.fromkeys(new, len(self.passes))
            last |= dict.fromkeys([*roots, *(x for value in new for x in value.operands)], len(self.passes))
            self.passes.append(self._pass(stage, sweep, tasks, values, new))
        for value, start in first.items():
            for each in self.passes[start : last[value]]:
                each.kept[self._dims_of(value)] += 1 if value.dtype is DType.bool else value.dtype.itemsize
        # Loads under predicates, as of a concat's parts, are taken to fill one tile together.
        data = [bool(access.predicate) for access in body.data if isinstance(access, Read)]
        self.fill = (len(data) - sum(data) + 1) / len(data) if any(data) else 1
        self.has_weights = any(each.whole.weights for each in self.passes)

    def _dims_of(self, value: Scalar) -> Sweep:
        if value.vars not in self._dims:
            self._dims[value.vars] = self.body.dims_of(value.vars)
        return self._dims[value.vars]

    def _work(self, values: Iterable[Scalar]) -> _Work:
        work = _Work()
        for value in values:
            dims = self._dims_of(value)
            work.instructions[dims] += length_of(value)
            if isinstance(value, Read) and (value in self.body.data or self.body.is_weight(value)):
                loaded = work.data if value in self.body.data else work.weights
                loaded[dims] += value.interleave * value.dtype.itemsize
        return work

    def _pass(self, stage: int, sweep: Sweep, tasks: list[Task], values: list[Scalar], new: list[Scalar]) -> _Pass:
        made = _Pass(stage, sweep, tasks, self._work(values), self._work(new))
        tile = tuple(dim for dim in self.body.dims if dim.outer or dim in sweep)
        for task in tasks:
            terms = sum(own == sweep for own, _ in task.terms)
            for work in (made.whole, made.new) if task.reduces else ():
                each = _STATE if task.op in STATES else 1 + (task.kind == "column")
                work.instructions[tile] += terms * (each + _STATE * task.count)
            if task.write and task.write in self.body.data:
                made.stored[tile] += task.write.interleave * task.write.dtype.itemsize
        return made

    def demand(self, tiling: Tiling) -> Demand:
        if tiling not in self._demands:
            self._demands[tiling] = _Count(self, tiling).demand()
        return self._demands[tiling]


class _Count:
    def __init__(self, profile: Profile, tiling: Tiling) -> None:
        self.profile, self.tiling, self.body = profile, tiling, tiling.body
        self._shares: dict[Sweep, tuple[int, int, int]] = {}

    def _share(self, dims: Sweep) -> tuple[int, int, int]:
        """Of a tile: the elements that exist, those that a thread has, and the threads along one of its rows.

        Threads are dealt out from the contiguous dim outwards, and each takes a 16-byte access of it.
        """
        if dims not in self._shares:
            tiling, left, run = self.tiling, 32 * self.tiling.warps, ACCESS_BYTES // self.body.itemsize
            real = each = along = 1
            for dim in sorted(reversed(self.body.dims), key=lambda dim: not dim.lane):
                if dim.outer or dim in dims:
                    threads = min(left, max(1, tiling.blocks[dim] // (run if dim.lane else 1)))
                    left //= threads
                    along *= 1 if dim.outer else threads
                    if dim in dims:
                        capacity = tiling.capacity(dim)
                        real *= min(capacity, self.profile.lengths.get(dim, capacity))
                        each *= capacity // threads
            self._shares[dims] = real, max(1, each // left), along
        return self._shares[dims]

    def _in_all(self, amounts: Amounts) -> int:
        return sum(self._share(dims)[0] * amount for dims, amount in amounts.items())

    def _for_a_thread(self, amounts: Amounts) -> int:
        return sum(self._share(dims)[1] * amount for dims, amount in amounts.items())

    def _totals(self, each: _Pass) -> float:
        """A thread's registers for the running totals of a pass."""
        tiling, words = self.tiling, 0.0
        for task in each.tasks:
            if task.kind == "column" or (task.reduces and tiling.loops(each.sweep)):
                state = len(STATES.get(task.op, "1")) * max(4, task.terms[0][1].dtype.itemsize) / 4
                words += state / (tiling.run(task, each.sweep) or 1)
        return words * self._share(self._tile(each))[1]

    def _tile(self, each: _Pass) -> Sweep:
        return tuple(dim for dim in self.body.dims if dim.outer or dim in each.sweep)

    def demand(self) -> Demand:
        tiling, profile = self.tiling, self.profile
        variables = sum(len(dim.vars) for dim in profile.outer)
        main = Turn(instructions=_PROLOGUE + _DIVISION * max(0, variables - 1))
        loops = []
        for each in profile.passes:
            turn = main
            if dims := [dim for loop in tiling.loops(each.sweep) for dim in loop]:
                turn = Turn(math.prod(-(-profile.lengths[dim] // tiling.blocks[dim]) for dim in dims))
                loops.append(turn)
            self._take(each, turn, turn is not main)
            self._fold(each, turn, main)
        for turn in loops or [main]:
            turn.depth = tiling.depth
        rows = math.prod(tiling.blocks[dim] for dim in profile.outer)
        return Demand(tiling.warps, self._registers(), rows, (main, *loops), tiling.chunks)

    def _take(self, each: _Pass, turn: Turn, is_looped: bool) -> None:
        """Adds a pass's loads, stores and arithmetic to the turn that makes them."""
        tiling = self.tiling
        is_anew = is_looped or tiling.rereads
        work = each.whole if is_anew else each.new
        loaded = self._in_all(each.new.data) * self.profile.fill
        turn.loaded += loaded
        turn.reloaded += self._in_all(work.data) * self.profile.fill - loaded
        fixed, varying = self._weights(work)
        weights = work.weights if is_looped or tiling.lean else varying
        turn.weights += self._in_all(weights)
        turn.room += sum(math.prod(map(tiling.capacity, dims)) * size for dims, size in (work.data + weights).items())
        turn.stored += self._in_all(each.stored)
        is_masked = any(self.profile.lengths[dim] % tiling.blocks[dim] for dim in each.sweep)
        turn.instructions += self._for_a_thread(work.instructions) * (5 + (is_masked and tiling.chunks == 1)) // 5
        # In a loop, or with several rows to a thread, ptxas often holds a load back until an earlier one is in.
        is_staggered = is_looped or tiling.shared or self._rows(each) > 1
        further = max(0, self._for_a_thread(work.data) / ACCESS_BYTES - 1) * bool(is_staggered)
        waits = 1 + (min(2, further / 2) if tiling.shared else min(1, further) / 2)
        if loaded and (is_anew or not turn.waits):
            turn.waits += waits
        elif (is_anew and work.data) or (tiling.lean and fixed):
            turn.cached_waits += waits

    def _weights(self, work: _Work) -> tuple[Amounts, Amounts]:
        """Those that all rows share, and the others."""
        fixed = Counter({dims: size for dims, size in work.weights.items() if self.tiling.is_fixed(dims)})
        return fixed, work.weights - fixed

    def _rows(self, each: _Pass) -> int:
        """How many a thread has a part of."""
        _, own, along = self._share(self._tile(each))
        return max(1, own * along // math.prod(map(self.tiling.capacity, each.sweep)))

    def _registers(self) -> int:
        """A thread's, where it needs most. ptxas keeps what it can from one row to the next, and a weight as floats."""
        tiling, words = self.tiling, lambda amounts: self._for_a_thread(amounts) / 4
        held = [each for each in self.profile.passes if not tiling.loops(each.sweep)]
        weights = [self._weights(each.new) for each in held]
        fixed = sum(words(own) for own, _ in weights)
        lasting = sum(map(self._totals, held)) + fixed * (1 / 4 if tiling.lean else 2 * bool(tiling.shared))
        early = [
            words(each.new.data) + words(varying) + words(own) * (not tiling.lean and not tiling.shared)
            for each, (own, varying) in zip(held, weights, strict=True)
        ]
        peak = 0.0 if tiling.rereads else sum(early)
        for each in self.profile.passes:
            if each not in held:
                terms = sum(task.reduces for task in each.tasks) * self._share(self._tile(each))[1] / 2
                peak = max(peak, self._totals(each) + terms + words(each.whole.data) + words(each.whole.weights))
            else:
                waiting = sum(early[held.index(each) + 1 :])
                own = min(words(each.whole.data), _IN_FLIGHT) if tiling.rereads else words(each.kept) + waiting
                peak = max(peak, own)
        least = _TEMPORARIES + lasting + peak
        return int(1.2 * least + 4 if tiling.shared and not tiling.rereads else least)

    def _fold(self, each: _Pass, turn: Turn, main: Turn) -> None:
        """Adds what it takes to finish a pass's reductions."""
        real, _, along = self._share(self._tile(each))
        for task in each.tasks:
            if task.kind == "row":
                steps = (along.bit_length() - 1) * len(STATES.get(task.op, "1")) * max(1, 2 * task.count)
                main.instructions += self._rows(each) * (2 * steps + 12 * (along > 32))
                main.shuffles += steps
                main.barriers += 2 * (along > 32) * max(1, task.count)
            elif task.kind == "column" and not self.tiling.shared:
                turn.stored += 8 * real // math.prod(self.tiling.blocks[dim] for dim in task.reduced)  # and read back
