"""What a captured PyTorch call computes, as a small tree in the language's words, with the sizes that Dynamo saw."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from topsc.capture.aten.extents import Extent, is_one

Shape = tuple[Extent, ...]
NARROW = (torch.float16, torch.bfloat16)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
Scalar = bool | int | float | torch.SymInt | torch.SymFloat


class Inexpressible(Exception):
    """The language cannot say exactly what this call does. The message is the reason that the user reads."""


@dataclass(frozen=True, eq=False)
class Term:
    shape: Shape
    dtype: torch.dtype
    operands: tuple[Any, ...]
    """Terms; a `Formula` also has scalars here."""


@dataclass(frozen=True, eq=False)
class Leaf(Term):
    """The value of another node of the graph, or one item of it."""

    node: fx.Node
    item: int | None


@dataclass(frozen=True, eq=False)
class Formula(Term):
    """An expression over `{0}`, `{1}` and so on, whose shape is that of its operands, broadcast."""

    template: str
    name: str


@dataclass(frozen=True, eq=False)
class Shift(Formula):
    """Each element comes from another place."""


@dataclass(frozen=True, eq=False)
class Norm(Formula):
    """Each element depends on its whole row."""


@dataclass(frozen=True, eq=False)
class Stored(Term):
    """Its operand, at a place where eager rounds it to 16 bits. `precision.py` says whether a region does too."""


@dataclass(frozen=True, eq=False)
class Reduce(Term):
    function: str
    axes: tuple[int, ...]
    keepdims: bool
    options: str = ""


@dataclass(frozen=True, eq=False)
class Reshape(Term):
    pass


@dataclass(frozen=True, eq=False)
class Expand(Term):
    pass


@dataclass(frozen=True, eq=False)
class Permute(Term):
    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Slice(Term):
    """`start` is in range and counts from the front."""

    axis: int
    start: Extent
    step: int


@dataclass(frozen=True, eq=False)
class Concat(Term):
    axis: int


@dataclass(frozen=True, eq=False)
class Splice(Term):
    """Its first operand, with the second in the place of as many elements from `start` on."""

    axis: int
    start: Extent


@dataclass(frozen=True, eq=False)
class Pad(Term):
    axis: int
    before: Extent
    after: Extent
    value: bool | int | float


@dataclass(frozen=True, eq=False)
class Take(Term):
    axis: int


@dataclass(frozen=True, eq=False)
class TakeAlong(Term):
    axis: int


@dataclass(frozen=True, eq=False)
class Put(Term):
    """Its operands are a tensor, an index, and values in the shape that a take would give."""

    axis: int


@dataclass(frozen=True, eq=False)
class PutAlong(Term):
    axis: int


@dataclass(frozen=True, eq=False)
class ScatterAdd(Term):
    """Its operands are those of a `PutAlong`, of which the first gives only the shape."""

    axis: int


@dataclass(frozen=True, eq=False)
class Ranking(Term):
    """The places of the largest elements."""

    axis: int


@dataclass(frozen=True, eq=False)
class Arange(Term):
    pass


@dataclass(frozen=True, eq=False)
class Uniform(Term):
    """Numbers in [0, 1). Its one operand is the seed."""


@dataclass(frozen=True, eq=False)
class Full(Term):
    """Its one operand is the value."""


def replaced(shape: Sequence[Any], axis: int, *extents: Any) -> tuple[Any, ...]:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def formula(template: str, name: str, dtype: torch.dtype, *operands: Term | Scalar) -> Term:
    shape: list[Extent] = []
    for operand in operands:
        if isinstance(operand, Term):
            shape = [1] * (len(operand.shape) - len(shape)) + shape
            for axis in range(-len(operand.shape), 0):
                if is_one(shape[axis]):
                    shape[axis] = operand.shape[axis]
        elif not isinstance(operand, Scalar):
            raise Inexpressible(f"the language has no {type(operand).__name__} values")
    return Formula(tuple(shape), dtype, operands, template, name)


def shift(template: str, name: str, x: Term, *numbers: Scalar) -> Term:
    return Shift(x.shape, x.dtype, (x, *numbers), template, name)


def norm(template: str, name: str, x: Term, *numbers: Scalar) -> Term:
    return Norm(x.shape, x.dtype, (x, *numbers), template, name)


def cast(x: Term, dtype: torch.dtype) -> Term:
    return x if x.dtype == dtype else formula(f"cast({{0}}, {spelling(dtype)})", "converted", dtype, x)


def only_moves(term: Term) -> bool:
    """Whether each of its elements is one of its operands'."""
    if isinstance(term, Pad):
        return term.value == 0
    if isinstance(term, Formula):
        return isinstance(term, Shift) or term.name == "detached"
    return not isinstance(term, Stored | Reduce | Full | ScatterAdd | Ranking)


def stored(x: Term) -> Term:
    """The result of one of eager's kernels."""
    is_rounded = isinstance(x, Stored) or only_moves(x) or (isinstance(x, Formula) and x.name == "converted")
    return x if is_rounded or x.dtype not in NARROW else Stored(x.shape, x.dtype, (x,))


def reshape(x: Term, shape: Iterable[Extent]) -> Term:
    return Reshape(tuple(shape), x.dtype, (x,))


def expand(x: Term, shape: Iterable[Extent]) -> Term:
    return Expand(tuple(shape), x.dtype, (x,))


def permute(x: Term, axes: Sequence[int]) -> Term:
    if list(axes) == sorted(axes):
        return x
    return Permute(tuple(x.shape[axis] for axis in axes), x.dtype, (x,), tuple(axes))


def cut(x: Term, axis: int, start: Extent, length: Extent, step: int = 1) -> Term:
    return Slice(replaced(x.shape, axis, length), x.dtype, (x,), axis, start, step)


def reduce(function: str, x: Term, axes: Sequence[int], keepdims: bool, dtype: torch.dtype, options: str = "") -> Term:
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdims or axis not in axes)
    return Reduce(shape, dtype, (x,), function, tuple(axes), keepdims, options)


SPELLINGS = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
}


def spelling(dtype: torch.dtype) -> str:
    if dtype not in SPELLINGS:
        raise Inexpressible(f"{dtype} is not captured")
    return SPELLINGS[dtype]


def walk(roots: Iterable[Term], resolve: Callable[[Term], Term] = lambda term: term) -> Iterator[Term]:
    """Each term once, after its operands. `resolve` may put another term in the place of any."""
    seen: set[Term] = set()
    stack = [(resolve(root), False) for root in reversed(list(roots))]
    while stack:
        term, is_ready = stack.pop()
        if is_ready:
            yield term
        elif term not in seen:
            seen.add(term)
            stack.append((term, True))
            stack += [(resolve(x), False) for x in reversed(term.operands) if isinstance(x, Term)]
