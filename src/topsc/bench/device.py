"""A GPU as a stopwatch: device events, its cache, CUDA graphs and its allocator's peak."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch._dynamo

from topsc.bench.workload import Contender
from topsc.codegen.cost.target import Target
from topsc.dsl.collector import collector_paused
from topsc.runtime.launch import machines

Timed = Callable[[], Any]

ROUNDS = 9
_FASTEST_CLOCK = 3e9
_HEAD_START = 2e-4  # seconds, on top of twice the time that the host takes to queue the work
_LONGEST_SPIN = 0.1
_UNKNOWN_CACHE_BYTES = 256 << 20


class Stopwatch:
    """The current GPU. Tests give it a stand-in for `torch.cuda`, with a `device` and a `backend` to match."""

    def __init__(self, cuda: Any = torch.cuda, device: str = "cuda", backend: str = "triton") -> None:
        self.cuda, self.backend = cuda, backend
        self.device = torch.empty(0, device=device).device
        chip = cuda.get_device_properties(self.device)
        self.name: str = chip.name
        self.arch = chip.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{chip.major}{chip.minor}"
        # An AMD chip has a larger cache behind the one that it reports.
        reported = 0 if torch.version.hip else getattr(chip, "L2_cache_size", 0)
        self.cache_bytes: int = reported or _UNKNOWN_CACHE_BYTES
        self._filler = torch.zeros(self.cache_bytes, dtype=torch.float32, device=self.device)

    @property
    def target(self) -> Target:
        return machines.machine_for(self.backend, self.device).target

    def compile(self, function: Contender) -> Contender:
        """One function may serve many workloads, and past Dynamo's limit it would run as it is, in silence."""
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
        return torch.compile(function, dynamic=False)

    def seconds(self, work: Timed) -> float:
        """From an event before the work to one after it. If the host is the slower, this is the host's time."""
        self.cuda.synchronize()
        return self._between_events(work)[0]

    def cold_seconds(self, work: Timed, queueing: float) -> tuple[float, float]:
        """The device's own time, from a cache that holds none of the work's tensors; and the host's time to queue it.

        The device first spins for longer than the `queueing` that the host needs, so that it never waits for the host.
        """
        self.cuda.synchronize()
        self._filler.sum()  # a read leaves no dirty line for the work to write back
        spin = getattr(self.cuda, "_sleep", lambda cycles: None)
        spin(int(min(2 * queueing + _HEAD_START, _LONGEST_SPIN) * _FASTEST_CLOCK))
        return self._between_events(work)

    def _between_events(self, work: Timed) -> tuple[float, float]:
        before, after = self.cuda.Event(enable_timing=True), self.cuda.Event(enable_timing=True)
        with collector_paused():
            start = time.perf_counter()
            before.record()
            work()
            after.record()
            queueing = time.perf_counter() - start
        after.synchronize()
        return before.elapsed_time(after) / 1e3, queueing

    def captured(self, work: Timed) -> Timed:
        """What replays the work as a CUDA graph. It must have run once, so that nothing is compiled meanwhile."""
        graph = self.cuda.CUDAGraph()
        with self.cuda.graph(graph):
            work()
        return graph.replay

    def peak_bytes(self, work: Timed) -> int:
        """The most that the work holds at once, beyond what was allocated before it."""
        self.cuda.reset_peak_memory_stats()
        before = self.cuda.memory_allocated()
        work()
        return self.cuda.max_memory_allocated() - before

    @cached_property
    def bandwidth(self) -> float:
        """Bytes read and written each second, by a device-to-device copy of 8 times the cache."""
        source = torch.randn(2 * self.cache_bytes, dtype=torch.float32, device=self.device)
        copy = torch.empty_like(source)
        times = [self.cold_seconds(lambda: copy.copy_(source), 0)[0] for _ in range(1 + ROUNDS)]
        return 2 * source.nbytes / statistics.median(times[1:])
