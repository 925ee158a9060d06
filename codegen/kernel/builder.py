"""Builds a function's statements: nested loops, and a name for each value, as far out as it can go."""

from __future__ import annotations

import builtins
import keyword
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from topsc.codegen.kernel.ir import Assignment, Comment, Expr, Loop, Statement
from topsc.codegen.kernel.library import HELPERS
from topsc.codegen.kernel.tiles import name
from topsc.grammar.source import Span

_LAUNCH_OPTIONS = ("grid", "warmup", "debug", "stream", "device", "num_warps", "num_stages", "num_ctas", "maxnreg")
RESERVED = frozenset(
    [*keyword.kwlist, *dir(builtins), "tl", "triton", "torch", "self", "l", "O", "I", *_LAUNCH_OPTIONS, *HELPERS]
)


def identifier(text: str) -> str:
    """A name that Python, Triton and PTX all accept."""
    plain = unicodedata.normalize("NFKD", text.replace("ß", "ss")).encode("ascii", "ignore").decode()
    plain = re.sub(r"[\W_]+", "_", plain).strip("_")[:48] or "value"
    return f"n{plain}" if plain[0].isdigit() else f"{plain}_" if plain in RESERVED else plain


class Names:
    """Hands out names. One that a closed loop used is free again at that depth, but not further out, where Triton
    would take it for a variable that the loop carries."""

    def __init__(self) -> None:
        self._free_from: dict[str, float] = {}
        self._tries: dict[str, int] = {}

    def take(self, hint: str, depth: int = 0) -> str:
        taken = stem = identifier(hint)
        number = self._tries.get(stem, 1)
        while self._free_from.get(taken, 0) > depth:
            number += 1
            taken = f"{stem.rstrip('_')}_{number}"
        self._tries[stem] = max(1, number - 8)
        self._free_from[taken] = float("inf")
        return taken

    def choose(self, wishes: Sequence[str], depth: int = 0) -> str:
        """The first wish that can be taken as it is; else the first that only needs a number."""
        usable = [wish for wish in wishes if wish not in RESERVED] or wishes
        return next((wish for wish in usable if self._free_from.get(identifier(wish), 0) <= depth), usable[0])

    def release(self, taken: str, depth: int) -> None:
        self._free_from[taken] = depth


@dataclass
class _Scope:
    """`known` holds whatever a writer wants to look up for as long as the scope is open."""

    statements: list[Statement] = field(default_factory=list)
    known: dict[Any, Any] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    after: list[Callable[[], None]] = field(default_factory=list)
    quoted: set[tuple[str, int]] = field(default_factory=set)


class FunctionBuilder:
    """A loop joins its parent's statements when it closes, so one that is written further out lands before the loop."""

    def __init__(self) -> None:
        self.scopes = [_Scope()]
        self.names = Names()

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    def find(self, key: Any) -> Any:
        return next((scope.known[key] for scope in reversed(self.scopes) if key in scope.known), None)

    def keep(self, key: Any, value: Expr) -> Expr:
        self.scopes[value.depth].known[key] = value
        return value

    def write(self, statement: Statement, depth: int | None = None) -> None:
        """Adds a statement, under the spec's own the first time that one is met."""
        scope, span = self.scopes[self.depth if depth is None else depth], statement.span
        is_heading = span is not None and span.line_text.startswith("op ")  # a gradient stems from its parameter
        if span is not None and not is_heading and (span.source.name, span.line) not in scope.quoted:
            scope.quoted.add((span.source.name, span.line))
            scope.statements.append(Comment(span.line_text, span=span))
        scope.statements.append(statement)

    def fresh(self, hint: str, depth: int) -> str:
        taken = self.names.take(hint, depth)
        self.scopes[depth].names.append(taken)
        return taken

    def unpack(self, hints: Iterable[str], value: Expr, span: Span | None = None) -> list[Expr]:
        """New names for the parts of a value, which may be assigned again."""
        targets = tuple(self.fresh(hint, value.depth) for hint in hints)
        self.write(Assignment(targets, value, span=span), value.depth)
        return [name(target, value.axes, value.depth) for target in targets]

    def define(self, hint: str, value: Expr, span: Span | None = None) -> Expr:
        """A name for a value. Equal values are worked out once."""
        if value.op == "name" or value.weak:
            return value
        return self.find(value) or self.keep(value, self.unpack([hint], value, span)[0])

    def open(self) -> None:
        self.scopes.append(_Scope())

    def close(self, loop: Loop) -> None:
        """Ends a loop, whose body is what was written since `open`."""
        scope = self.scopes.pop()
        self.scopes[-1].statements.append(replace(loop, body=tuple(scope.statements)))
        for taken in scope.names:
            self.names.release(taken, self.depth + 1)
        for action in scope.after:
            action()
