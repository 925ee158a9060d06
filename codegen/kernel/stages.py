"""Writes a body: stage after stage, each one sweep of the row. A row in registers is a sweep with no loop."""

from __future__ import annotations

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import reduce

from topsc.codegen.kernel.builder import FunctionBuilder
from topsc.codegen.kernel.expressions import ExpressionWriter
from topsc.codegen.kernel.formals import Formals
from topsc.codegen.kernel.ir import Barrier, Expr, Statements, TileAxis
from topsc.codegen.kernel.loops import LoopWriter
from topsc.codegen.kernel.reductions import Ranker, Reducer, State
from topsc.codegen.kernel.tiles import infix, name, widened
from topsc.codegen.lower.scalars import Scalar, ordered
from topsc.codegen.schedule.bodies import Read, Sweep, Task, Total
from topsc.codegen.schedule.ir import STATES, Group


@dataclass(frozen=True)
class WrittenBody:
    """A group's body as statements, which take the id of their program from the name `pid`."""

    group: Group
    formals: Formals
    statements: Statements


def write_body(group: Group, wide: bool) -> WrittenBody:
    builder = FunctionBuilder()
    pid = name(builder.names.take("pid"))
    formals = Formals(group, builder.names, wide)
    _StageWriter(builder, formals).write(pid)
    return WrittenBody(group, formals, tuple(builder.scopes[0].statements))


