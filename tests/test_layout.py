"""Imports point one way, and the compiler never loads torch or triton."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["grammar", "dsl", "codegen", "runtime", "api"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_folder_imports_only_those_before_it(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    paths = list((ROOT / layer).rglob("*.py"))
    assert paths
    for path in paths:
        for package, *inner in imports(path):
            assert package != "topsc" or (inner and inner[0] in allowed), f"{path} imports topsc.{'.'.join(inner)}"
            assert layer == "runtime" or package not in ("torch", "triton"), f"{path} imports {package}"


def test_importing_topsc_and_the_compiler_loads_neither_torch_nor_triton():
    code = """
import sys, topsc, topsc.codegen.planner, topsc.dsl.check.module, topsc.runtime.launch.cache
topsc.SpecError, topsc.ShapeError, topsc.TopsError, topsc.backend("torch"), dir(topsc)
print(sorted({"torch", "triton", "numpy"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_every_public_name_is_there_and_documented():
    import topsc

    assert [name for name in topsc.__all__ if not getattr(topsc, name).__doc__] == []
    with pytest.raises(AttributeError, match="cat"):
        topsc.cat  # noqa: B018
