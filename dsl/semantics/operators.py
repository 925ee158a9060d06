"""Operators and element-wise primitives on any values: broadcasting, promotion, and PyTorch's rules for bools."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from topsc.dsl.elementwise import COMPARISONS, ELEMENTWISE, TO_WHOLE
from topsc.dsl.ir.algebra import promote
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Map, Node
from topsc.dsl.semantics import equating, nodes, scalars
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.promotion import result_type
from topsc.dsl.semantics.values import (
    UNKNOWN,
    Ints,
    Mistake,
    OpenDType,
    Placed,
    Undecided,
    UnknownList,
    Value,
    is_integer,
    is_number,
    is_tensor,
    kind_of,
    too_large,
)
from topsc.dsl.symbolic.facts import at_most
from topsc.dsl.symbolic.host_floats import Number
from topsc.dsl.symbolic.sizes import ONE, Shape, Size
from topsc.grammar import limits

_PRIMITIVES = {row.sign or op: op for op, row in ELEMENTWISE.items() if row.operands == 2}
_ON_BOOLS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}
_PLAIN_ON_FLOATS = frozenset(["+", "-", "*", "/", "maximum", "minimum"])
_SIDES = ("the left side", "the right side")


def binary(context: Context, op: str, a: Value, b: Value) -> Value:
    """`a op b`, where `op` is an operator's text, or the name of an op that has none, such as "maximum"."""
    if a is UNKNOWN or b is UNKNOWN:
        return UNKNOWN
    if op in _PLAIN_ON_FLOATS and (made := _plain_on_floats(op, a, b)):
        return made
    if is_number(a) and is_number(b):
        is_comparison = _PRIMITIVES[op] in COMPARISONS
        return scalars.compare(context, op, a, b) if is_comparison else scalars.binary(context, op, a, b)
    if (is_tensor(a) or is_number(a)) and (is_tensor(b) or is_number(b)):
        return _on_tensors(context, op, operand(context, a), operand(context, b))
    if isinstance(a, UnknownList | OpenDType) or isinstance(b, UnknownList | OpenDType):
        raise Undecided
    if op in ("==", "!=") and not is_tensor(a) and not is_tensor(b):
        return _equal(context, a, b) == (op == "==")
    if op == "+" and isinstance(a, list | tuple) and isinstance(b, list | tuple):
        limit_length(len(a) + len(b))
        return (Ints if isinstance(a, Ints) and isinstance(b, Ints) else list)([*a, *b])
    if op == "*" and any(isinstance(x, list) and is_integer(n) for x, n in ((a, b), (b, a))):
        items, times = (a, context.fix(b)) if isinstance(a, list) else (b, context.fix(a))
        limit_length(len(items) * times)
        return items * max(times, 0) if items else items
    hint = None
    if a is None or b is None:
        hint = "test an optional parameter first: `x if bias is None else x + bias`"
    elif isinstance(a, list | tuple) or isinstance(b, list | tuple):
        hint = "take the items one by one: `a, b = ...`, or [f(x) for x in xs]"
    raise Mistake(f"{op} cannot be applied to {kind_of(a)} and {kind_of(b)}", hint)


def _plain_on_floats(op: str, a: Value, b: Value) -> Node | None:
    """Most operators of a spec: a float tensor with one of its own type or a literal, which leaves nothing to check."""
    x = a if isinstance(a, Node) else b
    if not (isinstance(x, Node) and x.dtype.is_float):
        return None
    other = b if x is a else a
    if type(other) in (int, float):
        other = nodes.constant(other, x.dtype, x.shape)
    elif not (isinstance(other, Node) and other.dtype is x.dtype and other.shape == x.shape):
        return None
    return Map(_PRIMITIVES[op], (x, other) if x is a else (other, x), x.dtype)


def limit_length(length: int) -> None:
    if length > limits.LIST_LENGTH:
        raise too_large(f"a list of {length:,} items", limits.LIST_LENGTH)


def _equal(context: Context, a: Value, b: Value) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        context.steps += len(a)
        if context.steps > limits.STEPS:
            raise too_large("the size of this op", limits.STEPS)
        return len(a) == len(b) and all(truth(context, binary(context, "==", *pair)) for pair in zip(a, b, strict=True))
    return type(a) is type(b) and a == b


def contains(context: Context, items: Value, wanted: Value) -> bool:
    """`wanted in items`, for compile-time values."""
    if items is UNKNOWN or isinstance(items, UnknownList):
        raise Undecided
    if not isinstance(items, list | tuple):
        raise Mistake(f"`in` needs a list, but this is {kind_of(items)}")
    context.steps += len(items)
    return any(truth(context, binary(context, "==", wanted, item)) for item in items)


