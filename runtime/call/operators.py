"""Calls an op. The hot path is one look-up, from the arguments' fingerprints to launches that are ready to go."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from topsc.dsl.check.spec import Instance, Result, Spec
from topsc.dsl.semantics.settings import Settings
from topsc.dsl.symbolic import host_floats
from topsc.dsl.symbolic.facts import Relation
from topsc.dsl.transforms.keeping import Fates
from topsc.grammar.errors import ShapeError
from topsc.runtime.call import arguments, reading
from topsc.runtime.dispatch import autograd, subclasses, symbolic, transforms
from topsc.runtime.host import backends, private
from topsc.runtime.host.dtypes import DTYPES, TORCH_DTYPES
from topsc.runtime.host.lookup import CallCache
from topsc.runtime.host.tensors import in_memory, is_plain
from topsc.runtime.launch.prepared import Floats
from topsc.runtime.programs import destinations, recipes
from topsc.runtime.programs.programs import Job

Entry = Callable[[list[Tensor], Floats], Any]
"""Runs a call, given its tensors in the order of the parameters and then those of `out`."""
Accepts = Callable[[Floats], bool]

_CALLS = 256
_BRANCHES = 8  # entries under one key, which differ in the floats or the default dtype that they accept


@dataclass(frozen=True)
class Bound:
    """A checked call. `order` gives each graph input's place in `tensors`, or None for the random seed."""

    instance: Instance
    job: Job
    tensors: list[Tensor]
    order: list[int | None]
    floats: list[float]

    def inputs(self) -> list[Tensor]:
        return _arrange(self.order, self.tensors, self.job.device)


