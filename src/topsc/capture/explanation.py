"""What `topsc.explain` reports, gathered while a fused function runs."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from topsc.api.ops import Op
from topsc.capture.trace import reasons, symbols
from topsc.capture.trace.nodes import tensors_in
from topsc.capture.trace.recording import moves_data
from topsc.capture.trace.roles import Kept, Work
from topsc.reports.inspection import InspectedLaunch
from topsc.runtime.host.private import is_traced


@dataclass(frozen=True)
class Region:
    """One call of a fused op. It stands for the ATen `ops`, which would read and write `eager_bytes` in all."""

    name: str
    spec: str = field(repr=False)
    op: Op = field(repr=False)
    ops: tuple[str, ...]
    eager_bytes: int
    launches: tuple[InspectedLaunch, ...] = field(repr=False)
    where: str

    @property
    def bytes(self) -> int:
        """What the forward launches read and write."""
        return sum(launch.bytes_read + launch.bytes_written for launch in self.launches)


@dataclass(frozen=True)
class Left:
    """One call that stays with PyTorch, where it runs the ATen `ops`, which read and write `bytes`."""

    op: str
    reason: str
    ops: tuple[str, ...] = ()
    bytes: int = 0
    where: str = ""

    @property
    def is_heavy(self) -> bool:
        """Whether it is a matrix product, a convolution, a pool or attention."""
        return self.reason in reasons.HEAVY


@dataclass(repr=False)
class Explanation:
    """The regions that ran, in order, and the calls that stayed with PyTorch. Views are free, and in neither list.

    The totals are of the forward pass, and leave out matrix products, convolutions, pools and attention.
    """

    regions: list[Region] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)

    @property
    def _glue(self) -> list[Left]:
        return [call for call in self.left if not call.is_heavy]

    @property
    def eager_launches(self) -> int:
        """Each ATen op that moves data counts as one."""
        return sum(len(region.ops) for region in self.regions) + sum(len(call.ops) for call in self._glue)

    @property
    def launches(self) -> int:
        return sum(len(region.launches) for region in self.regions) + sum(len(call.ops) for call in self._glue)

    @property
    def eager_bytes(self) -> int:
        return sum(region.eager_bytes for region in self.regions) + sum(call.bytes for call in self._glue)

    @property
    def bytes(self) -> int:
        return sum(region.bytes for region in self.regions) + sum(call.bytes for call in self._glue)

    @property
    def share(self) -> float:
        """The fraction of the ops that run inside regions."""
        return sum(len(region.ops) for region in self.regions) / max(self.eager_launches, 1)

    def __str__(self) -> str:
        blocks = []
        calls, first = Counter(r.spec for r in self.regions), {r.spec: r for r in reversed(self.regions)}
        for spec, times in calls.items():
            region = first[spec]
            launches = _count(len(region.launches), "launch", "es")
            place = f", ending at {region.where}" if region.where else ""
            blocks.append(
                f"# Called {_count(times, 'time')}: {_count(len(region.ops), 'op')} in {launches}{place}\n{spec}"
            )
        left = Counter((call.op, call.reason) for call in self.left)
        lines = ["Left to PyTorch:" if left else "Nothing is left to PyTorch."]
        lines += [f"  {times} x {op}: {reason}" for (op, reason), times in left.items()]
        lines.append(
            f"{self.share:.0%} of {_count(self.eager_launches, 'op')} fused. Launches: {self.eager_launches} -> "
            f"{self.launches}. Bytes: {self.eager_bytes:,} -> {self.bytes:,}."
        )
        # All but the ops is comment, so that the whole report is a valid `.tops` file.
        return "\n".join([*blocks, *(f"# {part}" for line in lines for part in line.splitlines())])

    __repr__ = __str__


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number} {noun}{plural * (number != 1)}"


class Observer(TorchDispatchMode):
    """Graphs and regions report to it. As a mode, it sees the ops that run between the graphs."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.explanation = Explanation()
        self._values: dict[Any, int] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @torch.compiler.disable
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        tensors = [x for x in tensors_in((args, kwargs, result)) if x.layout == torch.strided and not x.is_nested]
        if isinstance(op, OpOverload) and moves_data(op) and not any(map(is_traced, tensors)):
            work = Work.of(op.overloadpacket.__name__, tensors)
            reason = nature if (nature := reasons.by_nature(op)) in reasons.HEAVY else reasons.UNSEEN
            self.explanation.left.append(Left(work.op, str(reason), (work.op,), self._bytes([work])))
        return result

    @contextlib.contextmanager
    def graph(
        self, sources: dict[Any, Any], args: Sequence[Any], kept: list[tuple[str, Kept, str]], graph_break: str | None
    ) -> Iterator[None]:
        self._values = symbols.values_at(sources, args)
        for name, role, line in kept:
            ops = tuple(item.op for item in role.work)
            self.explanation.left.append(Left(name, role.reason or "", ops, self._bytes(role.work), line))
        with _disable_current_modes():
            yield
        if graph_break is not None:
            self.explanation.left.append(Left("graph break", graph_break.strip().partition("\n")[0]))

    def enter_region(self, op: Op, called: Op, spec: str, args: Sequence[Any], work: list[Work], line: str) -> None:
        """`called` is `op` as this region runs it."""
        if not torch.is_grad_enabled():
            args = [argument.detach() if isinstance(argument, torch.Tensor) else argument for argument in args]
        launches, ops = tuple(called.inspect(*args).forward), tuple(item.op for item in work)
        self.explanation.regions.append(Region(op.__name__, spec, op, ops, self._bytes(work), launches, line))

    def _bytes(self, work: Iterable[Work]) -> int:
        return sum(
            itemsize * math.prod(symbols.evaluate(extent, self._values) for extent in extents)
            for item in work
            for itemsize, extents in item.tensors
        )


observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
