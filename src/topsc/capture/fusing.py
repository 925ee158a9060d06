"""`topsc.fuse` and `topsc.explain`."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, TypeGuard, TypeVar

import torch
from torch import nn
from torch._dynamo import trace_rules
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils.weak import WeakIdKeyDictionary

from topsc.capture import coverage, tracing
from topsc.capture.explanation import Explanation
from topsc.capture.observing import Observer
from topsc.capture.programs import fuse_program
from topsc.capture.steering.as_eager import fusing_with
from topsc.capture.steering.blocks import blocks
from topsc.capture.steering.wrappers import knows_itself, rewrapped
from topsc.optimizers.fusing import fuse_optimizer

Target = TypeVar("Target")

_OF_A_METHOD = ("__name__", "__qualname__", "__self__", "__func__", "__code__")

_entered = WeakIdKeyDictionary()
"""The modules whose blocks have entries of their own, each with its `dropout` setting."""


def fuse(target: Target, *, dropout: bool = False) -> Target:
    """Runs the parts of a function, an `nn.Module` class or a module that the language covers as fused ops.

    A class or a module is changed in place, and returned. Everything else in it stays with PyTorch, and
    `topsc.explain` tells which is which. With `dropout`, dropout and drop-path are fused too, and draw other bits than
    eager's. An optimizer is also changed in place, so that its step takes a launch or two. A program from
    `torch.export` is left as it is, and the result is a new one.
    """
    subject: Any = target
    if not isinstance(dropout, bool):
        raise TypeError(f"topsc.fuse's dropout must be True or False, not {dropout!r}")
    if isinstance(subject, torch.optim.Optimizer):
        fuse_optimizer(subject)
        return target
    if isinstance(subject, torch.export.ExportedProgram):
        return fuse_program(subject, dropout)  # type: ignore[return-value]
    if isinstance(subject, type) and issubclass(subject, nn.Module):
        if not _serves(vars(subject).get("forward"), dropout):
            subject.forward = _fused_forward(subject.forward, dropout, replaces=True)  # type: ignore[method-assign]
        return target
    if isinstance(subject, nn.Module):
        own = vars(subject).get("forward")
        if isinstance(own, FusedForward):
            dropout |= own.dropout
            own = own.made_from[1]
        subject.forward = FusedForward(subject, own, dropout)  # type: ignore[method-assign]
        _enter_blocks(subject, dropout)
        return target
    if isinstance(subject, type) or not callable(subject):
        kind = f"the class {subject.__name__}" if isinstance(subject, type) else f"a {type(subject).__name__}"
        raise TypeError(f"topsc.fuse takes a function, an nn.Module class, a module or an optimizer, not {kind}")
    return _fused(subject, dropout)  # type: ignore[return-value]


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Calls a function or a module once, fused, and tells what became of it. It need not have been through `fuse`.

    The result prints as a `.tops` file. It has `.regions`, each with its `.spec`, and `.left`, the calls that stay
    with PyTorch, each with its `.reason`. If the function runs a backward pass, `.backward` tells the same of that.
    """
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"topsc.explain takes a function or a module and then its arguments, not {function!r}")
    forward = function.forward if isinstance(function, nn.Module) else function
    is_fused = isinstance(forward, FusedForward) or _serves(forward, False)
    lending = (
        _blocks_entered(function) if isinstance(function, nn.Module) and not is_fused else contextlib.nullcontext()
    )
    with lending, Observer() as observer, coverage.unjudged():
        (function if is_fused else tracing.traced(function, False))(*args, **kwargs)
    return observer.explanation


def _serves(function: Any, dropout: bool) -> bool:
    """Whether it is fused, or wraps what is, and with dropout if that is wanted."""
    return getattr(function, "_topsc_dropout", -1) >= dropout


@tracing.doorway
def _is_inlined(dropout: bool, apart: nn.Module | None = None) -> bool:
    """Whether a compiler is tracing the caller, and is to see the plain code. `apart` is a block that stands apart."""
    if not torch.compiler.is_compiling():
        return torch._C._is_tracing() or is_fx_symbolic_tracing()
    outer = fusing_with()
    if outer is None:
        return True
    # A reentrant checkpoint's first pass has no gradients, and must fuse the very draws that its recomputation does.
    return outer >= dropout and not (apart is not None and (torch.is_grad_enabled() or (outer and apart.training)))


@torch.compiler.disable
def _untraced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _fused(function: Callable[..., Any], dropout: bool, is_method: bool = False) -> Callable[..., Any]:
    compiled = tracing.traced(function, dropout)

    @tracing.doorway
    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        if _is_inlined(dropout):
            return function(*args, **kwargs)
        return _untraced(enter, *args, **kwargs)

    def enter(*args: Any, **kwargs: Any) -> Any:
        if is_method and args and isinstance(args[0], nn.Module) and _entered.get(args[0], -1) < dropout:
            _enter_blocks(args[0], dropout)
        return compiled(*args, **kwargs)

    fused._topsc_dropout = dropout  # type: ignore[attr-defined]
    return fused


def _fused_forward(forward: Callable[..., Any], dropout: bool, replaces: bool) -> Callable[..., Any]:
    """With `replaces`, the result is to take the place of `forward` in its class.

    A wrapper that refers to itself can tell whether it is still the class's `forward`, and some do their work, such as
    checkpointing, only then. So it stays outermost, and what it wraps is fused.
    """
    if not knows_itself(forward):
        return _fused(forward, dropout, is_method=True)
    wrapper: Any = rewrapped(forward, lambda inner: _fused(inner, dropout, is_method=True), replaces)
    wrapper._topsc_dropout = dropout
    return wrapper


