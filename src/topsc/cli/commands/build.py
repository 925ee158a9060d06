"""`topsc FILE -o kernels.py`."""

from __future__ import annotations

import argparse
import os

from topsc.cli import calls, files, no_grad
from topsc.cli.errors import UsageError
from topsc.cli.requests import read_requests
from topsc.codegen.cost.target import TARGETS
from topsc.dsl.check.module import Module
from topsc.export.writers.module import MARKER, write_module


def add_arguments(parser: argparse.ArgumentParser) -> None:
    calls.add_arguments(parser, dtype="bf16")
    parser.add_argument("-o", "--output", metavar="OUT.py", help="the module to write (default: standard output)")
    parser.add_argument("--force", action="store_true", help="replace a file even if topsc did not generate it")
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        metavar="WORDS",
        help='one more call to serve and tune for, as in --also "D=128 xs=5" or --also f64; may be repeated',
    )
    no_grad.add_argument(parser)
    parser.add_argument(
        "--order",
        action="append",
        default=[],
        metavar="NAME=AXES",
        help="tune for a tensor with this order of axes in memory, outermost first, as in --order x=0,2,3,1",
    )
    parser.add_argument("--keep-rank", action="store_true", help="never flatten the axes of ..., and serve one rank")
    parser.add_argument("--arch", choices=TARGETS, default="sm_90", help="the chip to tune for (default: %(default)s)")


def run(options: argparse.Namespace) -> int:
    path = None if options.output == "-" else options.output
    module = calls.load(options.file)
    if path is None:
        files.write_to_stdout(write_module(read_requests(options, module), options.arch))
        return 0
    _refuse_strangers(path, options, module)
    text = write_module(read_requests(options, module), options.arch)
    _refuse_strangers(path, options, module)  # again, since a file may have appeared meanwhile
    files.write_atomically(path, text)
    return 0


def _refuse_strangers(path: str, options: argparse.Namespace, module: Module) -> None:
    files.refuse_specs(path, options.file, module)
    if os.path.isfile(path) and not options.force:
        with open(path, "rb") as file:
            start = file.read(len(MARKER))
        if start and start != MARKER.encode():
            raise UsageError(f"{path} exists, and topsc did not generate it\nhint: add --force to replace it")
