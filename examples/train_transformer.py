"""Trains a small byte-level transformer on a text file, with topsc ops between its matrix products.

    python examples/train_transformer.py                # on the GPU if there is one
    python examples/train_transformer.py --compare --backend interpret --steps 3 --batch 2 --context 16

`--compare` trains the same model in plain PyTorch too, and prints both losses.
"""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import topsc

HERE = Path(__file__).resolve().parent
BYTES = 256


@dataclass(frozen=True)
class Glue:
    """All that the model does between its matrix products."""

    norm: Callable[..., Tensor]
    add_norm: Callable[..., tuple[Tensor, Tensor]]
    qkv: Callable[..., tuple[Tensor, Tensor, Tensor]]
    swiglu: Callable[..., Tensor]


def fused() -> Glue:
    norms, attention, mlp = (topsc.load(HERE / f"{name}.tops") for name in ("norms", "attention", "mlp"))
    return Glue(norms.scaled_rms_norm, norms.add_rms_norm, attention.qkv_norm_rope, mlp.swiglu)


def plain() -> Glue:
    def norm(x: Tensor, w: Tensor) -> Tensor:
        return F.rms_norm(x, w.shape, w, eps=1e-6)

    def add_norm(x: Tensor, residual: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        h = x + residual
        return norm(h, w), h

    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        lo, hi = x.chunk(2, -1)
        return x * cos + torch.cat([-hi, lo], -1) * sin

    def qkv(
        x: Tensor, wq: Tensor, wk: Tensor, cos: Tensor, sin: Tensor, Hq: int, Hk: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = x.unflatten(-1, (Hq + 2 * Hk, -1)).transpose(1, 2).split([Hq, Hk, Hk], 1)
        return rotate(norm(q, wq), cos, sin), rotate(norm(k, wk), cos, sin), v

    def swiglu(x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    return Glue(norm, add_norm, qkv, swiglu)


class Block(nn.Module):
    """It takes and gives the residual stream with its norm, so that each sum is fused with the norm after it."""

    def __init__(self, glue: Glue, width: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.glue, self.heads, self.kv_heads = glue, heads, kv_heads
        head = width // heads
        self.project = nn.Linear(width, (heads + 2 * kv_heads) * head, bias=False)
        self.merge = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 6 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)
        self.wq, self.wk, self.w_mlp, self.w_next = (nn.Parameter(torch.ones(n)) for n in (head, head, width, width))

    def forward(self, x: Tensor, stream: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = self.glue.qkv(self.project(x), self.wq, self.wk, cos, sin, Hq=self.heads, Hk=self.kv_heads)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x, stream = self.glue.add_norm(self.merge(attended.transpose(1, 2).flatten(2)), stream, self.w_mlp)
        return self.glue.add_norm(self.down(self.glue.swiglu(self.up(x))), stream, self.w_next)


class Transformer(nn.Module):
    def __init__(self, glue: Glue, layers: int = 2, width: int = 64, heads: int = 4, kv_heads: int = 2) -> None:
        super().__init__()
        self.glue = glue
        self.embed = nn.Embedding(BYTES, width)
        self.w_first = nn.Parameter(torch.ones(width))
        self.blocks = nn.ModuleList(Block(glue, width, heads, kv_heads) for _ in range(layers))
        self.predict = nn.Linear(width, BYTES, bias=False)
        self.frequencies = nn.Buffer(torch.logspace(0, -4, width // heads // 2).repeat(2), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        stream = self.embed(tokens)
        x = self.glue.norm(stream, self.w_first)
        for block in self.blocks:
            x, stream = block(x, stream, cos, sin)
        return self.predict(x)


def train(glue: Glue, text: bytes, steps: int, batch: int, context: int, device: str = "cpu") -> Iterator[float]:
    """Each step's loss. The first weights and the batches are the same on every run."""
    torch.manual_seed(0)
    model = Transformer(glue).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    windows = torch.tensor(list(text), device=device).unfold(0, context + 1, 1)
    picks = torch.Generator().manual_seed(0)
    for _ in range(steps):
        tokens = windows[torch.randint(len(windows), (batch,), generator=picks)]
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, default=HERE.parent / "docs" / "python.md", help="the file to learn")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--context", type=int, default=64, help="bytes in a sequence")
    parser.add_argument("--backend", choices=("triton", "interpret", "torch"))
    parser.add_argument("--compare", action="store_true", help="train in plain PyTorch too")
    options = parser.parse_args(argv)
    if min(options.steps, options.batch, options.context) < 1:
        parser.error("--steps, --batch and --context must be positive")
    if options.backend == "triton" and not torch.cuda.is_available():
        parser.error("the triton backend needs a GPU; --backend interpret runs the same kernels on the CPU")
    try:
        text = options.text.read_bytes()
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error.strerror}")
    if len(text) <= options.context:
        parser.error(f"{options.text} has {len(text)} bytes, too few for a context of {options.context}")

    device = "cuda" if torch.cuda.is_available() and options.backend != "interpret" else "cpu"
    models = {"topsc": fused()} | ({"PyTorch": plain()} if options.compare else {})
    runs = [train(glue, text, options.steps, options.batch, options.context, device) for glue in models.values()]
    print("step", *(f"{name:>9}" for name in models))
    with topsc.backend(options.backend) if options.backend else contextlib.nullcontext():
        for step, losses in enumerate(zip(*runs, strict=True), 1):
            if step <= 5 or step % 20 == 0 or step == options.steps:
                print(f"{step:4}", *(f"{loss:9.5f}" for loss in losses), flush=True)


if __name__ == "__main__":
    main()
