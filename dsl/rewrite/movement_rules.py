"""Rewrite rules for the primitives that move data."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from weakref import WeakKeyDictionary

from topsc.dsl.ir.algebra import (
    add,
    apply,
    broadcast,
    constant_under,
    full,
    is_zero,
    kept_axes,
    promote,
    repeated_axes,
    reshape,
    where,
    zeros,
)
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Broadcast, Concat, Iota, Node, Pad, Permute, Reshape, Scatter, Slice, with_extent
from topsc.dsl.rewrite.rules import rewrites
from topsc.dsl.symbolic.offsets import Offsets
from topsc.dsl.symbolic.sizes import ONE, ZERO, Size, total

_MOST_MERGED_PARTS = 1 << 14
"""Joining a tensor to itself again and again doubles the parts each time."""


@rewrites(Reshape, Permute, Slice)
def move_constant(node: Reshape | Permute | Slice) -> Node | None:
    """move(full(c)) = full(c)."""
    constant = constant_under(node.x)
    return None if constant is None else full(node.shape, constant.value, node.dtype)


@rewrites(Reshape)
def drop_identity_reshape(node: Reshape) -> Node | None:
    """reshape(x, shape(x)) = x."""
    return node.x if node.shape == node.x.shape else None


@rewrites(Reshape)
def merge_reshapes(node: Reshape) -> Node | None:
    """reshape(reshape(x, a), b) = reshape(x, b)."""
    return Reshape(node.x.x, node.shape) if isinstance(node.x, Reshape) else None


@rewrites(Reshape)
def reshape_before_broadcast(node: Reshape) -> Node | None:
    """unsqueeze(broadcast(x)) = broadcast(unsqueeze(x)), and squeeze likewise."""
    if not isinstance(node.x, Broadcast) or (moves := kept_axes(node)) is None:
        return None
    extents = {new: node.x.x.shape[old] for old, new in moves.items()}
    return Broadcast(Reshape(node.x.x, tuple(extents.get(axis, ONE) for axis in range(len(node.shape)))), node.shape)


@rewrites(Permute)
def drop_identity_permute(node: Permute) -> Node | None:
    """permute(x, [0, 1, ...]) = x."""
    return node.x if node.axes == tuple(range(len(node.axes))) else None


@rewrites(Permute)
def merge_permutes(node: Permute) -> Node | None:
    """permute(permute(x, p), q) = permute(x, p[q])."""
    inner = node.x
    return Permute(inner.x, tuple(inner.axes[axis] for axis in node.axes)) if isinstance(inner, Permute) else None


@rewrites(Permute)
def permute_before_broadcast(node: Permute) -> Node | None:
    """permute(broadcast(x)) = broadcast(permute(x))."""
    return Broadcast(Permute(node.x.x, node.axes), node.shape) if isinstance(node.x, Broadcast) else None


@rewrites(Broadcast)
def drop_identity_broadcast(node: Broadcast) -> Node | None:
    """broadcast(x, shape(x)) = x."""
    return None if repeated_axes(node) else node.x


@rewrites(Broadcast)
def merge_broadcasts(node: Broadcast) -> Node | None:
    """broadcast(broadcast(x, a), b) = broadcast(x, b)."""
    return Broadcast(node.x.x, node.shape) if isinstance(node.x, Broadcast) else None


@rewrites(Slice, Pad)
def drop_whole_window(node: Slice | Pad) -> Node | None:
    """x[:] = x, and so is x padded with nothing."""
    return node.x if node.start == 0 and node.step == 1 and node.extent == node.x.shape[node.axis] else None


@rewrites(Slice)
def merge_slices(node: Slice) -> Node | None:
    """x[a::s][b::t] = x[a + b*s::s*t], on one axis."""
    inner = node.x
    if not isinstance(inner, Slice) or inner.axis != node.axis:
        return None
    steps = (inner.step.constant, node.step.constant)
    if None in steps and any(step is not None and step < 0 for step in steps):
        return None  # the other passes know a flip by its step being a negative literal
    return Slice(inner.x, node.axis, inner.start + node.start * inner.step, node.extent, inner.step * node.step)


@rewrites(Slice)
def slice_before_broadcast(node: Slice) -> Node | None:
    """broadcast(x)[a:b] = broadcast(x[a:b]), or just a shorter broadcast along a repeated axis."""
    if not isinstance(node.x, Broadcast):
        return None
    source = node.x.x
    if node.axis not in repeated_axes(node.x):
        source = Slice(source, node.axis, node.start, node.extent, node.step)
    return Broadcast(source, node.shape)


class _Boundaries:
    """Finds positions among the offsets of one concat."""

    def __init__(self, offsets: list[Size]) -> None:
        self.offsets = offsets
        self.exact = {offset: number for number, offset in enumerate(offsets)}
        self.order = Offsets()
        self.guesses = [self.order.guess(offset) for offset in offsets]

    def snapped(self, position: Size) -> Size:
        """The position, in the form of the boundary that it equals, if there is one."""
        nearest = self.offsets[min(bisect_left(self.guesses, self.order.guess(position)), len(self.offsets) - 1)]
        return nearest if self.order.equal(position, nearest) else position

    def around(self, start: Size, end: Size) -> tuple[int, int] | None:
        """The numbers of the boundaries that most closely enclose a window, if the forms show them."""
        first, last = self.exact.get(start), self.exact.get(end)
        if first is None:
            first = bisect_right(self.guesses, self.order.guess(start)) - 1
            if not self._within(first, start):
                return None
        if last is None:
            last = bisect_left(self.guesses, self.order.guess(end))
            if not self._within(last - 1, end):
                return None
        return (first, last) if first < last else None

    def _within(self, part: int, position: Size) -> bool:
        if not 0 <= part < len(self.offsets) - 1:
            return False
        return self.order.ordered(self.offsets[part], position) and self.order.ordered(position, self.offsets[part + 1])


_BOUNDARIES: WeakKeyDictionary[Concat, _Boundaries] = WeakKeyDictionary()


def _from_parts(node: Slice, joined: Concat) -> Node | None:
    """The slice, taken of `joined`'s parts."""
    if not node.step.is_nonnegative:
        return None
    if joined not in _BOUNDARIES:
        _BOUNDARIES[joined] = _Boundaries(joined.offsets)
    boundaries = _BOUNDARIES[joined]
    start, end = map(boundaries.snapped, (node.start, node.start + (node.extent - 1) * node.step + 1))
    found = boundaries.around(start, end)
    if found is None:
        return None
    (first, last), offsets, axis = found, joined.offsets, node.axis
    parts = list(joined.parts[first:last])
    if node.step == 1 and start == offsets[first] and end == offsets[last]:
        return Concat(tuple(parts), axis)
    if len(parts) == 1:
        return Slice(parts[0], axis, start - offsets[first], node.extent, node.step)
    if node.step != 1:
        return None
    if start != offsets[first]:
        skipped = start - offsets[first]
        parts[0] = Slice(parts[0], axis, skipped, parts[0].shape[axis] - skipped, ONE)
    if end != offsets[last]:
        parts[-1] = Slice(parts[-1], axis, ZERO, end - offsets[last - 1], ONE)
    return Concat(tuple(parts), axis)


