"""The benchmark counts what arithmetic says, and times what a stand-in GPU's clock says."""

import argparse
import dataclasses
import fcntl
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import liger_peers
import measuring
import pytest
import run as benchmark
import torch
import workloads
from cases import CASES, EXAMPLES, op_of
from common_ops import COMMON
from slices.supervisor import PYTHON
from stand_in_cuda import StandInCuda, stand_in_gpu

import topsc
from topsc.bench import compiling, counts, host, search, session, tables, timing, wrappers
from topsc.bench.device import Stopwatch
from topsc.bench.reference import as_pytorch
from topsc.bench.values import Answer
from topsc.bench.workload import Workload, tensors
from topsc.cli import main
from topsc.cli.commands import bench
from topsc.runtime.launch import cache, machines, tuning
from topsc.runtime.launch.tuning import Tuned

SCALE = "op scale(x: [N, D], w: [D]) { return x * w }"
MLP = str(EXAMPLES / "mlp.tops")
US = 1e-6


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPSC_CACHE_DIR", str(tmp_path / "cache"))
    torch.compiler.reset()


@pytest.fixture
def gpu(monkeypatch):
    """The machine's GPU. Each of topsc's launches takes `gpu.cost(kernel)` on its clock."""
    gpu, interpret = stand_in_gpu(), machines.interpret
    gpu.cost = lambda kernel: 20 * US if "backward" in kernel.name else 10 * US

    def launch(kernel, programs, arguments):
        interpret(kernel, programs, arguments)
        gpu.cuda.busy(gpu.cost(kernel))

    monkeypatch.setattr(machines, "interpret", launch)
    monkeypatch.setattr(session, "find_gpu", lambda: gpu)
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "_DECODE_CALLS", 2)
    return gpu


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(session, "find_gpu", lambda: None)


def scaling(rows=4, width=8, **fields):
    def arguments(device):
        torch.manual_seed(0)
        return [torch.randn(rows, width, device=device, requires_grad=True), torch.randn(width, device=device)]

    return dataclasses.replace(Workload("scale", topsc.loads(SCALE).scale, arguments, lambda x, w: x * w), **fields)


def clocked(gpu, forward, backward, host=0.0, seen=None):
    """A peer with these times. Like Liger's, its backward pass may run only once."""

    class Peer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            gpu.cuda.busy(forward, host)
            gpu.cuda.hold(4096)
            if seen is not None:
                seen.append(x)
            ctx.w = w
            return x * w

        @staticmethod
        def backward(ctx, cotangent):
            gpu.cuda.busy(backward)
            return cotangent * vars(ctx).pop("w"), None

    return Peer.apply


# Counts.


def test_counts_are_those_of_arithmetic():
    made = workloads.workload("swiglu", (2, 4, 64))
    half = 2 * 4 * 64 * 2
    found = counts.count(dataclasses.replace(made, floor=None, allowed=None), "sm_90")
    assert found["floor"] == [3 * half, 5 * half]
    assert found["counts"]["topsc"] == {"launches": [1, 1], "bytes": [3 * half, 5 * half], "again": 0}
    # silu and mul; then two muls, silu's gradient and a cat
    eager = [(2 + 3) * half, (3 + 3 + 3 + 4) * half]
    assert found["counts"]["eager"] == {"launches": [2, 4], "bytes": eager, "again": 0}


@pytest.mark.parametrize("name", CASES)
def test_an_ops_graph_as_pytorch_gives_the_values_and_gradients_of_its_case(name):
    case = CASES[name]
    made = Workload(
        name, op_of(name), lambda at: [*case.arguments(case.small, torch.float32, at).values()], case.reference
    )
    assert [p.name for p in made.op.spec.parameters if not p.has_default] == [
        *case.arguments(case.small, torch.float32)
    ]
    assert Answer(made, torch.device("cpu")).error_of(as_pytorch(made.op, made.arguments("meta"))) < 1e-5


