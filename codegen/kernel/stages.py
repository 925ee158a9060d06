"""Writes a body: stage after stage, each one sweep of the row. A row in registers is a sweep with no loop."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

from topsc.codegen.kernel.arguments import Argument, Arguments
from topsc.codegen.kernel.expressions import ExpressionWriter
from topsc.codegen.kernel.loops import LoopWriter
from topsc.codegen.kernel.reductions import FIELDS, Reducer, State
from topsc.codegen.kernel.sheet import Axis, Code, Line, Sheet, infix, widened
from topsc.codegen.plan import Buffer
from topsc.codegen.schedule.alignment import Alignment
from topsc.codegen.schedule.bodies import Sweep, Task, Total
from topsc.codegen.schedule.partials import Shelf
from topsc.codegen.schedule.tiling import Tiling
from topsc.dsl.ir.graph import Origin


@dataclass(frozen=True)
class Function:
    """A body as text, which takes the id of its program from the name `pid`."""

    tiling: Tiling
    arguments: Arguments
    lines: list[Line]
    helpers: set[str]
    checks_indices: bool

    @property
    def parameters(self) -> list[Argument]:
        return self.arguments.made


def write_body(
    tiling: Tiling,
    buffers: list[list[Buffer]],
    alignment: Alignment,
    shelves: dict[int, Shelf],
    origins: list[Origin | None],
    wide: bool,
) -> Function:
    """`shelves` says where each column task's partial results go, and `origins` where each task comes from."""
    sheet = Sheet()
    pid = Code(sheet.names.take("pid"))
    arguments = Arguments(tiling.group, buffers, alignment, sheet.names, wide)
    loops = LoopWriter(sheet, tiling, arguments)
    expressions = ExpressionWriter(sheet, loops, arguments)
    _StageWriter(sheet, loops, expressions, shelves, origins).write(pid)
    return Function(tiling, arguments, sheet.scopes[0].lines, sheet.helpers, expressions.checks_indices)


