"""Two real processes, with gloo on the loopback interface."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def torchrun(script, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", str(ROOT / script), *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_ddp_and_fsdp2_give_the_losses_of_plain_pytorch_in_one_process():
    example = "examples/train_distributed.py"
    printed = torchrun(example, "--backend=interpret", "--steps=3", "--batch=2", "--context=4")
    header, *rows = (line.split() for line in printed.splitlines()[-4:])
    single = runpy.run_path(str(ROOT / "examples" / "train_transformer.py"))
    want = list(single["train"](single["plain"](), (ROOT / example).read_bytes(), 3, 2, 4))
    assert header == ["step", "ddp", "fsdp"]
    for column in (1, 2):
        assert [float(row[column]) for row in rows] == pytest.approx(want, rel=1e-5)


def test_tensor_and_sequence_parallelism_give_pytorchs_gradients_eagerly_and_compiled():
    torchrun("tests/support/parallel_mlp.py")
