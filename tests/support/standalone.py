"""Runs tests of exported modules in a process that cannot import topsc. It interprets their kernels, or runs PTX."""

import contextlib
import functools
import gc
import importlib.util
import inspect
import os
import pickle
import runpy
import subprocess
import sys
import traceback
import uuid
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

PROJECT = Path(__file__).parents[2] / "pyproject.toml"


def export(folder, spec, *words):
    """The module that the command line writes for a spec's text or file. It must pass ruff's rules, and topsc's."""
    from topsc.cli import main

    path = folder / "kernels.py"
    if isinstance(spec, str):
        (folder / "ops.tops").write_text(spec, encoding="utf-8")
        spec = folder / "ops.tops"
    assert main([str(spec), *words, "-o", str(path)]) == 0
    for rules in ("--isolated", f"--config={PROJECT}"):
        result = subprocess.run([sys.executable, "-m", "ruff", "check", "--no-cache", rules, path], capture_output=True)
        assert result.returncode == 0, (result.stdout + result.stderr).decode()
    return path


def load(path):
    """The module, with the names of the kernels that it launches collecting in its `launched`."""
    spec = importlib.util.spec_from_file_location(f"exported_{uuid.uuid4().hex}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.launched = []
    if launch := vars(module).get("_launch"):

        def noted(kernel, programs, *rest, **options):
            module.launched += [kernel.__name__] if programs else []
            launch(kernel, programs, *rest, **options)

        module._launch = noted
    return module


def exported(spec, *words):
    """Makes a test run in the other process, with the exported module as its first argument.

    In place of a spec and words, give a function of the test's parameters that returns them.
    """

    def decorate(check):
        @functools.wraps(check)
        def test(standalone, **parameters):
            standalone.run(check, parameters, *(spec(**parameters) if callable(spec) else (spec, *words)))

        first, *others = inspect.signature(check).parameters.values()
        test.__signature__ = inspect.Signature([first.replace(name="standalone"), *others])
        return test

    return decorate


class Standalone:
    """The other process, and the modules written for it."""

    def __init__(self, new_folder, compiled=False):
        self.compiled = compiled
        self.module = functools.cache(lambda spec, *words: export(new_folder(), spec, *words))
        self.process = None

    def run(self, check, parameters, spec, *words):
        if self.process is None or self.process.poll() is not None:
            self.process = subprocess.Popen(
                [sys.executable, __file__],
                env=os.environ | {"TRITON_INTERPRET": str(int(not self.compiled)), "CUDA_VISIBLE_DEVICES": ""},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        request = sys.path, inspect.getfile(check), check.__name__, self.module(spec, *words), parameters
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        failure = pickle.load(self.process.stdout)
        assert failure is None, failure

    def close(self):
        if self.process is not None:
            self.process.communicate()


def agree(op, reference, *arguments, used=None, tolerance=None, **keywords):
    """Compares results and gradients with those of float64. `used` numbers the results that get a cotangent."""

    def widened(tensor):
        return tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor

    def close(got, want):
        limit = tolerance or (4e-2 if any(t.dtype.is_floating_point and t.itemsize < 4 for t in given) else 2e-5)
        scale = max(want.detach().double().nan_to_num(0, 0, 0).abs().max().item(), 1) if want.numel() else 1
        torch.testing.assert_close(got.double(), want.double(), rtol=limit, atol=limit * scale, equal_nan=True)

    wide = tree_map_only(torch.Tensor, widened, (arguments, keywords))
    given, wides = ([t for t in tree_leaves(each) if torch.is_tensor(t)] for each in ((arguments, keywords), wide))
    results = op(*arguments, **keywords)
    pairs = list(zip(tree_leaves(results), tree_leaves(reference(*wide[0], **wide[1])), strict=True))
    for got, want in pairs:
        close(got, want)
    assert [got.requires_grad for got, _ in pairs] == [want.requires_grad for _, want in pairs]
    pairs = [pair for at, pair in enumerate(pairs) if pair[1].requires_grad and (used is None or at in used)]
    if pairs:
        cotangents = [torch.randn(got.shape).to(got) for got, _ in pairs]
        ours, theirs = (
            torch.autograd.grad(
                [pair[side] for pair in pairs],
                [t for t in inputs if t.requires_grad],
                [cotangent.to(pair[side].dtype) for cotangent, pair in zip(cotangents, pairs, strict=True)],
                allow_unused=True,
            )
            for side, inputs in enumerate((given, wides))
        )
        for got, want in zip(ours, theirs, strict=True):
            assert got is not None or want is None
            if got is not None:
                close(got, torch.zeros_like(got) if want is None else want)
    return results


def assert_like_its_reference(op, case, sizes, dtype):
    """For a case that may write in place: the arguments afterwards are compared too."""

    def outcome(function, dtype):
        given = case.arguments(sizes, dtype)
        results = [y for y in tree_leaves(function(*given.values())) if y is not None]
        tensors, live = list(filter(torch.is_tensor, tree_leaves(given))), [y for y in results if y.requires_grad]
        torch.manual_seed(1)
        cotangents = [torch.randn(y.shape).bfloat16().to(y.dtype) for y in live]
        gradients = torch.autograd.grad(live, [x for x in tensors if x.requires_grad], cotangents) if live else ()
        return [*results, *tensors, *gradients]

    for got, want in zip(outcome(op, dtype), outcome(case.reference, torch.float64), strict=True):
        tolerance = 0 if not got.is_floating_point() else 2e-5 if dtype.itemsize > 2 else 1e-2
        assert got.shape == want.shape
        assert (got.double() - want.double()).norm() <= tolerance * want.double().norm()


def spaced(tensor):
    """The same values with gaps between them, off any 16-byte boundary, and with the axes reversed in memory."""
    room = tensor.new_zeros([2 * size + 1 for size in reversed(tensor.shape)])
    view = room[tuple(slice(1, None, 2) for _ in tensor.shape)].permute(list(reversed(range(tensor.ndim))))
    return view.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def words_for(arguments, constants=()):
    """The words of a command line that tune for exactly this call."""
    words = []
    for name, value in arguments.items():
        if tensors := [item for item in tree_leaves(value) if torch.is_tensor(item)]:
            words.append(f"{name}={','.join('x'.join(map(str, item.shape)) for item in tensors)}")
            order = sorted(range(tensors[0].ndim), key=lambda axis: -tensors[0].stride(axis))
            words += ["--order", f"{name}={','.join(map(str, order))}"] if order != sorted(order) else []
            words += ["--no-grad", name] if name in constants else []
        else:
            words.append(f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}")
    return words


def without_gaps(arguments):
    """Dense copies, with the same order of axes in memory. A tuned plan serves only such tensors."""
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), arguments)


def leaf(*shape, dtype=None):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def _serve():
    sys.modules["topsc"] = None
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about lanes that a mask drops
    tests, modules = functools.cache(runpy.run_path), functools.cache(load)
    while sys.stdin.buffer.peek():
        sys.path[:], file, name, path, parameters = pickle.load(sys.stdin.buffer)
        torch.manual_seed(0)
        try:
            (module := modules(path)).launched.clear()
            tests(file)[name].__wrapped__(module, **parameters)
            failure = None
        except BaseException:
            failure = traceback.format_exc()
        pickle.dump(failure, answers)
        answers.flush()


def _driver():
    if os.environ["TRITON_INTERPRET"] == "1":
        return contextlib.nullcontext()
    import executor

    gc.freeze()  # the executor looks for tensors among the objects that are not frozen, at each launch
    return executor.emulated()


if __name__ == "__main__":
    with _driver():
        _serve()
