"""The ops that write in place, quantise, scan or have ragged rows. No reference waits for the device."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from cases import Case
from torch import Tensor

IRREGULAR: dict[str, Case] = {}

Maker = Callable[..., Tensor]


def _case(
    build: Callable[..., dict[str, Any]],
    forward: Callable[[SimpleNamespace], float],
    backward: Callable[[SimpleNamespace], float] = lambda n: 0,
    trained: str = "",
    traffic: tuple[float, float] = (1.05, 1.05),
    **fields: Any,
) -> Callable[[Any], Any]:
    """`forward` and `backward` give the floors, and `trained` names the arguments that need a gradient."""

    def register(reference: Any) -> Any:
        name = reference.__name__
        constants = frozenset(reference.__annotations__) - set(trained.split())
        floors = {"forward_floor": forward, "backward_floor": backward, "traffic": traffic}
        IRREGULAR[name] = Case(name, reference, build, constants=constants, **floors, **fields)
        return reference

    return register


def _distinct(t: Maker, count: int, end: int) -> Tensor:
    return torch.randperm(end, device=t(0).device)[:count]


def _below(t: Maker, end: int, *shape: int) -> Tensor:
    return torch.randint(end, shape, device=t(0).device)


def _offsets(t: Maker, rows: int, segments: int) -> Tensor:
    """Uneven segments, the first of them empty."""
    return F.pad(F.pad(_below(t, rows, segments - 2).sort().values, (2, 0)), (0, 1), value=rows)


def _weights(t: Maker, rows: int, width: int, layers: int) -> list[Tensor]:
    return [t(*shape) for _ in range(layers) for shape in ((width,), (3 * rows, width), (rows, width))]


def _untied(t: Maker, rows: int, count: int) -> Tensor:
    """No two of a row are equal, since PyTorch's `topk` may take either."""
    drawn = t(rows, count)
    return (drawn.argsort(stable=True) / 32 - 4).to(drawn.dtype)