@rewrites(Slice)
def slice_of_concat(node: Slice) -> Node | None:
    """concat(a, b, c)[len(a) + i:] = concat(b[i:], c): a slice goes to its sources."""
    return _from_parts(node, node.x) if isinstance(node.x, Concat) and node.x.axis == node.axis else None


@rewrites(Slice)
def slice_of_pad(node: Slice) -> Node | None:
    """spread(x, a, n, s)[a::s] = x, and a slice beside x is zero."""
    pad, axis = node.x, node.axis
    if not isinstance(pad, Pad) or pad.axis != axis:
        return None
    length = pad.x.shape[axis]
    if (node.start, node.extent, node.step) == (pad.start, length, pad.step):
        return pad.x
    if pad.step != 1:
        return None
    before, after = (
        zeros(with_extent(pad.shape, axis, n), pad.dtype) for n in (pad.start, pad.extent - pad.start - length)
    )
    return _from_parts(node, Concat((before, pad.x, after), axis))


@rewrites(Pad)
def merge_pads(node: Pad) -> Node | None:
    """spread(spread(x, a, m, s), b, n, t) = spread(x, b + a*t, n, s*t), on one axis."""
    inner = node.x
    if not isinstance(inner, Pad) or inner.axis != node.axis:
        return None
    return Pad(inner.x, node.axis, node.start + inner.start * node.step, node.extent, inner.step * node.step)


