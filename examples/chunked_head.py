"""A language model's head and loss in chunks of rows, so that the full logits never exist.

    python examples/chunked_head.py                     # on the GPU if there is one
    python examples/chunked_head.py --backend interpret --rows 64 --words 2000 --chunk 8

`loss_over_logits` writes each chunk's gradient over its logits, which two matrix products then use up. The script
prints the loss and the peak bytes of both passes, beside those of eager PyTorch.
"""

import argparse
import contextlib
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import topsc

loss_over_logits = topsc.load(Path(__file__).resolve().parent / "losses.tops").loss_over_logits


class ChunkedHead(torch.autograd.Function):
    """The mean cross-entropy of `hidden @ weight.T`. The forward pass works out the gradients too."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, target: Tensor, chunk: int) -> Tensor:
        d_hidden, d_weight, losses = torch.empty_like(hidden), torch.zeros_like(weight), []
        room = hidden.new_empty(min(chunk, len(hidden)), len(weight))
        for rows, d_rows, wanted in zip(hidden.split(chunk), d_hidden.split(chunk), target.split(chunk), strict=True):
            logits = torch.mm(rows, weight.T, out=room[: len(rows)])
            losses.append(loss_over_logits(logits, wanted))
            torch.mm(logits, weight, out=d_rows)
            d_weight.addmm_(logits.T, rows)
        ctx.save_for_backward(d_hidden, d_weight)
        return torch.cat(losses).mean()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, Tensor, None, None]:
        d_hidden, d_weight = ctx.saved_tensors
        scale = d_loss / len(d_hidden)
        return d_hidden * scale, d_weight * scale, None, None


def measured(loss: Callable[[], Tensor], leaves: list[Tensor]) -> tuple[list[Tensor], int]:
    """The loss and its gradients, and the most bytes that they held at once beyond the inputs."""
    torch.autograd.grad(loss(), leaves)  # a first call compiles
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        value = loss()
        gradients = torch.autograd.grad(value, leaves)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())  # type: ignore[union-attr]
    return [value.detach(), *gradients], max(accumulate(event.nbytes() for event in events))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=2048, help="tokens in the batch")
    parser.add_argument("--words", type=int, default=32000, help="the size of the vocabulary")
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--chunk", type=int, default=128, help="rows of logits that exist at a time")
    parser.add_argument("--backend", choices=("triton", "interpret", "torch"))
    options = parser.parse_args(argv)
    if min(options.rows, options.words, options.width, options.chunk) < 1:
        parser.error("--rows, --words, --width and --chunk must be positive")
    if options.backend == "triton" and not torch.cuda.is_available():
        parser.error("the triton backend needs a GPU; --backend interpret runs the same kernels on the CPU")

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() and options.backend != "interpret" else "cpu"):
        hidden = torch.randn(options.rows, options.width, requires_grad=True)
        weight = (torch.randn(options.words, options.width) / options.width**0.5).requires_grad_()
        target = torch.randint(options.words, (options.rows,))
    with topsc.backend(options.backend) if options.backend else contextlib.nullcontext():
        ours, our_peak = measured(lambda: ChunkedHead.apply(hidden, weight, target, options.chunk), [hidden, weight])
    theirs, their_peak = measured(lambda: F.cross_entropy(hidden @ weight.T, target), [hidden, weight])
    print(f"{'':8}{'loss':>9}{'peak bytes':>16}")
    print(f"{'topsc':8}{ours[0]:9.5f}{our_peak:16,}")
    print(f"{'eager':8}{theirs[0]:9.5f}{their_peak:16,}")
    error = max(((a - b).norm() / b.norm()).item() for a, b in zip(ours[1:], theirs[1:], strict=True))
    print(f"the gradients differ by a share of {error:.1e}")


if __name__ == "__main__":
    main()
