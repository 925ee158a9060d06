"""Imports point one way, and the compiler never loads torch or triton."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from setuptools import find_packages

ROOT = Path(__file__).parent.parent
ORDER = """
    grammar dsl dsl.text dsl.symbolic dsl.ir dsl.primitives dsl.rewrite dsl.transforms
    dsl.semantics dsl.builtins dsl.check
    codegen.cost codegen.lower codegen.schedule codegen.analysis codegen.naming codegen.kernel codegen.emit codegen
    runtime runtime.host runtime.launch runtime.programs runtime.dispatch runtime.call runtime.distributed
    reports api accuracy optimizers capture.steering capture.aten capture.trace capture.regions capture
    export export.support export.variants export.writers export.package bench cli cli.commands
""".split()  # noqa: SIM905
PACKAGE = ROOT / "src" / "topsc"
MOST_FILES = 16


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def modules(folder):
    return sorted(PACKAGE.joinpath(*folder.split(".")).glob("*.py"))


@pytest.mark.parametrize("folder", ORDER)
def test_a_folder_imports_only_those_before_it(folder):
    allowed = ORDER[: ORDER.index(folder) + 1]
    assert 0 < len(modules(folder)) <= MOST_FILES
    for path in modules(folder):
        for package, *inner in imports(path):
            owners = [".".join(inner[:count]) for count in (2, 1) if ".".join(inner[:count]) in ORDER]
            is_bare = ".".join(inner) in ORDER  # a package itself holds nothing
            assert package != "topsc" or not owners or is_bare or owners[0] in allowed, f"{path} imports {inner}"
            is_compiler = ORDER.index(folder) < ORDER.index("runtime")
            assert not (is_compiler and package in ("torch", "triton")), f"{path} imports {package}"


def test_every_folder_has_a_place_in_the_order():
    assert {name.removeprefix("topsc.") for name in find_packages(ROOT / "src")} == {"topsc", *ORDER}


def test_a_type_name_has_one_meaning():
    """Syntax nodes and capture's terms may repeat a name, since they are written as `syntax.Slice`."""
    paths = (path for folder in ORDER for path in modules(folder) if path.stem not in ("syntax", "terms"))
    nodes = [node for path in paths for node in ast.parse(path.read_text(encoding="utf-8")).body]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef) and node.name[0] != "_")
    assert [name for name, count in names.items() if count > 1] == []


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
