"""Python's spelling of names and text, such that nothing from a spec can become code."""

from __future__ import annotations

import builtins
import keyword
import math
import re
from collections.abc import Iterable, Sequence

from topsc.dsl.check.signature import Parameter
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.text.names import unused_name
from topsc.dsl.text.wrap import INDENT, WIDTH
from topsc.export.support.definitions import SUPPORT

AMBIGUOUS = ("l", "I", "O")
MODULES = ("math", "numbers", "torch", "triton", "tl")
_NAME = re.compile(r'"(?:[^"\\]|\\.)*"|\.\w+|(\w+)')


def spelled(name: str) -> str:
    """A name from a spec, unless Python keeps it for itself."""
    return f"{name}_" if keyword.iskeyword(name) or name == "__debug__" else name


class Namespace:
    """Hands out names that are not taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*keyword.kwlist, *taken}

    def take(self, wish: str, avoiding: Iterable[str] = ()) -> str:
        return unused_name(wish, self.taken, set(avoiding))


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
    """The variables of one op's functions. A parameter keeps its own name, in its role of a tensor or a number."""

    def __init__(self, names: Globals, parameters: Sequence[Parameter]) -> None:
        self.names = names
        self._own = Namespace(p.name for p in parameters if spelled(p.name) == p.name)
        self.parameters = {
            p.name: p.name if spelled(p.name) == p.name else self._own.take(spelled(p.name)) for p in parameters
        }
        self._known = {
            ("tensor" if p.kind == "tensor" else "number", p.name): self.parameters[p.name] for p in parameters
        }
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
    lines = [re.sub('"(?=")', r'\\"', _escaped(line.rstrip())) for line in text.strip().split("\n")]
    lines[0] = '"""' + lines[0]
    return [lines[0] + '"""'] if len(lines) == 1 and not lines[0].endswith('"') else [*lines, '"""']


def tupled(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def unpacked(names: Sequence[str]) -> str:
    """In brackets if there is one name, or if the line may have to be folded."""
    text = ", ".join(names)
    return tupled(names) if len(names) == 1 or len(text) > WIDTH - 30 else text


def constancy(text: str) -> int:
    """2 for a number and 1 for names in capitals, which linters take for constants and want on the right."""
    names = re.findall(r"(?<![\w.])[^\W\d]\w*", text)
    return int(all(map(str.isupper, names))) if names else 2


def condition(keyword: str, tests: Sequence[str]) -> str:
    return f"{keyword} {' and '.join(dict.fromkeys(tests))}:"


def mentioned(lines: Iterable[str]) -> set[str]:
    return set(_NAME.findall(" ".join(lines)))


def without_unread(lines: Sequence[str], tests: Sequence[str] = ()) -> list[str]:
    """The statements, less the outermost assignments that neither a later one nor a test reads."""
    kept: list[str] = []
    read = mentioned(tests)
    for line in reversed(lines):
        if assignment := re.fullmatch(r"(\w+(?:, \w+)*) = (.*)", line):
            targets = [name if name in read else "_" for name in assignment[1].split(", ")]
            if set(targets) == {"_"}:
                continue
            line = f"{', '.join(targets)} = {assignment[2]}"
        read.update(_NAME.findall(line))
        kept.append(line)
    return kept[::-1]


def indented(lines: Iterable[str], depth: int = 1) -> list[str]:
    return [INDENT * depth + line if line else line for line in lines]
