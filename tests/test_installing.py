"""However topsc is installed, it holds every file and runs the main job from another folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LINKED = ["grammar", "dsl", "codegen", "runtime"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "-q"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files(folder):
    found = (
        Path(top, name).relative_to(folder) for top, _, names in os.walk(folder, followlinks=True) for name in names
    )
    return {path for path in found if "__pycache__" not in path.parts}


def package_from(source, checkout, folder):
    if source in ("wheel", "sdist"):
        run(sys.executable, "-c", f"import setuptools.build_meta as b; b.build_{source}({str(folder)!r})", cwd=checkout)
        return [*folder.glob("topsc-*")]
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run(*git, *step)
    if source == "a clone without links":
        run("git", "clone", "-c", "core.symlinks=false", checkout, folder / "clone")
        assert (folder / "clone" / "src" / "topsc" / "dsl").is_file()
        return [folder / "clone"]
    return [f"git+{checkout.as_uri()}"] if source == "git" else ["-e", checkout]


@pytest.mark.parametrize("source", ["wheel", "sdist", "git", "editable", "a clone without links"])
def test_an_installed_copy_runs_an_example(source, tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    for folder in ("src", *LINKED):
        ignored = shutil.ignore_patterns("__pycache__", "*.egg-info")
        shutil.copytree(ROOT / folder, checkout / folder, symlinks=True, ignore=ignored)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, checkout)
    run(sys.executable, "-m", "pip", "install", *OFFLINE, "--target", site, *package_from(source, checkout, tmp_path))

    # An editable install is one plain path, which an editor can follow.
    home = Path(next(site.glob("*.pth")).read_text().strip()) if source == "editable" else site
    assert files(home / "topsc") == files(ROOT / "src" / "topsc")
    assert {path.name.split("-")[0].removeprefix("__editable__.") for path in site.iterdir()} == {"bin", "topsc"}
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (home, site)))}}
    assert run(sys.executable, "-c", "import topsc; print(topsc.__file__)", **outside).startswith(str(home))
    printed = run(sys.executable, site / "bin" / "topsc", "run", ROOT / "examples" / "mlp.tops", "swiglu", **outside)
    assert printed.count("1.00x the floor") == 2
