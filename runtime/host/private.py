"""Every use of a private part of PyTorch, Python or Triton's launcher, each with what stands in when it is missing."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from topsc.runtime.host.backends import VARIABLE
from topsc.runtime.host.installed import has_triton
from topsc.runtime.host.private_threads import borrowed_choice, choice, lenders


def find(path: str, fallback: Any = None) -> Any:
    """The object at `module:dotted.name`, or the fallback."""
    module, _, name = path.partition(":")
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return fallback


# What surrounds a call. A question that cannot be asked gets the answer that leads to the slower, general way.

is_deterministic = find("torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled)
in_transform = find("torch._C:_are_functorch_transforms_active", lambda: True)
dispatch_modes = find("torch._C:_len_torch_dispatch_stack", lambda: 1)
function_modes = find("torch._C:_len_torch_function_stack", lambda: 1)
below_autograd = find("torch._C:_AutoDispatchBelowAutograd")
_dispatch_mode = find("torch._C:_get_dispatch_mode")
_pre_dispatch_mode = find("torch._ops:_get_dispatch_mode_pre_dispatch")
_mode_keys = find("torch._C:_TorchDispatchModeKey")
_forward_ad = vars(torch.autograd.forward_ad)
_profiler = vars(torch.autograd.profiler)
_environment = find("os:environ._data") if os.name == "posix" else None

backend_variable: Callable[[], Any] = (
    functools.partial(os.environ.get, VARIABLE)
    if _environment is None
    else functools.partial(_environment.get, VARIABLE.encode())
)


def in_tracer() -> bool:
    """Whether PyTorch is recording or faking ops, so that a launch behind its back would be lost."""
    if not (_dispatch_mode and _pre_dispatch_mode and _mode_keys):
        return bool(dispatch_modes() or function_modes())
    keys = (_mode_keys.PROXY, _mode_keys.FAKE, _mode_keys.FUNCTIONAL)
    return any(_dispatch_mode(key) is not None for key in keys) or _pre_dispatch_mode(_mode_keys.PROXY) is not None


FunctionalMode = find("torch._subclasses.functional_tensor:FunctionalTensorMode")


def wants_kernels() -> bool:
    """Whether the graph being traced is for AOTInductor, or for an exported program that is to hold Triton kernels."""
    inductor = sys.modules.get("torch._inductor.virtualized")
    is_ahead = getattr(getattr(inductor, "V", None), "aot_compilation", None) is True or torch.compiler.is_exporting()
    return is_ahead and find("torch._functorch.config:decompose_custom_triton_ops", False)


def read_before_writing(op: Any) -> None:
    """For an op that writes its last argument, `out`, in a graph that Inductor may compile.

    Inductor would work out what it has deferred of a tensor's readers only after the op had written that tensor.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is None or op in lowering.lowerings:
        return
    lowering.make_fallback(op, layout_constraint=lowering.constrain_to_fake_tensors)
    call = lowering.lowerings[op]

    def lower(*args: Any, **kwargs: Any) -> Any:
        for tensor in kwargs.get("out") or args[-1]:
            tensor.realize()
            lowering.V.graph.mark_buffer_mutated(tensor.get_name())
        return call(*args, **kwargs)

    lowering.lowerings[op] = lower


def in_forward_ad() -> bool:
    return _forward_ad.get("_current_level", 0) >= 0


def is_plain_eager() -> bool:
    """Whether no transform or tracer is at work."""
    if in_transform() or _forward_ad.get("_current_level", 0) >= 0:
        return False
    return not ((dispatch_modes() or function_modes()) and in_tracer())


_TRACED_TYPES = tuple(
    kind
    for path in ("fake_tensor:FakeTensor", "functional_tensor:FunctionalTensor")
    if (kind := find(f"torch._subclasses.{path}"))
)
is_wrapped = find("torch._C:_functorch.is_functorch_wrapped_tensor", lambda tensor: False)
is_lazy_zero = find("torch:Tensor._is_zerotensor", lambda tensor: False)
unwrap_if_dead = find("torch._C:_functorch.unwrap_if_dead", lambda tensor: tensor)


def is_traced(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, _TRACED_TYPES)


def base_in_graph(tensor: torch.Tensor) -> torch.Tensor | None:
    """What it is a view of, if a graph made the view while it was functionalised."""
    if not isinstance(tensor, _TRACED_TYPES[1:]):
        return None
    return getattr(tensor, "_inference_mode_base", None) if torch.is_inference_mode_enabled() else tensor._base


def dispatches(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that gives ops its own meaning, so that its memory cannot be taken as it lies."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


@functools.cache
def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """`empty_strided(shape, strides, dtype)` for while `device` is current. Inductor's own skips the dispatcher."""
    quick = find(f"torch._C:_dynamo.guards._empty_strided_{device.type}") if device.type in ("cpu", "cuda") else None
    return quick or (lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device))


