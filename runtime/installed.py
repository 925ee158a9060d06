"""Whether there is a Triton that topsc can use, and what to tell a user who has none.

No requirement holds Triton in place: each build of torch brings its own, under its own name, or brings none.
"""

import functools
import re
import sys

import torch

from topsc.runtime.backends import BackendError

_OLDEST = (3, 6)
_FLOOR = ".".join(map(str, _OLDEST))
_ABSENT = "Triton is not installed"


@functools.cache
def _fault() -> str | None:
    try:
        import triton
    except Exception as error:  # its compiled half may fail to load in any way, and the torch backend must outlive that
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return _ABSENT
        return f"importing Triton fails ({type(error).__name__}: {error})"
    if getattr(triton, "__file__", None) is None:  # any folder called triton imports as an empty package
        return _ABSENT
    version = getattr(triton, "__version__", "")
    if not (numbers := re.match(r"(\d+)\.(\d+)", version)):
        return f"{triton.__file__} is imported in its place"
    return None if tuple(map(int, numbers.groups())) >= _OLDEST else f"Triton {version} is installed"


def has_triton() -> bool:
    """Whether Triton imports, and is new enough."""
    return _fault() is None


def lacks_triton() -> bool:
    """Whether there is none at all. An old or broken one is a fault to report, and no reason to do less."""
    return _fault() == _ABSENT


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
        return f'pip install "triton>={_FLOOR}"'
    return "Triton is released only for Linux" + ", which WSL provides" * (sys.platform == "win32")
