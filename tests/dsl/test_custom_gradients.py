"""An op's `backward` block is its gradient, wherever the op is used."""

import pytest
import torch
from ranks import compared, on_ranks
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import topsc

SPEC = """
op through(x: [N, D]) { return round(x) } backward(g) { return g }

op caller(x: [N, D]) { return through(x * 2) * x }

op cube(x: [N, D], index: i64[N], w: [D], scale: float) {
    square = x * x
    return square * x * w * scale, square
} backward(d_y, d_square) {
    return 3 * square * w * scale * d_y + 2 * x * d_square, sum(d_y * square * x, 0) * scale
}

op clipped(x: [N, D]) { return x * 1 } backward(g) { return clamp(g, -1, 1) }

op fanned(x: [N, D]) { y = clipped(x); return y * 0.75 + y * 0.5 }

op frozen(x: [N, D], w: [D]) { return x * w } backward(g) { return g * w, None }
"""
OPS = topsc.loads(SPEC)


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def gradient(function, x):
    return torch.autograd.grad(function(x).sum(), x)[0]


def test_the_block_replaces_the_derived_gradient_also_inside_another_op(each_backend):
    x = leaf(3, 4)
    assert_close(gradient(OPS.through, x), torch.ones_like(x))
    assert_close(gradient(OPS.caller, x), 2 * x + (2 * x).round())


def test_the_block_sees_the_bodys_names_and_can_be_differentiated(each_backend):
    def cube(x, w):
        return OPS.cube(x, torch.arange(2), w, 0.5)

    assert torch.autograd.gradcheck(cube, (leaf(2, 2), leaf(2)), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(cube, (leaf(2, 2), leaf(2)), fast_mode=True)


def test_the_block_gets_the_sum_of_a_results_cotangents(each_backend):
    assert gradient(OPS.fanned, leaf(2, 2)).eq(1).all()


def test_none_gives_no_gradient(each_backend):
    x, w = leaf(2, 3), leaf(3)
    OPS.frozen(x, w).sum().backward()
    assert_close(x.grad, w.detach().expand(2, 3))
    assert w.grad is None or not w.grad.any()


def test_the_block_holds_under_transforms_and_compilers(each_backend):
    x = leaf(5, 3, 4)
    want = 2 * x + (2 * x).round()
    assert_close(torch.vmap(torch.func.grad(lambda x: OPS.caller(x).sum()))(x), want)
    assert_close(gradient(torch.vmap(OPS.caller), x), want)
    assert_close(
        gradient(torch.compile(lambda x: OPS.caller(x[0]), backend="aot_eager", fullgraph=True), x)[0], want[0]
    )
    assert_close(gradient(topsc.fuse(lambda x: OPS.caller(x[0] * 1) + 1), x)[0], want[0])


def test_forward_mode_is_refused_where_the_block_is_not_linear():
    with pytest.raises((topsc.TopsError, RuntimeError), match="linear"):
        torch.func.jvp(OPS.clipped, (leaf(2, 2),), (leaf(2, 2),))


def test_the_block_holds_on_shards():
    def reference(x):
        return (2 * x + ((2 * x).round() - 2 * x).detach()) * x

    x = leaf(4, 3)
    found = on_ranks((2,), lambda mesh: compared(mesh, OPS.caller, reference, {"x": x}, {"x": [Shard(0)]}))
    assert found[0].results


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        ("backward(g) { return g }", "2"),
        ("backward(g) { return g, w, w }", "3"),
        ("backward(g, h) { return g, w }", "2"),
        ("backward(g) { return g, g }", r"\[D\]"),
        ("backward(g) { return g[1:], w }", r"\[N, D\]"),
        ("backward(g) { return g, unknown }", "unknown"),
        ("backward(g) { h = g }", "return"),
    ],
)
def test_a_wrong_block_is_refused_at_load(block, cause):
    with pytest.raises(topsc.SpecError, match=cause):
        topsc.loads(f"op f(x: [N, D], w: [D]) {{ return x * w }} {block}")
