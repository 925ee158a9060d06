"""The `--arch` option, and planning an example call for that chip."""

from __future__ import annotations

import argparse
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from topsc.cli.calls import Example
from topsc.cli.errors import UsageError
from topsc.codegen.cost.target import TARGETS
from topsc.runtime.launch import cache

if TYPE_CHECKING:
    from topsc.reports.inspection import Inspection

DEFAULT = "sm_90"
_NVIDIA = {70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 103, 110, 120, 121}
_AMD = r"gfx(908|90a|942|950|103[0-6]|110[0-3]|115[0-3]|120[01]|1250)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        type=_arch,
        default=DEFAULT,
        help="the chip to compile for, such as sm_80, sm_100 or gfx942; it need not be present (default: %(default)s)",
    )


def _arch(text: str) -> str:
    """LLVM ends the process on a chip that it does not know, so a slip must be caught before that."""
    nvidia = re.fullmatch(r"sm_([0-9]{2,3})a?", text)
    if not (nvidia and int(nvidia[1]) in _NVIDIA) and not re.fullmatch(_AMD, text):
        raise argparse.ArgumentTypeError(f"{text!r} is no chip; give one such as sm_80, sm_90, sm_100 or gfx942")
    return text


@contextmanager
def compiling_for(arch: str, is_optional: bool = False) -> Iterator[bool]:
    """Gives whether kernels can be compiled. Having no Triton is an error, unless compiling `is_optional`."""
    with _without_interpreter():
        from topsc.runtime.host import installed

        if is_optional and installed.absence():
            yield False
        else:
            installed.require_triton("compiling a kernel")
            with _refusals_as_usage(arch):
                yield True


@contextmanager
def _without_interpreter() -> Iterator[None]:
    """Enter it before triton is imported, which cannot compile if it finds TRITON_INTERPRET set."""
    interpret = os.environ.pop("TRITON_INTERPRET", None)
    try:
        yield
    finally:
        os.environ.update({} if interpret is None else {"TRITON_INTERPRET": interpret})


@contextmanager
def _refusals_as_usage(arch: str) -> Iterator[None]:
    from triton.errors import TritonError

    try:
        yield
    except (TritonError, RuntimeError) as error:
        if arch in TARGETS:  # for these, a failure is topsc's own fault, and the traceback belongs in a report
            raise
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"the installed Triton cannot compile this for {arch}: {cause}") from None


def inspect(example: Example, arch: str) -> Inspection:
    """The launches of both passes, with a gradient for every float input that is not frozen."""
    if os.environ.get("TOPSC_BACKEND", "") not in ("", "triton", "interpret", "torch"):
        raise UsageError(f"TOPSC_BACKEND must be triton, interpret or torch, not {os.environ['TOPSC_BACKEND']!r}")
    try:
        cache.limit()
    except ValueError as error:
        raise UsageError(str(error)) from None
    if largest_tensor(example) >= 2**59:
        raise UsageError(f"{example}: these sizes make a tensor too large to address")
    from topsc.api.ops import Op
    from topsc.reports import inspection
    from topsc.runtime.call import arguments

    # Not `op.inspect`, which cannot be told the chip when the op has a parameter called `arch`.
    op = Op(example.spec)
    return inspection.inspect(op.spec, op.bind(arguments.named(op.spec, (), example.tensors("meta"))), [], arch)


def largest_tensor(example: Example) -> int:
    """The elements of the largest value in the op's graph, with an empty axis counted as 1."""
    graph, values = example.call.instance.graph, example.call.values
    shapes = {node.shape for node in (*graph.inputs, *graph.nodes())}
    return max((math.prod(max(1, extent.evaluate(values)) for extent in shape) for shape in shapes), default=0)
