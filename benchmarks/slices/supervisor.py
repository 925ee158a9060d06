"""Runs the units of a step that are left, and starts a new process after each crash or hang."""

import math
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from slices.journal import BAD, CRASHED, CUT, FAILED, FINISHED, PASSED, START, TIMED_OUT, WITHDRAWN, Journal, Outcome
from slices.process import Process

PYTHON = [sys.executable, "-u", "-X", "faulthandler"]
_START_SECONDS = 300  # to import PyTorch from a cold disk, and collect the tests
_LOSSES = 3  # processes lost in a row, with nothing passed, before a step gives way to the next
_QUIET_SECONDS = 5


@dataclass(frozen=True)
class Step:
    """`command` starts a `worker`, and `limit` is the seconds that one of its units may take.

    A step with `commands` has a process for each unit instead, whose exit status is the verdict. A `quiet` step has
    too many units to print each pass.
    """

    name: str
    limit: float
    command: list[str] = field(default_factory=list)
    commands: Mapping[str, list[str]] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    folder: Path | None = None
    jobs: int = 1
    quiet: bool = False

    @property
    def words(self) -> list[str]:
        """What chooses the units, without the paths that differ between machines."""
        return [word.removeprefix(f"{self.folder}/") for word in self.command[1:]] or list(self.commands)


class Supervisor:
    """One turn of one step. `deadline` is by `time.monotonic`, and `changed` is called after each outcome."""

    def __init__(
        self, step: Step, journal: Journal, deadline: float = math.inf, changed: Callable[[], None] = lambda: None
    ) -> None:
        self.step, self.journal, self.deadline, self.changed = step, journal, deadline, changed
        self.finished = 0
        self._lock = threading.Lock()
        self._printed = -math.inf

    def run(self) -> int:
        """How many units it finished."""
        step = self.step
        if step.commands:
            self.journal.list_units(step.name, list(step.commands), step.words)
        if self.journal.is_complete(step.name, step.words) or self._is_over():
            return 0
        print(f"{step.name}: starting", file=sys.stderr, flush=True)
        with ThreadPoolExecutor(step.jobs) as pool:
            try:
                list(pool.map(self._run_commands if step.commands else self._run_workers, range(step.jobs)))
            finally:
                self.deadline = -math.inf  # after an interrupt, so that the threads end their processes
        return self.finished

    def _is_over(self) -> bool:
        return time.monotonic() >= self.deadline

    def _late_after(self, seconds: float) -> Callable[[], bool]:
        limit = time.monotonic() + seconds
        return lambda: time.monotonic() >= limit or self._is_over()

    def _share(self, units: list[str], job: int) -> list[str]:
        mine = units[job :: self.step.jobs]
        return [unit for unit in mine if self.journal.status(self.step.name, unit) not in FINISHED]

    def _run_commands(self, job: int) -> None:
        step = self.step
        for unit in self._share(list(step.commands), job):
            if self._is_over():
                return
            began = time.monotonic()
            with Process(step.commands[unit], step.environment, step.folder) as process:
                process.receive(self._late_after(step.limit))
                if process.status is None or process.status < 0:
                    outcome = self._lost(process, unit, step.limit)
                else:
                    outcome = Outcome(FAILED, process.ending(), process.output()) if process.status else Outcome(PASSED)
                self._note(unit, outcome, began)

    def _run_workers(self, job: int) -> None:
        losses = 0
        while losses < _LOSSES and not self._is_over():
            with Process(self.step.command, self.step.environment, self.step.folder) as process:
                statuses, left = self._follow(process, job)
            if not (statuses and left):
                return
            losses = 0 if PASSED in statuses else losses + 1

    def _follow(self, process: Process, job: int) -> tuple[list[str], int]:
        """The statuses of the units that this process began, and how many of its share are left."""
        step, began = self.step, time.monotonic()
        statuses: list[str] = []
        chosen = None
        if listing := process.receive(self._late_after(_START_SECONDS)):
            self.journal.list_units(step.name, listing["units"], step.words)
            process.send(chosen := self._share(listing["units"], job))
            if self.journal.status(step.name, START) in BAD:
                self.journal.note(step.name, START, Outcome(WITHDRAWN))
        while chosen and len(statuses) < len(chosen):
            if not (message := process.receive(self._late_after(step.limit))):
                break
            unit, began = message["begin"], time.monotonic()
            if ended := process.receive(self._late_after(step.limit)):
                outcome, output = Outcome(**ended["end"]), process.output(ended["printed"])
                if outcome.status in BAD and output:
                    outcome = replace(outcome, detail=f"{outcome.detail}\n{output}")
            else:
                outcome = self._lost(process, unit, step.limit)
            self._note(unit, outcome, began)
            statuses.append(outcome.status)
            if not ended:
                break
        if chosen != [] and not statuses and not self._is_over():
            self._note(START, self._lost(process, START, _START_SECONDS), began)
        left = len(chosen or ()) - len(statuses)
        if chosen is not None and not left:
            process.receive(self._late_after(_QUIET_SECONDS))  # it removes its temporary files
        return statuses, left

    def _lost(self, process: Process, unit: str, limit: float) -> Outcome:
        if process.status is not None:
            return Outcome(CRASHED, process.ending(), process.output())
        is_cut = self._is_over()
        if is_cut and self.journal.status(self.step.name, unit) != CUT:
            return Outcome(CUT, "it is left for the next slice")
        process.abort()
        # A unit that is longer than a slice would else take every slice.
        cause = "the time of two slices ran out in it" if is_cut else f"it took more than {limit:g} s"
        return Outcome(TIMED_OUT, cause, process.output())

    def _note(self, unit: str, outcome: Outcome, began: float) -> None:
        name, now = self.step.name, time.monotonic()
        with self._lock:
            self.journal.note(name, unit, replace(outcome, seconds=round(now - began, 2)))
            self.finished += outcome.status in FINISHED and unit != START
            if outcome.status in BAD or not self.step.quiet or now >= self._printed + _QUIET_SECONDS:
                self._printed, total = now, len(self.journal.units.get(name, ()))
                line = f"{name} {total - len(self.journal.left(name))}/{total}: {unit} {outcome.status}"
                print(line + f": {outcome.cause}" * bool(outcome.cause), file=sys.stderr, flush=True)
            self.changed()
