"""Derived gradients match PyTorch's autograd, to second order, and come in forms that are cheap to run."""

import math
from functools import reduce

import pytest
import torch
import torch.nn.functional as F
from small_graphs import (
    SIZES,
    K,
    M,
    N,
    assert_same_gradient,
    cut,
    graph_of,
    pad,
    random_graph,
    random_inputs,
    random_like,
    run,
    run_backward,
    tensor,
)

from topsc.dsl.elementwise import ops_that
from topsc.dsl.ir.algebra import add, apply, broadcast, div, mul, sub, where
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import (
    Concat,
    Map,
    Origin,
    Permute,
    Reduce,
    Reshape,
    Scatter,
    Slice,
    Take,
)
from topsc.dsl.rewrite.rewrites import simplify
from topsc.dsl.symbolic.sizes import ONE, running_sums, symbol
from topsc.dsl.transforms.batching import vmap
from topsc.dsl.transforms.gradients import backward, jvp

x, y = tensor("x", M, N), tensor("y", M, N)
index = tensor("index", M, K, dtype=DType.i64)
HARD = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, -2.5, math.inf, -math.inf, math.nan]
UNARY = sorted(ops_that(lambda row: row.operands == 1 and row.takes != "bits"))
BINARY = {op: getattr(torch, op) for op in ["add", "sub", "mul", "div", "pow", "maximum", "minimum"]}
BINARY |= {"mod": torch.remainder, "floordiv": lambda a, b: torch.div(a, b, rounding_mode="floor")}


def floats(graph):
    return [node.name for node in graph.inputs if node.dtype.is_float]


def check(graph, reference, tensors, orders=2, values=SIZES):
    """Holds the graph's gradient to autograd's on `reference`, and then the gradient's gradient likewise."""
    leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    results = reference(*leaves)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    for _ in range(orders):
        cotangents = [random_like(output.node, values).requires_grad_() for output in graph.outputs]
        found = backward(graph, floats(graph), range(len(results)))
        got = run_backward(found, leaves, None, cotangents, values)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        loss = sum(((r * c).sum() for r, c in zip(results, cotangents, strict=True)), sum(w.sum() for w in wanted[:0]))
        live = isinstance(loss, torch.Tensor) and loss.requires_grad
        want = torch.autograd.grad(loss, wanted, create_graph=True, allow_unused=True) if live else [None] * len(wanted)
        for name, leaf, gradient in zip(floats(graph), wanted, want, strict=True):
            assert_same_gradient(got[name], gradient, leaf)
        pairs = zip(floats(graph), wanted, want, strict=True)
        results = [torch.zeros_like(leaf) if g is None else g for name, leaf, g in pairs if got[name] is not None]
        graph, leaves = found.graph, leaves + cotangents


@pytest.mark.parametrize("op", UNARY)
def test_unary_ops_match_pytorch(op):
    graph = graph_of(apply(op, x))
    check(graph, getattr(torch, op), [random_inputs(graph)[0].abs() + 0.1])
    check(graph, getattr(torch, op), [torch.tensor([HARD], dtype=torch.float64)], 1, {"M": 1, "N": len(HARD)})


@pytest.mark.parametrize("op", BINARY)
def test_binary_ops_match_pytorch_at_ties_zeros_and_nan(op):
    graph = graph_of(apply(op, x, y))
    check(graph, BINARY[op], [t.abs() + 0.1 for t in random_inputs(graph)])
    hard = torch.tensor(HARD, dtype=torch.float64)
    check(graph, BINARY[op], torch.meshgrid(hard, hard, indexing="ij"), 1, {"M": len(HARD), "N": len(HARD)})


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 5, 0.5, -0.5, -1, -2, 1.5])
def test_constant_powers_match_pytorch_at_zero(exponent):
    graph = graph_of(apply("pow", tensor("x", 3), exponent))
    check(graph, lambda a: a**exponent, [torch.tensor([0.0, 0.7, -1.5], dtype=torch.float64)], 1)
    check(graph, lambda a: a**exponent, [torch.tensor([0.2, 0.7, 1.5], dtype=torch.float64)])


