"""The join and cut family."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from topsc.dsl.builtins.lists import as_ints
from topsc.dsl.builtins.moves import inferred_position
from topsc.dsl.builtins.table import builtin, convert, register
from topsc.dsl.ir.algebra import promote
from topsc.dsl.ir.graph import Concat, Node, with_extent
from topsc.dsl.semantics import equating, nodes, operators, scalars
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.values import Mistake, Undecided, UnknownList, Value, count, is_integer, too_large
from topsc.dsl.symbolic.facts import at_most
from topsc.dsl.symbolic.sizes import ONE, Size, running_sums, same, size, total
from topsc.grammar import limits


def _chosen_axis(context: Context, x: Node, axis: int | None, order: str | None, extra: int = 0) -> int:
    if order is None:
        return context.axis(axis or 0, x, extra)
    if axis is not None:
        raise Mistake("give axis or order, not both", 'order="NCHW" is axis 1, and "NHWC" the last', argument="order")
    if order not in ("NCHW", "NHWC"):
        raise Mistake(f'order must be "NCHW" or "NHWC", but is "{order}"', argument="order")
    return context.axis(1 if order == "NCHW" else -1, x, extra)


def _parts(context: Context, xs: Value, axis: int | None, add_axis: bool, order: str | None) -> tuple[list[Node], int]:
    """The checked inputs of a join, with any new axis added, and the axis."""
    try:
        items = [context.sample(xs)] if isinstance(xs, UnknownList) else xs
        parts: list[Node] = convert(context, "list[Node]", items, "the first argument")
    except Mistake as mistake:
        mistake.argument = "xs"
        raise
    if not parts:
        raise Mistake("there is nothing to join: the list is empty", argument="xs")
    first = parts[0]
    if not first.shape and not add_axis:
        raise Mistake("0-d tensors have no axis to join along", "use stack, which adds one", argument="xs")
    along = _chosen_axis(context, first, axis, order, add_axis)
    for position, part in enumerate(parts):
        if len(part.shape) != len(first.shape):
            message = f"concat inputs differ in rank: input {position} has {context.rank(part)}, but input 0 has "
            label = _contrast(context, parts, position)
            raise Mistake(message + str(len(first.shape)), label=label, argument="xs", item=position)
        for other, (a, b) in enumerate(zip(first.shape, part.shape, strict=True)):
            if a != b and (add_axis or other != along):
                explain = partial(_differ, context, parts, position, other, None if add_axis else along)
                equating.equate(context, a, b, "concat inputs agree off the axis", explain)
    return [nodes.unsqueeze(part, along) for part in parts] if add_axis else parts, along


def _contrast(context: Context, parts: list[Node], position: int) -> str:
    return ", but ".join(
        f"{context.name(parts[i], f'input {i}')} is {context.shape(parts[i].shape)}" for i in (position, 0)
    )


def _differ(context: Context, parts: list[Node], position: int, axis: int, along: int | None) -> Mistake:
    first, part = parts[0].shape, parts[position].shape
    number = context.axis_number(axis, first)
    hint = "stacked inputs must have one shape"
    if along is not None:
        hint = f"only axis {context.axis_number(along, first)} may differ"
        facts = context.facts
        agree: Callable[[Size, Size], bool] = (lambda a, b: facts.peek(a) == facts.peek(b)) if facts else same
        if all(agree(a, b) for i, (a, b) in enumerate(zip(first, part, strict=True)) if i != axis):
            hint += f"; did you mean axis={number}?"
    message = (
        f"concat inputs differ on axis {number}: input {position} has size {context.show(part[axis])}, "
        f"but input 0 has size {context.show(first[axis])}"
    )
    return Mistake(message, hint, label=_contrast(context, parts, position), argument="xs", item=position)


@builtin
def concat(
    context: Context, xs: Value, axis: int | None = None, add_axis: bool = False, order: str | None = None
) -> Node:
    parts, along = _parts(context, xs, axis, add_axis, order)
    if isinstance(xs, UnknownList):
        return context.placeholder(parts[0], with_extent(parts[0].shape, along, context.stand_in()))
    dtype = operators.common_dtype(context, parts)
    joined = nodes.join([promote(part, dtype) for part in parts], along)
    scalars.bounded(context, joined.shape[along])
    if isinstance(joined, Concat) and len(parts) > 1:
        context.parts[joined] = sum(context.parts.get(p, 1) if getattr(p, "axis", None) == along else 1 for p in parts)
        if context.parts[joined] > limits.LIST_LENGTH:
            raise too_large("the number of parts in this concat and those nested in it", limits.LIST_LENGTH)
    return joined


@builtin
def stack(context: Context, xs: Value, axis: int = 0) -> Node:
    return concat(context, xs, axis, add_axis=True)


@builtin
def depth_concat(context: Context, xs: Value, order: str = "NCHW") -> Node:
    return concat(context, xs, order=order)


def _ranked(rank: int) -> Callable[..., Node]:
    def join(context: Context, xs: Value, axis: int = 0) -> Node:
        for position, part in enumerate(xs if isinstance(xs, list | tuple) else [getattr(xs, "item", None)]):
            if isinstance(part, Node) and len(part.shape) != rank:
                message = f"concat{rank}d needs inputs of rank {rank}, but input {position} has rank {len(part.shape)}"
                raise Mistake(message, argument="xs", item=position)
        return concat(context, xs, axis)

    return join


for _rank in (1, 2, 3, 4):
    register(f"concat{_rank}d", _ranked(_rank))


@builtin
def split_info(
    context: Context, xs: Value, axis: int | None = None, add_axis: bool = False, order: str | None = None
) -> Value:
    parts, along = _parts(context, xs, axis, add_axis, order)
    if isinstance(xs, UnknownList):
        return UnknownList(context.stand_in())
    return as_ints([part.shape[along] for part in parts])


@builtin
def concat_offsets(context: Context, xs: Value, axis: int | None = None, *, order: str | None = None) -> Value:
    sizes = split_info(context, xs, axis, order=order)
    return sizes if isinstance(sizes, UnknownList) else as_ints(running_sums(sizes)[:-1])


@builtin
def split(
    context: Context,
    x: Node,
    sizes: Value = None,
    axis: int | None = None,
    *,
    parts: Size | None = None,
    add_axis: bool = False,
    order: str | None = None,
    names_on_left: int | None = None,
) -> Value:
    if is_integer(sizes):
        n = str(sizes) if context.static else context.fix(sizes)
        hint = f"write parts={n} for {n} equal parts, as NumPy reads it; or, for parts of size {n} as in PyTorch, "
        raise Mistake(f"split(x, {n}) is ambiguous", hint + f"list the sizes: [{n}, {n}, ...]", argument="sizes")
    if sizes is not None and parts is not None:
        raise Mistake("give split sizes or parts, not both", argument="parts")
    along = _chosen_axis(context, x, axis, order)
    whole = x.shape[along]
    if isinstance(sizes, UnknownList):
        return _unknown_parts(context, x, along, add_axis)
    if sizes is not None:
        extents = _given_sizes(context, x, along, convert(context, "list[Size]", sizes, "split's sizes"), "split sizes")
        for extent in extents if add_axis else ():
            explain = partial(_not_one, context, extent)
            equating.equate(context, extent, ONE, "add_axis cuts parts of size 1", explain, "total")
    else:
        try:
            number = _part_count(context, parts, names_on_left, whole if add_axis else None)
        except Undecided:
            return _unknown_parts(context, x, along, add_axis)
        extents = [_equal_part(context, x, along, number, add_axis)] * number
    pieces = _cut(x, along, extents)
    return [nodes.reshape(piece, with_extent(x.shape, along)) for piece in pieces] if add_axis else pieces


def _not_one(context: Context, extent: Size) -> Mistake:
    return Mistake(f"with add_axis each size must be 1, but one is {context.show(extent)}", argument="sizes")


def _unknown_parts(context: Context, x: Node, axis: int, add_axis: bool = False) -> UnknownList:
    return UnknownList(context.placeholder(x, with_extent(x.shape, axis, *[context.stand_in()] * (not add_axis))))


def _part_count(context: Context, parts: Size | None, names_on_left: int | None, whole: Size | None = None) -> int:
    if parts is not None:
        context.require(
            at_most(0 if whole is not None else 1, parts),
            "there is a part",
            lambda: Mistake(f"parts must be at least 1, but is {context.show(parts)}", argument="parts"),
        )
        number = context.fix(parts)
    elif names_on_left is not None:
        number = names_on_left
    elif whole is not None:
        number = context.fix(whole)
    else:
        hint = "give parts=K, or assign the parts to names: a, b = ..."
        raise Mistake("the number of parts is not known", hint)
    operators.limit_length(number)
    context.steps += number
    return number


def _axis_size(context: Context, x: Node, axis: int) -> str:
    return f"axis {context.axis_number(axis, x.shape)} of {context.name(x)} has size {context.show(x.shape[axis])}"


def _equal_part(context: Context, x: Node, axis: int, number: int, add_axis: bool) -> Size:
    def explain(fault: str) -> Mistake:
        return Mistake(f"{_axis_size(context, x, axis)}, {fault}", argument="x")

    if add_axis:
        fault = f"so it gives that many parts, not {number}"
        equating.equate(context, x.shape[axis], size(number), "one part each", partial(explain, fault), "total")
        return ONE
    fault = f"which does not divide into {number} equal parts"
    return equating.divide(context, x.shape[axis], size(number), "split makes equal parts", partial(explain, fault))


def _given_sizes(context: Context, x: Node, axis: int, sizes: list[Size], what: str) -> list[Size]:
    whole, rest = x.shape[axis], inferred_position(context, sizes, what)
    known = [context.extent(extent, "a part's size") for i, extent in enumerate(sizes) if i != rest]
    added = total(known)

    def explain() -> Mistake:
        message = f"{what} add up to {context.show(added)}, but {_axis_size(context, x, axis)}"
        return Mistake(message, argument="sizes")

    if rest is None:
        equating.equate(context, whole, added, f"{what} add up to the axis", explain, "total")
        return known
    context.require(at_most(added, whole), f"{what} fit the axis", explain)
    return [*known[:rest], whole - added, *known[rest:]]


def _cut(x: Node, axis: int, extents: list[Size]) -> list[Node]:
    return [nodes.cut(x, axis, start, extent) for start, extent in zip(running_sums(extents), extents, strict=False)]


@builtin
def unbind(context: Context, x: Node, axis: int = 0, *, names_on_left: int | None = None) -> Value:
    return split(context, x, axis=axis, add_axis=True, names_on_left=names_on_left)


@builtin
def depth_split(
    context: Context, x: Node, sizes: Value = None, order: str = "NCHW", *, names_on_left: int | None = None
) -> Value:
    return split(context, x, sizes, order=order, names_on_left=names_on_left)


@builtin
def split_by_lengths(
    context: Context,
    x: Node,
    lengths: Value,
    parts: Size | None = None,
    axis: int | None = None,
    *,
    order: str | None = None,
    names_on_left: int | None = None,
) -> Value:
    along = _chosen_axis(context, x, axis, order)
    try:
        number = _part_count(context, parts, names_on_left)
    except Undecided:
        return _unknown_parts(context, x, along)
    if isinstance(lengths, UnknownList):
        return [_unknown_parts(context, x, along).item for _ in range(number)]
    entries = [context.extent(n, "a length") for n in convert(context, "list[Size]", lengths, "the lengths")]
    run, left_over = divmod(len(entries), number)
    if left_over:
        raise Mistake(f"{count(len(entries), 'length')} cannot be grouped into {number} equal runs", argument="lengths")
    sizes = [total(entries[k * run : (k + 1) * run]) for k in range(number)]
    return _cut(x, along, _given_sizes(context, x, along, sizes, "the lengths"))
