"""What a launch passes to its kernel, in terms of a call's symbols."""

from __future__ import annotations

from dataclasses import dataclass

from topsc.codegen.lower.buffers import Buffer
from topsc.dsl.symbolic.host_floats import Number
from topsc.dsl.symbolic.sizes import Size


@dataclass(frozen=True)
class Pointer:
    """A buffer's address. Kernels take the 8-bit floats as `u8`. `aligned` promises a multiple of 16 bytes."""

    name: str
    buffer: Buffer
    aligned: bool


@dataclass(frozen=True)
class Integer:
    """An i32 argument, or an i64 one if `wide`, which the compiler may take to be a multiple of `multiple`."""

    name: str
    value: Size
    multiple: int = 1
    wide: bool = False


@dataclass(frozen=True)
class Float:
    """An f32 argument, or an f64 one if `wide`."""

    name: str
    value: Number
    wide: bool = False


@dataclass(frozen=True)
class Constexpr:
    name: str
    value: int


@dataclass(frozen=True)
class SizeTable:
    """A pointer to these sizes on the device, as i32, or as i64 if `wide`."""

    name: str
    entries: tuple[Size, ...]
    wide: bool


@dataclass(frozen=True)
class PointerTable:
    """A pointer to these buffers' addresses on the device, as i64."""

    name: str
    buffers: tuple[Buffer, ...]


KernelParameter = Pointer | Integer | Float | Constexpr | SizeTable | PointerTable
