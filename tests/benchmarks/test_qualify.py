"""The command for a GPU goes on from a carried folder, keeps setups apart, and gives no time in a rehearsal."""

import json
import shutil
import sys

import measuring
import provenance
import pytest
import qualify
import torch
import workloads
from cases import CASES
from slices.journal import Journal, Outcome
from slices.supervisor import Step
from stand_in_cuda import stand_in_gpu

from topsc.bench import session

SETUP = {"card": "H100", "torch": "2.11", "source": "aaa", "commit": None}


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command on a machine whose units are the shell scripts in `scripts`, and gives its exit status."""

    def steps(options):
        log = tmp_path / "ran"
        scripts = {name: run.scripts.get(name, "true") for name in options.steps}
        return {
            name: Step(name, 60, commands={"unit": ["sh", "-c", f"echo {name} >> {log}; {script}"]})
            for name, script in scripts.items()
        }

    def run(*words, out="out", **setup):
        monkeypatch.setattr(provenance, "current", lambda rehearse: SETUP | setup)
        return qualify.main(["--out", str(tmp_path / out), *words])

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(qualify, "steps", steps)
    run.scripts, run.ran = {}, lambda: (tmp_path / "ran").read_text().split()
    return run


def test_slices_add_up_in_order_of_worth_in_a_folder_that_is_carried(command, tmp_path):
    command.scripts["benchmark"] = "sleep 100"
    assert command("--budget", "1.5") == qualify.UNFINISHED
    shutil.move(tmp_path / "out", tmp_path / "carried")
    command.scripts.clear()
    assert command(out="carried", commit="a copy of the same source") == command(out="carried") == 0
    assert command.ran() == ["smoke", "benchmark", "benchmark", "gpu-tests", "training", "tests", "sanitizer"]


def test_a_step_with_a_time_of_its_own_leaves_the_rest_to_the_next(command):
    command.scripts["tests"] = "sleep 100"
    assert command("--steps", "tests:0.5,sanitizer") == qualify.UNFINISHED
    assert command.ran()[-1] == "sanitizer"


def test_a_failure_is_kept_until_it_is_retried(command, tmp_path):
    command.scripts["tests"] = "echo the traceback; false"
    assert command() == 1 and "the traceback" in (tmp_path / "out" / "report.txt").read_text()
    command.scripts.clear()
    assert command() == 1 and command("--retry") == 0
    assert command.ran() == [*qualify.LIMITS, "tests"]


def test_no_time_is_spent_after_a_smoke_test_in_which_nothing_passes(command):
    command.scripts["smoke"] = "false"
    assert command() == 1 and command.ran() == ["smoke"]


@pytest.mark.parametrize(
    ("words", "setup", "message"),
    [
        (["--mix-sources"], {"card": "H200"}, "card was H100, and is H200"),
        (["--mix-sources"], {"torch": "2.14"}, "torch was 2.11, and is 2.14"),
        ([], {"source": "bbb"}, "or --mix-sources"),
    ],
)
def test_the_results_of_another_setup_are_refused(command, capsys, words, setup, message):
    command("--steps", "smoke")
    with pytest.raises(SystemExit):
        command(*words, **setup)
    assert message in capsys.readouterr().err and command.ran() == ["smoke"]


def test_sources_that_are_mixed_on_request_are_named_from_then_on(command, capsys):
    command("--steps", "smoke")
    command("--mix-sources", source="bbb")
    capsys.readouterr()
    assert command(source="bbb") == 0
    assert "Mixed sources: 1 units of aaa, 5 units of bbb" in capsys.readouterr().out


def test_the_times_of_separate_units_make_one_table(tmp_path, capsys):
    with Journal(tmp_path) as journal:
        journal.begin(SETUP)
        for name, seconds in (("f", 1e-5), ("g", 3e-5)):
            timed = {"topsc": {"error": 0, "seconds": [seconds, seconds], "peak_bytes": 0}}
            for part, found in (("counts", {"allowed": [5000, 5000]}), ("gpu", {"gpu": timed})):
                outcome = measuring.measure(
                    session.Measurement(name, part, found.copy), stand_in_gpu(), lambda same: same
                )
                journal.note("benchmark", f"{name}:{part}", outcome)
        journal.note("benchmark", "h:gpu", Outcome("crashed", "its process ended"))
        assert qualify.report(journal, tmp_path)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["f", "topsc", "10.0", "10.0", "50", "0"] in lines and ["g", "topsc", "30.0", "30.0", "17", "0"] in lines


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "sees no GPU"),
        (["swiglue"], "there is no workload swiglue"),
        (["--steps", "smoke,test"], "there is no step test"),
        (["--budget", "0"], "invalid seconds value"),
        (["--jobs", "0"], "at least 1"),
        (["--out", str(provenance.ROOT / "examples")], "neither empty nor"),
    ],
)
def test_bad_usage_is_explained(tmp_path, capsys, monkeypatch, words, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        qualify.main(["--out", str(tmp_path / "out"), *words])
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "adaln")) for name in CASES])
def test_the_sanitizers_filter_takes_every_kernel_of_a_workload(name, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda program, path=None: program)
    words = qualify.sanitized([sys.executable], [name])[f"memcheck:{name}"]
    wanted = words[words.index("--kernel-name") + 1].removeprefix("kns=")
    made = workloads.workload(name, CASES[name].medium)
    report = made.op.inspect(*made.arguments("meta"))
    assert all(wanted in launch.name for launch in (*report.forward, *report.backward))


@pytest.mark.executor
@pytest.mark.parametrize("steps", ["benchmark", pytest.param(",".join(qualify.LIMITS), marks=pytest.mark.slow)])
def test_a_rehearsal_runs_compiled_kernels_and_gives_no_time(steps, tmp_path, capsys):
    tests = "--pytest=tests/runtime/test_out.py"
    assert qualify.main(["concat2", "--rehearse", "--steps", steps, tests, "--out", str(tmp_path)]) == 0
    printed, results = capsys.readouterr().out, json.loads((tmp_path / "results.json").read_text())
    assert "benchmark: 3 passed" in printed and "nothing was timed" in printed and "icroseconds" not in printed
    found = results["workloads"]["concat2"]
    assert found["rehearsed"]["gpu"]["topsc"] == found["rehearsed"]["decode"]["topsc"] == {"error": 0}
    assert not {"gpu", "decode"} & found.keys() and results["machine"]["gpu"] is None
