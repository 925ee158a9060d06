"""The join, cut and shape builtins as functions of tensors. Each runs a small spec of `ready_made.tops`."""

import re
from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from torch import Tensor

from topsc.dsl.check.module import load_file
from topsc.grammar.errors import ShapeError
from topsc.grammar.limits import LIST_LENGTH
from topsc.runtime.call.operators import Operator

IntList = Sequence[int] | Tensor

# Saved programs find these ops by their names and the digest of the file, so neither may change.
_specs = load_file(Path(__file__).with_suffix(".tops")).ops
_CHANNEL_AXES = {"NCHW": 1, "NHWC": -1}
_EXCERPT = re.compile(r"\n.*: note: in this expression\n.*\n *\^ ?(.*)")


class _Behind(Operator):
    """The op behind a function. Its errors have that function's name, and show no line of the spec."""

    def __init__(self, function: str, op: str) -> None:
        super().__init__(_specs[op])
        self._name = function

    def call_checked(self, args: Sequence[Any], kwargs: Mapping[str, Any], key: Hashable = None) -> Any:
        try:
            return super().call_checked(args, kwargs, key)
        except ShapeError as error:
            text = _EXCERPT.sub(lambda found: found[1] and f"\n    {found[1]}", str(error))
            error.args = (re.sub(rf"^{self.spec.name}\b|\bconcat(?= inputs)", self._name, text),)
            raise


_JOINS = ("concat", "stack", "concat1d", "concat2d", "concat3d", "concat4d", "depth_concat")
_joins = {function: _Behind(function, "concatenate") for function in _JOINS}
_split_sizes = {function: _Behind(function, "split_sizes") for function in ("split", "depth_split")}
_split_parts = _Behind("split", "split_parts")
_split_axis = _Behind("split", "split_axis")
_unbind = _Behind("unbind", "split_axis")
_split_by_lengths = _Behind("split_by_lengths", "split_lengths")
_shape = _Behind("shape", "shape_of")
_reduced_shape = _Behind("reduced_shape", "reduce_shape")
_split_info = _Behind("split_info", "concat_sizes")
_concat_offsets = _Behind("concat_offsets", "concat_starts")


