"""`topsc.verify`: holds a decorated function's op against its PyTorch body, forward and backward."""

from __future__ import annotations

import functools
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from topsc.accuracy import errors
from topsc.accuracy.answers import Answers, with_gradients
from topsc.accuracy.errors import Comparison
from topsc.api.decorating import Decorated
from topsc.dsl.ir.graph import Node, topological
from topsc.dsl.semantics.values import count
from topsc.grammar.errors import TopsError
from topsc.runtime.call import arguments
from topsc.runtime.host.dtypes import DTYPES


@dataclass(frozen=True)
class Verification:
    """Each result and each gradient by name, with its `error`, its `limit` and whether it `holds`."""

    op: str
    results: dict[str, Comparison]
    gradients: dict[str, Comparison]

    @property
    def holds(self) -> bool:
        return all(each.holds for each in (*self.results.values(), *self.gradients.values()))

    def __bool__(self) -> bool:
        return self.holds

    def __repr__(self) -> str:
        rows = [*self.results.values(), *self.gradients.values()]
        names, types = (max((len(getattr(row, field)) for row in rows), default=0) for field in ("name", "type"))
        lines = [
            f"  {row.name:{names}}  {row.type:{types}}  error {row.error:<7.1e}  limit {row.limit:.0e}  "
            f"{'ok' if row.holds else 'FAILED'}  {row.note}".rstrip()
            for row in rows
        ]
        return "\n".join([f"{self.op} {'agrees with' if self.holds else 'differs from'} its PyTorch body", *lines])


class VerificationError(TopsError, AssertionError):
    """An op that differs from its function's body. `report` has every figure."""

    def __init__(self, report: Verification) -> None:
        super().__init__(report)
        self.report = report


