"""Stands in for `torch.cuda`: as the benchmark's clock, which only a test or a launch moves, and as its streams."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch

from topsc.bench.device import Stopwatch
from topsc.runtime.launch import machines, tables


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

    def empty_cache(self):
        pass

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
    gpu = Stopwatch(StandInCuda(cache_bytes), "cpu", "interpret")
    gpu.compile = lambda function: torch.compile(function, backend="aot_eager", dynamic=False)
    gpu.bandwidth = 1e9
    return gpu


class StandInStreams(torch.overrides.TorchFunctionMode):
    """Streams and graphs for CPU tensors. It has nothing to synchronise with, which a capture would forbid.

    A captured stream notes its copies and launches, for a replay. Another stream copies `lag` seconds late.
    """

    def __init__(self, monkeypatch, lag=0.02):
        super().__init__()
        self.lag, self.nodes, self.captured = lag, None, set()
        self._current, self._queue, self._interpret = threading.local(), ThreadPoolExecutor(1), machines.interpret
        monkeypatch.setattr(machines, "interpret", self._launch)
        monkeypatch.setattr(tables, "streams_of", lambda device: self)
        monkeypatch.setattr(tables, "is_capturing", lambda device: self.is_current_stream_capturing())
        monkeypatch.setattr(tables, "_shelves", {})

    def set_device(self, device):
        pass

    def Stream(self, device, priority):
        return "side"

    @contextmanager
    def stream(self, stream):
        outer, self._current.stream = self._stream, stream
        try:
            yield
        finally:
            self._current.stream = outer

    def is_current_stream_capturing(self):
        return self._stream in self.captured

    @contextmanager
    def graph(self, stream="capture"):
        """Gives the graph's nodes: for each its kind, and what replays it."""
        self.nodes, self.captured = [], {stream}
        try:
            with self, self.stream(stream):
                yield self.nodes
        finally:
            self.captured = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and kwargs == {"non_blocking": True}:
            return self._copy(torch.zeros_like(args[0]), args[0])
        if function is torch.Tensor.copy_:
            assert kwargs == {"non_blocking": True}, "a copy that waits ends a capture"
            return self._copy(*args)
        return function(*args, **(kwargs or {}))

    @property
    def _stream(self):
        return getattr(self._current, "stream", None)

    def _copy(self, to, source):
        if self.is_current_stream_capturing():
            self.nodes.append(("copy", partial(to.copy_, source)))
        else:
            to.copy_(to.clone())  # for PyTorch's own checks
            self._queue.submit(threading.Event().wait, self.lag)
            self._queue.submit(to.numpy().__setitem__, ..., source.numpy())
        return to

    def _launch(self, *launch):
        if self.is_current_stream_capturing():
            self.nodes.append(("kernel", partial(self._interpret, *launch)))
        else:
            self._interpret(*launch)
