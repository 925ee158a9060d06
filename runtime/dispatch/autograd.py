"""Eager autograd. A backward graph is a program like any other, so higher derivatives come the same way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from topsc.dsl.transforms.keeping import Fates
from topsc.runtime.dispatch import transforms
from topsc.runtime.host import private
from topsc.runtime.host.lookup import CallCache
from topsc.runtime.host.tensors import in_memory, is_plain
from topsc.runtime.launch.prepared import Floats, PreparedCall
from topsc.runtime.programs import destinations
from topsc.runtime.programs.derivatives import Stage, differentiate
from topsc.runtime.programs.programs import Job, Tensors

Prepared = Callable[[Tensors, Floats], Sequence[Tensor]]

_LAYOUTS = 16


def prepare(job: Job, tensors: Tensors, fates: Fates | None = None) -> Prepared:
    """What runs the job on any tensors with the fingerprints of these."""
    job = job.measured(tensors)
    wanted = tuple([tensor is not None and tensor.requires_grad for tensor in tensors])
    if torch.is_grad_enabled() and any(wanted):
        return Differentiable(job, tensors, wanted, fates)
    return destinations.prepare(job, tensors)


class Differentiable:
    def __init__(self, job: Job, tensors: Tensors, wanted: tuple[bool, ...], fates: Fates | None) -> None:
        self.job, self.count = job, len(job.program.graph.outputs)
        self.derivation = differentiate(job, wanted, fates=fates)
        handouts = self.derivation.handouts
        self.stored = destinations.prepare(job.of(handouts.stored), tensors)
        self.prepared = handouts.around(self.stored, job.values)
        self.apply = _named_apply(job.program.graph.name)
        self.backward: CallCache[tuple[Stage, Prepared, list[int]]] = CallCache(_LAYOUTS)

    def __call__(self, tensors: Tensors, floats: Floats) -> Sequence[Tensor]:
        return self.apply(self, floats, *tensors)[: self.count]

    def gradients(self, ctx: Any, held: Sequence[Any], floats: Floats) -> list[Tensor | None]:
        """Each input's gradient, given the saved tensors and then the cotangents."""
        key = found = None
        if private.is_plain_eager():
            key = (torch.is_grad_enabled(), private.is_deterministic(), *[t is None for t in held])
            try:
                found = self.backward.find(key, [t for t in held if t is not None])
            except RuntimeError:
                key = None
        stage, run, overlapping = found or self._prepare_backward(held, key)
        results = run(stage.gather(held), floats)
        if overlapping:
            ctx.overlapping = [results[index] for index in overlapping]  # autograd then copies them
        return stage.scatter(results)

    def _prepare_backward(self, held: Sequence[Any], key: Any) -> tuple[Stage, Prepared, list[int]]:
        present = tuple([cotangent is not None for cotangent in held[len(self.derivation.kept) :]])
        stage = self.derivation.backward(present, torch.is_grad_enabled())
        job, given = self.job.of(stage.program), stage.gather(held)
        if not is_plain(given):
            return stage, functools.partial(transforms.apply, job), []
        tensors = in_memory(stage.program.graph.name, stage.program.given, given)
        job.check(tensors)
        run = prepare(job, tensors)
        prepared = run.stored if isinstance(run, Differentiable) else run
        assert isinstance(prepared, PreparedCall)
        prepared.hand_on_gradients()
        if tensors is not given:
            return stage, lambda _, floats: run(tensors, floats), prepared.overlapping
        if key is not None:
            self.backward.keep(key, [t for t in held if t is not None], (stage, run, prepared.overlapping))
        return stage, run, prepared.overlapping


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Differentiable, floats: Floats, *tensors: Any) -> tuple[Tensor, ...]:
        results = op.prepared(tensors, floats)
        derivation = op.derivation
        ctx.op, ctx.floats = op, floats
        ctx.set_materialize_grads(False)
        if derivation.kept:
            known = [*tensors, *results]
            kept = [known[place] for place in derivation.kept]
            ctx.save_for_backward(*[t.clone() if t.is_inference() else t for t in kept])  # autograd refuses those
        if derivation.inert:
            ctx.mark_non_differentiable(*[results[index] for index in derivation.inert])
        return tuple(results[: derivation.count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors if ctx.op.derivation.kept else ()  # with nothing saved, it can run again
        return None, None, *ctx.op.gradients(ctx, saved + cotangents, ctx.floats)


@functools.lru_cache(maxsize=1024)
def _named_apply(name: str) -> Callable[..., Any]:
    """A subclass for each op puts its name in `grad_fn`, in autograd's errors and in the profiler."""
    return private.quick_apply(type(name, (Fused,), {}))
