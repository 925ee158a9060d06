"""The two things that run kernels: a GPU behind Triton's driver, and the interpreter."""

from __future__ import annotations

import dataclasses
import functools
import subprocess
from collections.abc import Callable
from typing import Any, Protocol

import torch

from topsc.codegen.cost.target import TARGETS, Target
from topsc.runtime.host import private
from topsc.runtime.host.backends import BackendError
from topsc.runtime.host.installed import require_triton
from topsc.runtime.launch.kernels import TritonKernel, interpret, language_lock

Launcher = Callable[..., None]
"""Takes the grid's three sizes, the stream, the values that came with it, and then the kernel's arguments."""


class Machine(Protocol):
    target: Target
    index: int
    current_device: Callable[[], int]
    set_device: Callable[[int], None]
    restore_device: Callable[[int], None]
    current_stream: Callable[[int], Any]

    def launcher(self, kernel: TritonKernel, public: bool = False) -> tuple[Launcher, tuple[Any, ...]]: ...


class Interpreter:
    """It runs the plans of an H100, so that it tests what a GPU would run. Tests may give it a smaller `target`."""

    index = 0

    def __init__(self, target: Target = TARGETS["sm_90"]) -> None:
        self.target = target
        self.current_device: Callable[[], int] = lambda: 0
        self.set_device: Callable[[int], None] = lambda index: None
        self.restore_device: Callable[[int], None] = self.set_device
        self.current_stream: Callable[[int], Any] = lambda index: None

    def launcher(self, kernel: TritonKernel, public: bool = False) -> tuple[Launcher, tuple[Any, ...]]:
        return lambda programs, y, z, stream, *arguments: interpret(kernel, programs, arguments), ()


class Gpu:
    def __init__(self, driver: Any, index: int) -> None:
        self.index = index
        self.current_device = private.device_getter(driver)
        self.set_device: Callable[[int], None] = lambda index: driver.set_current_device(index)
        self.restore_device = private.device_restorer(driver)
        self.current_stream: Callable[[int], Any] = driver.get_current_stream
        self.chip = on_device(self, driver.get_current_target)
        known = TARGETS.get(self.chip.arch if self.chip.backend == "hip" else f"sm_{self.chip.arch}", Target())
        processors = driver.utils.get_device_properties(index).get("multiprocessor_count", known.processors)
        self.target = dataclasses.replace(known, processors=processors, warp_size=self.chip.warp_size)
        # Triton unloads a binary that nothing holds, and a captured CUDA graph may still launch it.
        self._loaded: dict[TritonKernel, Any] = {}

    def launcher(self, kernel: TritonKernel, public: bool = False) -> tuple[Launcher, tuple[Any, ...]]:
        """Triton's `public` way to launch is slower, and calls the hooks of its profiler."""
        from topsc.runtime.launch.binaries import binary

        with language_lock:
            if kernel not in self._loaded:
                self._loaded[kernel] = binary(kernel, self.chip)
            compiled = self._loaded[kernel]
            direct = on_device(self, private.direct_launcher, compiled)
        if direct and not public:
            return direct
        return lambda x, y, z, stream, *arguments: compiled[x, y, z](*arguments, stream=stream), ()


def on_device(machine: Machine, function: Callable[..., Any], *args: Any) -> Any:
    previous = machine.current_device()
    if previous == machine.index:
        return function(*args)
    machine.set_device(machine.index)
    try:
        return function(*args)
    finally:
        machine.restore_device(previous)


interpreter: Machine = Interpreter()
_gpu = functools.cache(Gpu)


def machine_for(backend: str, device: torch.device) -> Machine:
    require_triton(
        "an op on GPU tensors" if device.type == "cuda" and backend == "triton" else f"the {backend} backend",
        'topsc.backend("torch"), or TOPSC_BACKEND=torch, runs ops as plain PyTorch ops',
    )
    if backend == "interpret":
        if device.type != "cpu":
            raise BackendError(f"the interpret backend takes CPU tensors, but these are on {device}")
        return interpreter
    if device.type == "cuda":
        return _gpu(_started_driver(), device.index)
    driver = private.active_driver()
    # A driver for a real GPU would hand it the addresses of host memory.
    if device.type != "cpu" or driver is None or (torch.cuda.is_available() and _is_tritons(driver)):
        raise BackendError(
            f"the triton backend takes GPU tensors, but these are on {device}; "
            'topsc.backend("interpret") runs the same kernels on CPU tensors'
        )
    return _gpu(driver, driver.get_current_device())


def _started_driver() -> Any:
    try:
        return private.drivers.active
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        raise BackendError(
            f"Triton could not start its GPU driver: {error}\n"
            "hint: it builds that on first use, with a C compiler (gcc, clang or $CC) and Python's headers (Python.h)"
        ) from error


def _is_tritons(driver: Any) -> bool:
    return any(
        kind.__module__.startswith(("triton.backends.nvidia", "triton.backends.amd")) for kind in type(driver).mro()
    )
