"""Dropout and drop-path from seeds. Their masks are not eager's, so eager is given the masks that they drew."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same_call, steps
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import topsc
from topsc.capture import backend
from topsc.capture.trace.survey import survey


def fused(function, **settings):
    torch._dynamo.reset()
    if settings:
        return torch.compile(function, backend="topsc", options={"dropout": True}, **settings)
    return topsc.fuse(function, dropout=True)


def seeded(function, *arguments, seed=1):
    torch.manual_seed(seed)
    return function(*arguments)


def left(function, *arguments):
    return [call.op for call in topsc.explain(function, *arguments).left if not call.is_heavy]


def _timm(x):
    return x * x.new_empty((x.shape[0], 1, 1, 1)).bernoulli_(0.75).div_(0.75)


def _torchvision(x):
    noise = torch.empty([x.shape[0], 1, 1, 1], dtype=x.dtype, device=x.device)
    noise = noise.bernoulli_(0.75)
    noise.div_(0.75)
    return x * noise


def _transformers(x):
    chance = 0.75 + torch.rand((x.shape[0], 1, 1, 1), dtype=x.dtype, device=x.device)
    chance.floor_()
    return x.div(0.75) * chance


DROPS = {
    "dropout": (lambda x: F.dropout(x, 0.25), 4),
    "in_place": (lambda x: F.dropout(x, 0.25, inplace=True), 4),
    "torch": (lambda x: torch.dropout(x, 0.25, True), 4),
    "native": (lambda x: torch.native_dropout(x, 0.25, True)[0], 4),
    "1d": (lambda x: F.dropout1d(x.flatten(2), 0.25).view_as(x), 2),
    "2d": (lambda x: F.dropout2d(x, 0.25), 2),
    "3d_unbatched": (lambda x: F.dropout3d(x, 0.25), 1),
    "rand_like": (lambda x: x * (torch.rand_like(x) > 0.25) / 0.75, 4),
    "bernoulli": (lambda x: x * torch.bernoulli(x.detach(), 0.75) / 0.75, 4),
    "timm": (_timm, 1),
    "torchvision": (_torchvision, 1),
    "transformers": (_transformers, 1),
}
"""Each keeps three quarters, and draws along so many of the leading axes."""


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", DROPS)
def test_a_drop_is_one_launch_that_keeps_only_its_seed(name, dynamic, interpreted):
    drop, rank = DROPS[name]
    function, saved = fused(lambda x: drop(x + 1) + 2, dynamic=dynamic), []
    x = torch.rand(400, 3, 2, 2, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        y = function(x)
    kept = y != 2
    assert_close(y, (x + 1) * kept / 0.75 + 2)
    assert_close(torch.autograd.grad(y, x, x)[0], x * kept / 0.75)
    assert 0.68 < kept.float().mean() < 0.82
    assert [axis for axis in range(4) if kept.diff(dim=axis).any()] == list(range(rank))
    assert saved == [8]
    report = topsc.explain(fused(lambda x: drop(x + 1) + 2), x)
    assert [call.op for call in report.left] == ["randint"]
    assert report.launches == 2


@pytest.mark.parametrize("name", ["dropout", "in_place", "2d", "rand_like", "bernoulli", "timm", "transformers"])
def test_a_mask_is_the_same_in_any_layout_and_where_the_call_stays_with_pytorch(name, monkeypatch):
    def refusing(graph, refused, dropout):
        survey(graph, refused, dropout)
        return survey(graph, dict.fromkeys(graph.nodes, "it is refused"), dropout)

    x, function = torch.rand(16, 3, 2, 2, requires_grad=True), fused(lambda x: DROPS[name][0](x + 1))
    expected, turned = seeded(function, x), x.to(memory_format=torch.channels_last)
    assert_close(seeded(function, turned), expected)
    assert steps(function(turned)) == steps(DROPS[name][0](turned + 1))
    monkeypatch.setattr(backend, "survey", refusing)
    assert_close(seeded(fused(lambda x: DROPS[name][0](x + 1)), turned), expected)


def test_a_drop_in_the_callers_tensor_stays_with_pytorch_and_has_the_same_mask():
    x, function = torch.ones(64), fused(lambda x: F.dropout(x, inplace=True))
    assert seeded(function, x) is x
    assert_close(x, seeded(fused(F.dropout), torch.ones(64)))


def test_each_dropout_has_one_mask_of_its_own_and_equal_layers_are_one_op():
    def layers(x, m):
        dropped = []
        for _ in range(3):
            dropped.append(F.dropout(x @ m))
        return *dropped, (dropped[0] @ m) + dropped[0]

    function, x, m = fused(layers), torch.ones(32, 32), torch.eye(32)
    a, b, c, twice = seeded(function, x, m)
    assert_close(twice, 2 * a)
    assert all(0.4 < (one == other).float().mean() < 0.6 for one, other in [(a, b), (b, c), (a, function(x, m)[0])])
    assert_close(seeded(function, x, m)[1], b)
    assert left(function, x, m) == ["randint"] * 3
    chain = fused(lambda x, m: F.dropout(F.dropout(F.dropout(x @ m) @ m) @ m) @ m)
    assert len({region.spec for region in topsc.explain(chain, x, m).regions}) == 1


class _Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        mask = F.dropout(torch.ones_like(x))
        ctx.save_for_backward(mask)
        return x * mask

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_the_same_masks(reentrant):
    def layer(x):
        y = F.dropout(x * 2)
        y[0] *= 1
        with torch.no_grad():
            scale = torch.rand_like(x)
        return F.dropout(_Noisy.apply(y) * scale)

    x = torch.ones(8, 32, requires_grad=True)
    y = checkpoint(fused(layer), x, use_reentrant=reentrant)
    y.sum().backward()
    assert y.any()
    assert_close(x.grad, y)


class _Recomputed(torch.autograd.Function):
    """A reentrant checkpoint, as libraries write their own."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x, ctx.state = function, x, torch.get_rng_state()
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        torch.set_rng_state(ctx.state)
        with torch.enable_grad():
            ctx.function(x).backward(gradient)
        return None, x.grad


