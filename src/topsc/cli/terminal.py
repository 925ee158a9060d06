"""Colour on a terminal, and plain text in a pipe."""

import os
import sys
from typing import TextIO

_CODES = {"bold": "1", "red": "1;31", "green": "32"}


def has_colour(stream: TextIO | None = None) -> bool:
    stream = stream or sys.stdout
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return stream is not None and stream.isatty() and not _is_legacy_console()


def _is_legacy_console() -> bool:
    """Windows' older console prints escape codes as text."""
    if sys.platform == "win32":
        from rich.console import detect_legacy_windows

        return detect_legacy_windows()
    return False


def paint(text: str, style: str, stream: TextIO | None = None) -> str:
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if has_colour(stream) else text


def highlighted(code: str, language: str) -> str:
    """`language` is `tops`, or a name that Pygments knows; code in any other stays plain."""
    if not has_colour():
        return code
    from pygments import highlight
    from pygments.formatters import TerminalFormatter

    from topsc.reports.highlighting import lexer_for

    return highlight(code, lexer_for(language), TerminalFormatter())
