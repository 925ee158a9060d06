"""Indexing and slicing, of tensors and of lists, and assigning to what an index names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from topsc.dsl.ir.algebra import full, where
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Node, Pad
from topsc.dsl.semantics import lookups, nodes, operators, scalars
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.values import (
    UNKNOWN,
    Mistake,
    Placed,
    Undecided,
    UnknownList,
    Value,
    count,
    is_integer,
    is_number,
    is_tensor,
    kind_of,
)
from topsc.dsl.symbolic.facts import at_most
from topsc.dsl.symbolic.sizes import ONE, ZERO, Size, size

_RANGE_HINT = "unlike Python's, a slice must lie in range; bound it with minimum or maximum"


@dataclass
class _Selection:
    """`windows` has a start, an extent and a step for some axes. `index` looks up along `axis`."""

    windows: dict[int, tuple[Size, Size, Size]] = field(default_factory=dict)
    shape: list[Size] = field(default_factory=list)
    index: Node | None = None
    axis: int = 0


def index(context: Context, value: Value, items: Sequence[Value]) -> Value:
    """`value[items]`. An item is an integer, None, `...` or a Python slice of integers. One may be a tensor."""
    if not _are_known(value, items):
        return UNKNOWN
    if not is_tensor(value):
        return _of_list(context, value, items[0])
    x = value.node if isinstance(value, Placed) else value
    selection = _selection(context, x, items)
    for axis, window in selection.windows.items():
        x = nodes.cut(x, axis, *window)
    if selection.index is not None:
        x = lookups.take(context, x, selection.index, selection.axis)
    return nodes.reshape(x, selection.shape)


def replaced(context: Context, value: Value, items: Sequence[Value], new: Value) -> Value:
    """`value` after `value[items] = new`."""
    if not _are_known(value, items) or new is UNKNOWN or isinstance(value, UnknownList):
        return UNKNOWN
    if not is_tensor(value):
        if isinstance(items[0], slice):
            raise Mistake("only one item of a list can be assigned", "join slices of it with +", item=0)
        _of_list(context, value, items[0])
        made = list(value)
        made[context.fix(items[0])] = new
        return made
    if not (is_tensor(new) or is_number(new)):
        raise Mistake(f"{kind_of(new)} cannot be assigned to elements of a tensor")
    x = value.node if isinstance(value, Placed) else value
    selection = _selection(context, x, items)
    values = lookups.fitted(context, operators.operand(context, new), x, tuple(selection.shape))

    def inside(x: Node, windows: list[tuple[int, tuple[Size, Size, Size]]]) -> Node:
        if windows:
            (axis, window), *others = windows
            return _with_window(x, inside(nodes.cut(x, axis, *window), others), axis, window[0], window[2])
        if selection.index is None:
            return nodes.reshape(values, x.shape)
        return lookups.put(context, x, selection.index, values, selection.axis)

    return inside(x, list(selection.windows.items()))


def _with_window(x: Node, part: Node, axis: int, start: Size, step: Size) -> Node:
    whole = x.shape[axis]
    if step != 1:
        chosen = Pad(full(part.shape, True, DType.bool), axis, start, whole, step)
        return where(chosen, Pad(part, axis, start, whole, step), x)
    stop = start + part.shape[axis]
    before, after = nodes.cut(x, axis, 0, start), nodes.cut(x, axis, stop, whole - stop)
    joined = nodes.join([*[before] * (start != 0), part, *[after] * (stop != whole)], axis)
    return nodes.reshape(joined, x.shape)


def _are_known(value: Value, items: Sequence[Value]) -> bool:
    """It raises unless they are fit to index the value."""
    bounds = [b for item in items for b in ((item.start, item.stop, item.step) if isinstance(item, slice) else (item,))]
    if value is UNKNOWN or any(bound is UNKNOWN for bound in bounds):
        return False
    for position, item in enumerate(items):
        for bound in (item.start, item.stop, item.step) if isinstance(item, slice) else (item,):
            if not (bound is None or is_integer(bound) or item is ... or (is_tensor(item) and is_tensor(value))):
                hint = "write // to divide sizes" if kind_of(bound) == "a float" else None
                if is_tensor(bound) or isinstance(bound, list):
                    hint = "use take(x, index, axis) to look up, or where(mask, a, b) to select"
                raise Mistake(f"an index must be an int, but this is {kind_of(bound)}", hint, item=position)
    if is_tensor(value):
        return True
    if not isinstance(value, list | tuple | UnknownList):
        raise Mistake(f"{kind_of(value)} cannot be indexed")
    if len(items) != 1 or items[0] is None or items[0] is ...:
        raise Mistake("a list takes one index or one slice")
    return True


def _of_list(context: Context, items: Sequence[Value] | UnknownList, item: Value) -> Value:
    if isinstance(items, UnknownList):
        return items if isinstance(item, slice) else context.sample(items)
    if isinstance(item, slice):
        start, stop, step = (None if b is None else context.fix(b) for b in (item.start, item.stop, item.step))
        if step == 0:
            raise Mistake("a slice's step cannot be 0")
        return type(items)(items[start:stop:step])  # type: ignore[call-arg]

    def explain() -> Mistake:
        return Mistake(f"index {context.show(item)} is out of range for a list of {count(len(items), 'item')}", item=0)

    if context.static and isinstance(item, int) and any(extent in items for extent in context.ellipsis):
        return items[item] if -len(items) <= item < len(items) else UNKNOWN
    context.require(at_most(item, len(items) - 1), "the index is in range", explain)
    context.require(at_most(-len(items), item), "the index is in range", explain)
    return items[context.fix(item)]


def _selection(context: Context, x: Node, items: Sequence[Value]) -> _Selection:
    if sum(item is ... for item in items) > 1:
        raise Mistake("an index can have only one ...")
    used = sum(item is not None and item is not ... for item in items)
    if used > len(x.shape):
        if context.static and set(context.ellipsis) & set(x.shape):
            raise Undecided
        name, shape = context.name(x), context.shape(x.shape)
        raise Mistake(f"too many indices: {used}, but {name} has {context.rank(x)}: {shape}")
    found, axis = _Selection(), 0
    for position, item in enumerate(items):
        if item is None:
            found.shape.append(ONE)
        elif item is ...:
            found.shape += x.shape[axis : axis + len(x.shape) - used]
            axis += len(x.shape) - used
        else:
            try:
                _select(context, found, x, axis, item)
            except Mistake as mistake:
                mistake.item = position
                raise
            axis += 1
    found.shape += x.shape[axis:]
    return found


def _select(context: Context, found: _Selection, x: Node, axis: int, item: Value) -> None:
    if isinstance(item, slice):
        found.windows[axis] = _slice(context, x, axis, item)
        found.shape.append(found.windows[axis][1])
    elif not is_tensor(item):
        found.windows[axis] = _element(context, x, axis, size(item)), ONE, ONE
    elif found.index is None:
        found.index, found.axis = lookups.as_index(context, item.node if isinstance(item, Placed) else item), axis
        found.shape += found.index.shape
    else:
        raise Mistake("an index can have only one tensor", "reshape the axes into one, and index it with i * N + j")


def _position(context: Context, bound: Size, extent: Size) -> Size:
    """Where a bound lies; a negative one counts from the end."""
    if bound.constant is not None:
        return bound if bound.constant >= 0 else bound + extent
    looks_negative = bool(bound.terms) and all(c < 0 for _, c in bound.terms)
    return bound if context.ask(at_most(0, bound), guess=not looks_negative) else bound + extent


def _axis_text(context: Context, x: Node, axis: int) -> str:
    number = context.axis_number(axis, x.shape)
    return f"axis {number} of {context.name(x)}, which has size {context.show(x.shape[axis])}"


def _element(context: Context, x: Node, axis: int, item: Size) -> Size:
    def explain() -> Mistake:
        return Mistake(f"index {context.show(item)} is out of range for {_axis_text(context, x, axis)}")

    position = _position(context, item, x.shape[axis])
    context.require(at_most(0, position), "the index is in range", explain)
    context.require(at_most(position + 1, x.shape[axis]), "the index is in range", explain)
    return position


def _step(context: Context, step: Size) -> Size:
    def explain() -> Mistake:
        return Mistake(f"a slice's step must be positive, but is {context.show(step)}", "use flip(x, axis) to reverse")

    context.require(at_most(1, step), "the step is positive", explain)
    return context.extent(step, "the step")


def _slice(context: Context, x: Node, axis: int, item: slice) -> tuple[Size, Size, Size]:
    """The start, the number of elements and the step."""
    whole = x.shape[axis]
    step = ONE if item.step is None else _step(context, size(item.step))
    start = ZERO if item.start is None else _position(context, size(item.start), whole)
    stop = whole if item.stop is None else _position(context, size(item.stop), whole)

    def explain() -> Mistake:
        text = ":".join("" if bound is None else context.show(bound) for bound in (item.start, item.stop))
        return Mistake(f"slice {text} is out of range for {_axis_text(context, x, axis)}", _RANGE_HINT)

    # The start may pass the stop by less than a step, so that x[1::2] of an empty axis is empty.
    for low, high in [(ZERO, start), (stop, whole), (start, stop + (step - 1))] + [(ZERO, stop)] * (step != 1):
        context.require(at_most(low, high), "the slice is in range", explain)
    for bound in (start, stop):
        if bound.as_symbol:
            context.extent(bound, "the bound")
    length = (stop - start).divided(step)
    if length is None:
        length = scalars.floor_divide(stop - start + step - 1, step)
    return start, scalars.bounded(context, length), step
