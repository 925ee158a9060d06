"""The table of rewrite rules. A rule gives a simpler node of the same value, or None where it does not apply."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from topsc.dsl.ir.graph import Node

Rule = Callable[[Any], Node | None]
_R = TypeVar("_R", bound=Rule)

RULES: dict[type[Node], list[Rule]] = defaultdict(list)
"""Tried in order, on a node whose operands are already simplified."""
EARLY_RULES: dict[type[Node], list[Rule]] = defaultdict(list)
"""Also tried before the operands are simplified, which would take quadratic time on a long chain."""


def rewrites(*kinds: type[Node], early: bool = False) -> Callable[[_R], _R]:
    def register(rule: _R) -> _R:
        for kind in kinds:
            RULES[kind].append(rule)
            if early:
                EARLY_RULES[kind].append(rule)
        return rule

    return register
