"""Carries marks on a graph's elements through its primitives, forward or backward, at one call's sizes.

A node's marks are an array of bools or of bit sets. It has size 1 along each axis on which they do not vary, so its
cost follows the axes that are cut, and not the size of the tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from topsc.dsl.ir.graph import (
    Broadcast,
    Concat,
    Custom,
    Node,
    Pad,
    Permute,
    Put,
    Reduce,
    Reshape,
    Rising,
    Scan,
    Scatter,
    Search,
    SegmentSum,
    Slice,
    Take,
    TopK,
    topological,
)
from topsc.dsl.symbolic.sizes import Atom, Size, Values

Marks = NDArray[Any]


class TooIntricate(Exception):
    """The marks of some node vary over more elements than the tracer was allowed."""


class Tracer:
    """`dtype` is bool, or object for bit sets of any size. No array grows past `most` elements."""

    def __init__(self, values: Values, dtype: type, most: int) -> None:
        self.values, self.dtype, self.most = values, dtype, most
        self._memo: dict[Atom, int] = {}

    def number(self, size: Size) -> int:
        return size.evaluate(self.values, self._memo)

    def shape(self, node: Node) -> tuple[int, ...]:
        return tuple(map(self.number, node.shape))

    def uniform(self, node: Node, mark: int) -> Marks:
        return np.full([1] * len(node.shape), mark, self.dtype)

    def forward(self, roots: Iterable[Node], bit: Callable[[Node, int], int]) -> dict[Node, Marks]:
        """Marks each element with `bit(node, part)` for every part of a concat or pad that it comes through."""
        found: dict[Node, Marks] = {}
        for node in topological(roots):
            if 0 in self.shape(node) or not node.operands:
                found[node] = self.uniform(node, 0)
            else:
                found[node] = _compact(self._forward(node, [found[operand] for operand in node.operands], bit))
        return found

    def _forward(self, node: Node, given: list[Marks], bit: Callable[[Node, int], int]) -> Marks:
        first = given[0]
        match node:
            case Reshape(x):
                return self._reshaped(first, self.shape(x), self.shape(node))
            case Permute(_, axes):
                return first.transpose(axes)
            case Slice():
                return self._cut(first, node, self.shape(node))
            case Pad(x):
                return self._placed(self.either(first, self.uniform(x, bit(node, 0))), node, self.shape(x), node)
            case Concat(parts, axis):
                lengths = [self.number(part.shape[axis]) for part in parts]
                shape = list(np.broadcast_shapes(*(_with(marks.shape, axis, 1) for marks in given)))
                self._afford(_with(shape, axis, sum(lengths)))
                marked = [self.either(marks, self.uniform(node, bit(node, i))) for i, marks in enumerate(given)]
                whole = [np.broadcast_to(m, _with(shape, axis, n)) for m, n in zip(marked, lengths, strict=True) if n]
                return np.concatenate(whole, axis)
            case Reduce(_, _, axes):
                return _merged(np.bitwise_and, first, axes)
            case Take(_, _, axis):
                return self.either(_merged(np.bitwise_and, first, [axis]), given[1])
            case Scatter(_, _, axis):
                return _merged(np.bitwise_and, self.either(*given), [axis])
            case Put(_, _, _, axis) | Scan(_, axis) | TopK(_, axis) | SegmentSum(_, _, axis):
                return _merged(np.bitwise_and, first, [axis])
            case Search():
                return given[1]
            case Rising() | Custom():
                return first
        return self.either(*given)

    def backward(
        self,
        seeds: Sequence[tuple[Node, Marks]],
        across: np.ufunc = np.bitwise_or,
        bits: Mapping[Node, int] | None = None,
        few_lookups: bool = False,
        stop: Callable[[Node], bool] = lambda node: False,
    ) -> dict[Node, Marks]:
        """Marks each element with the marks of those that depend on it, and with the `bits` of nodes on the way.

        `across` joins the marks of an element's repeats. A take may read any element of its axis; with `few_lookups`
        it reads no more of them than it has indices. No mark goes beneath a node that says `stop`.
        """
        found: dict[Node, Marks] = {}

        def add(node: Node, marks: Marks) -> None:
            found[node] = self.either(found[node], marks) if node in found else marks

        for node, marks in seeds:
            add(node, marks)
        for node in reversed(topological(node for node, _ in seeds)):
            if node in found and 0 not in self.shape(node) and not stop(node):
                found[node] = marks = _compact(found[node])
                if bits and node in bits:
                    marks = self.either(marks, self.uniform(node, bits[node]))
                for operand, back in self._backward(node, marks, across, few_lookups):
                    if 0 not in self.shape(operand):
                        add(operand, back)
        return found

    def _backward(self, node: Node, marks: Marks, across: np.ufunc, few: bool) -> Iterator[tuple[Node, Marks]]:
        match node:
            case Reshape(x):
                yield x, self._reshaped(marks, self.shape(node), self.shape(x))
            case Permute(x, axes):
                yield x, marks.transpose([axes.index(axis) for axis in range(len(axes))])
            case Broadcast(x):
                yield x, _merged(across, marks, [axis for axis, extent in enumerate(self.shape(x)) if extent == 1])
            case Slice(x):
                yield x, self._placed(marks, node, self.shape(node), x)
            case Pad(x):
                yield x, self._cut(marks, node, self.shape(x))
            case Concat(parts, axis):
                start = 0
                for part in parts:
                    start, previous = start + self.number(part.shape[axis]), start
                    yield part, marks if marks.shape[axis] == 1 else marks[_along(axis, slice(previous, start))]
            case Take(x, index, axis):
                table, count, extent = _merged(across, marks, [axis]), self.shape(node)[axis], self.shape(x)[axis]
                yield x, self._spread(table, axis, extent, slice(count)) if few and count < extent else table
                yield index, marks
            case Scatter(_, _, axis):
                yield from ((operand, _merged(across, marks, [axis])) for operand in node.operands)
            case Put(base, x, index, axis):
                yield from ((base, marks), *((operand, _merged(across, marks, [axis])) for operand in (x, index)))
            case Scan(x, axis) | TopK(x, axis):
                yield x, _merged(across, marks, [axis])
            case SegmentSum(x, offsets, axis):
                yield x, _merged(across, marks, [axis])
                yield offsets, _merged(across, marks, range(marks.ndim)).reshape([1] * len(offsets.shape))
            case Search(rows, x):
                yield from ((rows, _merged(across, marks, [marks.ndim - 1])), (x, marks))
            case Rising(x) | Custom(x):
                yield x, marks
            case _:
                yield from ((operand, marks) for operand in node.operands)

    def either(self, first: Marks, *others: Marks) -> Marks:
        for other in others:
            self._afford(np.broadcast_shapes(first.shape, other.shape))
            first = np.asarray(first | other, self.dtype)
        return first

    def _afford(self, shape: Sequence[int]) -> None:
        if math.prod(shape) > self.most:
            raise TooIntricate

    def _window(self, node: Slice | Pad, inner: Sequence[int]) -> slice:
        start, step = self.number(node.start), self.number(node.step)
        stop = start + inner[node.axis] * step
        return slice(start, stop if stop >= 0 else None, step) if inner[node.axis] else slice(0)

    def _cut(self, marks: Marks, node: Slice | Pad, inner: Sequence[int]) -> Marks:
        return marks if marks.shape[node.axis] == 1 else marks[_along(node.axis, self._window(node, inner))]

    def _placed(self, marks: Marks, node: Slice | Pad, inner: Sequence[int], outer: Node) -> Marks:
        return self._spread(marks, node.axis, self.shape(outer)[node.axis], self._window(node, inner))

    def _spread(self, marks: Marks, axis: int, extent: int, window: slice) -> Marks:
        self._afford(shape := _with(marks.shape, axis, extent))
        whole: Marks = np.zeros(shape, self.dtype)
        whole[_along(axis, window)] = marks
        return whole

    def _reshaped(self, marks: Marks, old: Sequence[int], new: Sequence[int]) -> Marks:
        """Only those runs of axes on which the marks vary are written out."""
        full, result, i, j = list(marks.shape), [1] * len(new), 0, 0
        while i < len(old) and j < len(new):
            end, stop = i + 1, j + 1
            while (left := math.prod(old[i:end])) != (right := math.prod(new[j:stop])):
                end, stop = (end + 1, stop) if left < right else (end, stop + 1)
            if math.prod(marks.shape[i:end]) > 1:
                full[i:end], result[j:stop] = old[i:end], new[j:stop]
            i, j = end, stop
        self._afford(full)
        return np.broadcast_to(marks, full).reshape(result)


def _with(shape: Sequence[int], axis: int, extent: int) -> tuple[int, ...]:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _along(axis: int, window: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, window)


def _merged(join: np.ufunc, marks: Marks, axes: Iterable[int]) -> Marks:
    for axis in axes:
        if marks.shape[axis] > 1:
            marks = join.reduce(marks, axis, keepdims=True)
    return marks


def _compact(marks: Marks) -> Marks:
    for axis, extent in enumerate(marks.shape):
        if extent > 1 and (marks == (first := marks[_along(axis, slice(1))])).all():
            marks = first
    return marks
