"""Times the host's share of a cached call, with a Triton driver whose launcher does nothing. It needs no GPU."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from topsc.bench import wrappers
from topsc.bench.workload import COMPILED, TOPSC, Contender, Record, Workload, differentiable
from topsc.dsl.collector import collector_paused
from topsc.runtime.host import private
from topsc.runtime.host.backends import backend
from topsc.runtime.launch import binaries

WRAPPER, BARE = "wrapper", "bare"
_ARCH = "sm_90"
_ROUNDS = 40
_ROUND_SECONDS = 0.001


class _IdleDriver:
    """Kernels are really compiled, and nothing is run. It gives no module, which a real driver might later unload."""

    utils = SimpleNamespace(
        load_binary=lambda *_: (None, 1, 32, 0, 1024),
        unload_module=lambda _: None,
        get_device_properties=lambda _: {"max_shared_mem": 227 * 1024},
    )

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return binaries.chip(_ARCH)

    def launcher_cls(self, source: Any, metadata: Any) -> Contender:
        return wrappers.launch_nothing


@contextlib.contextmanager
def _idle() -> Iterator[None]:
    previous = private.active_driver()
    private.drivers.set_active(_IdleDriver())
    try:
        with backend("triton"), private.loading_once():
            yield
    finally:
        private.drivers.set_active(previous)


def host_times(workload: Workload) -> Record:
    """Seconds for each forward call, without and with gradients wanted. Small tensors keep the allocator out of it."""
    op, given = workload.op, workload.arguments("cpu")
    times = {}
    for mode, training in [("inference", False)] + [("training", True)] * bool(differentiable(given)):
        with torch.set_grad_enabled(training):
            contenders: dict[str, Contender] = {
                TOPSC: op,
                WRAPPER: wrappers.hand_written(op, given, _ARCH, bare=False),
                BARE: wrappers.hand_written(op, given, _ARCH, bare=True),
                COMPILED: wrappers.compiled(workload.reference),
            }
            contenders[COMPILED](*given)  # PyTorch remembers what it asks of Triton's driver, so it meets the real one
            with _idle():
                times[mode] = _race(contenders, given)
    return times


def _race(contenders: Mapping[str, Contender], given: Sequence[Any]) -> dict[str, float]:
    """Each one's best round. They take turns, so that a busy spell on the machine slows all alike."""
    calls = {}
    for name, function in contenders.items():
        function(*given)
        calls[name] = max(3, round(_ROUND_SECONDS / _round(function, given, 3)))
    best = dict.fromkeys(contenders, float("inf"))
    with collector_paused():  # a collection would be charged to whoever happened to be running
        for _ in range(_ROUNDS):
            for name, function in contenders.items():
                best[name] = min(best[name], _round(function, given, calls[name]))
    return best


def _round(function: Callable[..., Any], given: Sequence[Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function(*given)
    return (time.perf_counter() - start) / calls
