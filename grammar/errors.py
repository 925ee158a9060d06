"""The errors that users see."""


class TopsError(Exception):
    """The base of every error that topsc raises on purpose."""


class SpecError(TopsError):
    """A bad spec."""


class ShapeError(TopsError, ValueError):
    """A bad call."""
