"""Watches the interpreter's memory: where kernels read and write."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

from topsc.codegen.cost.target import TARGETS
from topsc.runtime.launch import launched, machines, tables


def addresses(tensor):
    """Where each element of a tensor lies."""
    found = np.full((), tensor.data_ptr(), np.int64)
    for extent, stride in zip(tensor.shape, tensor.stride(), strict=True):
        found = found[..., None] + np.arange(extent) * stride * tensor.itemsize
    return found.ravel()


@dataclass
class Seen:
    """`launches` has the distinct bytes that each launch read and wrote; `loads` each load's distinct addresses."""

    launches: list = field(default_factory=list)
    loads: list = field(default_factory=list)

    def times_read(self, tensors):
        """How often an element of these tensors was loaded, on average over those that were."""
        loaded = np.concatenate([np.empty(0, np.int64), *self.loads])
        loaded = loaded[np.isin(loaded, np.concatenate([addresses(tensor) for tensor in tensors]))]
        return len(loaded) / max(1, len(np.unique(loaded)))


class _Memory:
    """Stands in for the interpreter's native module, and refuses an access before it can do harm."""

    def __init__(self, native, seen):
        self.native, self.seen = native, seen
        self.begin([], [])

    def __getattr__(self, name):
        return getattr(self.native, name)

    def begin(self, given, made):
        self.writable = np.concatenate([np.empty(0, np.int64), *map(addresses, made)])
        self.readable = np.concatenate([np.empty(0, np.int64), *map(addresses, given)])
        self.written, self.touched = [], {}

    def end_launch(self):
        touched, self.touched = self.touched, {}
        self.seen.launches.append(sum(size * len(np.unique(np.concatenate(p))) for (_, size), p in touched.items()))
        self.readable = np.concatenate([self.readable, *self.written])

    def _note(self, kind, pointers, mask, size, allowed):
        live = pointers[np.broadcast_to(mask, pointers.shape).astype(bool)].astype(np.int64)
        assert np.isin(live, allowed).all(), f"a kernel would {kind} where it must not"
        self.touched.setdefault((kind, size), []).append(live)
        return live

    def load(self, pointers, mask, other, dtype):
        """Lanes that are masked off get the worst value, since on a GPU they may hold anything."""
        self.seen.loads.append(np.unique(self._note("read", pointers, mask, np.dtype(dtype).itemsize, self.readable)))
        if np.dtype(dtype).kind == "f":
            other = np.full_like(other, np.nan)
        return self.native.load(pointers, mask, other, dtype)

    def store(self, pointers, values, mask):
        self.written.append(self._note("write", pointers, mask, values.itemsize, self.writable))
        return self.native.store(pointers, values, mask)

    def atomic_rmw(self, op, pointers, values, mask, order):
        self._note("read", pointers, mask, values.itemsize, self.readable)
        self._note("write", pointers, mask, values.itemsize, self.writable)
        return self.native.atomic_rmw(op, pointers, values, mask, order)


@contextmanager
def watched(overwrites=False):
    """Fails if a kernel reads outside its inputs and what earlier launches wrote, writes outside what its call
    allocated or was given to write, writes an element twice, or leaves an element of a result unwritten. With
    `overwrites`, a later launch may write an element again."""
    seen = Seen()
    memory = _Memory(interpreter._interpreter, seen)
    call, holding, interpret = launched.Launched.__call__, tables.DeviceTable.holding, machines.interpret

    def watched_call(self, tensors, floats):
        made = [self.empty(*allocation) for allocation in self.allocations]
        buffers, waiting = [*tensors, *made], iter(made)
        outs = [tensors[slot] for slot in self.results if slot < len(tensors) and not self.views]
        memory.begin([tensor for tensor in tensors if tensor is not None], made + outs)
        with mock.patch.object(self, "empty", lambda *allocation: next(waiting)):
            results = call(self, tensors, floats)
        written = np.concatenate([np.empty(0, np.int64), *memory.written])
        assert overwrites or len(np.unique(written)) == len(written), "an element was written twice"
        new = [buffers[slot] for slot in self.results if len(tensors) <= slot < len(buffers)]
        assert all(np.isin(addresses(result), written).all() for result in new), "a result has a hole"
        return results

    def watched_holding(self, *args):
        table = holding(self, *args)
        memory.readable = np.concatenate([memory.readable, addresses(table)])
        return table

    def watched_interpret(*args):
        interpret(*args)
        memory.end_launch()

    with (
        mock.patch.object(interpreter, "_interpreter", memory),
        mock.patch.object(launched.Launched, "__call__", watched_call),
        mock.patch.object(tables.DeviceTable, "holding", watched_holding),
        mock.patch.object(machines, "interpret", watched_interpret),
    ):
        yield seen


@contextmanager
def shrunk(**limits):
    """Interprets and inspects with a smaller target. Ops must be loaded inside, since they keep ready launches."""
    small = machines.Interpreter(replace(machines.interpreter.target, **limits))
    with mock.patch.object(machines, "interpreter", small), mock.patch.dict(TARGETS, sm_90=small.target):
        yield


def laid_out(tensor, random):
    """The same values with other strides: permuted, channels-last, stepped, offset, or expanded, which changes them."""
    rank, kind = (
        tensor.dim(),
        random.choice(["dense", "dense", "permuted", "channels", "stepped", "offset", "expanded"]),
    )
    if kind == "expanded" and tensor.numel() and rank:
        return tensor.narrow(random.randrange(rank), 0, 1).expand(tensor.shape)
    order = random.sample(range(rank), rank) if kind == "permuted" else list(range(rank))
    if kind == "channels" and rank > 2:
        order = [0, *range(2, rank), 1]
    steps = [random.choice([1, 2]) if kind == "stepped" else 1 for _ in order]
    starts = [random.choice([0, 1, 3]) if kind == "offset" else 0 for _ in order]
    room = [start + tensor.shape[axis] * step for axis, step, start in zip(order, steps, starts, strict=True)]
    view = torch.empty(room, dtype=tensor.dtype)[tuple(slice(a, None, b) for a, b in zip(starts, steps, strict=True))]
    return view.permute([order.index(axis) for axis in range(rank)]).copy_(tensor)
