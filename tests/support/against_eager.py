"""Runs PyTorch code twice, as it is and fused, and compares all that a caller can see."""

import contextlib
import copy
import itertools
import re
import warnings

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import topsc

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def assert_near(actual, expected, what, floor=1.0, tolerance=None):
    """The error is relative to the largest finite element, or to `floor`: an element may be a sum that cancels."""
    assert (actual is None) == (expected is None), f"{what} is None in only one run"
    if expected is not None:
        tolerance = tolerance or TOLERANCES.get(expected.dtype, 0)
        sizes = expected.detach().abs().nan_to_num(0, 0, 0) if tolerance and expected.numel() else torch.zeros(())
        bound = tolerance * max(floor, sizes.max().item())
        torch.testing.assert_close(actual, expected, rtol=0, atol=bound, equal_nan=True, msg=lambda m: f"{what}: {m}")


def _twins(arguments):
    """Copies with the same strides, which share memory where the originals do."""
    memo = {}
    return tree_map_only(torch.Tensor, lambda tensor: copy.deepcopy(tensor, memo), arguments)


def _sharing(found):
    memory = [tensor.untyped_storage()._cdata if tensor.numel() else object() for tensor in found]
    return [(i, j) for i, j in itertools.combinations(range(len(found)), 2) if memory[i] == memory[j]]


def steps(tensor):
    return [step for step, extent in zip(tensor.stride(), tensor.shape, strict=True) if extent > 1 and tensor.numel()]


def _observed(function, arguments):
    arguments = _twins(arguments)
    torch.manual_seed(1)
    results, given = tensors(function(*arguments)), tensors(arguments)
    roots = [result for result in results if result.requires_grad and torch.is_grad_enabled()]
    leaves = [tensor for tensor in given if tensor.requires_grad]
    cotangents = [torch.randn(root.shape).to(root.dtype) for root in roots]
    gradients = torch.autograd.grad(roots, leaves, cotangents, allow_unused=True) if roots and leaves else []
    return results, given, gradients


def assert_same_call(function, fused, *arguments, tolerance=None):
    """Results, their strides and aliasing, what became of the arguments, and the gradients."""
    expected = _observed(function, arguments)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "topsc")
        actual = _observed(fused, arguments)
    for kind, ours, theirs in zip(("result", "argument", "gradient"), actual, expected, strict=True):
        for index, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
            assert_near(mine, other, f"{kind} {index}", tolerance=tolerance)
    for index, (mine, other) in enumerate(zip(actual[0], expected[0], strict=True)):
        assert steps(mine) == steps(other), f"result {index} has strides {mine.stride()}, not {other.stride()}"
        assert mine.requires_grad == other.requires_grad, f"result {index} differs in requires_grad"
    assert _sharing(actual[0] + actual[1]) == _sharing(expected[0] + expected[1])


def checked(function, *arguments, tolerance=None):
    """Compares one call in the interpreter, and explains it."""
    fused = topsc.fuse(function)
    with topsc.backend("interpret"):
        assert_same_call(function, fused, *arguments, tolerance=tolerance)
    return topsc.explain(fused, *_twins(arguments))


def _step(model, batch, autocast):
    torch.manual_seed(1)
    with torch.autocast(tensors(batch)[0].device.type, torch.bfloat16, enabled=autocast):
        outputs = model(**batch)
    outputs["loss"].backward()
    values = {"loss": outputs["loss"], "logits": outputs["logits"], **dict(model.named_buffers())}
    return values, {name: weight.grad for name, weight in model.named_parameters()}


def assert_same_step(model, batch, autocast=False, backend="interpret"):
    """The loss, the logits, every buffer and every parameter's gradient."""
    fused = topsc.fuse(copy.deepcopy(model))
    with topsc.backend(backend), warnings.catch_warnings():
        warnings.filterwarnings("error", "topsc")
        actual = _step(fused, batch, autocast)
    expected = _step(model, batch, autocast)
    tolerance = TOLERANCES[torch.bfloat16 if autocast else torch.float32]
    # A gradient that is zero in exact arithmetic, such as that of a key's bias, is all rounding error.
    noise = max(gradient.abs().max().item() for gradient in expected[1].values() if gradient is not None) / 100
    for ours, theirs, floor in zip(actual, expected, (0, noise), strict=True):
        for name, value in theirs.items():
            is_float = value is not None and value.is_floating_point()
            assert_near(ours[name], value, name, floor, tolerance if is_float else None)


@contextlib.contextmanager
def heavy_calls():
    """Each matrix product and attention that runs: its name, its tensors' shapes and strides, and its settings."""
    calls = []

    def outline(value):
        return (tuple(value.shape), value.stride()) if isinstance(value, torch.Tensor) else value

    class Noting(TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return True

        @torch.compiler.disable
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if re.search(r"mm\b|attention", str(op)) and all(type(x) is not FakeTensor for x in tensors(args)):
                calls.append((str(op), *map(outline, [*args, *(kwargs or {}).values()])))
            return op(*args, **kwargs or {})

    with Noting():
        yield calls
