"""The errors that users see, and how one is laid out on the page."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from topsc.grammar.source import Span

_WIDEST_LINE = 160


@dataclass(frozen=True)
class Diagnostic:
    """One mistake: where, what, and what to do. `label` stands beside the caret, and `notes` show other places."""

    message: str
    span: Span | None = None
    hint: str | None = None
    label: str | None = None
    notes: tuple[tuple[str, Span], ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.span}: error: {self.message}" if self.span else f"error: {self.message}"]
        return printable("\n".join(lines + self.details()))

    def details(self) -> list[str]:
        """The lines that follow the message."""
        lines = excerpt(self.span, self.label) if self.span else []
        for note, span in self.notes:
            lines += [f"{span}: note: {note}", *excerpt(span)]
        return [*lines, f"hint: {self.hint}"] if self.hint else lines


def excerpt(span: Span, label: str | None = None) -> list[str]:
    """The span's line, and a caret under its start."""
    line = span.line_text
    before, after = line[: span.column - 1].lstrip().replace("\t", " "), line[span.column - 1 :].rstrip()
    if len(before) + len(after) > _WIDEST_LINE:
        half = _WIDEST_LINE // 2
        before = before if len(before) <= half else "..." + before[-half:]
        after = after if len(after) <= half else after[:half] + "..."
    return [f"    {before}{after}", f"    {' ' * len(before)}^ {label or ''}".rstrip()]


def printable(text: str) -> str:
    """The text with nothing in it that a terminal would obey or an encoder refuse."""
    return "".join(c if c.isprintable() or c == "\n" else " " if c.isspace() else "\ufffd" for c in text)


class TopsError(Exception):
    """The base of every error that topsc raises on purpose."""


class SpecError(TopsError):
    """A bad spec. It holds all the mistakes that were found; `line` and `column` are those of the first."""

    def __init__(self, problems: str | Diagnostic | Iterable[Diagnostic]) -> None:
        self._problems = problems if isinstance(problems, str | Diagnostic) else tuple(problems)
        if isinstance(self._problems, str):
            self.diagnostics: tuple[Diagnostic, ...] = (Diagnostic(self._problems),)
            super().__init__(printable(self._problems))
        else:
            self.diagnostics = self._problems if isinstance(self._problems, tuple) else (self._problems,)
            super().__init__("\n\n".join(map(str, self.diagnostics)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._problems,)

    @property
    def line(self) -> int | None:
        span = self.diagnostics[0].span
        return span.line if span else None

    @property
    def column(self) -> int | None:
        span = self.diagnostics[0].span
        return span.column if span else None


class ShapeError(TopsError, ValueError):
    """A bad call."""
