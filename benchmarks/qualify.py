"""Puts topsc through all that needs a GPU, in order of worth: python benchmarks/qualify.py --out FOLDER [NAME...]

Run it again with the same folder, here or on a machine of the same kind, and it goes on where it stopped.
It exits with 0 if all is done and nothing failed, with 1 if something failed, and else with 3.
"""

import argparse
import importlib
import math
import os
import shlex
import shutil
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import measuring
import provenance
import torch
import training
import workloads
from slices import journal as events
from slices.journal import BAD, FINISHED, PASSED, SKIPPED, Journal
from slices.supervisor import PYTHON, Step, Supervisor

from topsc.bench import session, tables
from topsc.bench.workload import Record

HERE = Path(__file__).resolve().parent
LIMITS = {
    "smoke": 120,
    measuring.STEP: 300,
    "gpu-tests": 180,
    training.STEP: training.LIMIT,
    "tests": 300,
    "sanitizer": 240,
}
"""The steps in order, with the seconds that one unit may take."""
UNFINISHED = 3
_TOOLS = ("memcheck", "racecheck")
_BATCH = 8  # workloads for each process under compute-sanitizer, which is slow to start
_SHOWN = 20


def steps(options: argparse.Namespace) -> dict[str, Step]:
    names, rehearse = options.names, options.rehearse
    smoke = [*PYTHON, str(HERE / "smoke.py"), *["--rehearse"] * rehearse]
    pytest = [*PYTHON, "-m", "pytest", "--compiled" if rehearse else "--gpu", "-p", "slices.pytest_plugin"]
    pytest += ["-p", "no:cacheprovider", "-q", "--capture=sys", "--tb=short", *options.pytest]
    shared = {"OMP_NUM_THREADS": str(max(1, _cores() // options.jobs))}
    plugin = {"PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))}
    # With PyTorch's cache, an access beyond a tensor would land in memory that the process owns.
    uncached = shared | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    checked = {f"executor:{name}": [*smoke, name] for name in names} if rehearse else sanitized(smoke, names)
    timed = measuring.command(names, ["gpu", "decode"], rehearse=rehearse, in_turns=True)
    compiling = shared | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}  # else each process starts one for every core
    fields = {
        "smoke": dict(command=[*smoke, "--serve", *names], environment=shared, jobs=min(options.jobs, len(names))),
        measuring.STEP: dict(command=timed, environment=compiling, jobs=min(options.jobs, len(names))),
        "gpu-tests": dict(command=[*pytest, "-m", "gpu"], environment=plugin | compiling, jobs=options.jobs),
        training.STEP: dict(command=training.command(rehearse)),
        "tests": dict(command=[*pytest, "-m", "not gpu"], environment=plugin | shared, jobs=options.jobs, quiet=True),
        "sanitizer": dict(commands=checked, environment=uncached, jobs=options.jobs),
    }
    made = {name: Step(name, LIMITS[name], folder=HERE.parent, **fields[name]) for name in options.steps}
    return {name: replace(step, limit=options.limit or step.limit) for name, step in made.items()}


def sanitized(smoke: list[str], names: list[str]) -> dict[str, list[str]]:
    """Only topsc's kernels are checked, whose names hold their op's. It is empty without compute-sanitizer."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    flags = ["--error-exitcode", "1", "--report-api-errors", "no", "--target-processes", "application-only"]
    flags += ["--print-limit", "5"]
    commands = {}
    for start in range(0, len(names) if program else 0, _BATCH):
        batch = names[start : start + _BATCH]
        ops = dict.fromkeys(workloads.op_for(name).__name__ for name in batch)
        kernels = [word for op in ops for word in ("--kernel-name", f"kns={op}")]
        for tool in _TOOLS:
            commands[f"{tool}:{'+'.join(batch)}"] = [program, "--tool", tool, *kernels, *flags, *smoke, *batch]
    return commands


def run_slice(chosen: dict[str, Step], journal: Journal, options: argparse.Namespace, deadline: float) -> None:
    """A step that keeps losing its process gives way to the later ones, and has another turn after them."""
    allowed = dict(options.steps)

    def changed() -> None:
        measuring.save(results_of(journal), options.out / "results.json")

    while chosen:
        for name, step in list(chosen.items()):
            began = time.monotonic()
            after = [changed] if name == measuring.STEP else []
            finished = Supervisor(step, journal, min(deadline, began + allowed[name]), *after).run()
            allowed[name] -= time.monotonic() - began
            if not (finished and journal.left(name)):
                del chosen[name]
            if name == "smoke" and nothing_works(journal):
                print("No workload passed the smoke test, so the later steps were not run.", file=sys.stderr)
                return


def nothing_works(journal: Journal) -> bool:
    statuses = {outcome.status for outcome in journal.outcomes.get("smoke", {}).values()}
    return PASSED not in statuses and bool(statuses & set(BAD))


def results_of(journal: Journal) -> Record:
    others = {"setups": journal.setups, training.STEP: training.records_of(journal)}
    return measuring.gathered(journal, session.begin(None)) | others


def summary(journal: Journal) -> list[str]:
    sources = Counter(
        journal.setups[journal.setup_of[step, unit]]["source"]
        for step, outcomes in journal.outcomes.items()
        for unit, outcome in outcomes.items()
        if outcome.status in FINISHED
    )
    lines = [f"On {provenance.described(journal.setups[-1])}."]
    if journal.setups[-1]["card"] == provenance.EXECUTOR:
        lines.append("Nothing ran on a GPU, and nothing was timed.")
    if set(sources) - {journal.setups[-1]["source"]}:
        lines.append(f"Mixed sources: {', '.join(f'{count} units of {key}' for key, count in sources.items())}.")
    for step in LIMITS:
        outcomes = journal.outcomes.get(step, {}).values()
        counts = Counter(outcome.status for outcome in outcomes)
        words = [f"{counts[status]} {status}" for status in FINISHED if counts[status]]
        words += [f"{len(journal.left(step))} left" if step in journal.units else "not begun"]
        lines.append(f"  {step}: {', '.join(words)}")
        reasons = Counter(outcome.cause for outcome in outcomes if outcome.status == SKIPPED)
        lines += [f"    {count} skipped: {reason}" for reason, count in reasons.most_common(5)]
    return lines


def report(journal: Journal, folder: Path) -> bool:
    """Writes and prints what all slices have found so far, and says whether anything failed."""
    results, lines = results_of(journal), summary(journal)
    timed = [table.text() for table in tables.tables(results) if table.part in ("gpu", "decode")]
    timed += [training.table(journal).text()] if results[training.STEP] else []
    failures = {
        f"{step}: {unit} {outcome.status}: {outcome.cause}": outcome.detail
        for step, outcomes in journal.outcomes.items()
        for unit, outcome in outcomes.items()
        if outcome.status in BAD
    }
    off = training.disagreements(results[training.STEP])
    failures |= {f"{training.STEP}: {unit} is off: {cause}": "" for unit, cause in off.items()}
    details = [f"==== {line}\n{detail}" for line, detail in failures.items()]
    (folder / "report.txt").write_text("\n\n".join(["\n".join(lines), *timed, *details]) + "\n")
    measuring.save(results, folder / "results.json")
    print(*(f"{table}\n" for table in timed), *list(failures)[:_SHOWN], *lines, sep="\n")
    print(f"The tables and every traceback are in {folder / 'report.txt'}", flush=True)
    return bool(failures)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def seconds(text: str) -> float:
    if not float(text) > 0:
        raise ValueError(text)
    return float(text)


def step_list(text: str) -> dict[str, float]:
    given = dict(word.partition(":")[::2] for word in text.split(","))
    if unknown := [name for name in given if name not in LIMITS]:
        raise argparse.ArgumentTypeError(f"there is no step {unknown[0]}; there are {', '.join(LIMITS)}")
    return {name: seconds(limit) if limit else math.inf for name, limit in given.items()}


def parse(argv: list[str] | None) -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="workloads (default: all)")
    add("--out", type=Path, required=True, metavar="FOLDER", help="a new folder, or that of the earlier slices")
    add("--budget", type=seconds, default=math.inf, metavar="SECONDS", help="the time for this slice (default: no end)")
    add(
        "--steps",
        type=step_list,
        default=",".join(LIMITS),
        metavar="STEP[:SECONDS],...",
        help="the steps in order, each with its most time in this slice (default: %(default)s)",
    )
    add("--limit", type=seconds, metavar="SECONDS", help="the time for one workload or test (default: 120 to 900)")
    add("--jobs", type=int, default=max(1, min(12, _cores() * 3 // 4)), help="processes at a time")
    add("--pytest", type=shlex.split, default=[], metavar="WORDS", help="for pytest, as in --pytest='tests/trust -k f'")
    add("--retry", action="store_true", help="run again, in the chosen steps, what did not pass")
    add("--mix-sources", action="store_true", help="go on although the source has changed; the report says so")
    add("--rehearse", action="store_true", help="on the tests' executor, in place of a GPU; nothing is timed")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.names if name not in workloads.ALL]:
        parser.error(f"there is no workload {unknown[0]}; there are {', '.join(workloads.ALL)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    options.names, out = list(dict.fromkeys(options.names or workloads.ALL)), options.out
    if out.exists() and not (out.is_dir() and ((out / events.NAME).exists() or not any(out.iterdir()))):
        parser.error(f"{out} exists, and is neither empty nor the folder of an earlier slice")
    if options.rehearse and (reason := importlib.import_module("rehearsal").missing()):
        parser.error(reason)
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; --rehearse runs the steps without one")
    return parser, options


def main(argv: list[str] | None = None) -> int:
    started = time.monotonic()
    parser, options = parse(argv)
    try:
        journal = Journal(options.out)
    except BlockingIOError:
        parser.error(f"another run is writing to {options.out}")
    except (OSError, ValueError) as failure:
        parser.error(f"cannot go on from {options.out}: {failure}")
    with journal:
        setup = provenance.current(options.rehearse)
        differences = provenance.differences(journal.setups[-1], setup) if journal.setups else {}
        if differences.keys() - ({"source"} if options.mix_sources else set()):
            hint = "give a new folder" + ", or --mix-sources" * (differences.keys() == {"source"})
            parser.error(f"{options.out} is of another setup: {'; '.join(differences.values())}\nhint: {hint}")
        if differences or not journal.setups:
            journal.begin(setup)
        chosen = steps(options)
        if "sanitizer" in chosen and not chosen["sanitizer"].commands:
            print("compute-sanitizer is neither on PATH nor in CUDA_HOME, so its step is left.", file=sys.stderr)
            del chosen["sanitizer"]
        for name in chosen if options.retry else ():
            journal.withdraw_all_but_passes(name)
        with suppress(KeyboardInterrupt):
            run_slice(dict(chosen), journal, options, started + options.budget)
        if report(journal, options.out):
            return 1
        is_done = all(name in chosen and journal.is_complete(name, chosen[name].words) for name in options.steps)
        return 0 if is_done else UNFINISHED


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the report is still written
    sys.exit(main())
