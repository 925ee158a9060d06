"""Writes out the copies that `matmul`, `einsum` and `linear` make around their matrix products.

The very same products then run, and the region before one stores its operand as the product needs it.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from topsc.capture.aten.extents import depends_on_data
from topsc.capture.aten.terms import SPELLINGS, Inexpressible
from topsc.capture.trace import modes
from topsc.capture.trace.nodes import call, example, examples, is_plain, is_traceable, name_of, tensors_in
from topsc.capture.trace.symbols import Numbers

aten = torch.ops.aten

_COMPOSITES = ("linear", "matmul", "einsum", "tensordot")
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
_AROUND = (aten.clone.default, aten.add.Tensor, aten._to_copy.default, aten._unsafe_view.default)
"""With views. Autocast leaves all of these alone, as it leaves the inside of a composite."""
_RESHAPES = dict.fromkeys([aten.view.default, aten._unsafe_view.default], torch.reshape)
"""A real tensor may lie otherwise than its fake one."""

Op = tuple[OpOverload, Any, Any, Any]


def write_out_copies(graph: fx.Graph, numbers: Numbers) -> None:
    copies: dict[str, fx.Node] = {}
    with modes.followed() as follow:
        for node in list(graph.nodes):
            is_composite = node.op.startswith("call") and name_of(node) in _COMPOSITES and is_traceable(node)
            if not is_composite:
                copies.clear()  # their sources may have changed
            if not follow(node) and is_composite and (ops := _ops_of(node)):
                with contextlib.suppress(Inexpressible), graph.inserting_before(node):
                    node.replace_all_uses_with(_replayed(node, ops, numbers, copies))
                    graph.erase_node(node)


class _Lister(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Op] = []

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        self.ops.append((op, args, kwargs or {}, result))
        return result


def _ops_of(node: fx.Node) -> list[Op]:
    """Those that lead to the call's result, if they make a copy and are all known."""
    tensors: list[Any] = examples([node, *node.all_input_nodes])
    if "out" in node.kwargs or not all(is_plain(x) and x.dtype in SPELLINGS for x in tensors):
        return []
    if any(depends_on_data(extent) for tensor in tensors for extent in tensor.shape):
        return []
    with tensors[0].fake_mode, enable_python_dispatcher(), _Lister() as lister:
        needed = {id(call(node, {source: example(source) for source in node.all_input_nodes}))}
    ops: list[Op] = []
    for each in reversed(lister.ops):
        if id(each[3]) in needed:
            needed = needed - {id(each[3])} | set(map(id, tensors_in(each[1:3])))
            ops.insert(0, each)
    sources = [id(example(source)) for source in node.all_input_nodes]
    kinds = {op for op, *_ in ops}
    are_known = all(op.is_view or op in _PRODUCTS or op in _AROUND for op in kinds)
    is_told_apart = needed <= set(sources) and len(set(sources)) == len(sources)
    return ops if aten.clone.default in kinds and are_known and is_told_apart else []


def _replayed(node: fx.Node, ops: list[Op], numbers: Numbers, copies: dict[str, fx.Node]) -> fx.Node:
    """Neighbouring products share the copies of an operand, which `copies` holds."""
    nodes = {id(example(source)): source for source in node.all_input_nodes}
    fake_mode = example(node).fake_mode

    def argument(value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            size = numbers.node(value, node.graph, lambda source: source)
            if isinstance(size, fx.Node):
                size.meta["example_value"] = value
            return size
        return nodes[id(value)] if isinstance(value, Tensor) else value

    is_shared = True
    for op, args, kwargs, result in ops:
        key = repr((op, tree_map_only(Tensor, lambda x: nodes[id(x)].name, (args, kwargs))))
        is_shared &= op not in _PRODUCTS
        if not is_shared or key not in copies:
            made = node.graph.call_function(_RESHAPES.get(op, op), *tree_map(argument, (args, kwargs)))
            with fake_mode, enable_python_dispatcher():
                value = call(made, {source: example(source) for source in made.all_input_nodes})
            made.meta.update(example_value=value, stack_trace=node.stack_trace)
            copies[key] = made
        nodes[id(result)] = copies[key]
    return nodes[id(result)]
