"""Measures the workloads beside their peers: python benchmarks/run.py [NAME...]

Without a GPU it gives counts, compile times and host times. With one it also times both passes, and decode steps.
"""

import argparse
import importlib.util
import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import liger_peers
import measuring
import workloads
from slices import supervisor
from slices.journal import Journal

from topsc.bench import counts, session, tables
from topsc.bench.session import Measurement
from topsc.bench.workload import COMPILED, Record

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs" / "performance.md"
ON_HOST, ON_GPU = ("counts", "compile", "host", "variants"), ("gpu", "decode")


class Inductor:
    """inductor_plan.py, in a process of its own that works only while it is asked."""

    def __init__(self, python: str, stack: ExitStack) -> None:
        self.python, self.stack = python, stack
        self._start()

    def _start(self) -> None:
        command = [self.python, str(HERE / "inductor_plan.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = self.stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        self.version = self._answer()["torch"]

    def measure(self, name: str) -> Record:
        if self.process.poll() is not None:
            self._start()
        print(name, file=self.process.stdin, flush=True)
        answer = self._answer()
        return {
            "counts": {COMPILED: counts.totals(answer["passes"], answer["again"])},
            "compile": {COMPILED: answer["seconds"]},
        }

    def _answer(self) -> Record:
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"its process ended with status {self.process.wait()}")
        answer = json.loads(line)
        if "failure" in answer:
            raise RuntimeError(answer["failure"])
        return answer


def measure_apart(names: list[str], parts: list[str], results: Record, options: argparse.Namespace) -> Record:
    """In another process, so that a crash, a hang or a device assertion costs one part of one workload."""
    step = supervisor.Step(measuring.STEP, options.limit, measuring.command(names, parts, options.tune))
    with Journal(options.out) as journal:

        def changed() -> None:
            measuring.save(measuring.gathered(journal, results), options.out / "results.json")

        while supervisor.Supervisor(step, journal, changed=changed).run():
            pass
        return measuring.gathered(journal, results)


def with_tables(page: str, results: Record) -> str:
    """The page, with each measured part's table between its marks. Those of other parts stay."""
    for table in tables.tables(results):
        start, end = f"<!-- measured: {table.part} -->\n", "<!-- end -->"
        if found := re.search(f"{start}(.*?){end}", page, re.DOTALL):
            page = f"{page[: found.start(1)]}{table.markdown()}\n{page[found.end(1) :]}"
    return page


def parse(argv: list[str] | None) -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="workloads (default: all)")
    parser.add_argument(
        "--parts",
        type=lambda text: text.split(","),
        help=f"some of {','.join(ON_HOST[1:] + ON_GPU)}, beside counts (default: all that this machine can measure)",
    )
    parser.add_argument(
        "--inductor",
        metavar="PYTHON",
        help="count torch.compile's plan for an H100 too, with this interpreter: it needs a CUDA build of torch 2.14",
    )
    parser.add_argument("--tune", action="store_true", help="tune each workload first, as topsc bench --tune does")
    parser.add_argument("--out", type=Path, help="a new folder for the results (default: one under build/benchmarks)")
    parser.add_argument("--docs", action="store_true", help="rewrite the measured tables in docs/performance.md")
    parser.add_argument(
        "--limit", type=float, default=1800, metavar="SECONDS", help="the time for one part of one workload"
    )
    parser.add_argument("--in-process", action="store_true", help="for a debugger; a crash then ends the whole run")
    options = parser.parse_args(argv)
    for what, words, known in (
        ("workload", options.names, workloads.ALL),
        ("part", options.parts or [], ON_HOST + ON_GPU),
    ):
        if unknown := [word for word in words if word not in known]:
            parser.error(f"there is no {what} {unknown[0]}; there are {', '.join(known)}")
    if options.docs and options.names:
        parser.error("--docs needs all of the workloads")
    if not options.limit > 0:
        parser.error("--limit must be more than 0")
    options.out = options.out or HERE.parent / "build" / "benchmarks" / time.strftime("%Y%m%d-%H%M%S")
    if options.out.exists() and not (options.out.is_dir() and not any(options.out.iterdir())):
        parser.error(f"{options.out} exists and is not an empty folder")
    return parser, options


def main(argv: list[str] | None = None) -> int:
    parser, options = parse(argv)
    gpu = session.find_gpu()
    parts = options.parts or list(ON_HOST + ON_GPU if gpu else ON_HOST)
    if gpu is None and (options.tune or set(parts) & set(ON_GPU)):
        parser.error("--tune and the parts gpu and decode need a GPU, and PyTorch sees none")
    if gpu and not liger_peers.is_installed():
        print("Liger is left out: pip install liger-kernel", file=sys.stderr)

    with ExitStack() as stack:
        try:
            inductor = Inductor(options.inductor, stack) if options.inductor else None
        except (OSError, RuntimeError, ValueError) as failure:
            parser.error(f"--inductor {options.inductor}: {failure}")
        names = list(dict.fromkeys(options.names or workloads.ALL))
        results = session.begin(gpu)
        results["versions"] |= {"inductor": inductor.version} if inductor else {}
        options.out.mkdir(parents=True, exist_ok=True)
        if options.in_process:
            steps = [step for name in names for step in measuring.steps_of(name, parts, gpu, options.tune)]
        else:
            steps, results = [], measure_apart(names, parts, results, options)
        steps += [Measurement(name, "inductor", partial(inductor.measure, name)) for name in names if inductor]
        for _ in session.run(steps, results):
            measuring.save(results, options.out / "results.json")

    print(tables.text(results))
    if importlib.util.find_spec("matplotlib"):
        importlib.import_module("plot").draw(results, options.out / "results.png")
    else:
        print("There is no plot: pip install matplotlib", file=sys.stderr)
    print(f"The results are in {options.out}")
    for failure in (failures := session.failures(results)):
        print(f"error: {failure}", file=sys.stderr)
    if failures:
        print(f"The tracebacks are in {options.out / 'results.json'}", file=sys.stderr)
    if options.docs and not failures:
        if not inductor:  # the page's tables of these have torch.compile's column, which would be lost
            for record in results["workloads"].values():
                record.update(counts=None, compile=None)
        PAGE.write_text(with_tables(PAGE.read_text(), results))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
