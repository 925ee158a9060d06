"""Short ways to build and recognise nodes, for the passes over graphs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from topsc.dsl.elementwise import COMPARISONS
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Broadcast, Constant, Map, Node, Reshape, Slice, topological, with_extent
from topsc.dsl.symbolic.host_floats import Number
from topsc.dsl.symbolic.sizes import ONE, Shape, Size, size


def reshape(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else Reshape(x, shape)


def broadcast(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else Broadcast(x, shape)


def full(shape: Shape, value: Number, dtype: DType) -> Node:
    """A constant of any shape, in its one normal form."""
    if dtype.is_float and isinstance(value, int):
        value = float(value)
    return broadcast(reshape(Constant(value, dtype), (ONE,) * len(shape)), shape)


def zeros(shape: Shape, dtype: DType) -> Node:
    return full(shape, False if dtype is DType.bool else 0, dtype)


def constant_under(node: Node) -> Constant | None:
    """The constant that fills `node`, if `node` is in the form that `full` gives."""
    if isinstance(node, Broadcast):
        node = node.x
    if isinstance(node, Reshape):
        node = node.x
    return node if isinstance(node, Constant) else None


def literal(node: Node) -> bool | int | float | None:
    """The number that fills `node`, if it is known before the call."""
    constant = constant_under(node)
    value = None if constant is None else constant.value
    if isinstance(value, Size):
        return value.constant
    return value if isinstance(value, int | float) else None


def is_zero(node: Node) -> bool:
    return literal(node) == 0


def keeps_ones(old: Node, new: Node) -> bool:
    """Whether each literal 1 in the shape is still one. A size that only a condition makes 1 would not broadcast."""
    return old.shape == new.shape or all(b == 1 for a, b in zip(old.shape, new.shape, strict=True) if a == 1)


def repeated_axes(node: Node) -> tuple[int, ...]:
    """The axes along which a broadcast repeats its operand; none for another node."""
    if not isinstance(node, Broadcast):
        return ()
    return tuple(axis for axis, (was, now) in enumerate(zip(node.x.shape, node.shape, strict=True)) if was == 1 != now)


def kept_axes(node: Reshape) -> dict[int, int] | None:
    """Where each axis of the operand goes, if the reshape only adds and drops axes of size 1, which are left out."""
    before = [axis for axis, extent in enumerate(node.x.shape) if extent != 1]
    after = [axis for axis, extent in enumerate(node.shape) if extent != 1]
    if [node.x.shape[axis] for axis in before] != [node.shape[axis] for axis in after]:
        return None
    return dict(zip(before, after, strict=True))


def apply(op: str, *args: Node | Number) -> Node:
    """An element-wise `op`. A number takes the shape and dtype of the nodes beside it."""
    model = next(arg for arg in args[op == "where" :] if isinstance(arg, Node))
    nodes = tuple(arg if isinstance(arg, Node) else full(model.shape, arg, model.dtype) for arg in args)
    return Map(op, nodes, DType.bool if op in COMPARISONS else model.dtype)


def add(a: Node | Number, b: Node | Number) -> Node:
    return apply("add", a, b)


def sub(a: Node | Number, b: Node | Number) -> Node:
    return apply("sub", a, b)


def mul(a: Node | Number, b: Node | Number) -> Node:
    return apply("mul", a, b)


def div(a: Node | Number, b: Node | Number) -> Node:
    return apply("div", a, b)


def neg(x: Node) -> Node:
    return apply("neg", x)


def where(condition: Node, a: Node | Number, b: Node | Number) -> Node:
    return apply("where", condition, a, b)


def promote(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else Map("promote", (x,), dtype)


def cast(x: Node, dtype: DType) -> Node:
    return Map("cast", (x,), dtype)


def along(line: Node, axis: int, shape: Shape) -> Node:
    """A run of elements laid along one axis of a shape, and repeated along the others."""
    return broadcast(reshape(line, with_extent((ONE,) * len(shape), axis, shape[axis])), shape)


def window(x: Node, axis: int, start: int, dropped: int) -> Node:
    """`x` from `start` on, and shorter by `dropped` in all."""
    return Slice(x, axis, size(start), x.shape[axis] - dropped, ONE)


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> dict[Node, Node]:
    """What each node under `roots` becomes once the replacements are made."""
    new: dict[Node, Node] = {}
    for node in topological(roots, replacements.__contains__):
        if node in replacements:
            new[node] = replacements[node]
        elif all(new[operand] is operand for operand in node.operands):
            new[node] = node
        else:
            new[node] = node.with_operands(new.__getitem__)
    return new
