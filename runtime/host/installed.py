"""Whether there is a Triton that topsc can use, and what to tell a user who has none.

No requirement holds Triton in place: each build of torch brings its own, under its own name, or brings none.
"""

import functools
import re
import sys

import torch

from topsc.runtime.host.backends import BackendError

_OLDEST = (3, 6)
_FLOOR = ".".join(map(str, _OLDEST))
_ABSENT = "Triton is not installed"


@functools.cache
def absence() -> str | None:
    """Why no Triton can be imported; None if one can."""
    try:
        import triton
    except Exception as error:  # its compiled half may fail to load in any way, and the torch backend must outlive that
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return _ABSENT
        return f"importing Triton fails ({type(error).__name__}: {error})"
    if hasattr(triton, "__version__"):
        return None
    file = getattr(triton, "__file__", None)  # any folder called triton imports, as an empty package with no file
    return f"{file} is imported in place of Triton" if file else _ABSENT


@functools.cache
def _fault() -> str | None:
    if absence():
        return absence()
    from triton import __version__ as version

    return f"Triton {version} is installed" if tuple(map(int, re.findall(r"\d+", version))) < _OLDEST else None


def has_triton() -> bool:
    """Whether Triton imports, and is new enough."""
    return _fault() is None


def require_triton(what: str, instead: str = "") -> None:
    """Raises unless `has_triton()`. `what` needs it, and `instead` says what works without it."""
    if fault := _fault():
        hints = "".join(f"\nhint: {hint}" for hint in (cure(), instead) if hint)
        raise BackendError(f"{what} needs Triton {_FLOOR} or later, but {fault}{hints}")


def cure() -> str:
    """How to get a Triton that suits this torch. PyPI's would overwrite the one of a ROCm or XPU build."""
    if build := "ROCm" if torch.version.hip else "XPU" if getattr(torch.version, "xpu", None) else None:
        return f"install the {build} build of torch again with its dependencies, which hold its own Triton"
    if sys.platform == "linux":
        return f'get Triton with: pip install "triton>={_FLOOR}"'
    return "Triton is released only for Linux" + ", which WSL provides" * (sys.platform == "win32")
