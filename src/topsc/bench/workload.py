"""What is measured: an op, a way to make its arguments, and the same work as others would do it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from topsc.api.ops import Op
from topsc.reports import inspection
from topsc.runtime.call import arguments
from topsc.runtime.call.operators import Bound

Contender = Callable[..., Any]
Record = dict[str, Any]
"""Measurements as plain data, ready for JSON. Times are in seconds, and a pair is forward and then backward."""

TOPSC, EAGER, COMPILED = "topsc", "eager", "torch.compile"


@dataclass(frozen=True)
class Workload:
    """One op at one set of sizes.

    `arguments` makes, on a given device, new tensors with the same values each time, in the order of the op's
    parameters. `reference` and each of `peers` take those. The right answer is what `exact` gives on them, if there is
    one, and else what `reference` gives on wider floats. `floor` has the fewest bytes that each pass can move, if that
    is known, and `allowed` those that it may.
    """

    name: str
    op: Op
    arguments: Callable[[Any], Sequence[Any]]
    reference: Contender
    peers: Mapping[str, Contender] = field(default_factory=dict)
    exact: Contender | None = None
    floor: tuple[int, int] | None = None
    allowed: tuple[int, int] | None = None


def tensors(value: Any) -> list[Tensor]:
    """The tensors in a nest of lists, tuples and dicts."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def differentiable(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors(value) if tensor.requires_grad]


def _detached(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_detached(item) for item in value]
    return value.detach() if isinstance(value, Tensor) else value


def gradients(results: Any, given: Any, cotangents: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """A backward pass, with a cotangent for each differentiable result."""
    if not cotangents:
        return ()
    return torch.autograd.grad(differentiable(results), differentiable(given), cotangents, allow_unused=True)


def bound(op: Op, given: Sequence[Any]) -> Bound:
    return op.bind(arguments.named(op.spec, given, {}))


def inspected(op: Op, given: Sequence[Any], arch: str) -> inspection.Inspection:
    """As `op.inspect`, but with no backward pass while gradients are off."""
    return inspection.inspect(op.spec, bound(op, given if torch.is_grad_enabled() else _detached(given)), [], arch)


def defined(name: str, lines: Sequence[str], names: Mapping[str, Any]) -> Any:
    """The function `name` that these lines of Python define, with `torch` and `names` as their globals."""
    namespace = {"torch": torch, "__name__": "topsc_bench_generated", **names}
    exec(compile("\n".join(lines), f"<topsc bench {name}>", "exec"), namespace)
    return namespace[name]


def header(name: str, op: Op) -> str:
    """The first line of a function of the op's parameters. They are numbered, since a name may be a keyword."""
    return f"def {name}({', '.join(f'p{place}=None' for place in range(len(op.spec.parameters)))}):"


def input_expressions(op: Op, call: Bound) -> list[str | None]:
    """Under `header`, the Python for each input of the call's graph; None for the random seed."""
    places = {parameter.name: place for place, parameter in enumerate(op.spec.parameters)}
    return [
        None if s.parameter is None else f"p{places[s.parameter]}" + ("" if s.index is None else f"[{s.index}]")
        for s in call.instance.sources
    ]
