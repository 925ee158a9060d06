"""`topsc bench`: measures ops beside eager PyTorch and `torch.compile`."""

from __future__ import annotations

import argparse
import json
import sys

from topsc.cli import calls, no_grad
from topsc.cli.errors import UsageError

_OWN_GRAPH = (
    "The peers run the op's own graph in PyTorch, where a softmax or a norm is several ops.\n"
    "--reference gives them your function."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    calls.add_arguments(parser, dtype="bf16")
    calls.add_inputs(parser)
    no_grad.add_argument(parser)
    parser.add_argument(
        "--reference",
        metavar="FILE.py:NAME",
        help="the op in PyTorch, for the peers to run; it is given all of the op's parameters, in order",
    )
    parser.add_argument(
        "--tune",
        action="store_true",
        help="first try a few block sizes and warp counts on the GPU, and keep the fastest in the cache",
    )
    parser.add_argument("--json", action="store_true", help="print the measurements as JSON")


def run(options: argparse.Namespace) -> int:
    chosen = calls.examples(options, large=True)
    if options.reference and len(chosen) > 1:
        raise UsageError("--reference is for one op\nhint: name the op after the file")
    from topsc.bench import session, tables
    from topsc.cli import chips, supplied, workloads

    gpu = session.find_gpu()
    if options.tune and gpu is None:
        raise UsageError("--tune times kernels, which needs a GPU, and PyTorch sees none")
    reference = workloads.function_at(options.reference) if options.reference else None
    steps = []
    for example in chosen:
        chips.inspect(example, session.DEFAULT_ARCH)  # a call that cannot be planned ends the command, with its cause
        supplied.refuse_if_undefined(example)
        full, small = (workloads.workload_of(each, reference) for each in (example, workloads.shrunk(example)))
        decode = full if workloads.is_decode_sized(example) else None
        steps += session.steps_for(full, small, decode, gpu, options.tune)

    results = session.begin(gpu)
    results["workloads"] = {example.spec.name: {"call": str(example)} for example in chosen}
    for _ in session.run(steps, results):
        pass
    if options.json:
        print(json.dumps(results, indent=2))
    else:
        print(*chosen, "", tables.text(results), *[_OWN_GRAPH] * (reference is None), sep="\n")
    for failure in (failures := session.failures(results)):
        print(f"error: {failure}", file=sys.stderr)
    return 1 if failures else 0
