"""Turns a run's results into tables, each with its summary, as text or as Markdown."""

from __future__ import annotations

import math
import statistics
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from topsc.bench.host import BARE, WRAPPER
from topsc.bench.workload import COMPILED, TOPSC, Record
from topsc.reports import figures

Records = Mapping[str, Record]

_LEVEL = 1.01  # bytes that are this close count as equal
_DIFFERS = 0.1  # more than rounding after every op explains
_WIDTH = 116


@dataclass(frozen=True)
class Table:
    """`part` is the part of the benchmark that it shows, and `notes` are sentences that sum it up."""

    part: str
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)

    def text(self) -> str:
        lines = [f"  {line}" for line in figures.table([self.header, *self.rows])]
        return "\n".join([textwrap.fill(self.title, _WIDTH), *lines, *self._notes("  ", "    ")])

    def markdown(self) -> str:
        rule = ["---", *["--:"] * (len(self.header) - 1)]
        lines = [f"| {' | '.join(row)} |" for row in (self.header, rule, *self.rows)]
        return "\n".join([textwrap.fill(self.title, _WIDTH), "", *lines, "", *self._notes("- ", "  ")]).strip()

    def _notes(self, first: str, rest: str) -> list[str]:
        return [textwrap.fill(note, _WIDTH, initial_indent=first, subsequent_indent=rest) for note in self.notes]


def tables(results: Record) -> Iterator[Table]:
    makers: dict[str, Callable[[Records, Record], Table]] = {
        "counts": _counts,
        "compile": _compile,
        "variants": _variants,
        "host": _host,
        "tuning": _tuning,
        "gpu": _gpu,
        "decode": _decode,
    }
    for part, make in makers.items():
        needed = "floor" if part == "counts" else part  # a peer may be counted where topsc's counts failed
        records = {name: record for name, record in results["workloads"].items() if needed in record}
        if records := {name: record for name, record in records.items() if record.get(part)}:
            yield make(records, results)


def text(results: Record) -> str:
    absent = (
        [] if results["machine"]["gpu"] else ["There is no GPU here: these are counts and host times, not GPU times."]
    )
    return "\n\n".join([*(table.text() for table in tables(results)), *absent])


def over_floor(record: Record, contender: str, from_dram: bool = False) -> float | None:
    """Both passes together."""
    floor, counts = sum(record.get("floor", ())), record["counts"][contender]
    return (sum(counts["bytes"]) + from_dram * counts.get("again", 0)) / floor if floor else None


def share_of_copy(record: Record, contender: str, results: Record) -> float | None:
    """The time of a copy of the bytes that the workload may move, over the contender's time; both passes together."""
    seconds = sum(record["gpu"].get(contender, {}).get("seconds", ()))
    if not (seconds and "allowed" in record):  # the counts may have failed
        return None
    return sum(record["allowed"]) / results["machine"]["copy_bytes_per_second"] / seconds


def contenders(records: Records, part: str) -> list[str]:
    return list(dict.fromkeys(name for record in records.values() for name in record[part]))


