"""Makes a workload of a call that the command line describes."""

from __future__ import annotations

import argparse
import runpy
from dataclasses import replace
from typing import Any

from topsc.api.ops import Op
from topsc.bench.reference import as_pytorch
from topsc.bench.workload import Contender, Workload, bound
from topsc.cli import calls, chips
from topsc.cli.calls import Example
from topsc.cli.errors import UsageError
from topsc.grammar.errors import TopsError
from topsc.runtime.host.backends import backend

_SMALL_ELEMENTS = 1 << 14  # a larger tensor would have the host times measure the C library's allocator
_DECODE_ELEMENTS = 1 << 22


def workload_of(example: Example, reference: Contender | None) -> Workload:
    """With no `reference` from the user, the peers run the op's own graph, and the `torch` backend gives the answer."""
    op = Op(example.spec)

    def arguments(device: Any) -> list[Any]:
        return list(example.tensors(device).values())

    def as_graph(*given: Any) -> Any:
        with backend("torch"):
            return op(*given)

    given = arguments("meta")
    is_random = None in bound(op, given).order  # PyTorch draws other bits
    exact = as_graph if reference is None or is_random else None
    return Workload(op.spec.name, op, arguments, reference or as_pytorch(op, given), exact=exact)


def shrunk(example: Example) -> Example:
    """The same kind of call on small tensors, if one can be found: it keeps all words but the sizes and shapes."""
    if chips.largest_tensor(example) <= _SMALL_ELEMENTS:
        return example
    words = [f"{name}={text}" for name, text in example.given.items() if not text[:1].isdigit() or "." in text]
    options = argparse.Namespace(words=[example.spec.name, *words], dtype=str(example.dtype))
    try:
        return replace(calls.examples(options, module=example.spec.module)[0], frozen=example.frozen)
    except TopsError:
        return example


def is_decode_sized(example: Example) -> bool:
    """Whether the host, and not the device, is likely to set the pace of a run of such calls."""
    return chips.largest_tensor(example) <= _DECODE_ELEMENTS


def function_at(place: str) -> Contender:
    """The function that `FILE.py:NAME` names."""
    file, _, name = place.rpartition(":")
    if not (file and name):
        raise UsageError(f"--reference takes a file and a function, as in model.py:swiglu, not {place!r}")
    try:
        function = runpy.run_path(file).get(name)
    except Exception as failure:
        raise TopsError(f"cannot run {file}: {type(failure).__name__}: {failure}") from None
    if not callable(function):
        raise UsageError(f"{file} has no function {name}")
    return function
