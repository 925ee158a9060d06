"""Compiles kernels for a chip, with or without that chip at hand, and reads what the binaries hold.

It can be imported only where Triton is.
"""

import functools
import hashlib
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from topsc.runtime.host import private_triton
from topsc.runtime.host.backends import BackendError
from topsc.runtime.launch import cache
from topsc.runtime.launch.kernels import TritonKernel, chip_named, function_of, language_lock

_FORMAT = 1


def chip(arch: str) -> GPUTarget:
    """Triton's target for a name such as `sm_90` or `gfx942`."""
    return GPUTarget(*chip_named(arch))


def binary(kernel: TritonKernel, target: GPUTarget) -> Any:
    """A new `CompiledKernel`, from the disk cache if it is there. Its first launch ties it to the current device."""
    with language_lock:
        return _fetch(kernel, target)


@functools.lru_cache(maxsize=256)
def ahead_of_time(kernel: TritonKernel, arch: str) -> Any:
    """A binary to be read, not launched."""
    return binary(kernel, chip(arch))


def _fetch(kernel: TritonKernel, target: GPUTarget) -> Any:
    function = function_of(kernel)
    if not isinstance(function, triton.JITFunction):
        raise BackendError(
            "Triton cannot compile while TRITON_INTERPRET is set; unset it, or use the interpret backend"
        )
    numbered = list(enumerate(kernel.arguments))
    source = ASTSource(
        function,
        {argument.name: argument.type for argument in kernel.arguments},
        {(index,): argument.value for index, argument in numbered if argument.type == "constexpr"},
        {(index,): [["tt.divisibility", argument.multiple]] for index, argument in numbered if argument.multiple > 1},
    )
    options = dict(kernel.options)
    identity = private_triton.compiler_identity(target, options)
    if identity is None:
        return triton.compile(source, target=target, options=options)
    key = hashlib.sha256(repr((_FORMAT, kernel, target, identity)).encode()).hexdigest()
    files = cache.read(key)
    if files is None:
        files = private_triton.compile_to_files(source, target, options)
        cache.write(key, files)
    return private_triton.compiled_from_files(source, files, key)


@dataclass(frozen=True)
class Resources:
    """The registers of one thread, and the bytes of it that did not fit in them."""

    registers: int
    spills: int


def resources(compiled: Any) -> Resources:
    if "amdgcn" in compiled.asm:
        report, fields = compiled.asm["amdgcn"], (r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)")
    else:
        report, fields = (
            _read_cubin(compiled, triton.knobs.nvidia.cuobjdump, "-res-usage"),
            (r"REG:(\d+)", r"STACK:(\d+)"),
        )
    registers, stack = (max(map(int, re.findall(field, report))) for field in fields)
    return Resources(registers, _spilt(compiled) if stack and "ptx" in compiled.asm else stack)


def _spilt(compiled: Any) -> int:
    """A stack may also be a library function's own array, as in `sin`, and only the assembler tells the two apart."""
    chip = re.findall(r"\.target (\w+)", compiled.asm["ptx"])[0]
    with tempfile.TemporaryDirectory(prefix="topsc-") as folder:
        Path(folder, "kernel.ptx").write_text(compiled.asm["ptx"], encoding="utf-8")
        options = ["-v", f"--gpu-name={chip}", *["--fmad=false"] * (not compiled.metadata.enable_fp_fusion)]
        for tool in (triton.knobs.nvidia.ptxas, triton.knobs.nvidia.ptxas_blackwell):  # the older may refuse the PTX
            done = subprocess.run([tool.path, *options, "kernel.ptx"], cwd=folder, capture_output=True, text=True)
            if not done.returncode:
                return sum(map(int, re.findall(r"(\d+) bytes spill stores", done.stderr)))
    raise BackendError(f"ptxas could not assemble the kernel {compiled.name}: {done.stderr.strip()}")


def machine_code(compiled: Any) -> str:
    """SASS for an NVIDIA chip, GCN assembly for an AMD one."""
    if "amdgcn" in compiled.asm:
        return compiled.asm["amdgcn"]
    return _read_cubin(compiled, triton.knobs.nvidia.nvdisasm, "-c")


def _read_cubin(compiled: Any, tool: Any, flag: str) -> str:
    with tempfile.TemporaryDirectory(prefix="topsc-") as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(compiled.asm["cubin"])
        done = subprocess.run([tool.path, flag, path], capture_output=True, text=True)
    if done.returncode:
        raise BackendError(f"{Path(tool.path).name} could not read the kernel {compiled.name}: {done.stderr.strip()}")
    return done.stdout
