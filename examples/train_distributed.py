"""Trains the transformer of train_transformer.py on several processes, with DDP and with FSDP2.

    torchrun --standalone --nproc-per-node 2 examples/train_distributed.py             # NCCL on GPUs, else gloo
    torchrun --standalone --nproc-per-node 2 examples/train_distributed.py --strategy fsdp ddp single

Each process takes its share of every batch. `single` trains on whole batches with no communication, and gives the same
losses. Nothing here is particular to topsc: its ops see plain tensors, and their gradients reach the usual hooks.
"""

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from train_transformer import Transformer, fused

import topsc


def wrapped(model: Transformer, strategy: str, mesh: DeviceMesh) -> nn.Module:
    if strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if strategy == "fsdp":
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    return model


def train(strategy: str, mesh: DeviceMesh, text: bytes, steps: int, batch: int, context: int) -> Iterator[float]:
    """Each step's loss on the whole batch. The first weights and the batches are the same for every strategy."""
    torch.manual_seed(0)
    model = wrapped(Transformer(fused()).to(mesh.device_type), strategy, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    windows = torch.tensor(list(text), device=mesh.device_type).unfold(0, context + 1, 1)
    picks = torch.Generator().manual_seed(0)
    for _ in range(steps):
        tokens = windows[torch.randint(len(windows), (batch,), generator=picks)]
        if strategy != "single":
            tokens = tokens.chunk(mesh.size())[mesh.get_local_rank()]
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        yield total.item() / mesh.size()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", nargs="+", choices=("ddp", "fsdp", "single"), default=["ddp", "fsdp"])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=16, help="sequences in a step, over all processes")
    parser.add_argument("--context", type=int, default=64, help="bytes in a sequence")
    parser.add_argument("--backend", choices=("triton", "interpret", "torch"))
    options = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun --standalone --nproc-per-node 2")
    processes, text = int(os.environ["WORLD_SIZE"]), Path(__file__).read_bytes()
    if options.steps < 1 or not 0 < options.context < len(text):
        parser.error(f"--steps must be positive, and --context from 1 to {len(text) - 1}")
    if options.batch < 1 or options.batch % processes:
        parser.error(f"--batch must be a positive multiple of the {processes} processes")
    on_gpus = options.backend != "interpret" and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if options.backend == "triton" and not on_gpus:
        parser.error("the triton backend needs a GPU for each process; --backend interpret runs its kernels on the CPU")

    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    mesh = init_device_mesh("cuda" if on_gpus else "cpu", (processes,))
    runs = [train(name, mesh, text, options.steps, options.batch, options.context) for name in options.strategy]
    if dist.get_rank() == 0:
        print("step", *(f"{name:>9}" for name in options.strategy))
    with topsc.backend(options.backend) if options.backend else contextlib.nullcontext():
        for step, losses in enumerate(zip(*runs, strict=True), 1):
            if dist.get_rank() == 0 and (step <= 5 or step % 20 == 0 or step == options.steps):
                print(f"{step:4}", *(f"{loss:9.6f}" for loss in losses), flush=True)
    dist.barrier()  # so that no thread of gloo's is still letting go of a tensor when Python ends
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
