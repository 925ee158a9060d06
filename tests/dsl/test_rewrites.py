"""Each rewrite rule fires where it should, and keeps every value."""

import math
import random
import time
from functools import reduce

import pytest
import torch
from small_graphs import K, M, N, assert_same_bits, cut, graph_of, pad, random_graph, random_inputs, run, tensor

from topsc.dsl.ir.algebra import add, apply, broadcast, constant_under, full, mul, neg, promote, sub, where, zeros
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import Broadcast, Concat, Constant, Map, Origin, Permute, Reduce, Reshape, Scatter
from topsc.dsl.rewrite.rewrites import simplify
from topsc.dsl.rewrite.rules import RULES
from topsc.dsl.symbolic.host_floats import FloatSymbol
from topsc.dsl.symbolic.sizes import ONE, running_sums, size, symbol

f64, f32, bf16 = DType.f64, DType.f32, DType.bf16
x, y, z, wide = tensor("x", M, N), tensor("y", M, K), tensor("z", M, N), tensor("wide", M, 2 * N + K)
row, cube, half = tensor("row", 1, N), tensor("cube", K, M, N), tensor("half", M, N, dtype=bf16)
rows = Broadcast(row, (M, N))
empty = tensor("empty", M, 0)
index = tensor("index", M, 1, dtype=DType.i32)


def constant(value, shape=(M, N), dtype=f64):
    return full(shape, value, dtype)


def cast(node, dtype):
    return Map("cast", (node,), dtype)


def simplified(node):
    return simplify(graph_of(node)).outputs[0].node


# rule, before, after (None where only the values are checked)
CASES = [
    ("move_constant", Permute(constant(2), (1, 0)), constant(2, (N, M))),
    ("move_constant", cut(constant(-0.0), 1, 1, 2), constant(-0.0, (M, size(2)))),
    ("drop_identity_reshape", Reshape(x, (M, N)), x),
    ("merge_reshapes", Reshape(Reshape(x, (M * N,)), (N, M)), Reshape(x, (N, M))),
    ("reshape_before_broadcast", Reshape(rows, (M, ONE, N)), Broadcast(Reshape(row, (ONE, ONE, N)), (M, ONE, N))),
    ("drop_identity_permute", Permute(x, (0, 1)), x),
    ("merge_permutes", Permute(Permute(cube, (1, 2, 0)), (0, 2, 1)), Permute(cube, (1, 0, 2))),
    ("permute_before_broadcast", Permute(rows, (1, 0)), Broadcast(Permute(row, (1, 0)), (N, M))),
    ("drop_identity_broadcast", Broadcast(x, (M, N)), x),
    ("merge_broadcasts", Broadcast(Broadcast(tensor("one", 1, 1), (ONE, N)), (M, N)), None),
    ("drop_whole_window", pad(cut(x, 1, 0, N), 0, 0, M), x),
    ("merge_slices", cut(cut(wide, 1, 1, N, 2), 1, N - 1, N, -1), cut(wide, 1, 2 * N - 1, N, -2)),
    ("slice_before_broadcast", cut(rows, 0, 1, K), Broadcast(row, (K, N))),
    ("slice_before_broadcast", cut(rows, 1, 1, K), Broadcast(cut(row, 1, 1, K), (M, K))),
    ("slice_of_concat", cut(Concat((x, y, z), 1), 1, N, K + N), Concat((y, z), 1)),
    ("slice_of_concat", cut(Concat((x, wide, z), 1), 1, N + K, N), cut(wide, 1, K, N)),
    ("slice_of_concat", cut(Concat((x, wide), 1), 1, 0, N + K), Concat((x, cut(wide, 1, 0, K)), 1)),
    ("slice_of_concat", cut(Concat((tensor("p", 5), tensor("q", 7)), 0), 0, 3, 6), None),
    ("slice_of_concat", cut(Concat((tensor("p", 5), tensor("q", 7)), 0), 0, 6, 3, 2), cut(tensor("q", 7), 0, 1, 3, 2)),
    ("slice_of_pad", cut(pad(x, 1, 1, 2 * N, 2), 1, 1, N, 2), x),
    ("slice_of_pad", cut(pad(x, 1, K, N + K), 1, 0, K), zeros((M, K), f64)),
    ("merge_pads", pad(pad(x, 1, 1, N + 1), 1, K, 3 * N, 2), pad(x, 1, K + 2, 3 * N, 2)),
    ("pad_of_nothing", pad(empty, 1, 0, N), constant(0)),
    ("merge_nested", Concat((x, Concat((y, z), 1)), 1), Concat((x, y, z), 1)),
    ("drop_empty_parts", Concat((x, empty, y), 1), Concat((x, y), 1)),
    ("drop_lone_concat", Concat((x,), 0), x),
    ("join_constants", Concat((constant(3), constant(3, (M, K))), 1), constant(3, (M, N + K))),
    ("rejoin_slices", Concat((cut(wide, 1, 0, K), cut(wide, 1, K, 2 * N)), 1), wide),
    ("scatter_one_as_select", Scatter(tensor("v", M, 1), sub(index, 1), 1, N), None),
    ("plain_constant", Constant(size(3), f32), Constant(3.0, f32)),
    ("fold_constants", mul(constant(2), add(constant(1), constant(0.5))), constant(3)),
    ("fold_constants", sub(add(constant(1e8, dtype=f32), 1), 1e8), constant(0, dtype=f32)),
    ("fold_constants", neg(apply("div", constant(FloatSymbol("eps")), N)), None),
    ("fold_constants", promote(constant(0.1, dtype=f32), f64), None),
    ("fold_constants", promote(mul(constant(N, dtype=DType.i64), 3), f32), constant(3 * N, dtype=f32)),
    ("fold_constants", apply("lt", constant(1), math.nan), constant(False, dtype=DType.bool)),
    ("drop_neutral_operand", sub(add(mul(1, apply("div", x, 1)), -0.0), 0), x),
    ("drop_neutral_operand", add(index, 0), index),
    ("absorb_negation", add(neg(z), neg(neg(x))), sub(x, z)),
    ("absorb_negation", sub(x, neg(z)), add(x, z)),
    ("expand_small_power", apply("pow", x, 2), mul(x, x)),
    ("choose_known_branch", where(constant(False, dtype=DType.bool), x, z), z),
    ("drop_idle_conversion", cast(Map("promote", (half,), bf16), bf16), half),
    ("merge_promotions", promote(promote(half, f32), bf16), half),
    ("map_before_broadcast", mul(rows, 2), Broadcast(mul(row, 2), (M, N))),
    ("drop_lone_reduction", Reduce("max", row, (0,)), row),
]


