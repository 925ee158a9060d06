"""Hand-written plans in the interpreter, and through Triton's compiler down to the launcher's arguments."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from hand_written import CPU, lookup, ready, scale, totals
from stand_in import stand_in
from triton.backends.compiler import GPUTarget

from topsc.dsl.ir.dtypes import DType
from topsc.grammar.errors import ShapeError, TopsError
from topsc.runtime.host import private
from topsc.runtime.launch import binaries, machines, tables
from topsc.runtime.launch.kernels import TritonKernel


@pytest.fixture(params=["interpret", "triton"])
def backend(request):
    with stand_in():
        yield request.param


def test_a_plan_runs_with_each_calls_floats(backend):
    run, x = ready(scale(), backend, 1500), torch.randn(1500)
    for factor in (0.5, -3.0):
        assert torch.equal(run([x], [factor])[0], x * (2 * factor))


def test_the_interpreter_rounds_to_bf16_as_pytorch_does():
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -3.4e38, float("inf"), 1e-40, -0.0])
    x = torch.cat([ties, torch.randn(500), torch.tensor([float("nan")])])
    (got,) = ready(scale(result=DType.bf16), "interpret", len(x))([x], [0.5])
    assert torch.equal(got[:-1].view(torch.int16), x[:-1].bfloat16().view(torch.int16))
    assert got[-1].isnan()


@pytest.mark.filterwarnings("error")
def test_overflow_in_the_interpreter_is_silent():
    assert ready(scale(), "interpret", 1)([torch.tensor([3e38])], [4.0])[0].item() == float("inf")


def test_a_failed_device_assertion_is_an_index_error(backend):
    run, x = ready(lookup(), backend, 3), torch.tensor([5.0, 6.0, 7.0])
    assert run([x, torch.tensor([2, 0, 1])], [])[0].tolist() == [7, 5, 6]
    with pytest.raises(IndexError, match="lookup: an index is out of range"):
        run([x, torch.tensor([2, 3, 1])], [])


def test_a_device_assertion_is_compiled_in_without_overflow_checks():
    ttir = binaries.ahead_of_time(TritonKernel.of(lookup().launches[0]), "sm_90").asm["ttir"]
    assert ttir.count("tt.assert") == 1


def test_interpreting_leaves_triton_as_it_was_even_after_a_failure():
    def state():
        things = (tl, tl.core, tl.math, tl.tensor, tl.dtype, triton.JITFunction)
        return [dict(vars(thing)) for thing in things] + [interpreter.interpreter_builder.options]

    from triton.runtime import interpreter

    ready(totals(1), "interpret", 4)([torch.ones(4)], [])
    before = state()
    with pytest.raises(IndexError):
        ready(lookup(), "interpret", 1)([torch.ones(1), torch.tensor([9])], [])
    assert state() == before
    assert not interpreter.interpreter_builder.options.debug


def test_the_launcher_gets_the_grid_the_stream_and_plain_numbers(driver):
    x = torch.randn(2056).bfloat16()
    (out,) = ready(scale(DType.bf16, DType.f16, multiple=8), "triton", 2056)([x], [1.5])
    (launch,) = driver.launches
    assert (launch.name, launch.grid, launch.stream) == ("scale", (3, 1, 1), 100)
    assert launch.types == ["*bf16", "*fp16", "i32", "fp32", "constexpr"]
    assert launch.arguments == (x.data_ptr(), out.data_ptr(), 2056, 3.0, 1024)


def test_promises_of_alignment_give_wide_accesses():
    wide, narrow = (binaries.ahead_of_time(TritonKernel.of(scale(multiple=m).launches[0]), "sm_90") for m in (8, 1))
    assert "ld.global.v4" in wide.asm["ptx"] and "ld.global.v4" not in narrow.asm["ptx"]


@pytest.mark.parametrize("arch", ["sm_80", "sm_100", "gfx942"])
def test_resources_and_machine_code_are_read_for_each_chip(arch):
    compiled = binaries.ahead_of_time(TritonKernel.of(scale().launches[0]), arch)
    resources = binaries.resources(compiled)
    assert 0 < resources.registers < 64 and resources.spills == 0
    assert ("s_endpgm" if arch == "gfx942" else "EXIT") in binaries.machine_code(compiled)


def test_each_call_takes_the_current_stream(driver):
    run = ready(scale(), "triton", 4)
    for stream in (7, 8):
        driver.streams[0] = stream
        run([torch.ones(4)], [1.0])
    assert [launch.stream for launch in driver.launches] == [7, 8]


def test_a_launch_runs_on_its_own_device_and_puts_the_current_one_back(driver):
    for index in (1, 0):
        ready(scale(), "triton", 4, machines.Gpu(driver, index))([torch.ones(4)], [1.0])
        assert driver.device == 0
    assert driver.modules == [("scale", 1), ("scale", 0)]
    assert [(launch.device, launch.stream) for launch in driver.launches] == [(1, 200), (0, 100)]


def test_the_target_comes_from_the_device():
    with stand_in(target=GPUTarget("hip", "gfx942", 64), processors=80):
        target = machines.machine_for("triton", CPU).target
    assert (target.processors, target.warp_size) == (80, 64)


def test_a_launch_of_no_programs_is_neither_compiled_nor_made(driver):
    assert ready(scale(), "triton", 0)([torch.ones(0)], [1.0])[0].shape == (0,)
    assert not driver.modules and not driver.launches


def test_numbers_that_a_launch_cannot_hold_are_refused(driver):
    with pytest.raises(AssertionError, match="not planned for N = 2147483648"):
        ready(scale(), "triton", 2**31)
    with pytest.raises(ShapeError, match="programs"):
        ready(scale(), "triton", 2**42)


def test_the_triton_backend_refuses_cpu_tensors_without_a_driver(monkeypatch):
    monkeypatch.setattr(private, "active_driver", lambda: None)
    with pytest.raises(TopsError, match=r"takes GPU tensors.*interpret"):
        machines.machine_for("triton", CPU)


def test_launches_carry_their_name_in_the_profiler(driver):
    run = ready(scale(), "triton", 4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        (out,) = run([torch.ones(4)], [1.0])
    assert "topsc::scale" in [event.name for event in profile.events()]
    assert out.tolist() == [2] * 4


def test_tritons_launch_hooks_are_called(driver):
    run, seen = ready(scale(), "triton", 4), []
    hook = lambda metadata: seen.append(metadata.get()["name"])  # noqa: E731
    triton.knobs.runtime.launch_enter_hook.add(hook)
    try:
        run([torch.ones(4)], [1.0])
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(hook)
    run([torch.ones(4)], [1.0])
    assert seen == ["scale"]
    assert driver.launches[-1].hooks == (None, None)


def test_the_public_launcher_gets_the_same_arguments(driver, monkeypatch):
    monkeypatch.setattr(private, "direct_launcher", lambda compiled: None)
    x = torch.randn(5)
    (out,) = ready(scale(), "triton", 5)([x], [1.0])
    assert torch.equal(out, 2 * x)
    assert driver.launches[0].arguments == (x.data_ptr(), out.data_ptr(), 5, 2.0, 1024)


def test_tables_follow_each_calls_tensors(backend):
    run = ready(totals(3), backend, 8)
    for _ in range(3):
        xs = [torch.randn(8) for _ in range(3)]
        torch.testing.assert_close(run(xs, [])[0], torch.stack([x[: k + 1].sum() for k, x in enumerate(xs)]))


@pytest.fixture
def uploads(monkeypatch):
    seen, upload = [], tables.DeviceTable._upload

    def noting(self, entries, staging):
        seen.append((entries, weakref.ref(table := upload(self, entries, staging))))
        return table

    monkeypatch.setattr(tables.DeviceTable, "_upload", noting)
    return seen


def test_a_table_is_sent_again_only_for_new_entries_or_another_stream(driver, uploads):
    run, a, b = ready(totals(2), "triton", 8), torch.ones(8), torch.ones(8)
    for xs in ([a, b], [a, b], [b, a], [a, b]):
        run(xs, [])
    forward = (a.data_ptr(), b.data_ptr())
    assert [entries for entries, _ in uploads] == [forward, (1, 2), forward[::-1]]
    driver.streams[0] = 5
    run([a, b], [])
    assert len(uploads) == 5


def test_a_captured_graph_keeps_its_tables_and_pins_no_memory(driver, uploads, monkeypatch):
    run, a, b = ready(totals(2), "triton", 8), torch.ones(8), torch.full((8,), 2.0)
    run([a, b], [])
    with monkeypatch.context() as capture:
        capture.setattr(tables, "is_capturing", lambda device: True)
        capture.setattr(tables, "pinned", lambda *_: pytest.fail("memory was pinned during a capture"))
        assert run([b, a], [])[0].tolist() == [2, 2]
    run([b, a], [])
    assert len(uploads) == 4  # a captured copy has not happened yet, so the eager call sends its own
    del run
    gc.collect()
    assert [table() is not None for _, table in uploads] == [False, True, False, False]  # a replay fills its own


def test_a_capture_on_a_gpu_copies_from_memory_that_was_pinned_for_a_gpu(monkeypatch):
    made, copied = {}, []
    monkeypatch.setattr(tables, "_reserves", {})
    monkeypatch.setattr(tables, "pinned", lambda count, device: made.setdefault(device.type, torch.empty(count).byte()))
    monkeypatch.setattr(tables.DeviceTable, "_upload", lambda self, entries, staging: copied.append(staging))
    for kind, capturing in (("cpu", False), ("cuda", False), ("cuda", True)):
        monkeypatch.setattr(tables, "is_capturing", lambda device, capturing=capturing: capturing)
        tables.DeviceTable(torch.int64, torch.device(kind, 0)).holding((1, 2), None)
    assert copied[-1].data_ptr() == made["cuda"].data_ptr()


def test_a_table_is_sent_from_a_thread_that_inductors_graphs_do_not_know():
    from torch._inductor import cudagraph_trees  # noqa: F401 (importing it sets up this thread alone)

    run, a = ready(totals(2), "interpret", 8), torch.ones(8)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run, [a, a], []).result()[0].tolist() == [1, 2]


def test_no_table_outlives_a_call_that_inductor_warms_up_in_its_graphs_pool(driver, uploads, monkeypatch):
    from torch._inductor import cudagraph_trees

    run, a = ready(totals(2), "triton", 8), torch.ones(8)
    assert not private.in_graph_warmup(torch.device("cuda", 0))
    with monkeypatch.context() as warmup:
        manager = object.__new__(cudagraph_trees.CUDAGraphTreeManager)
        manager.path_state = cudagraph_trees.ExecutionState.WARMUP
        warmup.setattr(cudagraph_trees, "get_manager", lambda index, create_if_none_exists: manager)
        assert run([a, a], [])[0].tolist() == [1, 2]
    assert [table() for _, table in uploads] == [None, None]
