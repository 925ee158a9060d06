"""Host time of a fused optimizer, with a launcher that does nothing: python benchmarks/optimizer_host.py"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.optim import SGD, AdamW, Optimizer

import topsc
from topsc.bench.tables import Table

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))

from stand_in import stand_in

SHAPES = [(32, 32), (16, 32), (64, 32), (32,), (32, 64), (32,)] * 50
OPTIMIZERS = {
    "AdamW": AdamW,
    "AdamW, fused=True": partial(AdamW, fused=True),
    "SGD with momentum": partial(SGD, momentum=0.9),
}
_STEPS = 200
_ADDRESSES = 20  # sets of gradients, which are more than any table remembers


def step_seconds(make: Callable[..., Optimizer]) -> list[float]:
    ps = [torch.randn(shape, requires_grad=True) for shape in SHAPES]
    groups = [{"params": [p for p in ps if p.ndim == rank], "weight_decay": 0.1 * (rank - 1)} for rank in (1, 2)]
    optimizer, seconds = topsc.fuse(make(groups)), []
    gradients = [[torch.randn_like(p) for p in ps] for _ in range(_ADDRESSES)]
    for step in range(_STEPS):
        for p, grad in zip(ps, gradients[step % _ADDRESSES], strict=True):
            p.grad = grad
        for group in optimizer.param_groups:
            group["lr"] *= 0.99
        began = time.process_time()
        optimizer.step()
        seconds.append(time.process_time() - began)
        optimizer.zero_grad()
    return seconds


def main() -> None:
    torch.set_num_threads(1)
    with stand_in(values=False), topsc.backend("triton"):
        found = {name: step_seconds(make) for name, make in OPTIMIZERS.items()}
    rows = [[name, f"{first:.1f}", f"{statistics.median(rest) * 1e3:.1f}"] for name, (first, *rest) in found.items()]
    header = ["optimizer", "first step, s", "later steps, ms"]
    print(Table("host", f"CPU time for {len(SHAPES)} parameters.", header, rows).markdown())


if __name__ == "__main__":
    main()