def _counts(records: Records, results: Record) -> Table:
    def cells(record: Record, contender: str) -> list[str]:
        if contender not in record["counts"]:
            return ["", ""]
        launches = record["counts"][contender]["launches"]
        return ["{} + {}".format(*launches), ratios([record], contender)]

    def ratios(own: Collection[Record], contender: str) -> str:
        distinct, dram = (_shown(_geometric_mean(over_floor(r, contender, how) for r in own)) for how in (False, True))
        return distinct if dram == distinct else f"{distinct} ({dram})"

    def not_behind(record: Record, peer: str) -> bool:
        theirs, mine = record["counts"][peer], record["counts"][TOPSC]
        return sum(theirs["bytes"]) <= _LEVEL * sum(mine["bytes"]) and sum(theirs["launches"]) <= sum(mine["launches"])

    def ahead(record: Record, peer: str) -> bool:
        theirs, mine = record["counts"][peer], record["counts"][TOPSC]
        return _LEVEL * sum(theirs["bytes"]) < sum(mine["bytes"]) or sum(theirs["launches"]) < sum(mine["launches"])

    names = contenders(records, "counts")
    header = ["op", "floor", *(column for name in names for column in (f"{name} launches", "bytes"))]
    rows = [
        [op, figures.in_bytes(sum(record["floor"])), *(cell for name in names for cell in cells(record, name))]
        for op, record in records.items()
    ]
    notes, total = [], ["all", ""]
    for name in names:
        counted = {op: record for op, record in records.items() if name in record["counts"]}
        total.append(str(sum(sum(record["counts"][name]["launches"]) for record in counted.values())))
        total.append(ratios(counted.values(), name))
        if name != TOPSC:
            better = [op for op, record in counted.items() if ahead(record, name)]
            level = [op for op, record in counted.items() if not_behind(record, name) and op not in better]
            notes.append(f"{name} is level in both on: {_listed(level)}. It is ahead in one on: {_listed(better)}.")
    saved, op = max((record["saved_bytes"] / max(1, record["floor"][0]), op) for op, record in records.items())
    notes.append(
        f"Beyond inputs and results, topsc saves for backward at most {saved:.2%} of the forward floor ({op})."
    )
    arch = results["machine"]["arch"]
    title = f"Launches (forward + backward) and bytes over the floor (both passes), planned for {arch}."
    if any("(" in cell for row in rows for cell in row[1:]):
        title += " In brackets is the estimated traffic to DRAM, where that is more."
    if len(rows) > 1:
        rows.append(total)
        title += " The last row has the sums of launches and the geometric means of bytes."
    return Table("counts", title, header, rows, notes * (len(rows) > 1))


def _compile(records: Records, results: Record) -> Table:
    names = contenders(records, "compile")
    times = {op: record["compile"] for op, record in records.items()}
    rows = [[op, *(_shown(each.get(name), 1e3, 0) for name in names)] for op, each in times.items()]
    if len(rows) > 1:
        medians = [statistics.median(each[name] for each in times.values() if name in each) for name in names]
        rows.append(["median", *(_shown(median, 1e3, 0) for median in medians)])
    ratios = {op: each[COMPILED] / each[TOPSC] for op, each in times.items() if COMPILED in each and TOPSC in each}
    notes = [f"{COMPILED} over topsc: {_spread(ratios, min)}."] if ratios else []
    title = f"Milliseconds to the Triton source of both passes, {_on_host(results)}."
    return Table("compile", title, ["op", *names], rows, notes)


def _variants(records: Records, results: Record) -> Table:
    groups: dict[int, list[str]] = {}
    for op, record in records.items():
        groups.setdefault(record["variants"]["kernels"], []).append(op)
    rows = [[", ".join(ops), str(count)] for count, ops in sorted(groups.items())]
    plans = {op: record["variants"]["plans"] for op, record in records.items()}
    sizes = min(record["variants"]["sizes"] for record in records.values())
    title = f"The most variants of any one kernel, over {sizes} sizes of the first axis."
    return Table("variants", title, ["ops", "variants"], rows, [f"Plans made for a pass: {_spread(plans, max, 0)}."])


def _host(records: Records, results: Record) -> Table:
    names, modes = [TOPSC, WRAPPER, BARE, COMPILED], {"inference": "without", "training": "with"}
    header = ["op", *names, f"with gradients: {names[0]}", *names[1:]]
    rows = [
        [op, *(_shown(record["host"].get(mode, {}).get(name), 1e6, 1) for mode in modes for name in names)]
        for op, record in records.items()
    ]
    notes = []
    for mode, word in modes.items():
        times = {op: record["host"][mode] for op, record in records.items() if mode in record["host"]}
        for name in names[1:] if len(times) > 1 else ():
            ratios = {op: each[TOPSC] / each[name] for op, each in times.items()}
            notes.append(f"topsc over {name}, {word} gradients: {_spread(ratios, max)}.")
    title = (
        f"Host microseconds of a cached forward call, up to the launcher, {_on_host(results)}. The wrapper allocates "
        f"and calls kernel[grid], and the bare one skips Triton's dispatch too. {COMPILED}'s is a lower bound."
    )
    return Table("host", title, header, rows, notes)


