"""Counts the glue of one training step of unmodified models, with no GPU: python benchmarks/training_steps.py

Glue is each op that moves data and is no matrix product, convolution, pool or attention. A step is the forward and the
backward pass, in f32, with no optimizer. The `torch.compile` columns are Inductor's plan for an H100, and need a CUDA
build of torch 2.14. The models are those of the `bench` extra, and nothing is downloaded.
"""

import argparse
import importlib.util
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from statistics import geometric_mean
from typing import Any

import torch
from inductor_plan import missing
from torch import Tensor, nn
from training_models import MODELS, Model, llama

import topsc

EAGER, COMPILED, FUSED = "eager", "`torch.compile`", "topsc"
DEEPER = {"llama_8_layers": llama(8)}
"""Its blocks are captured apart, as in a model of a real depth. It is in no total, which has two Llamas already."""
_LIBRARIES = ("transformers", "torchvision", "timm", "diffusers")
_DEPTHS = (2, 32)


@dataclass(frozen=True)
class Glue:
    launches: int
    bytes: int


Row = Mapping[str, Glue]
"""One model's figures, by contender."""


@contextmanager
def as_on_a_gpu() -> Iterator[list[int]]:
    """There, dropout is one op with a mask of bytes, and attention's is inside its kernel.

    The list gets the bytes of each op by which attention turns a mask of bools into floats: two scalars and a `where`.
    """
    masking: list[int] = []

    def attention(
        q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, p: float = 0.0, causal: bool = False, **rest: Any
    ) -> Tensor:
        if type(mask) is Tensor and mask.dtype == torch.bool:
            masking.extend([q.itemsize, q.itemsize, 2 * q.itemsize + mask.numel() * (1 + q.itemsize)])
        return torch.ops.aten.scaled_dot_product_attention.default.decompose(q, k, v, mask, 0.0, causal, **rest)

    def dropout(x: Tensor, p: float, train: bool) -> Tensor:
        return torch.native_dropout(x, p, train)[0] if p and train else x

    with torch.library._scoped_library("aten", "IMPL") as aten:
        aten.impl("scaled_dot_product_attention", attention, "AutogradCPU")
        aten.impl("dropout", dropout, "AutogradCPU")
        yield masking


def training_step(model: Model, prepare: Callable[[nn.Module], Any]) -> Callable[[], None]:
    """The step itself is never traced, so a loss that is not the model's own stays with PyTorch for all."""
    torch.compiler.reset()
    torch.manual_seed(0)
    module, batch = prepare(model.build().train()), model.batch()

    @torch.compiler.disable
    def step() -> None:
        module.zero_grad()
        model.loss(module(**batch)).backward()

    return step


def _fused(module: nn.Module) -> nn.Module:
    return topsc.fuse(module, dropout=True)


def _explained(step: Callable[[], None]) -> Glue:
    forward = topsc.explain(step)
    backward = forward.backward
    return Glue(forward.launches + backward.launches, forward.bytes + backward.bytes)


def eager(model: Model) -> Glue:
    with as_on_a_gpu():
        return _explained(training_step(model, lambda module: module))


def fused(model: Model) -> Glue:
    """Its kernels are planned for an H100, and PyTorch's ops run in their place."""
    step = training_step(model, _fused)
    with as_on_a_gpu() as masking, topsc.backend("torch"):
        step()
        masking.clear()
        seen = _explained(step)
    # Inside a graph, `explain` takes those for a part of attention. The other contenders are charged for them.
    return Glue(seen.launches + len(masking), seen.bytes + sum(masking))


def compiled(model: Model) -> Glue:
    """The plans of its graphs, and what PyTorch runs between them."""
    from inductor_steps import Planner, at_its_best

    planner = Planner()
    step = training_step(model, lambda module: torch.compile(module, backend=planner, dynamic=False))
    with as_on_a_gpu(), at_its_best():
        step()
        planner.launched.clear()
        between = _explained(step)
    return Glue(between.launches + len(planner.launched), between.bytes + sum(planner.launched))


