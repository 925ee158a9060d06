"""Writes one call of an op as straight-line PyTorch, for eager and `torch.compile` to run where there is no other.

It works in the tensors' own dtypes and with Python's scalars, as a person would. The `torch` backend would handicap
a peer: it widens every value, and walks the graph at each call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from topsc.api.ops import Op
from topsc.bench.workload import Contender, bound, defined, header, input_expressions
from topsc.dsl.elementwise import operators
from topsc.dsl.ir.graph import (
    NOWHERE,
    Broadcast,
    Concat,
    Constant,
    Custom,
    Input,
    Iota,
    Map,
    Node,
    Pad,
    Permute,
    Put,
    Reduce,
    Reshape,
    Rising,
    Scan,
    Scatter,
    Search,
    SegmentSum,
    Slice,
    Take,
    TopK,
    topological,
)
from topsc.dsl.symbolic import host_floats
from topsc.dsl.symbolic.sizes import Shape, Values
from topsc.dsl.transforms.changes import Change, changes
from topsc.dsl.transforms.custom import custom_shares
from topsc.runtime.host.dtypes import TORCH_DTYPES
from topsc.runtime.launch.evaluate import segment_sum

_OPERATORS = operators()
_MAY_ALIAS = ("cast", "promote", "detach", "bitcast")


def as_pytorch(op: Op, given: Sequence[Any]) -> Contender:
    """A function of the op's parameters, for arguments with the shapes, dtypes and scalars of these, on any device."""
    call = bound(op, given)
    graph, values = call.job.program.graph, call.job.with_floats(call.floats)
    pairs = zip(graph.inputs, input_expressions(op, call), strict=True)
    inputs: dict[Node, str] = {node: text for node, text in pairs if text}
    writer = _Writer(values, dict(inputs), f"{next(iter(inputs.values()))}.device" if inputs else "None")
    writer.updated = set(graph.updates)
    writer.customs = [node for node in graph.nodes() if isinstance(node, Custom)]
    outputs = [writer.apart(output.node) for output in call.job.program.results]
    results = []
    for result in call.instance.results.items:
        if result.kind in ("tensor", "list"):
            results += [outputs[place] for place in result.outputs]
        elif result.kind != "number":
            numbers = [host_floats.evaluate(number, values) for number in result.numbers]
            results.append(f"torch.tensor({numbers}, dtype=torch.int32)")
    stores = [
        writer.store(change)
        for x, output in graph.updates.items()
        for change in changes(output.node, x, lambda a, b: False)
    ]
    lines = [header("reference", op), *writer.lines, *stores, f"    return [{', '.join(results)}]"]
    return writer.define("reference", lines)