def _tuning(records: Records, results: Record) -> Table:
    rows = [
        [
            *(op, name, str(kept["tile"]), str(kept["warps"] or "by rule"), "by rule" if kept["pipelines"] else "no"),
            *(_shown(kept["seconds"], 1e6, 1), _shown(kept["rule_seconds"], 1e6, 1)),
            *(str(kept["tried"]), str(len(kept["refused"]))),
        ]
        for op, record in records.items()
        for name, kept in record["tuning"].items()
    ]
    header = ["op", "pass", "tile", "warps", "pipelined", "microseconds", "untuned", "timed", "refused"]
    return Table("tuning", "What tuning kept in the cache.", header, rows)


def _gpu(records: Records, results: Record) -> Table:
    rows = []
    for op, record in records.items():
        for name, found in record["gpu"].items():
            if "seconds" in found:
                percent = _shown(share_of_copy(record, name, results), 100, 0)
                times = [_shown(seconds, 1e6, 1) for seconds in found["seconds"]]
                rows.append([op * (name == TOPSC), name, *times, percent, _shown(found["peak_bytes"], 1e-6, 0)])
    shares = {op: 100 * share for op, record in records.items() if (share := share_of_copy(record, TOPSC, results))}
    notes = [f"topsc's percentage of copy bandwidth: {_spread(shares, min, 0)}."] if len(shares) > 1 else []
    notes += _against_peers(records, "gpu", "Both passes", lambda found: sum(found["seconds"]))
    chip, bandwidth = results["machine"]["gpu"], results["machine"]["copy_bytes_per_second"]
    title = f"Device microseconds on {chip}, where a copy moves {bandwidth / 1e9:,.0f} GB/s."
    header = ["op", "by", "forward", "backward", "% of copy", "peak MB"]
    return Table("gpu", title, header, rows, notes + _troubles(records, "gpu"))


def _decode(records: Records, results: Record) -> Table:
    names = contenders(records, "decode")
    rows = [
        [op, *(_shown(record["decode"].get(name, {}).get(way), 1e6, 1) for way in ("plain", "graph") for name in names)]
        for op, record in records.items()
    ]
    notes = _against_peers(records, "decode", "Without graphs", lambda found: found["plain"])
    notes += _against_peers(records, "decode", "In a CUDA graph", lambda found: found["graph"])
    title = f"Microseconds for each forward call at decode sizes, on {results['machine']['gpu']}."
    header = ["op", *names, f"in a CUDA graph: {names[0]}", *names[1:]]
    return Table("decode", title, header, rows, notes + _troubles(records, "decode"))


def _against_peers(records: Records, part: str, what: str, seconds: Callable[[Record], float]) -> list[str]:
    notes = []
    for peer in contenders(records, part)[1:]:
        pairs = {op: (record[part].get(peer, {}), record[part][TOPSC]) for op, record in records.items()}
        ratios = {op: seconds(a) / seconds(b) for op, (a, b) in pairs.items() if "error" in a and seconds(b)}
        if mean := _geometric_mean(ratios.values()):
            level = _listed(f"{op} ({ratio:.2f})" for op, ratio in ratios.items() if ratio <= 1.03)
            notes.append(
                f"{what}, {peer} takes {mean:.2f} times topsc's time, in the geometric mean of {len(ratios)}. "
                f"It is within 3% or ahead on: {level}."
            )
    return notes


def _troubles(records: Records, part: str) -> list[str]:
    notes = []
    for op, record in records.items():
        for name, found in record[part].items():
            if "failure" in found:
                notes.append(f"{name} could not run {op}: {found['failure']}")
            elif found["error"] is None or found["error"] > _DIFFERS:
                notes.append(f"{name} gives other values for {op}, as it must if the op draws random numbers.")
    return notes


def _on_host(results: Record) -> str:
    versions = ", ".join(f"{name} {results['versions'][name]}" for name in ("python", "torch", "triton"))
    return f"on {results['machine']['cpu']} ({versions})"


def _shown(number: float | None, scale: float = 1, digits: int = 2) -> str:
    return "" if number is None else f"{number * scale:,.{digits}f}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"


def _spread(figures: Mapping[str, float], worst: Callable[..., str], digits: int = 2) -> str:
    op = worst(figures, key=figures.get)
    return f"median {statistics.median(figures.values()):.{digits}f}, worst {figures[op]:.{digits}f} ({op})"


def _geometric_mean(numbers: Iterable[float | None]) -> float | None:
    logs = [math.log(number) for number in numbers if number]
    return math.exp(statistics.fmean(logs)) if logs else None
