"""The command line's frame: help, exit statuses, and the commands that need no torch."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import SPEC, topsc

from topsc.cli import COMMANDS, main
from topsc.cli.errors import UsageError
from topsc.cli.files import write_atomically
from topsc.runtime.launch import cache

UGLY = "op f( x:[N] ){return x+1} # one more\n"
NEAT = "op f(x: [N]) {\n    return x + 1\n}  # one more\n"


@pytest.fixture(autouse=True)
def _in_a_folder_of_specs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mlp.tops").write_text(SPEC)
    Path("bad.tops").write_text("op f(x: [N]) {\n    return y\n}\nop g(x: [N]) {\n    return sum(x, dim=0)\n}\n")
    Path("binary.tops").write_bytes(bytes(range(256)))
    Path("empty.tops").touch()
    Path("folder").mkdir()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_listed_and_has_help_with_an_example(command):
    assert f"\n  {command} " in topsc("--help").out
    outcome = topsc(command, "--help")
    assert outcome.status == 0
    assert f"examples:\n  topsc {command} " in outcome.out


def test_python_dash_m_gives_the_installed_version():
    done = subprocess.run([sys.executable, "-m", "topsc", "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"topsc {importlib.metadata.version('topsc')}\n"


def test_check_fmt_cache_and_help_load_neither_torch_nor_triton():
    lines = [["check", "mlp.tops"], ["fmt", "mlp.tops"], ["cache", "info"], ["--help"], *([c, "-h"] for c in COMMANDS)]
    code = f"""
import sys
from topsc.cli import main
assert not any([main(words) for words in {lines}])
sys.exit(str({{"torch", "triton"}} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == "set()\n"


def test_check_prints_inferred_results_and_conditions():
    outcome = topsc("check", "-", stdin="op f(x: [N, D], R: int) { require R <= D; return concat([x, x], axis=1) }")
    assert outcome.status == 0
    assert outcome.out.startswith("op f(x: [N, D], R: int) -> [N, 2*D]\n    needs R <= D")


def test_check_reports_every_error_and_goes_on_to_the_next_file():
    outcome = topsc("check", "bad.tops", "mlp.tops")
    assert outcome.status == 1
    assert re.findall(r"^bad.tops:(\d+):\d+: error", outcome.err, re.M) == ["2", "5"]
    assert "op swiglu(" in outcome.out


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("", 2, "usage: topsc"),
        ("chek mlp.tops", 2, "did you mean check?"),
        ("check", 2, "FILE"),
        ("check missing.tops", 2, "missing.tops: no such file"),
        ("check mlp", 2, "did you mean mlp.tops?"),
        ("check folder", 2, "this is a folder"),
        ("check binary.tops", 1, "binary file"),
        ("missing.tops", 2, "no such file"),
        ("fmt binary.tops", 1, "binary file"),
        ("fmt folder", 2, "this is a folder"),
        ("cache purge", 2, "invalid choice"),
        ("run bad.tops", 1, "bad.tops:2:12"),
        ("run empty.tops", 1, "has no ops"),
        ("run mlp.tops swigl", 2, "did you mean swiglu?"),
        ("run mlp.tops swiglu 8", 2, "as in B=2"),
        ("run mlp.tops swiglu h=8", 2, "did you mean H?"),
        ("run mlp.tops Q=8", 2, "no op has the size or parameter Q"),
        ("run mlp.tops H=many", 2, "H must be an int, not 'many'"),
        ("run mlp.tops H=-1", 2, "not negative"),
        ("run mlp.tops H=2 H=3", 2, "given twice"),
        ("run mlp.tops H = 2", 2, "without spaces"),
        ("run mlp.tops swiglu x=3x5", 2, "multiple of 2"),
        ("run mlp.tops swiglu x=3x4 H=5", 2, "H is given as 5"),
        ("run mlp.tops --no-grad ww", 2, "did you mean w?"),
        ("run mlp.tops --dtype f17", 2, "bf16"),
        ("run mlp.tops swiglu H=1000000000000", 2, "give smaller sizes"),
        ("show mlp.tops swiglu H=99999999999999999999", 2, "too large"),
        ("show mlp.tops --stage assembly", 2, "invalid choice"),
        ("show mlp.tops --arch sm_9", 2, "is no chip"),
        ("show mlp.tops --stage ptx --arch gfx942", 2, "--stage sass"),
        ("explain mlp.tops join --html nowhere/page.html", 2, "its folder does not exist"),
        ("explain mlp.tops --html mlp.tops", 2, "is the spec itself"),
        ("explain mlp.tops --html bad.tops", 2, "not a page that topsc wrote"),
    ],
)
def test_a_mistake_is_named_and_has_its_exit_status(line, status, said):
    outcome = topsc(*line.split())
    assert said in outcome.err
    assert outcome.status == status
    assert Path("mlp.tops").read_text() == SPEC


def test_a_reader_that_stops_early_causes_no_message():
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run([sys.executable, "-m", "topsc", "check", "mlp.tops"], stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, b"")