CONTENDERS = {EAGER: eager, COMPILED: compiled, FUSED: fused}


def column(contender: str, names: list[str]) -> list[Glue]:
    counted = []
    for name in names:
        counted.append(CONTENDERS[contender]((MODELS | DEEPER)[name]))
        print(f"{contender}, {name}: {counted[-1].launches} launches, {counted[-1].bytes:,} bytes", file=sys.stderr)
    return counted


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process, which no compiler has left anything in."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _heading(*cells: str) -> str:
    return f"{_line(*cells)}\n{_line('---', *['--:'] * (len(cells) - 1))}"


def summary(name: str, rows: list[Row]) -> str:
    """Counts are summed, and ratios are geometric means."""
    rivals = [contender for contender in rows[0] if contender != EAGER]
    return _line(
        name,
        *(f"{sum(row[contender].launches for row in rows):,}" for contender in rows[0]),
        f"{sum(row[EAGER].bytes for row in rows) / 1e6:.1f}",
        *(f"{geometric_mean(row[rival].bytes / row[EAGER].bytes for row in rows):.3f}" for rival in rivals),
    )


def print_glue(names: list[str]) -> None:
    if reason := missing():
        print(f"torch.compile is left out: {reason}", file=sys.stderr)
    rivals = [FUSED] if reason else [COMPILED, FUSED]
    columns = {contender: _apart(column, contender, names) for contender in (EAGER, *rivals)}
    rows = {name: {contender: glue[at] for contender, glue in columns.items()} for at, name in enumerate(names)}
    print(_heading("model", "launches: eager", *rivals, "eager's MB", f"bytes: {rivals[0]}", *rivals[1:]))
    totalled = [name for name in MODELS if name in rows]
    for name in totalled:
        print(summary(name, [rows[name]]))
    if len(totalled) > 1:
        print(summary("total, or geometric mean", [rows[name] for name in totalled]))
    for name in filter(rows.__contains__, DEEPER):
        print(summary(name, [rows[name]]))


def first_step(layers: int, checkpointed: bool) -> float:
    """The CPU seconds by which it exceeds a later one, with nothing cached on disk. No kernel is made."""
    with tempfile.TemporaryDirectory() as cache, topsc.backend("torch"):
        os.environ["TOPSC_CACHE_DIR"] = cache
        step, seconds = training_step(llama(layers, checkpointed), _fused), []
        for _ in range(2):
            start = time.process_time()
            step()
            seconds.append(time.process_time() - start)
    return seconds[0] - seconds[1]


def print_first_steps() -> None:
    print(_heading("Llama", *(f"{layers} layers, s" for layers in _DEPTHS), "ratio"))
    for name, checkpointed in {"plain": False, "checkpointed": True}.items():
        shallow, deep = (_apart(first_step, layers, checkpointed) for layers in _DEPTHS)
        print(_line(name, f"{shallow:.1f}", f"{deep:.1f}", f"{deep / shallow:.2f}"), flush=True)


def main(argv: list[str] | None = None) -> None:
    known = [*MODELS, *DEEPER]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument("--models", nargs="+", choices=known, default=known, metavar="NAME", help=", ".join(known))
    chosen.add_argument("--first-step", action="store_true", help="instead, time a first fused step at two depths")
    options = parser.parse_args(argv)
    try:
        print_first_steps() if options.first_step else print_glue(options.models)
    except ModuleNotFoundError as error:
        if error.name not in _LIBRARIES:
            raise
        parser.error(f"{error.name} is not installed: pip install -e '.[bench]'")
    installed = filter(importlib.util.find_spec, ("torch", "triton", *_LIBRARIES))
    print(f"\nWith {', '.join(f'{name} {metadata.version(name)}' for name in installed)}.")


if __name__ == "__main__":
    main()
