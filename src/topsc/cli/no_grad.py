"""`--no-grad`, bare or with names, and telling those names from the other words that may follow it."""

from __future__ import annotations

import argparse
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from topsc.cli.errors import UsageError

if TYPE_CHECKING:
    from topsc.dsl.check.module import Module
    from topsc.dsl.check.spec import Spec

_FLAG, _ALL = "--no-grad", "*"
_IN_NO_NAME = frozenset("=./\\-")


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        _FLAG,
        action="append",
        nargs="?",
        const=_ALL,
        default=[],
        metavar="NAME,...",
        help="tensors that need no gradient; with no names none does, as in inference",
    )


def set_apart(words: Sequence[str]) -> list[str]:
    """The command line, such that the flag does not take a file or a `NAME=VALUE` after it for its names."""
    found = list(words)
    for place, word in enumerate(found[: found.index("--") if "--" in found else -1]):
        if len(word) > 2 and _FLAG.startswith(word) and _IN_NO_NAME.intersection(found[place + 1]):
            found[place] = f"{word}={_ALL}"
    return found


def give_back_ops(options: argparse.Namespace, module: Module) -> None:
    """Moves to the command's words each op that the flag took. A tensor of the same name stays with the flag."""
    ops = module.imported | module.ops
    named = [ops[name] for word in options.words if (name := unicodedata.normalize("NFC", word)) in ops]
    names = ops.keys() - _tensors(named or module.ops.values()).keys()
    taken = [word for word in options.no_grad if unicodedata.normalize("NFC", word) in names and word in options.line]
    if taken:
        options.words = sorted([*options.words, *taken], key=options.line.index)
        options.no_grad = [_ALL if word in taken else word for word in options.no_grad]


def frozen(specs: Iterable[Spec], values: Sequence[str]) -> frozenset[str]:
    """The tensors that need no gradient, by the flag's values."""
    from topsc.dsl.semantics import hints

    names = frozenset(name for names in values for name in names.split(",") if name)
    tensors = _tensors(specs)
    for name in sorted(names - tensors.keys() - {_ALL}):
        hint = hints.closest(name, tensors) or f"the tensors are {', '.join(tensors) or 'none'}"
        raise UsageError(f"{_FLAG}: no op has a tensor {name}\nhint: {hint}")
    return frozenset(tensors) if _ALL in names else names


def _tensors(specs: Iterable[Spec]) -> dict[str, None]:
    return {p.name: None for spec in specs for p in spec.parameters if p.kind in ("tensor", "list")}
