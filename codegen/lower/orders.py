"""Strategies for running sums and rankings, which a kernel makes across one tile."""

from __future__ import annotations

import math

from topsc.codegen.cost.model import suits_one_program
from topsc.codegen.cost.target import Target
from topsc.dsl.ir.algebra import add, along, apply, broadcast, full, mul, promote, reshape, sub, where, window, zeros
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Concat, Iota, Map, Node, Permute, Reduce, Rising, Scan, Slice, Take, TopK, with_extent
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.symbolic.sizes import ONE, ZERO, product, size

LEAST_KEY = -(2**63)
_PLACES = 2**31
_GENERAL_BLOCK, _GENERAL_LEVELS = 32, 4  # a plan for any length pads each row to a block, and ends in a masked sum


class Largest(Reduce):
    """The `count` largest of a row's distinct i64 keys, in order, under the op `top`.

    They exist only in registers, where `ranked(largest, k)` picks one.
    """

    count: int


def in_blocks(node: Scan, facts: Facts, target: Target, level: int = 0) -> Node:
    """A scan of an axis that is too long for a tile is that of each block, plus the scan of the blocks' sums."""
    x, axis, length = node.x, node.axis, node.shape[node.axis]
    is_last = product(node.shape[axis + 1 :]) == 1
    longest = max(4, 2 * target.row if is_last else target.row // 32)
    if (length.constant is not None or not facts.general) and facts.at_most(length, longest):
        return node
    if facts.general and level == _GENERAL_LEVELS:
        return _triangular(node)
    best = min(longest, _GENERAL_BLOCK) if facts.general else max(4, longest // 8 if is_last else longest)
    block = next((n for n in (best >> shift for shift in range(5)) if n >= 4 and facts.divides(n, length)), best)
    blocks = _in_rows(x, axis, block, 0, facts)
    sums = Reduce("sum", blocks, (axis + 1,))
    parts = zeros(with_extent(sums.shape, axis, ONE), x.dtype), sums
    before = Slice(
        Concat(parts[:: -1 if node.reverse else 1], axis), axis, size(node.reverse + 0), sums.shape[axis], ONE
    )
    starts = in_blocks(Scan(before, axis, node.reverse), facts, target, level + 1)
    whole = add(Scan(blocks, axis + 1, node.reverse), broadcast(starts, blocks.shape))
    flat = reshape(whole, with_extent(x.shape, axis, blocks.shape[axis] * block))
    return Slice(flat, axis, ZERO, length, ONE)


def _in_rows(x: Node, axis: int, width: int, filling: int, facts: Facts) -> Node:
    """An axis as two, of which the second has this width."""
    length = x.shape[axis]
    if facts.divides(width, length):
        return reshape(x, with_extent(x.shape, axis, length.exactdiv(size(width)), size(width)))
    rows = length.ceildiv(width)
    padded = Concat((x, full(with_extent(x.shape, axis, rows * width - length), filling, x.dtype)), axis)
    return reshape(padded, with_extent(x.shape, axis, rows, size(width)))


def _triangular(node: Scan) -> Node:
    axis, length = node.axis, node.shape[node.axis]
    both = with_extent(node.shape, axis, length, length)
    counts = apply("le" if node.reverse else "ge", along(Iota(length), axis, both), along(Iota(length), axis + 1, both))
    terms = broadcast(reshape(node.x, with_extent(node.shape, axis, ONE, length)), both)
    return reshape(Reduce("sum", where(counts, terms, 0), (axis + 1,)), node.shape)


def by_keys(node: TopK, facts: Facts, target: Target) -> Node:
    """A key has a value's rank above its place. A 64-bit value does not fit in one, and is ranked in two halves."""
    order = (*(axis for axis in range(len(node.shape)) if axis != node.axis), node.axis)
    x = _ordered(Permute(node.x, order))

    def top(ranks: Node) -> Node:
        places = along(Iota(ranks.shape[-1]), len(order) - 1, ranks.shape)
        return _largest(add(mul(ranks, _PLACES), sub(_PLACES - 1, places)), node.count, facts, target)

    def places_of(keys: Node) -> Node:
        return apply("and", apply("not", keys), _PLACES - 1)

    if node.x.dtype.itemsize < 8:
        places = places_of(top(x))
    else:
        high, low = apply("rshift", x, 32), apply("and", x, 2**32 - 1)
        last = broadcast(apply("rshift", Slice(top(high), len(order) - 1, size(node.count - 1), ONE, ONE), 31), x.shape)
        ranks = where(apply("gt", high, last), 2**32, where(apply("eq", high, last), low, -1))
        places = _sorted(places_of(top(sub(ranks, _PLACES))), x)
    return Permute(places, tuple(order.index(axis) for axis in range(len(order))))


def _ordered(x: Node) -> Node:
    """Integers that compare as the values do, with NaN above all."""
    if not x.dtype.is_float:
        return promote(x, DType.i64)
    x = promote(x, x.dtype.wide)
    most = 2 ** (8 * x.dtype.itemsize - 1) - 1
    bits = Map("bitcast", (x,), DType.i64 if x.dtype is DType.f64 else DType.i32)
    magnitude = apply("and", bits, most)
    signed = where(apply("lt", bits, 0), apply("neg", magnitude), magnitude)
    return promote(where(apply("le", x, math.inf), signed, most), DType.i64)


def _largest(keys: Node, count: int, facts: Facts, target: Target) -> Node:
    """Along the last axis. Rows that are few and long are first ranked in parts."""
    *lead, length = keys.shape
    axis, part = len(lead), max(target.row // 2, 4 * count)
    is_whole = facts.general or suits_one_program(product(lead), 4 * length, ONE, facts, target)
    if not is_whole and facts.at_most(2 * part, length):
        winners = _largest(_in_rows(keys, axis, part, LEAST_KEY, facts), count, facts, target)
        return _largest(reshape(winners, (*lead, winners.shape[axis] * count)), count, facts, target)
    shape = (*lead, size(count))
    best = broadcast(Largest("top", keys, (axis,), count), shape)
    return Map("ranked", (best, along(Iota(size(count)), axis, shape)), DType.i64)


def _sorted(places: Node, x: Node) -> Node:
    """A few places along the last axis, in the order of `x` there, the largest first."""
    *lead, count = places.shape
    axis, both = len(lead), (*lead, count, count)

    def crossed(line: Node) -> tuple[Node, Node]:
        return broadcast(reshape(line, (*lead, count, ONE)), both), broadcast(reshape(line, (*lead, ONE, count)), both)

    (mine, theirs), (here, there) = crossed(Take(x, places, axis)), crossed(places)
    wins = apply("or", apply("gt", theirs, mine), apply("and", apply("eq", theirs, mine), apply("lt", there, here)))
    ranks = reshape(Reduce("sum", promote(wins, DType.i64), (axis + 1,)), places.shape)
    chosen = where(apply("eq", crossed(ranks)[1], along(Iota(count), axis, both)), there, 0)
    return reshape(Reduce("sum", chosen, (axis + 1,)), places.shape)


def proof_of(node: Rising) -> Node:
    """For each segment, whether its offsets are in order, which `asserted` demands."""
    starts, stops = (window(node.x, len(node.shape) - 1, at, 1) for at in (0, 1))
    inside = apply("and", apply("ge", starts, 0), apply("le", stops, node.end))
    return Map("asserted", (apply("and", inside, apply("le", starts, stops)),), DType.bool)
