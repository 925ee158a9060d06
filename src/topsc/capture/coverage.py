"""Tells when a fused function's first call has captured little or nothing."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar

from topsc.capture.trace import reasons
from topsc.capture.trace.roles import Covered, Kept, Role

_FUSED = (reasons.OWN_OP, reasons.CHECKPOINT, reasons.CALL_TO_AUTOGRAD)
_tally: ContextVar[Counter[str | None] | None] = ContextVar("tally", default=None)
"""The calls in the graphs that have been compiled, by the reason for which they stay with PyTorch."""


def note(roles: Iterable[Role]) -> None:
    if (tally := _tally.get()) is not None:
        for role in roles:
            if isinstance(role, Covered) or (isinstance(role, Kept) and role.reason):
                tally[None if isinstance(role, Covered) or role.reason in _FUSED else role.reason] += 1


def unjudged() -> contextlib.AbstractContextManager[None]:
    return judged(lambda _: None)


@contextlib.contextmanager
def judged(warn: Callable[[str], None]) -> Iterator[None]:
    """Fused code within, such as a model's blocks, counts towards the outermost call."""
    if _tally.get() is not None:
        yield
        return
    token = _tally.set(tally := Counter[str | None]())
    try:
        yield
    finally:
        _tally.reset(token)
    fused = tally.pop(None, 0)
    glue = Counter({reason: count for reason, count in tally.items() if reason not in reasons.HEAVY})
    if glue.total() > fused:
        (reason, count), total = glue.most_common(1)[0], fused + glue.total()
        cure = "topsc.fuse(..., dropout=True) fuses dropout" if reason == reasons.RANDOM else "topsc.explain lists them"
        warn(f"is hardly fused by topsc: {fused} of {total} calls are. Of {count} others, {reason}\nhint: {cure}")
    elif tally and not fused:
        warn(f"has nothing for topsc to fuse: each of its calls is {' or '.join(map(str, tally))}")
