"""`--package`: the folder with pip and with `kernels`, its own test, and the user's files around it."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from command_line import topsc
from safetensors.torch import load_file

from topsc.export.package import cases

SPEC = """\
op swiglu(x: [..., 2*H]) { gate, up = split(x, axis=-1); return silu(gate) * up }
op drop(x: [N, D], lambda: float = 0.5) { require 0 < lambda; require lambda < 1; return dropout(x, lambda), D }
op append(mut cache: [L, D], new: [S, D], at: i64[S]) { cache[at] = new }
op max(xs: list[N], bias: [N] = None) { return [x > 0 for x in xs] }
"""
WORDS = ["xs=2", "N=64", "D=16", "L=64", "S=8", "H=512", "...=16"]
SMALL = "op twice(x: [N]) { return x * 2 }"
MODULE = "build/torch-universal/__init__.py"
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "-q"]


def package(folder, *words, spec=SMALL):
    return topsc("build", "-", "--package", folder, *(words or ["N=64"]), stdin=spec)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def python(*words, **options):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "TRITON_INTERPRET": "1"}
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, env=environment, **options)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages") / "My_Ops"
    outcome = package(folder, *WORDS, spec=SPEC)
    assert outcome.status == 0 and "imported as my_ops" in outcome.err and "warning" not in outcome.err
    return folder


def test_pip_installs_it_and_kernels_loads_it_beside_another_of_its_name(made, tmp_path):
    folder = shutil.copytree(made, tmp_path / "my-ops")
    done = python("-m", "pip", "install", *OFFLINE, "--target", tmp_path / "site", folder)
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in (tmp_path / "site").iterdir()) == ["my_ops", "my_ops-0.1.0.dist-info"]
    assert os.listdir(folder / "build") == ["torch-universal"]
    assert package(tmp_path / "other", "N=64", "--package-name", "my-ops").status == 0
    code = """
import sys
sys.modules["topsc"] = None
sys.path.insert(0, "site")
from pathlib import Path
import kernels, my_ops, torch

for ops in (my_ops, kernels.get_local_kernel(Path("my-ops")), kernels.get_local_kernel(Path("my-ops"))):
    x = torch.randn(2, 3, 8, requires_grad=True)
    got, want = ops.swiglu(x), torch.nn.functional.silu(x[..., :4]) * x[..., 4:]
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in (got, want)))
assert kernels.get_local_kernel(Path("other")).twice(torch.ones(3)).tolist() == [2, 2, 2]
"""
    done = python("-c", code, cwd=tmp_path)
    assert done.returncode == 0 and "digest" not in done.stderr, done.stderr


def test_its_test_runs_every_kernel_without_topsc_and_fails_for_a_wrong_one(made, tmp_path):
    folder = shutil.copytree(made, tmp_path / "ops")
    (folder / "conftest.py").write_text("""
import sys
sys.modules["topsc"] = None
import pytest
from triton.runtime.interpreter import InterpretedFunction

def run(self, *arguments, real=InterpretedFunction.run, **options):
    print("launched", self.fn.__name__)
    real(self, *arguments, **options)
    for tensor in arguments if self.fn.__name__.startswith(spoilt) else ():
        if hasattr(tensor, "data") and tensor.is_floating_point():
            tensor.data.mul_(1.03)

InterpretedFunction.run = run

@pytest.fixture(autouse=True, params=["nothing", "swiglu_forward", "swiglu_backward", "append_forward"])
def spoil(request):
    global spoilt
    spoilt = request.param
