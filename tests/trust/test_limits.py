"""Past a limit a spec is refused with little work, and below the limits the work grows with the op.

Work is counted in Python's function calls and in lines of kernel, which unlike seconds are the same on each run.
"""

import cProfile
import tracemalloc
from pathlib import Path

import pytest
import scaling
import torch

import topsc
from topsc.grammar import limits

MOST_CALLS = 5_000_000
"""About a second."""


def counted(work):
    """What the work gives, and how many functions it called."""
    with cProfile.Profile() as profile:
        outcome = work()
    return outcome, sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("name", scaling.TOO_LARGE)
def test_past_a_limit_the_refusal_names_it_and_takes_little_work(name):
    error, calls = counted(lambda: scaling.refusal(scaling.TOO_LARGE[name]))
    assert "limit of" in str(error) and len(str(error)) < 1000
    assert calls < MOST_CALLS


@pytest.mark.parametrize("name", scaling.AT_THE_LIMIT)
def test_a_spec_that_runs_up_to_a_limit_is_refused_with_bounded_work(name):
    error, calls = counted(lambda: scaling.refusal(scaling.AT_THE_LIMIT[name]))
    assert "limit of" in str(error) and calls < 1.3 * MOST_CALLS


def test_a_call_with_too_long_a_list_is_refused_before_its_items_are_read():
    x = torch.ones(2)

    def refuse():
        for call in (lambda: topsc.concat([x] * 700_000), lambda: topsc.split(x, range(700_000))):
            with pytest.raises(topsc.ShapeError, match="700,000 items, past the limit of"):
                call()

    topsc.concat([x, x])
    assert counted(refuse)[1] < 10_000


def test_many_long_lists_are_refused_before_they_fill_the_memory():
    tracemalloc.start()
    try:
        with pytest.raises(topsc.SpecError, match="limit of"):
            topsc.loads("op f() { return [[0] * 60000 for i in range(20000) if i] }")
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_the_limit_holds_for_a_files_ops_together():
    one = "op f{}(n: int) {{ return [len([0] * 60000) for i in range(6)] }}\n"
    assert topsc.loads(one.format(0)).f0(1).tolist() == [60000] * 6
    with pytest.raises(topsc.SpecError, match="limit of"):
        topsc.loads("".join(map(one.format, range(40))))


def test_a_call_past_a_limit_is_refused_too():
    op = topsc.loads("op f(x: [N], n: int) { return concat([x + i for i in range(n)]) }").f
    with pytest.raises(topsc.ShapeError, match="limit of"):
        op(torch.ones(2), 10**9)
    assert op(torch.ones(1), 2).tolist() == [1, 2]


def test_nesting_just_within_the_limits_works():
    depth = limits.BRACKETS - 1
    op = topsc.loads(f"op f(x: [N]) {{ return {'abs(' * depth}x{')' * depth} }}").f
    assert op(torch.tensor([-2.0])).tolist() == [2]
    x = torch.randn([1] * (limits.RANK - 2) + [2, 3])
    with topsc.backend("interpret"):
        assert torch.equal(topsc.loads("op f(x: tensor) { return transpose(x, 0, -1) }").f(x), x.transpose(0, -1))


@pytest.mark.parametrize(
    ("make", "small", "large"),
    [(scaling.chain, 40, 400), (scaling.reuse, 6, 60), (scaling.inputs, 30, 300), (scaling.results, 30, 300)],
)
def test_ten_times_the_op_takes_about_ten_times_the_work(make, small, large):
    (_, less), (_, more) = (counted(lambda n=n: scaling.launches_of(make(n))) for n in (small, large))
    assert more < 16 * less


def test_a_dozen_rolls_are_masked_before_their_pieces_multiply():
    assert sum(launch.source.count("\n") for launch in scaling.launches_of(scaling.rolls(12))) < 2**12


IN_PYTORCH = {"where": torch.where, "roll": torch.roll, "concat": torch.cat}
IN_PYTORCH |= {name: getattr(torch, name) for name in ("tanh", "sigmoid", "sin", "cos")}
IN_PYTORCH |= {"rms_norm": lambda x: torch.rms_norm(x, x.shape[-1:], eps=1e-6)}


@pytest.mark.parametrize(
    ("make", "n"),
    [(scaling.chain, 100), (scaling.reuse, 60), (scaling.shifted_reuse, 8), (scaling.norms, 8), (scaling.concats, 5)],
)
def test_a_large_op_still_gives_pytorchs_values_and_gradients(make, n, interpreted):
    text, shapes = make(n)
    inputs = [(torch.rand([min(size, 5) for size in shape]) / 2).double().requires_grad_() for shape in shapes]
    scope = IN_PYTORCH | dict(zip("xw", inputs, strict=False))
    exec("\n".join(line.strip() for line in text.splitlines()[1:-2]), scope)
    results = topsc.loads(text).f(*inputs), scope["x"]
    torch.testing.assert_close(*results)
    cotangent = torch.randn_like(scope["x"])
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, cotangent, materialize_grads=True) for y in results))


def test_the_manual_states_each_limit():
    manual = (Path(__file__).parents[2] / "docs" / "guarantees.md").read_text().partition("\n## Limits")[2]
    numbers = {name: value for name, value in vars(limits).items() if name.isupper() and name != "INTEGER"}
    assert [name for name, value in numbers.items() if f" {value:,}" not in manual] == []
