"""For each op of PyTorch's OpInfo database that the language covers, how a call of it is written in a spec.

Each function takes the PyTorch op's arguments, with an `Operand` for each tensor and float, and gives an expression.
"""

from dataclasses import dataclass

import torch


class Unwritable(Exception):
    """The call uses something that the language has no word for."""


@dataclass(frozen=True)
class Operand:
    name: str
    value: object

    def __repr__(self):
        return self.name

    @property
    def shape(self):
        return list(self.value.shape)


def _dtype(dtype):
    return str(dtype).removeprefix("torch.")


def _cast(x, dtype):
    return x if dtype is None else f"cast({x}, {_dtype(dtype)})"


def _unary(name):
    return lambda x: f"{name}({x})"


def _binary(form):
    return lambda a, b: form.format(f"({a})", f"({b})")


def _scaled(form):
    return lambda a, b, alpha=1: form.format(f"({a})", f"({b})" if alpha == 1 else f"(({alpha}) * ({b}))")


def _axes(dim):
    """To PyTorch no axes means all of them."""
    return None if dim in ((), []) else dim


def _reduction(name):
    def spell(x, dim=None, keepdim=False, dtype=None):
        return _cast(f"{name}({_cast(x, dtype)}, {_axes(dim)}, keepdims={keepdim})", dtype)

    return spell


def _logical(name):
    return lambda x, dim=None, keepdim=False: f"{name}({x}, {dim}, keepdims={keepdim})"


def _var(x, dim=None, unbiased=None, keepdim=False, correction=None):
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = int(unbiased is not False) if correction is None else correction
    return f"var({x}, {_axes(dim)}, keepdims={keepdim}, correction={correction})"


def _softmax(name):
    return lambda x, dim, dtype=None: f"{name}({_cast(x, dtype)}, {dim})"


def _last(shape):
    return list(range(-len(shape), 0))


def _normalised(name, x, shape, eps, weight, bias=None):
    if not shape or x.shape[-len(shape) :] != list(shape) or any(w and w.shape != list(shape) for w in (weight, bias)):
        raise Unwritable("normalized_shape")
    return f"{name}({x}, {_last(shape)}, {eps})" + f" * {weight}" * bool(weight) + f" + {bias}" * bool(bias)


def _layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    return _normalised("layer_norm", x, shape, eps, weight, bias)


def _rms_norm(x, shape, weight=None, eps=None):
    default = torch.finfo(torch.promote_types(x.value.dtype, torch.float32)).eps
    return _normalised("rms_norm", x, shape, default if eps is None else eps, weight)


def _softplus(x, beta=1, threshold=20):
    smooth = f"softplus({x} * {beta}) / {beta}"
    return smooth if threshold == 20 else f"where({x} * {beta} > {threshold}, {x}, {smooth})"


def _pad(x, pad, mode="constant", value=None):
    if len(pad) % 2:
        raise Unwritable("an odd number of widths")
    for at in range(len(pad) // 2):
        x = f"pad({x}, {pad[2 * at]}, {pad[2 * at + 1]}, {-1 - at}, {value or 0})"
    return x


def _roll(x, shifts, dims=None):
    if dims in (None, (), []):
        return f"reshape(roll(reshape({x}, [-1]), {shifts}, 0), shape({x}))"
    return f"roll({x}, {shifts}, {dims})"


def _tile(x, dims):
    rank = max(len(x.shape), len(dims))
    x = f"reshape({x}, {[1] * (rank - len(x.shape)) + x.shape})"
    for axis in range(-len(dims), 0):
        x = f"tile({x}, {dims[axis]}, {axis})"
    return x


def _repeat_interleave(x, repeats, dim=None, output_size=None):
    if not isinstance(repeats, int):
        raise Unwritable("a tensor of repeats")
    return f"repeat_interleave({f'reshape({x}, [-1])' if dim is None else x}, {repeats}, {dim or 0})"


def _squeeze(x, dim=None):
    return f"squeeze({x}, {[axis for axis, n in enumerate(x.shape) if n == 1] if dim is None else dim})"


def _split(x, sizes, dim=0):
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[dim] - start) for start in range(0, max(x.shape[dim], 1), sizes)]
    return f"split({x}, {list(sizes)}, {dim})"


def _take_along(x, index, dim=None):
    return f"take(reshape({x}, [-1]), reshape({index}, [-1]))" if dim is None else f"take_along({x}, {index}, {dim})"


def _gather(x, dim, index):
    """PyTorch reads the leading corner of `x` that the index covers."""
    if not x.shape or len(index.shape) != len(x.shape):
        return f"take_along({x}, {index}, {dim})"
    corner = ", ".join(":" if axis == dim % len(x.shape) else f":{n}" for axis, n in enumerate(index.shape))
    return f"take_along({x}[{corner}], {index}, {dim})"


def _topk(x, k, dim=-1, largest=True, sorted=True):
    if not largest or not sorted:
        raise Unwritable("the smallest, or in no order")
    return f"topk({x}, {k}, {dim})"


def _searchsorted(row, values, out_int32=False, right=False, side=None, sorter=None):
    if side not in (None, "left", "right") or (right and side == "left"):
        raise Unwritable("a side")
    row = row if sorter is None else f"take_along({row}, {sorter}, -1)"
    return _cast(f"searchsorted({row}, {values}, {right or side == 'right'})", torch.int32 if out_int32 else None)


