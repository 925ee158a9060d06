"""Builtins that work element by element, and those that make tensors and name dtypes."""

from __future__ import annotations

from collections.abc import Callable

from topsc.dsl.builtins.table import AnyDType, Operand, builtin, register
from topsc.dsl.elementwise import ops_that
from topsc.dsl.ir import algebra
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Iota, Map, Node
from topsc.dsl.semantics import nodes, operators, scalars
from topsc.dsl.semantics.context import Context
from topsc.dsl.semantics.promotion import finite_range, scalar_dtype
from topsc.dsl.semantics.values import Mistake, OpenDType, RealRelation, Value
from topsc.dsl.symbolic.host_floats import Number
from topsc.dsl.symbolic.sizes import Size, product


def _function(name: str) -> Callable[..., Value]:
    def apply(context: Context, x: Operand) -> Value:
        return operators.function(context, name, x)

    return apply


def _operator(op: str) -> Callable[..., Value]:
    def apply(context: Context, a: Operand, b: Operand) -> Value:
        return operators.binary(context, op, a, b)

    return apply


for _name in sorted(ops_that(lambda row: row.operands == 1 and not row.sign) | {"detach"}):
    register(_name, _function(_name))
for _name in sorted(ops_that(lambda row: row.operands == 2 and not row.sign)):
    register(_name, _operator(_name))
register("xor", _operator("^"))


@builtin
def where(context: Context, condition: Operand, a: Operand, b: Operand) -> Value:
    return operators.where(context, condition, a, b)


def _typed(context: Context, dtype: AnyDType, make: Callable[[DType], Node]) -> Node:
    if isinstance(dtype, DType):
        return make(dtype)
    sample = make(DType.f32)
    made = context.placeholder(sample, sample.shape)
    context.open_dtypes[made] = True
    return made


def _tensor(x: Operand) -> Node:
    if isinstance(x, Node):
        return x
    return nodes.constant(x, DType.f64 if scalar_dtype(x).is_float else scalar_dtype(x))


@builtin
def cast(context: Context, x: Operand, dtype: AnyDType) -> Node:
    return _typed(context, dtype, lambda dtype: Map("cast", (_tensor(x),), dtype))


@builtin
def promote(context: Context, x: Operand, dtype: AnyDType) -> Node:
    """Changes the dtype without rounding."""
    if isinstance(x, Node) and isinstance(dtype, DType) and x.dtype.is_float and not dtype.is_float:
        context.refuse_dtype([x], Mistake(f"{x.dtype} cannot be promoted to {dtype}", "use cast"), dtype)
    return _typed(context, dtype, lambda t: algebra.promote(x, t) if isinstance(x, Node) else nodes.constant(x, t))


@builtin
def bitcast(context: Context, x: Node, dtype: AnyDType) -> Node:
    """The same bits, of the value as it would be stored, read as another dtype."""
    if isinstance(dtype, DType) and (x.dtype.itemsize != dtype.itemsize or DType.bool in (x.dtype, dtype)):
        message = f"bitcast needs numbers of one width, but got {x.dtype} and {dtype}"
        alike = next(each for each in reversed(DType) if each.itemsize == dtype.itemsize)
        context.refuse_dtype([x], Mistake(message, "cast the tensor first"), alike)
    return _typed(context, dtype, lambda dtype: Map("bitcast", (x,), dtype))


@builtin
def dtype(context: Context, x: Node) -> AnyDType:
    return OpenDType() if context.is_open(x) else x.dtype


@builtin
def lowest(context: Context, dtype: AnyDType) -> Value:
    return finite_range(dtype)[0] if isinstance(dtype, DType) else context.stand_in(signed=True)


@builtin
def highest(context: Context, dtype: AnyDType) -> Value:
    return finite_range(dtype)[1] if isinstance(dtype, DType) else context.stand_in()


@builtin
def arange(context: Context, n: Size) -> Node:
    return Iota(context.extent(n, "arange's length"))


@builtin
def full(context: Context, shape: list[Size], value: Number, dtype: AnyDType = DType.f32) -> Node:
    extents = tuple(context.extent(extent, "a size") for extent in shape)
    return _typed(context, dtype, lambda dtype: nodes.constant(value, dtype, extents))


@builtin
def uniform(context: Context, seed: Operand, counter: Operand) -> Node:
    """A hash of two integers, as an f32 in [0, 1)."""
    tensors = [_tensor(seed), _tensor(counter)]
    for x in tensors:
        if not x.dtype.is_integer:
            context.refuse_dtype([x], Mistake(f"uniform needs integers, but got {x.dtype}"), DType.i64)
    shape = operators.common_shape(context, tensors, ("the seed", "the counter"))
    arguments = (operators.conform(operators.spread_over(context, x, shape), DType.i64, shape) for x in tensors)
    return Map("uniform", tuple(arguments), DType.f32)


def _is_at(context: Context, p: Number, end: int) -> bool:
    """Whether a probability leaves nothing to chance at this call."""
    if isinstance(p, int | float) or context.settings.always_draws:
        return p == end
    test = scalars.compare(context, "==", p, end)
    return test if isinstance(test, bool) else context.ask(test, guess=False)


@builtin
def dropout(context: Context, x: Node, p: Number, training: bool = True) -> Value:
    """All the dropouts of an op share one seed, and each takes its own run of counters."""
    for low, high in ((0.0, p), (p, 1.0)):
        test = scalars.compare(context, "<=", low, high)
        mistake = Mistake(f"dropout's p must be from 0 to 1, but is {context.show_number(p)}", argument="p")
        if test is False:
            raise mistake
        if isinstance(test, RealRelation):
            context.require(test, "it is a probability", lambda mistake=mistake: mistake)  # type: ignore[misc]
    if not training or _is_at(context, p, 0):
        return x
    if not x.dtype.is_float:
        context.refuse_dtype([x], Mistake(f"dropout needs floats, but {context.name(x)} is {x.dtype}", argument="x"))
    if _is_at(context, p, 1) and not context.settings.always_draws:
        return operators.where(context, False, x, 0)
    counter = nodes.positions(x.shape)
    if context.random_numbers != 0:
        counter = Map("add", (counter, nodes.constant(context.random_numbers, DType.i64, x.shape)), DType.i64)
    context.random_numbers += product(x.shape)
    kept = operators.binary(context, ">=", uniform(context, context.seed, context.hint("counter", counter)), p)
    context.hint("kept", kept)
    # The scale stays finite at p = 1, where it multiplies gradients that are all zero.
    scale = scalars.real("/", 1.0, scalars.real("maximum", scalars.real("-", 1.0, p), 1e-30))
    return operators.where(context, kept, operators.binary(context, "*", x, scale), 0)
