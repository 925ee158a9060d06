"""With no Triton, or one that cannot serve, all that needs none works, and the rest says what to install."""

import ctypes
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import command_line
import pytest
import torch
from packaging.requirements import Requirement
from torch.overrides import TorchFunctionMode

import topsc
from topsc.runtime.host import installed, private
from topsc.runtime.launch import cache, evaluate, machines

ROOT = Path(__file__).parent.parent
MISSING = "needs Triton 3.6 or later, but Triton is not installed\nhint: "
WORKING = {
    "topsc check mlp.tops": "swiglu(x: [..., 2*H])",
    "topsc fmt --check mlp.tops": "",
    "topsc cache info": "holds",
    "topsc run mlp.tops swiglu": "Running PyTorch ops, and no kernel, since Triton is not installed",
    "GPU=1 TOPSC_BACKEND=torch topsc run mlp.tops swiglu": "1 of 1 op within the limits",
    "topsc show mlp.tops swiglu": "@triton.jit",
    "topsc show mlp.tops swiglu --arch gfx1100": "@triton.jit",
    "topsc explain mlp.tops swiglu": "1.00x the floor",
    "topsc explain mlp.tops swiglu --html -": "</html>",
    "topsc build mlp.tops swiglu": "@triton.jit",
}
REFUSED = [
    "topsc run mlp.tops --interpret",
    "TRITON_INTERPRET=1 topsc run mlp.tops",
    "TOPSC_BACKEND=triton topsc run mlp.tops",
    "GPU=1 topsc run mlp.tops",
    "topsc show mlp.tops swiglu --stage ptx",
    "topsc show mlp.tops swiglu --stage sass --arch gfx1100",
    "topsc bench mlp.tops swiglu",
]


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    command = [sys.executable, ROOT / "tests" / "support" / "without_triton.py", *WORKING, *REFUSED]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path_factory.mktemp("without"))
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("use", ["op", "fuse", "compile", "export", "pickle", "inspect"])
def test_the_torch_backend_and_the_counts_need_no_triton(endings, use):
    assert endings[use] == "ok"


@pytest.mark.parametrize("use", ["interpret", "triton", "fused kernels", "gpu", "ptx"])
def test_kernels_are_refused_with_the_cause_and_the_cure(endings, use):
    assert MISSING in endings[use] and "Traceback" not in endings[use]


@pytest.mark.parametrize("line", WORKING)
def test_a_command_that_needs_no_triton_works(endings, line):
    assert endings[line]["status"] == 0, endings[line]["err"]
    assert WORKING[line] in endings[line]["out"]


def test_explain_says_what_it_leaves_out(endings):
    assert "registers are left out, since Triton is not installed" in endings["topsc explain mlp.tops swiglu"]["err"]


@pytest.mark.parametrize("line", REFUSED)
def test_a_command_that_needs_triton_gives_one_error(endings, line):
    status, out, err = endings[line].values()
    assert (status, out, err.count("topsc: error: ")) == (1, "", 1)
    assert MISSING in err


def test_an_old_triton_is_an_error_for_kernels_alone(tmp_path):
    (tmp_path / "triton.py").write_text('__version__ = "3.5.1"')
    code = """
import sys, torch, topsc, topsc.cli
print(topsc.loads("op f(x: [N]) { return 2 * x }").f(torch.ones(1)).item())
sys.exit(topsc.cli.main(["run", sys.argv[1]]))
"""
    command = [sys.executable, "-c", code, ROOT / "examples" / "mlp.tops"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "2.0\n")
    assert done.stderr.startswith("topsc: error: running kernels needs Triton 3.6 or later, but Triton 3.5.1 is")


@pytest.fixture
def only_on_path(tmp_path, monkeypatch):
    """A folder that is the only place where `import triton` looks."""
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(installed, "absence", installed.absence.__wrapped__)
    monkeypatch.setattr(installed, "_fault", installed._fault.__wrapped__)
    with mock.patch.dict(sys.modules):
        sys.modules.pop("triton", None)
        yield tmp_path


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("triton/model.txt", "", "Triton is not installed"),
        ("triton.py", "", r"triton\.py is imported in place of Triton"),
        ("triton.py", "raise OSError('no libtriton')", r"importing Triton fails \(OSError: no libtriton\)"),
        ("triton.py", "import triton_half", "importing Triton fails .*triton_half"),
        ("triton.py", "__version__ = '2.10.0'", "Triton 2.10.0 is installed"),
    ],
)
def test_the_error_names_what_stands_in_tritons_place(only_on_path, file, text, cause):
    (only_on_path / file).parent.mkdir(exist_ok=True)
    (only_on_path / file).write_text(text)
    with pytest.raises(topsc.TopsError, match=cause):
        installed.require_triton("this")