@rewrites(Pad)
def pad_of_nothing(node: Pad) -> Node | None:
    """Zeros or an empty tensor, padded, are zeros."""
    empty = node.x.shape[node.axis] == 0
    all_zeros = is_zero(node.x) and node.x is zeros(node.x.shape, node.dtype)
    return zeros(node.shape, node.dtype) if empty or all_zeros else None


@rewrites(Concat, early=True)
def merge_nested(node: Concat) -> Node | None:
    """concat(a, concat(b, c)) = concat(a, b, c), on one axis."""
    parts: list[Node] = []
    pending = list(reversed(node.parts))
    while pending:
        part = pending.pop()
        if isinstance(part, Concat) and part.axis == node.axis:
            pending += reversed(part.parts)
            if len(parts) + len(pending) > _MOST_MERGED_PARTS:
                return None
        else:
            parts.append(part)
    return Concat(tuple(parts), node.axis)


@rewrites(Concat)
def drop_empty_parts(node: Concat) -> Node | None:
    """concat(a, empty, b) = concat(a, b)."""
    return Concat(tuple(part for part in node.parts if part.shape[node.axis] != 0) or node.parts[:1], node.axis)


@rewrites(Concat)
def drop_lone_concat(node: Concat) -> Node | None:
    """concat(a) = a."""
    return node.parts[0] if len(node.parts) == 1 else None


@rewrites(Concat)
def join_constants(node: Concat) -> Node | None:
    """concat(full(c), full(c)) = full(c)."""
    parts = [node.parts[0]]
    for part in node.parts[1:]:
        constant = constant_under(part)
        if constant is not None and constant is constant_under(parts[-1]):
            extent = total([parts[-1].shape[node.axis], part.shape[node.axis]])
            parts[-1] = full(with_extent(part.shape, node.axis, extent), constant.value, node.dtype)
        else:
            parts.append(part)
    return Concat(tuple(parts), node.axis)


@rewrites(Concat)
def rejoin_slices(node: Concat) -> Node | None:
    """concat(x[a:b], x[b:c]) = x[a:c]."""

    order = Offsets()

    def follows(a: Node, b: Node) -> bool:
        if not (isinstance(a, Slice) and isinstance(b, Slice) and a.x is b.x and a.axis == b.axis == node.axis):
            return False
        return a.step == b.step and order.equal(b.start, a.start + a.extent * a.step)

    def joined(run: list[Node]) -> Node:
        first = run[0]
        if len(run) == 1 or not isinstance(first, Slice):
            return first
        return Slice(first.x, node.axis, first.start, total(part.shape[node.axis] for part in run), first.step)

    runs = [[node.parts[0]]]
    for part in node.parts[1:]:
        if follows(runs[-1][-1], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return Concat(tuple(map(joined, runs)), node.axis)


@rewrites(Scatter)
def scatter_one_as_select(node: Scatter) -> Node | None:
    """scatter_add(x, index) = where(arange == index, x, 0), where each row has one index: no atomics, no zero fill."""
    if node.index.shape[node.axis] != 1:
        return None
    index = promote(node.index, DType.i64)
    wrapped = where(apply("lt", index, 0), add(index, node.extent), index)
    positions = reshape(Iota(node.extent), with_extent((ONE,) * len(node.shape), node.axis, node.extent))
    chosen = apply("eq", broadcast(positions, node.shape), broadcast(wrapped, node.shape))
    return where(chosen, broadcast(node.x, node.shape), zeros(node.shape, node.dtype))
