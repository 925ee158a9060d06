"""What the compiler hands to the runtime: buffers to allocate and kernels to launch, in terms of a call's symbols."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from topsc.dsl.ir.dtypes import DType
from topsc.dsl.symbolic.reals import Number
from topsc.dsl.symbolic.sizes import Shape, Size, Values
from topsc.grammar.source import Span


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


Parameter = Pointer | Integer | Float | Constexpr | SizeTable | PointerTable


@dataclass(frozen=True)
class Cost:
    """The distinct bytes that a launch reads and writes, and its floating-point operations."""

    bytes_read: int
    bytes_written: int
    flops: int


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel on a 1-D grid of `programs`; a launch of no programs is skipped.

    `source` is a whole Python module that defines the kernel `name`, whose arguments are `parameters`, in order.
    `options` go to Triton's compiler. `checks_indices` says that it holds a `tl.device_assert`, which must fire.
    `lines` gives the statement of the spec behind each line of `source` (from 1) that has one. `pieces` and `notes`
    describe, for people, what it does and why it is not simpler.
    """

    name: str
    source: str
    parameters: tuple[Parameter, ...]
    programs: Size
    options: dict[str, int | bool]
    checks_indices: bool
    cost: Callable[[Values], Cost] = field(repr=False)
    lines: dict[int, Span] = field(default_factory=dict, repr=False)
    pieces: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Plan:
    """A buffer for each input of the graph, a buffer or view for each output, and the launches that fill them.

    Equal gradients are one buffer that stands twice in `results`.
    """

    inputs: tuple[Buffer, ...]
    results: tuple[Buffer | View, ...]
    scratch: tuple[Buffer, ...] = ()
    launches: tuple[Launch, ...] = ()
