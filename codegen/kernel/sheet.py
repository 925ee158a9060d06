"""The lines of a function being written: nested loops, names, and expressions that know their shape and scope."""

from __future__ import annotations

import builtins
import keyword
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from topsc.codegen.kernel.library import HELPERS
from topsc.grammar.source import Span

ATOM, PRODUCT, SUM, AND, XOR, OR, COMPARISON = 7, 6, 5, 4, 3, 2, 1
_BINDING = {"*": PRODUCT, "/": PRODUCT, "//": PRODUCT, "%": PRODUCT, "+": SUM, "-": SUM, "&": AND, "^": XOR, "|": OR}
_LAUNCH_OPTIONS = ("grid", "warmup", "debug", "stream", "device", "num_warps", "num_stages", "num_ctas", "maxnreg")
RESERVED = frozenset(
    [*keyword.kwlist, *dir(builtins), "tl", "triton", "torch", "self", "l", "O", "I", *_LAUNCH_OPTIONS, *HELPERS]
)


@dataclass(frozen=True, order=True)
class Axis:
    """An axis of a tile, whose length is the text `length`."""

    position: int
    length: str


@dataclass(frozen=True)
class Code:
    """An expression. It has a dimension for each of `axes` only, and can be placed `depth` loops in, or deeper.

    A `weak` one is a Python number to Triton, with no methods, which takes the type of what it meets.
    """

    text: str
    axes: tuple[Axis, ...] = ()
    depth: int = 0
    binding: int = ATOM
    weak: bool = False

    def at(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"

    def over(self, axes: tuple[Axis, ...]) -> Code:
        """The same value, ready to broadcast over more axes. Leading ones need no mention."""
        if len(self.axes) in (0, len(axes)) or axes[-len(self.axes) :] == self.axes:
            return self
        subscript = ", ".join(":" if axis in self.axes else "None" for axis in axes)
        return replace(self, text=f"{self.at(ATOM)}[{subscript}]", axes=axes, binding=ATOM)


def together(codes: Iterable[Code]) -> tuple[list[Code], tuple[Axis, ...], int]:
    """Operands made to broadcast with one another, and the axes and depth of what is made from them."""
    codes = list(codes)
    axes = codes[0].axes if len(codes) == 1 else tuple(sorted({axis for code in codes for axis in code.axes}))
    return [code.over(axes) for code in codes], axes, max((code.depth for code in codes), default=0)


def infix(left: Code, op: str, right: Code) -> Code:
    (left, right), axes, depth = together((left, right))
    binding = _BINDING.get(op, COMPARISON)
    text = f"{left.at(binding + (binding == COMPARISON))} {op} {right.at(binding + 1)}"
    return Code(text, axes, depth, binding, left.weak and right.weak)


def call(function: str, *args: Code | str) -> Code:
    """An element-wise call. Plain strings are passed as they are."""
    codes, axes, depth = together(arg for arg in args if isinstance(arg, Code))
    texts = [arg if isinstance(arg, str) else codes.pop(0).text for arg in args]
    return Code(f"{function}({', '.join(texts)})", axes, depth)


def chain(op: str, codes: Iterable[Code]) -> Code | None:
    """All operands under one operator, broadcast once."""
    parts, axes, depth = together(codes)
    if len(parts) < 2:
        return parts[0] if parts else None
    binding = _BINDING[op]
    text = f" {op} ".join(part.at(binding + bool(at)) for at, part in enumerate(parts))
    return Code(text, axes, depth, binding)


def shape_of(axes: Iterable[Axis], *more: str) -> str:
    return f"[{', '.join([*(axis.length for axis in axes), *more])}]"


def widened(code: Code, axes: tuple[Axis, ...]) -> Code:
    """A value that really has these axes, where broadcasting would not give it them."""
    if code.axes == axes:
        return code
    missing = code.axes and len(code.axes) < len(axes)
    subscript = f"[{', '.join(':' if axis in code.axes else 'None' for axis in axes)}]" if missing else ""
    return Code(
        f"tl.broadcast_to({code.at(ATOM) if missing else code.text}{subscript}, {shape_of(axes)})", axes, code.depth
    )


def permuted(code: Code, axes: tuple[Axis, ...]) -> Code:
    if code.axes == axes:
        return code
    return Code(f"tl.permute({code.text}, {[code.axes.index(axis) for axis in axes]})", axes, code.depth)


def identifier(text: str) -> str:
    """A name that Python, Triton and PTX all accept."""
    plain = unicodedata.normalize("NFKD", text.replace("ß", "ss")).encode("ascii", "ignore").decode()
    plain = re.sub(r"[\W_]+", "_", plain).strip("_")[:48] or "value"
    return f"n{plain}" if plain[0].isdigit() else f"{plain}_" if plain in RESERVED else plain


def printable(text: str) -> str:
    """Text from a spec as one line, which can end neither a comment nor a docstring."""
    return "".join(c if c.isprintable() else " " for c in text).replace("\\", "/").replace('"""', "'''").strip()


class Names:
    """Hands out names. One that a closed loop used is free again at that depth, but not further out, where Triton
    would take it for a variable that the loop carries."""

    def __init__(self) -> None:
        self._free_from: dict[str, float] = {}
        self._tries: dict[str, int] = {}

    def take(self, hint: str, depth: int = 0) -> str:
        name = stem = identifier(hint)
        number = self._tries.get(stem, 1)
        while self._free_from.get(name, 0) > depth:
            number += 1
            name = f"{stem.rstrip('_')}_{number}"
        self._tries[stem] = max(1, number - 8)
        self._free_from[name] = float("inf")
        return name

    def release(self, name: str, depth: int) -> None:
        self._free_from[name] = depth


@dataclass(frozen=True)
class Line:
    text: str
    span: Span | None = None

    def indented(self) -> Line:
        return replace(self, text="    " + self.text)


@dataclass
class Scope:
    """`known` holds whatever the writer wants to look up for as long as the scope is open."""

    lines: list[Line] = field(default_factory=list)
    known: dict[Any, Any] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    after: list[Callable[[], None]] = field(default_factory=list)
    quoted: set[tuple[str, int]] = field(default_factory=set)


class Sheet:
    """A loop's lines join its parent's when it closes, so a line written further out lands before the loop."""

    def __init__(self) -> None:
        self.scopes = [Scope()]
        self.names = Names()
        self.helpers: set[str] = set()

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    def find(self, key: Any) -> Any:
        return next((scope.known[key] for scope in reversed(self.scopes) if key in scope.known), None)

    def keep(self, key: Any, code: Code) -> Code:
        self.scopes[code.depth].known[key] = code
        return code

    def write(self, text: str, depth: int | None = None, span: Span | None = None) -> None:
        """Adds a line, under the spec's own statement the first time that one is met."""
        scope = self.scopes[self.depth if depth is None else depth]
        is_heading = span is not None and span.line_text.startswith("op ")  # a gradient stems from its parameter
        if span is not None and not is_heading and (span.source.name, span.line) not in scope.quoted:
            scope.quoted.add((span.source.name, span.line))
            quote = printable(span.line_text)
            scope.lines.append(Line(f"# {quote if len(quote) <= 104 else quote[:101] + '...'}", span))
        scope.lines.append(Line(text, span))

    def fresh(self, hint: str, depth: int) -> str:
        name = self.names.take(hint, depth)
        self.scopes[depth].names.append(name)
        return name

    def variable(self, hint: str, code: Code, span: Span | None = None) -> Code:
        """A new name for a value, which may be assigned again."""
        name = self.fresh(hint, code.depth)
        self.write(f"{name} = {code.text}", code.depth, span)
        return Code(name, code.axes, code.depth)

    def define(self, hint: str, code: Code, span: Span | None = None) -> Code:
        """A name for a value, as far out as it can go; the same text is worked out once."""
        if code.text.isidentifier() or code.weak:
            return code
        return self.find(code.text) or self.keep(code.text, self.variable(hint, code, span))

    def unpack(self, hints: Iterable[str], code: Code) -> list[Code]:
        names = [self.fresh(hint, code.depth) for hint in hints]
        self.write(f"{', '.join(names)} = {code.text}", code.depth)
        return [Code(name, code.axes, code.depth) for name in names]

    def helper(self, name: str, *args: Code | str) -> Code:
        self.helpers.add(name)
        return call(name, *args)

    def open(self) -> None:
        self.scopes.append(Scope())

    def close(self, before: Iterable[str], last: str) -> None:
        """Ends a loop that starts with the lines `before` and whose body ends with `last`."""
        scope = self.scopes.pop()
        self.scopes[-1].lines += [*map(Line, before), *(line.indented() for line in (*scope.lines, Line(last)))]
        for name in scope.names:
            self.names.release(name, self.depth + 1)
        for action in scope.after:
            action()
