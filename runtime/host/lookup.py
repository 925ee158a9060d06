"""Finds what was prepared for tensors like these, which is most of a warm call's time on the host."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from torch import Tensor

from topsc.runtime.host import private
from topsc.runtime.host.bounded import Bounded
from topsc.runtime.host.tensors import are_aligned, fingerprint

Value = TypeVar("Value")


class CallCache(Generic[Value]):
    """A bounded dictionary, by a key and some tensors' fingerprints.

    Comparing tensors with known ones is several times quicker than taking their fingerprints, so it first tries the
    entry that the key had last time.
    """

    def __init__(self, limit: int) -> None:
        self._all: Bounded[tuple[Hashable, ...], tuple[Callable[..., bool] | None, Value]] = Bounded(limit)
        self._latest: Bounded[Hashable, tuple[Callable[..., bool] | None, Value]] = Bounded(limit)

    def find(self, key: Hashable, tensors: Sequence[Tensor]) -> Value | None:
        """The key must fix the number of tensors. It raises for most tensors that have no plain memory."""
        entry = self._latest.get(key)
        if entry and entry[0] and entry[0](*tensors) and are_aligned(tensors):
            return entry[1]
        entry = self._all.get((key, *map(fingerprint, tensors)))
        return None if entry is None else self._latest.keep(key, entry)[1]

    def keep(self, key: Hashable, tensors: Sequence[Tensor], value: Value) -> None:
        entry = private.likeness(tensors) if are_aligned(tensors) else None, value
        self._latest.keep(key, self._all.keep((key, *map(fingerprint, tensors)), entry))