class _Overridden(torch.autograd.Function):
    """Takes the arguments of an op that has a gradient of its own, and then the results, which it gives back."""

    @staticmethod
    def forward(ctx: Any, gradient: Callable[..., Any], count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.gradient = gradient
        ctx.save_for_backward(*tensors[:count])
        return tuple(x.view_as(x) for x in tensors[count:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradient(*ctx.saved_tensors, *cotangents), *[None] * len(cotangents)


def _put(x: Tensor, axis: int, index: Tensor, values: Tensor) -> Tensor:
    """With no wait for the device: an index that names nothing repeats the first that does, or else what is there."""
    if not (x.shape[axis] and index.shape[axis]):
        return x
    named = index != NOWHERE
    first = named.byte().argmax(axis, keepdim=True)
    index = index % x.shape[axis]
    place = index.gather(axis, first)
    spare = values.gather(axis, first).where(named.gather(axis, first), x.gather(axis, place))
    return x.scatter_(axis, index.where(named, place), values.where(named, spare.detach()))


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
        self.updated: set[Input] = set()
        self.customs: list[Custom] = []
        self.gradients: dict[str, Any] = {}

    def define(self, name: str, lines: Sequence[str]) -> Any:
        helpers = {"put": _put, "segment_sum": segment_sum, "Overridden": _Overridden, **self.gradients}
        return defined(name, lines, {"inf": torch.inf, "nan": torch.nan, **helpers})

    def override(self, one: Custom) -> None:
        """Names all the results of the call that gave `one`, since its gradient takes their cotangents together."""
        results = [y for y in self.customs if y.rule is one.rule and y.args == one.args] or [one]
        cotangents = {y.number: one.rule.inputs[len(one.args) + y.number] for y in results}
        args = list(dict.fromkeys(one.args))
        formals: dict[Node, str] = {node: f"p{at}" for at, node in enumerate([*args, *cotangents.values()])}
        inner, shares = _Writer(self.values, dict(formals), "p0.device"), custom_shares(one, cotangents, {})
        sums = [" + ".join(inner.whole(share) for to, share in shares if to is x) or "None" for x in args]
        name = f"gradient{len(self.gradients)}"
        lines = [f"def {name}({', '.join(formals.values())}):", *inner.lines, f"    return [{', '.join(sums)}]"]
        self.gradients[name] = inner.define(name, lines)
        tensors = [*map(self.apart, args), *(f"{self.whole(y.x)}.detach()" for y in results)]
        self.names |= {y: f"{name}_results[{at}]" for at, y in enumerate(results)}
        self.lines.append(f"    {name}_results = Overridden.apply({name}, {len(args)}, {', '.join(tensors)})")

    def whole(self, root: Node) -> str:
        for node in topological([root], lambda node: node in self.names or _is_random(node)):
            if not isinstance(node, Input) and _constant(node) is None:
                self.name(node)
        return self.name(root)

    def apart(self, root: Node) -> str:
        """A variable that no store in place will change."""
        name, base = self.whole(root), root
        while isinstance(base, Slice | Reshape | Permute | Broadcast | Custom) or getattr(base, "op", "") in _MAY_ALIAS:
            base = base.operands[0]
        if base in self.updated:
            self.lines.append(f"    {name}_copy = {name}.clone()")
        return name + "_copy" * (base in self.updated)

    def store(self, change: Change) -> str:
        """The line that makes it, once all others have run. A reshape of the tensor must be a view."""
        view, node = self.whole(change.view), change.value
        if not (change.is_indexed and isinstance(node, Scatter)):
            return f"    {view}.copy_({self.apart(node)}.detach())"
        return f"    put({view}, {node.axis}, {self.apart(node.index)}, {self.apart(node.x)}.detach())"

    def name(self, node: Node) -> str:
        """The variable that holds the node as a tensor."""
        if node not in self.names and isinstance(node, Custom):
            self.override(node)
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
            case Map("bitcast"):
                return f"{x}.view({dtype})"
            case Take(source, index, axis, True):
                named = f"({names[1]} != {NOWHERE})"
                return f"{x}.gather({axis}, {self.index(index, self.sizes(source.shape)[axis])}).where({named}, 0)"
            case Scatter(_, index, axis, _, True):
                kept = f"{x}.where({names[1]} != {NOWHERE}, 0)"
                return f"{x}.new_zeros({shape}).scatter_add({axis}, {self.index(index, shape[axis])}, {kept})"
            case Put(_, _, _, axis):
                return f"put({x}.clone(), {axis}, {names[2]}, {names[1]})"
            case Scan(_, axis, reverse):
                return f"{x}.flip({axis}).cumsum({axis}).flip({axis})" if reverse else f"{x}.cumsum({axis})"
            case TopK(_, axis, count):
                return f"{x}.topk({count}, {axis}).indices"
            case Search(_, _, right):
                return f"torch.searchsorted({x}.contiguous(), {names[1]}.contiguous(), right={right})"
            case SegmentSum(_, _, axis):
                return f"segment_sum({x}, {names[1]}, {axis})"
            case Rising():
                return x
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
