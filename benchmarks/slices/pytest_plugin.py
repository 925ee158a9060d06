"""Makes pytest a worker, with a unit for each test and for each file that cannot be collected."""

import importlib.util
import re
import tomllib
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pytest

from slices.journal import FAILED, PASSED, SKIPPED, Outcome
from slices.worker import Worker

_PROJECT = Path(__file__).resolve().parents[2] / "pyproject.toml"


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Units())


class Units:
    def __init__(self) -> None:
        self.worker = Worker()
        self.uncollected: dict[str, Outcome] = {}
        self.reports: list[pytest.TestReport] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.uncollected[report.nodeid] = outcome_of([report])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        chosen = self.worker.chosen([*self.uncollected, *items])
        for unit, following in zip_longest(chosen, chosen[1:]):
            self.worker.begin(unit)
            if unit in items:
                self.reports.clear()
                items[unit].ihook.pytest_runtest_protocol(item=items[unit], nextitem=items.get(following))
            self.worker.end(self.uncollected.get(unit) or outcome_of(self.reports))
        return True


def outcome_of(reports: list[Any]) -> Outcome:
    if failed := [report for report in reports if report.failed]:
        detail = "\n".join(text for each in failed for text in (each.longreprtext, each.capstdout, each.capstderr))
        if absent := next(_absent_packages(detail), None):
            return Outcome(SKIPPED, f"{absent} is not installed")
        errors = re.findall(r"^E +(\S.*)", detail, re.MULTILINE) or detail.splitlines() or [""]
        return Outcome(FAILED, errors[0][:200], detail.strip())
    if skipped := [report for report in reports if report.skipped]:
        first = skipped[0]
        reason = first.longrepr[2] if isinstance(first.longrepr, tuple) else "it is expected to fail"
        return Outcome(SKIPPED, reason.removeprefix("Skipped: "))
    return Outcome(PASSED)


def _absent_packages(text: str) -> Iterator[str]:
    """Those that the text misses, that only the tests need, and that this environment really lacks."""
    extra = tomllib.loads(_PROJECT.read_text())["project"]["optional-dependencies"]["test"]
    optional = {re.split(r"[^\w-]", requirement)[0].removeprefix("pytest-") for requirement in extra}
    for name in re.findall(r"No module named '?(\w+)", text):
        if name in optional and importlib.util.find_spec(name) is None:
            yield name
