"""`topsc run`: both passes as generated kernels, held against float64."""

from __future__ import annotations

import argparse
import ctypes
import os
import sys
from typing import TYPE_CHECKING

from topsc.cli import calls, chips, no_grad, saving, terminal
from topsc.cli.errors import UsageError
from topsc.grammar.errors import printable
from topsc.reports.figures import against_floor, counted, in_bytes, table
from topsc.runtime.host import backends

if TYPE_CHECKING:
    from torch import Tensor

    from topsc.accuracy.errors import Comparison
    from topsc.reports.traffic import Traffic

_SLOW_PROGRAMS = 2000
_ROWS = 12
_FLOOR = "The floor reads each needed input once, and writes each result once."
_ABOVE = "Statistics and partial sums come on top, and weigh most at small sizes: topsc explain counts at large ones."
_NEAR = 1.02


def add_arguments(parser: argparse.ArgumentParser) -> None:
    calls.add_arguments(parser)
    calls.add_inputs(parser)
    no_grad.add_argument(parser)
    parser.add_argument("--interpret", action="store_true", help="use the interpreter even if there is a GPU")
    # These abbreviate --interpret, though --inputs starts with them too.
    parser.add_argument("--i", "--in", action="store_true", dest="interpret", help=argparse.SUPPRESS)
    parser.add_argument("--save", metavar="OUT", help="write results and gradients to a .safetensors, .npz or .pt file")
    parser.add_argument("--force", action="store_true", help="let --save replace a file")


def run(options: argparse.Namespace) -> int:
    module = calls.load(options.file)
    examples = calls.examples(options, module=module)
    import torch

    from topsc.cli import supplied

    if options.save is not None:
        saving.refuse_losses(options, module)
    backend = _backend(options)
    if backend == "triton":
        chip = torch.cuda.get_device_properties(torch.cuda.current_device())
        device, memory = "cuda", chip.total_memory
        arch = chip.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{chip.major}{chip.minor}"
        print(f"Running generated kernels on the GPU: {chip.name} ({arch}).")
    else:
        device, memory, arch = "cpu", _host_memory(), chips.DEFAULT
        print(_on_the_cpu(backend, options, arch))
    failed: list[str] = []
    passes: list[Traffic] = []
    kept: dict[str, dict[str, Tensor]] = {}
    for example in examples:
        _refuse_if_too_large(example, memory)
        supplied.refuse_if_undefined(example)
        print(f"\n{terminal.paint(printable(str(example)), 'bold')}")
        print("".join(f"  {printable(origin)}\n" for origin in example.origins), end="", flush=True)
        try:
            holds, traffic, tensors = _run(example, device, backend, arch)
        except torch.OutOfMemoryError:
            raise UsageError(f"{example.spec.name}: the GPU ran out of memory; give smaller sizes") from None
        failed += [] if holds else [example.spec.name]
        passes += traffic
        kept[example.spec.name] = tensors if options.save is not None else {}
    is_above = any(each.bytes_read + each.bytes_written > _NEAR * each.floor_bytes for each in passes)
    print("", _FLOOR, *[_ABOVE] * is_above, sep="\n")
    summary = f"{len(examples) - len(failed)} of {counted(len(examples), 'op')} within the limits of error."
    print(summary + (f" {terminal.paint('FAILED:', 'red')} {', '.join(failed)}" if failed else ""))
    if options.save is not None:
        print(printable(saving.save(options, module, kept)))
    return int(bool(failed))


def _wants_interpreter(options: argparse.Namespace) -> bool:
    return options.interpret or os.environ.get("TRITON_INTERPRET") == "1"


def _backend(options: argparse.Namespace) -> str:
    """It is `torch` only where there is no Triton, and kernels were neither asked for nor due on a GPU."""
    import torch

    from topsc.runtime.host import installed

    if _wants_interpreter(options):
        installed.require_triton("interpreting kernels")
        return "interpret"
    has_gpu, chosen = torch.cuda.is_available(), os.environ.get(backends.VARIABLE)
    if installed.absence() and (chosen == "torch" or not (chosen or has_gpu)):
        return "torch"
    instead = f"with {backends.VARIABLE}=torch, it runs PyTorch ops on the CPU" if installed.absence() else ""
    installed.require_triton("running kernels", instead)
    return "triton" if has_gpu else "interpret"


