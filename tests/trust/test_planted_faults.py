"""Faults planted in a copy of the compiler, one at a time, each fail the tests."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CATCHERS = ["tests/codegen/test_schedules.py", "tests/trust/test_random_programs.py"]
FAULTS = {
    "an offset off by one": (
        "codegen/lower/lowering.py",
        "place[axis] * step + start)",
        "place[axis] * step + start + 1)",
    ),
    "a dropped mask": ("codegen/kernel/loops.py", "if dim in self.tiling.unmasked or", "if dim.lane or"),
    "a wrong gradient sign": ("dsl/elementwise.py", "-(g * y).over(b)", "(g * y).over(b)"),
    "padding in a reduction": ("codegen/kernel/reductions.py", 'if live is None or self.op == "var":', "if True:"),
    "a late select": ("codegen/lower/lowering.py", 'Holds((compare("<", index,', 'Holds((compare("<", index - 1,'),
    "a guard that is not recorded": (
        "dsl/symbolic/facts.py",
        "self._guards.append(relation if answer else ~relation)",
        "pass",
    ),
    "a shuffled interleaving": ("codegen/kernel/expressions.py", "in zip(even, odd, strict=True)", "in (even, odd)"),
    "a loop that skips its first block": ("codegen/emit/printer.py", '">= 0"', '"> 0"'),
    "splits that overwrite each other": ("codegen/schedule/partials.py", "start + first * strides[0]", "start"),
    "a variance that forgets its splits' means": (
        "codegen/schedule/partials.py",
        'apply("add", spread, between)',
        "spread",
    ),
    "a permutation that is not inverted": ("codegen/lower/lowering.py", "place[axes.index(axis)]", "place[axes[axis]]"),
    "a negative index that does not wrap": ("codegen/kernel/expressions.py", 'infix(index, "+", extent)', "index"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_has_one_place_to_go(fault):
    path, right, _ = FAULTS[fault]
    assert (ROOT / path).read_text().count(right) == 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(fault, tmp_path):
    package = shutil.copytree(ROOT / "src" / "topsc", tmp_path / "topsc")
    path, right, wrong = FAULTS[fault]
    (package / path).write_text((ROOT / path).read_text().replace(right, wrong))
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "TOPSC_TEST_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=line", "-p", "no:cacheprovider", *CATCHERS]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == pytest.ExitCode.TESTS_FAILED, done.stdout
