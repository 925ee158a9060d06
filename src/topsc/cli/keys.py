"""Finds a name's values among the files of `--inputs`, by way of `--key`."""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from topsc.cli import tensor_files
from topsc.cli.errors import UsageError

_LISTED = 8


@dataclass(frozen=True)
class StoredValue:
    file: str
    key: str
    value: Any

    def __str__(self) -> str:
        return f"{self.key} in {self.file}"


class InputFiles:
    """`keys` has the words of `--key`, by the name that each is for."""

    def __init__(self, paths: Sequence[str], words: Sequence[str]) -> None:
        self.keys: dict[str, str] = {}
        for word in words:
            name, _, key = word.partition("=")
            if not (name and key):
                raise UsageError(f"--key takes a parameter and its key, as in w=model.norm.weight, not {word!r}")
            if self.keys.setdefault(name, key) != key:
                raise UsageError(f"--key: {name} is given twice: as {self.keys[name]} and as {key}")
        self._files = {path: tensor_files.read(path) for path in dict.fromkeys(paths)}

    def one(self, name: str) -> StoredValue | None:
        """None only if no `--key` says that it is there."""
        found = self._at(name, self.keys.get(name, name))
        if found is None and name in self.keys:
            raise self.lacking(name, self.keys[name])
        return found

    def several(self, name: str) -> list[StoredValue] | None:
        """A list's items: those under `KEY.0`, `KEY.1` and so on, or under keys with commas between or `*` within."""
        key = self.keys.get(name, name)
        if indices := [int(match[1]) for match in self._matching(key, re.escape, r"\.(0|[1-9][0-9]{0,8})")]:
            keys = [f"{key}.{index}" for index in range(min(max(indices), len(indices)) + 1)]
        elif (whole := self._at(name, key)) and isinstance(whole.value, list | tuple) and not whole.value:
            return []
        elif name in self.keys:
            keys = [each for part in key.split(",") for each in self._expanded(part)]
        elif whole and whole.value is not None:
            raise UsageError(
                f"{name} is a list, but {whole} is one value\nhint: store its items as {name}.0, {name}.1 and so on"
            )
        else:
            return None
        found = [self._at(name, each) for each in keys]
        if None in found:
            raise self.lacking(name, keys[found.index(None)])
        return list(filter(None, found))

    def lacking(self, name: str, key: str, *cures: str) -> UsageError:
        every = list(dict.fromkeys(itertools.chain(*self._files.values())))
        close = [each for each in every if each.endswith(f".{key}")] or difflib.get_close_matches(key, every, 1)
        rest = f" and {len(every) - _LISTED:,} more" * (len(every) > _LISTED)
        hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(every[:_LISTED]) or 'none'}{rest}"
        files = f"{next(iter(self._files))} has no" if len(self._files) == 1 else f"none of {self} has"
        return UsageError("\nhint: ".join([f"{files} {key}" + f", for {name}" * (key != name), hint, *cures]))

    def __str__(self) -> str:
        return ", ".join(self._files)

    def _scope(self, key: str) -> tuple[list[str], str]:
        """A key may start with `FILE:`."""
        path = next((path for path in self._files if key.startswith(f"{path}:")), None)
        return ([path], key.removeprefix(f"{path}:")) if path else (list(self._files), key)

    def _at(self, name: str, key: str) -> StoredValue | None:
        paths, key = self._scope(key)
        paths = [path for path in paths if key in self._files[path]]
        if len(paths) > 1:
            stem = key.rpartition(".")[0] if re.fullmatch(rf"{re.escape(name)}\.\d+", key) else key
            raise UsageError(
                f"{key} is in both {paths[0]} and {paths[1]}\nhint: choose one, as in --key {name}={paths[0]}:{stem}"
            )
        return StoredValue(paths[0], key, self._files[paths[0]][key]()) if paths else None

    def _matching(self, key: str, as_pattern: Callable[[str], str], ending: str = "") -> list[re.Match[str]]:
        paths, key = self._scope(key)
        pattern = re.compile(as_pattern(key) + ending)
        every = dict.fromkeys(each for path in paths for each in self._files[path])
        return list(filter(None, map(pattern.fullmatch, every)))

    def _expanded(self, key: str) -> list[str]:
        """The keys that fit, with `layers.2` before `layers.10`."""
        file = key.removesuffix(self._scope(key)[1])
        found = [match[0] for match in self._matching(key, lambda text: ".*".join(map(re.escape, text.split("*"))))]
        found.sort(key=lambda each: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), each))
        return [file + each for each in found] or [key]
