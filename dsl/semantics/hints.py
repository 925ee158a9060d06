"""What a user probably meant by a name that does not exist."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from topsc.grammar import syntax

_LEFT_TO_PYTORCH = "matrix products, convolution, pooling, sorting and scans are left to PyTorch"
_OTHER_NAMES = {
    "cat concatenate hstack vstack": "write concat([a, b], axis=...)",
    "chunk tensor_split array_split": "write split(x, parts=K, axis=...), or a, b = split(x, axis=...)",
    "unstack": "write unbind(x, axis)",
    "expand broadcast_to expand_as": "write broadcast(x, shape)",
    "expand_dims": "write unsqueeze(x, axis)",
    "flatten unflatten": "write reshape(x, shape); one size may be -1",
    "swapaxes": "write transpose(x, a, b)",
    "movedim moveaxis": "write permute(x, axes)",
    "repeat": "write tile(x, n, axis) or repeat_interleave(x, n, axis)",
    "gather take_along_dim take_along_axis": "write take_along(x, index, axis)",
    "index_select embedding": "write take(x, index, axis)",
    "narrow select slice": "slice it, as in x[:, a:b]",
    "masked_fill": "write where(mask, value, x)",
    "clip clamp_min clamp_max": "write clamp(x, min, max)",
    "amax reduce_max": "write max(x, axis)",
    "amin reduce_min": "write min(x, axis)",
    "reduce_sum": "write sum(x, axis)",
    "reduce_mean": "write mean(x, axis)",
    "std": "write sqrt(var(x, axis))",
    "pow square": "write x ** n",
    "swish": "write silu(x)",
    "zeros ones zeros_like ones_like": "write full(shape, value, dtype)",
    "to astype type": "write cast(x, dtype)",
    "size numel": "write shape(x), or use the names in the parameter's shape",
    "contiguous clone": "leave it out: every result is a new dense tensor",
    "stop_gradient": "write detach(x)",
    "isnan": "write x != x",
    "isinf isfinite": "compare abs(x) with inf",
    "ceil": "write -floor(-x), or (a + b - 1) // b for sizes",
    "round": "write floor(x + 0.5), which rounds a tie up",
    "reciprocal": "write 1 / x",
    "exp2": "write 2 ** x",
    "log2 log10": "write log(x) / log(base)",
    "leaky_relu": "write where(x > 0, x, slope * x)",
    "logsigmoid log_sigmoid": "write -softplus(-x)",
    "norm": "write sqrt(sum(x * x, axis))",
    "tril triu": "compare positions: where(arange(N)[:, None] >= arange(M), x, 0)",
    "one_hot": "write index[..., None] == arange(n)",
    "reversed": "write xs[::-1]",
    "pi": "write 3.141592653589793",
    "null none nil": "write None",
    "fp16": "write f16",
    "fp32": "write f32",
    "fp64": "write f64",
    "matmul mm bmm dot einsum linear conv1d conv2d sort topk cumsum cumprod": _LEFT_TO_PYTORCH,
}
_HINTS = {name: hint for names, hint in _OTHER_NAMES.items() for name in names.split()}
_KEYWORDS = {
    **dict.fromkeys(("dim", "dims", "axes"), "axis"),
    **dict.fromkeys(("keepdim", "keep_dims"), "keepdims"),
    **dict.fromkeys(("chunks", "sections", "num_splits"), "parts"),
    "epsilon": "eps",
    "unbiased": "correction",
    "repeats": "n",
    "input": "x",
}
_MODULES = frozenset({"torch", "F", "nn", "np", "numpy", "tf", "jnp", "jax", "math", "tl", "topsc", "einops"})


def closest(name: str, known: Iterable[str]) -> str | None:
    names = [other for other in known if other.isidentifier() and other != name]
    same_letters = [other for other in names if other.lower() == name.lower()]
    matches = same_letters or difflib.get_close_matches(name[:100], names[:5000], n=1)
    return f"did you mean {matches[0]}?" if matches else None


def for_name(name: str, known: Iterable[str]) -> str | None:
    return _HINTS.get(name) or closest(name, known)


def for_conversion(dtype: str) -> str:
    """For a dtype that is called, as Python's own `float` and `int` are."""
    for_numbers = {"float": "; for a number, inf, -inf or n * 1.0", "int": "; for sizes, divide with //"}
    return f"write cast(x, {dtype}){for_numbers.get(dtype, '')}"


def for_keyword(name: str, known: list[str]) -> str:
    if _KEYWORDS.get(name) in known:
        return f"write {_KEYWORDS[name]}= in place of {name}="
    if name in ("dim", "dims") and "axes" in known:
        return f"write axes= in place of {name}="
    return closest(name, known) or f"its parameters are {', '.join(known) or 'none'}"


def for_attribute(node: syntax.Attribute, called: bool, known: Iterable[str]) -> tuple[str, str | None]:
    """The message and the hint for `x.name`."""
    root, names = node.value, set(known)
    while isinstance(root, syntax.Attribute):
        root = root.value
    if isinstance(root, syntax.Name) and root.name in _MODULES and root.name not in names:
        hint = f"drop the prefix: write {node.name}" if node.name in names else for_name(node.name, names)
        return f"there are no modules here, so `{node.value.span.text}.` means nothing", hint
    subject = root.name if isinstance(node.value, syntax.Name) and isinstance(root, syntax.Name) else "x"
    if node.name in ("T", "mT", "t"):
        hint = f"write transpose({subject}, -2, -1)"
    elif node.name in ("float", "half", "double", "bfloat16", "long", "int", "bool"):
        hint = f"write cast({subject}, {node.name})"
    elif node.name == "view":
        hint = f"write reshape({subject}, shape)"
    elif node.name in names:
        hint = f"write {node.name}({subject}{', ...' if called else ''})"
    else:
        hint = for_name(node.name, names)
    return f"tensors have no methods or attributes, so .{node.name} means nothing", hint
