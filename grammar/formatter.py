"""Formats a spec. It sets spaces, indents and blank lines, and breaks long lines; tokens and comments stay.

A line break inside brackets is the author's choice, and is kept.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import pairwise

from topsc.grammar import syntax
from topsc.grammar.lexer import CONSTANTS, Token, tokenize
from topsc.grammar.parser import parse
from topsc.grammar.source import Source

WIDTH = 120
_INDENT = 4
_OPENERS, _CLOSERS = ("(", "["), (")", "]")
_ENDS_VALUE = frozenset(["NAME", "NUMBER", "STRING", "...", "backward", *_CLOSERS, *CONSTANTS])


@dataclass
class _Word:
    """A token or a comment. `spaced` and `breaks` say what goes before it; `depth` counts the brackets around it."""

    kind: str
    text: str
    spaced: bool
    breaks: bool
    depth: int


@dataclass
class _Unit:
    """An import, an op's header, a statement, a closing brace, or a comment on a line of its own."""

    indent: int
    after_blank: bool
    words: list[_Word] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.words[0].kind


def format_source(source: Source) -> str:
    """The formatted text, or a SpecError with the syntax errors. Names and shapes are not checked."""
    ops = {item.span.start: item for item in parse(source).items if isinstance(item, syntax.Op)}
    units = _Reader(source, ops).units()
    lines: list[str] = []
    for place, unit in enumerate(units):
        if place and _wants_blank(units, place):
            lines.append("")
        lines += _lines(unit)
    return "".join(line + "\n" for line in lines)


def _wants_blank(units: list[_Unit], place: int) -> bool:
    above, unit = units[place - 1], units[place]
    if unit.kind in ("}", "backward") or any(word.kind == "{" for word in above.words):
        return False
    if above.kind == "import":
        following = next((units[i].kind for i in range(place, len(units)) if units[i].kind != "comment"), None)
        return unit.after_blank or following == "op"
    return unit.after_blank or above.kind == "}"


class _Reader:
    """Sorts tokens and comments into units, and decides the space before each."""

    def __init__(self, source: Source, ops: dict[int, syntax.Op]) -> None:
        self.source, self.ops = source, ops
        self.depth = 0
        self.in_header = self.in_body = False
        self.sizes: set[str] = set()
        self.before: Token | None = None
        self.hugs_next = False

    def units(self) -> list[_Unit]:
        tokens, comments = tokenize(self.source, [])
        everything = [*tokens, *(Token("comment", span.text.rstrip(), span.start, span.end) for span in comments)]
        following = {token.start: after for token, after in pairwise(tokens)}
        units: list[_Unit] = []
        is_open, end = False, 0
        for token in sorted(everything, key=lambda token: token.start):
            if token.kind == "END":
                is_open = False
                continue
            gap, end = self.source.text[end : token.start], token.end
            trails = token.kind == "comment" and bool(units) and "\n" not in gap
            if token.kind == "}":
                self.in_body = False
            is_joined = token.kind == "backward" and units[-1].words[-1].kind == "}"
            if not is_open and not trails and not is_joined:
                units.append(_Unit(_INDENT * self.in_body, gap.count("\n") > 1))
            if token.kind == "op":
                _part_from_other_comments(units, self.ops[token.start].doc)
            words = units[-1].words
            breaks = bool(words) and (
                words[-1].kind == "comment" or ("\n" in gap and token.kind not in ("{", "backward"))
            )
            if token.kind == "comment":
                words.append(_Word("comment", token.text, True, breaks, self.depth))
                continue
            if not is_open:
                self.before = None
            words.append(self._word(token, following.get(token.start), breaks))
            is_open = token.kind not in ("{", "}") and not (token.kind == "STRING" and words[0].kind == "import")
        return units

    def _word(self, token: Token, after: Token | None, breaks: bool) -> _Word:
        if token.kind == "op":
            self.in_header, self.sizes = True, _sizes(self.ops[token.start])
        elif token.kind == "{":
            self.in_header, self.in_body = False, True
        self.depth -= token.kind in _CLOSERS
        left, right = self._hugs(token, after)
        if self.before and self.before.kind == ",":
            left = token.kind in _CLOSERS
        text = token.text if " " in token.kind else self.source.text[token.start : token.end]
        word = _Word(token.kind, text, not (left or self.hugs_next), breaks, self.depth)
        self.depth += token.kind in _OPENERS
        self.before, self.hugs_next = token, right
        return word

    def _hugs(self, token: Token, after: Token | None) -> tuple[bool, bool]:
        """Whether it touches the token before it, and the one after."""
        before = self.before.kind if self.before else None
        declares = self.in_header and self.depth == 1
        match token.kind:
            case "(" | "[":
                return before in _ENDS_VALUE, True
            case ")" | "]" | ",":
                return True, False
            case ".":
                return before not in ("NUMBER", "..."), True
            case ":":
                return True, not declares
            case "=":
                return (self.depth > 0 and not declares,) * 2
            case "-" | "+" | "~" if before not in _ENDS_VALUE:
                return False, True
            case "|":
                return self.in_header, self.in_header
            case "*" if self.before and self.before.text.isdigit() and after and after.text in self.sizes:
                return True, True
        return False, False


def _part_from_other_comments(units: list[_Unit], doc: str) -> None:
    """A comment that only a `;` parts from the last unit, an op, must not become its docstring."""
    first = len(units) - 1 - len(doc.split("\n")) * bool(doc)
    if first and units[first - 1].kind == "comment":
        units[first].after_blank = True


def _sizes(op: syntax.Op) -> set[str]:
    """The names that a whole number multiplies with no space, as in `2*H`."""
    names = {p.name for p in op.parameters if isinstance(p.type, syntax.Name) and p.type.name == "int"}
    types = [p.type for p in op.parameters if not isinstance(p.type, syntax.Name)]
    return names | {node.name for type in types for node in type.walk() if isinstance(node, syntax.Name)}


def _lines(unit: _Unit) -> list[str]:
    """A line inside brackets is one step in from the line that opened them, and a closing bracket is level with it."""
    words, lines = unit.words, []
    opened: list[int] = []
    start = 0
    while start < len(words):
        first = words[start]
        indent = opened[-1] if opened else unit.indent
        indent += _INDENT * (start > 0 and first.kind not in (*_CLOSERS, "{"))
        stop = _line_end(words, start, indent)
        text = first.text
        for word in words[start + 1 : stop]:
            text += ("  " if word.kind == "comment" else " " * word.spaced) + word.text
        for word in words[start:stop]:
            if word.kind in _OPENERS:
                opened.append(indent)
            elif word.kind in _CLOSERS:
                opened.pop()
        lines.append(" " * indent + text)
        start = stop
    return lines


def _line_end(words: list[_Word], start: int, indent: int) -> int:
    """Where the author ended the line. One that is too long ends before `->`, or after an outermost comma."""
    width, best = indent + len(words[start].text), None
    for place in range(start + 1, len(words)):
        word = words[place]
        if word.breaks:
            return place
        if word.kind == "comment":
            continue
        may_break = word.kind == "->" or (word.depth > 0 and words[place - 1].kind == "," and word.spaced)
        if may_break and (best is None or word.depth <= words[best].depth):
            best = place
        width += word.spaced + len(word.text)
        if width > WIDTH and best is not None:
            return best
    return len(words)