def _on_the_cpu(backend: str, options: argparse.Namespace, arch: str) -> str:
    from topsc.runtime.host import installed

    if backend == "torch":
        return (
            f"Running PyTorch ops, and no kernel, since {installed.absence()}. "
            f"Launches and bytes are those planned for {arch}.\nhint: {installed.cure()}"
        )
    why = "" if _wants_interpreter(options) else ", since PyTorch sees no GPU"
    return f"Running generated kernels in Triton's interpreter{why}. They are planned for {arch}."


def _host_memory() -> int:
    if sys.platform == "win32":
        kilobytes = ctypes.c_ulonglong()
        is_known = ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kilobytes))
        return kilobytes.value * 1024 if is_known else sys.maxsize  # some virtual machines do not say
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _refuse_if_too_large(example: calls.Example, memory: int) -> None:
    """The reference holds at least a value and its gradient in float64, beside the call's own tensors."""
    if (needed := 3 * 8 * chips.largest_tensor(example)) > memory:
        raise UsageError(
            f"{example}: comparing with float64 needs over {in_bytes(needed)}, but there are {in_bytes(memory)}\n"
            "hint: give smaller sizes; topsc explain takes any size, since it runs nothing"
        )


def _run(example: calls.Example, device: str, backend: str, arch: str) -> tuple[bool, list[Traffic], dict[str, Tensor]]:
    """Prints both passes. It gives whether all errors are within their limits, what each moves, and the tensors."""
    from topsc.accuracy.comparing import compare, drawn
    from topsc.reports.traffic import of_passes

    found = chips.inspect(example, arch)
    programs = sum(launch.grid[0] for launch in (*found.forward, *found.backward))
    if backend == "interpret" and programs > _SLOW_PROGRAMS:
        print(f"Interpreting {programs:,} programs one by one; smaller sizes are quicker.", file=sys.stderr)
    traffic = of_passes(found)
    trial = drawn(example.spec, example.call, example.tensors, device, example.cotangents)
    answers = trial.kernels(backend)
    passes = compare(trial, answers)
    rows = {name: _rows(comparisons) for name, comparisons in passes.items()}
    lines = iter(table([row for each in rows.values() for row in each]))
    for name, each in rows.items():
        print(f"  {name:9} {_summary(traffic.get(name))}", *(f"    {next(lines)}" for _ in each), sep="\n", flush=True)
    holds = all(comparison.holds for comparisons in passes.values() for comparison in comparisons)
    return holds, [*traffic.values()], saving.named(example, trial, answers)


def _summary(traffic: Traffic | None) -> str:
    if traffic is None:
        return "none: there is no gradient"
    if not traffic.launches:
        return "no launch: all are views, or empty"
    moved = traffic.bytes_read + traffic.bytes_written
    return (
        f"{counted(traffic.launches, 'launch')}, {in_bytes(moved)} moved: {against_floor(moved, traffic.floor_bytes)}"
    )


def _rows(comparisons: list[Comparison]) -> list[list[str]]:
    """Of a long list, those nearest to their limits."""
    shown = sorted(comparisons, key=lambda c: (c.holds, -c.error / (c.limit or 1)))[:_ROWS]
    rows = [
        [
            c.name,
            c.type,
            f"error against float64 {c.error:.1e}" if c.error else "exact",
            f"limit {c.limit:.0e}" if c.error else "",
            terminal.paint("ok", "green") if c.holds else terminal.paint("FAILED", "red"),
            c.note,
        ]
        for c in comparisons
        if c in shown
    ]
    if hidden := len(comparisons) - len(shown):
        failures = sum(not c.holds for c in comparisons if c not in shown)
        rows.append([f"{hidden:,} more", "", "", "", f"{failures:,} FAILED" if failures else "ok", ""])
    return rows