def _along(x, dim, item):
    if not -len(x.shape) <= dim < len(x.shape):
        return f"flip({x}, {dim})"  # any builtin that checks the axis
    return f"{x}[{':, ' * (dim % len(x.shape))}{item}]"


def _narrow(x, dim, start, length):
    if not isinstance(start, int) or length < 0:
        raise Unwritable("a tensor as a bound, or a negative length")
    return _along(x, dim, f"{start}:{'' if start < 0 and start + length == 0 else start + length}")


def _shape(sizes):
    return list(sizes[0] if len(sizes) == 1 and not isinstance(sizes[0], int) else sizes)


def _conversion(dtype):
    return lambda x, memory_format=None: f"cast({x}, {dtype})"


def _clamp(x, min=None, max=None):
    return f"clamp({x}, {min}, {max})"


_OPERATORS = {"mul": "*", "true_divide": "/", "floor_divide": "//", "remainder": "%", "pow": "**"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS |= {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_OPERATORS |= {"bitwise_left_shift": "<<", "bitwise_right_shift": ">>"}
_FUNCTIONS = [
    "abs",
    "sign",
    "floor",
    "ceil",
    "round",
    "exp2",
    "log2",
    "exp",
    "expm1",
    "log",
    "log1p",
    "sqrt",
    "rsqrt",
    "sin",
    "cos",
    "tanh",
    "erf",
    "sigmoid",
]
_CONVERSIONS = {"bfloat16": "bf16", "half": "f16", "float": "f32", "double": "f64", "bool": "bool", "byte": "u8"}
_CONVERSIONS |= {"char": "i8", "short": "i16", "int": "i32", "long": "i64"}

COUNTERPARTS = {
    **{name: _unary(name) for name in _FUNCTIONS},
    **{name: _binary(f"{{}} {sign} {{}}") for name, sign in _OPERATORS.items()},
    **{name: _binary(f"{name}({{}}, {{}})") for name in ("maximum", "minimum")},
    **{name: _conversion(dtype) for name, dtype in _CONVERSIONS.items()},
    **{name: _reduction(name) for name in ("sum", "mean", "prod", "logsumexp", "argmax", "argmin")},
    **{name + variant: _softmax(name) for name in ("softmax", "log_softmax") for variant in ("", ".with_dtype")},
    "add": _scaled("{} + {}"),
    "sub": _scaled("{} - {}"),
    "neg": _unary("-"),
    "bitwise_not": _unary("~"),
    "where": lambda a, condition, b: f"where({condition}, {a}, {b})",
    "clamp": _clamp,
    "nn.functional.relu": _unary("relu"),
    "nn.functional.silu": _unary("silu"),
    "nn.functional.softplus": _softplus,
    "nn.functional.gelu": lambda x, approximate="none": f"gelu({x}, {approximate!r})",
    "nn.functional.layer_norm": _layer_norm,
    "nn.functional.rms_norm": _rms_norm,
    "amax": _reduction("max"),
    "amin": _reduction("min"),
    "max.reduction_no_dim": _reduction("max"),
    "min.reduction_no_dim": _reduction("min"),
    "any": _logical("any"),
    "all": _logical("all"),
    "var": _var,
    "var.unbiased": _var,
    "cat": lambda xs, dim=0: f"concat({xs}, {dim})",
    "stack": lambda xs, dim=0: f"stack({xs}, {dim})",
    "split": _split,
    "split.list_args": _split,
    "split_with_sizes": _split,
    "unbind": lambda x, dim=0: f"unbind({x}, {dim})",
    "narrow": _narrow,
    "select": _along,
    "slice": lambda x, dim=0, start=None, end=None, step=1: _along(x, dim, f"{start}:{end}:{step}"),
    "reshape": lambda x, *sizes: f"reshape({x}, {_shape(sizes)})",
    "permute": lambda x, *axes: f"permute({x}, {_shape(axes)})",
    "transpose": lambda x, a, b: f"transpose({x}, {a}, {b})",
    "squeeze": _squeeze,
    "squeeze.multiple": _squeeze,
    "unsqueeze": lambda x, dim: f"unsqueeze({x}, {dim})",
    "broadcast_to": lambda x, sizes: f"broadcast({x}, {list(sizes)})",
    "expand": lambda x, *sizes: f"broadcast({x}, {_shape(sizes)})",
    "flip": lambda x, dims: f"flip({x}, {dims})",
    "roll": _roll,
    "constant_pad_nd": lambda x, pad, value=0: _pad(x, pad, value=value),
    "nn.functional.pad.constant": _pad,
    "tile": _tile,
    "repeat_interleave": _repeat_interleave,
    "index_select": lambda x, dim, index: f"take({x}, reshape({index}, [-1]), {dim})",
    "take": lambda x, index: f"take(reshape({x}, [-1]), {index})",
    "take_along_dim": _take_along,
    "gather": _gather,
    "index_copy": lambda x, dim, index, values: f"put({x}, reshape({index}, [-1]), {values}, {dim})",
    "cumsum": lambda x, dim, dtype=None: _cast(f"cumsum({_cast(x, dtype)}, {dim})", dtype),
    "topk": _topk,
    "searchsorted": _searchsorted,
    "full": lambda sizes, value, dtype, **options: f"full({list(sizes)}, {value}, {_dtype(dtype)})",
}
