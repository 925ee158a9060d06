"""`topsc FILE -o kernels.py`: what it asks for, what it writes, and what it leaves alone."""

import ast
import errno
import os
import subprocess
import sys

import pytest
from command_line import SPEC, topsc

MINE = "print('my own code')\n"


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ops.tops").write_text(SPEC)
    return tmp_path / "ops.tops"


def test_the_module_imports_only_torch_triton_and_the_standard_library(spec):
    tree = ast.parse(topsc(spec).out)
    assert not [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    imported = {node.names[0].name.split(".")[0] for node in ast.walk(tree) if isinstance(node, ast.Import)}
    assert imported - sys.stdlib_module_names == {"torch", "triton"}


def test_the_module_starts_with_the_op_says_what_it_is_tuned_for_and_is_short(spec):
    text = topsc(spec, "swiglu", "H=4096", "...=8x512").out
    definitions = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    assert definitions[0].name == "swiglu"
    assert ast.get_docstring(definitions[2]) == "Tuned for rows=4096, H=4096."
    kernels = [node.name for node in definitions[2:] if "triton.jit" in map(ast.unparse, node.decorator_list)]
    passes = ["swiglu_forward", "swiglu_forward_general", "swiglu_backward", "swiglu_backward_general"]
    assert kernels == [*passes, "_reciprocal", "_sigmoid", "_lesser"]
    own, shared = (len(part.splitlines()) for part in text.split("# What the ops share"))
    assert own < 200 and shared < 280


def test_a_file_gets_what_standard_output_does(spec):
    assert topsc("build", spec, "swiglu", "-o", "kernels.py").out == ""
    assert spec.with_name("kernels.py").read_bytes().decode() == topsc(spec, "swiglu").out


def test_the_same_spec_gives_the_same_bytes_in_any_process_and_folder(tmp_path):
    more = """
    op many(xs: list[B, _], w: [C], bias: [C] = None, drop: bool = true) {
        y = layer_norm(concat(xs, axis=1)) * w
        return dropout(y if bias is None else y + bias, 0.1, drop)
    }
    op lookup(table: [V, D], index: i64[N], order: ints) { return split(tanh(take(table, index)), order, axis=1) }
    """
    outputs = set()
    for seed in ("0", "1", "2"):
        (folder := tmp_path / seed).mkdir()
        (folder / "ops.tops").write_text(SPEC + more)
        command = [sys.executable, "-m", "topsc", folder / "ops.tops", "xs=2", "order=8,24"]
        environment = os.environ | {"PYTHONHASHSEED": seed, "LC_ALL": "C" if seed == "1" else "C.UTF-8"}
        outputs.add(subprocess.run(command, env=environment, cwd=folder, capture_output=True, check=True).stdout)
    assert outputs == {topsc(tmp_path / "0" / "ops.tops", "xs=2", "order=8,24").out.encode()}


def test_a_generated_or_empty_file_is_replaced(spec):
    (path := spec.with_name("kernels.py")).touch()
    assert topsc(spec, "swiglu", "-o", path).status == 0
    assert topsc(spec, "join", "-o", path).status == 0
    assert path.read_text() == topsc(spec, "join").out


def test_another_file_is_replaced_only_by_force(spec):
    (path := spec.with_name("kernels.py")).write_text(MINE)
    spec.with_name("link.py").symlink_to(path)
    for name in ("kernels.py", "link.py"):
        outcome = topsc(spec, "join", "-o", name)
        assert (outcome.status, path.read_text()) == (2, MINE)
        assert "topsc did not generate it\nhint: add --force" in outcome.err
    assert topsc(spec, "join", "-o", path, "--force").status == 0
    assert path.read_text() == topsc(spec, "join").out


def test_the_spec_is_never_replaced(spec):
    outcome = topsc(spec, "-o", "ops.tops", "--force")
    assert (outcome.status, spec.read_text()) == (2, SPEC)
    assert "is the spec itself" in outcome.err


def test_a_bad_spec_or_a_failed_write_leaves_the_old_module_and_nothing_else(spec, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    topsc(spec, "join", "-o", "kernels.py")
    before = {path: path.read_bytes() for path in spec.parent.iterdir()}
    assert topsc("-", "-o", "kernels.py", stdin="op f(x: [N]) { return y }").status == 1
    monkeypatch.setattr(os, "fsync", full_disk)
    outcome = topsc(spec, "swiglu", "-o", "kernels.py")
    assert outcome.status == 2
    assert "cannot write kernels.py: No space left" in outcome.err
    assert {path: path.read_bytes() for path in spec.parent.iterdir()} == before


@pytest.mark.parametrize(
    ("text", "need"),
    [
        ("op f(xs: list[B, _]) { return concat(xs, axis=1) }", "the length of xs"),
        ("op f(xs: list) { return concat(xs) }", "the rank of xs"),
        ("op f(x: tensor) { return softmax(x) }", "the rank of x"),
        ("op f(x: [N, D], axis: int) { return sum(x, axis) }", "the value of axis"),
        ("op f(x: [N, D], sizes: ints) { return split(x, sizes, axis=1) }", "the length of sizes"),
        ("op f(x: [4, D], picks: ints) { return stack([unbind(x)[i] for i in picks]) }", "the value of picks"),
        ("op f(x: [N, D], how: str) { return gelu(x, approximate=how) }", "the value of how"),
        ("op f(x: [..., D]) { return sum(x, 0) }", "the rank of ..."),
    ],
)
def test_what_must_be_fixed_is_asked_for_with_words_that_work(text, need):
    outcome = topsc("-", stdin=text)
    assert (outcome.status, outcome.out) == (2, "")
    assert f"f needs {need}" in outcome.err
    words = [line.rpartition("as in ")[2] for line in outcome.err.splitlines() if "as in " in line]
    assert topsc("-", *words, stdin=text).status == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["swigl"], "did you mean swiglu?"),
        (["--no-grad", "v"], "--no-grad: no op has a tensor v"),
        (["--order", "v=1,0"], "--order: no op has a tensor v"),
        (["--order", "x=1,1"], "--order takes a tensor's axes"),
        (["--order", "w=1,0"], "--order: w does not have 2 axes"),
        (["--also", "Q=3"], "--also: no op has the size or parameter Q"),
        (["--also", "nrm"], "--also: nrm is not an op, a dtype or NAME=VALUE"),
        (["--keep-rank"], "swiglu needs the rank of ..."),
        (["join", "-o", "missing/kernels.py"], "its folder does not exist"),
        (["join", "-o", "."], "cannot write ."),
    ],
)
def test_bad_usage_is_named(spec, words, message):
    outcome = topsc(spec, *words)
    assert outcome.status == 2
    assert message in outcome.err
