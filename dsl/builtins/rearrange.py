"""`rearrange`, in einops' notation: a reshape, a permutation and a reshape."""

from __future__ import annotations

import re
from functools import partial

from topsc.dsl.builtins.joins import stack
from topsc.dsl.builtins.table import builtin, convert
from topsc.dsl.ir.graph import Node
from topsc.dsl.semantics import equating, nodes
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.values import Mistake, Undecided, UnknownList, Value, count
from topsc.dsl.symbolic.facts import at_most
from topsc.dsl.symbolic.sizes import Size, product

Side = list[list[str] | str]
"""Each axis as the names that make it up; an ellipsis outside parentheses stands alone."""


def _bad_pattern(message: str, hint: str | None = None) -> Mistake:
    return Mistake(message, hint, argument="pattern", spelling=True)


def _parse(text: str) -> Side:
    side: Side = []
    group: list[str] | None = None
    for word in re.findall(r"\.\.\.|\w+|\S", text):
        if word == "(" and group is None:
            group = []
        elif word == ")" and group is not None:
            side.append(group)
            group = None
        elif word.isdigit() and word != "1":
            raise _bad_pattern(f"the pattern has an axis {word}", f"name it, and give its size: n={word}")
        elif not (word.isidentifier() or word in ("1", "...")):
            raise _bad_pattern(f"unexpected {word!r} in the pattern")
        elif group is not None:
            group += [word] * (word != "1")
        else:
            side.append(word if word == "..." else [word] * (word != "1"))
    if group is not None:
        raise _bad_pattern("a '(' in the pattern is never closed")
    return side


def _names(side: Side) -> list[str]:
    return [name for axis in side for name in ([axis] if isinstance(axis, str) else axis)]


def _sides(pattern: str, given: dict[str, Size]) -> tuple[Side, Side]:
    if pattern.count("->") != 1:
        raise _bad_pattern("the pattern needs one ->", 'as in "b s (h d) -> b h s d"')
    left, right = map(_parse, pattern.split("->"))
    before, after = _names(left), _names(right)
    for names in (before, after):
        if len(set(names)) < len(names):
            raise _bad_pattern(f"{max(names, key=names.count)} appears twice on one side of the pattern")
    if lone := sorted(set(before) ^ set(after)):
        hint = "rearrange keeps every element; use sum or broadcast to drop or add an axis"
        raise _bad_pattern(f"{lone[0]} is on only one side of the pattern", hint)
    if "..." in before and "..." not in left:
        raise _bad_pattern("on the left, ... cannot be in parentheses")
    for name in given:
        if name not in before:
            raise Mistake(f"the pattern has no axis {name}", argument=name, spelling=True)
    return left, right


def _expanded(side: Side, middle: list[str]) -> list[list[str]]:
    axes: list[list[str]] = []
    for axis in side:
        if isinstance(axis, str):
            axes += [[name] for name in middle]
        else:
            axes.append([part for name in axis for part in (middle if name == "..." else [name])])
    return axes


@builtin
def rearrange(context: Context, tensor: Value, pattern: str, **lengths: Size) -> Node:
    """As in einops, a list of tensors is stacked first."""
    left, right = _sides(pattern, lengths)
    is_list = isinstance(tensor, list | tuple | UnknownList)
    tensor = stack(context, tensor) if is_list else convert(context, "Node", tensor, "rearrange's tensor")
    spare = len(tensor.shape) - len(left) + ("..." in left)
    if spare < 0 or (spare and "..." not in left):
        if context.static and set(context.ellipsis) & set(tensor.shape):
            raise Undecided
        written = count(len(tensor.shape) - spare, "axis", "axes")
        actual = f"{context.name(tensor)} has {len(tensor.shape)}: {context.shape(tensor.shape)}"
        raise Mistake(f"the pattern has {written} on the left, but {actual}", argument="pattern")
    middle = [f"...{i}" for i in range(spare)]
    before, after = _expanded(left, middle), _expanded(right, middle)
    sizes = {name: context.extent(length, f"the size of {name}") for name, length in lengths.items()}

    def explain(axis: int, fault: str, known: Size) -> Mistake:
        where = f"axis {context.axis_number(axis, tensor.shape)} of {context.name(tensor)}"
        actual, group = context.show(tensor.shape[axis]), " ".join(before[axis])
        return Mistake(f"{where}, ({group}), has size {actual}, {fault} {context.show(known)}", argument="pattern")

    for axis, (names, whole) in enumerate(zip(before, tensor.shape, strict=True)):
        missing = [name for name in names if name not in sizes]
        known = product(sizes[name] for name in names if name in sizes)
        if len(missing) > 1:
            hint = f"give all but one, as in {missing[0]}=..."
            raise _bad_pattern(f"the sizes of {' and '.join(missing)} cannot both be inferred", hint)
        if missing:
            failure = partial(explain, axis, "which is no multiple of", known)
            if whole.divided(known) is None:
                context.require(at_most(1, known), "it is a divisor", failure)
            sizes[missing[0]] = equating.divide(context, whole, known, "rearrange divides the axis", failure)
        else:
            failure = partial(explain, axis, "but the pattern makes it", known)
            equating.equate(context, whole, known, "the pattern fits the axis", failure, "total")
    order = [name for names in before for name in names]
    apart = nodes.reshape(tensor, [sizes[name] for name in order])
    moved = nodes.permute(apart, [order.index(name) for names in after for name in names])
    return nodes.reshape(moved, [product(sizes[name] for name in names) for names in after])
