"""Turns `x[i] = v` into an op in place like any other, which returns the tensor that it writes."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor, fx

from topsc.capture.trace.nodes import example, examples, is_plain

_AUGMENTED = {getattr(operator, f"i{name}"): getattr(operator, name) for name in ("add", "sub", "mul", "truediv")}


def setitem_(tensor: Tensor, index: Any, value: Any) -> Tensor:
    tensor[index] = value
    return tensor


def with_a_tensor(tensor: Tensor, index: Any, value: Any) -> Tensor | None:
    """The paraphrase for a number, which PyTorch would put in a constant."""
    return None if isinstance(value, Tensor) else setitem_(tensor, index, tensor.new_full((), value))


def say_as_ops(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=operator.setitem):
        tensor, index, value = node.args
        if isinstance(tensor, fx.Node) and is_plain(example(tensor)) and not node.users:
            node.target, node.meta["example_value"] = setitem_, example(tensor)
            if _is_augmented(tensor, index, value):
                _make_pure(value)


def _is_augmented(tensor: fx.Node, index: Any, value: Any) -> bool:
    """Whether this is the end of `x[i] += v`, with nothing between its three steps that could see the first write."""
    if not isinstance(value, fx.Node) or value.target not in _AUGMENTED or list(value.users) != [value.next]:
        return False
    part: Any = value.args[0]
    return getattr(part, "target", None) is operator.getitem and part.args == (tensor, index) and len(part.users) == 1


def _make_pure(node: fx.Node) -> None:
    part: Any = node.args[0]
    is_saved = node.target in (operator.imul, operator.itruediv) and any(
        x.requires_grad for x in examples(node.args[1:])
    )
    node.target = _AUGMENTED[node.target]
    with example(node).fake_mode, node.graph.inserting_before(node):
        if is_saved:  # the assignment overwrites it, so the op in place too keeps a copy
            old = node.graph.call_method("clone", (part,))
            old.meta.update(example_value=example(part).clone(), stack_trace=node.stack_trace, eager_work=())
            node.update_arg(0, old)
        node.meta["example_value"] = node.target(*fx.node.map_arg(node.args, example))  # type: ignore[operator]
