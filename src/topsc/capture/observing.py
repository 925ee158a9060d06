"""Gathers what `topsc.explain` reports, while a fused function and any backward pass of it run."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map_only

from topsc.api.ops import Op
from topsc.capture.explanation import BackwardPass, Explanation, Left, Region
from topsc.capture.trace import reasons, symbols
from topsc.capture.trace.nodes import storage, tensors_in
from topsc.capture.trace.recording import moves_data
from topsc.capture.trace.roles import Kept, Work
from topsc.reports.inspection import inspect
from topsc.runtime.call import arguments
from topsc.runtime.host.private import is_traced, is_wrapped


def observer() -> Observer | None:
    """As a mode, it follows the call onto autograd's threads."""
    if not torch._C._len_torch_dispatch_stack():
        return None
    return next((mode for mode in reversed(_get_current_dispatch_mode_stack()) if isinstance(mode, Observer)), None)


class Observer(TorchDispatchMode):
    """Graphs and regions report to it. As a mode, it sees the ops that run between them, and the memory they make."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.explanation = Explanation()
        self._values: dict[Any, int] = {}
        self._reported = 0  # how many graphs and backward passes of regions are running
        self._made: dict[StorageWeakRef, int] = {}
        self._in_backward = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @torch.compiler.disable
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        current = self._pass()
        result = op(*args, **kwargs or {})
        given, made = (list(filter(_has_memory, tensors_in(side))) for side in ((args, kwargs), result))
        if current is self.explanation:
            fresh = (x.untyped_storage() for x in made if storage(x) not in map(storage, given))
            self._made |= {StorageWeakRef(memory): memory.nbytes() for memory in fresh}
        if not self._reported and isinstance(op, OpOverload) and moves_data(op) and given + made:
            work = Work.of(op.overloadpacket.__name__, given + made)
            reason = nature if (nature := reasons.by_nature(op)) in reasons.HEAVY else reasons.UNSEEN
            if reason == reasons.UNSEEN and self._in_backward and not torch.is_grad_enabled():
                reason = reasons.AUTOGRAD
            current.left.append(Left(work.op, str(reason), (work.op,), self._bytes([work])))
        return result

    def _pass(self) -> Explanation | BackwardPass:
        """The one that is running. What a backward pass frees was saved for it."""
        if not self._in_backward and torch._C._current_autograd_node() is None:
            return self.explanation
        backward = self.explanation.backward = self.explanation.backward or BackwardPass()
        if not self._in_backward:
            self._in_backward = True
            self._made = {memory: size for memory, size in self._made.items() if not memory.expired()}

            @torch.compiler.disable
            def finish() -> None:
                self._in_backward = False
                freed = sum(size for memory, size in self._made.items() if memory.expired())
                backward.saved_bytes = max(backward.saved_bytes, freed)

            torch.autograd.Variable._execution_engine.queue_callback(finish)
        return backward

    @contextlib.contextmanager
    def graph(
        self, sources: dict[Any, Any], args: Sequence[Any], kept: list[tuple[str, Kept, str]], graph_break: str | None
    ) -> Iterator[None]:
        outer, self._values = self._values, symbols.values_at(sources, args)
        left = self._pass().left
        for name, role, line in kept:
            ops = tuple(item.op for item in role.work)
            left.append(Left(name, role.reason or "", ops, self._bytes(role.work), line))
        self._reported += 1
        try:
            yield
        finally:  # a checkpoint stops its recomputation by an exception
            self._values, self._reported = outer, self._reported - 1
        if graph_break is not None:
            left.append(Left("graph break", graph_break.strip().partition("\n")[0]))

    def region(
        self, op: Op, called: Op, spec: str, args: Sequence[Any], work: list[Work], line: str
    ) -> Callable[[Any], None]:
        """`called` is `op` as this region runs it. The function that it gives is to be shown the results."""
        bound = called.bind(arguments.named(called.spec, tree_map_only(Tensor, _outline, args), {}))
        plans = functools.partial(inspect, called.spec, bound, [], "sm_90", called.fates)
        ops = tuple(item.op for item in work)
        region = Region(op.__name__, spec, op, ops, self._bytes(work), tuple(plans().forward), line)
        if work:  # a hub that is nothing else shows only in the backward pass
            self._pass().regions.append(region)

        @torch.compiler.disable
        def start(cotangents: Sequence[Tensor | None]) -> None:
            if observer() is self:
                self._reported += 1
                self._pass().regions.append(replace(region, launches=tuple(plans(cotangents).backward)))

        @torch.compiler.disable
        def stop(*_: Any) -> None:
            self._reported -= observer() is self

        def follow(results: Any) -> None:
            if (node := next((x.grad_fn for x in tensors_in(results) if x.grad_fn), None)) is not None:
                node.register_prehook(start)
                node.register_hook(stop)

        return follow

    def _bytes(self, work: Iterable[Work]) -> int:
        return sum(
            itemsize * math.prod(symbols.evaluate(extent, self._values) for extent in extents)
            for item in work
            for itemsize, extents in item.tensors
        )


def _outline(tensor: Tensor) -> Tensor:
    """It is planned for as the tensor is, and holds no memory."""
    memory = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device="meta")
    made = torch.empty(0, dtype=tensor.dtype, device="meta").set_(
        memory, tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    # Under `vmap`, `requires_grad_` is an error.
    return torch.nn.Parameter(made, tensor.requires_grad and torch.is_grad_enabled())


def _has_memory(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return is_plain and not tensor.is_meta and not is_traced(tensor) and not is_wrapped(tensor)
