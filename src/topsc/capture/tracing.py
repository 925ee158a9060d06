"""Runs a function under Dynamo: how many graphs it may make, what makes one stale, and a warning where it stops."""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

import torch
from torch import nn
from torch._dynamo import convert_frame, decorators, eval_frame, exc, guards, trace_rules, utils
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy, GuardedCode, wrap_guarded_code
from torch._guards import CompileId
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from topsc.capture import coverage, recomputing
from topsc.capture.backend import compile_graph
from topsc.capture.steering import as_eager, loops
from topsc.capture.steering.blocks import blocks

Function = TypeVar("Function", bound=Callable[..., Any])

_GRAPHS = 64
"""For one function and module. Dynamo's own limit is 8, which training, evaluation, prefill and decoding pass."""

_config: Any = torch._dynamo.config
_GLOBAL_HOOKS = [
    getattr(nn.modules.module, f"_global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]
_BACKENDS = {dropout: functools.partial(compile_graph, options={"dropout": dropout}) for dropout in (False, True)}
"""Dynamo keeps graphs apart by their backends. None is shared with `torch.compile`, where code takes other branches."""

_doorways: set[CodeType] = set()


def doorway(function: Function) -> Function:
    """Marks a function that leads into fused code. No graph starts there, so each way in finds the same graphs."""
    _doorways.add(function.__code__)
    return function


def traced(function: Callable[..., Any], dropout: bool) -> Callable[..., Any]:
    """`torch.compile(function, backend="topsc")`, with `_Tracer` between Dynamo and each frame."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Dynamo keeps graphs by code object, and one decorator's wrapper may be the `forward` of many models.
    name = getattr(function, "__qualname__", type(function).__name__)
    # It finds any globals but the outermost function's by their module's name, which fails under `runpy` or a profiler.
    forward = getattr(function, "forward", function)
    scope = getattr(forward, "__globals__", globals())
    own = FunctionType(call.__code__.replace(co_name=name), scope, closure=call.__closure__)
    source = getattr(inspect.unwrap(forward), "__code__", own.__code__)
    context: Any = torch._dynamo.optimize(_BACKENDS[dropout])
    is_on = hasattr(context, "callback")
    if is_on:
        context.callback = _Tracer(context.callback, own.__code__, source, dropout)
    compiled, unjudged = context(own), True
    if dropout:
        compiled = recomputing.checking_draws(compiled, name)

    def entry(*args: Any, **kwargs: Any) -> Any:
        nonlocal unjudged
        if not is_on or eval_frame._stance.stance == "force_eager":
            _warn(name, source, "is not fused by topsc: Dynamo is turned off")
        if not unjudged:
            return compiled(*args, **kwargs)
        unjudged = False
        with coverage.judged(functools.partial(_warn, name, source)):
            return compiled(*args, **kwargs)

    return entry


class _Tracer:
    """Dynamo calls this with each frame that has no graph for its arguments, so a warm call never comes here."""

    def __init__(self, convert: Callable[..., Any], root: CodeType, source: CodeType, dropout: bool) -> None:
        self._torchdynamo_orig_backend = convert  # by this name Dynamo finds the backend that its graphs belong to
        self._root, self._source, self._dropout = root, source, dropout

    def __call__(self, frame: Any, cache_entry: Any, state: dict[str, Any]) -> Any:
        code, caller = frame.f_code, sys._getframe().f_back
        if code in _doorways:
            return ConvertFrameReturn(apply_to_code=False)
        # Dynamo looks for this wrapper just above its own frames, where this one would hide it.
        if caller is not None and caller.f_code is decorators._nonrecursive_disable_wrapper_code:
            return ConvertFrameReturn(apply_to_code=False)
        if self._dropout and recomputing.is_in_custom_function(code, caller, _ENTRY):
            return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)
        if trace_rules.check(code) and code.co_name != "forward":  # Dynamo may trace PyTorch's own, beside a hook
            return self._torchdynamo_orig_backend(frame, cache_entry, state)
        if _config.disable or convert_frame.any_torch_dispatch_mode_on_stack():
            if code is self._root:
                cause = "Dynamo is turned off" if _config.disable else "Dynamo does not trace under a TorchDispatchMode"
                self._warn(code, f"is not fused by topsc: {cause}")
            return ConvertFrameReturn(apply_to_code=False)  # Dynamo's own answer may hold for all later calls
        if as_eager.is_capturing_a_cuda_graph():
            self._warn(code, "is not fused by topsc in this CUDA graph: no call before the capture went the same way")
            return ConvertFrameReturn(apply_to_code=False)
        if _has_work(code) and (moved := loops.outlined(code)) is not None:
            return _replacing(frame, moved)
        with convert_frame.compile_lock:
            return self._within_limit(frame, cache_entry, state, self._owner(caller))

    def _owner(self, caller: FrameType | None) -> object:
        """The first module among the arguments of the fused call. A call with none counts against the function."""
        while caller is not None and caller.f_code is not _ENTRY:
            caller = caller.f_back
        given = {} if caller is None else caller.f_locals
        arguments = (*given.get("args", ()), *given.get("kwargs", {}).values())
        return next((argument for argument in arguments if isinstance(argument, nn.Module)), self)

    def _within_limit(self, frame: Any, cache_entry: Any, state: dict[str, Any], owner: object) -> Any:
        """Dynamo's limits are for a code object and for good, so all models of a class would use up one allowance."""
        counts = state.setdefault("topsc.graphs", WeakIdKeyDictionary())
        count, limit = counts.get(owner, 0), max(_GRAPHS, _config.recompile_limit)
        if count < limit:
            result = self._convert(frame, cache_entry, state, owner, sys.maxsize)
            counts[owner] = count + (result.guarded_code is not None)
            return result
        if _config.fail_on_recompile_limit_hit:
            return self._convert(frame, cache_entry, state, owner, 0)
        self._warn(
            frame.f_code,
            f"has reached topsc.fuse's limit of {limit} graphs, so calls that fit none of them are not fused\n"
            "hint: TORCH_LOGS=recompiles shows what keeps changing; torch._dynamo.config.recompile_limit allows more",
        )
        return ConvertFrameReturn(FrameExecStrategy(FrameAction.RUN_ONLY, FrameAction.RUN_ONLY), apply_to_code=False)

    def _convert(self, frame: Any, cache_entry: Any, state: dict[str, Any], owner: object, limit: int) -> Any:
        hooks, failures, breaks = _hooks_in_force(), _failures(), _breaks()
        if hooks in state.setdefault("topsc.skipped", set()):
            return ConvertFrameReturn(apply_to_code=False)
        # By default, Dynamo would never run a hook that is added to a submodule after the first call.
        patched = _config.patch(
            recompile_limit=limit, accumulated_recompile_limit=limit, skip_nnmodule_hook_guards=False
        )
        with patched, as_eager.converting(self._dropout) as conversion:
            try:
                result = self._torchdynamo_orig_backend(frame, cache_entry, state)
            except (exc.TorchRuntimeError, exc.InternalTorchDynamoError, exc.UncapturedHigherOrderOpError):
                if not conversion.was_asked:
                    raise
                result = ConvertFrameReturn()  # its authors never meant that branch to be traced
        failed = _failures() > failures
        if result.guarded_code is not None:
            # Dynamo calls a submodule's `forward` directly while there are no global hooks, and puts no guard on that.
            conversion.guards["the global module hooks changed"] = lambda _: _hooks_in_force() == hooks
            for failure, test in conversion.guards.items():
                result.guarded_code.guard_manager.root.add_lambda_guard(test, [failure], None)
        elif failed and any(hooks):  # they may be the cause, so Dynamo must not give up for good
            state["topsc.skipped"].add(hooks)
            result = ConvertFrameReturn(apply_to_code=False)
        if frame.f_code is self._root:
            # Dynamo follows a call into PyTorch's own code, such as `nn.Sequential`, but never starts or resumes there.
            stops = (failed or bool(_breaks() - breaks)) and trace_rules.check(self._source) and not _has_blocks(owner)
        else:
            given = list(frame.f_locals.values())
            has_tensors = any(isinstance(x, torch.Tensor) for x in tree_leaves(given))
            stops = (
                failed and has_tensors and _has_work(loops.origin(frame.f_code)) and not any(map(_has_blocks, given))
            )
        if any("torch.utils.checkpoint" in text for text in _breaks() - breaks) and not _has_blocks(owner):
            self._warn(
                frame.f_code,
                "has a checkpoint whose function is not fused by topsc: it has a graph break or a side effect\n"
                "hint: pass that function or module through topsc.fuse too",
            )
        elif stops:
            self._warn(
                frame.f_code,
                "is not fused by topsc, though what it calls may be: Dynamo gave up on it, as it does at a graph break "
                "in a loop, a `try` or a `with`\nhint: TORCH_LOGS=graph_breaks shows the line",
            )
        return result

    def _warn(self, code: CodeType, message: str) -> None:
        code = loops.origin(code)
        _warn(code.co_name, self._source if code is self._root else code, message)


_ENTRY = next(code for code in traced.__code__.co_consts if getattr(code, "co_name", None) == "entry")
_warned: dict[str, dict[Any, Any]] = {}


def _warn(name: str, code: CodeType, message: str) -> None:
    file, line = code.co_filename, code.co_firstlineno
    warnings.warn_explicit(f"`{name}` {message}", UserWarning, file, line, registry=_warned.setdefault(file, {}))


def _replacing(frame: Any, code: CodeType) -> Any:
    """An entry with no guards. `torch.compile` asks each of a function's entries why it does not serve."""
    always: Any = guards.GuardManagerWrapper()
    always.global_scope, always.closure_vars = {"G": frame.f_globals}, {}
    utils.orig_code_map[code] = frame.f_code
    convert_frame.input_codes.add(frame.f_code)  # so that `torch.compiler.reset` drops it
    return wrap_guarded_code(GuardedCode(code, always, CompileId(frame_id=0, frame_compile_id=0)))


def _failures() -> int:
    frames = utils.counters["frames"]
    return frames["total"] - frames["ok"]


def _has_work(code: CodeType) -> bool:
    """Dynamo starts no graph in a generator, and a decorator's wrapper only passes its arguments on."""
    passes_on = code.co_flags & inspect.CO_VARARGS and code.co_flags & inspect.CO_VARKEYWORDS and code.co_argcount <= 1
    return not (passes_on or code.co_flags & inspect.CO_GENERATOR)


def _has_blocks(module: object) -> bool:
    """Each block has an entry of its own, so little is lost with the loop that calls them."""
    return isinstance(module, nn.Module) and any(blocks(module))


def _breaks() -> Counter[str]:
    return Counter(utils.counters["graph_break"])


def _hooks_in_force() -> tuple[bool, ...]:
    """For each kind of global module hook, whether there is one."""
    return tuple(map(bool, _GLOBAL_HOOKS))
