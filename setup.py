"""Finds the packages. Four are links in src/topsc, which git checks out as plain files where it makes no links."""

from pathlib import Path

from setuptools import find_packages, setup

unlinked = [name for name in ("grammar", "dsl", "codegen", "runtime") if not Path("src/topsc", name).is_dir()]
inner = find_packages(include=[f"{name}*" for name in unlinked]) if unlinked else []
setup(
    packages=[*find_packages("src"), *(f"topsc.{name}" for name in inner)],
    package_dir={"": "src", **{f"topsc.{name}": name for name in unlinked}},
)
