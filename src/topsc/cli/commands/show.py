"""`topsc show`: one stage of an op's way from spec to machine code."""

from __future__ import annotations

import argparse
import sys

from topsc.cli import calls, chips, no_grad, terminal
from topsc.cli.errors import UsageError
from topsc.dsl.ir.printer import to_tops
from topsc.dsl.rewrite.rewrites import simplify
from topsc.dsl.transforms import gradients
from topsc.grammar.errors import printable

# Each stage's language, as Pygments calls it, and what starts a comment there.
STAGES = {
    "graph": ("tops", "#"),
    "backward": ("tops", "#"),
    "schedule": ("text", "#"),
    "triton": ("python", "#"),
    "ttir": ("mlir", "//"),
    "ttgir": ("mlir", "//"),
    "llir": ("llvm", ";"),
    "ptx": ("ptx", "//"),
    "sass": ("gas", "//"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    calls.add_arguments(parser)
    parser.add_argument("--stage", choices=STAGES, default="triton", help="what to print (default: %(default)s)")
    parser.add_argument(
        "--pass", choices=["forward", "backward"], dest="only", help="print the kernels of one pass, not of both"
    )
    no_grad.add_argument(parser)
    chips.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    language, _ = STAGES[options.stage]
    if options.stage == "ptx" and options.arch.startswith("gfx"):
        raise UsageError(f"a kernel for {options.arch} has no PTX\nhint: --stage sass prints its assembly")
    parts = []
    for example in calls.examples(options, large=True):
        if language == "tops":
            parts += _graphs(example, options)
        elif options.stage == "schedule":
            parts += _schedules(example, options)
        elif options.stage == "triton":
            parts += _kernels(example, options)
        else:
            with chips.compiling_for(options.arch):
                parts += _kernels(example, options)
    print(terminal.highlighted("\n".join(part.strip("\n") + "\n" for part in parts), language), end="")
    return 0


def _graphs(example: calls.Example, options: argparse.Namespace) -> list[str]:
    """The gradient is a function of inputs and cotangents alone: what to save is chosen later."""
    graph = simplify(example.call.instance.graph)
    title = f"{example.spec.name} after rewrites"
    if "backward" in (options.stage, options.only):
        title = f"The gradient of {example.spec.name}"
        inputs = zip(graph.inputs, example.call.instance.sources, strict=True)
        wanted = [
            node.name for node, source in inputs if node.dtype.is_float and source.parameter not in example.frozen
        ]
        present = [index for index, output in enumerate(graph.outputs) if output.node.dtype.is_float]
        graph = gradients.backward(graph, wanted, present).graph
        if not graph.outputs:
            why = "no float result depends on a float input" + " that needs one" * bool(example.frozen)
            print(f"{example.spec.name} has no gradient: {why}", file=sys.stderr)
            return []
    defaults = {each.name: each.default for each in example.spec.parameters if type(each.default) in (int, float)}
    return [f"# {title}, for calls with these ranks and dtypes.\n{to_tops(graph, defaults)}"]


def _schedules(example: calls.Example, options: argparse.Namespace) -> list[str]:
    from topsc.codegen.analysis.printer import schedule_text

    found = chips.inspect(example, options.arch)
    parts = [printable(f"# {example}, for {options.arch}")]
    for name, each in (("forward", found.forward_pass), ("backward", found.backward_pass)):
        if options.only in (None, name):
            made = each and each.plan.schedule
            parts.append(schedule_text(made, each.values) if each and made else f"# {name}: no launch")
    return parts


def _kernels(example: calls.Example, options: argparse.Namespace) -> list[str]:
    mark = STAGES[options.stage][1]
    found = chips.inspect(example, options.arch)
    parts = [printable(f"{mark} {example}, for {options.arch}")]
    for name, launches in (("forward", found.forward), ("backward", found.backward)):
        if options.only not in (None, name):
            continue
        parts += [] if launches else [f"{mark} {name}: no launch"]
        for number, launch in enumerate(launches, 1):
            stage = options.stage
            text = launch.source if stage == "triton" else launch.sass if stage == "sass" else launch.asm[stage]
            parts.append(f"{mark} {name}, launch {number} of {len(launches)}: {launch.grid[0]:,} programs\n{text}")
    return parts
