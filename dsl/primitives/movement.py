"""The rules of the primitives that only move elements."""

from __future__ import annotations

from dataclasses import replace

from topsc.dsl.ir.algebra import reshape
from topsc.dsl.ir.graph import (
    Broadcast,
    Concat,
    Node,
    Pad,
    Permute,
    Reshape,
    Slice,
)
from topsc.dsl.primitives.rules import Rules, Shares, shifted
from topsc.dsl.primitives.shards import NeedsCommunication, Shard, Shards, apart, off_its_axis, require
from topsc.dsl.symbolic.facts import multiple
from topsc.dsl.symbolic.sizes import ONE, Size, product, same


def _reshape_batched(y: Reshape | Broadcast, args: list[Node], batch: Size) -> Node:
    return type(y)(args[0], (batch, *y.shape))


def _reshape_sharded(y: Reshape, shard: Shard, shards: Shards) -> Node:
    shards.of[y] = _reshaped(y, shard, shards)
    return Reshape(shards.local[y.x], shards.of[y].local(y.shape))


def _reshaped(node: Reshape, shard: Shard, shards: Shards) -> Shard:
    """The shard goes to the last axis that starts no further inside the shape than it does."""
    outer, inner = product(node.x.shape[: shard.axis]) * shard.runs, product(node.x.shape[shard.axis + 1 :])
    for axis in reversed(range(len(node.shape))):
        before = product(node.shape[:axis])
        runs = ONE if same(before, outer) else outer.divided(before)
        if runs is not None and node.shape[axis] != 1:
            shards.assume(multiple(node.shape[axis], runs))
            unit = product(node.shape[axis + 1 :])
            if same(unit, inner):
                return Shard(axis, shard.start, shard.extent, runs)
            shards.assume(multiple(shard.start * inner, unit))
            shards.assume(multiple(shard.extent * inner, unit))
            return Shard(axis, (shard.start * inner).exactdiv(unit), (shard.extent * inner).exactdiv(unit), runs)
    raise NeedsCommunication


def _broadcast_sharded(y: Broadcast, shard: Shard, shards: Shards) -> Node:
    require(y.x.shape[shard.axis] != 1)
    return Broadcast(shards.local[y.x], shard.local(y.shape))


def _permute_sharded(y: Permute, shard: Shard, shards: Shards) -> Node:
    shards.of[y] = replace(shard, axis=y.axes.index(shard.axis))
    return apart(y, shard, shards)


def _window_batched(y: Slice | Pad, args: list[Node], batch: Size) -> Node:
    return type(y)(args[0], y.axis + 1, y.start, y.extent, y.step)


def _slice_gradient(g: Node, y: Slice) -> Shares:
    start, step = y.start, y.step
    if (-step).is_nonnegative:
        g, start, step = Slice(g, y.axis, y.extent - 1, y.extent, -ONE), start + (y.extent - 1) * step, -step
    return (Pad(g, y.axis, start, y.x.shape[y.axis], step),)


def _concat_gradient(g: Node, y: Concat) -> Shares:
    return [Slice(g, y.axis, start, part.shape[y.axis], ONE) for part, start in zip(y.parts, y.offsets, strict=False)]


RULES = {
    Reshape: Rules(lambda g, y: (reshape(g, y.x.shape),), _reshape_batched, _reshape_sharded),
    # The share is left to the pullback to sum, which chooses the form that takes the fewest sweeps.
    Broadcast: Rules(lambda g, y: (g,), _reshape_batched, _broadcast_sharded),
    Permute: Rules(
        lambda g, y: (Permute(g, tuple(y.axes.index(axis) for axis in range(len(y.axes)))),),
        lambda y, args, batch: Permute(args[0], (0, *shifted(y.axes))),
        _permute_sharded,
    ),
    Slice: Rules(_slice_gradient, _window_batched, off_its_axis),
    Pad: Rules(lambda g, y: (Slice(g, y.axis, y.start, y.x.shape[y.axis], y.step),), _window_batched, off_its_axis),
    Concat: Rules(_concat_gradient, lambda y, args, batch: Concat(tuple(args), y.axis + 1), off_its_axis),
}
