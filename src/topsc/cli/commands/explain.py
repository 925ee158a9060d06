"""`topsc explain`: what each pass launches and moves, as text, JSON or an HTML page."""

import argparse
import dataclasses
import json
import os
import sys

from topsc.cli import calls, chips, no_grad, terminal
from topsc.cli.errors import UsageError
from topsc.cli.files import refuse_inputs, refuse_specs, write_atomically, write_to_stdout
from topsc.grammar.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    calls.add_arguments(parser)
    calls.add_inputs(parser)
    no_grad.add_argument(parser)
    chips.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", metavar="OUT", help="write one self-contained page, or print it if OUT is -")
    parser.add_argument("--force", action="store_true", help="let --html replace a file that is not such a page")


def run(options: argparse.Namespace) -> int:
    from topsc.reports import page, report, text

    if options.html == "-" and options.json:
        raise UsageError("--json and --html - cannot both have standard output")
    module = calls.load(options.file)
    examples = calls.examples(options, large=True, module=module)
    if options.html not in (None, "-"):
        refuse_specs(options.html, options.file, module)
        refuse_inputs(options.html, options.inputs)
        if not options.force and _holds_something_else(options.html, page.MARK):
            raise UsageError(f"{options.html} is not a page that topsc wrote\nhint: give another name, or --force")
    subjects = []
    with chips.compiling_for(options.arch, is_optional=True) as compiled:
        for example in examples:
            found = chips.inspect(example, options.arch)
            subjects.append(page.Subject(report.gather(str(example), found, compiled), found))
    if not compiled:
        from topsc.runtime.host.installed import absence, cure

        print(f"Access widths and registers are left out, since {absence()}.\nhint: {cure()}", file=sys.stderr)
    reports = [subject.report for subject in subjects]
    if options.html is not None:
        html = page.render(os.path.basename(examples[0].spec.span.source.name), subjects)
        if options.html == "-":
            write_to_stdout(html)
        else:
            write_atomically(options.html, html)
            print(printable(f"wrote {options.html}"), file=sys.stderr)
    if options.json:
        print(json.dumps({"ops": [dataclasses.asdict(each) for each in reports]}, indent=2))
    elif options.html is None:
        print(text.render(reports, lambda words: terminal.paint(words, "bold")), end="")
    return 0


def _holds_something_else(path: str, mark: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        head = file.read(1024)
    return bool(head) and mark.encode() not in head
