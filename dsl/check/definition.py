"""An op, ready to be inlined."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from topsc.dsl.check.signature import Signature
from topsc.grammar import syntax


@dataclass(eq=False)
class Definition:
    """`visible` holds the ops that its body can call. One that is None, or is not `sound`, has reported mistakes."""

    op: syntax.Op
    signature: Signature
    visible: Mapping[str, Definition | None] = field(repr=False)
    in_prelude: bool = False
    sound: bool = True
    steps: int = 0
    """Expressions in its body, with calls inlined."""

    @property
    def name(self) -> str:
        return self.op.name.name
