"""topsc compiles named tensor shapes to fused Triton kernels, forward and backward.

A name's module is imported when the name is first used, so `import topsc` loads neither torch nor triton.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from topsc.accuracy.verifying import verify
    from topsc.api.decorating import op
    from topsc.api.loading import load, loads
    from topsc.api.ops import Op
    from topsc.api.ready_made import (
        concat,
        concat1d,
        concat2d,
        concat3d,
        concat4d,
        concat_offsets,
        depth_concat,
        depth_split,
        reduced_shape,
        shape,
        split,
        split_by_lengths,
        split_info,
        stack,
        unbind,
    )
    from topsc.capture.fusing import explain, fuse
    from topsc.grammar.errors import ShapeError, SpecError, TopsError
    from topsc.runtime.host.backends import backend

__all__ = [
    "Op",
    "ShapeError",
    "SpecError",
    "TopsError",
    "backend",
    "concat",
    "concat1d",
    "concat2d",
    "concat3d",
    "concat4d",
    "concat_offsets",
    "depth_concat",
    "depth_split",
    "explain",
    "fuse",
    "load",
    "loads",
    "op",
    "reduced_shape",
    "shape",
    "split",
    "split_by_lengths",
    "split_info",
    "stack",
    "unbind",
    "verify",
]

_NAMES = {
    "capture.fusing": "explain fuse",
    "api.decorating": "op",
    "grammar.errors": "ShapeError SpecError TopsError",
    "api.loading": "load loads",
    "api.ops": "Op",
    "api.ready_made": "concat concat1d concat2d concat3d concat4d concat_offsets depth_concat depth_split "
    "reduced_shape shape split split_by_lengths split_info stack unbind",
    "runtime.host.backends": "backend",
    "accuracy.verifying": "verify",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("topsc")
    if name not in _MODULES:
        raise AttributeError(f"module 'topsc' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"topsc.{_MODULES[name]}"), name)
    return value


def _unpickle(version: int, *contents: Any) -> Any:
    """Every pickle of an op names this function, so it keeps its name and its place for good."""
    return importlib.import_module("topsc.api.pickles").restored(version, *contents)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
