"""Writes one call of an op as straight-line PyTorch, for eager and `torch.compile` to run where there is no other.

It works in the tensors' own dtypes and with Python's scalars, as a person would. The `torch` backend would handicap
a peer: it widens every value, and walks the graph at each call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from topsc.api.ops import Op
from topsc.bench.workload import Contender, bound, defined, header, input_expressions
from topsc.dsl.elementwise import operators
from topsc.dsl.ir.graph import (
    Broadcast,
    Concat,
    Constant,
    Input,
    Iota,
    Map,
    Node,
    Pad,
    Permute,
    Reduce,
    Reshape,
    Scatter,
    Slice,
    Take,
    topological,
)
from topsc.dsl.symbolic import host_floats
from topsc.dsl.symbolic.sizes import Shape, Values
from topsc.runtime.host.dtypes import TORCH_DTYPES

_OPERATORS = operators()


def as_pytorch(op: Op, given: Sequence[Any]) -> Contender:
    """A function of the op's parameters, for arguments with the shapes, dtypes and scalars of these, on any device."""
    call = bound(op, given)
    graph, values = call.job.program.graph, call.job.with_floats(call.floats)
    pairs = zip(graph.inputs, input_expressions(op, call), strict=True)
    inputs: dict[Node, str] = {node: text for node, text in pairs if text}
    writer = _Writer(values, dict(inputs), f"{next(iter(inputs.values()))}.device" if inputs else "None")
    for node in topological((output.node for output in graph.outputs), _is_random):
        if not isinstance(node, Input) and _constant(node) is None:
            writer.name(node)
    outputs = [writer.name(output.node) for output in graph.outputs]
    results = []
    for result in call.instance.results.items:
        if result.kind in ("tensor", "list"):
            results += [outputs[place] for place in result.outputs]
        elif result.kind != "number":
            numbers = [host_floats.evaluate(number, values) for number in result.numbers]
            results.append(f"torch.tensor({numbers}, dtype=torch.int32)")
    lines = [header("reference", op), *writer.lines, f"    return [{', '.join(results)}]"]
    return defined("reference", lines, {"inf": torch.inf, "nan": torch.nan})


def _is_random(node: Node) -> bool:
    return isinstance(node, Map) and node.op == "uniform"


def _constant(node: Node) -> Constant | None:
    while isinstance(node, Broadcast | Reshape):
        node = node.operands[0]
    return node if isinstance(node, Constant) else None


class _Writer:
    def __init__(self, values: Values, names: dict[Node, str], device: str) -> None:
        self.values, self.names, self.device = values, names, device
        self.lines: list[str] = []

    def name(self, node: Node) -> str:
        """The variable that holds the node as a tensor."""
        if node not in self.names:
            text = self.expression(node)
            self.names[node] = f"v{len(self.names)}"
            self.lines.append(f"    {self.names[node]} = {text}")
        return self.names[node]

    def sizes(self, shape: Shape) -> list[int]:
        return [size.evaluate(self.values) for size in shape]

    def scalar(self, constant: Constant) -> str:
        dtype = constant.dtype
        kind = float if dtype.is_float else int if dtype.is_integer else bool
        return f"({kind(host_floats.evaluate(constant.value, self.values))!r})"

    def operands(self, nodes: Sequence[Node]) -> list[str]:
        """Constants as Python's scalars, so long as one tensor is left to give the shape and the dtype."""
        constants = [_constant(node) for node in nodes]
        if all(constants):
            constants[0] = None
        return [self.scalar(c) if c else self.name(node) for node, c in zip(nodes, constants, strict=True)]

    def expression(self, node: Node) -> str:
        shape, dtype = self.sizes(node.shape), TORCH_DTYPES[node.dtype]
        made = f"dtype={dtype}, device={self.device}"
        match node:
            case Constant():
                return f"torch.full((), {self.scalar(node)}, {made})"
            case Iota():
                return f"torch.arange({shape[0]}, {made})"
            case Map("uniform"):
                return f"torch.rand({shape}, {made})"
            case Map("where"):
                return f"torch.where({self.name(node.operands[0])}, {', '.join(self.operands(node.operands[1:]))})"
            case Map(op) if op in _OPERATORS:
                return f" {_OPERATORS[op]} ".join(self.operands(node.operands))
        names = [self.name(operand) for operand in node.operands]
        x = names[0]
        match node:
            case Map("cast" | "promote"):
                return f"{x}.to({dtype})"
            case Map(op):
                return f"{x}.{'bitwise_not' if op == 'not' else op}({', '.join(names[1:])})"
            case Reshape():
                return f"{x}.reshape({shape})"
            case Broadcast():
                return f"{x}.expand({shape})"
            case Permute(_, axes):
                return f"{x}.permute({list(axes)})"
            case Concat(_, axis):
                return f"torch.cat([{', '.join(names)}], {axis})"
            case Slice(_, axis, start, _, step):
                window, flip = _window(axis, shape[axis], *self.sizes((start, step)))
                return f"{x}{window}{flip}"
            case Pad(source, axis, start, _, step):
                window, flip = _window(axis, *self.sizes((source.shape[axis], start, step)))
                padded = f"padded{len(self.lines)}"
                self.lines += [f"    {padded} = {x}.new_zeros({shape})", f"    {padded}{window} = {x}{flip}"]
                return padded
            case Take(source, _, axis):
                return f"{x}.gather({axis}, {self.index(node.operands[1], self.sizes(source.shape)[axis])})"
            case Scatter(_, _, axis, _):
                return f"{x}.new_zeros({shape}).scatter_add({axis}, {self.index(node.operands[1], shape[axis])}, {x})"
            case Reduce(op, _, axes):
                return (
                    _reduction(op, x, list(axes), dtype) if axes else _reduction(op, f"{x}[None]", [0], dtype) + "[0]"
                )
        raise TypeError(f"{node!r} is not a primitive")

    def index(self, node: Node, extent: int) -> str:
        """Counted from the start, which is worked out before the index is broadcast."""
        small = node.operands[0] if isinstance(node, Broadcast) else node
        return f"({self.name(small)}.long() % {max(extent, 1)}).expand({self.sizes(node.shape)})"


def _window(axis: int, count: int, start: int, step: int) -> tuple[str, str]:
    """A subscript, and the flip that a negative step needs."""
    low, high = sorted((start, start + (count - 1) * step))
    span = f"{low}:{high + 1}:{abs(step)}" if count else ":0"
    return f"[{':, ' * axis}{span}]", f".flip({axis})" * (step < 0)


def _reduction(op: str, x: str, axes: list[int], dtype: torch.dtype) -> str:
    match op:
        case "sum":
            return f"{x}.sum({axes}, True, dtype={dtype})"
        case "prod":
            return x + "".join(f".prod({axis}, True, dtype={dtype})" for axis in axes)
        case "var":
            return f"{x}.var({axes}, correction=0, keepdim=True)"
        case "sumexp":
            return f"({x} - {x}.detach().amax({axes}, True)).exp().sum({axes}, True)"
    return f"{x}.a{op}({axes}, True)"
