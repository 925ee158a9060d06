"""Breaks the long statements of generated Python, or of a spec, into lines."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

WIDTH = 120
INDENT = "    "

_RANKS = {", ": 0, " or ": 1, " and ": 1, " | ": 2, " & ": 2, " + ": 3, " - ": 3, " * ": 4}
"""Where a line may be broken, the loosest first."""
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|#.*|[][(){}]|, | (?:and|or|[-+*&|]) ')
_HEAD = re.compile(r"(\w+ [-+*]?= |(?:el)?if |return )(.*?)(:?)")


@dataclass
class _Span:
    """The inside of a bracket, or a whole line. `cuts` has the places directly in it where it can break, by rank."""

    start: int
    end: int
    depth: int
    cuts: dict[int, list[int]] = field(default_factory=dict)


def laid_out(lines: Iterable[str]) -> list[str]:
    """The lines with each long statement folded, and comments and docstrings as they are."""
    result: list[str] = []
    in_docstring = False
    for line in lines:
        is_comment = not in_docstring and line.lstrip().startswith("#")
        result += [line] if in_docstring or is_comment or '"""' in line else _folded(line, enclosed=False)
        if not is_comment:
            in_docstring ^= line.count('"""') % 2 == 1
    return result


def _folded(line: str, enclosed: bool) -> list[str]:
    """A line that is `enclosed` in brackets may break anywhere."""
    if len(line) <= WIDTH:
        return [line]
    text = line.lstrip()
    margin = line[: len(line) - len(text)]
    whole, *brackets = _spans(text)
    if whole.cuts and enclosed:
        return _rows(text, whole, margin)
    if whole.cuts and (head := _HEAD.fullmatch(text)):
        return [f"{margin}{head[1]}(", *_folded(margin + INDENT + head[2], enclosed=True), f"{margin}){head[3]}"]
    if not (breakable := [span for span in brackets if span.cuts and not _is_subscript(text, span)]):
        return [line]
    span = min(breakable, key=lambda span: (span.depth, span.start - span.end))
    return [margin + text[: span.start], *_rows(text, span, margin + INDENT), margin + text[span.end :]]


def _rows(text: str, span: _Span, margin: str) -> list[str]:
    """A comma ends its row, and an operator starts the next."""
    rank = min(span.cuts)
    is_list = rank == _RANKS[", "]
    edges = [span.start, *(cut + is_list for cut in span.cuts[rank]), span.end]
    items = [text[low:high].strip() for low, high in pairwise(edges)]
    if is_list and span.depth and not items[-1].endswith(","):
        items[-1] += ","
    return [part for row in _packed(items, WIDTH - len(margin)) for part in _folded(margin + row, enclosed=True)]


def _packed(items: Sequence[str], width: int) -> list[str]:
    rows = [items[0]]
    for item in items[1:]:
        if len(rows[-1]) + 1 + len(item) > width:
            rows.append(item)
        else:
            rows[-1] += f" {item}"
    return rows


def _spans(text: str) -> list[_Span]:
    """The whole line, and then each bracket."""
    spans = [_Span(0, len(text), 0)]
    opened = spans[:]
    for token in _TOKEN.finditer(text):
        if token[0] in ("(", "[", "{"):
            spans.append(_Span(token.end(), len(text), len(opened)))
            opened.append(spans[-1])
        elif token[0] in (")", "]", "}") and len(opened) > 1:
            opened.pop().end = token.start()
        elif token[0] in _RANKS:
            opened[-1].cuts.setdefault(_RANKS[token[0]], []).append(token.start())
    return spans


def _is_subscript(text: str, span: _Span) -> bool:
    return span.start > 1 and re.fullmatch(r"[\w)\]]\[", text[span.start - 2 : span.start]) is not None
