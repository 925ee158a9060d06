"""Takes a value apart into what must be written, and where, for a tensor to hold it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from topsc.dsl.ir.algebra import zeros
from topsc.dsl.ir.graph import Concat, Input, Node, Permute, Put, Reshape, Scatter, Slice
from topsc.dsl.rewrite.rewrites import Simplifier
from topsc.dsl.symbolic.sizes import ONE, Size


@dataclass(frozen=True)
class Change:
    """`value` goes into `view`, which is some moves away from the tensor, after all changes of an earlier `turn`.

    If it `is_indexed`, the value is a scatter, of which only the elements that are named are written. The view
    then holds the node `outcome` exactly, if there is one.
    """

    view: Node
    value: Node
    is_indexed: bool = False
    turn: int = 0
    outcome: Node | None = None


def is_indexed(node: Node) -> bool:
    """Whether it is filled by stores at looked-up places."""
    return isinstance(node, Put) or (isinstance(node, Scatter) and node.unique)


def holds_indexed(node: Node) -> bool:
    while isinstance(node, Reshape | Permute):
        node = node.x
    return any(map(holds_indexed, node.parts)) if isinstance(node, Concat) else is_indexed(node)


def changes(
    value: Node, tensor: Node, is_equal: Callable[[Size, Size], bool], held: Node | None = None
) -> list[Change]:
    """What `value` reads from `tensor` at the same place is left out. The tensor may hold a put already, `held`."""
    simplest = Simplifier({})

    def visit(node: Node, view: Node) -> list[Change]:
        if node is view or (node is held and view is tensor) or (node is not value and node is simplest(view)):
            return []
        whole, indexed = node, []
        while isinstance(node, Put) and not (node is held and view is tensor):
            extent = node.shape[node.axis]
            indexed.append(Scatter(node.x, node.index, node.axis, extent, True, True))
            node = node.base
        found: list[Change]
        match node:
            case Scatter(x, _, axis, extent, optional, unique=True):
                indexed.append(node)
                is_covered = not optional and is_equal(x.shape[axis], extent)
                found = [] if is_covered else [Change(view, zeros(node.shape, node.dtype))]
            case _ if indexed:
                found = visit(node, view)
            case Concat(parts, axis):
                views = (
                    Slice(view, axis, start, part.shape[axis], ONE)
                    for part, start in zip(parts, node.offsets, strict=False)
                )
                found = [change for part, inner in zip(parts, views, strict=True) for change in visit(part, inner)]
            case Reshape(x) if holds_indexed(x):
                found = visit(x, Reshape(view, x.shape))
            case Permute(x, axes) if holds_indexed(x):
                found = visit(x, Permute(view, tuple(axes.index(axis) for axis in range(len(axes)))))
            case _:
                found = [Change(view, node)]
        first = 1 + max((change.turn for change in found), default=-1)
        last = [Change(view, each, True, turn) for turn, each in enumerate(reversed(indexed), first)]
        if isinstance(whole, Put) and isinstance(node, Input | Slice | Reshape | Permute | Put) and not found:
            last[-1] = replace(last[-1], outcome=whole)
        return found + last

    return visit(value, tensor)
