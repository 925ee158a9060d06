"""The examples of the README and of docs/ run, print what the pages show, and the links lead somewhere.

A page's blocks run in order, in one folder that holds a copy of examples/:

- `python` blocks share a namespace.
- A `tops` block must load. If the paragraph above it names a `file.tops`, it is saved under that name.
- In `sh`, `bash` and `console` blocks, the `topsc` commands run, and no others. The lines that a `console` block shows
  must come out in that order; `...` stands for any text. `topsc bench` runs only with --slow.
- On the line above a block, `<!-- not run: reason -->` skips it, and `<!-- has a mistake -->` expects a `SpecError`.
"""

import glob
import os
import re
import shlex
import shutil
import sys
import types
from pathlib import Path
from unittest import mock

import command_line
import einops
import pages
import pytest
import torch
from torch.utils._pytree import tree_leaves

import topsc

each_page = pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)


def run_python(block, page, module):
    """From a file with the page's line numbers, for tracebacks and for code that reads its own source."""
    path = Path(f"{page.stem}_{block.line}.py").resolve()
    path.write_text(source := "\n" * (block.line - 1) + block.text, encoding="utf-8")
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))


def load_spec(block, page):
    if block.file_name:
        Path(block.file_name).write_text(block.text, encoding="utf-8")
    if block.is_marked("has a mistake"):
        with pytest.raises(topsc.SpecError):
            topsc.loads(block.text)
    else:
        assert len(topsc.loads("\n" * (block.line - 1) + block.text, page.name))


def run_command(line, shown, slow):
    """Of a pipeline, it runs the `topsc` command, with the text of an `echo` before it as input."""
    found = re.fullmatch(r"(?:echo (.*) \| )?(?:python -m )?topsc (.*?)(?: +[|>] .*)?", line.strip())
    if not found or (found[2].startswith("bench") and not slow):
        return
    words = shlex.split(found[2], comments=True)
    words = [name for word in words for name in (sorted(glob.glob(word)) if word.endswith("*.tops") else [word])]
    outcome = command_line.topsc(*words, stdin=" ".join(shlex.split(found[1] or "")))
    assert bool(outcome.status) == ("error:" in shown), f"{line}\n{outcome.out}{outcome.err}"
    if not (words[0] == "run" and torch.cuda.is_available()):
        assert_shows(shown, outcome.out + outcome.err)


def assert_shows(shown, printed):
    def steady(text):
        """Without what differs between versions of PyTorch and Triton: rounding errors and registers."""
        text = re.sub(r"\d\.\de-\d\d|\d+(?= a thread)", "#", text)
        return [" ".join(line.split()) for line in text.splitlines() if line.strip()]

    remaining = iter(steady(printed))
    for line in steady(shown):
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert line == "..." or any(re.fullmatch(pattern, other) for other in remaining), f"{line!r} in:\n{printed}"


@each_page
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch, request):
    shutil.copytree(pages.ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TOPSC_CACHE_DIR", str(tmp_path / "cache"))
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    with mock.patch.dict(os.environ):
        for block in pages.blocks(page):
            if block.is_marked("not run:"):
                continue
            if block.language == "python":
                run_python(block, page, module)
            elif block.language == "tops":
                load_spec(block, page)
            elif block.language in ("sh", "bash", "shell", "console"):
                for line, shown in block.commands():
                    run_command(line, shown, request.config.getoption("--slow"))


@pytest.mark.parametrize("shown", ["op f(x: [N]) -> [M]", "op g(...\nop f(..."])
def test_output_that_a_page_shows_wrongly_is_caught(shown):
    line = "echo 'op f(x: [N]) { return x } op g(x: [N]) { return x }' | topsc check -"
    run_command(line, "op f(x: [N]) -> [N]\n...", slow=False)
    with pytest.raises(AssertionError):
        run_command(line, shown, slow=False)


@each_page
def test_the_links_of_a_page_lead_somewhere(page):
    for link in pages.links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or target.suffix != ".md" or anchor in pages.anchors(target), link


TYPES = {
    name.strip("` "): row["type"].strip("`")
    for row in pages.rows(pages.ROOT / "docs" / "coming-from.md")
    if "type" in row
    for name in row["name"].split(",")
}
ENTRIES = [
    (row["topsc"].strip("`"), (row.get("PyTorch") or row["einops"]).strip("`"))
    for row in pages.rows(pages.ROOT / "docs" / "coming-from.md")
    if "topsc" in row
]


@pytest.mark.parametrize(("ours", "theirs"), ENTRIES, ids=[theirs for _, theirs in ENTRIES])
def test_an_entry_for_newcomers_means_what_its_row_says(ours, theirs, interpreted):
    shapes = {"x": (2, 4, 6), "y": (2, 4, 6), "w": (6,), "image": (2, 8, 4, 6)}
    floats = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
    others = {"mask": torch.rand(2, 4, 6) > 0.5, "rows": torch.randint(4, (5,)), "picks": torch.randint(6, (2, 4, 3))}
    op = topsc.loads(f"op f({', '.join(f'{name}: {type}' for name, type in TYPES.items())}) {{ return {ours} }}").f
    names = {"torch": torch, "F": torch.nn.functional} | vars(einops) | floats | others
    got, want = tree_leaves(op(**floats, **others)), tree_leaves(eval(theirs, names))
    torch.testing.assert_close(got, want, check_stride="layout" in ours)
    if seeds := [torch.randn_like(result) for result in want if result.requires_grad]:
        gradients = (
            torch.autograd.grad(results[: len(seeds)], list(floats.values()), seeds, materialize_grads=True)
            for results in (got, want)
        )
        torch.testing.assert_close(*gradients)
