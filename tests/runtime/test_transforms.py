"""Generated kernels under `torch.func` and forward-mode AD."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

import topsc

pytestmark = pytest.mark.usefixtures("interpreted")

ops = topsc.loads("""
op gate(x: [N, 2*H], w: [H], scale: float) { g, u = split(x, axis=1); return softmax(silu(g) * u * scale) * w }
op mixed(a: [N], b: [N]) { return concat([a, b * b]), view(a[1:]), floor(b), a > b }
op drop(x: [N]) { return dropout(x, 0.5) }
""")


def gate(x, w):
    return ops.gate(x, w, 0.5)


def reference(x, w):
    g, u = x.chunk(2, 1)
    return (F.silu(g) * u * 0.5).softmax(-1) * w


def total(function):
    return lambda x, w: function(x, w).square().sum()


TRANSFORMS = {
    "grad": lambda f, x, w: grad(total(f), (0, 1))(x[0], w[0]),
    "grad of grad": lambda f, x, w: grad(lambda x: grad(total(f))(x, w[0]).sum())(x[0]),
    "vmap": lambda f, x, w: vmap(f)(x, w),
    "vmap of one input": lambda f, x, w: vmap(f, (None, 1))(x[0], w.T),
    "vmap of no input": lambda f, x, w: vmap(lambda k: k * f(x[0], w[0]))(w[:, 0]),
    "vmap twice": lambda f, x, w: vmap(vmap(f, (0, None)), (None, 0))(x, w),
    "per-sample gradients": lambda f, x, w: vmap(grad(total(f), 1), (0, None))(x, w[0]),
    "grad of vmap": lambda f, x, w: grad(total(vmap(f)), (0, 1))(x, w),
    "jvp": lambda f, x, w: jvp(f, (x[0], w[0]), (x[1], w[1])),
    "jacrev": lambda f, x, w: jacrev(f)(x[0], w[0]),
    "jacfwd": lambda f, x, w: jacfwd(f, 1)(x[0], w[0]),
    "hessian": lambda f, x, w: hessian(total(f))(x[0], w[0]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_what_it_gives_in_pytorch(name):
    x, w = torch.randn(4, 2, 6), torch.randn(4, 3)
    assert_close(TRANSFORMS[name](gate, x, w), TRANSFORMS[name](reference, x, w))


def test_plain_autograd_goes_through_vmap():
    x, w = torch.randn(4, 2, 6, requires_grad=True), torch.randn(3, requires_grad=True)
    assert_close(*(torch.autograd.grad(total(vmap(f, (0, None)))(x, w), (x, w)) for f in (gate, reference)))


def test_views_flat_results_and_bools_under_transforms():
    def plain(a, b):
        return torch.cat([a, b * b]), a[1:], b.floor(), a > b

    a, b = torch.randn(2, 2, 3)
    assert_close(vmap(ops.mixed)(a, b), vmap(plain)(a, b))
    assert_close(*(jvp(lambda a, b, f=f: f(a, b)[:3], (a[0], b[0]), (a[1], b[1])) for f in (ops.mixed, plain)))
    assert_close(*(jacrev(lambda a, b, f=f: f(a, b)[:3], (0, 1))(a[0], b[0]) for f in (ops.mixed, plain)))


def test_dual_tensors_carry_tangents_after_a_cached_call():
    x, w, tangent = torch.randn(2, 6), torch.randn(3), torch.randn(3)
    gate(x, w)
    with forward_ad.dual_level():
        assert_close(
            *(tuple(forward_ad.unpack_dual(f(x, forward_ad.make_dual(w, tangent)))) for f in (gate, reference))
        )


def test_dropout_follows_vmaps_randomness():
    x = torch.ones(2, 64)
    assert torch.equal(*vmap(ops.drop, randomness="same")(x))
    assert not torch.equal(*vmap(ops.drop, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(ops.drop)(x)


def test_out_under_a_transform_is_an_error():
    with pytest.raises(topsc.ShapeError, match=r"out= does not work under torch\.func"):
        vmap(lambda x: ops.gate(x, torch.ones(3), 1.0, out=torch.empty(2, 3)))(torch.ones(4, 2, 6))


@pytest.mark.parametrize("p", [0.0, 1.0])
def test_a_dropout_that_leaves_nothing_to_chance_draws_nothing(p):
    op, x = topsc.loads("op f(x: [N], p: float) { return dropout(x, p) }").f, torch.ones(2, 64)
    assert 0 < op(x[0], 0.5).count_nonzero() < 64
    state = torch.get_rng_state()
    assert_close([op(x[0], p), vmap(lambda row: op(row, p))(x)], [x[0] * (1 - p), x * (1 - p)])
    assert torch.equal(torch.get_rng_state(), state)
    assert 0 < op(x[0], 0.5).count_nonzero() < 64
