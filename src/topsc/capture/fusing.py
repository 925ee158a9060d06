"""`topsc.fuse` and `topsc.explain`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from topsc.capture import explanation
from topsc.capture.explanation import Explanation, Observer
from topsc.capture.tracing import traced
from topsc.capture.wrappers import knows_itself, rewrapped

Target = TypeVar("Target")


def fuse(target: Target) -> Target:
    """Runs the parts of a function, an `nn.Module` class or a module that the language covers as fused ops.

    A class or a module is changed in place, and returned. Everything else in it stays with PyTorch, and
    `topsc.explain` tells which is which.
    """
    subject: Any = target
    if isinstance(subject, type) and issubclass(subject, nn.Module):
        if not hasattr(vars(subject).get("forward"), "_topsc_unfused"):
            subject.forward = _fused_forward(subject.forward, replaces=True)  # type: ignore[method-assign]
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
            (function if is_fused else traced(function))(*args, **kwargs)
    finally:
        explanation.observer.reset(token)
    return observer.explanation


def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = traced(function)

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        return (function if torch.compiler.is_compiling() else compiled)(*args, **kwargs)

    fused._topsc_unfused = function  # type: ignore[attr-defined]
    return fused


def _fused_forward(forward: Callable[..., Any], replaces: bool) -> Callable[..., Any]:
    """With `replaces`, the result is to take the place of `forward` in its class.

    A wrapper that refers to itself can tell whether it is still the class's `forward`, and some do their work, such as
    checkpointing, only then. So it stays outermost, and what it wraps is fused.
    """
    if not knows_itself(forward):
        return _fused(forward)
    wrapper: Any = rewrapped(forward, _fused, replaces)
    wrapper._topsc_unfused = forward
    return wrapper


@functools.cache
def _fused_method(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Shared by all modules of a class, so that equal layers share their graphs."""
    fused = forward if hasattr(forward, "_topsc_unfused") else _fused_forward(forward, replaces=False)

    @functools.wraps(forward)
    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        current = type(module).forward  # FSDP, for one, gives a module another class
        if torch.compiler.is_compiling():
            return current(module, *args, **kwargs)
        return (fused if current is forward else _fused_method(current))(module, *args, **kwargs)

    return method


class FusedForward(functools.partial[Any]):
    """One module's `forward`. A copy, a replica or a pickle of the module gets one that is bound to the copy.

    Users' pickles name this class and hold its two arguments, so neither may change.
    """

    made_from: tuple[nn.Module, Callable[..., Any] | None]

    def __new__(cls, module: nn.Module, own: Callable[..., Any] | None) -> FusedForward:
        """`own` is a `forward` that was set on the module itself, which shallow copies share, fused or not."""
        bound = (_fused_method(type(module).forward), module) if own is None else (_fused(own),)
        self = super().__new__(cls, *bound)
        self.made_from, self.__doc__ = (module, own), self.func.__doc__
        if own is None:
            _follow_copies(module)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, self.made_from


def _follow_copies(module: nn.Module) -> None:
    """A shallow copy takes the module's `__dict__`, and with it a `forward` that runs the original."""
    vars(module).update({name: functools.partial(copier, module) for name, copier in _COPIERS.items()})
    # `copy.copy` asks the class for this one, and never the module.
    kind: Any = type(module)
    if (copier := getattr(kind, "__copy__", None)) and not hasattr(copier, "_topsc_rebinds"):

        @functools.wraps(copier)
        def rebinding(self: nn.Module) -> nn.Module:
            return _rebound(copier(self), self)

        rebinding._topsc_rebinds = True  # type: ignore[attr-defined]
        kind.__copy__ = rebinding


def _runs(forward: Any, module: nn.Module) -> bool:
    return isinstance(forward, FusedForward) and forward.made_from[0] is module and forward.made_from[1] is None


def _rebound(copy: nn.Module, original: nn.Module) -> nn.Module:
    if _runs(vars(copy).get("forward"), original):
        vars(copy)["forward"] = FusedForward(copy, None)
    elif _COPIERS.keys() <= vars(copy).keys():
        _follow_copies(copy)
    return copy


def _replicated(module: nn.Module) -> nn.Module:
    return _rebound(type(module)._replicate_for_data_parallel(module), module)


def _reduced(module: nn.Module, protocol: int) -> Any:
    recipe: Any = type(module).__reduce_ex__(module, protocol)
    match recipe:
        case (make, arguments, dict(state), *rest):
            state = {name: value for name, value in state.items() if name not in _COPIERS}
            if _runs(state.get("forward"), module):
                del state["forward"]
                make, arguments = _made_fused, (make, arguments)
            return make, arguments, state, *rest
    return recipe


def _made_fused(make: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    """A module that is yet to get its state. Users' pickles name this function and hold its two arguments."""
    module = make(*arguments)
    vars(module)["forward"] = FusedForward(module, None)
    return module


_COPIERS: dict[str, Callable[..., Any]] = {"__reduce_ex__": _reduced, "_replicate_for_data_parallel": _replicated}
"""What `copy.copy` and `nn.DataParallel` look up on the module, so that its class need not change."""
