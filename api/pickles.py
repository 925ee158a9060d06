"""What a pickle of an op holds: a format number and the text of its files, in tuples, strings and numbers alone.

Users keep these in checkpoints, so a release may add a format, but must go on reading every earlier one. The only name
in such a pickle is `topsc._unpickle`.
"""

from __future__ import annotations

from typing import Any

import topsc
from topsc.dsl.module import Module, from_source
from topsc.grammar.errors import TopsError
from topsc.grammar.source import Source

FORMAT = 1

File = tuple[str, str, int, tuple[tuple[str, int], ...]]
"""Its name, its text, its first line's number, and for each import the path as written and an earlier file's place."""


def reduced(module: Module, op: str | None) -> tuple[Any, ...]:
    """What `__reduce__` gives for one op of the module, or for all."""
    files: list[File] = []
    places: dict[Module, int] = {}

    def place(each: Module) -> int:
        if each not in places:
            imports = tuple((path, place(imported)) for path, imported in each.imports.items())
            places[each] = len(files)
            files.append((each.source.name, each.source.text, each.source.first_line, imports))
        return places[each]

    place(module)
    return topsc._unpickle, (FORMAT, tuple(files), op)


def restored(version: int, *contents: Any) -> Any:
    from topsc.loading import Ops
    from topsc.ops import Op

    if version != FORMAT:
        raise TopsError(
            f"this op was pickled in format {version} by a newer topsc, and topsc {topsc.__version__} reads up to "
            f"format {FORMAT}; upgrade topsc"
        )
    files, op = contents
    modules: list[Module] = []
    for name, text, first_line, imports in files:
        modules.append(from_source(Source(name, text, first_line), {path: modules[place] for path, place in imports}))
    return Ops(modules[-1]) if op is None else Op(modules[-1].ops[op])
