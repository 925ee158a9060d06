"""Makes traced code take the branches that it takes in eager.

Libraries ask `torch.compiler.is_compiling()`, and then pick what is easy to trace: a dense mask in place of
`is_causal`, or a loop in place of a grouped matrix product. That can lose more than fusing gains. So they are told no,
and what they then do that Dynamo cannot trace is a graph break.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, _meta_registrations
from torch._dynamo import external_utils, symbolic_convert, trace_rules
from torch._dynamo.variables import ConstantVariable, TorchInGraphFunctionVariable
from torch._subclasses import fake_impls

_QUESTIONS = (
    torch.compiler.is_compiling,
    torch.compiler.is_dynamo_compiling,
    torch.compiler.is_exporting,
    torch._utils.is_compiling,
    external_utils.is_compiling,
)
_STREAM_QUESTIONS = [
    device.is_current_stream_capturing
    for device in (torch.cuda, torch.xpu)
    if hasattr(device, "is_current_stream_capturing")
]
_ITEM_LOG = logging.getLogger("torch._dynamo.variables.tensor")  # it prints a page about a break at `item()`
_INSIDERS = ("torch", "topsc")
"""They are told the truth, since they ask in order to be traced to the same effect."""


@dataclass
class Conversion:
    """Of one frame. `guards` are tests that each later call must pass."""

    dropout: bool
    thread: int = field(default_factory=threading.get_ident)
    was_asked: bool = False
    guards: dict[str, Callable[[Any], bool]] = field(default_factory=dict)


_current: list[Conversion] = []


@torch.compiler.assume_constant_result
def fusing_with() -> bool | None:
    """In traced code: the `dropout` setting of the `fuse` that traces it, or None under another compiler."""
    return next((each.dropout for each in reversed(_current) if each.thread == threading.get_ident()), None)


def is_capturing_a_cuda_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def converting(dropout: bool) -> Iterator[Conversion]:
    """The caller holds Dynamo's lock, so no other compiler sees these changes."""
    conversion = Conversion(dropout)
    handlers: Any = TorchInGraphFunctionVariable._get_handlers()

    def is_compiling(variable: Any, tracer: Any) -> Any:
        if tracer.f_globals.get("__name__", "").partition(".")[0] in _INSIDERS or _keeps_a_context(tracer):
            return truthful[variable.value](variable, tracer)
        conversion.was_asked = True
        return ConstantVariable.create(False)

    def is_capturing(variable: Any, tracer: Any) -> Any:
        """Code that is not being compiled asks this next."""
        conversion.guards["a CUDA graph is being captured"] = lambda _: not is_capturing_a_cuda_graph()
        return ConstantVariable.create(False)

    truthful = {question: handlers[question] for question in _QUESTIONS if question in handlers}
    answers = dict.fromkeys(truthful, is_compiling) | dict.fromkeys(_STREAM_QUESTIONS, is_capturing)

    def is_the_users_concern(record: logging.LogRecord) -> bool:
        return not conversion.was_asked

    _current.append(conversion)
    _ITEM_LOG.addFilter(is_the_users_concern)
    try:
        with (
            _patched(handlers, answers),
            _patched(
                trace_rules.get_torch_obj_rule_map(), dict.fromkeys(_STREAM_QUESTIONS, TorchInGraphFunctionVariable)
            ),
            _patched(fake_impls.op_implementations_dict, {torch.ops.aten._grouped_mm.default: _grouped_mm}),
            mock.patch.object(symbolic_convert, "is_forbidden", lambda _: False),  # a break, and not an error
        ):
            yield conversion
    finally:
        _ITEM_LOG.removeFilter(is_the_users_concern)
        _current.remove(conversion)


@contextlib.contextmanager
def _patched(table: dict[Any, Any], entries: dict[Any, Any]) -> Iterator[None]:
    """Unlike `mock.patch.dict`, it never empties the table, which other threads may be reading."""
    old = {key: table[key] for key in entries if key in table}
    table.update(entries)
    try:
        yield
    finally:
        for key in entries.keys() - old.keys():
            del table[key]
        table.update(old)


def _keeps_a_context(tracer: Any) -> bool:
    """Whether the function that asks uses an object around a `ContextVar`.

    Dynamo cannot set one, so such code asks in order to keep its value otherwise, and to the same effect.
    """
    while not tracer.f_code.co_argcount and tracer.parent is not None:  # such a function only passes the question on
        tracer = tracer.parent
    code = tracer.f_code
    used = [getattr(tracer.symbolic_locals.get(name), "value", None) for name in code.co_varnames[:1]]
    used += [tracer.f_globals.get(name) for name in code.co_names]
    held = (getattr(each, "__dict__", {}).values() for each in used if not isinstance(each, ModuleType))
    return any(isinstance(value, ContextVar) for values in held for value in values)


def _grouped_mm(
    fake_mode: Any, op: Any, a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """PyTorch's own fake kernel refuses dtypes that the real one takes."""
    with fake_mode:
        return _meta_registrations._create_grouped_mm_output_tensor(a, b, offs, out_dtype or a.dtype)
