"""A `torch.compile` backend that counts the glue which Inductor would launch on an H100. It needs torch 2.14.

A model is traced and partitioned on the CPU, so that graph breaks fall where its data puts them. Inductor then plans a
copy of each graph on fake CUDA tensors, and ATen runs the original.
"""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from inductor_bytes import extern_bytes, launches
from inductor_plan import planning
from torch import Tensor
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch.fx import GraphModule
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

_CUDA = torch.device("cuda:0")
_HEAVY = re.compile(r"\.(add|b|badd)?mm\b|grouped_mm|convolution|pool|attention")
_ABSORBING = {
    torch.ops.aten.convolution.default,
    torch.ops.aten.convolution_backward.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
}


@contextmanager
def at_its_best() -> Iterator[None]:
    """Two defaults would count against Inductor.

    Its copies to channels-last replace ones that a convolution makes unseen. And a checkpoint with any side effect, as
    in `transformers` when `kernels` is installed, would not be compiled at all.
    """
    with (
        torch._inductor.config.patch(layout_optimization=False),
        torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


class Planner:
    """`launched` grows by the bytes of each launch, whenever a graph runs."""

    def __init__(self) -> None:
        self.launched: list[int] = []

    def __call__(self, graph: GraphModule, inputs: Sequence[Any]) -> Any:
        decompositions = select_decomp_table() | {torch.ops.aten.bernoulli.p: _bernoulli}
        return compile_fx(graph, inputs, inner_compile=self._compile, decompositions=decompositions)

    def _compile(self, graph: GraphModule, inputs: Sequence[Any], **options: Any) -> Callable[[list[Any]], Any]:
        planned = _glue(graph, inputs, options)

        def run(arguments: list[Any]) -> Any:
            self.launched += planned
            with _disable_current_modes():
                return graph(*arguments)

        run._boxed_call = True
        return run


def _bernoulli(x: Tensor, p: float = 0.5) -> Tensor:
    """Inductor's own rule, which declines CPU tensors."""
    return (torch.rand_like(x, dtype=torch.float32) < p).to(x.dtype)


def _on_gpu(graph: GraphModule, inputs: Sequence[Any]) -> tuple[GraphModule, list[Any]]:
    def tensor(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=_CUDA)

    def argument(x: Any) -> Any:
        return _CUDA if isinstance(x, torch.device) else x

    moved = GraphModule(graph, copy.deepcopy(graph.graph))
    with torch._guards.detect_fake_mode(inputs):
        inputs = tree_map_only(Tensor, tensor, list(inputs))
        for node in moved.graph.nodes:
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), argument)
            if "val" in node.meta:
                node.meta["val"] = tree_map_only(Tensor, tensor, node.meta["val"])
    moved.recompile()
    return moved, inputs


def _is_absorbed(kernel: Any) -> bool:
    """Whether it pools, or only adds a convolution's bias or lays out an operand. In eager none of that is glue."""
    ops = {origin.target for node in kernel.features.scheduler_nodes() for origin in node.node.origins}
    moving = {op for op in ops if not getattr(op, "is_view", False)}
    return any("pool" in str(op) for op in moving) or (bool(moving) and moving <= _ABSORBING)


def _glue(graph: GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> list[int]:
    moved, inputs = _on_gpu(graph, inputs)
    with planning() as (graphs, kernels):
        compile_fx_inner(moved, inputs, **options)
    found = []
    for lowered in graphs:
        with V.set_graph_handler(lowered):
            found += [size for _, kernel in kernels if not _is_absorbed(kernel) for size in launches(kernel)]
            found += extern_bytes(lowered, lambda op: not _HEAVY.search(str(op.op_overload)))
    return found
