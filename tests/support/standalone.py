"""Runs checks on exported modules in a process that interprets Triton and cannot import topsc."""

import importlib.util
import inspect
import json
import os
import subprocess
import sys
import textwrap
import traceback
import warnings
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def export(folder, spec, *words):
    """The path of the module that the command line writes for a spec's text, or for its file."""
    from topsc.cli import main

    if isinstance(spec, str):
        (folder / "ops.tops").write_text(spec, encoding="utf-8")
        spec = folder / "ops.tops"
    assert main([str(spec), *words, "-o", str(folder / "kernels.py")]) == 0
    return folder / "kernels.py"


def lint(path, *options):
    result = subprocess.run([sys.executable, "-m", "ruff", "check", "--no-cache", *options, path], capture_output=True)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


def load(path):
    """The module, with the names of the kernels that it launches collecting in its `launched`."""
    spec = importlib.util.spec_from_file_location("kernels", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.launched = []
    if launch := vars(module).get("_launch"):
        module._launch = lambda kernel, *rest, **more: (module.launched.append(kernel.__name__), launch(kernel, *rest, **more))
    return module


class Standalone:
    """Called with a module's path and a function of that module, which sees only this file's names, torch and pytest."""

    def __init__(self):
        self.process = subprocess.Popen(
            [sys.executable, __file__],
            env=os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(BENCHMARKS)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __call__(self, path, check, *arguments):
        lint(path, "--isolated")
        source = textwrap.dedent(inspect.getsource(check))
        print(json.dumps([str(path), check.__name__, source, arguments]), file=self.process.stdin, flush=True)
        failure = json.loads(self.process.stdout.readline())
        assert failure is None, failure

    def close(self):
        self.process.communicate()


def agree(op, reference, *arguments, used=None, tolerance=None, **keywords):
    """Compares results and gradients with those of float64. `used` numbers the results that get a cotangent."""
    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only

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
    pairs = [pair for at, pair in enumerate(pairs) if pair[1].requires_grad and (used is None or at in used)]
    if pairs:
        cotangents = [torch.randn(got.shape).to(got.dtype) for got, _ in pairs]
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


def spaced(tensor):
    """The same values with gaps between them, off any 16-byte boundary, and with the axes reversed in memory."""
    room = tensor.new_zeros([2 * size + 1 for size in reversed(tensor.shape)])
    view = room[tuple(slice(1, None, 2) for _ in tensor.shape)].permute(list(reversed(range(tensor.ndim))))
    return view.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def leaf(*shape, dtype=None):
    import torch

    return torch.randn(shape, dtype=dtype).requires_grad_()


def _serve():
    sys.modules["topsc"] = None
    answers, sys.stdout = sys.stdout, sys.stderr
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about lanes that a mask drops
    import pytest
    import torch

    for line in sys.stdin:
        path, name, source, arguments = json.loads(line)
        names = {**globals(), "torch": torch, "pytest": pytest}
        torch.manual_seed(0)
        try:
            script = Path(path).with_name("check.py")
            script.write_text(source, encoding="utf-8")
            exec(compile(source, script, "exec"), names)
            names[name](load(path), *arguments)
            failure = None
        except BaseException:
            failure = traceback.format_exc()
        print(json.dumps(failure), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
