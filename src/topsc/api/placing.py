"""Finds where a spec that is written inside a Python file lies, so that its errors point there."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass
from types import FrameType

from topsc.dsl.check.module import Module, load_text


@dataclass(frozen=True)
class SpecPlace:
    """A line of Python. `lines` has all of its file, or nothing where the source is not to be had."""

    file: str
    line: int
    lines: list[str]

    @staticmethod
    def of(frame: FrameType) -> SpecPlace:
        file = frame.f_code.co_filename
        linecache.checkcache(file)
        return SpecPlace(file, frame.f_lineno, linecache.getlines(file, frame.f_globals))

    @property
    def folder(self) -> str:
        """The current one for a notebook or a prompt."""
        return os.path.dirname(self.file) if os.path.isfile(self.file) else ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def load(self, text: str) -> Module:
        """A text that the file holds line for line gets the file's lines and columns; any other keeps its own."""
        wanted = [line.strip() for line in text.split("\n")]
        starts = [
            start
            for start in range(len(self.lines) - len(wanted) + 1)
            if all(line in self.lines[start + offset] for offset, line in enumerate(wanted))
        ]
        if not starts or not any(wanted):
            return load_text(text, f"{self}: in its spec", folder=self.folder)
        start = min(starts, key=lambda start: abs(start + 1 - self.line))
        placed = (" " * self.lines[start + offset].index(line) + line for offset, line in enumerate(wanted))
        return load_text("\n".join(placed), self.file, start + 1, self.folder)