def concat(
    xs: Sequence[Tensor],
    axis: int | None = None,
    add_axis: bool = False,
    *,
    order: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Joins tensors along `axis` (0 by default), or along a new one with `add_axis`.

    `order="NCHW"` or `"NHWC"` names the channel axis instead. One tensor comes back as it is. As in PyTorch, an input
    of shape `(0,)` joins with any rank.
    """
    return _join("concat", xs, _axis("concat", axis, order), add_axis, out)


def _join(function: str, xs: Sequence[Tensor], axis: int, add_axis: bool = False, out: Tensor | None = None) -> Tensor:
    if not add_axis and _are_tensors(xs) and isinstance(axis, int):
        model = xs[0]
        for x in xs:
            if x.shape != (0,):
                model = x
                break
        rank = model.ndim
        if len(xs) == 1 and out is None and -rank <= axis < rank:
            return model
        if rank > 1 and -rank <= axis < rank:
            nothing = [0 if index == axis % rank else size for index, size in enumerate(model.shape)]
            xs = [x.view(nothing) if x.ndim == 1 and x.shape[0] == 0 else x for x in xs]
    return _joins[function](xs, axis, add_axis, out=out)


def stack(xs: Sequence[Tensor], axis: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    return _join("stack", xs, _axis("stack", axis, None), True, out)


def concat1d(xs: Sequence[Tensor]) -> Tensor:
    """Joins tensors of rank 1."""
    return _concat_ranked(1, xs, 0)


def concat2d(xs: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors of rank 2."""
    return _concat_ranked(2, xs, axis)


def concat3d(xs: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors of rank 3."""
    return _concat_ranked(3, xs, axis)


def concat4d(xs: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors of rank 4."""
    return _concat_ranked(4, xs, axis)


def depth_concat(xs: Sequence[Tensor], order: str = "NCHW") -> Tensor:
    """Joins tensors along their channels: axis 1 for `"NCHW"`, the last for `"NHWC"`."""
    return _join("depth_concat", xs, _axis("depth_concat", None, order))


def split(
    x: Tensor,
    sizes: IntList | None = None,
    axis: int | None = None,
    *,
    parts: int | None = None,
    add_axis: bool = False,
    order: str | None = None,
    out: Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """Cuts `x` along `axis` (0 by default) into dense parts of these `sizes` (one may be -1), or into equal `parts`.

    With `add_axis` each part has size 1 there, and loses the axis.
    """
    axis = _axis("split", axis, order)
    if isinstance(sizes, Integral):
        raise ShapeError(
            f"split: {sizes} alone is ambiguous: write parts={sizes} for {sizes} equal parts, as NumPy reads it, "
            f"or a list such as [{sizes}, {sizes}, -1] for parts of size {sizes}, as PyTorch does"
        )
    if sizes is not None and parts is not None:
        raise ShapeError("split: give sizes or parts, not both")
    if sizes is not None:
        return _split_sizes["split"](x, sizes, axis, add_axis, out=out)
    if parts is not None:
        return _split_parts(x, parts, axis, add_axis, out=out)
    if not add_axis:
        raise ShapeError("split: give a list of sizes, or parts=K")
    return _split_axis(x, axis, out=out)


def unbind(x: Tensor, axis: int = 0) -> list[Tensor]:
    """The dense slices of `x` along `axis`, each without that axis."""
    return _unbind(x, axis)


def split_by_lengths(
    x: Tensor, lengths: IntList, parts: int, axis: int | None = None, *, order: str | None = None
) -> list[Tensor]:
    """Groups `lengths` into `parts` equal runs, and cuts `x` so that part `k` is as long as the sum of run `k`."""
    return _split_by_lengths(x, lengths, parts, _axis("split_by_lengths", axis, order))


def depth_split(x: Tensor, sizes: IntList, order: str = "NCHW") -> list[Tensor]:
    """Cuts `x` along its channels: axis 1 for `"NCHW"`, the last for `"NHWC"`."""
    return _split_sizes["depth_split"](x, sizes, _axis("depth_split", None, order), False)


def shape(x: Tensor) -> Tensor:
    """The shape of `x`, as a CPU int32 tensor."""
    return _shape(x)


def reduced_shape(x: Tensor | Sequence[int], axis: int | IntList | None = None) -> Tensor:
    """The shape of a tensor, or a list of sizes, with 1 at each `axis` (all by default), as a CPU int32 tensor."""
    sizes = x.shape if isinstance(x, Tensor) else x
    axes = list(range(len(sizes))) if axis is None else [axis] if isinstance(axis, Integral) else axis
    return _reduced_shape(sizes, axes)


def split_info(xs: Sequence[Tensor], axis: int = 0, add_axis: bool = False) -> Tensor:
    """The sizes with which `split` undoes `concat(xs, axis, add_axis)`, as a CPU int32 tensor."""
    return _split_info(xs, axis, add_axis)


def concat_offsets(xs: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Where each tensor starts in `concat(xs, axis)`, as a CPU int32 tensor."""
    return _concat_offsets(xs, axis)


def _axis(op: str, axis: int | None, order: str | None) -> int:
    if order is None:
        return 0 if axis is None else axis
    if axis is not None:
        raise ShapeError(f"{op}: give axis or order, not both")
    if order not in _CHANNEL_AXES:
        raise ShapeError(f'{op}: order must be "NCHW" or "NHWC", not {order!r}')
    return _CHANNEL_AXES[order]


def _are_tensors(xs: Any) -> bool:
    """Anything else goes to the op as it is, which says what is wrong with it."""
    return isinstance(xs, (list, tuple)) and 0 < len(xs) <= LIST_LENGTH and all([isinstance(x, Tensor) for x in xs])


def _concat_ranked(rank: int, xs: Sequence[Tensor], axis: int) -> Tensor:
    for index, x in enumerate(xs if _are_tensors(xs) else ()):
        if x.ndim != rank:
            raise ShapeError(
                f"concat{rank}d: xs[{index}] must have rank {rank}, but has rank {x.ndim}: {list(x.shape)}"
            )
    function = f"concat{rank}d"
    return _join(function, xs, _axis(function, axis, None))
