"""Calls: sizes are solved, bad calls are explained, and graphs are reused."""

import pickle

import pytest

from topsc.dsl.check.module import load_text
from topsc.dsl.check.spec import TensorType
from topsc.dsl.ir.dtypes import DType
from topsc.grammar.errors import ShapeError


def op(text):
    return load_text(f"op f{text}").ops["f"]


def t(*shape):
    return TensorType(shape, DType.f32)


def shapes(call):
    return [tuple(n.evaluate(call.values) for n in output.node.shape) for output in call.instance.graph.outputs]


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        ("(x: [2*H]) { return x }", {"x": t(9)}, "multiple of 2, but is 9"),
        ("(x: [N], y: [N]) { return x }", {"x": t(3), "y": t(4)}, "N = 3, from axis 0 of x"),
        ("(xs: list) { return concat(xs) }", {"xs": [t(1, 2), t(1, 3)]}, "axis 1: input 1 has size 3"),
        ("(x: [N], s: ints) { return split(x, s) }", {"x": t(9), "s": [3, 5]}, "add up to 8, but .* 9"),
        ("(x: [N]) { return max(x) }", {"x": t(0)}, "empty"),
        ("(x: [N], b: [N] = None) { return x + b }", {"x": t(2)}, "None"),
        ("(x: [N], p: float) { return dropout(x, p) }", {"x": t(2), "p": 1.5}, "1.5"),
    ],
)
def test_a_bad_call_is_explained(text, arguments, words):
    with pytest.raises(ShapeError, match=words):
        op(text).bind(arguments)


def test_new_numbers_reuse_the_graph_and_are_still_checked():
    spec = op("(x: [B, D], s: ints, k: int, e: float) { return split(x * k + e, s, 1) }")
    first = spec.bind({"x": t(1, 5), "s": [2, 3], "k": 1, "e": 0.1})
    second = spec.bind({"x": t(2, 7), "s": [7, 0], "k": -4, "e": 2})
    assert second.instance is first.instance
    assert shapes(second) == [(2, 7), (2, 0)]
    with pytest.raises(ShapeError):
        spec.bind({"x": t(2, 7), "s": [7, 1], "k": 0, "e": 2})


def test_an_axis_of_a_tensor_broadcasts_when_it_is_one():
    spec = op("(x: tensor, y: tensor, c: [B|1], w: [B]) { return x + y, c }")
    for a, b in [(3, 3), (1, 4), (5, 1), (1, 1), (1, 0)]:
        assert shapes(spec.bind({"x": t(a), "y": t(b), "c": t(1), "w": t(2)})) == [(b if a == 1 else a,), (2,)]


def test_floor_divisions_check_by_conditions():
    spec = op("(x: [B, C], G: int) -> [B, C] { return reshape(reshape(x, [B, G, C // G]), [B, C]) }")
    assert shapes(pickle.loads(pickle.dumps(spec)).bind({"x": t(2, 6), "G": 3})) == [(2, 6)]
    with pytest.raises(ShapeError):
        spec.bind({"x": t(2, 7), "G": 3})


def test_long_chains_and_lists_stay_within_the_stack():
    assert shapes(op("(x: [N]) {" + "x = x * 2 + 1\n" * 1000 + "return x }").bind({"x": t(3)})) == [(3,)]
    spec = op("(xs: list, s: ints) { return split(concat([-x for x in xs]), s) }")
    assert shapes(spec.bind({"xs": [t(2, 3)] * 2000, "s": [2] * 2000})) == [(2, 3)] * 2000


def test_example_arguments_keep_given_sizes_and_conditions():
    found = op("(x: [B, C], i: [B], G: int) { return take(reshape(x, [B, G, -1]), i) }").example_arguments({"G": 7})
    assert found["G"] == 7 and found["x"].shape[1] % 7 == 0 and found["i"].dtype.is_integer
