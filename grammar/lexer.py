"""Text to tokens: which words are keywords here, and which line ends finish a statement."""

from __future__ import annotations

import re
import unicodedata
from typing import NamedTuple

from topsc.grammar import limits
from topsc.grammar.errors import Diagnostic, SpecError
from topsc.grammar.source import Source, Span

KEYWORDS = frozenset({"return", "if", "else", "for", "in", "and", "or", "not", "is"})
TWO_WORD_OPERATORS = frozenset({"is not", "not in"})
CONSTANTS = {"true": True, "false": False, "True": True, "False": False, "None": None}

_DIGITS = r"[0-9](?:_?[0-9])*"
_TOKEN = re.compile(
    rf"""[^\S\n]*+(?:
      (?P<NUMBER>0[xX](?:_?[0-9a-fA-F])+|0[bB](?:_?[01])+
        |(?:{_DIGITS}(?:\.(?!\.\.)(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?)
    | (?P<NAME>[^\W\d][\w\u0300-\u036f]*)
    | (?P<AUGMENT>(?:\*\*|//|<<|>>|[-+*/%&|^])=)
    | (?P<mark>\.\.\.|->|\*\*|//|<<|>>|[<>=!]=|[-+*/%&|^~<>=()\[\]{{}},:.;\n])
    | (?P<STRING>"[^"\n]*"|'[^'\n]*')
    | (?P<comment>\#[^\n]*)
    | (?P<BROKEN>.)
    | $)""",
    re.VERBOSE,
)
_CLOSERS = {"(": ")", "[": "]"}
_CHARACTER_HINTS = {
    "\u201c\u201d\u201e\u2018\u2019\u00ab\u00bb`": 'write plain quotes: "',
    "\u2212\u2010\u2011\u2012\u2013\u2014": "write a plain minus: -",
    "\u00d7\u00b7\u2217": "write * to multiply",
    "\u2026": "write three dots: ...",
    "\u2192": "write ->",
    "\u2264\u2265\u2260": "write <=, >= or !=",
    "@": "matrix products are left to PyTorch; pass the product in as an argument",
    "!": "write `not` for a flag, or ~ for a bool tensor",
    "\\": "to continue a statement on the next line, put it in parentheses",
    "?": "write `a if flag else b`, or where(mask, a, b)",
}


class Token(NamedTuple):
    """`kind` is NAME, NUMBER, STRING, AUGMENT, END or BROKEN, or else the keyword or mark itself."""

    kind: str
    text: str
    start: int
    end: int


def tokenize(source: Source, problems: list[Diagnostic]) -> tuple[list[Token], list[Span]]:
    """The tokens and the comments. Each mistake goes to `problems`, and leaves a BROKEN token."""
    tokens, comments = _scan(source, problems)
    return _with_structure(tokens, source, problems), comments


def _scan(source: Source, problems: list[Diagnostic]) -> tuple[list[Token], list[Span]]:
    tokens: list[Token] = []
    comments: list[Span] = []
    depth, reported_until = 0, -1
    for match in _TOKEN.finditer(source.text):
        kind = match.lastgroup
        if kind is None:
            continue
        text, (start, end) = match[kind], match.span(kind)
        if len(tokens) >= limits.TOKENS:
            message = f"the file is longer than the limit of {limits.TOKENS:,} names, numbers and marks"
            raise SpecError(Diagnostic(message, Span(source, start, end), "move some ops to another file"))
        if kind == "comment":
            comments.append(Span(source, start, end))
            continue
        if kind == "mark":
            kind = text
            depth = depth + 1 if text in "([" else max(depth - 1, 0) if text in ")]" else 0 if text in "{}" else depth
            if depth > limits.BRACKETS:
                message = f"brackets are nested deeper than the limit of {limits.BRACKETS}"
                raise SpecError(Diagnostic(message, Span(source, start, end), "give the inner parts names"))
        elif kind == "NAME" and not text.isascii():
            if text.isidentifier():
                text = unicodedata.normalize("NFKC", text)  # as Python does, so that keyword arguments match
            else:
                start += next(i for i, c in enumerate(text) if not ("a" * bool(i) + c).isidentifier())
                kind = "BROKEN"
        if kind == "NAME" and (text in KEYWORDS or text in CONSTANTS):
            kind = text
            if tokens and (pair := f"{tokens[-1].kind} {text}") in TWO_WORD_OPERATORS:
                kind, text, start = pair, pair, tokens.pop().start
        elif kind == "BROKEN" and start > reported_until:
            problems.append(_bad_character(Span(source, start, start + 1)))
            if len(problems) >= limits.ERRORS:
                raise SpecError(problems)
            reported_until = source.text.find("\n", start) % (len(source.text) + 1)
        tokens.append(Token(kind, text, start, end))
    return tokens, comments


