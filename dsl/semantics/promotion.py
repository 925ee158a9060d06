"""The names of dtypes, and PyTorch's rules for the dtype of a result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Node
from topsc.dsl.symbolic.host_floats import Number
from topsc.dsl.symbolic.sizes import Size
from topsc.grammar import syntax

DTYPE_NAMES: dict[str, DType] = {
    **{dtype.name: dtype for dtype in DType},
    **{dtype.torch_name: dtype for dtype in DType},
    "half": DType.f16,
    "float": DType.f32,
    "double": DType.f64,
    "short": DType.i16,
    "int": DType.i32,
    "long": DType.i64,
}


def torch_dtype(node: syntax.Expression) -> DType | None:
    """The dtype that an expression such as `torch.float16` names."""
    match node:
        case syntax.Attribute(value=syntax.Name(name="torch"), name=name):
            return DTYPE_NAMES.get(name)
    return None


_HIGHEST_FLOAT = {
    DType.f8e4m3: 448.0,
    DType.f8e5m2: 57344.0,
    DType.f16: 65504.0,
    DType.bf16: (2 - 2**-7) * 2.0**127,
    DType.f32: (2 - 2**-23) * 2.0**127,
    DType.f64: (2 - 2**-52) * 2.0**1023,
}


def finite_range(dtype: DType) -> tuple[bool | int | float, bool | int | float]:
    if dtype.is_float:
        return -_HIGHEST_FLOAT[dtype], _HIGHEST_FLOAT[dtype]
    if dtype.is_integer and dtype is not DType.u8:
        half = 1 << (8 * dtype.itemsize - 1)
        return -half, half - 1
    return (0, 255) if dtype is DType.u8 else (False, True)


def _category(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)


def promote_types(a: DType, b: DType) -> DType:
    """The least dtype that holds both."""
    if a is b or _category(a) != _category(b):
        return max(a, b, key=_category)
    if a.itemsize == b.itemsize:
        return DType.f32 if a.is_float else DType.i16
    return max(a, b, key=lambda dtype: dtype.itemsize)


def scalar_dtype(value: Number) -> DType:
    return DType.bool if isinstance(value, bool) else DType.i64 if isinstance(value, int | Size) else DType.f32


def result_type(operands: Sequence[Node | Number]) -> DType:
    """Tensors with axes decide. 0-d tensors, and after them numbers, count only if of a higher kind.

    A float number counts as f32, which stands for the default dtype.
    """
    tiers: tuple[list[DType], ...] = ([], [], [])
    for operand in operands:
        if isinstance(operand, Node):
            tiers[not operand.shape].append(operand.dtype)
        else:
            tiers[2].append(scalar_dtype(operand))
    return max((reduce(promote_types, tier) for tier in tiers if tier), key=_category)
