"""Started by torchrun: trains a decorated block under tensor and sequence parallelism, beside plain PyTorch."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.testing import assert_close

import topsc


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))

    @topsc.op("op norm(x: [B, S, D], weight: [D]) { return rms_norm(x + arange(S)[:, None]) * weight }")
    def forward(self, x): ...


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down, self.last = Norm(), nn.Linear(8, 24), nn.Linear(12, 8), Norm()

    @topsc.op("op gate(x: [B, S, 2*H]) { y = reshape(x, [B, S, H, 2]); return silu(y[..., 0]) * y[..., 1] }")
    def gate(self, x): ...

    def forward(self, x):
        return self.last(self.down(self.gate(self.up(self.norm(x)))))

    def in_pytorch(self, x):
        def norm(x, weight):
            return F.rms_norm(x + torch.arange(x.shape[1])[:, None], [8], weight, 1e-6)

        y = self.up(norm(x, self.norm.weight))
        return norm(self.down(F.silu(y[..., ::2]) * y[..., 1::2]), self.last.weight)


def main():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    whole = Block().double()
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "down": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
        "last": SequenceParallel(),
    }
    model = parallelize_module(copy.deepcopy(whole), mesh, plan)
    for call in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        for length in (4, 6):
            x = torch.randn(3, length, 8, dtype=torch.float64)
            got = call(distribute_tensor(x, mesh, [Shard(1)]))
            assert got.placements == (Shard(1),)
            got, want = got.redistribute(placements=[Replicate()]).to_local(), whole.in_pytorch(x)
            grads = torch.autograd.grad(got, [*model.parameters()], x)
            assert_close(
                [got, *(g.full_tensor() for g in grads)], [want, *torch.autograd.grad(want, [*whole.parameters()], x)]
            )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with topsc.backend("interpret"):
        main()