def _bad_character(span: Span) -> Diagnostic:
    character = span.text
    if character in "\"'":
        return Diagnostic("this string is never closed", span, f"end it with {character} on the same line")
    hint = next((hint for characters, hint in _CHARACTER_HINTS.items() if character in characters), None)
    name = f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()
    return Diagnostic(f"unexpected character {character!r} ({name})", span, hint)


def _with_structure(raw: list[Token], source: Source, problems: list[Diagnostic]) -> list[Token]:
    """Finds the ends of statements, and the places where a word such as `op` or `mut` is a keyword and no name."""
    raw = [*raw, *[Token("eof", "", len(source.text), len(source.text))] * 3]
    tokens: list[Token] = []
    opened: list[tuple[int, int]] = []  # each open bracket's place in `raw` and in `tokens`
    in_body, position = False, 0
    while True:
        token = raw[position]
        kind = token.kind
        if kind == "NAME" and token.text in ("op", "import", "require"):
            kind = _soft_keyword(raw, position, in_body and not opened and tokens[-1].kind in ("END", "{"))
            token = token._replace(kind=kind)
        elif kind == "NAME" and not in_body and _is_header_keyword(raw, position, tokens):
            token = token._replace(kind=token.text)
        if opened and kind in ("{", "}", "return", "op", "eof"):
            (at, kept), inner = opened[0], raw[opened[-1][0]]
            hint = f"add the missing {_CLOSERS[inner.kind]!r}"
            problems.append(Diagnostic(f"{inner.text!r} is never closed", Span(source, inner.start, inner.end), hint))
            if len(problems) >= limits.ERRORS:
                raise SpecError(problems)
            tokens[kept:] = [raw[at]._replace(kind="BROKEN")]
            opened.clear()
            if in_body:
                position = _next_statement(raw, at, position)
                tokens.append(raw[position]._replace(kind="END"))
            continue
        position += 1
        if kind == "eof":
            return tokens
        if kind in _CLOSERS:
            opened.append((position - 1, len(tokens)))
        elif kind in (")", "]") and opened:
            opener = raw[opened.pop()[0]]
            if _CLOSERS[opener.kind] != kind:
                hint = f"close it with {_CLOSERS[opener.kind]!r}"
                message = f"{opener.text!r} is never closed: the next closing bracket is {kind!r}"
                problems.append(Diagnostic(message, Span(source, opener.start, opener.end), hint))
                token = token._replace(kind="BROKEN")
                _forget_brackets_on_line(raw, position, opened)
        elif kind == "\n" and (opened or not in_body):
            continue
        elif kind in ("\n", ";"):
            token = token._replace(kind="END")
        elif kind in ("{", "}", "op"):
            in_body = kind == "{"
            if kind == "}":
                tokens.append(token._replace(kind="END"))
        tokens.append(token)


def _next_statement(raw: list[Token], start: int, stop: int) -> int:
    """Where to go on after a bracket that is never closed: the first line that looks like an assignment."""
    for position in range(start, stop):
        if raw[position].kind == "\n" and raw[position - 1].kind not in (",", "(", "["):
            after = position + 1
            while raw[after].kind in ("NAME", ","):
                after += 1
            if raw[after].kind in ("=", "AUGMENT"):
                return position
    return stop


def _forget_brackets_on_line(raw: list[Token], position: int, opened: list[tuple[int, int]]) -> None:
    """After one wrong bracket, keeps open only as many as the rest of the line closes, so it is reported once."""
    closes = 0
    while raw[position].kind not in ("\n", "eof", "{", "}"):
        closes += (raw[position].kind in (")", "]")) - (raw[position].kind in _CLOSERS)
        position += 1
    del opened[max(closes, 0) :]


def _is_header_keyword(raw: list[Token], position: int, before: list[Token]) -> bool:
    word, previous = raw[position].text, before[-1].kind if before else None
    if word == "mut":
        following = (raw[at].kind for at in range(position + 1, len(raw)))
        return previous in ("(", ",") and next(kind for kind in following if kind != "\n") == "NAME"
    return word == "backward" and previous == "}"


def _soft_keyword(raw: list[Token], position: int, starts_statement: bool) -> str:
    word, following = raw[position].text, raw[position + 1].kind
    if word == "op":
        is_keyword = following == "NAME"
    elif word == "import":
        is_keyword = following in ("STRING", "NAME", "BROKEN")
    else:
        is_keyword = starts_statement and following not in ("=", ",")
    return word if is_keyword else "NAME"
