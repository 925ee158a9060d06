"""Runs a function on every rank of a mesh, each in a thread, and holds an op on DTensors against plain PyTorch."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.testing import assert_close
from torch.testing._internal.distributed import multi_threaded_pg as threaded
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import topsc


@functools.cache
def _thread(rank):
    """DTensor's caches tell ranks apart by their threads, so a rank keeps its thread."""
    return ThreadPoolExecutor(1)


def on_ranks(shape, function, backend="torch"):
    """What `function(mesh)` gives on each rank. If one fails, the others are let out of their collectives."""
    count, store, failures = math.prod(shape), dist.HashStore(), []

    def run(rank):
        dist.init_process_group("threaded", rank=rank, world_size=count, store=store)
        try:
            with topsc.backend(backend):
                return function(init_device_mesh("cpu", shape))
        except BaseException as error:
            failures.append(error)
            threaded.ProcessLocalGroup.exception_handle(error)
        finally:
            dist.destroy_process_group()

    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    world = threaded._install_threaded_pg()
    if not hasattr(world, "comms"):  # PyTorch 2.11 needs it to destroy a group, and its threads lack it
        world.comms = []
    try:
        answers = [future.result() for future in [_thread(rank).submit(run, rank) for rank in range(count)]]
    finally:
        threaded.ProcessLocalGroup.reset()
        threaded._uninstall_threaded_pg()
        torch._C._distributed_c10d._set_thread_isolation_mode(False)
    if failures:
        raise failures[0]
    return answers


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back here with the shards
        if "c10d" in function.namespace and "wait" not in function.name():
            self.names.append(function.name())
        return function(*args, **kwargs or {})


def placed(tensor, mesh, placements=None):
    """A leaf with this whole value. Under `Partial` each rank has a different share of it."""
    placements = placements or [Replicate()] * mesh.ndim
    whole = [Replicate() if placement.is_partial() else placement for placement in placements]
    shard = distribute_tensor(tensor.detach(), mesh, whole, src_data_rank=None).to_local()
    for placement, rank, ranks in zip(placements, mesh.get_coordinate(), mesh.shape, strict=True):
        if placement.is_partial():
            shard = shard * (2 - ranks if rank == 0 else 1)
    made = DTensor.from_local(shard, mesh, placements, shape=tensor.shape, stride=tensor.contiguous().stride())
    return made.requires_grad_(tensor.requires_grad)


def compared(mesh, op, reference, arguments, placements):
    """Checks results and gradients, and gives their placements and the collectives that the two passes made."""
    mine = {
        name: tree_map_only(torch.Tensor, lambda t, name=name: placed(t, mesh, placements.get(name)), value)
        for name, value in arguments.items()
    }
    want = tree_leaves(reference(**arguments))
    with Collectives() as seen:
        got = tree_leaves(op(**mine))
    assert_close([y.full_tensor() for y in got], want)
    seeds = {
        at: torch.arange(y.numel(), dtype=y.dtype).view(y.shape).cos() for at, y in enumerate(want) if y.requires_grad
    }
    names = [name for name, value in mine.items() for t in tree_leaves(value) if getattr(t, "requires_grad", False)]
    grads = []
    if seeds:
        like = lambda y: [Replicate() if p.is_partial() else p for p in y.placements]  # noqa: E731
        spread = [placed(seed, mesh, like(got[at])) for at, seed in seeds.items()]
        with seen:
            grads = _gradients([got[at] for at in seeds], mine, spread)
        wanted = _gradients([want[at] for at in seeds], arguments, [*seeds.values()])
        assert_close([grad.full_tensor() for grad in grads], wanted)
    return SimpleNamespace(
        results=[list(y.placements) for y in got],
        gradients={name: list(grad.placements) for name, grad in zip(names, grads, strict=False)},
        collectives=seen.names,
    )


def _gradients(results, arguments, seeds):
    leaves = [t for t in tree_leaves(arguments) if getattr(t, "requires_grad", False)]
    return torch.autograd.grad(results, leaves, seeds, allow_unused=True, materialize_grads=True)
