"""`topsc.load` and `topsc.loads`."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterator
from typing import Any

from topsc.api import pickles
from topsc.api.ops import Op
from topsc.dsl.check.module import Module, load_file, load_text


class Ops:
    """The ops of a spec, as `ops.name` and `ops["name"]`. Iterating gives their names.

    It has no public methods, so that an op may have any name.
    """

    __slots__ = ("__dict__", "__module")

    def __init__(self, module: Module) -> None:
        self.__module = module
        vars(self).update({name: Op(spec) for name, spec in module.ops.items()})

    def __getitem__(self, name: str) -> Op:
        if name not in vars(self):
            raise KeyError(_unknown(name, self.__module, self))
        return vars(self)[name]

    def __getattr__(self, name: str) -> Op:
        raise AttributeError(_unknown(name, self.__module, self))

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __repr__(self) -> str:
        return (
            "\n".join(
                [f"<topsc ops of {self.__module.source.name}", *(f"  {self[name].spec.signature}" for name in self)]
            )
            + ">"
        )

    def _repr_html_(self) -> str | None:
        return "".join(self[name]._repr_html_() for name in self) or None

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduced(self.__module, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Ops:
        return self


def _unknown(name: str, module: Module, ops: Ops) -> str:
    close = difflib.get_close_matches(str(name), ops, 1)
    hint = f"did you mean {close[0]}?" if close else f"its ops are {', '.join(ops) or 'none'}"
    return f"{module.source.name} has no op {name}; {hint}"


def load(path: str | os.PathLike[str]) -> Ops:
    """The ops of a `.tops` file. It raises `SpecError` with all of the file's mistakes, and runs no code from it."""
    return Ops(load_file(path))


def loads(text: str, name: str = "<string>") -> Ops:
    """The ops of a spec's text. Errors call it `name`, and its imports are relative to the current folder."""
    if not isinstance(text, str):
        raise TypeError(f"topsc.loads takes a spec's text, not {type(text).__name__}; topsc.load reads a file")
    return Ops(load_text(text, name))
