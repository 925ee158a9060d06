"""Numbers and tables as people read them."""

import re
from collections.abc import Sequence

_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def in_bytes(count: int) -> str:
    amount = float(count)
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if amount < 1024 * (10 if unit == "B" else 1) or unit == "TiB":
            break
        amount /= 1024
    return f"{count:,} B" if unit == "B" else f"{amount:,.1f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("ch", "s")) else "s")


def against_floor(moved: int, floor: int) -> str:
    return f"{moved / floor:.2f}x the floor of {in_bytes(floor)}" if floor else "the floor is 0 B"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Columns flush left, without those that are empty throughout."""

    def width(cell: str) -> int:
        return len(_COLOUR.sub("", cell))

    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(cell + " " * (most - width(cell)) for cell, most in zip(row, widths, strict=True) if most).rstrip()
        for row in rows
    ]
