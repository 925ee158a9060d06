"""The ops of idioms.tops against PyTorch, in both passes. One op takes all its calls, so each guard is tried too."""

import math
from pathlib import Path

import einops
import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map

import topsc


class Floats:
    """Stands for a random tensor, which the test makes."""

    def __init__(self, *shape):
        self.shape = shape


def windows(x, w, shift):
    x = F.pad(x, (0, 0, 0, -x.shape[2] % w, 0, -x.shape[1] % w)).roll((-shift, -shift), (1, 2))
    return einops.rearrange(x, "b (h p) (w q) c -> (b h w) (p q) c", p=w, q=w)


def interleaved_rope(x, cos, sin):
    return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * torch.complex(cos, sin)).flatten(-2)


def causal_taps(x, w):
    return F.conv1d(F.pad(x.mT, (len(w) - 1, 0)), w.T[:, None], groups=x.shape[-1]).mT


def banded_softmax(x, width, causal):
    _, rows, columns = x.shape
    band = torch.ones(rows, columns).tril(columns - rows).triu(columns - rows - width + 1).bool()
    return ((x / rows**0.5).masked_fill(~band, -math.inf) if causal else x).softmax(-1)


def fake_quantise(x):
    scale = x.abs().amax(-1, True) / 127
    steps = (x / scale).round()
    return steps.to(torch.int8), x + (steps * scale - x).detach()


def soft_cap(x, cap, scale):
    y = x * (scale or x.shape[1] ** -0.5)
    return cap * torch.tanh(y / cap) if cap else y


R = Floats
CASES = {
    "pixel_shuffle": (F.pixel_shuffle, (R(2, 8, 2, 3), 2), (R(1, 9, 1, 2), 3), (R(1, 2, 2, 2), 1)),
    "group_norm": (lambda x, w, g: F.group_norm(x, g, w), (R(2, 6, 3, 2), R(6), 3), (R(2, 6), R(6), 2)),
    "windows": (windows, (R(2, 4, 6, 3), 2, 1), (R(1, 5, 4, 2), 3, 0), (R(1, 5, 4, 2), 3, 2)),
    "interleaved_rope": (interleaved_rope, (R(2, 6), R(3), R(3)), (R(6), R(3), R(3))),
    "causal_taps": (causal_taps, (R(2, 5, 3), R(4, 3)), (R(2, 5, 3), R(1, 3))),
    "banded_softmax": (banded_softmax, (R(2, 3, 5), 2, True), (R(2, 3, 5), 9, True), (R(2, 3, 5), 2, False)),
    "smoothed_loss": (lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1), (R(3, 7), torch.tensor([6, -100, 0]))),
    "fake_quantise": (fake_quantise, (R(2, 5),)),
    "unpack_nibbles": (
        lambda packed, scale: torch.stack([packed & 15, packed >> 4], -1).flatten() * scale,
        (torch.tensor([0, 0x1F, 0xF2], dtype=torch.uint8), R()),
    ),
    "mix": (lambda xs, w: torch.stack(xs, -1) @ w.softmax(0), ([R(2, 3), R(2, 3)], R(2)), ([R(2, 3)], R(1))),
    "scale_parts": (lambda x, w: torch.stack(x.chunk(len(w), 1), -1) * w, (R(3, 6), R(3)), (R(3, 6), R(2))),
    "mirror": (lambda x: x.flip(0) + x, (R(3, 2),), (R(1, 2),)),
    "weigh_some": (lambda xs, ws, _: [xs[1] * ws[1]], ([R(2), R(3, 1), R()], [R(2), R(4), R(1)], [0, 2])),
    "global_norm": (lambda xs: torch.cat([x.flatten() for x in xs]).norm(), ([R(2), R(3, 2), R()],)),
    "ragged_softmax": (lambda x, n: [p.softmax(1) for p in x.split(n, 1)], (R(2, 6), [1, 2, 3]), (R(2, 6), [4, 0, 2])),
    "glu": (F.glu, (R(2, 4, 6), 1), (R(2, 4, 6), -1), (R(2, 4, 6), 0)),
    "centre": (lambda x, axes: x - x.mean(axes, True), (R(2, 3, 4), [0, -1]), (R(2, 3, 4), [1, -1])),
    "affine": (
        lambda x, scale, bias: x * scale + (0 if bias is None else bias),
        *[(R(2, 3, 4), R(1, 3, 4), None), (R(2, 3, 4), R(2, 1, 4), R(4)), (R(0, 3, 4), R(1, 1, 4), None)],
    ),
    "any_product": (lambda x, y: x * y + y, (R(3, 4), R(3, 4)), (R(3, 1), R(1, 4)), (R(1, 4), R(0, 4)), (R(), R(2))),
    "sliding_cache": (
        lambda k, past, w: torch.cat([past, k], 1)[:, -w:],
        *[(R(2, 3, 4), R(2, 5, 4), w) for w in (4, 40, 2)],
    ),
    "crop_and_join": (lambda big, small: torch.cat([big[..., 1:4, 1:3], small], 1), (R(1, 2, 6, 4), R(1, 3, 3, 2))),
    "share_heads": (lambda q, k: q * k.repeat_interleave(3, 1), (R(2, 6, 4), R(2, 2, 4))),
    "relative_shift": (lambda x: torch.stack([x[:, i, 2 - i : 5 - i] for i in range(3)], 1), (R(2, 3, 5),)),
    "embed": (
        lambda table, tokens, places, start: table[tokens] * 2 + places[start : start + 3],
        *[(R(5, 4), torch.tensor([[0, -1, 4], [2, 2, 1]]).int(), R(7, 4), start) for start in (0, 4)],
    ),
    "soft_cap": (soft_cap, (R(2, 4), 0, None), (R(2, 4), 3.0, None), (R(2, 4), 0.5, 2.0), (R(2, 4), 0.0, 2.0)),
    "every_nth": (lambda x, n: (x[:, n - 1 :: n], x.diff()), (R(2, 7), 2), (R(2, 7), 3), (R(2, 1), 1)),
    "partial_scale": (lambda x, c: x * F.pad(c, (0, 4 - len(c)), value=1), (R(2, 4), R(4)), (R(2, 4), R(3))),
    "halves_product": (
        lambda x, interleaved: x.view(2, 2, 2).prod(1 + interleaved),
        *[(R(2, 4), interleaved) for interleaved in (True, False)],
    ),
    "pad_and_stack": (
        lambda xs: torch.nn.utils.rnn.pad_sequence(xs, batch_first=True),
        *[([R(n, 2) for n in lengths],) for lengths in ([1, 3, 2], [4, 3, 0], [1 + i % 3 for i in range(70)])],
    ),
}
OPS = topsc.load(Path(__file__).with_name("idioms.tops"))


