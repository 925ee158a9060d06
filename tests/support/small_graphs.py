"""Builds small graphs by hand or at random, and runs them, for the tests of the graph passes."""

import random

import torch

from topsc.dsl.ir.algebra import add, apply, broadcast, full, mul, where
from topsc.dsl.ir.dtypes import DType
from topsc.dsl.ir.graph import (
    Concat,
    Graph,
    Input,
    Iota,
    Output,
    Pad,
    Permute,
    Reduce,
    Reshape,
    Scatter,
    Slice,
    Take,
    topological,
    with_extent,
)
from topsc.dsl.symbolic.sizes import ONE, ZERO, product, size, symbol
from topsc.runtime.host.dtypes import TORCH_DTYPES
from topsc.runtime.launch.evaluate import evaluate

M, N, K = symbol("M"), symbol("N"), symbol("K")
SIZES = {"M": 3, "N": 4, "K": 2, "eps": 0.25}


def tensor(name, *shape, dtype=DType.f64):
    return Input(name, tuple(map(size, shape)), dtype)


def cut(x, axis, start, extent, step=1):
    return Slice(x, axis, size(start), size(extent), size(step))


def pad(x, axis, start, extent, step=1):
    return Pad(x, axis, size(start), size(extent), size(step))


def graph_of(*nodes, inputs=None, **fields):
    """A graph with these outputs. Its inputs are those beneath them, by name."""
    found = sorted((node for node in topological(nodes) if isinstance(node, Input)), key=lambda node: node.name)
    outputs = tuple(Output(f"out{index}", node) for index, node in enumerate(nodes))
    return Graph("f", tuple(inputs or found), outputs, **fields)


def random_like(node, values=SIZES):
    shape = [extent.evaluate(values) for extent in node.shape]
    data = torch.randn(shape, dtype=torch.float64) if node.dtype.is_float else torch.randint(0, 2, shape)
    return data.to(TORCH_DTYPES[node.dtype])


def random_inputs(graph, values=SIZES):
    torch.manual_seed(0)
    return [random_like(node, values) for node in graph.inputs]


def run(graph, tensors, values=SIZES):
    return evaluate(graph, tensors, values, "cpu")


def run_backward(found, inputs, outputs, cotangents, values=SIZES):
    """Each wanted input's gradient, or None, by name. `cotangents` is indexed by output."""
    held = {"input": inputs, "output": outputs, "cotangent": cotangents}
    tensors = [None if source.kind == "layout" else held[source.kind][source.index] for source in found.sources]
    results = run(found.graph, tensors, values)
    return {name: None if index is None else results[index] for name, index in found.gradients.items()}


def assert_same_bits(got, want):
    """Equal values, with NaN equal to NaN and -0.0 different from 0.0."""
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    if want.is_floating_point():
        assert torch.equal(got.double().nan_to_num().signbit(), want.double().nan_to_num().signbit())


def assert_same_gradient(got, want, like, **tolerances):
    """A gradient that is None on either side counts as zeros."""
    got, want = (torch.zeros_like(like) if side is None else side for side in (got, want))
    torch.testing.assert_close(got, want, equal_nan=True, **tolerances)


def random_graph(seed, steps=9):
    """A graph of every kind of primitive, smooth almost everywhere, that is valid at `SIZES`."""
    rng = random.Random(seed)
    pool = [tensor("a", M, 2 * N), tensor("b", M, 2 * N), tensor("c", K, M, N)]
    for _ in range(steps):
        x = rng.choice(pool[-3:])
        made = _random_step(rng, x, rng.randrange(len(x.shape)), pool)
        if 0 < product(made.shape).evaluate(SIZES) < 600 and len(made.shape) < 5:
            pool.append(made)
    return graph_of(pool[-1], rng.choice(pool[-4:]), inputs=pool[:3])


def _random_step(rng, x, axis, pool):
    n = x.shape[axis]
    twin = rng.choice([node for node in pool if node.shape == x.shape])
    reduced = Reduce(rng.choice(["sum", "sum", "max", "min", "var", "prod"]), apply("tanh", x), (axis,))
    order = tuple(rng.sample(range(len(x.shape)), len(x.shape)))
    half = n.divided(size(2))
    first, rest = cut(x, axis, 0, 1), cut(x, axis, 1, n - 1)
    positions = Reshape(Iota(n), with_extent((ONE,) * len(x.shape), axis, n))
    index = broadcast(apply("sub", apply("floordiv", positions, 2), 1), x.shape)
    lifted = Reshape(x, (*x.shape[:axis], ONE, *x.shape[axis:]))
    choices = [
        apply(rng.choice(["sin", "tanh", "sigmoid", "neg", "erf"]), x),
        apply(rng.choice(["add", "sub", "mul"]), x, twin),
        apply(rng.choice(["add", "sub", "mul", "div"]), x, rng.choice([1, 2.5, -1])),
        apply("pow", x, rng.choice([1, 2, 3])),
        where(apply("gt", twin, 0.1), x, 0),
        mul(x, apply("detach", twin)),
        reduced,
        apply(rng.choice(["sub", "mul"]), x, broadcast(reduced, x.shape)),
        apply("div", x, broadcast(add(mul(reduced, reduced), 1), x.shape)),
        Permute(x, order),
        Reshape(x, (product(x.shape),)),
        broadcast(lifted, with_extent(lifted.shape, axis, K)),
        Concat((x, twin, x)[: rng.randint(1, 3)], axis),
        Concat((full(first.shape, 1.5, x.dtype), x), axis),
        Concat(rng.choice([(first, rest), (rest, first)]), axis),
        rng.choice([first, rest, cut(x, axis, n - 1, 1), cut(x, axis, 0, n - 1)]),
        cut(x, axis, n - 1, n, -1),
        pad(x, axis, rng.randint(0, 2), n + 2),
        pad(x, axis, 1, 2 * n, 2),
        add(pad(first, axis, ZERO, n), pad(apply("sin", rest), axis, 1, n)),
        Take(x, index, axis),
        Scatter(x, index, axis, n + 1),
    ]
    if half is not None:
        choices += [
            mul(cut(x, axis, 0, half, 2), cut(x, axis, 1, half, 2)),
            mul(cut(x, axis, 0, half), cut(x, axis, half, half)),
            cut(x, axis, half - 1, 2),
        ]
    return rng.choice(choices)
