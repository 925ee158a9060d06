"""Pairs the arguments of a call with the parameters of an op or builtin, by Python's rules."""

from __future__ import annotations

from functools import lru_cache
from inspect import Parameter as Formal

from topsc.dsl.builtins import Builtin
from topsc.dsl.check.definition import Definition
from topsc.dsl.semantics import hints
from topsc.dsl.semantics.values import Mistake, count
from topsc.grammar import syntax


def starts_with_a_list(callee: Builtin | Definition) -> bool:
    if isinstance(callee, Builtin):
        return [formal.name for formal in callee.formals[:1]] == ["xs"]
    return [parameter.kind for parameter in callee.signature.parameters[:1]] == ["list"]


@lru_cache(maxsize=256)
def _formals(callee: Builtin | Definition) -> tuple[list[str], list[str], list[str], list[int]]:
    """The parameters that can be given by place, those that can by name, those that must be given, and all kinds."""
    if isinstance(callee, Builtin):
        kinds = {formal.name: formal.kind for formal in callee.formals}
        needed = [f.name for f in callee.formals if f.default is f.empty and f.kind is f.POSITIONAL_OR_KEYWORD]
    else:
        kinds = {parameter.name: Formal.POSITIONAL_OR_KEYWORD for parameter in callee.signature.parameters}
        needed = [parameter.name for parameter in callee.signature.parameters if not parameter.has_default]
    positional = [name for name, kind in kinds.items() if kind is Formal.POSITIONAL_OR_KEYWORD]
    named = [name for name, kind in kinds.items() if kind in (Formal.POSITIONAL_OR_KEYWORD, Formal.KEYWORD_ONLY)]
    return positional, named, needed, list(kinds.values())


def pair(call: syntax.Call, callee: Builtin | Definition) -> dict[str, syntax.Expression]:
    """The expression for each parameter that is given one. Those for a `*` are numbered."""
    positional, named, needed, kinds = _formals(callee)

    def wrong(message: str, node: syntax.Expression, hint: str | None = None) -> Mistake:
        return Mistake(message, hint or f"it is {callee.name}({', '.join(named)})", span=node.span, spelling=True)

    paired: dict[str, syntax.Expression] = {}
    hint: str | None
    after_keyword = False
    for position, argument in enumerate(call.arguments):
        if isinstance(argument, syntax.Keyword):
            after_keyword = True
            if argument.name in paired:
                raise wrong(f"{callee.name} is given {argument.name} twice", argument)
            if argument.name not in named and Formal.VAR_KEYWORD not in kinds:
                hint = hints.for_keyword(argument.name, named)
                raise wrong(f"{callee.name} has no parameter {argument.name}", argument, hint)
            paired[argument.name] = argument.value
        elif after_keyword:
            raise wrong("an argument without a name cannot follow one with a name", argument)
        elif Formal.VAR_POSITIONAL in kinds:
            paired[str(position)] = argument
        elif position < len(positional):
            paired[positional[position]] = argument
        else:
            listed = positional[1:2] in (["shape"], ["axes"])
            hint = f"put the {positional[1]} in square brackets" if listed else None
            message = f"{callee.name} takes at most {count(len(positional), 'argument')} without a name"
            raise wrong(message, argument, hint)
    if missing := [name for name in needed if name not in paired]:
        raise wrong(f"{callee.name} needs {' and '.join(missing)}", call)
    return paired
