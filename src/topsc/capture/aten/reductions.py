"""Rules for ATen's reductions and norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from topsc.capture.aten.rules import AtenRule, axes_of, axis_of, from_end, rule
from topsc.capture.aten.terms import Arange, Inexpressible, Term, cast, formula, norm, reduce, reshape


def _reduction(function: str, converts_first: bool = False) -> AtenRule:
    def apply(out: Tensor, x: Term, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Term:
        if converts_first and (dtype is not None or out.dtype.is_floating_point):
            x = cast(x, out.dtype)
        # The language sums and multiplies all integers as i64.
        made = torch.int64 if converts_first and not out.dtype.is_floating_point else out.dtype
        return cast(reduce(function, x, axes_of(len(x.shape), dim), keepdim, made), out.dtype)

    return apply


for _name in ("sum", "mean", "prod", "logsumexp"):
    rule(_name)(_reduction(_name, converts_first=True))
for _names, _function in {"amax max.default": "max", "amin min.default": "min"}.items():
    rule(_names)(_reduction(_function))
for _name in ("any", "all"):
    rule(f"{_name}.default {_name}.dim")(_reduction(_name))
for _name in ("argmax", "argmin"):
    rule(_name)(_reduction(_name))


def _extreme(function: str) -> AtenRule:
    """`max(x, dim)` also gives the first place of the maximum, which gets the whole gradient."""

    def apply(out: Sequence[Tensor], x: Term, dim: int, keepdim: bool = False) -> list[Term]:
        if not x.shape or x.dtype == torch.bool:
            raise Inexpressible("it is over a 0-d or boolean tensor")
        axis = axis_of(len(x.shape), dim)
        place = reduce(f"arg{function}", x, [axis], True, torch.int64)
        value = reduce(function, x, [axis], keepdim, x.dtype)
        if x.dtype.is_floating_point and torch.is_grad_enabled():
            positions = _along(Arange((x.shape[axis],), torch.int64, ()), axis, len(x.shape))
            chosen = formula("where({0} == {1}, {2}, 0)", "chosen", x.dtype, positions, place, x)
            value = reduce("sum", chosen, [axis], keepdim, x.dtype)
        return [value, reshape(place, out[1].shape)]

    return apply


rule("max.dim")(_extreme("max"))
rule("min.dim")(_extreme("min"))


def _along(values: Term, axis: int, rank: int) -> Term:
    """A vector, shaped to broadcast along one axis of a tensor."""
    return reshape(values, [*values.shape, *[1] * (rank - axis - 1)])


@rule("var.correction")
def var(out: Tensor, x: Term, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Term:
    if not isinstance(correction, int | float | None):
        raise Inexpressible("its correction varies")
    options = "" if correction in (None, 1) else f", correction={correction}"
    return reduce("var", x, axes_of(len(x.shape), dim), keepdim, out.dtype, options)


@rule("var_mean.correction")
def var_mean(out: Any, x: Term, dim: Any = None, correction: Any = None, keepdim: bool = False) -> list[Term]:
    mean = reduce("mean", x, axes_of(len(x.shape), dim), keepdim, x.dtype)
    return [var(out[0], x, dim, correction, keepdim), mean]


def _root(square: Term) -> Term:
    """A square root whose gradient at 0 is 0, as those of `std` and `norm` are."""
    return formula("where({0} == 0, 0, sqrt(where({0} == 0, 1, {0})))", "root", square.dtype, square)


@rule("std.correction")
def std(out: Tensor, x: Term, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Term:
    return _root(var(out, x, dim, correction, keepdim))


@rule("linalg_vector_norm")
def vector_norm(out: Tensor, x: Term, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Term:
    if ord not in (1, 2):
        raise Inexpressible("of the vector norms, only the 1-norm and the 2-norm are captured")
    powers = formula("abs({0})" if ord == 1 else "{0} ** 2", "power", out.dtype, cast(x, out.dtype))
    total = reduce("sum", powers, axes_of(len(x.shape), dim), keepdim, out.dtype)
    return total if ord == 1 else _root(total)


def _softmax(function: str) -> AtenRule:
    def apply(out: Tensor, x: Term, dim: int, half_to_float: bool) -> Term:
        if not x.shape:
            raise Inexpressible("it is over a 0-d tensor")
        axis = from_end(len(x.shape), axes_of(len(x.shape), dim))
        return norm(f"{function}({{0}}, axis={axis})", "scores", cast(x, out.dtype))

    return apply


rule("_softmax")(_softmax("softmax"))
rule("_log_softmax")(_softmax("log_softmax"))


def _affine(x: Term, weight: Term | None, bias: Term | None) -> Term:
    """Weights may be wider than the activations, but the result has the dtype of the activations."""
    y = x
    for template, name, operand in (("{0} * {1}", "scaled", weight), ("{0} + {1}", "shifted", bias)):
        if operand is not None:
            y = formula(template, name, torch.promote_types(y.dtype, operand.dtype), y, operand)
    return y


def _normed(function: str, x: Term, shape: Sequence[Any], eps: Any) -> Term:
    rank = len(x.shape)
    axis = "" if len(shape) == 1 else f", axis={from_end(rank, list(range(rank - len(shape), rank)))}"
    return norm(f"{function}({{0}}{axis}, eps={{1}})", "normed", x, eps)


@rule("native_layer_norm")
def layer_norm(out: Any, x: Term, shape: Sequence[Any], weight: Any, bias: Any, eps: float) -> list[Term]:
    return [cast(_affine(_normed("layer_norm", x, shape, eps), weight, bias), out[0].dtype)]


@rule("_fused_rms_norm")
def rms_norm(out: Any, x: Term, shape: Sequence[Any], weight: Any, eps: float | None) -> list[Term]:
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    return [cast(_affine(_normed("rms_norm", x, shape, eps), weight, None), out[0].dtype)]


def _per_channel(out: Any, normed: Term, weight: Term | None, bias: Term | None) -> list[Term]:
    weight, bias = (values and _along(values, 1, len(normed.shape)) for values in (weight, bias))
    return [cast(_affine(normed, weight, bias), out[0].dtype)]


@rule("native_group_norm")
def group_norm(out: Any, x: Term, weight: Any, bias: Any, *sizes_and_eps: Any) -> list[Term]:
    *_, groups, eps = sizes_and_eps
    grouped = reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    return _per_channel(out, reshape(_normed("layer_norm", grouped, grouped.shape[2:], eps), x.shape), weight, bias)


@rule("_native_batch_norm_legit_no_training")
def frozen_batch_norm(out: Any, x: Term, weight: Any, bias: Any, mean: Any, var: Any, _: Any, eps: float) -> list[Term]:
    dtype, statistics = torch.promote_types(x.dtype, mean.dtype), (_along(v, 1, len(x.shape)) for v in (mean, var))
    normed = formula("({0} - {1}) * rsqrt({2} + {3})", "normed", dtype, x, *statistics, eps)
    return _per_channel(out, normed, weight, bias)


@rule("_native_batch_norm_legit.no_stats")
def plain_batch_norm(out: Any, x: Term, weight: Any, bias: Any, training: bool, _: Any, eps: float) -> list[Term]:
    axes = [0, *range(2, len(x.shape))]
    normed = norm(f"layer_norm({{0}}, axis={axes}, eps={{1}})", "normed", x, eps)
    return _per_channel(out, normed, weight, bias)


@rule("native_batch_norm _native_batch_norm_legit.default cudnn_batch_norm miopen_batch_norm")
def batch_norm(out: Any, x: Term, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *rest: Any) -> Any:
    if not training:
        return frozen_batch_norm(out, x, weight, bias, mean, var, *rest)
    return plain_batch_norm(out, x, weight, bias, training, *rest)


def running_statistics(x: Term, mean: Term, var: Term, momentum: Any) -> list[Term]:
    """What a batch norm in training leaves in them. The batch's own are those with which it normalises."""
    axes = [0, *range(2, len(x.shape))]
    count = math.prod(x.shape[axis] for axis in axes)
    average = reshape(reduce("mean", x, axes, True, x.dtype), mean.shape)
    spread = reshape(reduce("var", x, axes, True, x.dtype, ", correction=0"), var.shape)
    unbiased = formula("{0} * ({1} / ({1} - 1))", "variance", x.dtype, spread, count)
    blend = "(1 - {2}) * {0} + {2} * {1}"
    return [
        cast(formula(blend, "running", torch.promote_types(old.dtype, x.dtype), old, new, momentum), old.dtype)
        for old, new in ((mean, average), (var, unbiased))
    ]
