"""Stands in for `torch.cuda` in the benchmark. Its clock moves only when a test or a launch moves it."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch

from topsc.bench.device import Gpu


class StandInCuda:
    """`busy(seconds)` is a kernel. `log` has the order of spins, events and kernels."""

    def __init__(self, cache_bytes):
        self.cache_bytes = cache_bytes
        self.now = 0.0
        self.log = []
        self.spins = []
        self.allocated = self.peak = 1000
        self._capturing = None

    def busy(self, seconds, host=0.0):
        """A replayed graph leaves out the `host` seconds."""
        if self._capturing is not None:
            self._capturing.append(seconds)
        else:
            self.now += seconds + host
            self.log.append("kernel")

    def hold(self, nbytes):
        self.peak = max(self.peak, self.allocated + nbytes)

    def get_device_properties(self, device):
        return SimpleNamespace(name="Stand-in", major=9, minor=0, L2_cache_size=self.cache_bytes)

    def synchronize(self):
        assert self._capturing is None

    def _sleep(self, cycles):
        self.now += 1.0  # so that a spin between two events cannot be missed
        self.spins.append(cycles)
        self.log.append("spin")

    def Event(self, enable_timing):
        def record():
            event.time = self.now
            self.log.append("event")

        def elapsed_time(later):
            assert enable_timing and later.done
            return 1e3 * (later.time - event.time)

        event = SimpleNamespace(record=record, elapsed_time=elapsed_time, done=False)
        event.synchronize = lambda: setattr(event, "done", True)
        return event

    def CUDAGraph(self):
        kernels = []
        return SimpleNamespace(kernels=kernels, replay=lambda: self.busy(sum(kernels)))

    @contextmanager
    def graph(self, graph):
        self._capturing = graph.kernels
        try:
            yield
        finally:
            self._capturing = None

    def reset_peak_memory_stats(self):
        self.peak = self.allocated

    def memory_allocated(self):
        return self.allocated

    def max_memory_allocated(self):
        return self.peak


def stand_in_gpu(cache_bytes=64):
    """Its kernels run in the interpreter, and its `torch.compile` stops short of Inductor."""
    gpu = Gpu(StandInCuda(cache_bytes), "cpu", "interpret")
    gpu.compile = lambda function: torch.compile(function, backend="aot_eager", dynamic=False)
    gpu.bandwidth = 1e9
    return gpu
