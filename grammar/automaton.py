"""Runs the LALR tables that Lark has built.

Lark's own loop calls back for every rule, and a name passes through a dozen rules of precedence that only hand it on.
That is most of the time of a parse, and here the whole dozen costs one look-up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from itertools import chain
from typing import Any

import lark
from lark.grammar import Rule

from topsc.grammar.building import Word

Reduction = tuple[int, str, Callable[[list[Any]], Any] | None]
"""How many parts a rule has, its name, and what builds its value, unless that is its only part."""


class Automaton:
    def __init__(self, parser: lark.Lark) -> None:
        tables: Any = parser.parse_interactive("").parser_state.parse_conf
        kinds = {terminal.name: terminal.pattern.value for terminal in parser.terminals}

        def reduction(rule: Rule) -> Reduction:
            parts = rule.expansion
            hands_on = len(parts) == 1 and rule.options.expand1 and not rule.alias and parts[0].name[0] != "_"
            return len(parts), str(rule.origin.name), None if hands_on else tables.callbacks[rule]

        self.start, self.end = tables.start_state, tables.end_state
        self.actions: dict[int, dict[str, int | Reduction]] = {}
        self.successors: dict[int, dict[str, int]] = {}
        for state, row in tables.states.items():
            self.actions[state] = {
                kinds.get(name, str(name)): reduction(to) if isinstance(to, Rule) else to
                for name, (_, to) in row.items()
                if name.isupper()
            }
            self.successors[state] = {str(name): to for name, (_, to) in row.items() if not name.isupper()}
        self._handed_on = cache(self._hand_on)

    def _hand_on(self, below: int, name: str, kind: str) -> int:
        """The state once a value of this name has been through all the rules that only hand it on, before `kind`."""
        state = self.successors[below][name]
        action = self.actions[state].get(kind)
        return self._hand_on(below, action[1], kind) if isinstance(action, tuple) and action[2] is None else state

    def run(self, words: Iterable[Word], last: Word) -> tuple[Any, ...] | int:
        """The items that the words make, or the place of the first that does not fit. `last` is of kind `$END`."""
        actions, successors, end, handed_on = self.actions, self.successors, self.end, self._handed_on
        below: list[int] = []
        values: list[Any] = []
        state = self.start
        for position, word in enumerate(chain(words, [last])):
            kind = word.kind
            while isinstance(action := actions[state].get(kind), tuple):
                count, name, build = action
                if build is None:
                    state = handed_on(below[-1], name, kind)
                    continue
                if count:
                    values[-count:] = [build(values[-count:])]
                    del below[len(values) :]
                else:
                    values.append(build([]))
                    below.append(state)
                state = successors[below[-1]][name]
                if state == end:
                    return values[-1]
            if action is None:
                return position
            values.append(word)
            below.append(state)
            state = action
        raise AssertionError("the end is accepted or refused, and never shifted")
