"""Tensors in memory."""

from __future__ import annotations

from dataclasses import dataclass

from topsc.dsl.ir.dtypes import DType
from topsc.dsl.symbolic.sizes import Shape, Size


def stride_name(tensor: str, axis: int) -> str:
    """The key, among a call's values, of a stride (in elements) of a tensor that the caller supplies."""
    return f"{tensor}.stride({axis})"


def address_name(tensor: str) -> str:
    """The key, among a call's values, of such a tensor's address modulo 16."""
    return f"{tensor}.address"


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor in memory. Unless it is `given` by the caller, the runtime allocates it, uninitialised."""

    name: str
    dtype: DType
    shape: Shape
    strides: Shape
    given: bool = False


@dataclass(frozen=True)
class View:
    """A result that needs no memory of its own. `offset` counts elements from the first one of `base`."""

    base: Buffer
    shape: Shape
    strides: Shape
    offset: Size


@dataclass(frozen=True, eq=False)
class Placement:
    """A buffer for each input of a graph, and a buffer or view for each output. Equal gradients are one buffer."""

    inputs: tuple[Buffer, ...]
    results: tuple[Buffer | View, ...]