def test_names_that_the_terminal_cannot_encode_are_escaped():
    done = subprocess.run(
        [sys.executable, "-m", "topsc", "check", "-"],
        input="op f(größe: [N]) { return größe }".encode(),
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert (done.returncode, done.stdout) == (0, b"op f(gr\\xf6\\xdfe: [N]) -> [N]\n")


def test_fmt_check_names_a_file_and_fmt_rewrites_it_once():
    Path("f.tops").write_text(UGLY)
    checked = topsc("fmt", "--check", "f.tops", "mlp.tops")
    assert (checked.status, checked.out, Path("f.tops").read_text()) == (1, "would format f.tops\n", UGLY)
    assert topsc("fmt", "f.tops").out == "formatted f.tops\n"
    assert Path("f.tops").read_text() == NEAT
    again = topsc("fmt", "f.tops", "--check")
    assert (again.status, again.out) == (0, "")


def test_fmt_filters_standard_input_and_keeps_windows_line_ends():
    assert topsc("fmt", "-", stdin=UGLY).out == NEAT
    assert topsc("fmt", "-", stdin=UGLY.replace("\n", "\r\n")).out == NEAT.replace("\n", "\r\n")


@pytest.mark.parametrize(
    "data", [b"op f(x: [N]) {return (x}\n", "# \u0441\u0443\u043c\n".encode("cp1251") + UGLY.encode()]
)
def test_fmt_leaves_alone_a_file_that_it_cannot_read_exactly(data):
    Path("f.tops").write_bytes(data)
    assert topsc("fmt", "f.tops").status == 1
    assert Path("f.tops").read_bytes() == data


def test_a_write_follows_a_link_and_keeps_permissions():
    Path("mlp.tops").chmod(0o640)
    Path("link.tops").symlink_to("mlp.tops")
    write_atomically("link.tops", "new")
    assert Path("link.tops").is_symlink()
    assert (Path("mlp.tops").read_text(), Path("mlp.tops").stat().st_mode & 0o777) == ("new", 0o640)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = sorted(os.listdir())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match=r"cannot write mlp\.tops: No space left"):
        write_atomically("mlp.tops", "new")
    assert (Path("mlp.tops").read_text(), sorted(os.listdir())) == (SPEC, before)


def test_cache_clear_removes_only_topscs_own_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPSC_CACHE_DIR", str(tmp_path))
    cache.write("a" * 64, {"kernel.ptx": b"code"})
    (cache.folder() / "notes.txt").write_text("mine")
    assert "1 kernel," in topsc("cache", "info").out
    assert topsc("cache", "clear").out.startswith("removed 1 kernel,")
    assert os.listdir(cache.folder()) == ["notes.txt"]
    assert Path("mlp.tops").exists()


def test_kernels_compile_even_if_the_shell_asks_triton_to_interpret():
    command = [sys.executable, "-m", "topsc", "show", "mlp.tops", "join", "--stage", "ptx"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TRITON_INTERPRET": "1"})
    assert ".target sm_90" in done.stdout, done.stderr


def test_a_chip_that_triton_cannot_compile_for_is_bad_usage(monkeypatch):
    def refuse(*arguments, **options):
        raise RuntimeError("PassManager::run failed")

    monkeypatch.setattr("topsc.runtime.launch.binaries.ahead_of_time", refuse)
    outcome = topsc("explain", "mlp.tops", "join", "--arch", "gfx1250")
    assert (outcome.status, "cannot compile this for gfx1250" in outcome.err) == (2, True)


@pytest.mark.parametrize("line", ["cache info", "explain mlp.tops"])
def test_a_bad_cache_limit_is_bad_usage(monkeypatch, line):
    monkeypatch.setenv("TOPSC_CACHE_MB", "plenty")
    outcome = topsc(*line.split())
    assert outcome.status == 2
    assert "TOPSC_CACHE_MB" in outcome.err


@pytest.mark.parametrize("command", ["build top.tops --force -o", "explain top.tops --force --html"])
@pytest.mark.parametrize(
    "output", ["top.tops", "folder/near.tops", "mlp.tops", "empty.tops", "soft", "hard", "missing/../mlp.tops"]
)
def test_no_output_replaces_a_spec_that_was_read(command, output):
    Path("top.tops").write_text('import "folder/near.tops"\nop more(x: [N]) { return x + 1 }\n')
    Path("folder/near.tops").write_text('import "../mlp.tops"\nimport "../empty.tops"\n')
    Path("soft").symlink_to("mlp.tops")
    Path("hard").hardlink_to("top.tops")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    outcome = topsc(*command.split(), output)
    assert outcome.status == 2 and re.search("spec|folder does not exist", outcome.err)
    assert {path: path.read_bytes() for path in before} == before


def test_no_output_replaces_the_file_behind_standard_input():
    with open("mlp.tops") as spec:
        command = [sys.executable, "-m", "topsc", "build", "-", "-o", "mlp.tops", "--force"]
        done = subprocess.run(command, stdin=spec, capture_output=True, text=True)
    assert (done.returncode, "the spec itself" in done.stderr, Path("mlp.tops").read_text()) == (2, True, SPEC)


@pytest.mark.parametrize(
    ("line", "status"),
    [
        *[(line, 2) for line in ("fmt -", "build mlp.tops norm", "explain mlp.tops join --html -")],
        *[(line, 0) for line in ("check mlp.tops", "fmt mlp.tops", "show mlp.tops norm", "cache info", "run --help")],
    ],
)
def test_a_closed_output_gives_no_traceback(line, status, monkeypatch, capsys):
    with open("mlp.tops") as spec, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", spec)
        patch.setattr(sys, "stdout", None)
        assert main(line.split()) == status
    assert ("standard output is closed" in capsys.readouterr().err) == bool(status)
