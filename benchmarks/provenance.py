"""What results depend on: the card, the versions and the source. Those of two setups must not be mixed unawares."""

import hashlib
import importlib.util
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch

from topsc.bench.workload import Record

ROOT = Path(__file__).resolve().parents[1]
EXECUTOR = "the executor (a rehearsal)"
_PACKAGES = ("topsc", "topsc.grammar", "topsc.dsl", "topsc.codegen", "topsc.runtime")
_SUFFIXES = (".py", ".tops", ".lark", ".h", ".c", ".cpp")


def current(rehearse: bool) -> Record:
    return {
        "card": EXECUTOR if rehearse else torch.cuda.get_device_name(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": importlib.import_module("triton").__version__,
        "liger": metadata.version("liger-kernel") if importlib.util.find_spec("liger_kernel") else None,
        "transformers": metadata.version("transformers") if importlib.util.find_spec("transformers") else None,
        "source": _digest(),
        "commit": _commit(),
    }


def differences(before: Record, now: Record) -> dict[str, str]:
    """The digest speaks for the commit, since a copy of a checkout has none and an edited one has the wrong one."""
    keys = [key for key in now if key != "commit" and before.get(key) != now[key]]
    return {key: f"{key} was {before.get(key)}, and is {now[key]}" for key in keys}


def described(setup: Record) -> str:
    return ", ".join([setup["card"], *(f"{key} {value}" for key, value in setup.items() if value and key != "card")])


def _digest() -> str:
    """Of the topsc that is imported, which need not be the checkout's, and of the workloads and the tests."""
    installed = [Path(importlib.import_module(name).__path__[0]) for name in _PACKAGES]
    folders = [*installed, *(ROOT / name for name in ("benchmarks", "examples", "tests"))]
    paths = {path for folder in folders for path in folder.rglob("*") if path.suffix in _SUFFIXES}
    digests = sorted(hashlib.sha256(path.name.encode() + path.read_bytes()).digest() for path in paths)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:12]


def _commit() -> str | None:
    try:
        done = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    except OSError:
        return None
    return done.stdout.strip() or None