""")
    chosen = "nothing or swiglu_ and swiglu- or append_forward and append-"
    done = python("-m", "pytest", "-qs", "-rA", "--tb=no", "-k", chosen, cwd=folder)
    ends = [line.split()[:2] for line in done.stdout.splitlines() if line.startswith(("PASSED", "FAILED"))]
    names = json.loads((folder / "tests" / "cases.json").read_text())
    assert {name.partition("-")[0] for name in names} == {"swiglu", "drop", "append", "max"}
    assert sum("nothing]" in test for _, test in ends) == len(names) and len(ends) == len(names) + 6, done.stdout
    assert all((end == "PASSED") == ("nothing]" in test) for end, test in ends), done.stdout
    for kernel in ("forward", "backward", "forward_general", "backward_general"):
        assert f"launched swiglu_{kernel}\n" in done.stdout


def test_the_stored_values_are_pytorchs(made):
    case = json.loads((made / "tests" / "cases.json").read_text())["swiglu-general"]
    stored = load_file(made / "tests" / "references.safetensors")
    x, g, y, dx = (
        stored[entry["values"]].view(entry["shape"]).double()
        for part in ("arguments", "cotangents", "results", "gradients")
        for entry in case[part].values()
    )
    gate, up = x.requires_grad_().chunk(2, -1)
    (want := torch.nn.functional.silu(gate) * up).backward(g)
    torch.testing.assert_close([y, dx], [want, x.grad], rtol=1e-7, atol=0)


def test_the_same_words_give_the_same_bytes_and_the_module_of_a_plain_export(made, tmp_path):
    (tmp_path / "ops.tops").write_text(SPEC)
    with open(tmp_path / "ops.tops") as spec:
        python("-m", "topsc", "-", *WORDS, "--package", tmp_path / "my-ops", stdin=spec, check=True)
    assert contents(tmp_path / "my-ops") == contents(made)
    assert topsc("build", "-", *WORDS, stdin=SPEC).out == (made / MODULE).read_text()


def test_a_call_too_large_to_work_out_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "_LARGEST", 8)
    assert "warning: twice-tuned is not tested" in package(tmp_path / "ops").err


def test_a_specs_text_stays_text(tmp_path):
    spec = "op größe(x: [N], mode: str = \"``` <b> {name} '''\") { return x * 2 }"
    assert package(tmp_path / "ops", spec=f'# """ ```\n{spec}').status == 0
    written = contents(tmp_path / "ops")
    assert [line[:9] for line in written["README.md"].decode().splitlines() if "<b>" in line] == ["    größe"]
    assert json.loads(written["tests/cases.json"])["größe-tuned"]["arguments"]["mode"] == "``` <b> {name} '''"
    assert [name for name, data in written.items() if b"<b>" in data and name.endswith((".py", ".toml"))] == [MODULE]


@pytest.mark.parametrize(("folder", "name"), [("Café ops.v2", "cafe-ops-v2"), ('a"\nb', "a-b"), ("ops/", "ops")])
def test_a_folders_name_becomes_a_packages(tmp_path, folder, name):
    assert package(f"{tmp_path}/{folder}").status == 0
    assert tomllib.loads((tmp_path / folder / "pyproject.toml").read_text())["project"]["name"] == name


@pytest.mark.parametrize("folder", ["2fast", "k", "核心", "class", "json", "kernels", "Torch"])
def test_a_name_that_cannot_serve_is_refused(tmp_path, folder):
    outcome = package(tmp_path / folder)
    assert outcome.status == 2 and repr(folder) in outcome.err and "--package-name" in outcome.err
    assert not os.listdir(tmp_path)


def test_writing_again_updates_what_topsc_wrote_and_keeps_the_users_files(tmp_path):
    folder = tmp_path / "ops"
    folder.mkdir()
    mine = {"README.md": b"mine", "LICENSE": b"mine"}
    for name, data in mine.items():
        (folder / name).write_bytes(data)
    assert "kept your own" in package(folder).err
    mine["pyproject.toml"] = (folder / "pyproject.toml").read_bytes().replace(b"0.1.0", b"2.0")
    (folder / "pyproject.toml").write_bytes(mine["pyproject.toml"])
    for words in (["N=64"], ["N=64", "--force"]):
        assert package(folder, *words, spec=SMALL.replace("twice", "double")).status == 0
        assert mine.items() <= contents(folder).items() and "def double(" in (folder / MODULE).read_text()


@pytest.mark.parametrize("name", [MODULE, "tests/test_ops.py", "pyproject.toml", ".topsc-package.json"])
@pytest.mark.parametrize("is_new", [True, False])
def test_a_file_of_the_users_stops_all_writing_unless_forced(tmp_path, name, is_new):
    folder = tmp_path / "ops"
    assert is_new or package(folder, "N=32", "--package-name", "earlier").status == 0
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text("mine")
    before, outcome = contents(folder), package(folder)
    assert outcome.status == 2 and str(folder / name) in outcome.err and contents(folder) == before
    assert package(folder, "N=64", "--force").status == 0 and (folder / name).read_text() != "mine"


def test_not_even_force_replaces_the_spec_or_a_file_in_a_folders_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ops/tests").mkdir(parents=True)
    Path("small.tops").write_text(SMALL)
    Path("ops/tests/cases.json").symlink_to(tmp_path / "small.tops")
    assert "is the spec itself" in topsc("small.tops", "--package", "ops", "--force").err
    Path("ops/build").write_text("mine")
    for folder in ("ops", "ops/build", "ops/build/inner"):
        assert "is not a folder" in package(folder, "N=64", "--force").err
    assert contents(Path("ops")) == {"build": b"mine", "tests/cases.json": SMALL.encode()}
