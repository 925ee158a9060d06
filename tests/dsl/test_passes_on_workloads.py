"""The graph passes on whole ops: values, gradients to second order, what is saved, and the printed text."""

import functools

import pytest
import torch
from cases import CASES, op_of, tensors
from reloading import bind, run_printed
from small_graphs import assert_same_gradient, random_like, run, run_backward

from topsc.dsl.check.module import load_text
from topsc.dsl.ir.graph import Map, Reduce
from topsc.dsl.rewrite.rewrites import simplify
from topsc.dsl.symbolic.facts import Facts
from topsc.dsl.transforms.gradients import backward
from topsc.dsl.transforms.saving import plan_saving


def bound(name, sizes, dtype, device="cpu"):
    arguments = CASES[name].arguments(sizes, dtype, device)
    graph, inputs, values = bind(op_of(name).spec, arguments)
    wanted = {node.name: t for node, t in zip(graph.inputs, inputs, strict=True) if t.requires_grad}
    return arguments, simplify(graph), inputs, values, wanted


@functools.cache
def at_full_size(name):
    _, graph, _, values, wanted = bound(name, CASES[name].full, torch.bfloat16, "meta")
    return plan_saving(graph, list(wanted), Facts(values)), len(graph.outputs)


def gradients_of(results, cotangents, leaves):
    loss = sum((result * cotangent).sum() for result, cotangent in zip(results, cotangents, strict=True))
    return torch.autograd.grad(loss, leaves, create_graph=True, allow_unused=True)


@pytest.mark.parametrize("name", CASES)
def test_values_and_two_orders_of_gradients_match_pytorch(name, monkeypatch):
    monkeypatch.setattr("topsc.dsl.transforms.stored._TRAFFIC_PER_SAVED_BYTE", 0)
    arguments, graph, inputs, values, wanted = bound(name, CASES[name].small, torch.float64)
    training, results = plan_saving(graph, list(wanted), Facts(values)), tensors(CASES[name].reference(**arguments))
    outputs = run(training.forward, inputs, values)
    torch.testing.assert_close(outputs[: len(results)], results)

    cotangents = [torch.randn_like(result).requires_grad_() for result in results]
    first = gradients_of(results, cotangents, list(wanted.values()))
    got = run_backward(training.backward(range(len(results))), inputs, outputs, cotangents, values)
    for (input_name, leaf), want in zip(wanted.items(), first, strict=True):
        assert_same_gradient(got[input_name], want, leaf)

    once = backward(graph, list(wanted), range(len(results))).graph
    leaves = wanted | {node.name: t for node, t in zip(once.inputs[len(inputs) :], cotangents, strict=True)}
    again = [torch.randn_like(gradient) for gradient in first]
    got = run_backward(backward(once, list(leaves), range(len(first))), inputs + cotangents, None, again, values)
    for (input_name, leaf), want in zip(leaves.items(), gradients_of(first, again, list(leaves.values())), strict=True):
        assert_same_gradient(got[input_name], want, leaf)


@pytest.mark.parametrize("name", CASES)
def test_both_passes_load_again(name):
    _, forward, _, values, wanted = bound(name, CASES[name].small, torch.bfloat16)
    for graph in (forward, backward(forward, list(wanted), range(len(forward.outputs))).graph):
        inputs = [random_like(node, values) for node in graph.inputs]
        torch.testing.assert_close(run_printed(graph, inputs, values), run(graph, inputs, values))


@pytest.mark.parametrize(
    ("name", "inputs", "results", "statistics"),
    [
        ("add_rms_norm", ["w"], [1], 1),
        ("adaln", ["update", "cond"], [1], 2),
        ("lstm_cell", ["from_x", "from_h", "c"], [], 0),
        ("softmax_sink", ["logits", "sink"], [], 2),
        ("unet_skip", ["x", "skip", "w", "b"], [], 2),
        ("rope", ["cos", "sin"], [], 0),
        ("concat_nested", ["b"], [], 0),
        ("center", [], [], 0),
    ],
)
def test_only_what_backward_reads_is_kept(name, inputs, results, statistics):
    training, count = at_full_size(name)
    assert [training.forward.inputs[s.index].name for s in training.needs if s.kind == "input"] == inputs
    assert [s.index for s in training.needs if s.kind == "output"] == [*results, *range(count, count + statistics)]


@pytest.mark.parametrize(
    "name", ["add_rms_norm", "joint_tokens", "qkv_norm_rope", "patch_merge", "unet_skip", "center"]
)
def test_no_reduction_in_a_norms_backward_waits_for_another(name):
    training, count = at_full_size(name)
    after_reduction = set()
    for node in training.backward(range(count)).graph.nodes():
        waits = not after_reduction.isdisjoint(node.operands)
        assert not (waits and isinstance(node, Reduce))
        if waits or isinstance(node, Reduce):
            after_reduction.add(node)


@pytest.mark.parametrize("name", ["split_sizes", "shard_ragged", "regroup", "focus", "shift_windows", "concat_many"])
def test_the_gradient_of_movement_does_no_arithmetic(name):
    training, count = at_full_size(name)
    assert not any(isinstance(node, Map | Reduce) for node in training.backward(range(count)).graph.nodes())


@pytest.mark.parametrize("op", ["softmax", "log_softmax", "logsumexp"])
def test_softmax_and_its_kin_have_pytorchs_gradients_on_masked_rows(op):
    x = torch.tensor([[-torch.inf, -torch.inf, 0], [0.3, 900, 901], [1, 2, 2]], dtype=torch.float64, requires_grad=True)
    graph, inputs, values = bind(load_text(f"op f(x: [N, D]) {{ return {op}(x, -1) }}").ops["f"], {"x": x})
    result = getattr(torch, op)(x, -1)
    cotangent = torch.randn_like(result)
    got = run_backward(backward(graph, ["x"], [0]), inputs, None, [cotangent], values)["x"]
    torch.testing.assert_close(got, torch.autograd.grad(result, x, cotangent)[0])