def hard_inputs(graph):
    tensors = random_inputs(graph)
    for each in tensors:
        if each.is_floating_point() and each.numel() > 4:
            each.view(-1)[:4] = torch.tensor([-0.0, math.nan, math.inf, 0.0])
    return tensors


@pytest.mark.parametrize(("rule", "before", "after"), CASES, ids=[case[0] for case in CASES])
def test_rule_fires_and_keeps_values(rule, before, after):
    graph, fired = graph_of(before), []
    result = simplify(graph, fired)
    assert rule in fired
    assert after is None or result.outputs[0].node is after
    tensors = hard_inputs(graph)
    assert_same_bits(run(result, tensors)[0], run(graph, tensors)[0])


def test_every_rule_has_a_case():
    assert {rule.__name__ for rules in RULES.values() for rule in rules} == {case[0] for case in CASES}


@pytest.mark.parametrize("exponent", [1, 2, 3, 4, 0.5, -0.5, -1])
def test_small_powers_match_pytorch(exponent):
    data = torch.tensor([0.0, 0.3, -2.0, math.inf, math.nan], dtype=torch.float64)
    graph = simplify(graph_of(apply("pow", tensor("x", 5), exponent)))
    torch.testing.assert_close(run(graph, [data])[0], data**exponent, equal_nan=True)


@pytest.mark.parametrize(
    "node",
    [
        add(x, 0),
        mul(x, 0),
        sub(x, x),
        apply("detach", x),
        cast(mul(half, half), bf16),
        cast(constant(0.1, (), f32), bf16),
        promote(promote(x, f32), f64),
        add(constant(127, (), DType.i8), 1),
        Concat((x, Concat((cut(z, 0, 0, 1), cut(x, 0, 1, M - 1)), 0)), 1),
        Concat((cut(wide, 1, K, 2 * N), cut(wide, 1, 0, K)), 1),
        cut(Concat((x, y), 1), 1, 0, K),
        add(add(add(pad(y, 1, 0, N), x), z), pad(cut(x, 1, 0, N - K), 1, K, N)),
    ],
)
def test_what_would_change_a_value_or_a_gradient_stays(node):
    assert simplified(node) is node


