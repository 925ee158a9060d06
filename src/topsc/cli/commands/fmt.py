"""`topsc fmt`: formats specs in place, or says which would change."""

import argparse
import codecs
from pathlib import Path

from topsc.cli import calls, errors
from topsc.cli.errors import UsageError
from topsc.cli.files import write_atomically, write_to_stdout
from topsc.grammar.errors import SpecError, TopsError, printable
from topsc.grammar.formatter import format_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a .tops file, or - to filter standard input")
    parser.add_argument("--check", action="store_true", help="change nothing, and exit with 1 if a file would change")


def run(options: argparse.Namespace) -> int:
    status = 0
    for file in options.files:
        try:
            status = max(status, _format(file, options.check))
        except TopsError as error:
            status = max(status, errors.report(error))
    return status


def _format(file: str, check: bool) -> int:
    if file != calls.STDIN and Path(file).exists() and not (Path(file).is_file() or Path(file).is_dir()):
        raise UsageError(f"{file}: only a regular file can be formatted in place; give - to filter standard input")
    name, data = calls.read(file)
    text = format_source(calls.decoded(name, data))
    _refuse_guessed_encoding(name, data)
    if b"\n" in data and data.count(b"\r\n") == data.count(b"\n"):
        text = text.replace("\n", "\r\n")
    changes = text.encode() != data.removeprefix(codecs.BOM_UTF8)
    if file == calls.STDIN and not check:
        write_to_stdout(text)
    elif changes:
        if not check:
            write_atomically(file, text)
        print(printable(f"would format {name}" if check else f"formatted {name}"))
    return int(changes and check)


def _refuse_guessed_encoding(name: str, data: bytes) -> None:
    """Reading takes such comments for Latin-1. Writing that guess back could destroy them."""
    try:
        if b"\0" not in data:  # UTF-16 and UTF-32 convert without loss
            data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{name}: line {line} is not UTF-8; save the file as UTF-8 to format it") from None
