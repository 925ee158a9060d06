"""A program that uses topsc where Triton cannot be imported. It prints, as JSON, how each use ended.

One process serves them all, since importing torch takes longer than any of them.
"""

import dataclasses
import json
import os
import pickle
import sys
import traceback
from pathlib import Path
from unittest import mock

sys.modules["triton"] = None

import command_line  # noqa: E402
import torch  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import topsc  # noqa: E402
from topsc.runtime.launch import machines  # noqa: E402

swiglu = topsc.loads(command_line.SPEC).swiglu


class Gate(torch.nn.Module):
    def forward(self, x):
        return swiglu(x)


def eager(x):
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def agrees(function):
    x = torch.randn(3, 8, requires_grad=True)
    for _ in range(2):  # the second call takes the quick way
        got, want = function(x), eager(x)
        assert_close((got, *torch.autograd.grad(got.sum(), x)), (want, *torch.autograd.grad(want.sum(), x)))


def exported():
    x = torch.randn(3, 8)
    assert_close(torch.export.export(Gate(), (x,)).module()(x), eager(x))


def inspected():
    found = swiglu.inspect(torch.ones(3, 8, requires_grad=True))
    (launch,) = found.forward
    assert (launch.bytes_read, launch.bytes_written) == (3 * 8 * 4, 3 * 4 * 4)
    assert "@triton.jit" in launch.source and "iframe" in found._repr_html_()


def on(backend, function):
    with topsc.backend(backend):
        function(torch.ones(3, 8))


USES = {
    "op": lambda: agrees(swiglu),
    "fuse": lambda: agrees(topsc.fuse(eager)),
    "compile": lambda: agrees(torch.compile(Gate(), backend="aot_eager", fullgraph=True)),
    "export": exported,
    "pickle": lambda: agrees(pickle.loads(pickle.dumps(swiglu))),
    "inspect": inspected,
    "interpret": lambda: on("interpret", swiglu),
    "triton": lambda: on("triton", swiglu),
    "fused kernels": lambda: on("interpret", topsc.fuse(eager)),
    "gpu": lambda: machines.machine_for("triton", torch.device("cuda", 0)),
    "ptx": lambda: swiglu.inspect(torch.ones(3, 8)).forward[0].ptx,
}


def ending(use):
    try:
        use()
    except topsc.TopsError as error:
        return str(error)
    except Exception:
        return traceback.format_exc()
    return "ok"


def command(line):
    """Leading words of the form NAME=value go to the environment, and GPU=1 has PyTorch see a GPU."""
    before, _, words = line.partition("topsc ")
    settings = dict(word.split("=") for word in before.split())
    with mock.patch.dict(os.environ, settings), mock.patch("torch.cuda.is_available", lambda: "GPU" in settings):
        return dataclasses.asdict(command_line.topsc(*words.split()))


if __name__ == "__main__":
    Path("mlp.tops").write_text(command_line.SPEC)
    print(
        json.dumps({name: ending(use) for name, use in USES.items()} | {line: command(line) for line in sys.argv[1:]})
    )
