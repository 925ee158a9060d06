"""How a command's errors reach the user, and the exit status of each."""

import sys

from topsc.cli import terminal
from topsc.grammar.errors import SpecError, TopsError, printable


class UsageError(TopsError):
    """A command that was given the wrong words."""


def report(error: TopsError) -> int:
    """Prints the error, and gives the exit status."""
    text = printable(str(error))
    if not (isinstance(error, SpecError) and error.diagnostics[0].span):
        text = f"topsc: error: {text.removeprefix('error: ')}"
    for word, colour in (("error:", "red"), ("hint:", "green")):
        text = text.replace(word, terminal.paint(word, colour, sys.stderr))
    print(text, file=sys.stderr)
    return 2 if isinstance(error, UsageError) else 1