@pytest.mark.parametrize("version", ["3.6.0", "3.6.0+git9844da95", "3.10.0", "4.0.0rc1"])
def test_versions_are_compared_as_numbers(only_on_path, version):
    (only_on_path / "triton.py").write_text(f"__version__ = {version!r}")
    assert installed.has_triton()


@pytest.mark.parametrize(
    ("platform", "build", "cure"),
    [
        ("linux", None, "pip install"),
        ("linux", "hip", "ROCm build"),
        ("win32", "xpu", "XPU build"),
        ("darwin", None, "only for Linux"),
        ("win32", None, "WSL"),
    ],
)
def test_pypis_triton_is_advised_only_where_it_fits(platform, build, cure):
    versions = SimpleNamespace(**{name: "1" if name == build else None for name in ("hip", "xpu")})
    with mock.patch("sys.platform", platform), mock.patch("torch.version", versions):
        advice = installed.cure()
    assert cure in advice and ("pip install" in advice) == (cure == "pip install")


@pytest.mark.parametrize("error", [RuntimeError("Failed to find C compiler"), subprocess.CalledProcessError(1, "gcc")])
def test_a_driver_that_cannot_be_built_names_what_triton_needs(error, monkeypatch):
    drivers = type("Drivers", (), {"active": mock.PropertyMock(side_effect=error)})
    monkeypatch.setattr(private, "drivers", drivers())
    with pytest.raises(topsc.TopsError, match=r"C compiler .*Python\.h"):
        machines.machine_for("triton", torch.device("cuda", 0))


@pytest.mark.parametrize("platform", ["linux", "darwin", "win32"])
def test_only_extras_require_triton_and_only_on_linux(platform):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]

    def has_triton(lines):
        wanted = [each for each in map(Requirement, lines) if "triton" in each.name]
        return any(each.marker is None or each.marker.evaluate({"sys_platform": platform}) for each in wanted)

    assert not has_triton(project["dependencies"])
    extras = {name for name, lines in project["optional-dependencies"].items() if has_triton(lines)}
    assert extras == ({"triton", "test"} if platform == "linux" else set())


def test_run_asks_windows_for_its_memory(monkeypatch):
    def one_kilobyte(pointer):
        pointer._obj.value = 1
        return 1

    kernel32 = SimpleNamespace(GetPhysicallyInstalledSystemMemory=one_kilobyte)
    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=kernel32), raising=False)
    monkeypatch.delattr(os, "sysconf", raising=False)
    monkeypatch.setattr("topsc.cli.commands.run.sys", SimpleNamespace(platform="win32"))
    outcome = command_line.topsc("run", "-", "--interpret", "N=1000", stdin="op f(x: [N]) { return 2 * x }")
    assert outcome.status == 2 and "but there are 1,024 B" in outcome.err


@pytest.mark.filterwarnings("error")
def test_an_entry_that_windows_will_not_remove_does_not_fail_a_write(tmp_path, monkeypatch):
    unlink = Path.unlink

    def unless_open(path, **options):
        if path.suffix == ".kernel":
            raise PermissionError
        unlink(path, **options)

    monkeypatch.setenv("TOPSC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TOPSC_CACHE_MB", "0")
    monkeypatch.setattr(Path, "unlink", unless_open)
    cache.write("0" * 64, {"ptx": b"text"})
    assert cache.read("0" * 64) == {"ptx": b"text"}


def test_constants_reach_a_device_that_has_no_float64(monkeypatch):
    class WithoutFloat64(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert not (isinstance(result, torch.Tensor) and result.is_meta and result.dtype == torch.float64)
            return result

    x = torch.ones(3, device="meta")
    bound = topsc.loads("op f(x: [N]) { return 0.1 * x }").f.bind({"x": x})
    monkeypatch.setattr(evaluate, "_may_lack_f64", lambda device: True)
    with WithoutFloat64():
        (result,) = evaluate.evaluate(bound.instance.graph, [x], bound.job.values, x.device)
    assert (result.device, result.dtype) == (x.device, torch.float32)
