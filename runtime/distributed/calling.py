"""Calls an op on DTensors: places the arguments, runs this rank's program on their shards, and wraps the results."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from topsc.dsl.check.binding import label
from topsc.dsl.ir.graph import Node
from topsc.dsl.transforms.sharding import Spread
from topsc.grammar.errors import ShapeError
from topsc.runtime.call.operators import Bound, Operator, new_seed, packer
from topsc.runtime.dispatch import autograd, transforms
from topsc.runtime.distributed.borders import Border, Unwrap, Wrap
from topsc.runtime.distributed.placements import distribute
from topsc.runtime.host import private
from topsc.runtime.host.bounded import Bounded
from topsc.runtime.host.lookup import CallCache
from topsc.runtime.host.tensors import in_memory, is_plain
from topsc.runtime.programs import destinations
from topsc.runtime.programs.programs import Job

_LAYOUTS = 16

_calls: Bounded[Hashable, _Call] = Bounded(1024)


def call(operator: Operator, given: dict[str, Any], out: list[Any] | None) -> Any:
    key, tensors, floats = operator.read(**given)
    every: list[Any] = [*tensors, *(out or ())]
    if not (private.is_plain_eager() and all(isinstance(t, DTensor) for t in every)):
        return _Call(operator, given, out)(tensors, out)
    placed = [(t.shape, t.dtype, t.device, t.requires_grad, t.device_mesh, t.placements) for t in every]
    key = (operator, key, torch.get_default_dtype(), out is None, *map(float.hex, floats), *placed)
    return (_calls.get(key) or _calls.keep(key, _Call(operator, given, out)))(tensors, out)


class _Call:
    """A checked call, and this rank's share of it. It serves any tensors that are shaped and placed as its own were."""

    def __init__(self, operator: Operator, given: dict[str, Any], out: list[Any] | None) -> None:
        self.name, bound = operator.spec.name, operator.bind(given)
        self.mesh = mesh = _mesh(self.name, bound, out or [])
        self.order, self.floats = bound.order, bound.floats
        # Shards are laid out for exact sizes, so under `torch.compile` each size becomes a guard.
        whole = replace(bound.job, values={size: int(value) for size, value in bound.job.values.items()})
        if out is not None:
            destinations.check(self.name, whole, bound.tensors, out)
        inputs = [None if place is None else bound.tensors[place] for place in bound.order]
        destinations.check_mutable(self.name, whole, inputs)  # type: ignore[arg-type]
        found = distribute(
            whole.program,
            whole.values,
            [tuple(_axis(tensor, dim) for tensor in inputs) for dim in range(mesh.ndim)],
            [source.parameter for source in bound.instance.sources],
            mesh.shape,
            mesh.get_coordinate() or (),
        )
        self.job, self.shares_random = replace(whole, program=found.program, values=found.values), found.shares_random
        self.pack = packer(self.name, bound.instance, whole)
        self.prepared: CallCache[autograd.Prepared] = CallCache(_LAYOUTS)
        split = tuple(any(axis is not None for axis in axes) for axes in found.inputs)

        def border(node: Node, *spreads: Spread | None) -> Border:
            shape = torch.Size([size.evaluate(whole.values) for size in node.shape])
            return Border(mesh, split, tuple(map(_placement, spreads)), shape)

        self.inputs = list(map(border, whole.program.graph.inputs, *found.inputs))
        self.outputs = list(map(border, [output.node for output in whole.program.graph.outputs], *found.outputs))
        self.mutated = whole.program.mutated
        for place, new in zip(self.mutated, self.outputs[len(whole.program.results) :], strict=True):
            tensor = inputs[place]
            if (
                out is not None
                or not isinstance(tensor, DTensor)
                or not tensor.placements == new.placements == self.inputs[place].placements
            ):
                raise ShapeError(
                    f"{self.name}: {whole.program.given[place]} is written in place, so it must be a DTensor "
                    f"that each rank can update alone, in a call with no out=; its new value is {new.placements}"
                )

    def __call__(self, tensors: Sequence[Tensor], out: list[Any] | None) -> Any:
        whole = [t if isinstance(t, DTensor) else DTensor.from_local(t, self.mesh) for t in tensors]
        inputs = [None if place is None else whole[place] for place in self.order]
        shards = [
            self._seed() if tensor is None else Unwrap.apply(tensor, border)
            for tensor, border in zip(inputs, self.inputs, strict=True)
        ]
        if out is not None and [t.placements for t in out] == [border.placements for border in self.outputs]:
            self._run(self.job.of(self.job.program.writing()), [*shards, *(t.to_local() for t in out)])
            torch.autograd.graph.increment_version(out)
            return self.pack(out, self.floats)
        made, kept = self._run(self.job, shards)
        torch.autograd.graph.increment_version([tensors[self.order[place] or 0] for place in self.mutated])
        results = Wrap.apply(self.outputs, inputs, kept, *made)
        if out is not None:
            results = [_copied(self.name, result, tensor) for result, tensor in zip(results, out, strict=True)]
        return self.pack(results, self.floats)

    def _seed(self) -> Tensor:
        """Ranks that must draw the same numbers take the first one's seed, whatever their own generators' states."""
        drawn = new_seed(self.job.device)
        if not any(self.shares_random):
            return drawn
        is_first = not any(itertools.compress(self.mesh.get_coordinate() or (), self.shares_random))
        terms = [Partial() if shares else Replicate() for shares in self.shares_random]
        return private.arrived(DTensor.from_local(drawn * is_first, self.mesh, terms).full_tensor())

    def _run(self, job: Job, tensors: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[int]]:
        """The results, and the places of the tensors that are kept for backward."""
        if not is_plain(tensors):
            return transforms.apply(job, tensors, self.floats), ()
        key = (job.program, private.surroundings())
        stored: Sequence[Tensor] = tensors
        if (run := self.prepared.find(key, tensors)) is None:
            stored, count = in_memory(self.name, job.program.given, tensors), len(self.inputs)
            job.check(stored)  # `DTensor.from_local` takes shards of any size on trust
            if job.program.writes:
                destinations.check(self.name, job, stored[:count], stored[count:])
                run = destinations.Writer(self.name, job.measured(stored), stored)
            else:
                run = autograd.prepare(job, stored)
            if stored is tensors:
                self.prepared.keep(key, tensors, run)
        return run(stored, self.floats), run.derivation.kept if isinstance(run, autograd.Differentiable) else ()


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


def _axis(tensor: Tensor | None, dim: int) -> int | None:
    """A subclass of `Shard` lays its shards out in another way, so it is redistributed as any other placement is."""
    if isinstance(tensor, DTensor) and type(placement := tensor.placements[dim]) is Shard:
        return placement.dim % tensor.ndim
    return None


def _placement(spread: Spread | None) -> Placement:
    return Shard(spread) if isinstance(spread, int) else Partial() if spread == "partial" else Replicate()


def _copied(op: str, result: DTensor, out: Any) -> Tensor:
    if any(placement.is_partial() for placement in out.placements):
        raise ShapeError(f"{op}: out is {out.placements}, but the result is {result.placements}")
    return out.copy_(result.redistribute(placements=out.placements))
