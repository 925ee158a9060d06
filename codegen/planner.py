"""Calls the stages in turn: place the results, choose strategies and instructions, schedule, and build kernels."""

from __future__ import annotations

from dataclasses import replace

from topsc.codegen.cost.target import Target
from topsc.codegen.kernel.builder import identifier
from topsc.codegen.kernel.dispatch import build_kernel
from topsc.codegen.lower.buffers import Buffer
from topsc.codegen.lower.instructions import select_instructions
from topsc.codegen.lower.layouts import place
from topsc.codegen.lower.strategies import choose_strategies, with_short_shifts_written_out
from topsc.codegen.lower.takes import with_takes_first
from topsc.codegen.plan import Launch, Plan
from topsc.codegen.schedule.ir import Schedule, Step
from topsc.codegen.schedule.scheduler import schedule
from topsc.dsl.ir.graph import Graph
from topsc.dsl.ir.rebuilding import values_only
from topsc.dsl.ir.rounding import with_rounding
from topsc.dsl.symbolic.facts import Facts


def plan(
    graph: Graph, facts: Facts, target: Target, out: frozenset[str] = frozenset(), deterministic: bool = False
) -> Plan:
    """The plan holds for every call that keeps `facts.guards`. The caller gives the outputs named in `out`."""
    graph = with_short_shifts_written_out(values_only(graph), facts)
    placement = place(graph, facts, out)
    firsts: dict[Buffer, int] = {}
    for number, result in enumerate(placement.results):
        if isinstance(result, Buffer):
            firsts.setdefault(result, number)
    if not firsts:
        return Plan(placement.inputs, placement.results)
    graph = replace(graph, outputs=tuple(graph.outputs[number] for number in firsts.values()))
    graph = with_takes_first(select_instructions(choose_strategies(with_rounding(graph), facts, target, deterministic)))
    made = schedule(graph, placement, list(firsts), facts, target)
    launches = tuple(_launch(made, step, number) for number, step in enumerate(made.steps))
    return Plan(placement.inputs, placement.results, made.scratch, launches, made)


def layouts_only(graph: Graph, facts: Facts, out: frozenset[str]) -> Plan:
    placement = place(values_only(graph), facts, out)
    return Plan(placement.inputs, placement.results)


def _launch(made: Schedule, step: Step, number: int) -> Launch:
    suffix = "" if not number else "_finish" if step.is_finishing and number == 1 else f"_{number + 1}"
    # Left to itself, the compiler would fuse a product into one of its readers, and round it for another.
    options = {"num_warps": max(1, step.warps * 32 // made.target.warp_size), "enable_fp_fusion": False}
    return Launch(step, build_kernel(made, step, identifier(made.name) + suffix), options)
