"""Triton's own CUDA driver and C launcher, over a stub library. A process cannot unload that, so this needs its own.

A launch is read as a GPU would read it: its parameters are bytes, whose types come from the kernel's PTX. The
interpreter then runs the kernel on them.
"""

import ctypes
import re
import subprocess
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint, c_void_p
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.nvidia import driver as nvidia

from topsc.runtime.host import private_triton

_LAUNCH_FAILED = 719
_C_TYPES = {"u32": ctypes.c_int32, "u64": ctypes.c_int64, "f32": ctypes.c_float, "f64": ctypes.c_double}


class StubGpu:
    """It has two devices. With `values` off it runs nothing, and with `fails` on it refuses each launch."""

    def __init__(self, folder):
        self.device, self.streams = 0, {0: 0, 1: 2**40}
        self.values, self.fails = True, False
        self.modules, self.launches, self.faults = [], [], []
        assert not torch.cuda.is_available()  # PyTorch remembers the answer, and so never opens the stub
        path = Path(folder, "libcuda.so.1")
        build = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{nvidia.include_dirs[0]}", "-o", path]
        subprocess.run([*build, Path(__file__).with_suffix(".c")], check=True)
        self._library = ctypes.CDLL(str(path))
        self._callbacks = {
            "on_load": CFUNCTYPE(c_int, POINTER(c_void_p), c_void_p)(self._load),
            "on_launch": CFUNCTYPE(c_int, c_void_p, POINTER(c_uint), c_uint, c_void_p, POINTER(c_void_p))(self._launch),
        }
        for name, callback in self._callbacks.items():
            c_void_p.in_dll(self._library, name).value = ctypes.cast(callback, c_void_p).value

        triton.knobs.nvidia.libcuda_path = str(folder)
        triton.knobs.cache.dir = str(Path(folder, "triton"))
        self.driver = nvidia.CudaDriver()
        self.driver.get_device_capability = lambda device: (9, 0)
        self.driver.get_current_device = lambda: self.device
        self.driver.set_current_device = lambda device: setattr(self, "device", device)
        self.driver.get_current_stream = self.streams.get
        triton.runtime.driver.set_active(self.driver)
        self._compiled = []
        made = triton.compiler.CompiledKernel.__init__
        triton.compiler.CompiledKernel.__init__ = lambda new, *args: made(new, *args) or self._compiled.append(new)

    def _load(self, module, image):
        (compiled,) = [each for each in self._compiled if ctypes.cast(each.kernel, c_void_p).value == image]
        self.modules.append((compiled, self.device))
        module[0] = len(self.modules)
        return 0

    def _launch(self, function, sizes, shared, stream, parameters):
        try:
            assert not self.fails
            self._run(*self.modules[function - 1], sizes[:6], shared, stream or 0, parameters)
        except BaseException as fault:  # it cannot pass through C
            self.faults.append(fault)
            return _LAUNCH_FAILED
        return 0

    def _run(self, compiled, device, sizes, shared, stream, parameters):
        ptx, types = compiled.asm["ptx"], list(compiled.src.signature.values())
        header = ptx[ptx.index(f".entry {compiled.name}(") :].partition("{")[0]
        threads = int(re.search(r"\.(?:reqntid|maxntid) (\d+)", header)[1])
        assert (device, sizes[1:], shared) == (self.device, [1, 1, threads, 1, 1], compiled.metadata.shared)
        declared = re.findall(r"\.param \.(\w+)", header)
        *given, scratch, profile = (
            _C_TYPES[kind].from_address(parameters[at]).value for at, kind in enumerate(declared)
        )
        assert (len(given), scratch, profile) == (len(types) - types.count("constexpr"), 0, 0)
        self.launches.append(SimpleNamespace(name=compiled.name, device=device, stream=stream, parameters=given))
        if self.values:
            rest, constants = iter(given), compiled.src.constants
            arguments = [constants[(at,)] if kind == "constexpr" else next(rest) for at, kind in enumerate(types)]
            private_triton.interpret(compiled.src.fn, types, sizes[0], arguments)
