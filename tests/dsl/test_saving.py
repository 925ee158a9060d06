"""The forward pass keeps just what the backward pass reads, and the gradients stay right."""

import itertools

import pytest
import torch
from small_graphs import (
    SIZES,
    M,
    N,
    assert_same_gradient,
    graph_of,
    random_graph,
    random_inputs,
    random_like,
    run,
    run_backward,
    tensor,
)

from topsc.dsl.ir.algebra import add, apply, broadcast, div, mul, where
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Reduce
from topsc.dsl.symbolic.facts import Facts, all_hold
from topsc.dsl.transforms import stored
from topsc.dsl.transforms.gradients import BackwardSource
from topsc.dsl.transforms.saving import plan_saving

LONG_ROWS = {"M": 6, "N": 512}
x, residual = tensor("x", M, N, dtype=DType.bf16), tensor("y", M, N, dtype=DType.bf16)


def rstd(node):
    return apply("rsqrt", add(div(Reduce("sum", mul(node, node), (1,)), N), 1e-6))


def rms_norm(node):
    return mul(node, broadcast(rstd(node), node.shape))


def plan(graph, values=LONG_ROWS):
    return plan_saving(graph, [node.name for node in graph.inputs], Facts(values))


def test_a_linear_op_saves_nothing():
    training = plan(graph_of(add(x, residual)))
    assert training.needs == ()
    assert training.backward([0]).sources == (
        BackwardSource("layout", 0),
        BackwardSource("layout", 1),
        BackwardSource("cotangent", 0),
    )


def test_the_last_value_of_a_row_is_saved_in_f32():
    training = plan(graph_of(rms_norm(x)))
    _, statistic = training.forward.outputs
    assert statistic.node.args == (rstd(x),) and statistic.node.dtype is DType.f32
    assert training.needs == (BackwardSource("input", 0), BackwardSource("output", 1))
    assert sum(isinstance(node, Reduce) for node in training.backward([0]).graph.nodes()) == 1


def test_create_graph_reads_no_statistic():
    assert BackwardSource("output", 1) not in plan(graph_of(rms_norm(x))).backward([0], create_graph=True).sources


def test_short_rows_save_no_statistic():
    assert len(plan(graph_of(rms_norm(x)), {"M": 6, "N": 16}).forward.outputs) == 1


def test_one_plan_serves_every_batch():
    facts, h = Facts(LONG_ROWS), add(x, residual)
    plan_saving(graph_of(rms_norm(h), h), ["x", "y"], facts)
    assert all(all_hold(facts.guards, LONG_ROWS | {"M": batch}) for batch in (0, 1, 10**6))


def test_a_maximum_that_finds_its_ties_is_not_saved():
    scaled = mul(x, residual)
    graph = graph_of(div(scaled, broadcast(Reduce("max", scaled, (1,)), x.shape)))
    assert len(plan(graph).forward.outputs) == 1


def test_a_result_is_read_in_place_of_two_inputs():
    h = add(x, residual)
    training = plan(graph_of(rms_norm(h), h))
    assert training.needs == (BackwardSource("output", 1), BackwardSource("output", 2))
    assert BackwardSource("output", 1) in training.backward([0], create_graph=True).sources


def test_a_rounded_result_never_decides_a_mask():
    h = add(x, residual)
    graph = graph_of(where(apply("gt", h, 0.3), h, 0), h)
    assert plan(graph).needs == (BackwardSource("input", 0), BackwardSource("input", 1))


def test_a_result_that_frees_no_input_is_not_read():
    graph = graph_of(apply("exp", mul(x, residual)))
    assert plan(graph).needs == (BackwardSource("input", 0), BackwardSource("input", 1))


def test_an_absent_cotangent_adds_no_nan():
    a = tensor("a", 1)
    training = plan(graph_of(apply("sqrt", a), mul(a, 3)))
    got = run_backward(training.backward([1]), [torch.zeros(1).double()], None, {1: torch.ones(1).double()})
    assert got["a"].item() == 3


@pytest.mark.parametrize("seed", range(100))
def test_any_subset_of_cotangents_gives_autograds_gradient_from_what_is_kept(seed, monkeypatch):
    monkeypatch.setattr(stored, "_TRAFFIC_PER_SAVED_BYTE", 0)
    graph = random_graph(seed)
    training = plan(graph, SIZES)
    leaves = [t.requires_grad_() for t in random_inputs(graph)]
    results, everything = run(graph, leaves), {"input": leaves, "output": run(training.forward, leaves)}
    inputs, outputs = (
        {s.index: everything[kind][s.index] for s in training.needs if s.kind == kind} for kind in everything
    )
    for present, create_graph in itertools.product([(0,), (1,), (0, 1)], [False, True]):
        cotangents = {index: random_like(graph.outputs[index].node) for index in present}
        got = run_backward(training.backward(present, create_graph), inputs, outputs, cotangents)
        loss = sum((results[index] * cotangent).sum() for index, cotangent in cotangents.items())
        want = torch.autograd.grad(loss, leaves, retain_graph=True, allow_unused=True)
        for name, leaf, gradient in zip("abc", leaves, want, strict=True):
            assert_same_gradient(got[name], gradient, leaf)
