"""Tokens to a syntax tree. It goes on after a mistake, so that one run reports them all."""

from __future__ import annotations

import dataclasses
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import lark

from topsc.grammar import limits, syntax
from topsc.grammar.automaton import Automaton
from topsc.grammar.building import Builder, Word
from topsc.grammar.errors import Diagnostic, SpecError
from topsc.grammar.explaining import explain
from topsc.grammar.lexer import Token, tokenize
from topsc.grammar.source import Source, Span


def parse(source: Source) -> syntax.File:
    """The file's tree, or a SpecError with all its syntax errors."""
    problems: list[Diagnostic] = []
    file = parse_leniently(source, problems)
    if problems:
        raise SpecError(sorted(problems, key=lambda problem: problem.span.start if problem.span else 0))
    return file


def parse_leniently(source: Source, problems: list[Diagnostic]) -> syntax.File:
    """The tree of as much as can be read. Mistakes go to `problems`."""
    tokens, comments = tokenize(source, problems)
    comment_ending_at = {comment.end: comment for comment in comments}
    starts = [i for i, token in enumerate(tokens) if token.kind in ("op", "import") and i]
    items: list[syntax.Import | syntax.Op] = []
    unparsed = set()
    for start, stop in pairwise([0, *starts, len(tokens)]):
        parsed = _parse_item(tokens[start:stop], source, problems)
        if parsed is None and tokens[start].kind == "op":
            unparsed.add(tokens[start + 1].text)
        for item in parsed or ():
            if isinstance(item, syntax.Op):
                _limit_depth(item)
                item = dataclasses.replace(item, doc=_docstring(item, comment_ending_at))
            items.append(item)
    return syntax.File(source, tuple(items), tuple(comments), frozenset(unparsed))


@cache
def _automaton() -> Automaton:
    text = Path(__file__).with_name("tops.lark").read_text(encoding="utf-8")
    parser = lark.Lark(
        text,
        parser="lalr",
        lexer="basic",
        start="file",
        transformer=Builder(),
        keep_all_tokens=True,
        maybe_placeholders=False,
    )
    return Automaton(parser)


def _feed(tokens: list[Token], source: Source) -> tuple[Any, ...] | int:
    """The items that the tokens make, or the place of the first token that does not fit."""
    words = (Word(kind, text, Span(source, start, end)) for kind, text, start, end in tokens)
    return _automaton().run(words, Word("$END", "", Span(source, len(source.text), len(source.text))))


def _parse_item(tokens: list[Token], source: Source, problems: list[Diagnostic]) -> tuple[Any, ...] | None:
    """One op or import. A bad statement is reported and blanked out, and the search goes on from there."""
    done: list[Token] = []
    while isinstance(outcome := _feed(tokens, source), int):
        kinds = [token.kind for token in tokens]
        opening = kinds.index("{") if "{" in kinds and kinds[0] == "op" else len(kinds)
        braces = [kind for kind in kinds[opening:outcome] if kind in ("{", "}")]
        in_body = opening < outcome < len(kinds) and braces[-1] == "{"
        start, stop = 0, opening
        if in_body:
            start = next(i + 1 for i in range(outcome - 1, -1, -1) if kinds[i] in ("END", "{"))
            stop = next((i for i in range(outcome, len(kinds)) if kinds[i] == "END"), len(kinds))
        elif outcome > opening:
            start, stop = opening, len(kinds)
        if "BROKEN" not in kinds[start:stop] or outcome > opening == start:
            problems.append(explain(tokens, start, outcome, in_body, source))
            if len(problems) >= limits.ERRORS:
                raise SpecError(problems)
        if not in_body or stop == len(kinds) or "{" in kinds[start:stop]:
            return None
        done += tokens[opening + 1 if done else 0 : start] + _blanked(tokens[start:stop])
        tokens = tokens[: opening + 1] + tokens[stop:]
    if done:
        outcome = _feed(done + tokens[opening + 1 :], source)
    return None if isinstance(outcome, int) else outcome


def _blanked(statement: list[Token]) -> list[Token]:
    """A statement that parses and assigns the same names, so that their uses are not reported too."""
    first, kinds = statement[0], [token.kind for token in statement]
    broken = first._replace(kind="BROKEN")
    if "return" in kinds:
        return [first._replace(kind="return"), broken]
    left = statement[: kinds.index("=") if "=" in kinds and kinds[:2] != ["NAME", "["] else 0]
    names = [token for token in left if token.kind == "NAME"]
    if not names:
        return [first._replace(kind="require"), broken]
    targets = [token for name in names for token in (name, name._replace(kind=","))]
    return [*targets, first._replace(kind="="), broken]


def _docstring(op: syntax.Op, comment_ending_at: dict[int, Span]) -> str:
    """The comments that have the lines directly above the op to themselves."""
    text, lines = op.span.source.text, []
    line_start = text.rfind("\n", 0, op.span.start) + 1
    if text[line_start : op.span.start].strip():
        return ""
    while comment := comment_ending_at.get(line_start - 1):
        line_start = text.rfind("\n", 0, comment.start) + 1
        if text[line_start : comment.start].strip():
            break
        lines.append(comment.text[1:].replace("\xa0", " ").removeprefix(" ").rstrip())
    return "\n".join(reversed(lines))


def _limit_depth(op: syntax.Op) -> None:
    roots = [op.result, *(s.value for s in op.statements), *(e for p in op.parameters for e in (p.type, p.default))]
    # A tree is never deeper than its text is long.
    level = [root for root in roots if root and root.span.end - root.span.start > limits.DEPTH]
    for _ in range(limits.DEPTH):
        level = [child for node in level if type(node) is not syntax.Name for child in node.children()]
    if level:
        message = f"the expression is nested deeper than the limit of {limits.DEPTH}"
        raise SpecError(Diagnostic(message, level[0].span, "give the inner parts names"))