REFERENCE_REDUCTIONS = {
    "sum": lambda a, axes: a.sum(axes, keepdim=True),
    "prod": lambda a, axes: reduce(lambda t, axis: t.prod(axis, keepdim=True), axes, a),
    "max": lambda a, axes: a.amax(axes, keepdim=True),
    "min": lambda a, axes: a.amin(axes, keepdim=True),
    "var": lambda a, axes: a.var(axes, keepdim=True, correction=0),
    "sumexp": lambda a, axes: (a - a.detach().amax(axes, keepdim=True)).exp().sum(axes, keepdim=True),
}


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("op", REFERENCE_REDUCTIONS)
def test_reductions_match_pytorch_with_ties_and_zeros(op, axes):
    graph = graph_of(Reduce(op, x, axes))
    tied = torch.tensor([[2.0, 2, -1, -1], [0, 3, 2, -1], [0, 0, 1.5, 2]], dtype=torch.float64)
    for data in (random_inputs(graph)[0], tied):
        check(graph, lambda a: REFERENCE_REDUCTIONS[op](a, axes), [data])


def test_a_nan_maximum_has_pytorchs_gradient():
    data = torch.tensor([[1, math.nan, 3], [1, 2, 3]], dtype=torch.float64)
    check(graph_of(Reduce("max", x, (1,))), lambda a: a.amax(1, keepdim=True), [data], 1, {"M": 2, "N": 3})


MOVES = {
    "reshape": (Reshape(x, (N, M)), lambda a: a.reshape(4, 3)),
    "permute": (Permute(Reshape(x, (M, K, N.exactdiv(K))), (1, 2, 0)), lambda a: a.view(3, 2, 2).permute(1, 2, 0)),
    "broadcast": (broadcast(Reshape(x, (ONE, M, ONE, N)), (K, M, K, N)), lambda a: a[None, :, None].expand(2, 3, 2, 4)),
    "slice": (cut(x, 1, 1, K, 2), lambda a: a[:, 1::2]),
    "flip": (cut(x, 1, 2, K, -2), lambda a: a[:, ::2].flip(1)),
    "pad": (pad(x, 1, 1, N + 3), lambda a: F.pad(a, (1, 2))),
    "concat": (Concat((x, x, mul(x, 2)), 0), lambda a: torch.cat([a, a, 2 * a])),
    "where": (where(apply("gt", x, 0), x, mul(x, x)), lambda a: torch.where(a > 0, a, a * a)),
    "detach": (mul(x, apply("detach", x)), lambda a: a * a.detach()),
    "take": (Take(x, sub(index, 1), 1), lambda i, a: a.gather(1, (i - 1) % 4)),
    "take_one": (Take(x, sub(cut(index, 1, 0, 1), 1), 1), lambda i, a: a.gather(1, (i[:, :1] - 1) % 4)),
    "scatter": (Scatter(cut(x, 1, 0, K), index, 1, N), lambda i, a: torch.zeros_like(a).scatter_add(1, i, a[:, :2])),
}


@pytest.mark.parametrize("name", MOVES)
def test_movement_matches_pytorch(name):
    node, reference = MOVES[name]
    graph = graph_of(apply("sin", node))
    check(graph, lambda *args: reference(*args).sin(), random_inputs(graph))


def test_a_size_that_only_a_condition_makes_one_is_still_spread():
    graph = graph_of(Concat((tensor("once", K, N), Reduce("sum", x, (0,))), 1))
    values = SIZES | {"K": 1}
    check(graph, lambda once, a: torch.cat([once, a.sum(0, True)], 1), random_inputs(graph, values), 2, values)


def test_a_flip_then_a_step_of_unknown_sign_is_still_a_flip():
    graph = simplify(graph_of(cut(cut(x, 1, N - 1, N, -1), 1, 0, K, symbol("step", "signed"))))
    check(graph, lambda a: a.flip(1)[:, ::2], random_inputs(graph), 2, SIZES | {"step": 2})


def test_a_casts_gradient_is_not_rounded():
    narrow = tensor("x", 1, dtype=DType.f32)
    graph = graph_of(Map("cast", (Map("cast", (narrow,), DType.bf16),), DType.f32))
    cotangent = torch.tensor([1.001])
    assert run_backward(backward(graph, ["x"], [0]), [None], None, [cotangent])["x"] == cotangent


@pytest.mark.parametrize("seed", range(120))
def test_random_graphs_match_autograd(seed):
    graph = random_graph(seed)
    check(graph, lambda *tensors: run(graph, tensors), random_inputs(graph))


