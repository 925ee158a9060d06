"""Picks the shared definitions that a module uses. In their sources, two blank lines end each."""

import re
from collections.abc import Iterable

from topsc.export.support import checks, launching, sizes, tensors, tracing

_TEXTS = [text for part in (checks, sizes, tensors, launching, tracing) for text in part.SOURCE.strip().split("\n\n\n")]
SUPPORT = {re.findall(r"_(\w+)", text)[0]: text for text in _TEXTS}
_MODULE = re.compile(r"(?<![\w.])(math|numbers|torch|triton|tl)[.,]")
_MENTION = re.compile(rf"(?<![\w.])_({'|'.join(SUPPORT)})\b")


def sources(names: Iterable[str], prefix: str) -> list[str]:
    """These definitions and those that they use, in a fixed order, each name with `prefix` for its underscore."""
    needed, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += _MENTION.findall(SUPPORT[name])
    return [_MENTION.sub(rf"{prefix}\1", text) for name, text in SUPPORT.items() if name in needed]


def imports(names: Iterable[str]) -> set[str]:
    """The modules that these definitions use."""
    return {module for text in sources(names, "_") for module in _MODULE.findall(text)}
