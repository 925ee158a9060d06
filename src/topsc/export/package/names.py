"""A package's name, which must suit pip, `import` and Hugging Face's `kernels` at once."""

import keyword
import re
import sys
import unicodedata

_VALID = re.compile(r"[a-z][-a-z0-9]*[a-z0-9]")
_LONGEST = 100
_BESIDE = ("kernels", "numpy", "pip", "pytest", "safetensors", "setuptools", "topsc", "torch", "triton")


def normalised(wish: str) -> str:
    """As pip compares names: `My_Ops.v2` is `my-ops-v2`. Accents and spaces are dropped likewise."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", wish) if not unicodedata.combining(c))
    return re.sub(r"[\W_]+", "-", plain.lower()).strip("-")


def imported(name: str) -> str:
    return name.replace("-", "_")


def objection(name: str) -> str | None:
    """Why a normalised name will not do."""
    if not _VALID.fullmatch(name) or len(name) > _LONGEST:
        return f"a name has 2 to {_LONGEST} ASCII letters, digits and dashes, and starts with a letter"
    if keyword.iskeyword(name) or imported(name) in sys.stdlib_module_names:
        return f"Python has its own {imported(name)}"
    return f"installing it would replace the library {name}" if name in _BESIDE else None
