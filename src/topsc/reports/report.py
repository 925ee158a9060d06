"""Gathers all that `topsc explain` says of one call, as plain data. Text, JSON and HTML are made from it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from topsc.codegen.lower.buffers import View
from topsc.codegen.schedule.remarks import summary
from topsc.dsl.ir.graph import Concat, Graph, Input, Node, Output, topological
from topsc.dsl.rewrite.rewrites import Simplifier, simplify
from topsc.dsl.rewrite.rules import RULES
from topsc.dsl.symbolic.sizes import Values
from topsc.dsl.transforms.pullback import pull_back
from topsc.reports import traffic, widths
from topsc.reports.widths import AccessWidth

if TYPE_CHECKING:
    from topsc.reports.inspection import InspectedLaunch, Inspection, Pass

_WHOLE_SUMS = {"join_padded_slices": "A sum of padded slices that do not overlap is a concat."}
_TO_WIDEN = (
    "to widen them, pad that size or move the cut: a tensor must start on a 16-byte boundary, have stride 1 along "
    "the innermost axis that is walked, and have rows and cuts there that are multiples of 16 bytes"
)
_TOO_FEW = "each thread has under 16 bytes of the tile, or its elements are not neighbours in memory"
_TINY = 1 << 16  # bytes, which take less time to move than the launch takes, at any width
_TO_UNSPILL = "registers spill to memory: a shorter row, or fewer values alive across a reduction, would avoid it"


@dataclass(frozen=True)
class SpecLine:
    """Line `line` of a kernel comes from the statement on lines `first` to `last` of `file`."""

    line: int
    file: str
    first: int
    last: int


@dataclass(frozen=True)
class LaunchReport:
    """`registers` and `spills` are None, and `accesses` is empty, if the kernel was not compiled."""

    name: str
    programs: int
    warps: int
    bytes_read: int
    bytes_written: int
    flops: int
    registers: int | None
    spills: int | None
    pieces: list[str]
    accesses: list[AccessWidth]
    notes: list[str]
    source: str
    lines: list[SpecLine]
    dram_bytes: int
    limit: str
    warnings: list[str]


@dataclass(frozen=True)
class Rewrite:
    name: str
    times: int
    identity: str


@dataclass(frozen=True)
class PassReport:
    """`views` names the results or gradients that no launch writes."""

    launches: list[LaunchReport]
    bytes_moved: int
    floor_bytes: int
    eager_bytes: int
    eager_launches: int
    views: list[str]
    rewrites: list[Rewrite]


@dataclass(frozen=True)
class Saved:
    """An `input`, `result` or `statistic` that the backward pass reads."""

    name: str
    kind: str
    bytes: int


@dataclass(frozen=True)
class Report:
    """`saved_bytes` is what backward needs beyond inputs and results. `backward` is None if there is no gradient."""

    op: str
    call: str
    arch: str
    forward: PassReport
    backward: PassReport | None
    saved: list[Saved]
    saved_bytes: int

    def passes(self) -> dict[str, PassReport]:
        return {"forward": self.forward} | ({"backward": self.backward} if self.backward else {})


def gather(call: str, found: Inspection, compiled: bool = True) -> Report:
    """`call` describes the arguments."""
    written, moved = found.written, traffic.of_passes(found)
    fired: list[str] = []
    simplest = simplify(written, fired)
    forward = _pass(found.forward_pass, found.forward, moved["forward"], fired, compiled)
    backward, saved = None, []
    if found.backward_pass and found.backward_pass.graph.outputs:
        fired = _backward_rewrites(simplest, {output.like for output in found.backward_pass.graph.outputs})
        backward = _pass(found.backward_pass, found.backward, moved["backward"], fired, compiled)
        saved = _saved(written, found.backward_pass.graph, found.backward_pass.values)
    return Report(found.name, call, found.arch, forward, backward, saved, found.saved_bytes)


def _pass(
    each: Pass, launches: list[InspectedLaunch], moved: traffic.Traffic, fired: list[str], compiled: bool
) -> PassReport:
    identities = _WHOLE_SUMS | {rule.__name__: rule.__doc__ or "" for rules in RULES.values() for rule in rules}
    results = zip(each.graph.outputs, each.plan.results, strict=True)
    return PassReport(
        [_launch(launch, compiled) for launch in launches],
        moved.bytes_read + moved.bytes_written,
        moved.floor_bytes,
        moved.eager_bytes,
        moved.eager_launches,
        [output.name for output, result in results if isinstance(result, View) or result in each.plan.inputs],
        [Rewrite(name, times, identities.get(name, "").split("\n")[0]) for name, times in Counter(fired).items()],
    )


def _launch(launch: InspectedLaunch, compiled: bool) -> LaunchReport:
    accesses = widths.accesses(launch.plan, launch.asm) if compiled else []
    notes = list(launch.plan.step.notes)
    is_explained = any("narrow" in note for note in notes)
    if is_explained:
        notes.append(_TO_WIDEN)
    elif launch.bytes_read + launch.bytes_written > _TINY and (
        narrow := dict.fromkeys(a.tensor for a in accesses if a.large and a.width < widths.WIDEST)
    ):
        notes.append(f"accesses to {', '.join(narrow)} are narrow: {_TOO_FEW}")
    if compiled and launch.spills:
        notes.append(_TO_UNSPILL)
    return LaunchReport(
        launch.name,
        launch.grid[0],
        int(launch.plan.options["num_warps"]),
        launch.bytes_read,
        launch.bytes_written,
        launch.flops,
        launch.registers if compiled else None,
        launch.spills if compiled else None,
        [summary(group) for group in launch.plan.step.groups],
        accesses,
        notes,
        launch.source,
        [
            SpecLine(line, span.source.name, span.line, span.line + span.text.count("\n"))
            for line, (_, statement) in launch.plan.listing.origins.items()
            if (span := statement.span)
        ],
        launch.dram_bytes,
        launch.limit,
        launch.warnings,
    )


def _backward_rewrites(graph: Graph, wanted: set[str | None]) -> list[str]:
    """Rules fire while the gradient is derived, so it is derived again with a record of them."""
    fired: list[str] = []
    simplifier = Simplifier(graph.origins, fired)
    nodes: list[Node] = [output.node for output in graph.outputs if output.node.dtype.is_float]
    seeds = [(node, Input(f"cotangent {place}", node.shape, node.dtype)) for place, node in enumerate(nodes)]
    found = pull_back(seeds, [node for node in graph.inputs if node.name in wanted], simplifier)
    # Slices' gradients are joined as they are added up, outside the table of rules: each is a concat of cotangents.
    linear: set[Node] = {cotangent for _, cotangent in seeds}
    for node in topological(found.values()):
        if not linear.isdisjoint(node.operands):
            linear.add(node)
            fired += _WHOLE_SUMS if isinstance(node, Concat) else ()
    simplify(Graph(graph.name, (), tuple(Output(str(i), node) for i, node in enumerate(found.values()))), fired)
    return fired


def _saved(written: Graph, backward: Graph, values: Values) -> list[Saved]:
    kinds = {node.name: "input" for node in written.inputs} | {output.name: "result" for output in written.outputs}
    read = set(backward.nodes())
    return [
        Saved(node.name, kinds.get(node.name, "statistic"), traffic.elements(node, values) * node.dtype.itemsize)
        for node in backward.inputs
        if node in read and node.name not in backward.viewable
    ]
