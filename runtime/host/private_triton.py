"""Every use of a private part of Triton's compiler and interpreter. It can be imported only where Triton is.

Only the interpreter has no public counterpart.
"""

import contextlib
import dataclasses
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language import core  # noqa: F401 (the interpreter patches the modules that it finds among these globals)

from topsc.runtime.host import private

# Triton's compiler.


def compiler_identity(target: Any, options: dict[str, Any]) -> str | None:
    """Text that changes with all that a binary depends on beyond its source; None if that is not known."""
    make_backend = private.find("triton.compiler.compiler:make_backend")
    variables = private.find("triton.compiler.compiler:get_cache_invalidating_env_vars")
    library = private.find("triton._C.libtriton:__file__")
    if not (make_backend and variables and library and private.find("triton.compiler:CompiledKernel")):
        return None
    backend, status = make_backend(target), os.stat(library)
    parts = (backend.hash(), backend.parse_options(dict(options)).hash(), sorted(variables().items()))
    return repr((triton.__version__, status.st_size, status.st_mtime_ns, *parts))


def compile_to_files(source: Any, target: Any, options: dict[str, Any]) -> dict[str, bytes]:
    """Compiles in a temporary folder, apart from Triton's own cache, and gives each stage's file by its suffix."""
    from triton.runtime.cache import FileCacheManager

    thread, others = threading.get_ident(), triton.knobs.cache.manager_class or FileCacheManager

    def manager(key: str, **purpose: bool) -> Any:
        if purpose or threading.get_ident() != thread:
            return others(key, **purpose)
        files = FileCacheManager.__new__(FileCacheManager)
        files.key, files.cache_dir, files.lock_path = key, folder, os.path.join(folder, "lock")
        return files

    with tempfile.TemporaryDirectory(prefix="topsc-") as folder, triton.knobs.cache.scope():
        triton.knobs.cache.manager_class = manager
        compiled = triton.compile(source, target=target, options=options)
        return {Path(path).suffix[1:]: Path(path).read_bytes() for path in compiled.metadata_group.values()}


def compiled_from_files(source: Any, files: dict[str, bytes], key: str) -> Any:
    with tempfile.TemporaryDirectory(prefix="topsc-") as folder:
        paths = {f"kernel.{suffix}": os.path.join(folder, f"kernel.{suffix}") for suffix in files}
        for path, data in zip(paths.values(), files.values(), strict=True):
            Path(path).write_bytes(data)
        return triton.compiler.CompiledKernel(source, paths, key)


# Triton's interpreter.


def _rewritten(function: Any) -> Callable[..., Any]:
    """A `@triton.jit` function as the interpreter runs it. Triton's own cache of these never lets go."""
    from triton.runtime import interpreter

    known = vars(function.fn)
    if "interpreted" not in known:
        known["interpreted"] = interpreter.FunctionRewriter(function.fn).rewrite_ast()
    return known["interpreted"]


def _to_bfloat16(values: np.ndarray) -> np.ndarray:
    """The bits of the nearest bf16, ties to even."""
    bits = values.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
    return np.where(values != values, 0x7FFF, rounded).astype(np.uint16)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """Makes `triton.language` evaluate as a GPU does, and puts everything back afterwards."""
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    cast, binary = builder.cast_impl, builder.binary_op

    def binary_with_bool_results(left: Any, right: Any, op: Any) -> Any:
        """Triton gives a comparison its operands' dtype, so that a scalar one is broadcast as numbers."""
        result = binary(left, right, op)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    def cast_as_a_gpu_does(value: Any, to: Any) -> Any:
        if value.dtype.scalar == tl.float32 and to.scalar == tl.bfloat16:
            return interpreter.TensorHandle(_to_bfloat16(value.data), tl.bfloat16)
        if value.dtype.scalar == tl.bfloat16 and to.scalar == tl.float32:
            return interpreter.TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return cast(value, to)

    def fused_multiply_add(*operands: Any) -> Any:
        """Triton's rounds the product. That of two f32 values is exact in f64."""
        a, b, c = (operand.data for operand in operands)
        return interpreter.TensorHandle((a.astype(np.float64) * b + c).astype(c.dtype), operands[2].dtype.scalar)

    def extreme(choose: Any, is_greater: bool, left: Any, right: Any) -> Any:
        """0 is above -0, where NumPy's choice depends on the host."""
        tie = np.where(np.signbit(left.data) == is_greater, right.data, left.data)
        return binary(left, right, lambda a, b: np.where(a == b, tie, choose(a, b)))

    def check(condition: Any, message: str) -> None:
        if not np.all(condition.data):
            raise IndexError(message)

    def reduce_by_halves(reduction: Any, tiles: Sequence[Any]) -> Any:
        """Triton's calls the combining function once for each element. A tile's axes are powers of two."""
        (tile,), axis = tiles, reduction.axis
        data = tile.handle.data
        while data.shape[axis] > 1:
            halves = (reduction.to_tensor(half, tile.dtype) for half in np.split(data, 2, axis))
            data = reduction.combine_fn.fn(*halves).handle.data
        return reduction.to_tensor(data.squeeze(axis), tile.dtype)

    def counted(loop: Any) -> Iterator[Any]:
        """Triton's stand-in for `tl.range` gives Python's integers, and in 3.6 fails on a bound that is a tensor."""
        index, is_down = tl.zeros([], tl.int32) + loop.start, isinstance(loop.step, int) and loop.step < 0
        while index > loop.end if is_down else index < loop.end:
            yield index
            index += loop.step

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return _rewritten(function)(*args, **kwargs)

    state, loop = dict(vars(builder)), tl.range
    scope = interpreter._patch_lang(cast_as_a_gpu_does)
    try:
        options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
        vars(builder).update(cast_impl=cast_as_a_gpu_does, create_assert=check, options=options)
        vars(builder).update(binary_op=binary_with_bool_results, create_fma=fused_multiply_add)
        vars(builder).update(create_maximumf=functools.partial(extreme, np.maximum, True))
        vars(builder).update(create_minimumf=functools.partial(extreme, np.minimum, False))
        scope.set_attr(triton.JITFunction, "__call__", call)
        scope.set_attr(tl, "range", loop)
        scope.set_attr(loop, "__iter__", counted)
        scope.set_attr(interpreter.ReduceOps, "generic_reduce", reduce_by_halves)
        for name, member in list(vars(tl.tensor).items()):
            if isinstance(member, triton.JITFunction):
                scope.set_attr(tl.tensor, name, lambda *args, _member=member, **kwargs: call(_member, *args, **kwargs))
        with np.errstate(all="ignore"):
            yield
    finally:
        scope.restore()
        vars(builder).clear()
        vars(builder).update(state)


def interpret(function: Any, types: Sequence[str], programs: int, arguments: Sequence[Any]) -> None:
    """Runs a kernel on the arguments that a GPU's launcher takes: addresses are integers, and `types` are Triton's."""
    from triton.runtime import interpreter

    def typed(kind: str, value: Any) -> Any:
        if kind == "constexpr":
            return value
        dtype = tl.str_to_ty(kind, None)
        return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)

    try:
        with _interpreting():
            run = interpreter.GridExecutor(_rewritten(function), function.arg_names, (programs,))
            run(*map(typed, types, arguments))
    except interpreter.InterpreterError as error:
        if isinstance(error.__cause__, IndexError):
            raise IndexError(*error.__cause__.args) from None
        raise