@pytest.mark.parametrize("seed", range(40))
def test_tangents_match_autograd(seed):
    graph = random_graph(seed)
    a, b, c = random_inputs(graph)
    tangents = (torch.randn_like(a), torch.randn_like(c))
    results, want = torch.autograd.functional.jvp(lambda a, c: tuple(run(graph, [a, b, c])), (a, c), tangents)
    found = jvp(graph, ["a", "c"])
    got = run(found.graph, [a, b, c, *tangents])
    for place, tangent, result in zip(found.tangents, want, results, strict=True):
        assert_same_gradient(None if place is None else got[place], tangent, result)


@pytest.mark.parametrize("seed", range(40))
def test_a_batched_graph_matches_a_loop(seed):
    graph = random_graph(seed)
    batched, values = vmap(graph, ["a", "c"], symbol("batch")), SIZES | {"batch": 2}
    a, b, c = random_inputs(batched, values)
    want = [torch.stack(items) for items in zip(*(run(graph, [a[i], b, c[i]]) for i in range(2)), strict=True)]
    torch.testing.assert_close(run(batched, [a, b, c], values), want)


def test_an_input_that_no_present_result_reads_has_a_symbolic_zero():
    found = backward(graph_of(apply("exp", x), apply("exp", y)), ["x", "y"], [1])
    assert found.gradients == {"x": None, "y": 0}
    assert [node.name for node in found.graph.inputs] == ["x", "y", "d_out1"]


def test_a_concats_gradients_are_slices_of_its_cotangent():
    graph = backward(graph_of(Concat((x, Concat((y, tensor("z", M, K)), 1)), 1)), ["x", "y", "z"], [0]).graph
    assert all(isinstance(output.node, Slice) and output.node.x is graph.inputs[-1] for output in graph.outputs)


def test_equal_gradients_are_one_node():
    first, second = backward(graph_of(apply("tanh", add(x, y))), ["x", "y"], [0]).graph.outputs
    assert first.node is second.node


def test_names_are_distinct_and_follow_the_primal():
    gate = apply("exp", x)
    graph = graph_of(mul(apply("sin", gate), tensor("d_x", M, N)), origins={gate: Origin("gate", None)})
    result = backward(graph, ["x", "d_x"], [0]).graph
    names = [item.name for item in (*result.inputs, *result.outputs)]
    assert len(set(names)) == len(names)
    assert "d_gate" in {origin.name for origin in result.origins.values()}


def reduction_depth(graph):
    depths = {}
    for node in graph.nodes():
        depths[node] = max((depths[operand] for operand in node.operands), default=0) + isinstance(node, Reduce)
    return max(depths.values())


def test_a_norm_written_out_by_hand_adds_no_sweep_in_backward():
    def mean(node):
        return div(Reduce("sum", node, (1,)), N)

    centred = sub(x, broadcast(mean(x), x.shape))
    graph = graph_of(mul(centred, broadcast(apply("rsqrt", add(mean(mul(centred, centred)), 1e-5)), x.shape)))
    assert reduction_depth(backward(graph, ["x"], [0]).graph) == reduction_depth(graph)
    check(graph, lambda a: F.layer_norm(a, (4,)), random_inputs(graph))


def test_a_weights_gradient_over_no_rows_is_zero():
    w = tensor("w", 1, N)
    graph = graph_of(div(Reduce("sum", mul(x, broadcast(w, x.shape)), (0,)), M))
    values = {"M": 0, "N": 2}
    got = run_backward(
        backward(graph, ["w"], [0]), random_inputs(graph, values), None, [torch.ones(1, 2).double()], values
    )
    assert got["w"].tolist() == [[0, 0]]


def test_long_chains_and_many_slices_are_derived():
    chain = reduce(lambda node, _: add(apply("sin", node), y), range(2500), x)
    assert backward(graph_of(chain), ["x", "y"], [0]).gradients == {"x": 0, "y": 1}
    widths = [symbol(f"n{i}", "entry") for i in range(2000)]
    offsets = running_sums(widths)
    whole = tensor("whole", M, offsets[-1])
    split = graph_of(*(cut(whole, 1, start, width) for start, width in zip(offsets, widths, strict=False)))
    graph = backward(split, ["whole"], range(2000)).graph
    assert graph.outputs[0].node is Concat(graph.inputs[1:], 1)
