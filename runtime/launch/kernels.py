"""A launch as Triton sees it: a typed signature, a chip, and a function made from source text."""

from __future__ import annotations

import hashlib
import linecache
import re
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from topsc.codegen.kernel.parameters import Constexpr, Float, Integer, KernelParameter, Pointer, PointerTable, SizeTable
from topsc.codegen.plan import Launch
from topsc.dsl.ir.dtypes import DType
from topsc.runtime.host.bounded import Bounded

language_lock = threading.RLock()
"""The interpreter patches `triton.language` while it runs, so nothing else may interpret or compile meanwhile."""

_ELEMENTS = {
    DType.bool: "i1",
    DType.f8e4m3: "u8",
    DType.f8e5m2: "u8",
    DType.f16: "fp16",
    DType.f32: "fp32",
    DType.f64: "fp64",
}
_ALIGNMENT = 16


@dataclass(frozen=True)
class Argument:
    """`type` is Triton's name for it. The compiler may take it to be a `multiple`; a constexpr has a `value`."""

    name: str
    type: str
    multiple: int = 1
    value: int | None = None


@dataclass(frozen=True)
class TritonKernel:
    """All of a launch that its binary depends on."""

    name: str
    source: str
    arguments: tuple[Argument, ...]
    options: tuple[tuple[str, int | bool], ...]

    @staticmethod
    def of(launch: Launch) -> TritonKernel:
        options = dict(launch.options)
        if launch.checks_indices:
            options |= {"debug": True, "sanitize_overflow": False}
        return TritonKernel(
            launch.name, launch.source, tuple(map(_argument, launch.parameters)), (*sorted(options.items()),)
        )


def _argument(parameter: KernelParameter) -> Argument:
    match parameter:
        case Pointer(name, buffer, aligned):
            return Argument(name, "*" + _ELEMENTS.get(buffer.dtype, buffer.dtype.name), _ALIGNMENT if aligned else 1)
        case Integer(name, _, multiple, wide):
            return Argument(name, "i64" if wide else "i32", multiple)
        case Float(name, _, wide):
            return Argument(name, "fp64" if wide else "fp32")
        case Constexpr(name, value):
            return Argument(name, "constexpr", value=value)
        case SizeTable(name, _, wide):
            return Argument(name, "*i64" if wide else "*i32", _ALIGNMENT)
        case PointerTable(name, _):
            return Argument(name, "*i64", _ALIGNMENT)


class Chip(NamedTuple):
    """The fields of Triton's `GPUTarget`."""

    backend: str
    arch: int | str
    warp_size: int


def chip_named(arch: str) -> Chip:
    if match := re.fullmatch(r"sm_(\d{2,3})a?", arch):
        return Chip("cuda", int(match[1]), 32)
    if re.fullmatch(r"gfx[0-9a-f]{3,4}", arch):
        return Chip("hip", arch, 64 if arch.startswith("gfx9") else 32)
    raise ValueError(f"arch must name a chip, such as 'sm_80', 'sm_90', 'sm_100' or 'gfx942', not {arch!r}")


_functions: Bounded[tuple[str, str], Any] = Bounded(512)


def function_of(kernel: TritonKernel) -> Any:
    """The `@triton.jit` function. Triton reads its text back through `linecache`, which has it while it lives."""
    with language_lock:
        function = _functions.get((kernel.name, kernel.source))
        file = f"<topsc {kernel.name} {hashlib.sha256(kernel.source.encode()).hexdigest()[:16]}>"
        linecache.cache[file] = (len(kernel.source), None, kernel.source.splitlines(True), file)
        if function is None:
            namespace: dict[str, Any] = {"__name__": "topsc.kernels"}
            exec(compile(kernel.source, file, "exec", dont_inherit=True), namespace)
            function = _functions.keep((kernel.name, kernel.source), namespace[kernel.name])
            weakref.finalize(function, _forget, file, (kernel.name, kernel.source))
        return function


def _forget(file: str, key: tuple[str, str]) -> None:
    if key not in _functions:
        linecache.cache.pop(file, None)


def interpret(kernel: TritonKernel, programs: int, arguments: Sequence[Any]) -> None:
    """Runs the kernel in Triton's interpreter, on CPU addresses. A failed device assertion is an `IndexError`."""
    from topsc.runtime.host import private_triton

    types = [argument.type for argument in kernel.arguments]
    with language_lock:
        private_triton.interpret(function_of(kernel), types, programs, arguments)