def test_an_axis_of_literal_size_one_stays_literal():
    once = symbol("once")
    product = mul(constant(1, (ONE, N)), tensor("v", once, N))
    graph = simplify(graph_of(Reduce("sum", broadcast(product, (M, N)), (0,))))
    assert any(isinstance(node, Broadcast) and node.shape == (M, N) for node in graph.nodes())


def padded_sum(parts, keep):
    offsets = running_sums(part.shape[1] for part in parts)
    return reduce(add, [pad(parts[i], 1, offsets[i], offsets[-1]) for i in keep])


def many_parts(count):
    return [tensor(f"x{i}", M, symbol(f"n{i}", "entry")) for i in range(count)]


def test_padded_disjoint_slices_in_any_order_sum_to_a_concat():
    parts = many_parts(40)
    assert simplified(padded_sum(parts, random.Random(0).sample(range(40), 40))) is Concat(tuple(parts), 1)


def test_gaps_between_padded_slices_become_zeros():
    parts, keep = many_parts(40), [31, 3, 4, 17, 38]
    graph = graph_of(padded_sum(parts, keep))
    result = simplify(graph)
    joined = result.outputs[0].node
    assert [part for part in joined.parts if constant_under(part) is None] == [parts[i] for i in sorted(keep)]
    values = {"M": 2} | {f"n{i}": i % 3 for i in range(40)}
    tensors = random_inputs(graph, values)
    assert_same_bits(run(result, tensors, values)[0], run(graph, tensors, values)[0])


def test_padded_quadrants_sum_to_a_concat_of_concats():
    a, b, c, d = (tensor(name, M, N) for name in "abcd")
    placed = [
        pad(pad(part, 1, j * N, 2 * N), 0, i * M, 2 * M) for part, i, j in [(d, 1, 1), (a, 0, 0), (c, 1, 0), (b, 0, 1)]
    ]
    assert simplified(reduce(add, placed)) is Concat((Concat((a, b), 1), Concat((c, d), 1)), 0)


def test_strided_pads_that_fill_each_others_gaps_interleave():
    graph = simplify(graph_of(add(pad(z, 1, 1, 2 * N, 2), pad(x, 1, 0, 2 * N, 2))))
    assert not any(isinstance(node, Map) for node in graph.nodes())
    even, odd = random_inputs(graph)
    assert_same_bits(run(graph, [even, odd])[0], torch.stack([even, odd], -1).flatten(1))


def test_overlapping_pads_stay_a_sum():
    node = add(pad(x, 1, 0, N + 1), pad(z, 1, 1, N + 1))
    assert simplified(node) is node


def test_a_rewritten_node_keeps_its_name():
    joined = Concat((x, Concat((y, z), 1)), 1)
    graph = simplify(graph_of(neg(joined), origins={joined: Origin("joined", None)}))
    assert graph.origins[Concat((x, y, z), 1)].name == "joined"


@pytest.mark.parametrize("seed", range(150))
def test_random_graphs_keep_their_values_and_settle(seed):
    graph = random_graph(seed)
    result, tensors, fired = simplify(graph), random_inputs(graph), []
    torch.testing.assert_close(run(result, tensors), run(graph, tensors), rtol=1e-12, atol=1e-12)
    simplify(result, fired)
    assert not fired


def test_long_chains_and_long_lists_take_linear_time():
    started = time.process_time()
    chain = reduce(lambda node, _: add(mul(node, 1), z), range(5000), x)
    assert len(simplify(graph_of(chain)).nodes()) == 5002
    parts = many_parts(2000)
    joined = Concat(tuple(parts), 1)
    assert simplified(reduce(lambda a, b: Concat((a, b), 1), parts)) is joined
    assert simplified(padded_sum(parts, reversed(range(2000)))) is joined
    assert len(simplified(padded_sum(parts, range(0, 2000, 2))).parts) == 2000
    pieces = [cut(joined, 1, start, part.shape[1]) for start, part in zip(joined.offsets, parts, strict=False)]
    assert [output.node for output in simplify(graph_of(*pieces)).outputs] == parts
    assert time.process_time() - started < 30