def _rms(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def _segments(offsets: Tensor, rows: int) -> Tensor:
    return torch.searchsorted(offsets, torch.arange(rows, device=offsets.device), right=True) - 1


def _joined_places(a_offsets: Tensor, m: int, b_offsets: Tensor, n: int) -> tuple[Tensor, Tensor]:
    rows = torch.arange(max(m, n), device=a_offsets.device)
    return rows[:m] + b_offsets[_segments(a_offsets, m)], rows[:n] + a_offsets[_segments(b_offsets, n) + 1]


@_case(
    lambda t, n, hq, hk, d, size: dict(
        x=t(n, (hq + 2 * hk) * d),
        table=t(size, d),
        positions=_below(t, size, n),
        slots=_distinct(t, n, size),
        keys=t(size, hk, d),
        values=t(size, hk, d),
    ),
    lambda n: n.x * (2 + 1 / 48),
    small=(5, 3, 2, 6, 40),
    medium=(40, 32, 8, 128, 100),
    full=(4096, 32, 8, 128, 131072),
)
def paged_append(x: Tensor, table: Tensor, positions: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    heads, hk = x.unflatten(1, (-1, keys.shape[2])), keys.shape[1]
    q, k, v = heads.split([heads.shape[1] - 2 * hk, hk, hk], 1)
    c, s = table[positions][:, None].chunk(2, -1)
    q, k = (torch.cat([lo * c - hi * s, hi * c + lo * s], -1) for lo, hi in (q.chunk(2, -1), k.chunk(2, -1)))
    keys.index_copy_(0, slots, k)
    values.index_copy_(0, slots, v)
    return q


@_case(
    lambda t, b, h, size, s, d: dict(cache=t(b, h, size, d), new=t(b, h, s, d), positions=_distinct(t, s, size)),
    lambda n: 2 * n.new,
    small=(2, 3, 20, 3, 6),
    medium=(2, 8, 64, 24, 128),
    full=(16, 8, 8192, 512, 128),
)
def static_append(cache: Tensor, new: Tensor, positions: Tensor) -> None:
    cache.index_copy_(2, positions, new)


@_case(
    lambda t, n, d: dict(x=t(n, d), residual=t(n, d), w=t(d)),
    lambda n: 4 * n.x,
    small=(7, 13),
    medium=(40, 5120),
    full=(8192, 5120),
)
def add_norm_in_place(x: Tensor, residual: Tensor, w: Tensor) -> None:
    torch.mul(_rms(residual.add_(x)), w, out=x)


@_case(
    lambda t, *sizes: dict(
        ps=_weights(t, *sizes),
        gs=_weights(t, *sizes),
        ms=_weights(t, *sizes),
        vs=[v.abs() for v in _weights(t, *sizes)],
        lr=0.1,
        decay=0.01,
        c1=0.5,
        c2=0.25,
    ),
    lambda n: 7 * n.ps,
    small=(2, 3, 7),
    medium=(2, 1024, 7),
    full=(1024, 1024, 90),
)
def adamw(
    ps: list[Tensor],
    gs: list[Tensor],
    ms: list[Tensor],
    vs: list[Tensor],
    lr: float,
    decay: float,
    c1: float,
    c2: float,
) -> None:
    """With the ops over lists that `torch.optim` uses by default. Tracing `_foreach_lerp_` would need a GPU."""
    torch._foreach_mul_(ps, 1 - lr * decay)
    torch._foreach_mul_(ms, 0.9)
    torch._foreach_add_(ms, gs, alpha=0.1)
    torch._foreach_mul_(vs, 0.999)
    torch._foreach_addcmul_(vs, gs, gs, 0.001)
    scales = torch._foreach_sqrt(vs)
    torch._foreach_div_(scales, c2**0.5)
    torch._foreach_add_(scales, 1e-8)
    torch._foreach_addcdiv_(ps, ms, scales, -lr / c1)


@_case(
    lambda t, *sizes: dict(gs=_weights(t, *sizes), limit=1.0),
    lambda n: 2 * n.gs,
    traffic=(1.55, 1),
    small=(2, 3, 7),
    medium=(2, 1024, 7),
    full=(1024, 1024, 90),
    launches=(3, 0),
)
def clip(gs: list[Tensor], limit: float) -> Tensor:
    norm = torch.stack(torch._foreach_norm(gs)).norm()
    torch._foreach_mul_(gs, (limit / (norm + 1e-6)).clamp(max=1))
    return norm


@_case(
    lambda t, b, c, e, h: dict(
        a=t(b, c, h, h), b=t(b, e, h, h), w=t(c + e), bias=t(c + e), means=t(c + e), variances=t(c + e).abs()
    ),
    lambda n: 2 * n.out,
    lambda n: 3 * n.out,
    "a b w bias",
    traffic=(1.55, 1.7),
    small=(3, 4, 2, 3),
    medium=(2, 14, 2, 56),
    full=(64, 224, 32, 56),
    launches=(3, 3),
)
def join_batch_norm(a: Tensor, b: Tensor, w: Tensor, bias: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    return F.batch_norm(torch.cat([a, b], 1), means, variances, w, bias, training=True).relu()


@_case(
    lambda t, n, v: dict(logits=t(n, v), target=_below(t, v, n)),
    lambda n: 2 * n.logits,
    small=(3, 41),
    medium=(3, 128256),
    full=(4096, 128256),
)
def loss_over_logits(logits: Tensor, target: Tensor) -> Tensor:
    logs = logits.log_softmax(-1)
    torch.exp(logs, out=logits)
    logits.scatter_add_(1, target[:, None], logits.new_full((len(target), 1), -1))
    return -logs.gather(1, target[:, None])[:, 0]


@_case(
    lambda t, n, k, g: dict(x=t(n, k * g), w=t(k * g), G=g),
    lambda n: n.x + n.out,
    small=(5, 3, 4),
    medium=(12, 56, 128),
    full=(8192, 56, 128),
)
def norm_block_fp8(x: Tensor, w: Tensor, G: int) -> tuple[Tensor, Tensor]:
    blocks = (_rms(x.float()) * w).unflatten(1, (-1, G))
    scale = (blocks.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    return (blocks / scale).flatten(1).to(torch.float8_e4m3fn), scale[..., 0]


@_case(
    lambda t, n, k: dict(words=(_below(t, 2**32, n, k) - 2**31).int(), scale=t(n)),
    lambda n: n.words + n.out,
    small=(5, 3),
    medium=(40, 512),
    full=(14336, 512),
)
def unpack_int4(words: Tensor, scale: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    return (((words[..., None] >> shifts) & 15).flatten(1) - 8) * scale[:, None]


@_case(
    lambda t, n, d: dict(x=t(n, d), step=0.125),
    lambda n: 2 * n.x,
    lambda n: 3 * n.x,
    "x",
    small=(5, 13),
    medium=(40, 4096),
    full=(8192, 4096),
)
def fake_quantise(x: Tensor, step: float) -> Tensor:
    levels = (x.detach() / step).round()
    clipped = levels.clamp(-8, 7)
    return clipped * step + (x - x.detach()).where(levels == clipped, 0)


@_case(
    lambda t, n, e, k: dict(logits=_untied(t, n, e), K=k),
    lambda n: n.logits + n.out,
    lambda n: 2 * n.logits + 1.2 * n.out,
    "logits",
    small=(5, 11, 3),
    medium=(160, 256, 8),
    full=(65536, 256, 8),
)
def route(logits: Tensor, K: int) -> tuple[Tensor, Tensor]:
    weights, experts = logits.softmax(-1).topk(K)
    return weights / weights.sum(-1, keepdim=True), experts


@_case(
    lambda t, n, k, d: dict(outputs=t(n * k, d), places=_distinct(t, n * k, n * k).view(n, k), weights=t(n, k)),
    lambda n: n.outputs + n.out,
    lambda n: 2 * n.outputs + n.out,
    "outputs weights",
    small=(5, 3, 7),
    medium=(12, 8, 2048),
    full=(8192, 8, 2048),
)
def combine(outputs: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return (outputs.index_select(0, places.flatten()).unflatten(0, places.shape) * weights[..., None]).sum(1)


@_case(
    lambda t, b, n, length, h: dict(a=t(b, n, length, h), rate=t(h)),
    lambda n: 2 * n.a,
    lambda n: 3 * n.a,
    "a rate",
    small=(2, 3, 5, 3),
    medium=(2, 16, 64, 64),
    full=(16, 512, 64, 64),
    launches=(1, 2),
)
def chunk_decay(a: Tensor, rate: Tensor) -> Tensor:
    return (-rate.exp() * F.softplus(a)).cumsum(2)


@_case(
    lambda t, m, n, b, d: dict(a=t(m, d), a_offsets=_offsets(t, m, b), b=t(n, d), b_offsets=_offsets(t, n, b)),
    lambda n: 2 * n.out,
    lambda n: 2 * n.out,
    "a b",
    small=(11, 6, 5, 7),
    medium=(300, 64, 20, 256),
    full=(500000, 65536, 1024, 256),
)
def join_sequences(a: Tensor, a_offsets: Tensor, b: Tensor, b_offsets: Tensor) -> Tensor:
    of_a, of_b = _joined_places(a_offsets, len(a), b_offsets, len(b))
    return a.new_empty(len(a) + len(b), a.shape[1]).index_copy_(0, of_a, a).index_copy_(0, of_b, b)


@_case(
    lambda t, m, n, b, d: dict(x=t(m + n, d), a_offsets=_offsets(t, m, b), b_offsets=_offsets(t, n, b), M=m),
    lambda n: 2 * n.x,
    lambda n: 3 * n.x,
    "x",
    small=(11, 6, 5, 7),
    medium=(300, 64, 20, 256),
    full=(500000, 65536, 1024, 256),
)
def part_sequences(x: Tensor, a_offsets: Tensor, b_offsets: Tensor, M: int) -> list[Tensor]:
    normed = _rms(x)
    return [normed.index_select(0, rows) for rows in _joined_places(a_offsets, M, b_offsets, len(x) - M)]


@_case(
    lambda t, n, b, d, length: dict(x=t(n, d), offsets=_offsets(t, n, b), L=length),
    lambda n: 2 * n.x,
    lambda n: 2 * n.x,
    "x",
    small=(17, 5, 7, 4),
    medium=(160, 10, 768, 16),
    full=(131072, 256, 768, 512),
)
def pad_sequences(x: Tensor, offsets: Tensor, L: int) -> Tensor:
    rows = offsets[:-1, None] + torch.arange(L, device=x.device)
    taken = x.index_select(0, rows.flatten().clamp(max=len(x) - 1)).unflatten(0, rows.shape)
    return taken.where((rows < offsets[1:, None])[..., None], 0)


@_case(
    lambda t, n, b, d: dict(x=t(n, d), offsets=_offsets(t, n, b)),
    lambda n: n.x + n.out,
    lambda n: n.x + n.out,
    "x",
    small=(17, 5, 7),
    medium=(160, 10, 768),
    full=(262144, 2048, 768),
)
def pool_sequences(x: Tensor, offsets: Tensor) -> Tensor:
    sums = x.new_zeros(len(offsets) - 1, x.shape[1]).index_add_(0, _segments(offsets, len(x)), x)
    return sums / offsets.diff().clamp(min=1)[:, None]
