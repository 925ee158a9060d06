"""Runs a job under a tracer, `torch.func` or forward-mode AD. Each derives a program and comes back here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from topsc.grammar.errors import ShapeError
from topsc.runtime.dispatch import library
from topsc.runtime.host import private
from topsc.runtime.launch.prepared import Floats
from topsc.runtime.programs import derivatives, destinations, recipes
from topsc.runtime.programs.aliasing import parted
from topsc.runtime.programs.derivatives import Derivation
from topsc.runtime.programs.programs import Job, Tensors


def apply(job: Job, tensors: Tensors, floats: Floats) -> list[Tensor]:
    transformed = private.in_transform() or private.in_forward_ad()
    if job.program.writes:
        if any(map(_is_transformed, tensors)):
            raise ShapeError(f"{job.program.graph.name}: out= does not work under torch.func or forward-mode AD")
        return library.call(job, tensors, floats)
    wanted = tuple([torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in tensors])
    if job.program.mutated:
        return _updating(job, tensors, floats, transformed or any(wanted))
    parts = parted(job.program)
    job = job.measured(tensors).of(parts.core)
    if not parts.core.graph.outputs:
        made: Sequence[Tensor] = ()
    elif transformed:
        made = Transformed.apply(_Call(job, floats), *tensors)
    elif any(wanted):
        made = library.call(job.of(derivatives.differentiate(job, wanted).forward), tensors, floats)
    else:
        made = library.call(job, tensors, floats)
    return parts.results(tensors, made, job.values)


def _updating(job: Job, tensors: Tensors, floats: Floats, is_derived: bool) -> list[Tensor]:
    """An op of the library that writes in place can have no gradient. So where one is wanted, new values are copied."""
    program = job.program
    if not is_derived and all(output.alias == "never" for output in program.results):
        results = library.empty_results(job.measured(tensors), tensors)
        return library.call(job.of(program.writing()), [*tensors, *results], floats)
    # Inductor would drop a `clone`, and keep for backward the very tensor that is then overwritten.
    apart = [tensor if place in program.mutated else tensor.detach() for place, tensor in enumerate(tensors)]
    copies = dict(zip(program.mutated, apply(job.of(program.copying()), apart, floats), strict=True))
    old = [copies.get(place, tensor) for place, tensor in enumerate(tensors)]
    made = apply(job.of(program.pure()), old, floats)
    with torch.no_grad():
        for place, new in zip(program.mutated, made[len(program.results) :], strict=True):
            tensors[place].copy_(new.detach())
    return made


def _is_transformed(tensor: Tensor) -> bool:
    return private.is_wrapped(tensor) or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


@dataclass(frozen=True)
class _Call:
    """One object, so that `torch.func` does not look inside."""

    job: Job
    floats: Floats


def _remember(ctx: Any, call: _Call, derivation: Derivation, inputs: Tensors, outputs: Sequence[Tensor]) -> None:
    ctx.call, ctx.derivation = call, derivation
    ctx.set_materialize_grads(False)
    known = [*inputs, *outputs]
    ctx.save_for_backward(*[known[place] for place in derivation.kept])


def _gradients(ctx: Any, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    stage = ctx.derivation.backward(tuple([cotangent is not None for cotangent in cotangents]), torch.is_grad_enabled())
    tensors = stage.gather([*ctx.saved_tensors, *cotangents])
    return stage.scatter(apply(ctx.call.job.of(stage.program), tensors, ctx.call.floats))


class Transformed(torch.autograd.Function):
    """It saves only inputs, since any level of a transform may be differentiated again."""

    @staticmethod
    def forward(call: _Call, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(library.call(call.job, tensors, call.floats))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        call, *tensors = inputs
        derivation = derivatives.differentiate(call.job, tuple(ctx.needs_input_grad[1:]), saving=False)
        _remember(ctx, call, derivation, tensors, output)
        ctx.save_for_forward(*tensors)
        ctx.mark_non_differentiable(*[result for result in output if not result.is_floating_point()])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, cotangents)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        job = ctx.call.job
        stage = derivatives.tangents(job.program, tuple([tangent is not None for tangent in tangents]))
        return tuple(
            stage.scatter(apply(job.of(stage.program), stage.gather([*ctx.saved_tensors, *tangents]), ctx.call.floats))
        )

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], call: _Call, *tensors: Any) -> tuple[Any, Any]:
        axes = in_dims[1:]
        program, count = derivatives.batched(call.job.program, tuple([axis is not None for axis in axes]))
        job = replace(call.job, program=program, values={**call.job.values, count: info.batch_size})
        leading = [
            tensor if axis is None else tensor.movedim(axis, 0) for tensor, axis in zip(tensors, axes, strict=True)
        ]
        results = apply(job, leading, call.floats)
        return tuple(results), (0,) * len(results)


def _setup_launch(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    text, given, sizes, floats = inputs
    job, tensors = library.described(text).job(given, sizes)
    job = job.measured(tensors)
    wanted = tuple([tensor is not None and tensor.requires_grad for tensor in tensors])
    derivation = derivatives.of_forward(job, wanted)
    _remember(ctx, _Call(job, floats), derivation, tensors, output)
    ctx.present = [tensor is not None for tensor in tensors]
    ctx.others = [None if numbers else [] for numbers in (sizes, floats)]  # PyTorch takes [] for a list of tensors
    ctx.mark_non_differentiable(*[output[index] for index in derivation.inert], *output[derivation.count :])


def _backward_of_launch(ctx: Any, cotangents: Sequence[Tensor | None]) -> tuple[Any, ...]:
    derivation = ctx.derivation
    gradients = _gradients(
        ctx, [None if index in derivation.inert else cotangents[index] for index in range(derivation.count)]
    )
    return None, [gradient for gradient, present in zip(gradients, ctx.present, strict=True) if present], *ctx.others


def _launch_into(text: str, tensors: list[Tensor], sizes: list[Any], floats: list[float], out: list[Tensor]) -> None:
    """An exported program may be asked for gradients that were not wanted while it was traced."""
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, *out))):
        with private.below_autograd():
            torch.ops.topsc.launch_into.default(text, tensors, sizes, floats, out)
        return
    description = library.described(text)
    sizes, out = library.as_views(description, sizes, out)
    job, given = description.job([*tensors, *out], sizes)
    job, count = job.of(recipes.follow(job.program.recipe[:-1])), len(job.program.graph.inputs)
    destinations.check_mutable(job.program.graph.name, job, given)
    for target, value in zip(given[count:], apply(job, given[:count], floats), strict=False):
        target.copy_(value)


if private.below_autograd:
    library.ops.impl("launch_into", _launch_into, "Autograd")
torch.library.register_autograd("topsc::launch", _backward_of_launch, setup_context=_setup_launch, lib=library.ops)
