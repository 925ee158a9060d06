"""Draws a run's results: a panel for each thing measured, and a row for each workload."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from topsc.bench import tables
from topsc.bench.workload import Record

_STYLES = {
    "topsc": ("#0b6fb8", "o"),
    "eager": ("#8a8a8a", "x"),
    "torch.compile": ("#e07b00", "+"),
    "Liger": ("#2e9147", "d"),
    "wrapper": ("#a04fb5", "|"),
}


def panels(results: Record) -> dict[str, list[dict[str, float | None]]]:
    """By title: each workload's figure for each contender."""
    records = results["workloads"].values()
    found = {
        "bytes over the floor (a count)": [
            {name: tables.over_floor(r, name) for name in r.get("counts", ())} for r in records
        ],
        "launches (a count)": [{name: sum(c["launches"]) for name, c in r.get("counts", {}).items()} for r in records],
        "milliseconds to source": [{name: 1e3 * s for name, s in r.get("compile", {}).items()} for r in records],
        "host microseconds": [
            {name: 1e6 * s for name, s in r.get("host", {}).get("inference", {}).items()} for r in records
        ],
        "share of copy bandwidth": [
            {name: tables.share_of_copy(r, name, results) for name in r.get("gpu", ())} for r in records
        ],
        "decode microseconds": [
            {name: 1e6 * t["plain"] for name, t in r.get("decode", {}).items() if "plain" in t} for r in records
        ],
    }
    return {title: rows for title, rows in found.items() if any(rows)}


def draw(results: Record, path: Path) -> None:
    names, shown = list(results["workloads"]), panels(results)
    if not shown:
        return
    figure = Figure(figsize=(2 + 3.2 * len(shown), 1.6 + 0.25 * len(names)), layout="constrained")
    (row,) = figure.subplots(1, len(shown), sharey=True, squeeze=False)
    legend = {}
    for axes, (title, rows) in zip(row, shown.items(), strict=True):
        for contender, (colour, marker) in _STYLES.items():
            if points := [(each[contender], place) for place, each in enumerate(rows) if each.get(contender)]:
                legend[contender] = axes.scatter(*zip(*points, strict=True), color=colour, marker=marker, zorder=2)
        axes.set(title=title, xscale="log")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="x", labelsize=8, labelrotation=45)
        axes.grid(color="#e6e6e6")
    row[0].set_yticks(range(len(names)), names)
    row[0].set_ylim(len(names) - 0.5, -0.5)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend))
    figure.suptitle(results["machine"]["gpu"] or "No GPU: counts and host times only")
    figure.savefig(path, dpi=120)
