"""Decodes a batch of requests greedily over a paged cache, with a small transformer of random weights.

    python examples/decode_paged.py                     # on the GPU if there is one
    python examples/decode_paged.py --backend interpret --steps 3

Each step rotates the new keys and appends them in one launch, and adds the residual and normalises in place in another.
The tokens are checked against plain PyTorch, which keeps no cache.
"""

import argparse
import contextlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import topsc

OPS = topsc.load(Path(__file__).resolve().parent / "serving.tops")
WORDS, LAYERS, QUERIES, KEYS, HEAD, PAGE = 256, 2, 4, 2, 16, 4
WIDTH = QUERIES * HEAD


class Model:
    def __init__(self, length: int, device: str) -> None:
        def weight(*shape: int) -> Tensor:
            return torch.randn(shape, device=device) / shape[0] ** 0.5

        self.embedding, self.head = torch.randn(WORDS, WIDTH, device=device), weight(WIDTH, WORDS)
        self.layers = [(weight(WIDTH, (QUERIES + 2 * KEYS) * HEAD), weight(WIDTH, WIDTH)) for _ in range(LAYERS)]
        self.scale = torch.ones(WIDTH, device=device)
        angles = torch.arange(length)[:, None] * 1e4 ** (-torch.arange(0, HEAD, 2) / HEAD)
        self.table = torch.cat([angles.cos(), angles.sin()], 1).to(device)


def paged(model: Model, first: Tensor, steps: int) -> Tensor:
    """Each request's tokens. Its pages lie anywhere in one pool, and no slot is ever read on the host."""
    count, pages, device = len(first), -(-steps // PAGE), first.device
    owned = torch.randperm(count * pages, device=device).view(count, pages)
    slots = (owned[..., None] * PAGE + torch.arange(PAGE, device=device)).flatten(1)
    caches = torch.zeros(LAYERS, 2, count * pages * PAGE, KEYS, HEAD, device=device)
    tokens = [first]
    for step in range(steps):
        x, residual = model.embedding[tokens[-1]], torch.zeros(count, WIDTH, device=device)
        positions, seen = torch.full_like(first, step), slots[:, : step + 1]
        for (into, out), (keys, values) in zip(model.layers, caches, strict=True):
            OPS.add_norm_in_place(x, residual, model.scale)
            q = OPS.paged_append(x @ into, model.table, positions, slots[:, step], keys, values)
            k, v = keys[seen].transpose(1, 2), values[seen].transpose(1, 2)
            x = F.scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True).flatten(1) @ out
        OPS.add_norm_in_place(x, residual, model.scale)
        tokens.append((x @ model.head).argmax(-1))
    return torch.stack(tokens, 1)


def uncached(model: Model, tokens: Tensor) -> Tensor:
    """The token that follows each of these."""
    c, s = model.table[: tokens.shape[1]].chunk(2, -1)
    h = model.embedding[tokens]
    for into, out in model.layers:
        heads = (F.rms_norm(h, [WIDTH], model.scale, 1e-6) @ into).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        q, k, v = heads.split([QUERIES, KEYS, KEYS], 1)
        q, k = (torch.cat([lo * c - hi * s, hi * c + lo * s], -1) for lo, hi in (q.chunk(2, -1), k.chunk(2, -1)))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        h = h + mixed.transpose(1, 2).flatten(2) @ out
    return (F.rms_norm(h, [WIDTH], model.scale, 1e-6) @ model.head).argmax(-1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=3)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--backend", choices=("triton", "interpret", "torch"))
    options = parser.parse_args(argv)
    if min(options.requests, options.steps) < 1:
        parser.error("--requests and --steps must be positive")
    if options.backend == "triton" and not torch.cuda.is_available():
        parser.error("the triton backend needs a GPU; --backend interpret runs the same kernels on the CPU")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() and options.backend != "interpret" else "cpu"
    model = Model(options.steps, device)
    with topsc.backend(options.backend) if options.backend else contextlib.nullcontext():
        tokens = paged(model, torch.randint(WORDS, (options.requests,), device=device), options.steps)
    for number, row in enumerate(tokens.tolist()):
        print(f"request {number}:", *row)
    same = uncached(model, tokens[:, :-1]) == tokens[:, 1:]
    print(f"{same.sum()} of {same.numel()} tokens are those of PyTorch with no cache")


if __name__ == "__main__":
    main()