_Guards = find("torch._C:_dynamo.guards.TensorGuards")


def likeness(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that passes only tensors with the fingerprints of these, alignment apart. It may refuse any."""
    return _guarding(*tensors) if _guards_tell_apart() else lambda *tensors: False


def _guarding(*tensors: torch.Tensor) -> Callable[..., bool]:
    return _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@functools.cache
def _guards_tell_apart() -> bool:
    """A guard that let one difference through would launch the wrong kernel, so they are not taken on trust."""
    try:
        with torch._C._DisableTorchDispatch(), torch.inference_mode(False), torch.enable_grad():
            x = torch.empty(2, 2, dtype=torch.float32, device="cpu")
            others = (x[:1], x.T, x[None], x.int(), x.to("meta"), x._neg_view(), x.detach().requires_grad_())
            check = _guarding(x)
            return check(x.clone()) and not any(map(check, others))
    except (AttributeError, TypeError):
        return False


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without its Python preamble, which only serves `torch.func`."""
    base = find("torch._C:_FunctionBase")
    return vars(base)["apply"].__get__(None, function) if base and "apply" in vars(base) else function.apply


def in_graph_warmup(device: torch.device) -> bool:
    """Whether `mode="reduce-overhead"` is allocating from its graphs' pool, where nothing may outlive the call."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    try:
        manager = trees and trees.get_manager(device.index, create_if_none_exists=False)
        return bool(manager and manager.in_warmup)
    except AssertionError:  # torch 2.11 has no managers for a thread but the one that imported them, and autograd's
        return False
    except (AttributeError, TypeError):
        return True


def replicates_implicitly() -> bool:
    """Whether DTensor's `implicit_replication()` is in force."""
    return find("torch.distributed.tensor:DTensor._op_dispatcher._allow_implicit_replication", False)


def arrived(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor that a collective will fill, with the wait for it queued. Else the dispatcher would wait."""
    return getattr(tensor, "trigger_wait", lambda: tensor)()


def specialised(number: Any) -> int:
    """With a guard on each of its symbols. `int` alone would guard only a product's value."""
    if node := getattr(number, "node", None):
        for symbol in sorted(node.expr.free_symbols, key=str):
            node.shape_env.evaluate_expr(symbol)
    return int(number)


def hint(number: Any) -> Any:
    """The value that a symbolic number has in the call being traced, with no guard on it."""
    value = getattr(getattr(number, "node", None), "hint", None)
    return int(number) if value is None else int(value)


# Triton's driver and launcher. Every eager call asks for the driver, so with no Triton the answer is just as quick.

drivers = find("triton.runtime:driver") if has_triton() else SimpleNamespace(_active=None)
_knobs = find("triton:knobs.runtime") if has_triton() else SimpleNamespace(launch_enter_hook=None)


def active_driver() -> Any:
    """Triton's driver, without the search for a GPU that its first use starts."""
    try:
        return drivers._active
    except AttributeError:
        with contextlib.suppress(RuntimeError):
            return drivers.active
        return None


def device_getter(driver: Any) -> Callable[[], int]:
    """The driver's `get_current_device`. PyTorch's checks on each call that CUDA has been started."""
    own = driver.get_current_device
    return find("torch._C:_cuda_getDevice", own) if own is torch.cuda.current_device else own


def device_restorer(driver: Any) -> Callable[[int], Any]:
    """Goes back to a device. PyTorch's `set_device` would start a context there, at a cost of its memory."""
    own: Any = getattr(driver, "set_current_device", None)
    return find("torch._C:_cuda_maybeExchangeDevice", own) if own is torch.cuda.set_device else own


def surroundings() -> tuple[Any, ...]:
    """All but its arguments that decides what an eager call does."""
    name = choice.name or (borrowed_choice() if lenders else None)
    return name, backend_variable(), torch.is_grad_enabled(), is_deterministic(), active_driver()


def is_observed() -> bool:
    """Whether a profiler, PyTorch's or Triton's, wants to hear of launches."""
    return _profiler.get("_is_profiler_enabled", True) or bool(getattr(_knobs.launch_enter_hook, "calls", True))


def direct_launcher(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]] | None:
    """The launcher, and what it takes between the stream and the kernel's arguments."""
    try:
        return compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    except AttributeError:
        return None


@contextlib.contextmanager
def loading_once() -> Iterator[None]:
    """For a driver that loads no module. Triton would take each `kernel[grid](...)` for the first, and load again."""
    kind = find("triton.compiler:CompiledKernel")
    load = kind._init_handles
    kind._init_handles = lambda kernel: load(kernel) if kernel.function is None else None
    try:
        yield
    finally:
        kind._init_handles = load
