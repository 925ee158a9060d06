"""`topsc FILE -o kernels.py`, and `topsc FILE --package DIR`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from topsc.cli import calls, files, folders, no_grad
from topsc.cli.errors import UsageError
from topsc.cli.requests import read_requests
from topsc.codegen.cost.target import TARGETS
from topsc.dsl.check.module import Module
from topsc.export.package import names
from topsc.export.writers.module import MARKER, write_module
from topsc.grammar.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    calls.add_arguments(parser, dtype="bf16")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("-o", "--output", metavar="OUT.py", help="the module to write (default: standard output)")
    output.add_argument(
        "--package", metavar="DIR", help="write a folder, with a test, that pip installs and that `kernels` loads"
    )
    parser.add_argument("--package-name", metavar="NAME", help="the package's name (default: that of its folder)")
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
    if options.package is not None:
        _package(options, module)
        return 0
    if options.package_name is not None:
        raise UsageError("--package-name names a package\nhint: give its folder with --package")
    if path is None:
        files.write_to_stdout(write_module(read_requests(options, module), options.arch))
        return 0
    _refuse_strangers(path, options, module)
    text = write_module(read_requests(options, module), options.arch)
    _refuse_strangers(path, options, module)  # again, since a file may have appeared meanwhile
    files.write_atomically(path, text)
    return 0


def _package(options: argparse.Namespace, module: Module) -> None:
    if not options.package:
        raise UsageError("--package takes a folder")
    folder = Path(options.package)
    folders.refuse_unless_folder(folder)
    wish = os.path.basename(os.path.abspath(folder)) if options.package_name is None else options.package_name
    name = names.normalised(wish)
    if objection := names.objection(name):
        raise UsageError(f"a package cannot be called {wish!r}: {objection}\nhint: name it as in --package-name my-ops")
    requests = read_requests(options, module)
    from topsc.export.package.contents import write_package

    contents, omissions = write_package(name, requests, options.arch)
    for path in folders.targets(folder, contents):
        files.refuse_specs(str(path), options.file, module)
    kept = folders.write_folder(folder, contents, options.force)
    lines = [*(f"warning: {omission}" for omission in omissions), *(f"kept your own {path}" for path in kept)]
    lines.append(f"wrote the package {name} in {folder}; it is imported as {names.imported(name)}")
    print(printable("\n".join(lines)), file=sys.stderr)


def _refuse_strangers(path: str, options: argparse.Namespace, module: Module) -> None:
    files.refuse_specs(path, options.file, module)
    if os.path.isfile(path) and not options.force:
        with open(path, "rb") as file:
            start = file.read(len(MARKER))
        if start and start != MARKER.encode():
            raise UsageError(f"{path} exists, and topsc did not generate it\nhint: add --force to replace it")