def truth(context: Context, value: Value) -> bool:
    """What `if`, `and`, `or` and `not` make of a value."""
    if type(value) in (bool, int):
        return bool(value)
    if value is UNKNOWN or isinstance(value, UnknownList):
        raise Undecided
    if is_tensor(value):
        hint = "for tensors use where(mask, a, b), and & | ~; for an optional parameter, `is None`"
        raise Mistake("a tensor cannot be a compile-time condition", hint)
    if is_number(value):
        value = scalars.number(context, value)
        return bool(scalars.number(context, scalars.compare(context, "!=", value, 0)))
    return bool(value)


def unary(context: Context, op: str, value: Value) -> Value:
    """`-x`, `+x` or `~x`."""
    if value is UNKNOWN:
        return UNKNOWN
    if not (is_tensor(value) or is_number(value)):
        raise Mistake(f"{op} cannot be applied to {kind_of(value)}")
    if op != "~":
        return function(context, "neg", value) if op == "-" else value
    x = operand(context, value)
    if isinstance(x, Node):
        if x.dtype.is_float:
            context.refuse_dtype([x], Mistake(f"~ needs bools or ints, but got {x.dtype}"), DType.bool)
        return Map("not", (x,), x.dtype)
    if not isinstance(x, int | Size):
        raise Mistake("~ needs bools or ints, but got a float")
    return not x if isinstance(x, bool) else scalars.binary(context, "-", -1, x)


def function(context: Context, name: str, value: Value) -> Value:
    """An element-wise primitive of one operand."""
    x = operand(context, value)
    if not isinstance(x, Node):
        return scalars.function(context, name, x)
    if name != "detach" and ELEMENTWISE[name].takes == "floats":
        x = floating(context, x)
    elif x.dtype is DType.bool and name == "neg":
        context.refuse_dtype([x], Mistake("a bool tensor cannot be negated", "write ~mask"))
    elif x.dtype is DType.bool or (x.dtype.is_integer and name in (*TO_WHOLE, "detach")):
        return x
    return Map(name, (x,), x.dtype)


def floating(context: Context, x: Node) -> Node:
    return x if x.dtype.is_float else promote(x, context.default_float())


def operand(context: Context, value: Value) -> Node | Number:
    if isinstance(value, Node):
        return value
    if isinstance(value, Placed):
        return value.node
    return scalars.number(context, value)


def common_dtype(context: Context, operands: Sequence[Node | Number]) -> DType:
    tensors = [x for x in operands if isinstance(x, Node)]
    dtypes = {x.dtype for x in tensors}
    if len(dtypes) == 1 and tensors[0].dtype.is_float:
        return tensors[0].dtype
    if len(dtypes) > 1 and (small := dtypes & {DType.f8e4m3, DType.f8e5m2}):
        first = min(small, key=str)
        message = f"{first} does not promote with {min(dtypes - {first}, key=str)}"
        context.refuse_dtype(tensors, Mistake(message, "cast the float8 tensor first"))
    dtype = result_type(operands)
    return context.default_float() if dtype.is_float and not any(each.is_float for each in dtypes) else dtype


def common_shape(context: Context, operands: Sequence[Node | Number], labels: Sequence[str] = _SIDES) -> Shape:
    shape: Shape = ()
    seen: list[tuple[Node, str]] = []
    for x, label in zip(operands, labels, strict=True):
        if not isinstance(x, Node):
            continue
        seen.append((x, label))
        if not shape or x.shape == shape:
            shape = x.shape
            continue
        rank = max(len(shape), len(x.shape))
        left, right = ((ONE,) * (rank - len(s)) + s for s in (shape, x.shape))
        shape = tuple(
            equating.broadcast(context, a, b, lambda a=a, b=b, i=i - rank: _mismatch(context, seen, a, b, i))  # type: ignore[misc]
            for i, (a, b) in enumerate(zip(left, right, strict=True))
        )
    return shape


def _mismatch(context: Context, operands: list[tuple[Node, str]], a: Size, b: Size, axis: int) -> Mistake:
    label = ", but ".join(f"{context.name(x, name)} is {context.shape(x.shape)}" for x, name in operands)
    hint = None
    shortest, *_, longest = sorted((x.shape for x, _ in operands), key=len)
    form = context.facts.peek if context.facts else context.resolve
    if len(shortest) < len(longest) and form(shortest[axis] if -axis <= len(shortest) else a) in map(form, longest):
        hint = "axes are matched from the end; add axes of size 1 with None, as in w[:, None]"
    elif context.static and {a, b} & set(context.ellipsis):
        hint = "an axis of ... matches no named size; name it too, as in [..., S, D]"
    message = f"shapes do not broadcast on axis {axis}: {context.show(a)} against {context.show(b)}"
    return Mistake(message, hint, label=label)


def conform(x: Node | Number, dtype: DType, shape: Shape) -> Node:
    """The operand with the dtype and shape of the result."""
    return nodes.expand(promote(x, dtype), shape) if isinstance(x, Node) else nodes.constant(x, dtype, shape)