def test_an_ops_graph_as_pytorch_neither_widens_nor_stores_a_constant():
    op = topsc.loads("op f(x: [N]) { return flip(x, 0) * 2 + 1 }").f
    x = torch.empty(100, dtype=torch.bfloat16, device="meta")
    found = counts.count(Workload("f", op, lambda device: [x], as_pytorch(op, [x])), "sm_90")
    assert found["counts"]["eager"] == {"launches": [3, 0], "bytes": [3 * 2 * x.nbytes, 0], "again": 0}


def test_variants_are_counted_for_each_kernel():
    op = topsc.loads("op f(x: [N, 64]) { return exp(x) }").f
    calls = [[torch.empty(64, 64, dtype=dtype, device="meta")] for dtype in (torch.half, torch.float, torch.half)]
    assert compiling.variants(op, calls, "sm_90") == {"sizes": 3, "kernels": 2, "plans": 2}


def test_the_run_of_sizes_has_200_different_ones():
    assert len({x.shape for (x,) in workloads.changing_calls("swiglu")}) == 200


def test_each_timed_compilation_plans_both_passes_again(monkeypatch):
    from topsc.codegen import planner

    made, planned, plan = scaling(), [], planner.plan
    made.op.inspect(*made.arguments("meta"))
    monkeypatch.setattr(planner, "plan", lambda graph, *rest: planned.append(graph.name) or plan(graph, *rest))
    assert compiling.seconds_to_source(made.op, made.arguments("meta"), "sm_90") > 0
    assert planned == ["scale", "scale_backward"] * 3


# Host times.


@pytest.mark.parametrize("name", ["add_rms_norm", "concat_many"])
@pytest.mark.parametrize("training", [False, True])
def test_the_wrappers_allocate_the_results_and_launch_once(name, training, monkeypatch):
    launched = []
    monkeypatch.setattr(wrappers, "launch_nothing", lambda *arguments: launched.append(arguments))
    made = workloads.workload(name, CASES[name].small)
    given = made.arguments("cpu")
    with torch.set_grad_enabled(training), host._idle():
        expected = [(t.shape, t.dtype, training) for t in tensors(made.reference(*given))]
        by_hand = [wrappers.hand_written(made.op, given, "sm_90", bare) for bare in (False, True)]
        for count, function in enumerate([*by_hand, wrappers.compiled(made.reference)], 1):
            assert [(t.shape, t.dtype, t.requires_grad) for t in tensors(function(*given))] == expected
            assert len(launched) == count


def test_a_warm_call_of_the_wrapper_is_not_charged_for_loading_its_kernel(monkeypatch):
    made = workloads.workload("add_rms_norm", CASES["add_rms_norm"].small)
    given = made.arguments("cpu")
    with host._idle():
        wrapper = wrappers.hand_written(made.op, given, "sm_90", bare=False)
        wrapper(*given)
        monkeypatch.setattr(host._IdleDriver.utils, "load_binary", lambda *_: pytest.fail("it was loaded again"))
        wrapper(*given)


# On a GPU.


def test_each_pass_of_each_contender_is_timed_apart(gpu):
    found = timing.time_passes(scaling(peers={"Liger": clocked(gpu, 30 * US, 70 * US)}), gpu)
    assert list(found) == ["topsc", "eager", "torch.compile", "Liger"]
    assert found["topsc"]["seconds"] == pytest.approx([10 * US, 20 * US])
    assert found["Liger"]["seconds"] == pytest.approx([30 * US, 70 * US])
    assert found["Liger"]["peak_bytes"] == 4096
    assert all(each["error"] < 1e-6 for each in found.values())


def test_a_batch_runs_behind_a_spin_on_distinct_inputs_that_exceed_the_cache(gpu):
    seen = []
    timing.pass_seconds(clocked(gpu, US, US, seen=seen), scaling(), gpu)
    batch = ["spin", "event", *["kernel"] * 4, "event"]  # 4 copies of 288 bytes are the first to pass 16 caches of 64
    assert gpu.cuda.log[-2 * len(batch) :] == 2 * batch
    assert len({x.data_ptr() for x in seen[-4:]}) == 4


