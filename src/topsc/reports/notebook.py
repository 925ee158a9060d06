"""Ops and inspections as HTML, for a notebook."""

from __future__ import annotations

import os
from html import escape
from typing import TYPE_CHECKING

from topsc.dsl.check.spec import Spec
from topsc.grammar.errors import printable
from topsc.reports import page, report
from topsc.reports.highlighting import lexer_for

if TYPE_CHECKING:
    from topsc.reports.inspection import Inspection

# A notebook's theme is unknown, so these can be read on white and on black.
_COLOURS = {
    "comment": "#7d8793",
    "string": "#2e9160",
    "number": "#3f83d8",
    "keyword": "#d2504f",
    "type": "#bd7226",
    "function": "#9373d6",
}


def of_op(spec: Spec) -> str:
    """Its docstring and source, and the conditions on its sizes."""
    lines = [*(f"# {line}" for line in spec.doc.splitlines()), spec.span.text.expandtabs(4)]
    lines += [f"# needs {condition}" for condition in spec.conditions]
    parts = []
    for token, value in lexer_for("tops").get_tokens(printable("\n".join(lines))):
        colour = _COLOURS.get(page.kind_of(token) or "")
        parts.append(f'<span style="color:{colour}">{escape(value)}</span>' if colour else escape(value))
    return f"<pre>{''.join(parts).rstrip()}</pre>"


def of_inspection(found: Inspection) -> str:
    """The page of `topsc explain`, in a frame that keeps its styles and script to itself. Nothing is compiled."""
    spec, values = found.spec, found.forward_pass.values
    tensors = [f"{x.name}: {x.dtype}{[extent.evaluate(values) for extent in x.shape]}" for x in found.written.inputs]
    gathered = report.gather(f"{spec.name}({', '.join(tensors)})", found, compiled=False)
    html = page.render(os.path.basename(spec.span.source.name), [page.Subject(gathered, found)])
    style = "width:100%;height:720px;border:1px solid #8884;border-radius:6px"
    return f'<iframe title="topsc" sandbox="allow-scripts" style="{style}" srcdoc="{escape(html)}"></iframe>'
