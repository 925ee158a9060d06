"""Finds the values of a graph whose last bit matters, where a region on its own could not tell.

Other 16-bit values stay in f32, and other quotients keep their fast form.
"""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from topsc.capture.aten import terms
from topsc.capture.aten.terms import Formula, Leaf, Stored, Term, walk
from topsc.capture.trace import reasons
from topsc.capture.trace.nodes import is_traceable
from topsc.capture.trace.roles import Covered, Kept, Role

_STEPS = re.compile(r"[<>%]|==|!=|//|\b(floor|sign|abs|relu|clamp|maximum|minimum)\(")
_MAGNIFIERS = re.compile(r"\*\* \{|\b(exp|expm1|(log_)?softmax|r?sqrt|log|sin|cos)\(")
_SMOOTH = (None, *reasons.HEAVY, reasons.RANDOM, reasons.MUTATION, reasons.FEW_ELEMENTS)
"""Any other call that stays with PyTorch may be a step: a sort, a histogram, a rounding."""


class Precision:
    """`breaks` says that the graph ends at a graph break, after which anything may be done with its results."""

    def __init__(self, roles: Mapping[fx.Node, Role], breaks: bool) -> None:
        self._made = {node: role.terms for node, role in roles.items() if not isinstance(role, Kept)}
        self._first: dict[Term, Term] = {}
        equal: dict[Any, Term] = {}
        for term in walk((term for each in self._made.values() for term in each), self._inside):
            self._first[term] = equal.setdefault(self._structure(term), term)
        self._order = list(equal.values())

        def may_step(user: fx.Node) -> bool:
            role = roles[user]
            if user.op == "output":
                return breaks
            return isinstance(role, Kept) and role.reason not in _SMOOTH and is_traceable(user)

        outside = self._read_by(lambda user: user not in self._made)
        readers = Counter([*outside, *(operand for term in self._order for operand in self._operands(term))])
        widened = (term for term in self._order if isinstance(term, Formula) and term.name == "converted")
        shared = {term for term in self._order if readers[term] > 1}.union(*map(self._operands, widened))
        written = (role.terms[0] for role in roles.values() if isinstance(role, Covered) and role.into)
        shared.update(map(self._resolved, written))
        self._stepping = self._under(self._read_by(may_step), _is_step)
        self._rounded = self._under(self._stepping, _magnifies) | self._moved_into(shared)

    def is_rounded(self, term: Stored) -> bool:
        """Whether it has several readers, which must all see one value, or reaches what would magnify an error."""
        return self._first[term] in self._rounded

    def is_exact(self, result: Term) -> bool:
        """Whether a region's result goes on to a step, which the region must be told of."""
        term = self._resolved(result)
        inner = self._resolved(term.operands[0]) if isinstance(term, Stored) else term
        return term in self._stepping and not _is_step(inner)

    def _inside(self, term: Term) -> Term:
        while isinstance(term, Leaf) and term.node in self._made:
            term = self._made[term.node][term.item or 0]
        return term

    def _resolved(self, term: Term) -> Term:
        """One term for all those that are written alike, since they become one value."""
        return self._first[self._inside(term)]

    def _structure(self, term: Term) -> Any:
        operands = tuple(self._resolved(x) if isinstance(x, Term) else repr(x) for x in term.operands)
        others = (getattr(term, field.name) for field in dataclasses.fields(term) if field.name != "operands")
        return type(term), operands, *map(repr, others)

    def _operands(self, term: Term) -> set[Term]:
        return {self._resolved(x) for x in term.operands if isinstance(x, Term) and x.dtype.is_floating_point}

    def _read_by(self, test: Callable[[fx.Node], bool]) -> set[Term]:
        read = (term for node, made in self._made.items() if any(map(test, node.users)) for term in made)
        return {self._resolved(term) for term in read if term.dtype.is_floating_point}

    def _under(self, roots: set[Term], is_sensitive: Callable[[Term], bool]) -> set[Term]:
        """The roots, the operands of sensitive terms, and all that flows into either."""
        found = set(roots)
        for term in reversed(self._order):
            if term in found or is_sensitive(term):
                found |= self._operands(term)
        return found

    def _moved_into(self, roots: set[Term]) -> set[Term]:
        found = set(roots)
        for term in reversed(self._order):
            if term in found and terms.only_moves(term):
                found |= self._operands(term)
        return found


def _is_step(term: Term) -> bool:
    if isinstance(term, terms.Reduce) and term.function in ("max", "min"):
        return True
    if term.dtype in terms.FLOAT8:
        return True
    return not term.dtype.is_floating_point or bool(isinstance(term, Formula) and _STEPS.search(term.template))


def _magnifies(term: Term) -> bool:
    if isinstance(term, terms.Reduce):
        return term.function == "logsumexp"
    return bool(isinstance(term, Formula) and _MAGNIFIERS.search(term.template))
