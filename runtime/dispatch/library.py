"""The `torch.library` ops that hold a program's launches, for whatever traces or dispatches PyTorch's ops.

`topsc::launch` gives new tensors and `topsc::launch_into` fills the caller's. Both take a description of the job, which
is all that another process needs to run it; its tensors; the values of its sizes; and its floats. Inputs that are
written in place are not among the tensors, and come last in `out`. A view there may be given as its base, with its
geometry after the sizes.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice, repeat
from typing import Any

import torch
from torch import Tensor

from topsc.codegen.lower.buffers import Buffer, address_name, stride_name
from topsc.runtime.dispatch import inlining
from topsc.runtime.host import private
from topsc.runtime.host.bounded import Bounded
from topsc.runtime.host.dtypes import TORCH_DTYPES
from topsc.runtime.host.lookup import CallCache
from topsc.runtime.host.tensors import in_memory
from topsc.runtime.launch.prepared import Floats, PreparedCall
from topsc.runtime.programs import destinations, recipes
from topsc.runtime.programs.programs import Job, Program, Tensors, is_layout

_ARGUMENTS = "str job, Tensor[] tensors, SymInt[] sizes, float[] floats"

ops = torch.library.Library("topsc", "FRAGMENT")
torch.library.define("topsc::launch", f"({_ARGUMENTS}) -> Tensor[]", lib=ops, tags=torch.Tag.pt2_compliant_tag)
torch.library.define(
    "topsc::launch_into", f"({_ARGUMENTS}, Tensor(a!)[] out) -> ()", lib=ops, tags=torch.Tag.pt2_compliant_tag
)


@dataclass(frozen=True)
class Description:
    """What stays the same from call to call of a traced job. `absent` lists the inputs that nothing reads.

    If any of `out` is given as its base, `ranks` has the rank of each such view, and None for the others.
    """

    program: Program
    backend: str | None
    device: str | None
    sizes: list[str]
    floats: list[str]
    absent: list[int]
    ranks: Sequence[int | None] = ()

    def job(self, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> tuple[Job, list[Any]]:
        device = tensors[0].device if tensors else torch.device(str(self.device))
        values = dict(zip(self.sizes, sizes, strict=True))
        return Job(self.program, values, (*self.floats,), self.backend, device), self.arranged(tensors)

    def arranged(self, tensors: Sequence[Tensor]) -> list[Any]:
        """The op's tensors, and then its `out`, as the job takes them."""
        first = len(tensors) - len(self.program.mutated)
        spread: list[Any] = [*tensors[:first]]
        for place, tensor in [
            *zip(self.program.mutated, tensors[first:], strict=True),
            *zip(self.absent, repeat(None)),
        ]:
            spread.insert(place, tensor)
        return spread


_descriptions: Bounded[str, Description] = Bounded(4096)
_readies: CallCache[tuple[Callable[[Tensors, Floats], list[Tensor]], Description]] = CallCache(4096)


def describe(
    job: Job, inputs: Tensors, floats: Floats, ranks: Sequence[int | None] = ()
) -> tuple[str, list[Tensor], list[Any], list[float]]:
    """The arguments of the library's ops. Strides are left to be measured, since a compiler may choose others."""
    tensors = [tensor for tensor in inputs if tensor is not None]
    absent = [place for place, tensor in enumerate(inputs) if tensor is None]
    sizes = {name: value for name, value in job.values.items() if not is_layout(name)}
    for node in (job.program.graph.inputs[place] for place in absent):
        for name in (address_name(node.name), *(stride_name(node.name, axis) for axis in range(len(node.shape)))):
            sizes[name] = job.values[name]
    rest: tuple[Any, ...] = (job.backend, None if tensors else str(job.device), [*sizes], [*job.floats], absent)
    rest += (ranks,) if ranks else ()
    text = json.dumps([job.program.graph.name, job.program.recipe, *rest], separators=(",", ":"))
    _descriptions.keep(text, Description(job.program, *rest))
    return text, tensors, [*sizes.values()], [*floats]


def described(text: str) -> Description:
    if (description := _descriptions.get(text)) is None:
        _, recipe, *rest = json.loads(text)
        description = _descriptions.keep(text, Description(recipes.follow(recipe), *rest))
    return description


def call(job: Job, tensors: Tensors, floats: Floats) -> list[Tensor]:
    """Runs a job whose results alias nothing, through the dispatcher."""
    count = len(job.program.graph.inputs)
    if not job.program.graph.outputs:
        return []
    if not job.program.writes:
        return torch.ops.topsc.launch.default(*describe(job, tensors, floats))
    mutated = dict.fromkeys(job.program.mutated)
    out = [*tensors[count:], *(tensors[place] for place in mutated)]
    read = [tensor for place, tensor in enumerate(tensors[:count]) if place not in mutated]
    bases, ranks, geometry = _as_bases(out)
    text, read, sizes, numbers = describe(job, read, floats, ranks)
    torch.ops.topsc.launch_into.default(text, read, sizes + geometry, numbers, bases)
    return out