def verify(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Verification:
    """Calls a `@topsc.op` function as the op and as its own PyTorch body, and compares each result and gradient.

    It takes a function, a bound method, or a module whose `forward` is one. It gives the errors, and raises them as an
    `AssertionError` if one is past its limit. No argument, parameter or `.grad` changes.
    """
    function = function.forward if isinstance(function, nn.Module) else function
    decorated = getattr(function, "_topsc_decorated", None)
    if decorated is None:
        name = getattr(function, "__qualname__", type(function).__name__)
        raise TypeError(f"topsc.verify takes a function that has @topsc.op and a PyTorch body, but {name} has none")
    owner = (function.__self__,) if inspect.ismethod(function) else ()
    with torch.inference_mode(False), torch.enable_grad():
        report = _Trial(decorated, (*owner, *args), kwargs).report()
    if not report.holds:
        raise VerificationError(report)
    return report


class _Trial:
    """One call, made on copies of its tensors. `leaves` names those that get a gradient, by their identities."""

    def __init__(self, decorated: Decorated, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.decorated, self.name, self.args, self.kwargs = decorated, decorated.op.spec.name, args, kwargs
        given = arguments.named(decorated.op.spec, (), decorated.arguments(*args, **kwargs))
        bound = decorated.op.bind(given)
        passed = inspect.signature(decorated.body).bind(*args, **kwargs).arguments
        if None in bound.order:
            raise TopsError(
                f"{self.name} draws other random numbers than PyTorch does, so their results cannot be compared\n"
                "hint: verify it with its dropout off: p=0, training=False or module.eval()"
            )
        if bound.job.device.type == "meta":
            raise TopsError(f"{self.name}: meta tensors have no values to compare")
        if "out" not in given and passed.get("out") is not None:
            raise TopsError(f"{self.name}: out= carries no gradient, so verify the call without it")
        self.instance, self.given = bound.instance, given  # held, so that no identity is used again
        own = {name for name, _ in _tensors({name: given[name] for name in passed if name in given})}
        # A parameter that the body reads and the spec has forgotten shows as a gradient that only one of them gives.
        tensors = [*_tensors(given), *(args[0].named_parameters() if args and isinstance(args[0], nn.Module) else ())]
        is_chosen = any(tensor.requires_grad for name, tensor in tensors if name in own)
        self.leaves: dict[int, str] = {}
        self.changed = dict(_tensors({name: given[name] for name in decorated.op.spec.definition.signature.mutable}))
        for name, tensor in tensors:
            if any(tensor is other for other in self.changed.values()):
                continue
            if tensor.requires_grad or (name in own and not is_chosen and tensor.is_floating_point()):
                self.leaves.setdefault(id(tensor), name)
        self.cotangents: list[Tensor] = []

    def report(self) -> Verification:
        graph = self.instance.graph
        mine, theirs = self._run(self._op), self._run(self._body)
        exact = functools.cache(self._run_in_float64)
        results, gradients = dict(self._results()), {f"d_{name}": graph.nodes() for name in self.leaves.values()}
        report = Verification(self.name, {}, {})
        for place, (name, nodes) in enumerate([*results.items(), *gradients.items()]):
            got, want = mine[place], theirs[place]
            if got is None and want is None:
                continue
            found = _compared(name, got, want, nodes)
            if errors.is_near_miss(found) and (better := exact()):
                found = _second_opinion(found, got, want, better[place])
            if place < len(results):
                report.results[name] = found
            else:
                report.gradients[name.removeprefix("d_")] = found
        return report

    def _results(self) -> Iterator[tuple[str, list[Node]]]:
        """The name of each tensor or number that the op returns, and the nodes that it comes from."""
        for position, item in enumerate(self.instance.results.items):
            if item.kind in ("ints", "number"):
                yield f"result {position}", []
            for output in (self.instance.graph.outputs[place] for place in item.outputs):
                yield output.name, topological([output.node])
        for name, output in zip(self.changed, self.instance.graph.updates.values(), strict=True):
            yield f"{name}, afterwards", topological([output.node])

    def _op(self, *args: Any, **kwargs: Any) -> Any:
        return self.decorated.op(**self.decorated.arguments(*args, **kwargs))

    def _body(self, *args: Any, **kwargs: Any) -> Any:
        try:
            returned = self.decorated.body(*args, **kwargs)
        except NotImplementedError as error:
            if error.__traceback__.tb_next.tb_next:  # type: ignore[union-attr]
                raise
            returned = None
        if (returned is None and self.instance.results.items) or returned is ...:
            raise TopsError(
                f"{self.decorated.body.__qualname__} has no body to compare {self.name} with\n"
                "hint: write the same in PyTorch there; only topsc.verify runs it"
            )
        return returned

    def _run_in_float64(self) -> Answers | None:
        try:
            return self._run(self._body, torch.float64)
        except RuntimeError:  # it may meet a narrower tensor of its own making
            return None

    def _run(self, function: Callable[..., Any], dtype: torch.dtype | None = None) -> Answers:
        leaves: dict[int, Tensor] = {}
        copies: dict[int, Any] = {}

        def copied(tensor: Tensor) -> Tensor:
            made = tensor.clone() if tensor.is_inference() else tensor
            made = made.detach().to(dtype) if dtype and tensor.is_floating_point() else made.detach()
            if id(tensor) in self.leaves:
                leaves[id(tensor)] = made.requires_grad_()
            if any(tensor is other for other in self.changed.values()):
                return torch.empty_strided(made.shape, made.stride(), dtype=made.dtype, device=made.device).copy_(made)
            # A body may work in place on any argument. The op must see the caller's strides.
            return made if function == self._op or isinstance(tensor, nn.Parameter) else made.clone()

        args = [_rebuilt(value, copied, copies, is_owner=not place) for place, value in enumerate(self.args)]
        returned = function(*args, **_rebuilt(self.kwargs, copied, copies))
        results = [*_flat(returned)] if self.instance.results.items else []
        results += [copies[id(tensor)].detach() for tensor in self.changed.values()]
        if not self.cotangents:
            generator = torch.Generator().manual_seed(0)
            self.cotangents = [torch.randn(y.shape, generator=generator).bfloat16() for y in results]
        if len(results) != len(self.cotangents):
            mine = count(len(self.cotangents), "result", "results")
            raise TopsError(f"{self.name} gives {mine}, but its body gives {len(results)}")
        return with_gradients(results, [leaves.get(key) for key in self.leaves], self.cotangents)


def _compared(name: str, got: Any, want: Any, nodes: list[Node]) -> Comparison:
    dtype = DTYPES[(want if got is None else got).dtype]
    limit = errors.limit(dtype, nodes)
    found = errors.measured(name, dtype, got, want, limit)
    if nodes and got is not None and want is not None and got.dtype != want.dtype:
        return replace(found, error=math.inf, note=f"its dtype should be {DTYPES.get(want.dtype, want.dtype)}")
    return found


def _second_opinion(first: Comparison, got: Any, want: Any, exact: Any) -> Comparison:
    """The difference may be the body's fault, since PyTorch rounds after each step."""
    dtype = DTYPES[(want if got is None else got).dtype]
    if exact is None:
        return first
    mine, theirs = (errors.measured(first.name, dtype, side, exact, first.limit) for side in (got, want))
    if mine.holds:
        return replace(mine, note=f"against the body in float64; as it is, its own error is {theirs.error:.1e}")
    excused = errors.excused(mine, theirs.error)
    return excused if excused.holds else first


def _tensors(given: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in given.items():
        items = [(f"{name}[{i}]", item) for i, item in enumerate(value)] if isinstance(value, list) else [(name, value)]
        yield from ((label, item) for label, item in items if isinstance(item, Tensor))


def _flat(returned: Any) -> Iterator[Tensor]:
    if isinstance(returned, list | tuple) and not (returned and all(type(item) is int for item in returned)):
        for item in returned:
            yield from _flat(item)
    else:
        yield torch.as_tensor(returned, dtype=torch.float64 if isinstance(returned, float) else None)


def _rebuilt(value: Any, copied: Callable[[Tensor], Tensor], copies: dict[int, Any], is_owner: bool = False) -> Any:
    """The same structure around other tensors. It looks into lists, tuples, dictionaries, modules and `self`."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Tensor):
        return copies.setdefault(id(value), copied(value))
    if type(value) in (list, tuple):
        return type(value)(_rebuilt(item, copied, copies) for item in value)
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _rebuilt(item, copied, copies)) for key, item in value.items())
    if isinstance(value, nn.Module) or (is_owner and type(getattr(value, "__dict__", None)) is dict):
        twin = copies[id(value)] = object.__new__(type(value))
        vars(twin).update(_rebuilt(vars(value), copied, copies))
        return twin
    return value
