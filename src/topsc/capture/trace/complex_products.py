"""Says products of complex tensors again in real ops, where they end in `view_as_real`, as rotary embeddings do.

A complex value becomes its real and imaginary parts. Each step on the way to the product is made on both, in the same
place in the graph, so that views stay views and a later write is seen as it is in eager.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from topsc.capture.aten.extents import dense_order, depends_on_data
from topsc.capture.trace import modes, nodes
from topsc.capture.trace.nodes import example, examples, name_of, storage, tensors_in
from topsc.capture.trace.roles import Work

Parts = tuple[fx.Node, fx.Node]

_VIEWS = ("getitem", "unsqueeze", "squeeze", "transpose", "permute", "narrow", "expand", "view", "reshape", "flatten")
_LOOK_UPS = ("getitem", "index_select")
_IDLE = ("to", "contiguous")  # where they return their argument


def say_in_real_ops(graph: fx.Graph) -> None:
    said: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if _is_ending(node) or (node.users and said.issuperset(node.users) and _has_parts(node)):
            said.add(node)
    if not said:
        return
    rewriter = _Rewriter(graph)
    with modes.followed() as follow:
        for node in list(graph.nodes):
            if not follow(node) and node in said:
                rewriter.say(node)
    for node in reversed(graph.nodes):
        if node in said:
            graph.erase_node(node)


def _is_complex(value: Any) -> bool:
    tensor: Any = example(value) if isinstance(value, fx.Node) else None
    return nodes.is_plain(tensor) and tensor.dtype in (torch.complex64, torch.complex128) and not tensor.is_conj()


def _is_product(node: fx.Node) -> bool:
    if not (_is_call(node) and name_of(node) == "mul" and len(node.args) == 2 and not node.kwargs):
        return False
    kinds = {(tensor.dtype, tensor.device) for tensor in examples(node.args)}
    return all(map(_is_complex, (node, *node.args))) and len(kinds) == 1


def _is_call(node: fx.Node) -> bool:
    return node.op.startswith("call") and bool(node.args) and nodes.is_traceable(node)


def _is_ending(node: fx.Node) -> bool:
    """Whether it views a product that nothing else sees."""
    source = node.args[0] if node.target is torch.view_as_real and node.args else None
    if not (isinstance(source, fx.Node) and len(source.users) == 1 and _is_product(source)):
        return False
    return example(node) is not None and dense_order(example(source)) is not None


def _has_parts(node: fx.Node) -> bool:
    if not (_is_complex(node) and _is_call(node)) or "out" in node.kwargs:
        return False
    if node.target is torch.polar:  # where its length is not positive, the length's gradient is not that of the parts
        return len(node.args) == 2 and not examples(node.args)[0].requires_grad
    if node.target is torch.view_as_complex or _is_product(node):
        return True
    source = node.args[0]
    if not _is_complex(source) or any(map(_is_complex, node.all_input_nodes[1:])):
        return False
    before, after = examples([source, node])
    if storage(before) != storage(after):
        return name_of(node) in _LOOK_UPS and not any(map(depends_on_data, after.shape))
    if name_of(node) == "view" and (node.kwargs or isinstance(node.args[-1], torch.dtype)):
        return False
    return name_of(node) in _VIEWS + _IDLE


class _Rewriter:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.parts: dict[fx.Node, Parts] = {}
        self.made: list[fx.Node] = []

    def say(self, node: fx.Node) -> None:
        self.made = []
        with self.graph.inserting_before(node):
            if node.target is torch.view_as_real:
                self._join(node)
            else:
                self.parts[node] = self._parts(node)
        for made in self.made:
            made.meta.update(stack_trace=node.stack_trace, eager_work=())
        if self.made and storage(example(node)) not in map(storage, examples(node.all_input_nodes)):
            tensors = tensors_in([examples(node.all_input_nodes), example(node)])
            self.made[-1].meta["eager_work"] = [Work.of(name_of(node).replace("getitem", "index"), tensors)]

    def _parts(self, node: fx.Node) -> Parts:
        call, args = self._call, node.args
        if node.target is torch.view_as_complex:
            return self._split(args[0])
        if node.target is torch.polar:
            real, imaginary = (call(operator.mul, args[0], call(wave, args[1])) for wave in (torch.cos, torch.sin))
        elif _is_product(node):
            (a, b), (c, d) = map(self._of, args)
            real = call(operator.sub, call(operator.mul, a, c), call(operator.mul, b, d))
            imaginary = call(operator.add, call(operator.mul, a, d), call(operator.mul, b, c))
        elif name_of(node) in _IDLE:
            return self._of(args[0])
        else:
            # A part that was worked out need not lie as the whole did.
            step = "reshape" if name_of(node) == "view" else node.target
            real, imaginary = (call(step, part, *args[1:], **node.kwargs) for part in self._of(args[0]))
        return real, imaginary

    def _of(self, node: Any) -> Parts:
        """Those of a value that PyTorch makes are viewed anew for each reader, since the grad mode may differ."""
        return self.parts.get(node) or self._split(self._call(torch.view_as_real, node))

    def _split(self, pairs: Any) -> Parts:
        return self._call(torch.select, pairs, -1, 0), self._call(torch.select, pairs, -1, 1)

    def _join(self, node: fx.Node) -> None:
        """The pairs get the product's layout, and its memory among the examples, which their views have too."""
        (product,), pairs = node.all_input_nodes, example(node)
        order = [*(dense_order(example(product)) or ()), pairs.ndim - 1]
        parts = [self._call(torch.permute, part, order[:-1]) for part in self.parts[product]]
        joined = self._call(torch.stack, parts, -1)
        result = self._call(torch.permute, joined, [order.index(axis) for axis in range(len(order))])
        with pairs.fake_mode:
            joined.meta["example_value"], result.meta["example_value"] = pairs.permute(order), pairs
        node.replace_all_uses_with(result)

    def _call(self, target: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> fx.Node:
        made = self.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
        )
        given: list[Any] = examples(made.all_input_nodes)
        with given[0].fake_mode:
            value: Tensor = nodes.call(made, {source: example(source) for source in made.all_input_nodes})
        made.meta["example_value"] = value
        self.made.append(made)
        return made
