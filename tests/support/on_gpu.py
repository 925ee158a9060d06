"""Behind `pytest --gpu`: what a test interprets is also launched on copies on the GPU, and those results count.

The interpreter goes first. It serves the tests that watch its accesses, and it raises for an index out of range, where
a device assertion would fail every later test of the process.
"""

from dataclasses import replace

import torch

from topsc.runtime import machines
from topsc.runtime.programs import Job
from topsc.runtime.ready import Launched, Ready


class Unwatched(Launched):
    __call__ = Launched.__call__  # `watching` patches the base class


class Mirrored(Ready):
    """Whole storages are copied, so strides, offsets, alignment and overlap are those of the CPU tensors."""

    def __init__(self, job, device):
        machine = machines.machine_for("triton", device)
        target = replace(machines.interpreter.target, warp_size=machine.target.warp_size)
        plan = job.program.plan(job.values, target)
        super().__init__(plan, job.values, job.device)
        self.inputs = len(plan.inputs)
        self.local = Launched(plan, job.values, job.device, machines.interpreter, job.floats)
        self.remote = Unwatched(plan, job.values, device, machine, job.floats)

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
            results = self.remote(copies, floats)
            for slot, result in zip(self.results, results, strict=True):
                if self.inputs <= slot < len(buffers):
                    _bytes(buffers[slot]).copy_(_bytes(result))
        return self.collect(buffers)


def _bytes(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def mirror_interpreted_launches(monkeypatch, device):
    ready = Job.ready

    def on_gpu(job):
        return Mirrored(job, device) if job.backend == "interpret" and job.device.type == "cpu" else ready(job)

    monkeypatch.setattr(Job, "ready", on_gpu)