class Operator:
    fates: Fates | None = None
    """For a region of a captured graph: what becomes of its tensors before backward."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._name = spec.name  # in errors
        self._family = recipes.family(spec)
        self._token = self._family.token
        self._takes_out = all(parameter.name != "out" for parameter in spec.parameters)
        self.read = reading.reader(spec, self._takes_out)
        self._entries: CallCache[tuple[tuple[Accepts | None, Entry], ...]] = CallCache(_CALLS)
        self._family.operator = self._family.operator or self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            from topsc.runtime.dispatch.dynamo import call_in_graph

            return call_in_graph(self._token, backends.choice.name or backends.borrowed, args, kwargs)
        key = None
        if private.is_plain_eager():
            try:
                key, tensors, floats = self.read(*args, **kwargs)
                entries = self._entries.find(key, tensors)
            except (AttributeError, TypeError, IndexError, RuntimeError, OverflowError):
                key = entries = None  # the checks below say what is wrong
            for accepts, entry in entries or ():
                if accepts is None or accepts(floats):
                    return entry(tensors, floats)
        return self.call_checked(args, kwargs, key)

    def call_checked(self, args: Sequence[Any], kwargs: Mapping[str, Any], key: Hashable = None) -> Any:
        """The whole way, with every check. If there is a `key`, later calls that have it skip them."""
        name, kwargs = self._name, dict(kwargs)
        out = kwargs.pop("out", None) if self._takes_out else None
        given = arguments.named(self.spec, args, kwargs)
        into = [] if out is None else arguments.flat_out(name, out)
        if handler := subclasses.handler_for([*_tensors(given).values(), *into]):
            return handler(self, given, None if out is None else into)
        bound = self.bind(given)
        job, count = bound.job, len(bound.order)
        tensors = [*bound.inputs(), *into]
        destinations.check_mutable(name, job, tensors)
        if out is not None:
            destinations.check(name, job, tensors[:count], into)
            job = job.of(job.program.writing())
        pack = packer(name, bound.instance, job)
        if not is_plain(tensors):
            return pack(transforms.apply(job, tensors, bound.floats), bound.floats)
        if torch.jit.is_tracing():
            raise NotImplementedError(f"{name}: torch.jit.trace cannot record a topsc op; use torch.export")
        stored = in_memory(name, job.program.given, tensors)
        run: autograd.Prepared
        if into:
            run = destinations.Writer(name, job.measured(stored), stored)
        else:
            run = autograd.prepare(job, stored, self.fates)
        if key is not None and stored is tensors:
            entry = _entry(run, pack, bound.order, len(bound.tensors), job.device)
            read = [*bound.tensors, *into]
            others = self._entries.find(key, read) or ()
            self._entries.keep(key, read, ((_accepts(bound), entry), *others)[:_BRANCHES])
        return pack(run(stored, bound.floats), bound.floats)

    def bind(self, given: Mapping[str, Any]) -> Bound:
        """Checks the shapes of arguments that have been through `arguments.named`."""
        device = arguments.common_device(self.spec.name, given) or _default_device()
        plain = arguments.plain(self.spec, given, private.hint)
        settings = Settings(DTYPES[torch.get_default_dtype()])
        call = self.spec.under(settings).bind(plain)
        instance, tensors = call.instance, _tensors(given)
        places = {source: place for place, source in enumerate(tensors)}
        order = [None if s.parameter is None else places[s.parameter, s.index] for s in instance.sources]
        floats = {
            p.name: given[p.name] for p in self.spec.parameters if p.kind == "float" and given[p.name] is not None
        }
        known = symbolic.values(self.spec, call, given) if symbolic.is_symbolic(given) else call.values
        values = {name: value for name, value in known.items() if name not in floats}
        job = Job(self._family.program(instance, plain, settings), values, tuple(floats), backends.chosen(), device)
        return Bound(instance, job, list(tensors.values()), order, list(floats.values()))


def _tensors(given: Mapping[str, Any]) -> dict[tuple[str, int | None], Tensor]:
    found: dict[tuple[str, int | None], Any] = {}
    for name, value in given.items():
        found |= (
            {(name, index): item for index, item in enumerate(value)}
            if isinstance(value, list)
            else {(name, None): value}
        )
    return {source: value for source, value in found.items() if isinstance(value, Tensor)}


def _default_device() -> torch.device:
    return torch.empty(0).device


def new_seed(device: torch.device) -> Tensor:
    return torch.randint(2**62, (), device=device)


def _arrange(order: Sequence[int | None], tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    return [new_seed(device) if place is None else tensors[place] for place in order]


def _accepts(bound: Bound) -> Accepts | None:
    """Floats are in no key, so each call is asked what the op asks of them: `require p < 1`, `a if p > 0 else b`.

    Nor is the default dtype, so that only the calls that depend on it pay for reading it.
    """
    instance, job = bound.instance, bound.job
    asked = (*instance.guards, *(condition.relation for condition in instance.conditions))
    tests = [test for test in asked if not isinstance(test, Relation)]
    passed = bound.floats

    def accepts(floats: Floats) -> bool:
        if floats == passed:
            return True
        values = job.with_floats(floats)
        return all(test.evaluate(values) for test in tests)

    if instance.default_float is None:
        return accepts if tests else None
    default = TORCH_DTYPES[instance.default_float]
    return lambda floats: torch.get_default_dtype() is default and (not tests or accepts(floats))


def _entry(
    run: autograd.Prepared, pack: Callable[..., Any], order: list[int | None], count: int, device: torch.device
) -> Entry:
    if order == list(range(count)):
        return lambda tensors, floats: pack(run(tensors, floats), floats)
    return lambda tensors, floats: pack(run(_arrange(order, tensors, device) + tensors[count:], floats), floats)


def packer(op: str, instance: Instance, job: Job) -> Callable[[Sequence[Tensor], Floats], Any]:
    """A function that gives the graph's outputs the form in which the op returns them."""
    results = instance.results

    def item(result: Result) -> Callable[[Sequence[Tensor], Floats], Any]:
        if result.kind == "tensor":
            place = result.outputs[0]
            return lambda outputs, floats: outputs[place]
        if result.kind == "list":
            return lambda outputs, floats: [outputs[place] for place in result.outputs]
        if result.kind == "number":
            return lambda _, floats: host_floats.evaluate(result.numbers[0], job.with_floats(floats))
        numbers = [host_floats.evaluate(number, job.values) for number in result.numbers]
        for number in numbers:
            if type(number) is int and not -(2**31) <= number < 2**31:
                raise ShapeError(f"{op}: the result {number} does not fit in an int32 tensor")
        return lambda outputs, floats: torch.tensor(numbers, dtype=torch.int32, device="cpu")

    items = [item(result) for result in results.items]
    if not results.is_tuple:
        return items[0] if items else lambda outputs, floats: None
    if list(results.items) == [Result("tensor", (place,)) for place in range(len(instance.graph.outputs))]:
        return lambda outputs, floats: tuple(outputs)
    return lambda outputs, floats: tuple([make(outputs, floats) for make in items])
