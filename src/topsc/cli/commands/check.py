"""`topsc check`: each op's signature and conditions, or all of a file's errors."""

import argparse

from topsc.cli import calls, errors, terminal
from topsc.dsl.check.module import Module
from topsc.grammar.errors import TopsError, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a .tops file, or - for standard input")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only errors")


def run(options: argparse.Namespace) -> int:
    status = 0
    for file in options.files:
        try:
            module = calls.load(file)
        except TopsError as error:
            status = max(status, errors.report(error))
            continue
        if not options.quiet:
            print(terminal.highlighted(_listing(module, len(options.files) > 1), "tops"), end="", flush=True)
    return status


def _listing(module: Module, titled: bool) -> str:
    lines = [f"# {module.source.name}{'' if module.ops else ' has no ops'}"] if titled or not module.ops else []
    for spec in module.ops.values():
        lines += [f"op {spec.signature}", *(f"    needs {condition}" for condition in spec.conditions)]
    return printable("\n".join(lines) + "\n")
