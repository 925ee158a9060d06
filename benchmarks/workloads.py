"""The cases as the benchmark takes them: at full, small and decode sizes, and over a run of sizes."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from cases import CASES, Case, op_of, with_gradients
from common_ops import COMMON
from irregular_ops import IRREGULAR
from liger_peers import liger_peer

import topsc
from topsc.bench.workload import Workload

DTYPE = torch.bfloat16
SIZES = 200
ALL = CASES | COMMON | IRREGULAR

DECODE = {
    "concat2": (1, 3072, 1024),
    "concat_nested": (1, 512),
    "split_sizes": (1, 4096, 4352, 64),
    "stack_last": (1, 2048),
    "swiglu": (1, 1, 14336),
    "rope": (1, 1, 32, 8, 128),
    "add_rms_norm": (1, 1, 5120),
    "qkv_norm_rope": (1, 1, 32, 8, 128),
    "rope_partial": (1, 1, 16, 256, 32),
    "rope_positions": (1, 32, 128),
    "glu_interleaved": (1, 2880),
    "adaln": (1, 1, 1152),
    "mla_keys": (1, 128, 1, 128, 64),
    "kv_append": (1, 8, 2047, 1, 128, 4),
    "lstm_cell": (1, 1024),
    "concat_many": (1, 512, 16),
    "regroup": (1, 300, 16),
    **{
        name: (1, *COMMON[name].full[1:])
        for name in ("gelu_erf", "rms_4096", "layer_768", "layer_5120", "softmax_131072", "cross_entropy", "embedding")
    },
    "static_append": (1, 8, 8192, 1, 128),
    **{
        name: (1, *IRREGULAR[name].full[1:])
        for name in ("paged_append", "add_norm_in_place", "norm_block_fp8", "route", "combine")
    },
}
"""The sizes for one token or one request, of the cases that can be called on one."""


def arguments(case: Case, sizes: tuple[int, ...], device: Any) -> list[Any]:
    made = case.arguments(sizes, DTYPE, device)
    if case.name == "rope":  # the halves of a real table are equal, and Liger reads only the first
        made |= {name: made[name].chunk(2, -1)[0].repeat(1, 2) for name in ("cos", "sin")}
    return list(made.values())


def op_for(name: str) -> topsc.Op:
    return op_of(ALL[name].op or name)


def _with_its_own_mask(*given: Any) -> Any:
    """No PyTorch code draws topsc's random bits, so the right answer is the torch backend's."""
    with topsc.backend("torch"):
        return op_for("dropout_add_norm")(*given)


def workload(name: str, sizes: tuple[int, ...], on_gpu: bool = False) -> Workload:
    case = ALL[name]
    floor = case.floors(sizes, DTYPE)
    allowed = int(floor[0] * case.traffic[0]), int(floor[1] * case.traffic[1])
    peers = {"Liger": peer} if on_gpu and (peer := liger_peer(case.op or name)) else {}
    exact = _with_its_own_mask if name == "dropout_add_norm" else None
    return Workload(name, op_for(name), partial(arguments, case, sizes), case.reference, peers, exact, floor, allowed)


def changing_calls(name: str, count: int = SIZES) -> Iterator[list[Any]]:
    """Calls on meta tensors that differ in the first size: half count from 1, and half are larger, at random."""
    case, half = ALL[name], count // 2
    larger = random.Random(0).sample(range(half + 1, max(4 * case.full[0], 2 * count)), count - half)
    for first in [*range(1, half + 1), *larger]:
        made = case.build(lambda *shape: torch.empty(shape, dtype=DTYPE, device="meta"), first, *case.full[1:])
        yield list(with_gradients(made, case.constants).values())