def made(argument):
    return torch.randn(argument.shape, dtype=torch.float64, requires_grad=True) if type(argument) is R else argument


@pytest.mark.parametrize("name", list(OPS))
def test_values_and_gradients_are_pytorchs(name, each_backend):
    reference, *calls = CASES[name]
    for arguments in tree_map(made, calls):
        got, expected = tree_leaves(OPS[name](*arguments)), tree_leaves(reference(*arguments))
        torch.testing.assert_close(got, expected)
        inputs = [x for x in tree_leaves(arguments) if torch.is_tensor(x) and x.requires_grad]
        cotangents = [torch.randn_like(y) for y in expected if y.requires_grad]
        live = ([y for y in results if y.requires_grad] for results in (got, expected))
        torch.testing.assert_close(
            *(torch.autograd.grad(ys, inputs, cotangents, materialize_grads=True) for ys in live)
        )


def test_a_list_of_the_wrong_length_is_refused_at_the_call():
    with pytest.raises(topsc.ShapeError, match="2 against K = 3"):
        OPS.mix([torch.ones(2, 2)] * 2, torch.ones(3))


def test_named_sizes_stay_rigid_in_a_branch_that_only_a_call_takes():
    op = topsc.loads("op f(x: [N], y: [M], adds: bool) { return x + y if adds else x }").f
    assert op(torch.ones(2), torch.ones(2), False).tolist() == [1, 1]
    with pytest.raises(topsc.ShapeError, match="different names"):
        op(torch.ones(2), torch.ones(2), True)


@pytest.mark.parametrize("zeros", range(6))
def test_a_products_first_four_derivatives_hold_at_any_number_of_zeros(zeros):
    op, point = topsc.loads("op f(x: [N]) { return prod(x) }").f, torch.tensor([0.0] * zeros + [2, -3]).double()
    directions, derivatives = torch.randn(4, len(point), dtype=torch.float64), []
    for product in (op, lambda x: math.prod(x.unbind(), start=1 + 0 * x.exp().sum())):
        x = point.clone().requires_grad_()
        y = product(x)
        for direction in directions:
            derivatives.append(torch.autograd.grad(y, x, create_graph=True)[0])
            y = derivatives[-1] @ direction
    torch.testing.assert_close(derivatives[:4], derivatives[4:])
