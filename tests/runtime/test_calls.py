"""The look-ups behind a call: what each tells apart, what it lets through, and that it stays bounded."""

import contextlib
import gc
import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from on_gpu import mirror_interpreted_launches
from stand_in import stand_in
from torch.testing import assert_close

import topsc
from topsc.codegen import planner
from topsc.dsl.check.spec import Spec
from topsc.runtime.dispatch import subclasses
from topsc.runtime.host import private

_numbers = itertools.count()


def fresh(text="op f(x: [N, D], scale: float = 2.0) { return x * scale ** 2 }"):
    """An op that shares no plan with another test's."""
    return topsc.loads(f"{text}\n# {next(_numbers)}").f


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    return calls


def test_a_new_float_is_neither_bound_nor_planned(driver, monkeypatch):
    op, x, binds = fresh(), torch.randn(2, 8), counted(monkeypatch, Spec, "bind")
    for scale in (0.5, 1.5, -3.0, 2, 3):
        assert_close(op(x, scale), x * scale**2)
    assert len(binds) == 2 and len(driver.modules) == 1  # once for floats, once for ints


def test_a_warm_training_step_prepares_nothing(driver, monkeypatch):
    op, x = fresh(), torch.randn(2, 8, requires_grad=True)
    op(x).backward(torch.ones(2, 8))
    monkeypatch.setattr("topsc.runtime.programs.programs.Job.prepare", None)
    op(x).backward(torch.ones(2, 8))
    assert x.grad.unique().tolist() == [8]


def test_a_warm_training_step_asks_pytorch_for_nothing_that_would_wait_for_a_gpu(driver):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    op = fresh("op f(x: [N, D], w: [D], i: i64[N]) { return dropout(take(rms_norm(x), i), 0.1) * w }")
    x, w, i, seen = torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True), torch.arange(3), set()
    for watcher in (contextlib.nullcontext(), Noting()):
        with watcher:
            torch.autograd.grad(op(x, w, i), (x, w), x)
    assert {"randint"} <= seen <= {"randint", "empty_strided", "as_strided", "detach"}


def test_new_sizes_that_keep_the_guards_are_not_planned_or_compiled(monkeypatch):
    op, plans = fresh(), counted(monkeypatch, planner, "plan")
    with stand_in(values=False) as driver, topsc.backend("triton"):
        for rows in range(100, 300):
            op(torch.empty(rows, 1024))
    assert len(plans) <= 3 and len(driver.modules) <= 3


def test_alignment_strides_sizes_and_dtype_are_told_apart(driver):
    op, memory = fresh(), torch.randn(65)
    square = memory[:64].view(8, 8)
    for x in (
        square,
        memory[1:].view(8, 8),
        square.T,
        square[:1],
        square[:2],
        square.double(),
        square[:1].expand(8, 8),
    ):
        assert_close(op(x), 4 * x)


@pytest.mark.parametrize("has_guards", [True, False])
def test_tensors_after_the_first_are_told_apart_too(interpreted, monkeypatch, has_guards):
    assert private._guards_tell_apart()
    monkeypatch.setattr(private, "_guards_tell_apart", lambda: has_guards)
    op, memory, x = fresh("op f(x: [N], y: [M, N]) { return x * y }"), torch.randn(17), torch.randn(4)
    y = memory[:16].view(4, 4)
    others = [memory[1:].view(4, 4), y.T, y[:2], y.double(), y.detach().requires_grad_(), y._neg_view()]
    binds = counted(monkeypatch, Spec, "bind")
    for other in others * 2:
        assert_close((op(x, y), op(y=other, x=x)), (x * y, x * other))
        assert op(x, other).requires_grad == other.requires_grad
    assert len(binds) == 6 + 4  # once for each kind, and at every call for the lazily negated one


