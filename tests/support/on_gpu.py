"""Behind `--gpu` and `--compiled`: what a test interprets is also compiled and launched, and those results count.

The interpreter goes first. It serves the tests that watch its accesses, and it raises for an index out of range, where
a device assertion would fail every later test of the process.
"""

import threading
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import torch
import triton

from topsc.runtime.launch import machines
from topsc.runtime.launch.launched import Launched
from topsc.runtime.launch.prepared import PreparedCall
from topsc.runtime.programs.programs import Job

_one_driver = threading.RLock()  # the active driver is the whole process's


class Unwatched(Launched):
    __call__ = Launched.__call__  # `watching` patches the base class


class Mirrored(PreparedCall):
    """Whole storages are copied, so strides, offsets, alignment and overlap are those of the CPU tensors.

    `driving` makes the device's driver the active one. It is so only meanwhile, since some tests bring their own.
    """

    def __init__(self, job, device, driving):
        with _one_driver, driving():
            machine = machines.machine_for("triton", device)
            target = replace(machines.interpreter.target, warp_size=machine.target.warp_size)
            plan = job.program.plan(job.values, target)
            self.remote = Unwatched(plan, job.values, device, machine, job.floats)
        super().__init__(plan, job.values, job.device)
        self.inputs, self.driving = len(plan.inputs), driving
        self.local = Launched(plan, job.values, job.device, machines.interpreter, job.floats)

    def __call__(self, tensors, floats):
        storages = {}

        def mirror(tensor):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in storages:
                storages[storage.data_ptr()] = _bytes(tensor).to(self.remote.device, copy=True).untyped_storage()
            empty = torch.empty(0, dtype=tensor.dtype, device=self.remote.device)
            return empty.set_(storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride())

        buffers = self.allocate(tensors)
        with torch.no_grad(), torch.utils._python_dispatch._disable_current_modes():
            copies = [None if tensor is None else mirror(tensor) for tensor in tensors]
            self.local(tensors, floats)
            with _one_driver, self.driving():
                results = self.remote(copies, floats)
            for slot, result in zip(self.results, results, strict=True):
                if self.inputs <= slot < len(buffers):
                    _bytes(buffers[slot]).copy_(_bytes(result))
        return self.collect(buffers)


def _bytes(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def real_driver():
    drivers = triton.runtime.driver
    return mock.patch.object(drivers, "_active", drivers.default)


def mirror_interpreted_launches(monkeypatch, device, driving=nullcontext):
    prepared = Job.prepare

    def on_gpu(job):
        is_interpreted = job.backend == "interpret" and job.device.type == "cpu"
        return Mirrored(job, device, driving) if is_interpreted else prepared(job)

    monkeypatch.setattr(Job, "prepare", on_gpu)
