"""Names an integer parameter by all that it stands for, since equal sizes share one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from topsc.codegen.naming.words import phrase, size_in_words
from topsc.dsl.symbolic.sizes import Size

_TELLING = ("stride", "rows", "parts", "partials_start", "partials_pitch", "partials_width")
"""The roles that say more than a size's value does."""


class Meaning(NamedTuple):
    """One thing that a size is: `x`, `s`, `stride`. `which` is a loop, or one of several places in the tensor."""

    tensor: str
    which: str
    role: str


def size_wishes(values: Sequence[Size], meanings: Iterable[Meaning]) -> list[str]:
    """Names for a size with these values in a body's uses, the best first. A tensor is named only if it is the one."""
    distinct, meant = list(dict.fromkeys(values)), list(dict.fromkeys(meanings))
    spelled = list(filter(None, map(size_in_words, distinct))) if len(distinct) <= 2 else []
    is_symbol = all(value.as_symbol for value in distinct)
    by_value = ["_or_".join(spelled)] * (len(spelled) == len(distinct) and (is_symbol or len(distinct) == 1))
    is_roundabout = meant[0].role == "offset" and len(distinct[0].terms) > 1
    if len(meant) == 1 and not is_symbol and (meant[0].role in _TELLING or is_roundabout):
        return [_shared(meant), *by_value]
    return [*by_value, _shared(meant)]


def _shared(meanings: list[Meaning]) -> str:
    """The words that hold for all. A count that is a stride as well is still that count."""
    if counts := [each for each in meanings if each.role in ("count", "rows", "parts")]:
        return phrase(*counts[0])
    tensor, which, role = (column[0] if len(set(column)) == 1 else "" for column in zip(*meanings, strict=True))
    return phrase(tensor, which, role or ("offset" if all(each.tensor for each in meanings) else "size"))