def _as_bases(out: Sequence[Tensor]) -> tuple[list[Tensor], list[int | None], list[Any]]:
    """Each view that a graph made as its base, with its rank; and the shape, strides and relative offset of each.

    PyTorch 2.14 would make the view again at a wrong place, if its offset is symbolic or its base has one too.
    """
    bases, geometry, ranks = [*out], [], list[int | None]()
    for place, tensor in enumerate(out):
        base = private.base_in_graph(tensor)
        ranks.append(None if base is None or base.dtype != tensor.dtype else tensor.dim())
        if base is not None and ranks[-1] is not None:
            offset = private.specialised(tensor.storage_offset() - base.storage_offset())
            bases[place] = base
            geometry += [*tensor.shape, *tensor.stride(), offset]
    return bases, ranks if geometry else [], geometry


def _launch(
    text: str, tensors: list[Tensor], sizes: list[int], floats: list[float], out: Sequence[Tensor] = ()
) -> list[Tensor]:
    """A compiler may have dropped the `clone` that kept an input apart from what is written, so it is made again."""
    try:
        return _run(text, tensors, sizes, floats, out)
    except destinations.OverlapError as error:
        if error.reader is None:
            raise
        return _launch(text, [x.clone() if x is error.reader else x for x in tensors], sizes, floats, out)


def _run(
    text: str, tensors: list[Tensor], sizes: list[int], floats: list[float], out: Sequence[Tensor]
) -> list[Tensor]:
    given: list[Any] = [*tensors, *out]
    key = (text, private.is_deterministic(), private.active_driver(), *sizes)
    if (found := _readies.find(key, given)) is not None:
        return found[0](found[1].arranged(given), floats)
    description = described(text)
    job, given = description.job(given, sizes)
    name = job.program.graph.name
    stored = in_memory(name, job.program.given, given)
    job.check(stored)
    job = job.measured(stored)
    run = destinations.prepare(job, stored)
    if stored is given:
        _readies.keep(key, [*tensors, *out], (run, description))
    return run(stored, floats)


def _launch_into(text: str, tensors: list[Tensor], sizes: list[int], floats: list[float], out: list[Tensor]) -> None:
    sizes, out = as_views(described(text), sizes, out)
    _launch(text, tensors, sizes, floats, out)


def as_views(description: Description, sizes: list[Any], out: Sequence[Tensor]) -> tuple[list[Any], list[Tensor]]:
    """Undoes `_as_bases`."""
    out, rest = [*out], iter(sizes[len(description.sizes) :])
    for place, rank in enumerate(description.ranks):
        if rank is not None:
            shape, strides = [*islice(rest, rank)], [*islice(rest, rank)]
            out[place] = out[place].as_strided(shape, strides, out[place].storage_offset() + next(rest))
    return sizes[: len(description.sizes)], out


def _functionalised(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """The op stays whole, unless the graph is to run without topsc. The interpreter never does."""
    text, tensors, sizes, floats, *out = args
    if not private.wants_kernels() or (description := described(text)).backend == "interpret":
        if out:
            private.read_before_writing(op)
        return mode.__torch_dispatch__(op, types, args, kwargs)
    with mode:
        sizes, written = as_views(description, sizes, out[0] if out else ())
        job, given = description.job([*tensors, *written], sizes)
        count = len(job.program.graph.inputs)
        results = given[count:] if out else empty_results(job.measured(given), given)
        inlining.write_out(job, given[:count], floats, results)
    return None if out else results


def _fake_launch(text: str, tensors: list[Tensor], sizes: list[Any], floats: list[float]) -> list[Tensor]:
    job, given = described(text).job(tensors, sizes)
    return empty_results(job.measured(given), given)


def empty_results(job: Job, given: Tensors) -> list[Tensor]:
    """A new tensor for each result of a measured job that gives no view."""
    hinted = replace(job, values={name: private.hint(value) for name, value in job.values.items()})
    plan = job.program.plan(hinted.values, None)
    if all(type(value) is int for value in job.values.values()):
        return PreparedCall(plan, hinted.values, job.device)(given, ())[: len(job.program.results)]
    results = []
    for buffer in plan.results[: len(job.program.results)]:
        assert isinstance(buffer, Buffer)
        strides = [stride.evaluate(hinted.values) for stride in buffer.strides]
        order = sorted(
            range(len(strides)), key=lambda axis: (-strides[axis], buffer.shape[axis].evaluate(hinted.values) == 1)
        )
        shape = [size.evaluate(job.values) for size in buffer.shape]
        results.append(torch.empty_permuted(shape, order, dtype=TORCH_DTYPES[buffer.dtype], device=job.device))
    return results


ops.impl("launch", _launch, "CompositeExplicitAutograd")
ops.impl("launch_into", _launch_into, "CompositeExplicitAutograd")
torch.library.register_fake("topsc::launch", _fake_launch, lib=ops)
torch.library.register_fake("topsc::launch_into", lambda *arguments: None, lib=ops)
if private.FunctionalMode:
    for _name in ("topsc::launch", "topsc::launch_into"):
        torch.library.register_torch_dispatch(_name, private.FunctionalMode, _functionalised, lib=ops)
