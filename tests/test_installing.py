"""A wheel and a git URL, installed outside the checkout, hold every file and run the main job."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = {"api": "", "grammar": "grammar", "dsl": "dsl", "codegen": "codegen", "runtime": "runtime"}
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "-q"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_an_example(source, tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "-w", tmp_path, checkout)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            run(*git, *step)
        package = f"git+{checkout.as_uri()}"
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, package)

    assert files(site / "topsc") == {inner / path for top, inner in FOLDERS.items() for path in files(ROOT / top)}
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "topsc"}
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import topsc; print(topsc.__file__)", **outside).startswith(str(site))
    printed = run(sys.executable, site / "bin" / "topsc", "run", ROOT / "examples" / "mlp.tops", "swiglu", **outside)
    assert printed.count("1.00x the floor") == 2
