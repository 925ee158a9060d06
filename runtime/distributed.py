"""Calls an op on DTensors: places the arguments, runs this rank's program on their shards, and wraps the results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from topsc.dsl.binding import label
from topsc.grammar.errors import ShapeError
from topsc.runtime import autograd, destinations, private, transforms
from topsc.runtime.borders import Border, Placements, Unwrap, Wrap
from topsc.runtime.bounded import Bounded
from topsc.runtime.lookup import Lookup
from topsc.runtime.operators import Bound, Operator, packer
from topsc.runtime.placements import Distribution, distribute
from topsc.runtime.programs import Job
from topsc.runtime.ready import Floats
from topsc.runtime.sharding import Spread
from topsc.runtime.tensors import in_memory, is_plain

_distributions: Bounded[tuple[Any, ...], Distribution] = Bounded(1024)
_prepared: Lookup[autograd.Prepared] = Lookup(1024)


def call(operator: Operator, given: dict[str, Any], out: list[Any] | None) -> Any:
    name, bound = operator.spec.name, operator.bind(given)
    mesh = _mesh(name, bound, out or [])
    # Shards are laid out for exact sizes, so under `torch.compile` each size becomes a guard.
    whole = replace(bound.job, values={size: int(value) for size, value in bound.job.values.items()})
    inputs = [t if isinstance(t, DTensor) else DTensor.from_local(t, mesh) for t in bound.inputs()]
    if out is not None:
        destinations.check(name, whole, inputs, out)
    found = _distribution(whole, bound, inputs, mesh)
    job, pack = replace(whole, program=found.program, values=found.values), packer(name, bound.instance, whole)

    split = tuple(any(axis is not None for axis in axes) for axes in found.inputs)
    shards = [
        _seed(tensor.to_local(), mesh, found.shares_random)
        if place is None
        else Unwrap.apply(tensor, Border(mesh, split, _placements(spreads), tensor.shape))
        for tensor, place, spreads in zip(inputs, bound.order, zip(*found.inputs, strict=True), strict=True)
    ]
    borders = [
        Border(mesh, split, _placements(spreads), torch.Size([n.evaluate(whole.values) for n in output.node.shape]))
        for output, spreads in zip(whole.program.graph.outputs, zip(*found.outputs, strict=True), strict=True)
    ]

    if out is not None and [t.placements for t in out] == [border.placements for border in borders]:
        _run(job.of(job.program.writing()), [*shards, *(t.to_local() for t in out)], bound.floats)
        torch.autograd.graph.increment_version(out)
        return pack(out, bound.floats)
    made, kept = _run(job, shards, bound.floats)
    results = Wrap.apply(borders, inputs, kept, *made)
    if out is not None:
        results = [_copied(name, result, tensor) for result, tensor in zip(results, out, strict=True)]
    return pack(results, bound.floats)


def _mesh(op: str, bound: Bound, out: list[Tensor]) -> DeviceMesh:
    """The one that all are on. As in PyTorch, a plain input of one element counts as replicated."""
    inputs = [
        (label(source.parameter or "", source.index), bound.tensors[place])
        for source, place in zip(bound.instance.sources, bound.order, strict=True)
        if place is not None
    ]
    named = [*inputs, *(("out", tensor) for tensor in out)]
    first, mesh = next((name, tensor.device_mesh) for name, tensor in named if isinstance(tensor, DTensor))
    for position, (name, tensor) in enumerate(named):
        if isinstance(tensor, DTensor):
            if tensor.device_mesh != mesh:
                raise ShapeError(f"{op}: {name} is on {tensor.device_mesh}, but {first} is on {mesh}")
        elif position >= len(inputs) or not (tensor.numel() == 1 or private.replicates_implicitly()):
            raise ShapeError(
                f"{op}: {first} is a DTensor, but {name} is a plain tensor\n"
                f"hint: if it is the same on all ranks, pass DTensor.from_local({name}, mesh)"
            )
    if mesh.get_coordinate() is None:
        raise ShapeError(f"{op}: {first} is on {mesh}, which this rank is no part of")
    return mesh


def _distribution(job: Job, bound: Bound, inputs: Sequence[DTensor], mesh: DeviceMesh) -> Distribution:
    given = tuple(tuple(_axis(t.placements[dim], t.ndim) for t in inputs) for dim in range(mesh.ndim))
    coordinate = tuple(mesh.get_coordinate() or ())
    key = (job.program, *job.values.items(), given, mesh.shape, coordinate)
    if (found := _distributions.get(key)) is None:
        parameters = [source.parameter for source in bound.instance.sources]
        found = _distributions.keep(key, distribute(job.program, job.values, given, parameters, mesh.shape, coordinate))
    return found


def _axis(placement: Placement, rank: int) -> int | None:
    """A subclass of `Shard` lays its shards out in another way, so it is redistributed as any other placement is."""
    return placement.dim % rank if type(placement) is Shard else None


def _placements(spreads: Iterable[Spread | None]) -> Placements:
    return tuple(Shard(s) if isinstance(s, int) else Partial() if s == "partial" else Replicate() for s in spreads)


def _seed(drawn: Tensor, mesh: DeviceMesh, shared: Sequence[bool]) -> Tensor:
    """Ranks that must draw the same numbers take the first one's seed, whatever the state of their own generators."""
    if not any(shared):
        return drawn
    is_first = not any(rank for rank, shares in zip(mesh.get_coordinate() or (), shared, strict=True) if shares)
    terms = [Partial() if shares else Replicate() for shares in shared]
    return DTensor.from_local(drawn * is_first, mesh, terms).full_tensor()


def _run(job: Job, tensors: list[Tensor], floats: Floats) -> tuple[Sequence[Tensor], Sequence[int]]:
    """The results, and the places of the tensors that are kept for backward."""
    if not is_plain(tensors):
        return transforms.apply(job, tensors, floats), ()
    key = (job.program, *job.values.items(), private.surroundings())
    stored: Sequence[Tensor] = tensors
    if (run := _prepared.find(key, tensors)) is None:
        name, count = job.program.graph.name, len(job.program.graph.inputs)
        stored = in_memory(name, job.program.given, tensors)
        job.check(stored)  # `DTensor.from_local` takes shards of any size on trust
        if job.program.writes:
            destinations.check(name, job, stored[:count], stored[count:])
            run = destinations.Writer(name, job.measured(stored), stored)
        else:
            run = autograd.prepare(job, stored)
        if stored is tensors:
            _prepared.keep(key, tensors, run)
    return run(stored, floats), run.derivation.kept if isinstance(run, autograd.Differentiable) else ()


def _copied(op: str, result: DTensor, out: Any) -> Tensor:
    if any(placement.is_partial() for placement in out.placements):
        raise ShapeError(f"{op}: out is {out.placements}, but the result is {result.placements}")
    return out.copy_(result.redistribute(placements=out.placements))
