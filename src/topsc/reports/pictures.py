"""The page's two pictures, as markup: regions with the links between them, and bars of bytes."""

from __future__ import annotations

from html import escape
from itertools import accumulate

import numpy as np

from topsc.reports.dependence import Marks
from topsc.reports.figures import counted, in_bytes
from topsc.reports.regions import Divided, Flow
from topsc.reports.report import Report

_COLOURS, _GREYS = 10, 3
_WIDTH, _COLUMN = 760, 270
_TITLE, _STRIP, _GRID, _ROW, _GAP = 20, 20, 60, 18, 16
_RUNS = (12, 32)  # the most rows and columns of cells that a tensor is drawn with
_GAP_MARK = -1
_LONGEST_LABEL = 36


def bars(report: Report) -> str:
    passes = report.passes()
    most = max(1, *(max(each.bytes_moved, each.floor_bytes, each.eager_bytes) for each in passes.values()))
    rows = []
    for name, each in passes.items():
        rows.append(f"<h4>{name}</h4>")
        for label, count, launches in (
            ("floor", each.floor_bytes, None),
            ("topsc", each.bytes_moved, len(each.launches)),
            ("eager", each.eager_bytes, each.eager_launches),
        ):
            text = in_bytes(count) + ("" if launches is None else f", {counted(launches, 'launch')}")
            bar = f'<span class="bar {label}" style="width:{100 * count / most:.2f}%"></span>'
            rows.append(f'<span>{label}</span><span class="track">{bar}</span><span class="amount">{text}</span>')
    return f'<div class="bars">{"".join(rows)}</div>'


def regions(flow: Flow) -> str:
    """A result region that is made of one input region has its colour, and one that mixes several is grey."""
    count = sum(len(tensor.regions) for tensor in flow.inputs)
    used = {source: colour for colour, source in enumerate(dict.fromkeys(source for source, _ in flow.links))}
    left = [f"c{used[region] % _COLOURS}" if region in used else "unused" for region in range(count)]
    right, mixed = [], 0
    for region in range(sum(len(tensor.regions) for tensor in flow.results)):
        sources = [source for source, target in flow.links if target == region]
        right.append(left[sources[0]] if len(sources) == 1 else f"m{mixed % _GREYS}" if sources else "unused")
        mixed += len(sources) > 1

    height = max(_height(flow.inputs), _height(flow.results))
    inputs, starts = _side(flow.inputs, "i", left, 0, height)
    results, ends = _side(flow.results, "r", right, _WIDTH - _COLUMN, height)
    middle = _WIDTH / 2
    links = [
        f'<path class="link {left[source]}{" reduced" * ((source, target) in flow.reduced)}" '
        f'data-from="i{source}" data-to="r{target}" '
        f'd="M{_COLUMN} {starts[source]}C{middle} {starts[source]} {middle} {ends[target]} '
        f'{_WIDTH - _COLUMN} {ends[target]}"/>'
        for source, target in flow.links
    ]
    label = "Regions of the inputs, linked to the regions of the results that are made from them"
    head = f'<svg class="regions" viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{label}">'
    legend = ["A grey region mixes several."] * bool(mixed)
    legend += ["A dashed link goes only by way of a reduction."] * bool(flow.reduced)
    return "".join([head, *links, *inputs, *results, f'</svg><p class="aside">{" ".join(legend)}</p>'])


def _is_grid(tensor: Divided) -> bool:
    return sum(extent > 1 for extent in tensor.cells.shape) > 1


def _height(tensors: tuple[Divided, ...]) -> int:
    return sum(_TITLE + (_GRID if _is_grid(t) else _STRIP) + _ROW * len(t.regions) + _GAP for t in tensors)


def _side(
    tensors: tuple[Divided, ...], prefix: str, colours: list[str], x: int, height: int
) -> tuple[list[str], list[int]]:
    """The markup of a column of tensors, and the height at which each region's links meet it."""
    marks: list[str] = []
    anchors: list[int] = []
    y = (height - _height(tensors)) // 2
    for tensor in tensors:
        first, tall = len(anchors), _GRID if _is_grid(tensor) else _STRIP
        marks.append(_label(x, y + 14, f"{tensor.name}: {tensor.type}", 'class="tensor"'))
        cells = _cells(tensor, x, y + _TITLE, tall)
        marks += cells.get(_GAP_MARK, ())
        y += _TITLE + tall
        for number, name in enumerate(tensor.regions):
            colour, anchor = colours[first + number], y + _ROW // 2 + 3
            anchors.append(anchor)
            name += "" if colour != "unused" else " (not read)" if prefix == "i" else " (constant)"
            dot, text_x, align = (
                (x + _COLUMN - 5, x + _COLUMN - 15, "end") if prefix == "i" else (x + 5, x + 15, "start")
            )
            marks += [
                f'<g class="region {colour}" data-region="{prefix}{first + number}" tabindex="0">',
                *cells.get(number, ()),
                f'<circle cx="{dot}" cy="{anchor}" r="5"/>',
                _label(text_x, anchor + 4, name, f'text-anchor="{align}"'),
                "</g>",
            ]
            y += _ROW
        y += _GAP
    return marks, anchors


def _label(x: int, y: int, text: str, attributes: str) -> str:
    shown = text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}\u2026"
    return f'<text x="{x}" y="{y}" {attributes}><title>{escape(text)}</title>{escape(shown)}</text>'


def _cells(tensor: Divided, x: int, y: int, height: int) -> dict[int, list[str]]:
    """Each region's rectangles. The last axis that is cut runs across, and the others down."""
    across = next((extent for extent in reversed(tensor.cells.shape) if extent > 1), 1)
    grid = tensor.cells.reshape(-1, across)
    rectangles: dict[int, list[str]] = {}
    columns = _runs(grid.T, _RUNS[1], _COLUMN)
    for row, top, tall in _runs(grid, _RUNS[0], height):
        for column, left, wide in columns:
            if _GAP_MARK in (row, column):
                continue
            rectangle = f'<rect x="{x + left:.1f}" y="{y + top:.1f}" width="{wide:.1f}" height="{tall:.1f}"/>'
            rectangles.setdefault(int(grid[row, column]), []).append(rectangle)
    for column, left, wide in columns:
        if column == _GAP_MARK:
            place = f'x="{x + left + wide / 2:.1f}" y="{y + height / 2 + 1}"'
            rectangles[_GAP_MARK] = [f'<text {place} text-anchor="middle">\u2026</text>']
    return rectangles


def _runs(grid: Marks, most: int, length: int) -> list[tuple[int, float, float]]:
    """The first row, the position and the size of each run of equal rows. A gap stands for the middle of many."""
    starts = [0, *(np.flatnonzero((grid[1:] != grid[:-1]).any(1)) + 1).tolist()]
    runs = [(start, stop - start) for start, stop in zip(starts, [*starts[1:], len(grid)], strict=True)]
    if len(runs) > most:
        head, tail = runs[: most // 2], runs[-most // 2 :]
        runs = [*head, (_GAP_MARK, sum(count for _, count in head + tail) // 10), *tail]
    least = sum(count for _, count in runs) / (40 if len(runs) <= most else 2 * most)  # so that one column shows
    sizes = [max(count, least) for _, count in runs]
    scale = length / sum(sizes)
    places = zip(runs, accumulate([0.0, *sizes]), sizes, strict=False)
    return [(start, at * scale, size * scale) for (start, _), at, size in places]