@functools.cache
def _shared_forward(forward: Callable[..., Any], dropout: bool) -> Callable[..., Any]:
    """For all modules of a class, so that equal layers share their graphs."""
    return forward if _serves(forward, dropout) else _fused_forward(forward, dropout, replaces=False)


@functools.cache
def _fused_method(forward: Callable[..., Any], dropout: bool, apart: bool) -> Callable[..., Any]:
    @tracing.doorway
    @functools.wraps(forward)
    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_inlined(dropout, module if apart else None):
            return type(module).forward(module, *args, **kwargs)
        return _untraced(enter, module, *args, **kwargs)

    def enter(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # FSDP, for one, gives a module another class.
        return _shared_forward(type(module).forward, dropout)(module, *args, **kwargs)

    return method


class FusedForward(functools.partial[Any]):
    """One module's `forward`. A copy, a replica or a pickle of the module gets one that is bound to the copy.

    Users' pickles name this class and hold its first two or three arguments, so none of those may change.
    """

    made_from: tuple[nn.Module, Callable[..., Any] | None]
    dropout: bool
    apart: bool
    is_lent: bool

    def __new__(
        cls,
        module: nn.Module,
        own: Callable[..., Any] | None,
        dropout: bool = False,
        apart: bool = False,
        is_lent: bool = False,
    ) -> FusedForward:
        """`own` is a `forward` that was set on the module itself, which shallow copies share, fused or not.

        With gradients on, a block that stands `apart` is not traced with its caller. The entry `is_lent` if the module
        has it only as a block of a fused model, and then no copy or pickle takes it along.
        """
        if own is None:
            self = super().__new__(cls, _fused_method(type(module).forward, dropout, apart), module)
            _follow_copies(module)
        else:
            self = super().__new__(cls, _fused(own, dropout))
        self.made_from, self.__doc__ = (module, own), self.func.__doc__
        self.dropout, self.apart, self.is_lent = dropout, apart, is_lent
        return self

    def __getattr__(self, name: str) -> Any:
        """Nobody asked for a lent entry, so it passes for the method that it hides."""
        if name not in _OF_A_METHOD or not self.is_lent:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        module = self.made_from[0]
        return getattr(MethodType(type(module).forward, module), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (*self.made_from, *[True] * self.dropout)


def _enter_blocks(model: nn.Module, dropout: bool) -> None:
    """Gives each block an entry, which fuses it wherever it is called from code that is not traced.

    That is so in a loop with a graph break, and in a checkpoint, both at first and when it recomputes.
    """
    _entered[model] = dropout
    for block, apart in blocks(model):
        _entered[block] = True
        if not apart and trace_rules.is_callable_allowed(type(block)):
            continue  # Dynamo takes such a class for an op, and cannot trace from an entry to its `forward`
        if (old := vars(block).get("forward")) is None:
            vars(block)["forward"] = FusedForward(block, None, dropout, apart, is_lent=True)
        elif _runs(old, block):
            vars(block)["forward"] = FusedForward(block, None, dropout or old.dropout, apart, old.is_lent)


@contextlib.contextmanager
def _blocks_entered(model: nn.Module) -> Iterator[None]:
    plain = [block for block, _ in blocks(model) if "forward" not in vars(block)]
    _enter_blocks(model, False)
    try:
        yield
    finally:
        _entered.pop(model, None)
        for block in plain:
            _entered.pop(block, None)
            for name in ("forward", *_COPIERS):
                vars(block).pop(name, None)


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


def _runs(forward: Any, module: nn.Module) -> TypeGuard[FusedForward]:
    return isinstance(forward, FusedForward) and forward.made_from[0] is module and forward.made_from[1] is None


def _rebound(twin: nn.Module, original: nn.Module) -> nn.Module:
    if _runs(old := vars(twin).get("forward"), original):
        vars(twin)["forward"] = FusedForward(twin, None, old.dropout, old.apart, old.is_lent)
    elif _COPIERS.keys() <= vars(twin).keys():
        _follow_copies(twin)
    return twin


def _replicated(module: nn.Module) -> nn.Module:
    return _rebound(type(module)._replicate_for_data_parallel(module), module)


def _reduced(module: nn.Module, protocol: int) -> Any:
    recipe: Any = type(module).__reduce_ex__(module, protocol)
    match recipe:
        case (make, arguments, dict(state), *rest):
            state = {name: value for name, value in state.items() if name not in _COPIERS}
            if _runs(state.get("forward"), module) and not (old := state.pop("forward")).is_lent:
                make, arguments = _made_fused, (make, arguments, *[True] * old.dropout)
            return make, arguments, state, *rest
    return recipe


def _made_fused(make: Callable[..., nn.Module], arguments: tuple[Any, ...], dropout: bool = False) -> nn.Module:
    """A module that is yet to get its state. Users' pickles name this function and hold its arguments."""
    module = make(*arguments)
    vars(module)["forward"] = FusedForward(module, None, dropout)
    return module


def _scriptable(module: nn.Module) -> nn.Module:
    """A copy with the same weights, which takes no lent entry along."""
    plain = copy.copy(module)
    vars(plain)["_modules"] = module._modules.copy()  # PyTorch puts the copies of its children there
    return getattr(type(plain), "__prepare_scriptable__", lambda same: same)(plain)


_COPIERS: dict[str, Callable[..., Any]] = {
    "__reduce_ex__": _reduced,
    "_replicate_for_data_parallel": _replicated,
    "__prepare_scriptable__": _scriptable,
}
"""What `copy.copy`, `nn.DataParallel` and `torch.jit.script` look up on the module, whose class need not change."""
