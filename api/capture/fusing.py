"""`topsc.fuse` and `topsc.explain`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from topsc.capture import explanation
from topsc.capture.backend import compile_graph
from topsc.capture.explanation import Explanation, Observer

Target = TypeVar("Target")

_GRAPHS = 64
"""For one function. Dynamo's own limit is 8, which training, evaluation, prefill and decoding together pass."""


def fuse(target: Target) -> Target:
    """Runs the parts of a function, an `nn.Module` class or a module that the language covers as fused ops.

    A class or a module is changed in place, and returned. Everything else in it stays with PyTorch, and
    `topsc.explain` tells which is which.
    """
    subject: Any = target
    if isinstance(subject, type) and issubclass(subject, nn.Module):
        if not hasattr(vars(subject).get("forward"), "_topsc_unfused"):
            subject.forward = _fused(subject.forward)  # type: ignore[method-assign]
        return target
    if isinstance(subject, nn.Module):
        if not isinstance(vars(subject).get("forward"), FusedForward):
            subject.forward = FusedForward(subject, vars(subject).get("forward"))  # type: ignore[method-assign]
        return target
    if isinstance(subject, type) or not callable(subject):
        kind = f"the class {subject.__name__}" if isinstance(subject, type) else f"a {type(subject).__name__}"
        raise TypeError(f"topsc.fuse takes a function, an nn.Module class or a module, not {kind}")
    return _fused(subject)  # type: ignore[return-value]


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Calls a function or a module once, fused, and tells what became of it. It need not have been through `fuse`.

    The result prints as a `.tops` file. It has `.regions`, each with its `.spec`, and `.left`, the calls that stay
    with PyTorch, each with its `.reason`.
    """
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"topsc.explain takes a function or a module and then its arguments, not {function!r}")
    forward = function.forward if isinstance(function, nn.Module) else function
    is_fused = isinstance(forward, FusedForward) or hasattr(forward, "_topsc_unfused")
    observer = Observer()
    token = explanation.observer.set(observer)
    try:
        with observer:
            (function if is_fused else _compiled(function))(*args, **kwargs)
    finally:
        explanation.observer.reset(token)
    return observer.explanation


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Dynamo keeps graphs by code object, and one decorator's wrapper may be the `forward` of many models.
    name = getattr(function, "__qualname__", type(function).__name__)
    # It finds any globals but the outermost function's by their module's name, which fails under `runpy` or a profiler.
    scope = getattr(getattr(function, "forward", function), "__globals__", globals())
    own = types.FunctionType(call.__code__.replace(co_name=name), scope, closure=call.__closure__)
    compiled = torch.compile(own, backend=compile_graph)
    # By default, Dynamo would never run a hook that is added to a submodule after the first call.
    config: Any = torch._dynamo.config
    configure = config._make_closure_patcher(
        recompile_limit=max(_GRAPHS, config.recompile_limit), skip_nnmodule_hook_guards=False
    )

    def configured(*args: Any, **kwargs: Any) -> Any:
        restore = configure()
        try:
            return compiled(*args, **kwargs)
        finally:
            restore()

    return configured


def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = _compiled(function)

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        return (function if torch.compiler.is_compiling() else compiled)(*args, **kwargs)

    fused._topsc_unfused = function  # type: ignore[attr-defined]
    return fused


@functools.cache
def _fused_method(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Shared by all modules of a class, so that equal layers share their graphs."""
    return forward if hasattr(forward, "_topsc_unfused") else _fused(forward)


class FusedForward(functools.partial[Any]):
    """One module's `forward`. A copy or a pickle of the module gets one that is bound to the copy.

    Users' pickles name this class and hold its two arguments, so neither may change.
    """

    made_from: tuple[nn.Module, Callable[..., Any] | None]

    def __new__(cls, module: nn.Module, own: Callable[..., Any] | None) -> FusedForward:
        """`own` is a `forward` that was set on the module itself, in the place of its class's."""
        bound = (_fused_method(type(module).forward), module) if own is None else (_fused(own),)
        self = super().__new__(cls, *bound)
        self.made_from, self.__doc__ = (module, own), self.func.__doc__
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, self.made_from
