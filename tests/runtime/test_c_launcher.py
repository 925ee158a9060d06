"""The launch path down to `cuLaunchKernelEx`, with nothing of Triton's replaced."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch


def test_ops_run_through_tritons_c_launcher_over_a_stub_libcuda(tmp_path):
    if torch.cuda.is_available():
        pytest.skip("the real libcuda is here, and test_gpu.py uses it")
    if not (shutil.which("gcc") and Path(sysconfig.get_path("include"), "Python.h").exists()):
        pytest.skip("needs gcc and Python's headers, as Triton's launcher does")
    script = Path(__file__).parents[1] / "support" / "through_the_launcher.py"
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-2]) >= 11
