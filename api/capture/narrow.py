"""Finds the 16-bit values that a region must round where eager does. The others stay in f32, which is quicker."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

from torch import fx

from topsc.capture import terms
from topsc.capture.roles import Kept, Role
from topsc.capture.terms import Leaf, Stored, Term, walk

_SENSITIVE = re.compile(r"[<>%]|==|!=|//|\b(floor|sign|abs|relu|clamp|maximum|minimum|exp|(log_)?softmax)\(")
_SENSITIVE_REDUCTIONS = ("max", "min", "logsumexp")


def to_round(roles: Mapping[fx.Node, Role]) -> set[Term]:
    """Those that have several readers, which must all see one value, and those whose last bit can matter.

    It can on the way to a comparison, a step or a kink, or to an `exp`, which magnifies it.
    """
    made = {node: role.terms for node, role in roles.items() if not isinstance(role, Kept)}

    def resolve(term: Term) -> Term:
        while isinstance(term, Leaf) and term.node in made:
            term = made[term.node][term.item or 0]
        return term

    def operands(term: Term) -> set[Term]:
        return {resolve(x) for x in term.operands if isinstance(x, Term) and x.dtype.is_floating_point}

    order = list(walk((term for each in made.values() for term in each), resolve))
    seen_outside = (node for node in made if any(user not in made for user in node.users))
    readers = Counter({resolve(term) for node in seen_outside for term in made[node]})
    readers.update(operand for term in order for operand in operands(term))
    shared = {term for term in order if readers[term] > 1}
    exact: set[Term] = set()
    for term in reversed(order):
        if term in exact or _is_sensitive(term):
            exact |= operands(term)
        if term in shared and terms.only_moves(term):
            shared |= operands(term)
    return {term for term in exact | shared if isinstance(term, Stored)}


def _is_sensitive(term: Term) -> bool:
    if isinstance(term, terms.Reduce) and term.function in _SENSITIVE_REDUCTIONS:
        return True
    return not term.dtype.is_floating_point or bool(
        isinstance(term, terms.Formula) and _SENSITIVE.search(term.template)
    )
