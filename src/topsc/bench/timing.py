"""Times an op and its peers on a GPU: both passes at full size, and the forward pass at a decode step's size."""

from __future__ import annotations

import math
import statistics
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from topsc.api.ops import Op
from topsc.bench.device import ROUNDS, Stopwatch
from topsc.bench.values import Answer, cotangents_for
from topsc.bench.workload import COMPILED, EAGER, TOPSC, Contender, Record, Workload, gradients, tensors
from topsc.grammar.errors import TopsError
from topsc.runtime.host.backends import backend

_CACHES = 16  # a timed batch moves so many times the cache, so that what it leaves unwritten there hardly counts
_MOST_COPIES = 32
_MOST_TENSORS = 1024  # eager may launch for each, and a GPU's queue of launches is not endless
_DECODE_CALLS = 20
_WARM_UP = 2


class WrongValues(TopsError):
    """An op whose kernels do not give the right answer, and so is not timed."""


def time_passes(workload: Workload, gpu: Stopwatch) -> Record:
    """For each contender: its error, the device's `seconds` in each pass, and the `peak_bytes` of both together."""
    return _each_contender(workload, gpu, lambda function: _both_passes(function, workload, gpu))


def time_decode(workload: Workload, gpu: Stopwatch) -> Record:
    """For each contender: its error, and the seconds of a call in a run of them, `plain` and in a CUDA `graph`."""
    with torch.no_grad():
        return _each_contender(workload, gpu, lambda function: _decode(function, workload, gpu))


def warm_up(workload: Workload, gpu: Stopwatch) -> None:
    """Calls each contender that compiles."""
    contenders: list[Contender] = [workload.op, gpu.compile(workload.reference), *workload.peers.values()]
    for function in contenders:
        given = workload.arguments(gpu.device)
        with backend(gpu.backend):
            results = function(*given)
            gradients(results, given, cotangents_for(results) if torch.is_grad_enabled() else [])


def _each_contender(workload: Workload, gpu: Stopwatch, measure: Callable[[Contender], Record]) -> Record:
    """A peer whose values differ is timed all the same, and one that breaks is noted; topsc may do neither."""
    op = Op(workload.op.spec)  # one that was called before it was tuned would keep its launches
    answer = Answer(workload, gpu.device)
    with backend(gpu.backend):
        found = {TOPSC: {"error": checked_error(answer, op), **measure(op)}}
    peers = {EAGER: workload.reference, COMPILED: gpu.compile(workload.reference), **workload.peers}
    for name, function in peers.items():
        try:
            error = answer.error_of(function)
            found[name] = {"error": error if math.isfinite(error) else None, **measure(function)}
        except Exception as failure:
            found[name] = {"failure": described(failure), "traceback": traceback.format_exc()}
    return found


def checked_error(answer: Answer, op: Op) -> float:
    error = answer.error_of(op)
    if not error <= answer.tolerance:
        raise WrongValues(f"{answer.workload.name} is off by {error:.1e}, where {answer.tolerance:.0e} is allowed")
    return error


def described(failure: Exception) -> str:
    return f"{type(failure).__name__}: {next(iter(str(failure).strip().splitlines()), '')}"


def _both_passes(function: Contender, workload: Workload, gpu: Stopwatch) -> Record:
    seconds = pass_seconds(function, workload, gpu)
    given = workload.arguments(gpu.device)
    cotangents = cotangents_for(function(*given))
    peak = gpu.peak_bytes(lambda: gradients(function(*given), given, cotangents))
    return {"seconds": seconds, "peak_bytes": peak}


def pass_seconds(function: Contender, workload: Workload, gpu: Stopwatch) -> list[float]:
    """The median time of each pass, in batches over copies of the inputs, so that no call finds its own in the cache.

    Each backward pass has a forward pass of its own, since a peer may overwrite what it saved.
    """
    copies = [workload.arguments(gpu.device)]
    ends = tensors([copies[0], function(*copies[0])])
    count = min(_CACHES * gpu.cache_bytes / max(1, sum(t.nbytes for t in ends)), _MOST_TENSORS / max(1, len(ends)))
    del ends
    copies += [workload.arguments(gpu.device) for _ in range(max(1, min(math.ceil(count), _MOST_COPIES) - 1))]
    cotangents = [cotangents_for(function(*given)) for given in copies]
    results: list[Any] = []
    grads: list[Any] = []  # held, so that no call writes where the last one did, which is still in the cache

    def forward() -> None:
        results.extend(function(*given) for given in copies)

    def backward() -> None:
        grads.extend(map(gradients, results, copies, cotangents))

    passes = [forward, backward] if cotangents[0] else [forward]
    times: list[list[float]] = [[] for _ in passes]
    queueing: list[list[float]] = [[] for _ in passes]
    for _ in range(_WARM_UP + ROUNDS):
        for place, work in enumerate(passes):
            # The least, since a call that waits for the device counts the last spin too.
            seconds, queued = gpu.cold_seconds(work, min(queueing[place], default=0.0))
            queueing[place].append(queued)
            times[place].append(seconds / len(copies))
        results.clear()
        grads.clear()
    return [*(statistics.median(each[_WARM_UP:]) for each in times), 0.0][:2]


def _decode(function: Contender, workload: Workload, gpu: Stopwatch) -> Record:
    given: Sequence[Any] = workload.arguments(gpu.device)

    def calls() -> None:
        for _ in range(_DECODE_CALLS):
            function(*given)

    def median(work: Callable[[], Any]) -> float:
        return statistics.median([gpu.seconds(work) for _ in range(_WARM_UP + ROUNDS)][_WARM_UP:]) / _DECODE_CALLS

    plain = median(calls)
    return {"plain": plain, "graph": median(gpu.captured(calls))}
