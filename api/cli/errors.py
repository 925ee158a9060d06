"""The error of a command that was given the wrong words."""

from topsc.grammar.errors import TopsError


class UsageError(TopsError):
    """It ends a command with status 2. Any other `TopsError` ends it with 1."""
