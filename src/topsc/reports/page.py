"""Writes reports as one HTML page that fetches nothing. All text from a spec is escaped."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pygments.token import Comment, Keyword, Name, Number, Operator, String

from topsc.dsl.check.spec import Spec
from topsc.grammar import syntax
from topsc.grammar.errors import printable
from topsc.reports import pictures, regions, text
from topsc.reports.figures import counted
from topsc.reports.highlighting import lexer_for
from topsc.reports.report import LaunchReport, Report

if TYPE_CHECKING:
    from topsc.reports.inspection import Inspection

MARK = '<meta name="generator" content="topsc">'
_CLASSES = [
    (Comment, "comment"),
    (String, "string"),
    (Number, "number"),
    (Keyword.Type, "type"),
    (Keyword, "keyword"),
    (Operator.Word, "keyword"),
    (Name.Function, "function"),
    (Name.Decorator, "function"),
]

SpecLines = dict[tuple[str, int], int]
"""A number for each line of a spec, by file and line, that kernel lines come from. Those of a statement share one."""


@dataclass(frozen=True)
class Subject:
    """A report, with the inspection that has the spec and the graph to show beside it."""

    report: Report
    found: Inspection


def render(title: str, subjects: Sequence[Subject]) -> str:
    style, script = (Path(__file__).with_name(f"page.{kind}").read_text(encoding="utf-8") for kind in ("css", "js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{digest}'"
    links = [f'<a href="#op{number}">{_text(subject.report.op)}</a>' for number, subject in enumerate(subjects)]
    return "\n".join(
        [
            "<!doctype html>",
            f'<html lang="en"><head><meta charset="utf-8">{MARK}',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            f'<title>{_text(title)} - topsc</title><link rel="icon" href="data:,">',
            f"<style>\n{style}</style></head><body>",
            f"<header><h1>{_text(title)}</h1><nav>{' '.join(links) * (len(links) > 1)}</nav></header><main>",
            *(_section(number, subject) for number, subject in enumerate(subjects)),
            f"</main><footer>{text.COUNTS}</footer>",
            f"<script>{script}</script></body></html>\n",
        ]
    )


def kind_of(token: Any) -> str | None:
    """Which colour a Pygments token takes."""
    return next((name for family, name in _CLASSES if token in family), None)


def _text(words: str) -> str:
    return escape(printable(words))


def _section(number: int, subject: Subject) -> str:
    report = subject.report
    flow = regions.flow(subject.found.written, subject.found.forward_pass.values)
    picture = pictures.regions(flow) if flow else '<p class="aside">This call has too many regions to draw.</p>'
    statements: SpecLines = {}
    kernels = []
    for name, each in report.passes().items():
        kernels += [f"<h3>{name}: {counted(len(each.launches), 'launch')}</h3>", _facts(text.of_pass(report, name))]
        kernels += [_launch(launch, statements) for launch in each.launches]
    return "\n".join(
        [
            f'<section id="op{number}"><h2>{_text(report.op)}</h2>',
            f'<p class="aside"><code>{_text(report.call)}</code>, for {_text(report.arch)}</p>',
            f'<div class="pictures"><div class="card"><h3>What goes where</h3>{picture}</div>',
            f'<div class="card"><h3>Bytes moved</h3>{pictures.bars(report)}</div></div>',
            '<div class="beside"><div class="spec"><h3>spec</h3>',
            _spec(subject.found.spec, statements),
            '<p class="aside">Point at a marked line to light up its counterparts. Click to keep them lit.</p></div>',
            '<div class="kernels">',
            *kernels,
            "</div></div></section>",
        ]
    )


def _facts(facts: text.Entries) -> str:
    rows = zip(facts, [("", ""), *facts], strict=False)
    items = [f"<dt>{label}</dt>" * (label != above) + f"<dd>{_text(said)}</dd>" for (label, said), (above, _) in rows]
    return f"<dl>{''.join(items)}</dl>"


def _launch(launch: LaunchReport, statements: SpecLines) -> str:
    keys = {}
    for origin in launch.lines:
        keys[origin.line] = key = statements.get((origin.file, origin.first), len(statements))
        statements.update({(origin.file, line): key for line in range(origin.first, origin.last + 1)})
    code = _code(launch.source, "python", 1, keys)
    return f'<div class="card"><h4>{_text(launch.name)}</h4>{_facts(text.of_launch(launch))}{code}</div>'


def _spec(spec: Spec, statements: SpecLines) -> str:
    """The op, and the ops that it calls."""
    blocks = []
    for op in _called(spec):
        source, last = op.span.source, op.span.line + op.span.text.count("\n")
        first = op.span.line - len(op.doc.split("\n")) * bool(op.doc)
        keys = {line: key for (file, line), key in statements.items() if file == source.name and first <= line <= last}
        lines = source.text.split("\n")[first - source.first_line : last - source.first_line + 1]
        heading = f"<h4>{_text(Path(source.name).name)}</h4>" * (source is not spec.span.source)
        blocks.append(heading + _code("\n".join(lines), "tops", first, keys, focusable=True))
    return f'<div class="card">{"".join(blocks)}</div>'


def _called(spec: Spec) -> list[syntax.Op]:
    found = [spec.definition]
    for definition in found:
        for node in (node for statement in definition.op.body for node in statement.value.walk()):
            if isinstance(node, syntax.Call) and isinstance(node.function, syntax.Name):
                callee = definition.visible.get(node.function.name)
                if callee and not callee.in_prelude and callee not in found:
                    found.append(callee)
    return [definition.op for definition in found]


def _code(source: str, language: str, first: int, keys: dict[int, int], focusable: bool = False) -> str:
    lines = [""]
    for token, value in lexer_for(language).get_tokens(printable(source.expandtabs(4)).rstrip("\n")):
        kind = kind_of(token)
        for place, part in enumerate(value.split("\n")):
            lines += [""] * (place > 0)
            lines[-1] += f'<span class="{kind}">{escape(part)}</span>' if kind and part else escape(part)
    rows = []
    for number, line in enumerate(lines[:-1], first):
        link = f' data-statement="{keys[number]}"' + ' tabindex="0"' * focusable if number in keys else ""
        rows.append(f'<div class="line" data-number="{number}"{link}><code>{line}</code></div>')
    return f'<div class="code">{"".join(rows)}</div>'
