"""What works in eager gives eager's masks, gradients and layouts when fused, in no more memory."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from against_eager import checked
from footprints import peak_bytes, saved_bytes
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import topsc

pytestmark = pytest.mark.usefixtures("interpreted")
each_narrow_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def fused(function, *arguments):
    """Its result, where some of it runs in a region."""
    function = topsc.fuse(function)
    assert topsc.explain(function, *copy.deepcopy(arguments)).regions
    return function(*arguments)


def test_scores_less_their_maximum_stay_finite():
    def weights(x):
        scores = x * 9.7
        return (scores - scores.float().amax(-1, keepdim=True).half()).exp()

    x = torch.linspace(3400, 6600, 256).half().view(32, 8)
    assert_close(fused(weights, x), weights(x))


def test_stored_scores_agree_with_their_logsumexp():
    def probabilities(x):
        scores = x * 0.37
        return (scores.sort(-1).values - scores.float().logsumexp(-1, keepdim=True)).exp()

    assert_close(fused(probabilities, torch.randn(32, 8).bfloat16() * 2**17).sum(-1), torch.ones(32))


@each_narrow_dtype
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / 0.7 == (x / 0.7).cummax(-1).values[:, -1:],
        lambda x: (x > 0.1, x >= 0.1, x == 0.1, x != 0.1, x <= 0.1, x < 0.1, 0.3 < x),  # noqa: SIM300
        lambda x: x == x.new_full((), 0.1, dtype=torch.float32),
        lambda x: x.float().masked_fill(x > 0, -1e4 - 1).to(x.dtype) == -1e4 - 1,
        lambda x: x.masked_fill(x > 0, 0.3).float() == 0.3,
        lambda x: x + torch.finfo(x.dtype).min == torch.finfo(x.dtype).min,
        lambda x: x * 0 + 2048 == torch.arange(2044, 2052),
        lambda x: (x * 0.37 * 30).long(),
        lambda x: (x / 0.7).amax(-1, keepdim=True) - x / 0.7,
        lambda x: torch.full_like(x, 0.3).float() + x,
        lambda x: torch.bucketize(x * 0.37 + x, x.view(-1)),
        lambda x: (x + 0.1) * x > 0,
        lambda x: ((y := x * 0.37).view(-1), y.float()),
    ],
)
def test_a_mask_or_a_shared_value_has_eagers_bits(function, dtype):
    x = (torch.arange(-16, 16).view(4, 8) / 10).to(dtype)
    assert_close(fused(function, x), function(x), rtol=0, atol=0)


@each_narrow_dtype
def test_a_threshold_that_varies_is_rounded_too(dtype):
    x, above = (torch.arange(8) / 10).to(dtype), topsc.fuse(lambda x, limit: x.abs() >= limit)
    for limit in (0.1, 0.3, 0.6, 0.7):
        assert torch.equal(above(x, limit), x >= limit)


def test_a_value_with_one_smooth_reader_is_not_rounded():
    x = torch.randn(4, 8).bfloat16()
    (region,) = topsc.explain(lambda a, b: F.silu(a) * b + a, x, x.clone()).regions
    assert "cast" not in region.spec


def by_grad(x, hidden, loss):
    torch.autograd.grad(loss, hidden)


def by_grad_with_the_input(x, hidden, loss):
    torch.autograd.grad(loss, [x, hidden])


def by_hook(x, hidden, loss):
    hidden.register_hook(lambda gradient: None)
    loss.backward()


def by_retain_grad(x, hidden, loss):
    hidden.retain_grad()
    loss.backward()


@pytest.mark.parametrize("ask", [by_grad, by_grad_with_the_input, by_hook, by_retain_grad])
@pytest.mark.parametrize("same", [lambda t: t, lambda t: t.float()], ids=["itself", "converted to its own dtype"])
def test_looking_at_the_partial_gradient_of_a_returned_tensor_warns(ask, same):
    def block(x):
        hidden = x * 2
        return same(hidden), hidden * 4

    x = torch.ones(3, requires_grad=True)
    hidden, scaled = topsc.fuse(block)(x)
    with pytest.warns(UserWarning, match=r"topsc.fuse: the gradient .*test_safety.py:\d+ lacks"):
        ask(x, hidden, (hidden + scaled).sum())


@pytest.mark.parametrize("view", [lambda t: t.view(2, 8), lambda t: t.chunk(2)[1], lambda t: (t * 2).T])
def test_a_returned_view_gets_its_whole_gradient(view):
    def block(x):
        hidden = view(x @ x)
        return hidden, hidden.tanh()

    x = torch.randn(4, 4, requires_grad=True)
    with warnings.catch_warnings(action="error"):
        assert_close(*(torch.autograd.grad(y.sum(), [x, hidden]) for hidden, y in (topsc.fuse(block)(x), block(x))))


def test_whole_gradients_are_given_quietly():
    x = torch.ones(3, requires_grad=True)
    hidden, scaled = topsc.fuse(lambda x: (hidden := x * 2, hidden * 4))(x)
    scaled.retain_grad()
    with warnings.catch_warnings(action="error"):
        assert torch.autograd.grad((hidden + scaled).sum(), [x, scaled], retain_graph=True)[0].tolist() == [10] * 3
        (hidden + scaled).sum().backward()
    assert x.grad.tolist() == [10] * 3


class MovingAverage(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean_square", torch.ones(4))

    def forward(self, x):
        self.mean_square.data.mul_(0.5).add_(0.5 * x.detach().pow(2).mean(0))
        return x * torch.rsqrt(self.mean_square + 1e-5)


class Cloning(MovingAverage):
    def forward(self, x):
        with torch.no_grad():
            self.mean_square.lerp_(x.abs().mean(0), 0.5)
        return x / self.mean_square.clone()


class Rescaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        return self.norm(x) + x / (self.norm.running_var + 1e-5).sqrt()


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randn(5, 4), requires_grad=False)

    def forward(self, x):
        self.codes.data.lerp_(x.detach().mean(0), 0.5)
        return (x - self.codes[(x @ self.codes.T).argmax(-1)]).square()


class Drifting(nn.LayerNorm):
    def __init__(self):
        super().__init__(4)

    def forward(self, x):
        self.bias.data.add_(1)
        return F.gelu(super().forward(x))


@pytest.mark.parametrize("kind", [MovingAverage, Cloning, Rescaled, Codebook, Drifting])
def test_backward_sees_state_as_it_was_in_forward(kind):
    module, x = kind(), torch.randn(3, 4, requires_grad=True)
    pair = topsc.fuse(copy.deepcopy(module)), module
    assert_close(*(torch.autograd.grad(m(x * 3).sum() + m(x * 5).sum(), x) for m in pair), rtol=1e-4, atol=1e-4)


def test_a_tensor_can_be_added_to_after_a_graph_break():
    def block(x, weight):
        hidden = x @ weight
        gate = torch.sigmoid(hidden)
        if gate.sum() > 0:
            hidden += gate
        return hidden

    checked(block, torch.randn(3, 4, requires_grad=True), torch.randn(4, 4))


def test_arguments_and_results_that_eager_does_not_save_can_be_changed_before_backward():
    def block(a, b):
        return (total := a + b), F.gelu(total * 2)

    gradients = []
    for function in (topsc.fuse(block), block):
        x = torch.linspace(-2, 2, 32).view(4, 8).requires_grad_()
        a, b = x * 1, torch.ones(8)
        total, y = function(a, b)
        for tensor in (a, b, total):
            tensor.mul_(3)
        gradients.append(torch.autograd.grad(y.sum(), x))
    assert_close(*gradients)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: F.gelu(a + b),
        lambda a, b: (a * b.clone()).sin() + b,
        lambda a, b: (a + b).log_softmax(-1) * 2,
        lambda a, b: F.layer_norm(a + b, [3]).relu() + a,
    ],
)
def test_second_derivatives_pass_through_what_is_kept(function):
    arguments = [torch.randn(2, 3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    with topsc.backend("torch"):
        assert torch.autograd.gradgradcheck(topsc.fuse(function), arguments)


def test_tensors_from_inference_mode_can_be_trained_on():
    def mix(x, features, angles):
        return F.gelu(x + features) * angles.cos()

    with torch.inference_mode():
        frozen = torch.randn(4, 8), torch.randn(8)
    op = topsc.loads("op mix(x: [N, D], f: [N, D], a: [D]) { return gelu(x + f) * cos(a) }").mix
    x = torch.randn(4, 8, requires_grad=True)
    want = torch.autograd.grad(mix(x, *frozen).sum(), x)
    for function in (topsc.fuse(mix), op):
        assert_close(torch.autograd.grad(function(x, *frozen).sum(), x), want)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.roll(1, 2).relu(),
        lambda x: x.roll(1, 2).relu().as_strided((2, 144), (144, 1)) + 1,
        lambda x: x.roll(1, 2).contiguous().sin(),
        lambda x: ((y := x.roll(1, 2)), y.permute(0, 2, 3, 1).reshape(-1, 4).relu_())[0],
        lambda x: ((y := x.roll(1, 2)).contiguous(memory_format=torch.channels_last).mul_(2), y + 0)[1],
        lambda x: x.roll(1, 2).reshape(2, -1).sin(),
        lambda x: F.batch_norm(x.transpose(2, 3), x[0, :, 0, 0], x[1, :, 0, 0].exp()).relu(),
    ],
)
def test_a_result_lies_as_the_real_kernel_lays_it(function):
    assert checked(function, torch.randn(2, 4, 6, 6).contiguous(memory_format=torch.channels_last)).regions


@pytest.mark.parametrize("chunks", [8, 40])
def test_a_chunked_loss_frees_each_chunks_logits(chunks):
    def loss(hidden, head, labels):
        parts = zip(hidden.chunk(chunks), labels.chunk(chunks), strict=True)
        return sum(F.cross_entropy(rows @ head, wanted, reduction="sum") for rows, wanted in parts)

    arguments, chunked = (torch.randn(8 * chunks, 8), torch.randn(8, 512), torch.arange(8 * chunks)), topsc.fuse(loss)
    assert_close(chunked(*arguments), loss(*arguments))
    assert peak_bytes(chunked, *arguments) <= 2.1 * peak_bytes(loss, *arguments)


def test_the_peak_stays_low_at_larger_sizes_than_were_traced():
    def loss(hidden, head):
        wide = head.float()
        return sum((rows @ wide).logsumexp(-1).sum() for rows in hidden.chunk(16))

    head, chunked = torch.randn(32, 512).half(), topsc.fuse(loss)
    for rows in (32, 48, 1024):
        chunked(hidden := torch.randn(rows, 32), head)
    assert peak_bytes(chunked, hidden, head) <= 3 * peak_bytes(loss, hidden, head)


def test_a_checkpoint_is_recomputed_by_the_graph_that_ran_it():
    def loss(x, weight):
        weight = weight * 2
        return sum((rows @ weight).logsumexp(-1).sum() for rows in x.chunk(4))

    def gradient(function):
        return torch.autograd.grad(sum(checkpoint(function, x, weight, use_reentrant=False) for x in batches), weight)

    weight, batches = torch.randn(16, 32, requires_grad=True), (torch.randn(8, 16), torch.randn(256, 16))
    assert_close(gradient(topsc.fuse(loss)), gradient(loss), rtol=1e-4, atol=1e-3)


def test_a_checkpointed_block_may_update_its_statistics():
    block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU())
    checked(lambda x: checkpoint(block, x, use_reentrant=False).sin(), torch.randn(4, 8, requires_grad=True))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)

    def forward(self, x):
        return F.relu(self.norm(self.conv(x)) + x)


class Branches(nn.ModuleList):
    def forward(self, x):
        return F.gelu(sum(branch(x) for branch in self))


@each_narrow_dtype
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(*[Residual() for _ in range(3)]),
        lambda: Branches(nn.Linear(8, 8) for _ in range(16)),
        lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Softmax(-1), nn.Linear(8, 8)),
        lambda: nn.Sequential(
            nn.Linear(8, 8), nn.SELU(True), nn.Linear(8, 8), nn.LeakyReLU(0.1, True), nn.Linear(8, 8)
        ),
    ],
    ids=["residual", "branches", "results", "in place"],
)
def test_no_more_is_saved_for_backward_than_eager_saves(make, dtype):
    module, x = make().to(dtype), torch.randn(2, 4, 8, 8, dtype=dtype, requires_grad=True)
    assert saved_bytes(topsc.fuse(copy.deepcopy(module)), x) <= saved_bytes(module, x)
    checked(module.float(), x.detach().float().requires_grad_())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_an_error_leaves_the_modes_that_it_was_raised_in(mode):
    def lookup(table, index):
        with mode():
            return table.sin()[index]

    with pytest.raises(IndexError):
        topsc.fuse(lookup)(torch.ones(3), torch.tensor([7]))
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled() and not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("settings", [{"mode": "reduce-overhead"}, {"options": {"max_autotune": True}}])
def test_torch_compile_may_be_given_inductors_settings(settings):
    x = torch.randn(4, 8)
    assert_close(torch.compile(lambda x: F.silu(x) * x, backend="topsc", **settings)(x), F.silu(x) * x)
