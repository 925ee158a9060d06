"""The command line. Each command is a module with `add_arguments(parser)` and `run(options) -> int`.

Only the module of the command at hand is imported, and none imports torch before it runs.
"""

from __future__ import annotations

import argparse
import difflib
import importlib
import io
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import topsc
from topsc.cli import no_grad
from topsc.cli.errors import UsageError, report
from topsc.grammar.errors import TopsError

_INTERRUPTED, _BROKEN_PIPE = 130, 141  # what a shell reports for SIGINT and SIGPIPE


@dataclass(frozen=True)
class Command:
    module: str
    summary: str
    examples: tuple[str, ...]
    needs_triton: bool = False


COMMANDS = {
    "run": Command(
        "topsc.cli.commands.run",
        "run both passes as generated kernels, and compare them with float64",
        (
            "run mlp.tops",
            "run mlp.tops swiglu H=256 ...=4x8 --dtype bf16",
            "run mlp.tops swiglu --inputs batch.safetensors --save results.safetensors",
        ),
    ),
    "check": Command(
        "topsc.cli.commands.check",
        "print each op's signature and conditions, or the errors",
        ("check mlp.tops rope.tops",),
    ),
    "show": Command(
        "topsc.cli.commands.show",
        "print one stage: the graph, its gradient, Triton, PTX or SASS",
        ("show mlp.tops swiglu --stage backward", "show mlp.tops swiglu H=4096 --stage ptx --arch sm_100"),
    ),
    "explain": Command(
        "topsc.cli.commands.explain",
        "report launches, bytes against the floor and eager, access widths and registers",
        ("explain mlp.tops swiglu H=4096 --dtype bf16", "explain mlp.tops --html mlp.html"),
    ),
    "build": Command(
        "topsc.cli.commands.build",
        "write the ops as a Python module that needs only torch and triton",
        ("build mlp.tops -o kernels.py", "mlp.tops -o kernels.py", "mlp.tops --package mlp-kernels"),
    ),
    "bench": Command(
        "topsc.cli.commands.bench",
        "time ops beside eager and torch.compile",
        ("bench mlp.tops swiglu H=4096 --dtype bf16",),
        needs_triton=True,
    ),
    "fmt": Command("topsc.cli.commands.fmt", "format specs in place", ("fmt mlp.tops", "fmt --check *.tops")),
    "cache": Command(
        "topsc.cli.commands.cache", "describe or empty the disk cache of compiled kernels", ("cache info",)
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and gives its exit status: 1 for a bad spec or a failed check, 2 for bad usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
        except SystemExit as exit:  # argparse leaves this way, also after --help
            if isinstance(exit.code, str):
                raise
            return exit.code or 0
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except TopsError as error:
        return report(error)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return _BROKEN_PIPE
    except OSError as error:
        _discard_output()
        return report(TopsError(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error))


def _discard_output() -> None:
    """Python flushes once more at exit, and would print that failure too."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(words: list[str]) -> int:
    if not words:
        print(_overview(), file=sys.stderr)
        return 2
    if words[0] == "help" and len(words) > 1:
        words = [words[1], "--help"]
    if words[0] in ("-h", "--help", "help"):
        print(_overview())
        return 0
    if words[0] in ("-V", "--version"):
        print(f"topsc {topsc.__version__}")
        return 0
    name, words = (words[0], words[1:]) if words[0] in COMMANDS else (_short_form(words[0]), words)
    command = COMMANDS[name]
    parser = argparse.ArgumentParser(
        f"topsc {name}",
        description=f"{command.summary[0].upper()}{command.summary[1:]}.",
        epilog="\n".join(["examples:", *(f"  topsc {example}" for example in command.examples)]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    module = importlib.import_module(command.module)
    module.add_arguments(parser)
    words = no_grad.set_apart(words) if parser.get_default("no_grad") is not None else words
    parser.set_defaults(line=words)
    options = parser.parse_args(words) if "--" in words else parser.parse_intermixed_args(words)
    if command.needs_triton:
        from topsc.runtime.host.installed import require_triton

        require_triton(f"topsc {name}")
    return module.run(options)


def _short_form(word: str) -> str:
    """`topsc FILE` builds, unless the word is more likely a misspelt command."""
    if word.isidentifier() and not os.path.isfile(word):
        close = difflib.get_close_matches(word, COMMANDS, 1)
        hint = f"did you mean {close[0]}?" if close else f"the commands are {', '.join(COMMANDS)}"
        raise UsageError(f"there is no command or file {word}\nhint: {hint}")
    return "build"


def _overview() -> str:
    return "\n".join(
        [
            "usage: topsc COMMAND [ARGUMENTS]",
            "       topsc FILE [-o OUT.py]    (short for topsc build)",
            "",
            "Compiles .tops specs to fused Triton kernels, forward and backward.",
            "",
            "commands:",
            *(f"  {name:9}{command.summary}" for name, command in COMMANDS.items()),
            "",
            "options:",
            "  -h, --help     show this text; after a command, that command's",
            "  -V, --version  show the version",
            "",
            "example:",
            "  echo 'op swiglu(x: [N, 2*H]) { g, u = split(x, axis=1); return silu(g) * u }' | topsc run -",
        ]
    )
