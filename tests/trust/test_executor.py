"""The executor gives PyTorch's values for known kernels, counts what arithmetic says, and catches planted faults."""

import math
import re

import pytest
import torch
import triton
import triton.language as tl
from executor import Chip, Fault, Unsupported, emulated
from triton.language.extra import libdevice

pytestmark = pytest.mark.executor


@pytest.fixture(autouse=True)
def driver():
    with emulated(Chip(processors=1, cache_bytes=1 << 14)) as active:
        yield active


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr, MASKED: tl.constexpr = True):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < n if MASKED else None
    tl.store(out + at, tl.load(x + at, live) + tl.load(y + at, live), live)


@triton.jit
def softmax_and_norm(x, soft, normed, n, BLOCK: tl.constexpr):
    live, at = tl.arange(0, BLOCK) < n, tl.program_id(0) * n + tl.arange(0, BLOCK)
    row = tl.load(x + at, live, 0.0)
    powers = tl.where(live, tl.exp(row - tl.max(row, 0)), 0.0)
    tl.store(soft + at, powers / tl.sum(powers, 0), live)
    centred = tl.where(live, row - tl.sum(row, 0) / n, 0.0)
    tl.store(normed + at, centred * tl.rsqrt(tl.sum(centred * centred, 0) / n + 1e-5), live)


@triton.jit
def transpose(x, out, rows, columns):
    i, j = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + j * rows + i, tl.load(x + i * columns + j))


@triton.jit
def apply(x, out, FUNCTION: tl.constexpr, STEP: tl.constexpr = 1, START: tl.constexpr = 0):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, FUNCTION(tl.load(x + tl.multiple_of(START + at * STEP, 16 if START else 1))))


@triton.jit
def same(x):
    return x


@triton.jit
def sine(x):
    return libdevice.sin(x)


@triton.jit
def column_sums(x, out, rows):
    total = tl.zeros([128], out.dtype.element_ty)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        total += tl.load(x + row * 128 + tl.arange(0, 128))
    tl.atomic_add(out + tl.arange(0, 128), total)


@triton.jit
def adds_one_then_nothing(out):
    if tl.program_id(0) == 0:
        tl.atomic_add(out, 1.0, sem="relaxed")
    else:
        tl.atomic_add(out, 0.0, sem="relaxed")


@triton.jit
def sweeps_twice(x, out, blocks, BACKWARDS: tl.constexpr):
    at, total = tl.arange(0, 512), tl.zeros([512], tl.float32)
    for block in range(blocks):
        total += tl.load(x + block * 512 + at)
    tl.debug_barrier()
    for block in range(blocks):
        total += tl.load(x + (blocks - 1 - block if BACKWARDS else block) * 512 + at)
    tl.store(out + at, total)


@triton.jit
def reverse_through(x, scratch, out, BARRIER: tl.constexpr):
    at = tl.arange(0, 256)
    tl.store(scratch + at, tl.load(x + tl.program_id(0) * 256 + at))
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + tl.program_id(0) * 256 + at, tl.load(scratch + 255 - at))


@triton.jit
def reverse_in_place(x):
    tl.store(x + tl.arange(0, 256), tl.load(x + 255 - tl.arange(0, 256)))


@triton.jit(debug=True)
def asserts_positive(x):
    tl.device_assert(tl.load(x + tl.arange(0, 128)) > 0, "not positive")


@triton.jit
def multiplies_matrices(x):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(x + at, tl.dot(tl.load(x + at), tl.load(x + at)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int8])
@pytest.mark.parametrize("n", [2000, 2001])
def test_a_sum_has_the_bits_of_pytorchs(dtype, n):
    x, y, out = ((20 * torch.randn(n)).to(dtype) for _ in range(3))
    add[(2,)](x, y, out, n, 1024)
    assert torch.equal(out, x + y)


@pytest.mark.parametrize("n", [7, 781, 4096])
def test_softmax_and_layer_norm_match_pytorch(n):
    x, soft, normed = (torch.randn(5, n) for _ in range(3))
    softmax_and_norm[(5,)](x, soft, normed, n, triton.next_power_of_2(n))
    torch.testing.assert_close(soft, x.softmax(1))
    torch.testing.assert_close(normed, torch.layer_norm(x, [n]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8])
