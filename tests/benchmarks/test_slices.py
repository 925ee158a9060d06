"""A crash, a hang or a lost device costs one unit, and slices of time add up. The workers here load no torch."""

import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import slices
from slices.journal import NAME, START, Journal, Outcome
from slices.supervisor import PYTHON, Step, Supervisor

ENVIRONMENT = {"PYTHONPATH": str(Path(slices.__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
WORKER = """
import fcntl, functools, os, subprocess, sys, time, types
from slices import worker
from slices.journal import Outcome

def good(): pass
def raises(): 1 / 0
def crashes(): print("last words"); os.abort()
def hangs():
    held = open("held", "w")
    fcntl.flock(held, fcntl.LOCK_EX)
    subprocess.Popen(["sleep", "100"], stdout=held)
    print("holding", file=held, flush=True)
    time.sleep(100)
def poisons():
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=lambda: int("device-side assert"))
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)

def unit(name):
    print(name, file=open("ran", "a"), flush=True)
    globals()[name.rstrip("0123456789")]()
    return Outcome("passed", record={"pid": os.getpid()})

worker.serve({name: functools.partial(unit, name) for name in sys.argv[1:]})
"""


def step_of(folder, *units, limit=60, **fields):
    return Step("s", limit, [*PYTHON, "-c", WORKER, *units], environment=ENVIRONMENT, folder=folder, **fields)


def run(step, deadline=float("inf")):
    with Journal(step.folder / "out") as journal:
        Supervisor(step, journal, deadline).run()
    with Journal(step.folder / "out") as journal:
        return journal.outcomes.get(step.name, {})


def statuses(outcomes):
    return {unit: outcome.status for unit, outcome in outcomes.items()}


def ran(folder):
    return (folder / "ran").read_text().split()


def is_holding(folder):
    return (folder / "held").exists() and bool((folder / "held").read_text())


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def all_holders_have_ended(folder):
    with (folder / "held").open() as held:
        try:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def test_an_error_a_crash_and_a_lost_device_each_cost_one_unit_and_leave_a_traceback(tmp_path, capsys):
    found = run(step_of(tmp_path, "raises", "good1", "crashes", "good2", "poisons", "good3"))
    assert list(statuses(found).values()) == ["failed", "passed", "crashed", "passed", "failed", "passed"]
    assert "in raises" in found["raises"].detail and found["raises"].cause == "ZeroDivisionError: division by zero"
    assert "last words" in found["crashes"].detail and "in crashes" in found["crashes"].detail
    assert "device-side assert" in found["poisons"].detail
    assert len({found[f"good{number}"].record["pid"] for number in (1, 2, 3)}) == 3
    assert "s 3/6: crashes crashed" in capsys.readouterr().err


def test_a_hang_ends_at_the_limit_with_its_children_and_says_where_it_was(tmp_path):
    found = run(step_of(tmp_path, "hangs", "good", limit=1.5))
    assert statuses(found) == {"hangs": "timed out", "good": "passed"} and "in hangs" in found["hangs"].detail
    wait_for(lambda: all_holders_have_ended(tmp_path))


def test_a_unit_that_the_budget_cuts_is_tried_once_more_and_finished_ones_never(tmp_path, monkeypatch):
    step = step_of(tmp_path, "good1", "raises", "hangs", "good2")
    with monkeypatch.context() as patch:
        patch.setattr(Supervisor, "_is_over", lambda self: is_holding(tmp_path))
        assert statuses(run(step)) == {"good1": "passed", "raises": "failed", "hangs": "cut short"}
        (tmp_path / "held").unlink()
        assert statuses(run(step))["hangs"] == "timed out"
    assert statuses(run(step))["good2"] == "passed"
    run(step)
    assert ran(tmp_path) == ["good1", "raises", "hangs", "hangs", "good2"]


def test_a_slice_ends_at_its_deadline(tmp_path):
    began = time.monotonic()
    assert "good" not in run(step_of(tmp_path, "hangs", "good"), began + 0.5)
    assert time.monotonic() - began < 10


def test_several_jobs_run_each_unit_once(tmp_path):
    units = ["crashes", *(f"good{number}" for number in range(8))]
    assert len(run(step_of(tmp_path, *units, jobs=3))) == 9 and sorted(ran(tmp_path)) == units


def test_a_step_that_keeps_losing_its_process_gives_way(tmp_path):
    assert len(run(step_of(tmp_path, *(f"crashes{number}" for number in range(5))))) == 3


def test_a_process_that_cannot_start_is_recorded_until_one_can(tmp_path):
    found = run(Step("s", 60, [*PYTHON, "-c", "import absent"], folder=tmp_path))
    assert statuses(found) == {START: "crashed"} and "No module named 'absent'" in found[START].detail
    assert statuses(run(step_of(tmp_path, "good"))) == {START: "withdrawn", "good": "passed"}


def test_a_command_is_judged_by_its_exit_status(tmp_path):
    scripts = {"clean": "true", "finding": "echo hazard; exit 1", "slow": "sleep 100"}
    commands = {unit: ["sh", "-c", script] for unit, script in scripts.items()}
    found = run(Step("s", 1, commands=commands, folder=tmp_path))
    assert list(statuses(found).values()) == ["passed", "failed", "timed out"] and found["finding"].detail == "hazard"


def test_a_worker_ends_when_its_supervisor_is_killed(tmp_path):
    code = f"""
from pathlib import Path
from slices.journal import Journal
from slices.supervisor import Step, Supervisor
Supervisor(Step("s", 60, {step_of(tmp_path, "good", "hangs").command!r}), Journal(Path("out"))).run()
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | ENVIRONMENT) as supervisor:
        wait_for(lambda: is_holding(tmp_path))
        supervisor.kill()
    wait_for(lambda: all_holders_have_ended(tmp_path))
    with Journal(tmp_path / "out") as journal:
        assert journal.left("s") == ["hangs"]


def test_half_a_line_at_the_end_of_the_journal_is_dropped(tmp_path):
    with Journal(tmp_path) as journal:
        journal.note("s", "a", Outcome("passed"))
    with (tmp_path / NAME).open("a") as file:
        file.write('{"step": "s", "un')
    with Journal(tmp_path) as journal:
        journal.note("s", "b", Outcome("failed"))
    with Journal(tmp_path) as journal:
        assert statuses(journal.outcomes["s"]) == {"a": "passed", "b": "failed"}


def test_two_runs_cannot_share_a_journal(tmp_path):
    with Journal(tmp_path), pytest.raises(BlockingIOError):
        Journal(tmp_path)


def test_each_test_is_a_unit_and_a_missing_optional_package_is_a_skip(tmp_path):
    (tmp_path / "conftest.py").write_text("import sys\nsys.modules['einops'] = None")
    (tmp_path / "test_optional.py").write_text("raise ModuleNotFoundError(\"No module named 'einops'\")")
    (tmp_path / "test_broken.py").write_text("import absent")
    (tmp_path / "test_some.py").write_text("""
import os, pytest
@pytest.fixture
def untidy():
    yield
    raise OSError("at teardown")
def test_fails(): assert 1 == 2
def test_crashes(): os.abort()
def test_skips(): pytest.skip("no reason")
def test_untidy(untidy): pass
def test_passes(): pass
""")
    command = [*PYTHON, "-m", "pytest", "-p", "slices.pytest_plugin", "--capture=sys"]
    found = run(Step("s", 60, command, environment=ENVIRONMENT, folder=tmp_path))
    assert {unit.rpartition("test_")[2]: (each.status, each.cause) for unit, each in found.items()} == {
        "broken.py": ("failed", "ModuleNotFoundError: No module named 'absent'"),
        "optional.py": ("skipped", "einops is not installed"),
        "fails": ("failed", "assert 1 == 2"),
        "crashes": ("crashed", "its process ended by a signal: Aborted"),
        "skips": ("skipped", "no reason"),
        "untidy": ("failed", "OSError: at teardown"),
        "passes": ("passed", ""),
    }
    assert "in test_crashes" in found["test_some.py::test_crashes"].detail
