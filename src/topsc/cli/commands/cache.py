"""`topsc cache`: what the disk cache holds, and emptying it."""

import argparse

from topsc.cli.errors import UsageError
from topsc.reports.figures import counted, in_bytes
from topsc.runtime.launch import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["info", "clear"], help="clear removes topsc's own files, and no others")


def run(options: argparse.Namespace) -> int:
    try:
        found = cache.clear() if options.action == "clear" else cache.info()
    except ValueError as error:
        raise UsageError(str(error)) from None
    held = f"{counted(found.entries, 'kernel')}, {in_bytes(found.bytes)}"
    if options.action == "clear":
        print(f"removed {held}, from {found.folder}")
    else:
        print(f"folder  {found.folder}  (TOPSC_CACHE_DIR)")
        print(f"holds   {held}")
        print(f"limit   {in_bytes(found.limit)}  (TOPSC_CACHE_MB)")
    return 0