def test_ints_are_told_apart_by_value_even_in_a_tensor(interpreted):
    op, x = fresh("op f(x: [N], sizes: ints) { return split(x, sizes) }"), torch.arange(5)
    sizes = torch.tensor([2, 3])
    assert [len(part) for part in op(x, sizes)] == [2, 3]
    sizes.copy_(sizes.flip(0))
    assert [len(part) for part in op(x, sizes)] == [3, 2]


def test_a_cached_call_does_not_let_a_bad_one_through(interpreted):
    op, x = fresh("op f(xs: list, n: int, k: ints, s: float) { return concat(xs) * n * k[0] * s }"), torch.ones(2)
    op([x], 1, [1], 1.0)
    for bad in (
        [x, 1, [1], 1.0],
        [[x], True, [1], 1.0],
        [[x], 1.0, [1], 1.0],
        [[x], 1, [1.0], 1.0],
        [[x], 1, [1], "1"],
    ):
        with pytest.raises(topsc.ShapeError, match="must be"):
            op(*bad)
    with pytest.raises(topsc.ShapeError, match="two values for s"):
        op([x], 1, [1], 1.0, s=1.0)


def test_lazily_negated_and_freed_tensors_are_not_read_as_they_lie(interpreted):
    op, z = fresh(), torch.randn(2, 3, dtype=torch.complex64)
    for x in (z.imag, z.conj().imag, z.conj().imag):
        assert_close(op(x), 4 * x)
    x = torch.ones(2, 3)
    op(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(topsc.ShapeError, match="x needs 24 bytes"):
        op(x)


@pytest.mark.parametrize("shapes", [700, pytest.param(10_000, marks=pytest.mark.slow)])
def test_memory_stays_flat_over_many_shapes(shapes):
    op = fresh()

    def held_after(rows):
        for count in rows:
            op(torch.empty(count, 16, device="meta"))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = held_after(range(2, 700))
        assert held_after(range(700, 700 + shapes)) - before < 50_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("backend", ["interpret", "triton"])
def test_eight_threads_share_one_op(backend):
    op = fresh()

    def work(number):
        x = torch.randn(1 + number % 3, 8, requires_grad=True)
        with topsc.backend(backend):
            result = op(x, float(number))
        assert_close((result, *torch.autograd.grad(result, x, x)), (x * number**2,) * 2)

    with stand_in(), ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(16)))


def test_meta_tensors_give_meta_results_and_gradients_with_no_launch(driver):
    x = torch.empty(70000, 32768, device="meta", requires_grad=True)
    result = fresh()(x)
    (gradient,) = torch.autograd.grad(result, x, result)
    assert (result.is_meta, gradient.is_meta, gradient.shape, driver.launches) == (True, True, x.shape, [])


def test_the_variable_sets_the_backend_and_a_block_overrides_it(monkeypatch):
    op, x = fresh(), torch.ones(1, 1)
    with stand_in() as driver:
        op(x)
        monkeypatch.setenv("TOPSC_BACKEND", "triton")
        op(x)
        with topsc.backend("torch"):
            op(x)
        assert len(driver.launches) == 1
    monkeypatch.setenv("TOPSC_BACKEND", "cuda")
    with pytest.raises(ValueError, match=r"TOPSC_BACKEND must be .*not 'cuda'"):
        op(x)
    with pytest.raises(ValueError, match="interpreter"):
        topsc.backend("interpreter")


def test_all_backends_give_the_same_layouts_and_views():
    op = fresh("op f(x: [B, C, H, W]) { y = relu(x); return y, layout(x + 1, [3, 0, 1, 2]), view(y[:, 1:]) }")
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    for backend, device in (("torch", "cpu"), ("interpret", "cpu"), ("torch", "meta")):
        with topsc.backend(backend):
            results = op(x.to(device))
        assert [(y.stride(), y.storage_offset()) for y in results] == [
            (x.stride(), 0),
            ((12, 4, 1, 24), 0),
            (x.stride(), 1),
        ]


