"""Runs the steps of a benchmark under a progress bar, and gathers what they measure."""

from __future__ import annotations

import os
import platform
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import topsc
from topsc.bench import compiling, counts, host, search, timing
from topsc.bench.device import Stopwatch
from topsc.bench.workload import TOPSC, Record, Workload

DEFAULT_ARCH = "sm_90"


@dataclass(frozen=True)
class Measurement:
    """One part of the benchmark of the workload `name`. What `measure` gives is merged into that workload's record.

    `warm_up` compiles what `measure` needs, and may share the GPU with other processes.
    """

    name: str
    part: str
    measure: Callable[[], Record]
    warm_up: Callable[[], None] = lambda: None


def find_gpu() -> Stopwatch | None:
    return Stopwatch() if torch.cuda.is_available() else None


def steps_for(
    full: Workload, small: Workload, decode: Workload | None, gpu: Stopwatch | None, tune: bool
) -> list[Measurement]:
    """Every part that this machine can measure. The three workloads are one op at three sets of sizes."""
    arch = gpu.arch if gpu else DEFAULT_ARCH
    parts: dict[str, Callable[[], Record]] = {}
    if gpu and tune:
        parts["tune"] = lambda: {"tuning": search.tune(full, gpu)}
    parts["counts"] = lambda: counts.count(full, arch)
    parts["compile"] = lambda: {"compile": {TOPSC: compiling.seconds_to_source(full.op, full.arguments("meta"), arch)}}
    parts["host"] = lambda: {"host": host.host_times(small)}
    steps = [Measurement(full.name, part, measure) for part, measure in parts.items()]
    if gpu:
        warm_up = partial(timing.warm_up, full, gpu)
        steps.append(Measurement(full.name, "gpu", lambda: {"gpu": timing.time_passes(full, gpu)}, warm_up))
    if gpu and decode:
        warm_up = partial(torch.no_grad()(timing.warm_up), decode, gpu)
        steps.append(Measurement(full.name, "decode", lambda: {"decode": timing.time_decode(decode, gpu)}, warm_up))
    return steps


def begin(gpu: Stopwatch | None) -> Record:
    """The results of a run in which nothing is measured yet."""
    machine = {
        "cpu": f"{_processor()}, {os.cpu_count()} cores",
        "gpu": gpu.name if gpu else None,
        "arch": gpu.arch if gpu else DEFAULT_ARCH,
        "copy_bytes_per_second": gpu.bandwidth if gpu else None,
    }
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "triton": triton.__version__}
    return {"machine": machine, "versions": {"topsc": topsc.__version__, **versions}, "workloads": {}}


def run(steps: Sequence[Measurement], results: Record) -> Iterator[Measurement]:
    """Yields each step once it is in the results. One that fails goes under `failures`, and the others still run."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description:28}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # A thread that redraws the bar would be charged to the host times.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=len(steps))
        for done, step in enumerate(steps):
            bar.update(task, description=f"{step.name}: {step.part}", completed=done, refresh=True)
            record = results["workloads"].setdefault(step.name, {})
            try:
                merge(record, step.measure())
            except Exception as failure:
                note_failure(record, step.part, timing.described(failure), traceback.format_exc())
            yield step


def note_failure(record: Record, part: str, cause: str, trace: str) -> None:
    merge(record, {"failures": {part: cause}, "tracebacks": {part: trace}})


def failures(results: Record) -> list[str]:
    return [
        f"{name}: {part} failed: {cause}"
        for name, record in results["workloads"].items()
        for part, cause in record.get("failures", {}).items()
    ]


def merge(record: Record, more: Record) -> None:
    for key, value in more.items():
        if isinstance(value, dict) and key in record:
            merge(record[key], value)
        else:
            record[key] = value


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model: Any = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return model[1] if model else platform.processor() or platform.machine()