def _reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


class _Drop(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        return self.drop(x)


class _Stack(nn.ModuleList):
    def __init__(self, depth, call):
        super().__init__(_Drop() for _ in range(depth))
        self.call = call

    def forward(self, x):
        for block in self:
            x = self.call(block, x)
        return x


def _broken(x):
    y = F.dropout(x, 0.1)
    torch._dynamo.graph_break()
    return F.dropout(y, 0.1)


def _broken_with_gradients(x):
    y = F.dropout(x, 0.1) * torch.randn_like(x)
    if torch.is_grad_enabled():
        torch._dynamo.graph_break()
    return F.dropout(y, 0.1)


RECOMPUTED = {
    "blocks in a custom checkpoint": lambda: fused(_Stack(2, _Recomputed.apply)),
    "a function in a custom checkpoint": lambda: fused(lambda x: _Recomputed.apply(_broken, x)),
    "a deep stack": lambda: partial(_reentrant, fused(_Stack(4, lambda block, x: F.dropout(block(x), 0.1)))),
    "a break in one pass": lambda: partial(_reentrant, fused(_broken_with_gradients)),
}


@pytest.mark.filterwarnings("ignore:.*topsc")
@pytest.mark.parametrize("name", RECOMPUTED)
def test_masks_are_drawn_again_where_the_two_passes_are_traced_apart(name):
    x = torch.ones(64, requires_grad=True)
    (y := RECOMPUTED[name]()(x)).sum().backward()
    assert y.any() and not y.all()
    assert_close(x.grad, y)


@pytest.mark.filterwarnings("ignore:.*topsc")
def test_masks_are_drawn_again_where_the_backward_pass_runs_in_fused_code():
    def step(x):
        (y := _reentrant(_broken, x)).sum().backward()
        return y

    x = torch.ones(64, requires_grad=True)
    assert_close(fused(step)(x), x.grad)


@pytest.mark.filterwarnings("ignore:.*topsc")
def test_a_recomputation_that_captures_fewer_draws_is_refused():
    def layer(x):
        for _ in range(2):
            if torch.is_grad_enabled():
                torch._dynamo.graph_break()
            x = F.dropout(x)
        return x

    y = _reentrant(fused(layer), torch.ones(8, requires_grad=True))
    with pytest.raises(RuntimeError, match="other dropout masks"):
        y.sum().backward()


def test_symbolic_sizes_and_rates_draw_what_constant_ones_do():
    def function(x, p):
        return _timm(F.dropout(x.sin(), p))

    calls = [(torch.rand(n, n + 1, 2, 3), p) for n, p in [(4, 0.5), (6, 0.25), (7, 0.125)]]
    expected = [seeded(fused(function, dynamic=False), *call) for call in calls]
    general = fused(function, dynamic=True)
    assert_close([seeded(general, *call) for call in calls], expected)


def test_a_narrow_draw_stays_below_one():
    drawn = fused(lambda x: torch.rand_like(x) + 0)(torch.empty(8192, dtype=torch.bfloat16))
    assert (drawn.min(), drawn.max()) == (0, 255 / 256)


def test_rates_that_leave_nothing_to_chance_draw_nothing():
    def function(x):
        return F.dropout(x.sin(), 0.0), F.dropout(x.log(), 1.0), F.dropout2d(x.cos(), training=False)

    x = torch.randn(2, 3, 4, 4, requires_grad=True)
    assert_same_call(function, fused(function), x)
    assert left(fused(function), x) == []


def test_other_draws_are_eagers():
    def function(x):
        return (
            x
            + torch.randn_like(x)
            + torch.rand([])
            + torch.rand(8, dtype=torch.float64)
            + F.alpha_dropout(x, 0.5, True)
        )

    def with_generator(x, generator):
        return x * torch.empty(8).bernoulli_(0.5, generator=generator) + torch.rand(8, generator=generator)

    x = torch.randn(8)
    assert_same_call(function, fused(function), x)
    assert_close(*(each(x, torch.Generator().manual_seed(3)) for each in (fused(with_generator), with_generator)))


def test_a_size_that_depends_on_data_draws_eagers_bits():
    def function(x):
        return F.dropout(x[x > 0].sin())

    assert_same_call(function, fused(function, fullgraph=True), torch.randn(16))


def test_the_rest_of_a_graph_follows_a_new_seed():
    def function(x):
        before = F.dropout(x)
        torch.manual_seed(5)
        return before, F.dropout(x)

    first, second = (seeded(fused(function), torch.ones(64), seed=seed) for seed in (1, 2))
    assert not first[0].equal(second[0]) and first[1].equal(second[1])
