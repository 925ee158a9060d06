"""Gives each dropout and drop-path of a graph a seed of its own, from which its mask follows.

A reentrant checkpoint runs one graph without gradients and recomputes with another, and the two differ in their
graph breaks, their barriers and in what they fuse. So each seed is drawn alone, where eager would draw the mask, and
before the survey. A call that then stays with PyTorch still works its mask out from its seed.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from topsc.api.loading import loads
from topsc.api.ops import Op
from topsc.capture.aten import draws
from topsc.capture.aten.extents import depends_on_data
from topsc.capture.trace import nodes
from topsc.capture.trace.nodes import example, examples, name_of, tensors_in

_DRAWING = re.compile(r"(feature_|native_)?dropout(\dd|_)?|bernoulli_?|rand(_like)?")
_FILLED: dict[Any, Any] = {"new_empty": "new_zeros", torch.empty: torch.zeros, torch.empty_like: torch.zeros_like}
_BOUNDS = torch.iinfo(torch.int64).min, torch.iinfo(torch.int64).max, ()


class Seeded:
    """A call that takes a seed before its own arguments, and leaves PyTorch's generator alone."""

    def __init__(self, node: fx.Node) -> None:
        self.function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
        self.__name__ = name_of(node)

    def __call__(self, seed: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(seed, FakeTensor):
            return self.function(*args, **kwargs)
        with _Hashing(seed):
            return self.function(*args, **kwargs)


def is_seed(node: fx.Node) -> bool:
    return "is_seed" in node.meta


def deal_seeds(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if _is_one_draw(node) and not _is_in_custom_forward(node):
            drawn: Any = examples([node])[0]
            with graph.inserting_before(node), drawn.fake_mode:
                seed = graph.call_function(torch.randint, _BOUNDS, {"device": drawn.device})
                value = torch.randint(*_BOUNDS, device=drawn.device)
            seed.meta.update(example_value=value, stack_trace=node.stack_trace, is_seed=True)
            _fill_blank(node)
            node.op, node.target, node.args = "call_function", Seeded(node), (seed, *node.args)


def _fill_blank(draw: fx.Node) -> None:
    """`x.new_empty(shape)` stays with PyTorch, so `x` would be stored for it. Zeros that nothing reads cost nothing."""
    blank = draw.args[0] if name_of(draw) == "bernoulli_" else None
    if isinstance(blank, fx.Node) and blank.op.startswith("call") and blank.target in _FILLED:
        blank.target, blank.meta["eager_work"] = _FILLED[blank.target], ()


def _is_one_draw(node: fx.Node) -> bool:
    """Whether the call has one random op, for which there is a rule."""
    name = name_of(node).partition(".")[0]  # an exported program names the overload too
    if not (node.op.startswith("call") and _DRAWING.fullmatch(name) and nodes.is_traceable(node)):
        return False
    tensors: list[Any] = examples([node, *node.all_input_nodes])
    if not tensors or not all(map(nodes.is_plain, tensors)) or any(example(x) is None for x in node.all_input_nodes):
        return False
    if any(depends_on_data(extent) for tensor in tensors for extent in tensor.shape):
        return False
    with tensors[0].fake_mode:
        values = {source: tree_map_only(Tensor, torch.empty_like, example(source)) for source in node.all_input_nodes}
        with _Counting() as counting:
            nodes.call(node, values)
    return counting.have_rules == [True]


def _is_in_custom_forward(node: fx.Node) -> bool:
    """Dynamo inlines a custom `autograd.Function` only without gradients, so its masks must be eager's both times."""
    frames = {(path, int(line)) for path, line in re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")}
    paths = {path for path, _ in frames}
    near = (code for code in custom_codes("forward") if code.co_filename in paths)
    return any((code.co_filename, line) in frames for code in near for *_, line in code.co_lines())


def custom_codes(method: str) -> Iterator[CodeType]:
    """Of each custom `autograd.Function`, without decorators, whose code other functions share."""
    functions = (inspect.unwrap(getattr(kind, method)) for kind in _descendants(torch.autograd.Function))
    return (function.__code__ for function in functions if hasattr(function, "__code__"))


def _descendants(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


class _Intercepting(TorchDispatchMode):
    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # in inference mode, composite ops arrive whole
                return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
        return self.draw(op, args, kwargs, named | kwargs)

    def draw(self, op: OpOverload, args: Any, kwargs: Any, named: dict[str, Any]) -> Any:
        raise NotImplementedError


class _Counting(_Intercepting):
    def __init__(self) -> None:
        super().__init__()
        self.have_rules: list[bool] = []

    def draw(self, op: OpOverload, args: Any, kwargs: Any, named: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        self.have_rules.append(draws.has_rule(op, named, tensors_in(result)[0]))
        return result


class _Hashing(_Intercepting):
    """The rules of `aten/draws.py`, in PyTorch's ops."""

    def __init__(self, seed: Tensor) -> None:
        super().__init__()
        self.seed = seed

    def draw(self, op: OpOverload, args: Any, kwargs: Any, named: dict[str, Any]) -> Any:
        rule, x, p = draws.DRAWS[op], named.pop("self", named.get("input")), named.pop("p", 0.5)
        if rule is draws.dropout:
            kept = torch.empty_like(x, dtype=torch.bool).copy_(self._numbers(x) < 1 - p)
            return x * kept * draws.scale_of(p), kept
        if rule is draws.bernoulli:
            return (x if op._schema.is_mutable else torch.empty_like(x)).copy_(self._numbers(x) < p)
        out = torch.empty(**named) if x is None else torch.empty_like(x, **named)
        return out.copy_((self._numbers(out) * draws.steps_of(out.dtype)).floor() / draws.steps_of(out.dtype))

    def _numbers(self, like: Tensor) -> Tensor:
        numbers: Tensor = _hash()(self.seed, like.numel())
        return numbers.view(like.shape)


@functools.cache
def _hash() -> Op:
    return loads("op draw(seed: i64[], N: int) { return uniform(seed, arange(N)) }", "<draw>")["draw"]
