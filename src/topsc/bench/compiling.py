"""Measures the compiler: its time from text to Triton source, and how many kernels a run of sizes makes."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from topsc.api.ops import Op
from topsc.bench.workload import Record, inspected
from topsc.dsl.check.module import Module, from_source
from topsc.runtime.launch.kernels import TritonKernel

_RUNS = 3


def seconds_to_source(op: Op, given: Sequence[Any], arch: str) -> float:
    """The least of a few runs, each of which parses and checks the op's whole file, and then plans both passes."""
    times = []
    for _ in range(_RUNS):
        _forget_memos()
        start = time.perf_counter()
        inspected(_loaded_again(op), given, arch)
        times.append(time.perf_counter() - start)
    return min(times)


def variants(op: Op, calls: Iterable[Sequence[Any]], arch: str) -> Record:
    """For these calls: the most variants of any one kernel, and the most plans made for either pass."""
    op = _loaded_again(op)
    kernels, plans, count = defaultdict(set), defaultdict(set), 0
    for given in calls:
        report, count = inspected(op, given, arch), count + 1
        for launch in (*report.forward, *report.backward):
            kernels[launch.name].add(TritonKernel.of(launch.plan))
        for place, side in enumerate((report.forward_pass, report.backward_pass)):
            plans[place].add(side and side.plan)
    return {
        "sizes": count,
        "kernels": max(map(len, kernels.values()), default=0),
        "plans": max(map(len, plans.values()), default=0),
    }


def _loaded_again(op: Op) -> Op:
    """From its text and that of its imports, so with no graph and no plan."""
    again: dict[Module, Module] = {}
    for module in op.spec.module.files():
        again[module] = from_source(module.source, {path: again[each] for path, each in module.imports.items()})
    return Op(again[op.spec.module].ops[op.spec.name])


def _forget_memos() -> None:
    """Empties the compiler's bounded caches. The others hold what a process sets up once, such as the parser."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("topsc.grammar", "topsc.dsl", "topsc.codegen")):
            for value in vars(module).values():
                if hasattr(value, "cache_info") and value.cache_info().maxsize is not None:
                    value.cache_clear()
