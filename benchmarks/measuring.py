"""The benchmark as a worker, with a unit for each part of each workload, and the results that its units add up to."""

import argparse
import copy
import fcntl
import json
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import workloads
from slices import worker
from slices.journal import BAD, FAILED, PASSED, Journal, Outcome
from slices.supervisor import PYTHON

from topsc.bench import compiling, session
from topsc.bench.device import Stopwatch
from topsc.bench.session import Measurement
from topsc.bench.workload import Record

STEP = "benchmark"


def command(
    names: list[str], parts: list[str], tune: bool = False, rehearse: bool = False, in_turns: bool = False
) -> list[str]:
    flags = ["--tune"] * tune + ["--rehearse"] * rehearse + ["--in-turns"] * in_turns
    return [*PYTHON, str(Path(__file__).resolve()), *names, "--parts", *parts, *flags]


def steps_of(
    name: str, parts: list[str], gpu: Stopwatch | None, tune: bool, rehearse: bool = False
) -> list[Measurement]:
    case, make = workloads.ALL[name], partial(workloads.workload, name, on_gpu=gpu is not None and not rehearse)
    decode = make(workloads.DECODE[name]) if name in workloads.DECODE else None
    steps = session.steps_for(make(case.medium if rehearse else case.full), make(case.small), decode, gpu, tune)
    arch = gpu.arch if gpu else session.DEFAULT_ARCH
    calls = workloads.changing_calls(name)
    steps.append(
        Measurement(name, "variants", lambda: {"variants": compiling.variants(workloads.op_for(name), calls, arch)})
    )
    return [step for step in steps if step.part in (*parts, "counts", "tune")]  # other tables need the floors


def gathered(journal: Journal, results: Record) -> Record:
    """A copy of the results, with all that the journal has of the benchmark."""
    results = copy.deepcopy(results)
    for unit, outcome in journal.outcomes.get(STEP, {}).items():
        session.merge(results, copy.deepcopy(outcome.record))
        if outcome.status in BAD:
            name, _, part = unit.partition(":")
            record = results["workloads"].setdefault(name, {})
            session.note_failure(record, part or "process", outcome.cause, outcome.detail)
    return results


def save(results: Record, path: Path) -> None:
    """An interrupted run leaves a whole file."""
    draft = path.with_suffix(".partial")
    draft.write_text(json.dumps(results, indent=2) + "\n")
    draft.replace(path)


def measure(step: Measurement, gpu: Stopwatch | None, kept: Callable[[Record], Record]) -> Outcome:
    """A unit's record is the results of a run of that unit alone."""
    results = session.begin(gpu)
    for _ in session.run([step], results):
        pass
    record = results["workloads"][step.name]
    if "failures" in record:
        return Outcome(FAILED, record["failures"][step.part], record["tracebacks"][step.part])
    return Outcome(PASSED, record=kept(results))


def take_turn(steps: dict[str, Measurement], gpu: Stopwatch, chosen: list[str]) -> int:
    """Compiling takes far longer than timing, so processes compile side by side, and then have the GPU one by one.

    The turn lasts until the descriptor that it returns is closed, as it is when the process ends.
    """
    lock = os.open(__file__, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_SH)
    for unit in chosen:
        with suppress(Exception):  # the unit meets it again, and reports it
            steps[unit].warm_up()
        gpu.cuda.empty_cache()
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--parts", nargs="+", required=True)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--in-turns", action="store_true")
    options = parser.parse_args()
    if options.rehearse:
        import rehearsal
    kept = rehearsal.without_times if options.rehearse else lambda results: results
    with rehearsal.gpu() if options.rehearse else nullcontext(session.find_gpu()) as gpu:
        if gpu is None and {"gpu", "decode"} & set(options.parts):
            parser.error("PyTorch sees no GPU")
        steps = [
            s for name in options.names for s in steps_of(name, options.parts, gpu, options.tune, options.rehearse)
        ]
        steps.sort(key=lambda step: (step.part == "decode", step.part == "gpu"))  # so each process gets some of each
        named = {f"{step.name}:{step.part}": step for step in steps}
        units = {unit: partial(measure, step, gpu, kept) for unit, step in named.items()}
        worker.serve(units, *[partial(take_turn, named, gpu)] * options.in_turns)


if __name__ == "__main__":
    main()
