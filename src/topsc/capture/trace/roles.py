"""What a node of Dynamo's graph can be to topsc: a view, a computation that the language covers, or PyTorch's."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor, fx

from topsc.capture.aten.extents import Extent, constant, depends_on_data
from topsc.capture.aten.terms import Leaf, Term, walk
from topsc.runtime.host.private import hint

_ONLY_WRITING = re.compile(r".*_like|new_.*|copy_|fill_|zero_")  # they do not read their first operand
_LOOK_UPS = ("embedding", "gather", "index", "index_select")  # they read no more of it than they write


@dataclass(frozen=True)
class Work:
    """An ATen op that moves data, with the item size and the stored extents of each tensor that it touches."""

    op: str
    tensors: tuple[tuple[int, tuple[Extent, ...]], ...]

    @staticmethod
    def of(op: str, tensors: Sequence[Tensor]) -> Work:
        """`tensors` are its operands and then its results."""

        def stored(tensor: Tensor) -> tuple[Extent, ...]:
            return tuple(n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if constant(stride) != 0)

        if _ONLY_WRITING.fullmatch(op):
            tensors = tensors[1:]
        elif op in _LOOK_UPS and _is_smaller(tensors[-1], tensors[0]):
            tensors = [*tensors[1:], tensors[-1]]
        return Work(op, tuple((tensor.itemsize, stored(tensor)) for tensor in tensors))


def _is_smaller(a: Tensor, b: Tensor) -> bool:
    return not any(map(depends_on_data, (*a.shape, *b.shape))) and hint(a.numel()) < hint(b.numel())


@dataclass(frozen=True)
class ViewRole:
    """It moves no data. A region that reads it does so through `terms`; anything else gets PyTorch's own view."""

    terms: Sequence[Term]


@dataclass(frozen=True)
class Covered:
    """It makes new dense tensors, one for each term, with their axes in memory in `orders`.

    It `overwrites` if it is an in-place op. Then either nothing can see the old operand afterwards, or the op's result
    goes `into` that node's tensor, and is no new one. `statistics` are further tensors that it writes, whose versions
    stay as they are.
    """

    terms: Sequence[Term]
    orders: Sequence[tuple[int, ...]]
    work: Sequence[Work]
    overwrites: bool = False
    into: fx.Node | None = None
    statistics: Mapping[fx.Node, Term] = field(default_factory=dict)

    @property
    def targets(self) -> list[fx.Node]:
        return [*self.statistics] if self.into is None else [self.into]


@dataclass(frozen=True)
class Kept:
    """It runs as Dynamo wrote it. No work is moved across a barrier. With no reason, it is not worth a mention."""

    reason: str | None = None
    is_barrier: bool = False
    work: Sequence[Work] = ()
    writes: frozenset[int] = frozenset()


Role = ViewRole | Covered | Kept


def viewed_by(role: ViewRole) -> set[fx.Node]:
    return {term.node for term in walk(role.terms) if isinstance(term, Leaf)}


def is_barrier(role: Role | None) -> bool:
    return isinstance(role, Kept) and role.is_barrier