def test_determinism_gets_a_plan_of_its_own(interpreted, monkeypatch):
    op, plans = fresh(), counted(monkeypatch, planner, "plan")
    op(torch.ones(2, 2))
    torch.use_deterministic_algorithms(True)
    try:
        op(torch.ones(2, 2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert [arguments[-1] for arguments in plans] == [False, True]


def test_without_pytorchs_private_parts_calls_take_the_general_way(interpreted, monkeypatch):
    for name in ("in_transform", "dispatch_modes", "function_modes"):
        monkeypatch.setattr(private, name, lambda: True)
    for name in ("_forward_ad", "_profiler"):
        monkeypatch.setattr(private, name, {})
    monkeypatch.setattr(private, "_dispatch_mode", None)
    x = torch.randn(2, 3, requires_grad=True)
    result = fresh()(x)
    assert_close((result, *torch.autograd.grad(result, x, x)), (4 * x, 4 * x))


def test_the_public_apply_and_allocator_stand_in_for_the_quick_ones(interpreted, monkeypatch):
    monkeypatch.setattr(private, "allocator", private.allocator.__wrapped__)
    monkeypatch.setattr(private, "find", lambda path, fallback=None: fallback)
    x = torch.randn(3, requires_grad=True)
    assert_close(torch.autograd.grad(topsc.loads("op slowly(x: [N]) { return 3 * x }").slowly(x), x, x), (3 * x,))


def test_a_wrapper_subclass_is_reached_through_the_dispatcher(interpreted):
    from torch.testing._internal.two_tensor import TwoTensor

    a, b = torch.randn(2, 3), torch.randn(2, 3)
    result = fresh()(TwoTensor(a, b))
    assert_close((result.a, result.b), (4 * a, 4 * b))


class Marked(torch.Tensor):
    pass


def test_a_subclass_can_take_over_the_call(monkeypatch):
    monkeypatch.setattr(subclasses, "_handlers", {})
    subclasses.register(f"{Marked.__module__}.Marked", lambda: lambda op, arguments, out: (op, [*arguments], out))
    op, x = fresh(), torch.ones(2, 2)
    op(x)
    assert op(x.as_subclass(Marked)) == (op, ["x", "scale"], None)


def test_what_an_op_asks_of_its_floats_is_asked_at_every_call(interpreted):
    op, x = fresh("op f(x: [N], p: float) { require p < 1; return x * p if p > 0 else -x }"), torch.ones(2)
    assert [op(x, p)[0].item() for p in (0.5, -0.5, 0.25, -2.0, 0.5)] == [0.5, -1, 0.25, -1, 0.5]
    with pytest.raises(topsc.ShapeError, match="p < 1"):
        op(x, 1.5)


@pytest.mark.interpreter
def test_the_suites_gpu_option_launches_compiled_kernels_on_copies(interpreted, monkeypatch):
    op, x, out = fresh(), torch.randn(3, 9)[:, 1::2].requires_grad_(), torch.zeros(3, 8)
    mirror_interpreted_launches(monkeypatch, torch.device("cpu"))
    with stand_in() as driver:
        assert_close(torch.autograd.grad(op(x), x, x), (4 * x,))
        op(x.detach(), out=out[:, 4:])
    assert_close(out, torch.nn.functional.pad(4 * x, (4, 0)))
    assert len(driver.launches) == 3 and x.data_ptr() not in driver.launches[0].arguments


@pytest.mark.interpreter
def test_the_suites_gpu_option_keeps_an_index_out_of_range_from_the_gpu(interpreted, monkeypatch):
    op = fresh("op f(x: [N], i: i64[M]) { return take(x, i) }")
    mirror_interpreted_launches(monkeypatch, torch.device("cpu"))
    with stand_in() as driver:
        assert op(torch.arange(3.0), torch.tensor([2])).item() == 2
        with pytest.raises(IndexError):
            op(torch.arange(3.0), torch.tensor([3]))
    assert len(driver.launches) == 1
