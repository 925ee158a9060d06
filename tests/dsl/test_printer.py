"""A printed graph reads as a person would write it, and loads again with the same values."""

import math
from functools import reduce

import pytest
import torch
from reloading import bind, run_printed
from small_graphs import SIZES, K, M, N, assert_same_bits, cut, graph_of, random_graph, random_inputs, run, tensor

from topsc.dsl.check.module import load_text
from topsc.dsl.ir.algebra import add, apply, div, full, mul, neg, promote, sub, where
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Concat, Map, Reduce
from topsc.dsl.ir.printer import to_tops
from topsc.dsl.rewrite.rewrites import simplify
from topsc.dsl.symbolic.host_floats import FloatSymbol, Formula
from topsc.dsl.symbolic.sizes import symbol
from topsc.dsl.transforms.gradients import backward

x, y = tensor("x", M, N), tensor("y", M, N)
half, whole = tensor("half", M, N, dtype=DType.bf16), tensor("whole", M, N, dtype=DType.i32)
counter = promote(whole, DType.i64)
positive = apply("gt", x, 0)


def printed(source, **arguments):
    (spec,) = load_text(source).ops.values()
    return to_tops(simplify(bind(spec, arguments)[0]))


def test_names_stay_and_what_the_language_restores_is_left_out():
    source = """op gated(x: [N, 2*H], w: [H], scale: float) {
        gate, up = split(x, axis=-1)
        return gate * (up + 1) * w * scale
    }"""
    assert printed(source, x=torch.ones(3, 4).bfloat16(), w=torch.ones(2), scale=2.0).splitlines() == [
        "op gated(x: bf16[N, 2*H], w: f32[H], scale: float) {",
        "    gate = x[:, :H]",
        "    up = x[:, H:]",
        "    return gate * (up + 1.0) * w * scale",
        "}",
    ]


def test_nested_concats_show_as_one():
    source = "op f(a: [N], b: [M], c: [K]) { return concat([concat([a, b]), c]) }"
    assert "return concat([a, b, c], axis=0)" in printed(source, a=torch.ones(1), b=torch.ones(2), c=torch.ones(3))


@pytest.mark.parametrize(
    "node",
    [
        sub(x, sub(y, x)),
        div(x, mul(y, x)),
        apply("pow", neg(x), 2),
        neg(apply("pow", x, 2)),
        apply("pow", -2, apply("floor", x)),
        apply("pow", apply("pow", apply("abs", x), y), x),
        apply("eq", positive, apply("lt", y, x)),
        apply("and", apply("or", positive, apply("lt", y, 0)), apply("not", apply("xor", positive, apply("lt", y, x)))),
        where(positive, full(x.shape, math.nan, x.dtype), -math.inf),
        add(x, Formula("/", (FloatSymbol("eps"), N - 1))),
        mul(apply("floordiv", whole, -2), apply("mod", whole, 3)),
        mul(promote(whole, DType.bf16), half),
        mul(promote(half, DType.f32), 0.1),
        mul(Map("cast", (mul(half, 0.1),), DType.bf16), half),
        mul(Concat((half, full(half.shape, 0.1, DType.bf16)), 0), 3),
        Map("uniform", (counter, add(counter, N)), DType.f32),
        Reduce("max", positive, (1,)),
        Reduce("sumexp", x, (0, 1)),
        mul(cut(x, 1, 0, N.exactdiv(2)), cut(x, 1, N.exactdiv(2), N.exactdiv(2))),
        cut(x, 1, 2, K, -2),
        add(apply("cos", tensor("cos", M, N)), tensor("xs[0]", M, N)),
        add(tensor("lambda", M, N), tensor("op", M, 2 * K)),
    ],
)
def test_awkward_expressions_load_again(node):
    graph = graph_of(node)
    tensors = random_inputs(graph)
    assert_same_bits(run_printed(graph, tensors)[0], run(graph, tensors)[0])


@pytest.mark.parametrize("seed", range(50))
def test_random_graphs_and_their_gradients_load_again(seed):
    forward = random_graph(seed)
    for graph in (forward, backward(forward, "abc", [0, 1]).graph):
        tensors = random_inputs(graph)
        torch.testing.assert_close(run_printed(graph, tensors), run(graph, tensors), equal_nan=True)


def test_long_graphs_print_in_linear_space():
    chain = graph_of(reduce(lambda node, _: add(apply("sin", node), y), range(2500), x))
    assert len(to_tops(chain)) < 100_000
    parts = [tensor(f"x{i}", M, symbol(f"n{i}", "flexible")) for i in range(2000)]
    graph = backward(graph_of(Concat(tuple(parts), 1)), [part.name for part in parts], [0]).graph
    assert len(to_tops(graph)) < 500_000


def test_long_sums_of_sizes_load_again():
    parts = [tensor(f"x{i}", M, symbol(f"n{i}", "flexible")) for i in range(30)]
    graph = backward(graph_of(apply("sin", Concat(tuple(parts), 1))), [part.name for part in parts], [0]).graph
    values = SIZES | {f"n{i}": i % 3 for i in range(30)}
    tensors = random_inputs(graph, values)
    torch.testing.assert_close(run_printed(graph, tensors, values), run(graph, tensors, values))