def test_a_transpose_moves_every_element(dtype):
    x, out = (20 * torch.randn(128, 192)).to(dtype), torch.empty(192, 128, dtype=dtype)
    transpose[(2, 3)](x, out, 128, 192)
    assert torch.equal(out, x.T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_conversions_round_as_pytorchs_do(dtype):
    x = (torch.arange(1 << 18, dtype=torch.int32) << 14).view(torch.float32)
    x = torch.where(x.abs() <= torch.finfo(dtype).max, x, math.nan)
    narrow, wide = torch.empty_like(x, dtype=dtype), torch.empty_like(x)
    apply[(256,)](x, narrow, same)
    apply[(256,)](narrow, wide, same)
    torch.testing.assert_close(wide, x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_threads_part_and_meet_again_in_the_librarys_sine(dtype):
    x, out = torch.randn(1024, dtype=dtype) * 10 ** (30 * torch.rand(1024)), torch.empty(1024, dtype=dtype)
    apply[(1,)](x, out, sine)
    torch.testing.assert_close(out, x.sin(), rtol=3 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32])
def test_atomics_of_several_ctas_add_up(dtype):
    x, out = torch.randint(-9, 9, (50, 128)).to(dtype), torch.zeros(128, dtype=dtype)
    column_sums[(4,)](x, out, 50)
    assert torch.equal(out, x.sum(0).to(dtype))


def test_an_atomic_that_triton_turns_into_a_load_is_no_hazard():
    out = torch.zeros(1)
    adds_one_then_nothing[(2,)](out)
    assert out.item() == 1


@pytest.mark.parametrize("step", [1, 2, 8])
def test_a_stride_shows_in_the_sectors(driver, step):
    apply[(4,)](torch.randn(4096 * step), torch.empty(4096), same, step)
    (counts,) = driver.launches
    assert counts.loads.useful_bytes == counts.stores.useful_bytes == counts.stores.dram_bytes == 4 * 4096
    assert 32 * counts.loads.cta_sectors == counts.loads.dram_bytes == 4 * 4096 * step
    assert counts.instructions["global"] == counts.loads.requests + counts.stores.requests


def test_a_second_read_counts_as_sectors_but_hits_the_cache(driver):
    x = torch.randn(1024)
    add[(1,)](x, x, torch.empty(1024), 1024, 1024)
    loads = driver.launches[0].loads
    assert (loads.requests, 32 * loads.sectors, loads.useful_bytes, loads.dram_bytes) == (16, 8192, 4096, 4096)


@pytest.mark.parametrize("backwards", [False, True])
def test_a_second_sweep_finds_a_cacheful_only_if_it_runs_backwards(driver, backwards):
    x = torch.randn(32, 512)
    sweeps_twice[(1,)](x, torch.empty(512), 32, backwards)
    assert driver.launches[0].loads.dram_bytes == 2 * x.nbytes - backwards * driver.chip.cache_bytes


def test_a_false_promise_of_divisibility_is_caught():
    with pytest.raises(Fault, match="alignment: a 16-byte access"):
        apply[(1,)](torch.randn(1025), torch.empty(1024), same, 1, 1)


def test_a_missing_mask_is_caught():
    with pytest.raises(Fault, match="bounds"):
        add[(1,)](*(torch.randn(1023) for _ in range(3)), 1023, 1024, False)


def test_a_load_of_another_threads_store_needs_a_barrier():
    x, scratch, out = (torch.randn(256) for _ in range(3))
    reverse_through[(1,)](x, scratch, out, True)
    assert torch.equal(out, x.flip(0))
    with pytest.raises(Fault, match="reads what was written by another thread"):
        reverse_through[(1,)](x, scratch, out, False)


def test_a_store_over_another_threads_load_is_caught():
    with pytest.raises(Fault, match="hazard"):
        reverse_in_place[(1,)](torch.randn(256))


def test_a_barrier_does_not_order_two_ctas():
    with pytest.raises(Fault, match="changes what was written by another CTA"):
        reverse_through[(2,)](torch.randn(512), torch.empty(256), torch.empty(512), True)


def test_shared_memory_needs_its_barriers(monkeypatch):
    kernel = transpose[(1, 1)](torch.randn(64, 64), torch.empty(64, 64), 64, 64)
    monkeypatch.setitem(kernel.asm, "ptx", re.sub(r"bar\.sync\s+0;", "", kernel.asm["ptx"]))
    monkeypatch.setattr(kernel, "_run", None)
    with pytest.raises(Fault, match=r"hazard(?s:.*)shared"):
        transpose[(1, 1)](torch.randn(64, 64), torch.empty(64, 64), 64, 64)


@triton.jit
def chooses_a_parameter(out, bound, low, high):
    at = tl.arange(0, 128)
    tl.store(out + at, tl.where(at < bound, low + at, high + at))


def test_a_thread_may_choose_which_parameter_to_load():
    out = torch.empty(128, dtype=torch.int32)
    chooses_a_parameter[(1,)](out, 50, -7, 1000)
    assert out.tolist() == [at + (-7 if at < 50 else 1000) for at in range(128)]


def test_a_device_assertion_is_raised():
    asserts_positive[(1,)](torch.ones(128))
    with pytest.raises(Fault, match="not positive"):
        asserts_positive[(1,)](torch.ones(128).index_fill(0, torch.tensor(77), 0))


def test_an_unknown_instruction_is_refused():
    with pytest.raises(Unsupported, match="mma"):
        multiplies_matrices[(1,)](torch.randn(16, 16).half())


@triton.jit
def pipelined_sums(x, out, rows, BLOCK: tl.constexpr):
    at, total = tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.float32)
    for row in tl.range(0, rows, num_stages=3):
        total += tl.load(x + row * BLOCK + at)
    tl.store(out + at, total)


@pytest.mark.parametrize("rows", [2, 3, 7])
def test_asynchronous_copies_feed_a_pipelined_loop(rows):
    x, out = torch.randint(9, (rows, 1024)).float(), torch.empty(1024)
    assert "cp.async" in pipelined_sums[(1,)](x, out, rows, 1024).asm["ptx"]
    assert torch.equal(out, x.sum(0))