class _StageWriter:
    def __init__(self, builder: FunctionBuilder, formals: Formals) -> None:
        self.builder, self.loops = builder, LoopWriter(builder, formals)
        self.expressions = ExpressionWriter(builder, self.loops, formals)
        self.slices, self.origins = formals.group.slices, formals.group.origins
        self.tiling, self.body = formals.group.tiling, formals.group.body
        self.states: dict[int, list[State]] = {}
        self.task_names: dict[int, str] = {}
        self.rankers: dict[int, Ranker] = {}
        self.sweeps: Counter[Sweep] = Counter()

    def write(self, pid: Expr) -> None:
        tasks = self.body.tasks
        self.loops.start(pid)
        with ExitStack() as stack:
            if self.tiling.shared:
                stages = 1 if any(map(self.tiling.loops, self.body.sweeps)) else self.tiling.depth
                stack.enter_context(self.loops.loop(self.tiling.shared, shared=True, stages=stages))
            for _ in self.loops.chunks(range(0 if self.tiling.rereads else self.tiling.chunks)):
                self.expressions.prefetch([value for task in tasks for _, value in task.terms])
            for stage in sorted({task.stage for task in tasks}):
                self.loops.stage = stage
                now = [number for number, task in enumerate(tasks) if task.stage == stage]
                sweeps = list(dict.fromkeys(sweep for number in now for sweep, _ in tasks[number].terms))
                if in_place := {tasks[number].terms[0][0] for number in now if tasks[number].in_place}:
                    # A sweep reads only what shorter ones write, so they follow it.
                    sweeps.sort(key=lambda sweep: (sweep in in_place, -len(sweep)))
                    self.expressions.prefetch([value for n in now for _, value in tasks[n].terms], late=True)
                for sweep in sweeps:
                    self._sweep(sweep, [n for n in now if any(own == sweep for own, _ in tasks[n].terms)])
                for number in now:
                    if tasks[number].kind == "row":
                        self._conclude(number)

    def _sweep(self, sweep: Sweep, numbers: list[int]) -> None:
        tasks, loops = self.body.tasks, self.tiling.loops(sweep)
        shared = self.body.spread and bool(loops) and not any(tasks[number].reduces for number in numbers)
        numbers = sorted(numbers, key=lambda number: tasks[number].in_place)
        updates = [number for number in numbers if tasks[number].in_place]
        exposed = self._exposed(updates, sweep)
        if updates and loops and (exposed or self.loops.stage):
            self.builder.write(Barrier())
        with ExitStack() as stack:
            # A second sweep starts where the first one ended, which the cache still holds.
            backwards = not shared and self.sweeps[sweep] % 2 == 1
            self.sweeps[sweep] += 1
            for loop in loops:
                stack.enter_context(
                    self.loops.loop(loop, shared, backwards, self.tiling.depth if loop is loops[-1] else 1)
                )
            values = {n: [value for own, value in tasks[n].terms if own == sweep] for n in numbers}
            chunks = range(self.tiling.chunks if sweep else 1)
            for _ in self.loops.chunks(chunks):
                self.expressions.prefetch([value for each in values.values() for value in each], late=bool(updates))
            if loops:
                inside = ordered(value for each in values.values() for value in each)
                exposed = [
                    read for read in exposed if read in inside and set(self.body.dims_of(read.vars)) & set(sweep)
                ]
            for number in numbers:
                if updates and number == updates[0] and (exposed or self.tiling.rereads):
                    self.builder.write(Barrier())
                if tasks[number].count:
                    self._rank(number, sweep, values[number])
                    continue
                if tasks[number].reduces:
                    is_summed = tasks[number].reduced.issuperset(sweep)  # else each chunk has totals of its own
                    for among in [chunks] if is_summed else [range(at, at + 1) for at in chunks]:
                        self._reduce(number, sweep, values[number], among)
                    continue
                once = [infix(self.loops.part, "==", 0)] if self.body.spread and self.loops.part and not shared else []
                for _ in self.loops.chunks(chunks):
                    self._store(number, values[number], once)

    def _exposed(self, updates: list[int], sweep: Sweep) -> list[Read]:
        """The loads of tensors that these stores write, which one thread may yet have to make when another stores.

        A store waits for the loads that its value is made from, if no two threads load the same element.
        """
        buffers, blocks, found = self.loops.formals.buffers, self.tiling.blocks, []
        for task in (self.body.tasks[number] for number in updates):
            assert task.write
            awaited = ordered(value for _, value in task.terms)
            for read in self.body.reads:
                dims = self.body.spanned(read)
                is_dealt = set(sweep) <= set(dims) and math.prod(blocks[dim] for dim in dims) >= 32 * self.tiling.warps
                is_own = any(a is b for a, b in zip(buffers[read.slot], buffers[task.write.slot], strict=True))
                found += [read] * (is_own and not (is_dealt and read in awaited))
        return found

    def _rank(self, number: int, sweep: Sweep, terms: list[Scalar]) -> None:
        task, loops = self.body.tasks[number], self.tiling.loops(sweep)
        rows, reduced = self.loops.axes(dim for dim in self.body.dims if dim.outer), self.loops.axes(sweep)
        ranker = self.rankers.setdefault(number, Ranker(self.builder, task.count, rows, self._name(number)))
        for term in terms:
            keys = ranker.lined_up(self.expressions.value(term), reduced, self.loops.mask(reduced))
            if loops or len(task.terms) > 1:
                ranker.admit(keys, self.builder.depth - len(loops))
            else:
                ranker.best = keys

    def _store(self, number: int, values: list[Scalar], tests: list[Expr]) -> None:
        task, tiles = self.body.tasks[number], [self.expressions.value(value) for value in values]
        assert task.write
        span = self.expressions.span(values[0]) or self.origins[number].span
        for store in self.expressions.store(task.write, tiles, [], tests, atomic=task.kind == "add"):
            self.builder.write(replace(store, span=span))

    def _reducer(self, number: int) -> Reducer:
        task = self.body.tasks[number]
        return Reducer(self.builder, task.op, task.terms[0][1].dtype, self._name(number))

    def _name(self, number: int) -> str:
        """A reduction that keeps the row has one for each chunk."""
        task = self.body.tasks[number]
        if number not in self.task_names:
            wishes = self.loops.formals.value_names.of_task(number)
            self.task_names[number] = self.builder.names.choose(wishes, self.builder.depth)
        kept = (var for dim in task.terms[0][0] if dim not in task.reduced for var in dim.vars)
        return self.loops.chunked(self.task_names[number], kept)

    def _reduce(self, number: int, sweep: Sweep, terms: list[Scalar], chunks: range) -> None:
        """Takes one sweep's values into a reduction: across loops first, lane by lane, and then across the tile."""
        builder, task = self.builder, self.body.tasks[number]
        is_column = task.kind == "column"
        reduced = self.loops.axes(dim for dim in task.reduced if dim in sweep or dim.outer)
        running = [loop for loop in self.tiling.loops(sweep) if task.reduced.issuperset(loop)]
        depth = builder.depth - len(running) - (is_column and bool(self.tiling.shared))
        values: list[Expr] = []
        for _ in self.loops.chunks(chunks):
            tiles = [self.expressions.value(term) for term in terms]
            reducer, live = self._reducer(number), self.loops.mask(reduced)
            values += [reducer.masked(tile, live) for tile in (tiles if task.op in STATES else [reducer.merged(tiles)])]
        if task.op not in STATES:
            values = [reduce(reducer.combined, values)]
        axes = tuple(sorted({*reduced, *(axis for value in values for axis in value.axes)}))

        def finish(state: State) -> None:
            folded = reducer.fold(state, reduced)
            if is_column:
                for _ in self.loops.chunks(chunks[:1]):
                    self._store_partials(number, reducer.stored(folded))
            else:
                self.states.setdefault(number, []).append(folded)

        if depth == builder.depth and task.op not in STATES:
            return finish([widened(values[0], axes)])
        run = self.tiling.run(task, sweep) if depth < builder.depth and reduced and axes[-1] == reduced[-1] else None
        if run and self.tiling.blocks[self.body.dims[axes[-1].position]] >= 2 * run:  # the terms may lack the lane
            runs = TileAxis(axes[-1].position, infix(axes[-1].length, "//", run))
            reduced = (*reduced[:-1], runs)
            state = reducer.start((*axes[:-1], runs), depth)
            for value in values:
                reducer.update_in_runs(state, widened(value, axes), live, run)
        else:
            state = reducer.start(axes, depth)
            for value in values:
                reducer.update(state, value, live)
        if depth == builder.depth:
            return finish(state)
        return builder.scopes[depth + 1].after.append(lambda: finish(state))

    def _conclude(self, number: int) -> None:
        task, reducer = self.body.tasks[number], self._reducer(number)
        if task.count:
            result = self.rankers[number].result()
        else:
            result = reducer.result(reduce(reducer.merge, self.states[number]))
        total = Total(number, task.terms[0][1].dtype)
        self.builder.keep(total, self.builder.define(self._name(number), result, self.origins[number].span))

    def _store_partials(self, number: int, state: State) -> None:
        task: Task = self.body.tasks[number]
        own, loops, size = self.slices[number], self.loops, self.loops.formals.size
        assert task.write
        split = loops.part
        for dim in self.tiling.unsummed(task):
            split = (
                loops.block(dim) if split is None else infix(infix(split, "*", loops.count(dim)), "+", loops.block(dim))
            )
        place = [size(own.start)] if loops.formals.constant(own.start) != 0 else []
        if split is not None:
            place.append(split if loops.formals.constant(own.pitch) == 1 else infix(split, "*", size(own.pitch)))
        for at, part in enumerate(state):
            moved = [size(own.width) if at == 1 else infix(at, "*", size(own.width))] if at else []
            for store in self.expressions.store(task.write, [part], place + moved, []):
                self.builder.write(replace(store, span=self.origins[number].span))
