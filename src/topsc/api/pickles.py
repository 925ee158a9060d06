"""What a pickle of an op holds: a format number and the text of its files, in tuples, strings and numbers alone.

Users keep these in checkpoints, so a release may add a format, but must go on reading every earlier one. The only name
in such a pickle is `topsc._unpickle`.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import topsc
from topsc.dsl.check.module import Module, from_source
from topsc.grammar.errors import TopsError
from topsc.grammar.source import Source

FORMAT = 1

File = tuple[str, str, int, tuple[tuple[str, int], ...]]
"""Its name, its text, its first line's number, and for each import the path as written and an earlier file's place."""

_checked: WeakValueDictionary[tuple[Source, tuple[tuple[str, Module], ...]], Module] = WeakValueDictionary()
"""Each op's pickle holds its whole file, which is checked once for all the ops that are in use together."""


def reduced(module: Module, op: str | None) -> tuple[Any, ...]:
    """What `__reduce__` gives for one op of the module, or for all."""
    files: list[File] = []
    places = {each: place for place, each in enumerate(module.files())}
    for each in places:
        imports = tuple((path, places[imported]) for path, imported in each.imports.items())
        files.append((each.source.name, each.source.text, each.source.first_line, imports))
    return topsc._unpickle, (FORMAT, tuple(files), op)


def restored(version: int, *contents: Any) -> Any:
    from topsc.api.loading import Ops
    from topsc.api.ops import Op

    if version != FORMAT:
        raise TopsError(
            f"this op was pickled in format {version} by a newer topsc, and topsc {topsc.__version__} reads up to "
            f"format {FORMAT}; upgrade topsc"
        )
    files, op = contents
    modules: list[Module] = []
    for name, text, first_line, imports in files:
        source, imported = Source(name, text, first_line), tuple((path, modules[place]) for path, place in imports)
        if (module := _checked.get((source, imported))) is None:
            module = _checked[source, imported] = from_source(source, dict(imported))
        modules.append(module)
    return Ops(modules[-1]) if op is None else Op(modules[-1].ops[op])
