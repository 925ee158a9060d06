"""The formats of files of named tensors. A file's suffix says which it is, and nothing in one is run."""

from __future__ import annotations

import io
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from topsc.cli.errors import UsageError

Loaders = dict[str, Callable[[], Any]]
"""For each key, what gives its value. Of a checkpoint, few are ever wanted."""


@dataclass(frozen=True)
class RawItems:
    """An array whose dtype NumPy stored as a width alone, as it does for bf16 and fp8. `bits` has integers."""

    bits: Tensor


def _read_safetensors(path: str) -> Loaders:
    from safetensors import safe_open

    file = safe_open(path, framework="pt")
    return {key: partial(file.get_tensor, key) for key in file.keys()}  # noqa: SIM118


def _read_npz(path: str) -> Loaders:
    file = np.lib.npyio.NpzFile(path, allow_pickle=False)  # type: ignore[arg-type]

    def value(key: str) -> Any:
        array = np.asarray(file[key])
        if array.dtype.kind == "U":
            return array.tolist()
        if array.dtype.kind == "V" and array.dtype.names is None and array.itemsize <= 2:
            return RawItems(torch.from_numpy(array.view(f"i{array.itemsize}")))
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))

    return {key: partial(value, key) for key in file.files}


def _read_pt(path: str) -> Loaders:
    with warnings.catch_warnings(action="ignore"):  # they advise loading without `weights_only`
        content = torch.load(path, map_location="cpu", weights_only=True)
    found = dict(_flattened(content, () if isinstance(content, Mapping) else (Path(path).stem,)))
    return {key: partial(found.get, key) for key in found}


def _flattened(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """With keys as in a state dict. A list of numbers is one value."""
    if isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(item, (*path, str(key)))
    else:
        yield ".".join(path), value


def _as_safetensors(tensors: Mapping[str, Tensor]) -> bytes:
    from safetensors.torch import save

    return save(dict(tensors))


def _as_npz(tensors: Mapping[str, Tensor]) -> bytes:
    """Not `np.savez`, which takes a tensor called `file` for its own argument."""
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for key, tensor in tensors.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, (tensor.float() if _numpy_lacks(tensor) else tensor).numpy(), allow_pickle=False)
    return data.getvalue()


def _as_pt(tensors: Mapping[str, Tensor]) -> bytes:
    torch.save(dict(tensors), data := io.BytesIO())
    return data.getvalue()


def _numpy_lacks(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.float16


@dataclass(frozen=True)
class TensorFormat:
    name: str
    read: Callable[[str], Loaders]
    write: Callable[[Mapping[str, Tensor]], bytes]


_FORMATS = {
    ".safetensors": TensorFormat("safetensors", _read_safetensors, _as_safetensors),
    ".npz": TensorFormat("npz", _read_npz, _as_npz),
    **dict.fromkeys((".pt", ".pth", ".bin"), TensorFormat("weights-only PyTorch", _read_pt, _as_pt)),
}


def format_of(path: str) -> TensorFormat:
    if (found := _FORMATS.get(Path(path).suffix.lower())) is None:
        raise UsageError(f"{path}: the name of a file of tensors must end in one of {' '.join(_FORMATS)}")
    return found


def read(path: str) -> Loaders:
    if not os.path.isfile(path):
        raise UsageError(f"{path}: {'this is not a file' if os.path.exists(path) else 'no such file'}")
    form = format_of(path)
    with _blaming(f"{path}: this is damaged, or is no {form.name} file"):
        loaders = form.read(path)
    return {key: cache(_blaming(f"{path}: cannot read {key}")(load)) for key, load in loaders.items()}


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    """On damaged bytes, these libraries raise errors of nearly any type."""
    try:
        yield
    except PermissionError as error:
        raise UsageError(f"{error.filename or what}: cannot read the file: permission denied") from None
    except Exception as error:
        if stranger := re.search(r"GLOBAL (\S+)", str(error)):
            raise UsageError(
                f"{what}: it holds a {stranger[1]}, and loading that could run code\n"
                "hint: save tensors alone, as in torch.save(model.state_dict(), path)"
            ) from None
        # PyTorch wraps the cause in advice to load without `weights_only`.
        cause = error.__context__ if "weights_only" in str(error) else error
        text = re.split(r"\n|\. ", str(cause or "").strip())[0][:200]
        raise UsageError(f"{what}: {text or type(error).__name__}") from None


def encoded(path: str, tensors: Mapping[str, Tensor]) -> bytes:
    """The bytes of such a file, in which each tensor is contiguous and has memory of its own."""
    own = {key: x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for key, x in tensors.items()}
    return format_of(path).write(own)


def widened(path: str, tensors: Mapping[str, Tensor]) -> bool:
    """Whether some of them go into that file as f32, which holds their values exactly."""
    return format_of(path).write is _as_npz and any(map(_numpy_lacks, tensors.values()))
