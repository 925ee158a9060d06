"""Python's spelling of names, text and long lines, such that nothing from a spec can become code."""

from __future__ import annotations

import builtins
import keyword
import math
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

from topsc.dsl.dtypes import DType
from topsc.export.support import SUPPORT

WIDTH = 120
INDENT = "    "
AMBIGUOUS = ("l", "I", "O")
MODULES = ("math", "numbers", "torch", "triton", "tl")


def spelled(name: str) -> str:
    """A name from a spec, unless Python keeps it for itself."""
    return f"{name}_" if keyword.iskeyword(name) or name == "__debug__" else name


class Namespace:
    """Hands out names that are not taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*keyword.kwlist, *taken}

    def take(self, wish: str, avoiding: Iterable[str] = ()) -> str:
        name, number, avoided = wish, 1, set(avoiding)
        while name in self.taken or name in avoided:
            number += 1
            name = f"{wish.rstrip('_')}_{number}"
        self.taken.add(name)
        return name


class Globals(Namespace):
    """A module's top level. Its private names have a `prefix` that none of the spec's `words` starts with."""

    def __init__(self, words: Iterable[str]) -> None:
        super().__init__([*MODULES, *dir(builtins)])
        self.words = set(words)
        self.prefix = "_"
        while any(word.startswith(self.prefix) for word in self.words):
            self.prefix += "t"
        self.prefix += "_" * (self.prefix != "_")
        self.taken |= {self.prefix + name for name in SUPPORT}
        self.locals: set[str] = set()
        self.support: set[str] = set()
        self.aliases: dict[str, str] = {}

    def take(self, wish: str, avoiding: Iterable[str] = ()) -> str:
        return super().take(wish, {*avoiding, *self.locals})

    def helper(self, name: str) -> str:
        self.support.add(name)
        return self.prefix + name

    def builtin(self, name: str) -> str:
        """A builtin or a module, by another name if one of the spec's hides it."""
        if name in self.words and name not in self.aliases:
            self.aliases[name] = self.take(self.prefix + name)
        return self.aliases.get(name, name)

    def literal(self, value: object) -> str:
        match value:
            case DType():
                return f"{self.builtin('torch')}.{value.torch_name}"
            case float() if not math.isfinite(value):
                return f'{self.builtin("float")}("{value}")'
            case str():
                return quoted(value)
            case list():
                return tupled([self.literal(item) for item in value])
        return repr(value)


class Locals:
    """The variables of one op's functions. A parameter keeps its own name, as a tensor and as a number."""

    def __init__(self, names: Globals, parameters: Sequence[str]) -> None:
        self.names = names
        self._own = Namespace(name for name in parameters if spelled(name) == name)
        self.parameters = {
            name: name if spelled(name) == name else self._own.take(spelled(name)) for name in parameters
        }
        self._known = {(role, name): own for name, own in self.parameters.items() for role in ("tensor", "number")}
        names.locals.update(self.parameters.values())

    def __call__(self, role: str, name: str, wish: str | None = None) -> str:
        if (role, name) not in self._known:
            self._known[role, name] = self.fresh(wish or name)
        return self._known[role, name]

    def fresh(self, wish: str) -> str:
        wish = (
            wish if wish.isidentifier() and wish[0] != "_" else re.sub(r"^[\d_]*|\W", "_", wish).strip("_") or "value"
        )
        name = self._own.take(wish + "_" * (wish in AMBIGUOUS), self.names.taken)
        self.names.locals.add(name)
        return name


def _escaped(text: str) -> str:
    return "".join(c if c.isprintable() and c != "\\" else c.encode("unicode_escape").decode() for c in text)


def quoted(text: str) -> str:
    return '"' + _escaped(text).replace('"', '\\"') + '"'


def docstring(text: str) -> list[str]:
    lines = [_escaped(line.rstrip()).replace('""', '"\\"').replace('""', '\\""') for line in text.strip().split("\n")]
    lines[0] = '"""' + lines[0].replace('"', '\\"', lines[0].startswith('"'))
    return [lines[0] + '"""'] if len(lines) == 1 and not lines[0].endswith('"') else [*lines, '"""']


def tupled(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def indented(lines: Iterable[str], depth: int = 1) -> list[str]:
    return [INDENT * depth + line if line else line for line in lines]


def folded(line: str) -> list[str]:
    """A statement that is too long, broken at the commas or the `and`s of its widest bracket."""
    body = line.lstrip()
    if len(line) <= WIDTH:
        return [line]
    margin = line[: len(line) - len(body)]
    brackets = _brackets(body)
    for mark in (" and ", ", ", " + "):
        found = [(end - start, start, end, cuts[mark]) for start, end, cuts in brackets if cuts.get(mark)]
        if found:
            break
    else:
        return [line]
    _, start, end, cuts = max(found)
    keep = 1 if mark == ", " else 0
    edges = [start + 1, *(cut + keep for cut in cuts), end]
    rows = [""]
    for low, high in pairwise(edges):
        item = body[low:high].strip() + "," * (keep and high == end and body[end - 1] != ",")
        if rows[-1] and len(margin + INDENT + rows[-1]) + 1 + len(item) > WIDTH:
            rows.append("")
        rows[-1] += " " * bool(rows[-1]) + item
    inner = [part for row in rows for part in folded(margin + INDENT + row)]
    return [margin + body[: start + 1], *inner, margin + body[end:]]


def _brackets(text: str) -> list[tuple[int, int, dict[str, list[int]]]]:
    """The outermost brackets, each with the places directly inside it where a line can break."""
    found: list[tuple[int, int, dict[str, list[int]]]] = []
    cuts: dict[str, list[int]] = {}
    depth, start, place = 0, 0, 0
    while place < len(text) and text[place] != "#":
        if text[place] == '"':
            place += 1
            while place < len(text) and text[place] != '"':
                place += 1 + (text[place] == "\\")
        elif text[place] in "([{":
            start, cuts = (start, cuts) if depth else (place, {})
            depth += 1
        elif text[place] in ")]}":
            depth -= 1
            found += [(start, place, cuts)] * (depth == 0)
        elif depth == 1:
            for mark in (" and ", ", ", " + "):
                if text.startswith(mark, place):
                    cuts.setdefault(mark, []).append(place)
        place += 1
    return found


def laid_out(lines: Iterable[str]) -> list[str]:
    """The lines with each long statement folded, and docstrings as they are."""
    result: list[str] = []
    in_docstring = False
    for line in lines:
        result += [line] if in_docstring or '"""' in line or line.lstrip().startswith("#") else folded(line)
        if not line.lstrip().startswith("#"):
            in_docstring ^= line.count('"""') % 2 == 1
    return result