def test_the_spin_does_not_grow_when_a_call_waits_for_the_device(gpu, monkeypatch):
    asked, waits = [], iter(range(1, 100))
    monkeypatch.setattr(
        gpu, "cold_seconds", lambda work, queueing: (asked.append(queueing), work()) and (US, next(waits))
    )
    timing.pass_seconds(lambda x, w: x * w, scaling(), gpu)
    assert asked == [0, 0, 1, 2, 1, 2]


def test_bandwidth_counts_a_copys_reads_and_writes():
    cuda = StandInCuda(cache_bytes=1000)

    class Copying(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.copy_:
                assert args[0].nbytes > cuda.cache_bytes
                cuda.busy(args[0].nbytes / 5e8)
            return function(*args, **(kwargs or {}))

    with Copying():
        assert Stopwatch(cuda, "cpu", "interpret").bandwidth == pytest.approx(1e9)


def test_decode_is_timed_with_and_without_a_graph(gpu):
    found = timing.time_decode(scaling(peers={"Liger": clocked(gpu, 2 * US, 1.0, host=40 * US)}), gpu)
    assert (found["Liger"]["plain"], found["Liger"]["graph"]) == pytest.approx((42 * US, 2 * US))
    assert found["topsc"]["graph"] == pytest.approx(10 * US)


@pytest.mark.parametrize(
    "reference",
    [lambda x, w: x * w + 0.01, lambda x, w: x * w + (x - x.detach()), lambda x, w: x * w * torch.nan],
    ids=["result", "gradient", "nan"],
)
def test_an_op_with_wrong_values_is_not_timed(gpu, reference):
    with pytest.raises(timing.WrongValues, match="scale is off by"):
        timing.time_passes(scaling(reference=reference), gpu)
    assert "event" not in gpu.cuda.log


def test_the_tables_give_shares_of_the_copy_and_name_peers_that_lead_differ_or_break(gpu):
    peers = {"quick": clocked(gpu, 5 * US, 10 * US), "odd": lambda x, w: x + w, "broken": lambda x, w: 1 / 0}
    made = scaling(peers=peers, allowed=(9_000, 15_000))
    results = session.begin(gpu)
    steps = [step for step in session.steps_for(made, made, None, gpu, False) if step.part in ("counts", "gpu")]
    assert len(list(session.run(steps, results))) == 2
    table = list(tables.tables(results))[-1]
    assert table.rows[0][:5] == ["scale", "topsc", "10.0", "20.0", "80"]  # a copy of 24,000 bytes takes 24 us
    notes = "\n".join(table.notes)
    assert "quick takes 0.50 times topsc's time" in notes and "ahead on: scale (0.50)" in notes
    assert "odd gives other values" in notes and "broken could not run scale: ZeroDivisionError" in notes
    assert "1 / 0" in results["workloads"]["scale"]["gpu"]["broken"]["traceback"]


@pytest.mark.gpu
def test_on_a_real_gpu_every_contender_runs_and_none_beats_a_copy_by_far():
    real = Stopwatch()
    made = workloads.workload("swiglu", (2, 2048, 4096), on_gpu=True)
    for found in timing.time_passes(made, real).values():
        assert 0.02 < sum(made.floor) / real.bandwidth / sum(found["seconds"]) < 1.3
    for found in timing.time_decode(workloads.workload("swiglu", (1, 1, 4096), on_gpu=True), real).values():
        assert 0 < found["graph"] < found["plain"]


# Tuning.


def warps(op, rows=16, width=1024, arch="sm_90"):
    report = op.inspect(*scaling(rows, width).arguments("meta"), arch=arch)
    return [launch.plan.options["num_warps"] for launch in (*report.forward, *report.backward)]


@pytest.fixture
def tuned(gpu, monkeypatch):
    """16 warps are fastest forward, and 8 backward."""
    monkeypatch.setattr(search, "CHOICES", [Tuned(1024, 8), Tuned(2048, 16)])
    gpu.cost = lambda kernel: (
        US * (1 + abs(dict(kernel.options)["num_warps"] - (8 if "backward" in kernel.name else 16)))
    )
    return lambda: search.tune(scaling(16, 1024), gpu)


def test_tuning_keeps_the_fastest_for_each_pass_at_that_magnitude_on_that_chip(tuned):
    op = scaling().op
    untuned = warps(op), warps(op, rows=64), warps(op, arch="sm_80")
    found = tuned()
    assert [(kept["tile"], kept["warps"]) for kept in found.values()] == [(2048, 16), (1024, 8)]
    assert warps(op) == warps(op, rows=31) == [16, 8] != untuned[0]
    assert (warps(op, rows=64), warps(op, arch="sm_80")) == untuned[1:]
    assert warps(topsc.loads(SCALE.replace("*", "/")).scale) == untuned[0]


def test_a_tuned_choice_reaches_another_process_until_the_cache_is_cleared(tuned):
    untuned = warps(scaling().op)
    tuned()
    code = f"""
import topsc, torch
x, w = torch.empty(16, 1024, device="meta", requires_grad=True), torch.empty(1024, device="meta")
report = topsc.loads({SCALE!r}).scale.inspect(x, w)
print([launch.plan.options["num_warps"] for launch in report.forward + report.backward])
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[16, 8]\n"
    cache.clear()
    assert warps(scaling().op) == untuned


def test_tuning_refuses_a_choice_whose_values_are_wrong(tuned, monkeypatch):
    error_of = Answer.error_of
    monkeypatch.setattr(Answer, "error_of", lambda *args: error_of(*args) + (tuning._trial.warps == 16))
    found = tuned()["forward"]
    assert found["warps"] == 8 and [refused["warps"] for refused in found["refused"]] == [16]


def test_a_gain_that_may_be_noise_leaves_the_rule(tuned, gpu):
    gpu.cost = lambda kernel: US * (0.99 if dict(kernel.options)["num_warps"] == 16 else 1)
    assert tuned()["forward"]["warps"] is None


def test_an_op_that_saves_statistics_is_tuned_for_inference_too(gpu, monkeypatch):
    monkeypatch.setattr(search, "CHOICES", [])
    op = op_of("cross_entropy")

    def arguments(device):
        return [
            torch.ones(2, 16384, device=device, requires_grad=True),
            torch.ones(2, dtype=torch.int64, device=device),
        ]

    made = Workload("loss", op, arguments, partial(torch.nn.functional.cross_entropy, reduction="none"))
    assert list(search.tune(made, gpu)) == ["forward", "backward", "inference"]


# The commands.


def test_the_commands_module_loads_no_torch():
    code = "import sys, topsc.cli.commands.bench; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_without_a_gpu_bench_says_that_it_gives_no_gpu_times(no_gpu, capsys):
    assert main(["bench", MLP, "swiglu", "H=4096"]) == 0
    printed = capsys.readouterr().out
    assert "swiglu(x: bf16[" in printed and "not GPU times" in printed and "Device microseconds" not in printed
    assert all(title in printed for title in ("Launches", "Milliseconds", "Host microseconds"))


def test_with_a_gpu_bench_tunes_and_times_beside_the_users_reference(gpu, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(search, "CHOICES", [Tuned(512, 8)])
    monkeypatch.setattr(host, "host_times", lambda workload: {})
    (tmp_path / "mine.py").write_text(
        "import torch\ndef f(x): return torch.nn.functional.silu(x[..., :8]) * x[..., 8:]"
    )
    words = ["bench", MLP, "swiglu", "x=3x16", "--reference", f"{tmp_path / 'mine.py'}:f", "--tune", "--json"]
    assert main(words) == 0
    found = json.loads(capsys.readouterr().out)["workloads"]["swiglu"]
    assert found["counts"]["eager"]["launches"][0] == 2 and list(found["tuning"]) == ["forward", "backward"]
    assert found["gpu"]["topsc"]["seconds"] == pytest.approx([10 * US, 20 * US])
    assert all("graph" in each for each in found["decode"].values())


def test_with_a_gpu_bench_times_inference_on_the_users_tensors(gpu, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(host, "host_times", lambda workload: {})
    torch.save({"x": torch.randn(16, 3).T}, tmp_path / "mine.pt")
    assert main(["bench", MLP, "swiglu", "--inputs", str(tmp_path / "mine.pt"), "--no-grad", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["workloads"]["swiglu"]
    assert found["call"] == "swiglu(x: f32[3, 16])"
    assert found["gpu"]["topsc"]["seconds"] == pytest.approx([10 * US, 0])


def test_an_op_that_draws_random_numbers_is_checked_and_timed(gpu, capsys, monkeypatch):
    monkeypatch.setattr(host, "host_times", lambda workload: {})
    assert main(["bench", str(EXAMPLES / "dropout.tops"), "...=4", "D=64", "p=0.5"]) == 0
    assert "eager gives other values for dropout_add_norm" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--tune"], 2, "needs a GPU"),
        (["--reference", "mine.py:f"], 2, "is for one op"),
        (["swiglu", "--reference", "mine.py"], 2, "takes a file and a function"),
        (["swiglu", "--reference", "absent.py:f"], 1, "cannot run absent.py"),
        (["swiglu", "--reference", f"{os.devnull}:f"], 2, "has no function f"),
    ],
)
def test_bench_explains_bad_usage(no_gpu, capsys, words, status, message):
    assert main(["bench", MLP, *words]) == status
    assert message in capsys.readouterr().err


def test_benchs_default_dtype_is_bf16():
    bench.add_arguments(parser := argparse.ArgumentParser())
    assert parser.parse_args([MLP]).dtype == "bf16"


def test_the_workloads_run_outlives_a_crash_and_keeps_its_traceback(no_gpu, tmp_path, capsys, monkeypatch):
    code = f"""
import os, sys
sys.path.insert(0, {str(benchmark.HERE)!r})
import measuring
def crashing(op, *_):
    return os.abort() if op.__name__ == "concat2" else 0.05
measuring.compiling.seconds_to_source = crashing
measuring.main()
"""
    real = measuring.command
    monkeypatch.setattr(measuring, "command", lambda *words: [*PYTHON, "-c", code, *real(*words)[len(PYTHON) + 1 :]])
    assert benchmark.main(["concat2", "swiglu", "--parts", "compile", "--out", str(tmp_path / "out")]) == 1
    assert "concat2: compile failed: its process ended by a signal: Aborted" in capsys.readouterr().err
    saved = json.loads((tmp_path / "out" / "results.json").read_text())["workloads"]
    assert "in crashing" in saved["concat2"]["tracebacks"]["compile"] and "counts" in saved["concat2"]
    assert saved["swiglu"]["compile"] == {"topsc": 0.05}


def test_the_tables_do_without_a_workload_whose_counts_failed(gpu):
    results = session.begin(gpu)
    results["workloads"]["f"] = {
        "counts": {"torch.compile": {"launches": [1, 1], "bytes": [8, 8]}},
        "gpu": timing.time_passes(scaling(), gpu),
    }
    (table,) = tables.tables(results)
    assert table.rows[0][:5] == ["f", "topsc", "10.0", "20.0", ""]


def test_the_workloads_run_saves_as_it_goes_and_outlives_a_failure(no_gpu, tmp_path, capsys, monkeypatch):
    def seconds(op, *_):
        saved = json.loads((tmp_path / "out" / "results.json").read_text())
        assert "counts" in saved["workloads"][op.__name__]
        return 0.05 if op.__name__ == "swiglu" else 1 / 0

    monkeypatch.setattr(compiling, "seconds_to_source", seconds)
    assert (
        benchmark.main(["concat2", "swiglu", "--parts", "compile", "--in-process", "--out", str(tmp_path / "out")]) == 1
    )
    assert "concat2: compile failed: ZeroDivisionError" in capsys.readouterr().err
    saved = json.loads((tmp_path / "out" / "results.json").read_text())["workloads"]
    assert list(saved) == ["concat2", "swiglu"] and saved["swiglu"]["compile"] == {"topsc": 0.05}
    assert "else 1 / 0" in saved["concat2"]["tracebacks"]["compile"]
    assert (tmp_path / "out" / "results.png").read_bytes().startswith(b"\x89PNG")


def test_the_workloads_run_times_liger_and_decode_on_a_gpu(gpu, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(workloads.ALL, "rope", dataclasses.replace(CASES["rope"], full=CASES["rope"].small))
    monkeypatch.setitem(workloads.DECODE, "rope", (1, 1, 2, 1, 8))
    monkeypatch.setattr(liger_peers, "is_installed", lambda: True)

    def first_halves(q, k, cos, sin):
        gpu.cuda.busy(60 * US)
        return CASES["rope"].reference(q, k, *(table.chunk(2, -1)[0].repeat(1, 2) for table in (cos, sin)))

    monkeypatch.setitem(liger_peers.PEERS, "rope", first_halves)
    assert benchmark.main(["rope", "--parts", "gpu,decode", "--in-process", "--out", str(tmp_path / "out")]) == 0
    printed = capsys.readouterr().out
    assert "Both passes, Liger takes 2.00 times" in printed and "In a CUDA graph, Liger takes 6.00 times" in printed
    assert "other values" not in printed and (tmp_path / "out" / "results.png").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["swiglue"], "there is no workload swiglue"),
        (["--parts", "gpu"], "need a GPU"),
        (["swiglu", "--docs"], "needs all of the workloads"),
        (["--out", str(EXAMPLES)], "is not an empty folder"),
        (["--inductor", str(EXAMPLES / "absent")], "No such file"),
    ],
)
def test_the_workloads_run_explains_bad_usage(no_gpu, capsys, words, message):
    with pytest.raises(SystemExit):
        benchmark.main(words)
    assert message in capsys.readouterr().err


def test_only_the_measured_tables_of_the_page_are_rewritten(no_gpu):
    results = session.begin(None) | {"workloads": {"f": {"compile": {"topsc": 0.042}}}}
    page = "a\n<!-- measured: compile -->\nold\n<!-- end -->\nb\n<!-- measured: gpu -->\nnone\n<!-- end -->\n"
    written = benchmark.with_tables(page, results)
    assert "| f | 42 |\n<!-- end -->\nb\n<!-- measured: gpu -->\nnone\n" in written and "old" not in written


@pytest.mark.skipif(not (torch.__version__.startswith("2.14.") and torch.version.cuda), reason="needs torch 2.14, CUDA")
def test_inductors_plan_for_swiglu_is_at_the_floor(no_gpu, tmp_path):
    assert (
        benchmark.main(["swiglu", "--parts", "counts", "--inductor", sys.executable, "--out", str(tmp_path / "o")]) == 0
    )
    found = json.loads((tmp_path / "o" / "results.json").read_text())["workloads"]["swiglu"]
    assert found["counts"]["torch.compile"] == {"launches": [1, 1], "bytes": found["floor"], "again": 0}


@pytest.mark.parametrize("name", COMMON)
def test_each_common_op_has_the_values_and_gradients_of_its_reference(name):
    made = workloads.workload(name, COMMON[name].small)
    timing.checked_error(Answer(made, torch.device("cpu")), made.op)
    assert made.reference(*made.arguments("cpu")).shape == made.op(*made.arguments("meta")).shape


def test_a_process_compiles_beside_others_and_then_waits_to_have_the_gpu_alone(gpu):
    warmed, steps = threading.Event(), {"bad": session.Measurement("f", "gpu", dict, lambda: 1 / 0)}
    steps["good"] = session.Measurement("g", "gpu", dict, warmed.set)
    with open(measuring.__file__) as other, ThreadPoolExecutor(1) as pool:
        fcntl.flock(other, fcntl.LOCK_SH)
        turn = pool.submit(measuring.take_turn, steps, gpu, ["bad", "good"])
        assert warmed.wait(60) and not wait([turn], 0.2).done
        fcntl.flock(other, fcntl.LOCK_UN)
        with os.fdopen(turn.result(60)), pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)


@pytest.mark.parametrize("name", workloads.DECODE)
def test_each_decode_size_is_a_valid_call(name):
    made = workloads.workload(name, workloads.DECODE[name])
    given = made.arguments("meta")
    assert [t.shape for t in tensors(made.op(*given))] == [t.shape for t in tensors(made.reference(*given))]
