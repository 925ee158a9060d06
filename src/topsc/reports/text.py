"""A report in words, for a terminal. The HTML page uses the same phrases."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable

from topsc.grammar.errors import printable
from topsc.reports.figures import against_floor, counted, in_bytes
from topsc.reports.report import LaunchReport, PassReport, Report

COUNTS = (
    "Nothing here is measured: what is expected is an estimate, and all other bytes are counts. The floor reads each "
    "needed input element once and writes each stored result once. Eager is the same graph run one primitive at a "
    "time, with free views; PyTorch has fused kernels for some builtins, such as silu and softmax, and then moves "
    "less."
)
_WIDTH = 116
_LISTED = 8

Entries = list[tuple[str, str]]


def render(reports: Iterable[Report], bold: Callable[[str], str] = str) -> str:
    lines: list[str] = []
    for report in reports:
        lines.append(bold(printable(f"{report.call}, for {report.arch}")))
        for name, each in report.passes().items():
            lines += ["", f"  {bold(name)}: {counted(len(each.launches), 'launch')}"]
            lines += _laid_out(of_pass(report, name), 4)
            for number, launch in enumerate(each.launches, 1):
                lines += [f"    launch {number}: {launch.name}", *_laid_out(of_launch(launch), 6)]
        lines += [""] if report.backward else ["", f"  {bold('backward')}: none, since there is no gradient", ""]
    return "\n".join([*lines, *textwrap.wrap(COUNTS, _WIDTH), ""])


def _laid_out(facts: Entries, indent: int) -> list[str]:
    lines: list[str] = []
    for (label, text), (above, _) in zip(facts, [("", ""), *facts], strict=False):
        head = f"{' ' * indent}{label * (label != above):{17 - indent}}"
        lines += textwrap.wrap(text, _WIDTH, initial_indent=head, subsequent_indent=" " * (len(head) + 2))
    return lines


def _listed(items: Iterable[str]) -> str:
    names = list(dict.fromkeys(items))
    return ", ".join(names[:_LISTED]) + f" and {len(names) - _LISTED:,} more" * (len(names) > _LISTED)


def of_pass(report: Report, name: str) -> Entries:
    each = report.passes()[name]
    moved = f"{in_bytes(each.bytes_moved)}: {against_floor(each.bytes_moved, each.floor_bytes)}"
    facts = [("moves", moved if each.bytes_moved else "nothing")]
    facts += [("eager", _eager(each))] * bool(each.eager_launches)
    facts += [("views", f"{_listed(each.views)}: handed on with no launch")] * bool(each.views)
    if name == "forward" and report.backward:
        facts.append(("saves", _saved(report)))
    rewrites = [f"{rule.name}{f' ({rule.times} times)' * (rule.times > 1)}: {rule.identity}" for rule in each.rewrites]
    return facts + [("rewrites", text) for text in rewrites or ["none fired"]]


def _saved(report: Report) -> str:
    kinds = []
    for kind in ("input", "result", "statistic"):
        if names := [saved.name for saved in report.saved if saved.kind == kind]:
            kinds.append(f"the {kind}{'s' * (len(names) > 1)} {_listed(names)}")
    extra = f"{in_bytes(report.saved_bytes) if report.saved_bytes else 'nothing'} beyond inputs and results"
    return f"{'; '.join(kinds)} ({extra})" if kinds else "nothing"


def _eager(each: PassReport) -> str:
    ratio = f": {each.eager_bytes / each.bytes_moved:.2f}x as much" if each.bytes_moved else ""
    return f"{in_bytes(each.eager_bytes)} in {counted(each.eager_launches, 'launch')}, counted op by op{ratio}"


def of_launch(launch: LaunchReport) -> Entries:
    traffic = f"reads {in_bytes(launch.bytes_read)}, writes {in_bytes(launch.bytes_written)}, {launch.flops:,} flops"
    facts = [("grid", f"{counted(launch.programs, 'program')} of {counted(launch.warps, 'warp')}"), ("work", traffic)]
    facts.append(("expected", f"{in_bytes(launch.dram_bytes)} of DRAM traffic, limited by {launch.limit}"))
    facts += [("pieces", piece) for piece in launch.pieces]
    for large in (True, False):
        alike = [access for access in launch.accesses if access.large == large]
        for width in sorted({access.width for access in alike}, reverse=True):
            names = _listed(f"{access.kind} {access.tensor}" for access in alike if access.width == width)
            facts.append(("accesses", f"{counted(width, 'byte')} wide{'' if large else ', on smaller tiles'}: {names}"))
    if launch.registers is not None:
        spills = f"{in_bytes(launch.spills)} spilled" if launch.spills else "no spills"
        facts.append(("registers", f"{launch.registers} a thread, {spills}"))
    return facts + [("why", note) for note in launch.notes] + [("warning", text) for text in launch.warnings]
