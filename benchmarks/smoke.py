"""Checks both passes of workloads as compiled kernels, at sizes that vectorise: python benchmarks/smoke.py NAME..."""

import argparse
from contextlib import nullcontext
from functools import partial

import torch
import workloads
from slices import worker
from slices.journal import PASSED, Outcome

import topsc
from topsc.bench import timing
from topsc.bench.values import Answer


def check(name: str, device: str) -> Outcome:
    workload = workloads.workload(name, workloads.ALL[name].medium)
    with topsc.backend("triton"):
        timing.checked_error(Answer(workload, torch.device(device)), workload.op)
    return Outcome(PASSED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=workloads.ALL, metavar="NAME")
    parser.add_argument("--rehearse", action="store_true", help="on the executor, in place of a GPU")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rehearse:
        import rehearsal
    with rehearsal.gpu() if options.rehearse else nullcontext():
        units = {name: partial(check, name, "cpu" if options.rehearse else "cuda") for name in options.names}
        if options.serve:
            worker.serve(units)
        else:
            for name, unit in units.items():
                print(name, unit().status)


if __name__ == "__main__":
    main()