class _StageWriter:
    def __init__(
        self,
        sheet: Sheet,
        loops: LoopWriter,
        expressions: ExpressionWriter,
        shelves: dict[int, Shelf],
        origins: list[Origin | None],
    ) -> None:
        self.sheet, self.loops, self.expressions = sheet, loops, expressions
        self.shelves, self.origins = shelves, origins
        self.tiling = loops.tiling
        self.body = self.tiling.group.body
        self.states: dict[int, list[State]] = {}
        self.sweeps: Counter[Sweep] = Counter()

    def write(self, pid: Code) -> None:
        tasks = self.body.tasks
        self.loops.start(pid)
        with ExitStack() as stack:
            if self.tiling.chunked:
                stack.enter_context(self.loops.loop(self.tiling.chunked, shared=True))
            self.expressions.prefetch([value for task in tasks for _, value in task.terms])
            for stage in sorted({task.stage for task in tasks}):
                now = [number for number, task in enumerate(tasks) if task.stage == stage]
                for sweep in dict.fromkeys(sweep for number in now for sweep, _ in tasks[number].terms):
                    self._sweep(sweep, [n for n in now if any(own == sweep for own, _ in tasks[n].terms)])
                for number in now:
                    if tasks[number].kind == "row":
                        self._conclude(number)

    def _sweep(self, sweep: Sweep, numbers: list[int]) -> None:
        tasks, loops = self.body.tasks, self.tiling.loops(sweep)
        shared = self.body.spread and bool(loops) and not any(tasks[number].reduces for number in numbers)
        with ExitStack() as stack:
            # A second sweep starts where the first one ended, which the cache still holds.
            backwards = not shared and self.sweeps[sweep] % 2 == 1
            self.sweeps[sweep] += 1
            for loop in loops:
                stack.enter_context(self.loops.loop(loop, shared, backwards))
            values = {n: [value for own, value in tasks[n].terms if own == sweep] for n in numbers}
            self.expressions.prefetch([value for each in values.values() for value in each])
            for number in numbers:
                task, codes = tasks[number], [self.expressions.value(value) for value in values[number]]
                if task.reduces:
                    self._reduce(number, sweep, codes)
                    continue
                assert task.write
                once = (
                    [infix(self.loops.part, "==", Code("0"))]
                    if self.body.spread and self.loops.part and not shared
                    else []
                )
                for line in self.expressions.store(task.write, codes, [], once, atomic=task.kind == "add"):
                    self.sheet.write(line, span=self.expressions.span(values[number][0]) or self._origin(number).span)

    def _origin(self, number: int) -> Origin:
        return self.origins[number] or Origin(None, None)

    def _reducer(self, number: int) -> Reducer:
        task = self.body.tasks[number]
        return Reducer(self.sheet, task.op, task.terms[0][1].dtype, self._name(number))

    def _name(self, number: int) -> str:
        task = self.body.tasks[number]
        stem = self.expressions.stems.get(task.terms[0][1])
        return self._origin(number).name or (f"{stem}_{task.op}" if stem else f"row_{task.op}")

    def _reduce(self, number: int, sweep: Sweep, values: list[Code]) -> None:
        """Takes one sweep's values into a reduction: across loops first, lane by lane, and then across the tile."""
        sheet, task, reducer = self.sheet, self.body.tasks[number], self._reducer(number)
        is_column = task.kind == "column"
        reduced = self.loops.axes(dim for dim in task.reduced if dim in sweep or dim.outer)
        live = self.loops.mask(reduced)
        running = [loop for loop in self.tiling.loops(sweep) if task.reduced.issuperset(loop)]
        depth = sheet.depth - len(running) - (is_column and bool(self.tiling.chunked))
        axes = tuple(sorted({*reduced, *(axis for value in values for axis in value.axes)}))
        if task.op not in FIELDS:
            merged = values[0]
            for value in values[1:]:
                merged = reducer.combined(reducer.masked(merged, None), reducer.masked(value, None))
                merged = reducer.stored([merged])[0]
            values = [merged]
        values = [reducer.masked(value, live) for value in values]

        def finish(state: State) -> None:
            folded = reducer.fold(state, reduced)
            if is_column:
                self._shelve(number, reducer.stored(folded))
            else:
                self.states.setdefault(number, []).append(folded)

        if depth == sheet.depth and task.op not in FIELDS:
            return finish([widened(values[0], axes)])
        if depth < sheet.depth and (run := self.tiling.run(task, sweep)) and reduced and axes[-1] == reduced[-1]:
            runs = Axis(axes[-1].position, f"{axes[-1].length} // {run}")
            reduced = (*reduced[:-1], runs)
            state = reducer.start((*axes[:-1], runs), depth)
            for value in values:
                reducer.update_in_runs(state, widened(value, axes), live, run)
        else:
            state = reducer.start(axes, depth)
            for value in values:
                reducer.update(state, value, live)
        if depth == sheet.depth:
            return finish(state)
        return sheet.scopes[depth + 1].after.append(lambda: finish(state))

    def _conclude(self, number: int) -> None:
        task, reducer = self.body.tasks[number], self._reducer(number)
        state, *others = self.states[number]
        for other in others:
            state = reducer.merge(state, other)
        total = Total(number, task.terms[0][1].dtype)
        name = self.expressions.stems[total] = self._name(number)
        self.sheet.keep(total, self.sheet.define(name, reducer.result(state), self._origin(number).span))

    def _shelve(self, number: int, state: State) -> None:
        task: Task = self.body.tasks[number]
        shelf, loops, size = self.shelves[number], self.loops, self.loops.arguments.size
        assert task.write
        share = loops.part
        for dim in self.tiling.unsummed(task):
            share = (
                loops.block(dim) if share is None else infix(infix(share, "*", loops.count(dim)), "+", loops.block(dim))
            )
        place = [size(shelf.start)] if loops.arguments.constant(shelf.start) != 0 else []
        if share is not None:
            place.append(share if loops.arguments.constant(shelf.pitch) == 1 else infix(share, "*", size(shelf.pitch)))
        for at, part in enumerate(state):
            moved = [size(shelf.width) if at == 1 else infix(Code(str(at)), "*", size(shelf.width))] if at else []
            for line in self.expressions.store(task.write, [part], place + moved, []):
                self.sheet.write(line, span=self._origin(number).span)