def spread_over(context: Context, x: Node | Number, shape: Shape) -> Node | Number:
    """The operand with a literal 1 on each axis that was found to broadcast at this call."""
    if not isinstance(x, Node) or not context.elastic or x.shape == shape:
        return x
    assert context.facts
    peek, tail = context.facts.peek, shape[len(shape) - len(x.shape) :]
    return nodes.reshape(x, [ONE if peek(a) != peek(b) else a for a, b in zip(x.shape, tail, strict=True)])


def stretch(context: Context, x: Node, shape: Shape) -> Node:
    """`x` repeated to the shape, which it must fit."""

    def explain(axis: int) -> Mistake:
        return Mistake(
            f"cannot broadcast {context.name(x)} from {context.shape(x.shape)} to {context.shape(shape)}: "
            f"axis {axis} has size {context.show(x.shape[axis])}, not 1 or {context.show(shape[axis])}"
        )

    if len(shape) < len(x.shape):
        raise Mistake(f"cannot broadcast {context.name(x)} from {context.shape(x.shape)} to fewer axes")
    for axis in range(-len(x.shape), 0):
        equating.broadcast(context, x.shape[axis], shape[axis], partial(explain, axis), one_way=True)
    return conform(spread_over(context, x, shape), x.dtype, shape)


def _on_tensors(context: Context, op: str, a: Node | Number, b: Node | Number) -> Node:
    name, shape, dtype = _PRIMITIVES[op], common_shape(context, (a, b)), common_dtype(context, (a, b))
    tensors = [x for x in (a, b) if isinstance(x, Node)]
    if ELEMENTWISE[name].takes == "floats" and not dtype.is_float:
        dtype = context.default_float()
    elif ELEMENTWISE[name].takes == "bits" and dtype.is_float:
        hint = "comparisons need parentheses here: (x > 0) & (y > 0)" if op in "&|^" else "bitcast gives a float's bits"
        context.refuse_dtype(
            tensors,
            Mistake(f"{op} needs bools or ints, but got {dtype}", hint),
            DType.bool if op in "&|^" else DType.i32,
        )
    elif name == "sub" and any(x is True or x is False or getattr(x, "dtype", None) is DType.bool for x in (a, b)):
        raise Mistake("bools cannot be subtracted", "write ~mask, or cast the mask first")
    elif dtype is DType.bool:
        if name in ("floordiv", "mod", "pow", "lshift", "rshift"):
            raise Mistake(f"{op} cannot be applied to bools", "cast the mask first")
        name, dtype = _ON_BOOLS.get(name, name), DType.i32 if name in ("lt", "le", "gt", "ge") else dtype
    elif dtype.is_integer and isinstance(b, int | Size) and not any(map(context.is_open, tensors)):
        _check_integer_operand(context, name, b)
    left = conform(spread_over(context, a, shape), dtype, shape)
    if name == "pow" and isinstance(b, int | float) and (simple := _simple_power(left, b)):
        return simple
    right = conform(spread_over(context, b, shape), dtype, shape)
    return Map(name, (left, right), DType.bool if name in COMPARISONS else dtype)


def _check_integer_operand(context: Context, name: str, b: int | Size) -> None:
    if name == "pow":
        mistake = Mistake("integers cannot be raised to a negative power", "cast them to a float first")
        context.require(at_most(0, b), "it is a power of integers", lambda: mistake)
    elif name in ("floordiv", "mod") and b == 0:
        raise Mistake("integer division by zero")


def _simple_power(x: Node, exponent: float) -> Node | None:
    """The powers that PyTorch also works out without `pow`."""

    def apply(op: str, *args: Node) -> Node:
        return Map(op, args, x.dtype)

    if exponent in (1, 2, 3):
        return x if exponent == 1 else apply("mul", x, x) if exponent == 2 else apply("mul", apply("mul", x, x), x)
    if exponent in (0.5, -0.5):
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    return apply("div", nodes.constant(1, x.dtype, x.shape), x) if exponent == -1 and x.dtype.is_float else None


def where(context: Context, condition: Value, then: Value, otherwise: Value) -> Value:
    if not any(map(is_tensor, (condition, then, otherwise))):
        return then if truth(context, condition) else otherwise
    test, a, b = (operand(context, value) for value in (condition, then, otherwise))
    shape = common_shape(context, (test, a, b), ("the condition", "the first choice", "the second choice"))
    if not isinstance(test, bool | Node):
        raise Mistake(f"where needs a bool condition, but got {kind_of(test)}", argument="condition")
    if isinstance(test, Node) and test.dtype is not DType.bool:
        message = f"where needs a bool condition, but {context.name(test, 'this one')} is {test.dtype}"
        context.refuse_dtype([test], Mistake(message, "compare it: mask != 0", argument="condition"), DType.bool)
    dtype = common_dtype(context, (a, b))
    typed = ((test, DType.bool), (a, dtype), (b, dtype))
    return Map("where", tuple(conform(spread_over(context, x, shape), t, shape) for x, t in typed), dtype)
