"""The `torch` backend gives each primitive its meaning."""

import math
import weakref

import pytest
import torch
from small_graphs import M, N, assert_same_bits, cut, graph_of, pad, run, tensor
from torch.utils._python_dispatch import TorchDispatchMode

from topsc.dsl.ir.algebra import add, apply, full, mul, sub, where
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Concat, Map, Permute, Reduce, Scatter, Take
from topsc.runtime.host.dtypes import DTYPES, TORCH_DTYPES


def test_dtypes_correspond_both_ways():
    assert [DTYPES[TORCH_DTYPES[dtype]] for dtype in DType] == list(DType)
    assert all(TORCH_DTYPES[dtype].itemsize == dtype.itemsize for dtype in DType)


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype is not DType.bool])
def test_movement_keeps_every_bit(dtype):
    whole = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    # Counting down from all ones gives NaNs with many payloads.
    bits = (-1 - torch.arange(12)).to(whole).view(3, 4)
    x, index = tensor("x", M, N, dtype=dtype), tensor("index", M, N, dtype=DType.i64)
    ones = full(x.shape, 1, dtype)
    joined = Concat(
        (cut(x, 1, N - 1, N, -1), pad(x, 1, 1, N + 1), Take(x, index, 1), where(apply("ge", index, 0), x, ones)), 1
    )
    (got,) = run(graph_of(Permute(joined, (1, 0))), [torch.zeros(3, 4).long(), bits.view(TORCH_DTYPES[dtype])])
    want = torch.cat([bits.flip(1), torch.zeros(3, 1, dtype=whole), bits, bits[:, :1].expand(3, 4), bits], 1)
    assert torch.equal(got.T.view(whole), want)


def test_arithmetic_rounds_only_at_a_cast_and_at_the_end():
    x = tensor("x", 1, dtype=DType.bf16)
    raised = add(x, 2.0**-10)
    graph = graph_of(sub(raised, x), sub(Map("cast", (raised,), DType.bf16), x), raised, sub(Concat((raised,), 0), x))
    results = run(graph, [torch.ones(1, dtype=torch.bfloat16)])
    assert [result.item() for result in results] == [2.0**-10, 0, 1, 2.0**-10]
    assert {result.dtype for result in results} == {torch.bfloat16}


def test_a_narrow_sum_runs_in_f32():
    (total,) = run(graph_of(Reduce("sum", tensor("x", 8192, dtype=DType.bf16), (0,))), [torch.ones(8192).bfloat16()])
    assert total.item() == 8192


def test_integer_division_rounds_down():
    x = tensor("x", 1, dtype=DType.i32)
    results = run(graph_of(apply("floordiv", x, 2), apply("mod", x, 2)), [torch.tensor([-7], dtype=torch.int32)])
    assert [result.item() for result in results] == [-4, 1]


@pytest.mark.parametrize(
    ("op", "data", "want"),
    [
        ("sum", [], 0),
        ("prod", [], 1),
        ("var", [], math.nan),
        ("sumexp", [], 0),
        ("max", [1, math.nan, 3], math.nan),
        ("var", [1e4, 1e4 + 3], 2.25),
        ("sumexp", [-math.inf, -math.inf], 0),
        ("sumexp", [500, 500], 2),
    ],
)
def test_reductions_at_their_edges(op, data, want):
    graph = graph_of(Reduce(op, tensor("x", len(data), dtype=DType.f32), (0,)))
    assert_same_bits(run(graph, [torch.tensor(data).float()])[0], torch.tensor([want]).float())


def test_any_and_all_of_nothing_are_false_and_true():
    x = tensor("x", 0, dtype=DType.bool)
    results = run(graph_of(Reduce("max", x, (0,)), Reduce("min", x, (0,))), [torch.zeros(0, dtype=torch.bool)])
    assert [result.item() for result in results] == [False, True]


def test_a_reduction_over_no_axes_reduces_nothing():
    assert run(graph_of(Reduce("sum", tensor("x", 2), ())), [torch.ones(2).double()])[0].tolist() == [1, 1]


@pytest.mark.parametrize("bad", [3, -4])
def test_an_index_out_of_range_is_an_error(bad):
    index = tensor("index", 1, dtype=DType.i32)
    for node, length in ((Take(tensor("x", M), index, 0), 3), (Scatter(tensor("x", 1), index, 0, M), 1)):
        with pytest.raises(IndexError, match=f"index {bad} is out of range for an axis of size 3"):
            run(graph_of(node), [torch.tensor([bad], dtype=torch.int32), torch.zeros(length).double()])


def test_uniform_is_the_stated_hash():
    def mix(h):
        h = (h ^ h >> 16) * 0x7FEB352D % 2**32
        h = (h ^ h >> 15) * 0x846CA68B % 2**32
        return h ^ h >> 16

    def uniform(seed, counter):
        (seed_high, seed_low), (high, low) = divmod(seed % 2**64, 2**32), divmod(counter, 2**32)
        return (mix((mix(low ^ seed_low) + (high * 0x9E3779B9 % 2**32 ^ seed_high)) % 2**32) >> 8) / 2**24

    seeds, counters = [0, 7, -3, 2**63 - 1, -(2**63)], [0, 1, 2**32 + 5, 2**62 + 9, 12345]
    node = Map("uniform", (tensor("a", 5, dtype=DType.i64), tensor("b", 5, dtype=DType.i64)), DType.f32)
    (got,) = run(graph_of(node), [torch.tensor(seeds), torch.tensor(counters)])
    assert got.tolist() == list(map(uniform, seeds, counters))


def test_an_input_that_is_read_must_be_given():
    x, y = tensor("x", 1), tensor("y", 1)
    graph = graph_of(mul(x, 2), inputs=[x, y])
    assert run(graph, [torch.ones(1).double(), None])[0].item() == 2
    with pytest.raises(ValueError, match="reads x"):
        run(graph, [None, None])


def test_intermediates_are_freed_as_it_goes():
    made, most = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            made.append(weakref.ref(result))
            most.append(sum(ref() is not None for ref in made))
            return result

    node, data = tensor("x", 4), torch.ones(4).double()
    for _ in range(50):
        node = apply("sin", node)
    with Watch():
        run(graph_of(node), [data])
    assert len(made) >= 50 and max(most) <= 3
