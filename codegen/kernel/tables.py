"""The table in which a kernel's programs look up their piece, where one body has too many uses to list."""

from __future__ import annotations

from dataclasses import dataclass

from topsc.dsl.symbolic.sizes import Atom, Size, Values


@dataclass(frozen=True)
class LookupTable:
    """A first id of `width` bytes and a row of `bytes_each` for each use. The ids are searched `fan` at a time."""

    programs: tuple[Size, ...]
    bytes_each: int
    width: int
    fan: int

    def bytes_read(self, values: Values) -> int:
        """Each use that has work reads the head of every run of ids, the whole of its own run, and its row."""
        memo: dict[Atom, int] = {}
        busy = [row for row, count in enumerate(self.programs) if count.evaluate(values, memo) > 0]
        ids = range(len(self.programs))
        runs = (ids[start : start + self.fan] for start in {row - row % self.fan for row in busy})
        return len(busy) * self.bytes_each + len(set(ids[:: self.fan]).union(*runs)) * self.width if busy else 0
