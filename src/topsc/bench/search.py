"""`topsc bench --tune`: tries the cost model's next choices, and other tiles and warps, and keeps the fastest."""

from __future__ import annotations

from itertools import product
from typing import Any

import torch

from topsc.api.ops import Op
from topsc.bench import timing
from topsc.bench.device import Stopwatch
from topsc.bench.values import Answer
from topsc.bench.workload import Record, Workload, inspected
from topsc.reports.inspection import Pass
from topsc.runtime.host.backends import backend
from topsc.runtime.launch import tuning
from topsc.runtime.launch.kernels import TritonKernel
from topsc.runtime.launch.tuning import Tuned

RULE = Tuned()
CHOICES = [Tuned(choice=place) for place in range(1, 12)]
CHOICES += [Tuned(tile, warps) for tile, warps in product((512, 1024, 2048, 4096), (None, 4, 8, 16))]
_GAIN = 1.02  # less may be noise, and then the rule stands


def tune(workload: Workload, gpu: Stopwatch) -> Record:
    """For each pass: what was kept, its time and the rule's, and what was refused."""
    given = workload.arguments("meta")
    report = inspected(workload.op, given, gpu.arch)
    found = _search(workload, gpu, {"forward": report.forward_pass, "backward": report.backward_pass})
    # Without gradients no statistic is saved, which makes another graph.
    with torch.no_grad():
        alone = inspected(workload.op, given, gpu.arch).forward_pass
        if tuning.structure(alone.graph) != tuning.structure(report.forward_pass.graph):
            found |= _search(workload, gpu, {"inference": alone})
    return found


def _search(workload: Workload, gpu: Stopwatch, passes: dict[str, Pass | None]) -> Record:
    answer = Answer(workload, gpu.device)
    times: dict[Tuned, list[float]] = {}
    refused: list[Record] = []
    seen: set[Any] = set()
    for choice in dict.fromkeys([RULE, *CHOICES]):
        with tuning.trying(choice), backend(gpu.backend):
            op = Op(workload.op.spec)
            try:
                if (launches := _launches(op, workload, gpu)) not in seen:
                    seen.add(launches)
                    if not (error := answer.error_of(op)) <= answer.tolerance:
                        raise timing.WrongValues(f"{workload.name} is off by {error:.1e}")
                    times[choice] = timing.pass_seconds(op, workload, gpu)
            except Exception as failure:  # such as a block that needs more shared memory than the chip has
                if choice == RULE:
                    raise
                refused.append({**vars(choice), "failure": timing.described(failure)})
    found = {}
    for place, (name, side) in enumerate(passes.items()):
        if side is not None and side.plan.launches:
            seconds = {choice: pair[place] for choice, pair in times.items()}
            best = min(seconds, key=seconds.__getitem__)
            best = best if seconds[best] * _GAIN < seconds[RULE] else RULE
            tuning.keep(side.graph, side.values, gpu.target, best)
            found[name] = {**vars(best), "seconds": seconds[best], "rule_seconds": seconds[RULE]}
            found[name] |= {"tried": len(seconds), "refused": refused}
    return found


def _launches(op: Op, workload: Workload, gpu: Stopwatch) -> tuple[Any, ...]:
    """Two choices that give the same kernels and grids are timed once."""
    report = inspected(op, workload.arguments("meta"), gpu.arch)
    return tuple((TritonKernel.of(launch.plan), launch.grid) for launch in (*report.forward, *report.backward))
