"""Checks what an op leaves behind: the last values of its `mut` parameters, and the gradients of its backward block."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from topsc.dsl.check.matching import Scope
from topsc.dsl.check.signature import Parameter, Signature
from topsc.dsl.ir.algebra import cast
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Input, Node
from topsc.dsl.semantics import equating, overriding
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.values import (
    UNKNOWN,
    Mistake,
    Placed,
    UnknownList,
    Value,
    count,
    is_number,
    is_tensor,
    kind_of,
)
from topsc.grammar import syntax


def _node(value: Value) -> Node:
    return value.node if isinstance(value, Placed) else value


def _is_unknown(value: Value) -> bool:
    return value is UNKNOWN or isinstance(value, UnknownList)


def _pairs(context: Context, old: Value, new: Value, what: str) -> Iterator[tuple[Node, Node]]:
    """Each tensor of a parameter, with the one of the same shape that stands in its place in `new`."""
    if isinstance(old, UnknownList) and is_tensor(new):
        raise Mistake(f"{what} must be a list, but is a tensor")
    if old is None or _is_unknown(old) or new is UNKNOWN or (isinstance(old, list) and _is_unknown(new)):
        return
    if isinstance(old, list):
        if not isinstance(new, list | tuple) or len(new) != len(old):
            given = f"has {len(new)}" if isinstance(new, list | tuple) else f"is {kind_of(new)}"
            raise Mistake(f"{what} must be a list of {count(len(old), 'tensor')}, but {given}")
        for place, (mine, theirs) in enumerate(zip(old, new, strict=True)):
            yield from _pairs(context, mine, theirs, f"item {place} of {what}")
        return
    if not is_tensor(new):
        raise Mistake(
            f"{what} must be a tensor, but is {kind_of(new)}",
            "to fill a tensor, write x[...] = 0" if is_number(new) else None,
        )
    new = _node(new)
    mistake = partial(Mistake, f"{what} must be {context.shape(old.shape)}, but is {context.shape(new.shape)}")
    if len(old.shape) != len(new.shape):
        raise mistake()
    for a, b in zip(old.shape, new.shape, strict=True):
        equating.equate(context, a, b, f"{what} has its parameter's shape", mistake)
    yield old, new


def stored(context: Context, name: str, old: Value, new: Value) -> Value:
    """What a `mut` argument holds after the call."""
    pairs = list(_pairs(context, old, new, f"the last value of {name}"))
    if old is None or not pairs:
        return old
    values = [after if after.dtype is before.dtype else cast(after, before.dtype) for before, after in pairs]
    return values if isinstance(old, list) else values[0]


class OwnGradient:
    """Stands between an op's results and its backward block, whose `scope` has the cotangents."""

    def __init__(self, context: Context, block: syntax.Backward, value: Value) -> None:
        self.context, self.value = context, value
        self.cotangents: list[Input] = []
        self.results: list[Node] = []
        names = [name.name for name in block.cotangents]
        if len(set(names)) < len(names):
            raise Mistake(f"there are two cotangents called {max(names, key=names.count)}", span=block.span)
        items = list(value) if isinstance(value, tuple) else [value]
        if value is UNKNOWN or (len(items) != len(names) and any(item is UNKNOWN for item in items)):
            self.scope: Scope = dict.fromkeys(names, UNKNOWN)
            return
        self.places = [place for place, item in enumerate(items) if len(items) == len(names) or self._is_float(item)]
        if len(self.places) != len(names):
            message = f"backward names {count(len(names), 'cotangent')}, but the op has "
            raise Mistake(message + count(len(self.places), "float result"), span=block.span)
        self.scope = {name: _mapped(self._cotangent, items[at]) for name, at in zip(names, self.places, strict=True)}

    def _is_float(self, item: Value) -> bool:
        if isinstance(item, list | tuple | UnknownList):
            return any(map(self._is_float, [item.item] if isinstance(item, UnknownList) else item))
        return item is UNKNOWN or (
            is_tensor(item) and (_node(item).dtype.is_float or self.context.is_open(_node(item)))
        )

    def _cotangent(self, result: Node) -> Node:
        self.cotangents.append(overriding.formal(self.context, result))
        self.results.append(result)
        return self.cotangents[-1]

    def attached(self, signature: Signature, arguments: Scope, returned: Value) -> Value:
        """The op's results, with the gradients that the block has returned."""
        parameters = [parameter for parameter in signature.parameters if _may_be_float(parameter)]
        gradients = returned if isinstance(returned, tuple) else (returned,)
        if returned is UNKNOWN:
            return self.value
        if len(gradients) != len(parameters):
            names = ", ".join(parameter.name for parameter in parameters)
            message = f"backward returns {count(len(gradients), 'gradient')}, but the op has "
            hint = f"return one for each of {names}, or None in its place; a tensor that is declared i64 needs none"
            raise Mistake(message + count(len(parameters), "float tensor parameter"), hint)
        pairs: list[tuple[Node, Node]] = []
        for place, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
            try:
                if gradient is not None:
                    pairs += _pairs(
                        self.context, arguments[parameter.name], gradient, f"the gradient of {parameter.name}"
                    )
            except Mistake as mistake:
                mistake.item = place if isinstance(returned, tuple) else None
                raise
        if self.context.static:
            return self.value
        made = iter(overriding.with_gradients(self.context, self.results, self.cotangents, pairs))
        items = list(self.value) if isinstance(self.value, tuple) else [self.value]
        for place in self.places:
            items[place] = _mapped(lambda _: next(made), items[place], keeps_wishes=True)
        return tuple(items) if isinstance(self.value, tuple) else items[0]


def _may_be_float(parameter: Parameter) -> bool:
    return parameter.kind in ("tensor", "list") and not (
        isinstance(parameter.dtype, DType) and not parameter.dtype.is_float
    )


def _mapped(change: Callable[[Node], Node], item: Value, keeps_wishes: bool = False) -> Value:
    if isinstance(item, list | tuple) and any(map(is_tensor, item)):
        return [_mapped(change, each, keeps_wishes) for each in item]
    if isinstance(item, Placed) and item.alias == "must":
        raise Mistake("an op with a backward block cannot return a view", "drop view()")
    if isinstance(item, Placed):
        return replace(item, node=change(item.node)) if keeps_wishes else change(item.node)
    return change(item) if isinstance(item, Node) else item
