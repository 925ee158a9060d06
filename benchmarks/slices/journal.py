"""What has run so far, as a file that only grows: a line of JSON for each event."""

import fcntl
import json
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

NAME = "journal.jsonl"
PASSED, SKIPPED, FAILED, CRASHED, TIMED_OUT = "passed", "skipped", "failed", "crashed", "timed out"
CUT, WITHDRAWN = "cut short", "withdrawn"
BAD = (FAILED, CRASHED, TIMED_OUT)
FINISHED = (PASSED, SKIPPED, *BAD)
START = "(start)"
"""Stands for a unit, where a step's process ends before it has begun any."""

_DETAIL = 6000  # characters, so that the file stays small enough to carry even if every test fails


@dataclass(frozen=True)
class Outcome:
    """`cause` is one line, `detail` has the traceback and the output, and `record` what was measured."""

    status: str
    cause: str = ""
    detail: str = ""
    record: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0


class Journal:
    """`outcomes` has the latest of each unit, by step, and `setups` each set of circumstances that they came from."""

    def __init__(self, folder: Path) -> None:
        self.setups: list[dict[str, Any]] = []
        self.outcomes: dict[str, dict[str, Outcome]] = {}
        self.setup_of: dict[tuple[str, str], int] = {}
        self.units: dict[str, list[str]] = {}
        self._listed_by: dict[str, tuple[int, list[str]]] = {}
        self._lock = threading.RLock()
        folder.mkdir(parents=True, exist_ok=True)
        self._file = (folder / NAME).open("a+b")
        try:
            self._read()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def begin(self, setup: dict[str, Any]) -> None:
        if setup not in self.setups[-1:]:
            self._write({"setup": setup})

    def list_units(self, step: str, units: list[str], words: list[str]) -> None:
        """`words` are those of the command that chose the units."""
        with self._lock:
            if (self.units.get(step), self._listed_by.get(step)) != (units, (len(self.setups), words)):
                self._write({"step": step, "units": units, "words": words})

    def note(self, step: str, unit: str, outcome: Outcome) -> None:
        detail, half = outcome.detail, _DETAIL // 2
        detail = detail if len(detail) <= _DETAIL else f"{detail[:half]}\n[...]\n{detail[-half:]}"
        self._write({"step": step, "unit": unit, "outcome": vars(outcome) | {"detail": detail}})

    def status(self, step: str, unit: str) -> str | None:
        found = self.outcomes.get(step, {}).get(unit)
        return found.status if found else None

    def left(self, step: str) -> list[str]:
        return [unit for unit in self.units.get(step, ()) if self.status(step, unit) not in FINISHED]

    def is_complete(self, step: str, words: list[str]) -> bool:
        """Whether a process need not even be started to ask for the units."""
        return self._listed_by.get(step) == (len(self.setups), words) and not self.left(step)

    def withdraw_all_but_passes(self, step: str) -> None:
        for unit, outcome in list(self.outcomes.get(step, {}).items()):
            if outcome.status not in (PASSED, WITHDRAWN):
                self.note(step, unit, Outcome(WITHDRAWN))

    def _read(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._file.seek(0)
        data = self._file.read()
        whole = data[: data.rfind(b"\n") + 1]  # a run that was killed may have left half a line
        for line in whole.splitlines():
            self._apply(json.loads(line))
        self._file.truncate(len(whole))

    def _write(self, event: dict[str, Any]) -> None:
        with self._lock:
            self._file.write(json.dumps(event).encode() + b"\n")
            self._file.flush()
            self._apply(event)

    def _apply(self, event: dict[str, Any]) -> None:
        match event:
            case {"setup": setup}:
                self.setups.append(setup)
            case {"step": step, "units": units, "words": words}:
                self.units[step], self._listed_by[step] = units, (len(self.setups), words)
            case {"step": step, "unit": unit, "outcome": outcome}:
                self.outcomes.setdefault(step, {})[unit] = Outcome(**outcome)
                self.setup_of[step, unit] = len(self.setups) - 1
            case _:
                raise ValueError(f"{NAME} has a line that is no event")
