"""Hand-written PyTorch functions for `topsc.fuse`, each with the names of its arguments in `ARGUMENTS`."""

import inspect

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint


def _wanted(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


ARGUMENTS = {
    "x": lambda: _wanted(2, 3, 8),
    "y": lambda: _wanted(2, 3, 8),
    "w": lambda: _wanted(8),
    "m": lambda: _wanted(8, 8),
    "s": lambda: _wanted(),
    "half": lambda: _wanted(2, 3, 8, dtype=torch.bfloat16),
    "double": lambda: _wanted(2, 3, 8, dtype=torch.float64),
    "image": lambda: _wanted(2, 4, 6, 6),
    "nhwc": lambda: torch.randn(2, 4, 6, 6).to(memory_format=torch.channels_last).requires_grad_(),
    "c": lambda: _wanted(4),
    "turned": lambda: torch.randn(8, 3, 2).permute(2, 1, 0).requires_grad_(),
    "ties": lambda: torch.randint(-2, 3, (2, 3, 8)).float().requires_grad_(),
    "data": lambda: torch.randn(2, 3, 8),
    "gaps": lambda: torch.randn(2, 7, 17)[:, 1::2, 1::2],
    "cache": lambda: torch.randn(2, 6, 8),
    "n": lambda: torch.randint(-9, 9, (2, 3, 8)),
    "small": lambda: torch.randint(0, 256, (2, 3, 8), dtype=torch.uint8),
    "index": lambda: torch.randint(0, 8, (2, 3)),
    "mask": lambda: torch.rand(2, 3, 8) > 0.5,
    "empty": lambda: _wanted(2, 0, 8),
}


def arguments_of(function):
    return [ARGUMENTS[name]() for name in inspect.signature(function).parameters]


def _lstm_cell(x, y, m):
    i, f, g, o = (x @ m).chunk(4, -1)
    state = f.sigmoid() * y[..., :2] + i.sigmoid() * g.tanh()
    return o.sigmoid() * state.tanh(), state


def _interleaved_rope(x, w):
    even, odd = x[..., ::2], x[..., 1::2]
    return x * w.cos() + torch.stack([-odd, even], -1).flatten(-2) * w.sin()


def _unet_block(image, nhwc, c):
    up = F.interpolate(F.avg_pool2d(image, 2), scale_factor=2)
    return F.silu(F.group_norm(torch.cat([up, nhwc], 1), 2, c.repeat(2), c.repeat(2)))


def _residual_in_place(x, y):
    out = x * 2
    out += y
    return F.relu(out, inplace=True)


def _filled_by_slices(x, y):
    out = torch.zeros_like(x)
    out[..., :4] = x[..., 4:].sin()
    out[..., 4:] += y[..., :4]
    return out * 2


def _interleaved_by_assignment(x, y):
    out = x.new_empty(2, 3, 16)
    out[..., 0::2], out[..., 1::2] = x.sin(), y.cos()
    return out


def _scaled_by_columns(x):
    out = x.clone()
    out[:, 0] = 1
    out[..., 2:4].mul_(3)
    return out


def _without_gradient(x, y):
    with torch.no_grad():
        scale = x.abs().amax(-1, keepdim=True)
    return y / scale + x, scale


def _autocast_inside(x, m):
    with torch.autocast("cpu", torch.bfloat16):
        y = F.gelu(x.sin() @ m)
        with torch.autocast("cpu", enabled=False):
            z = y.float().softmax(-1)
        return F.layer_norm(y, [8]), z


def _in_place_keeps_the_dtype(data, n, mask):
    narrow, count, flags = data.half(), n.int(), data > 0
    narrow *= data
    count += n
    flags &= mask
    return narrow, count, flags


def _unrolled(x, w):
    for _ in range(12):
        x = (x * w).tanh() + 0.1
    return x


COVERED = {
    "swiglu": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "rms_norm_in_f32": lambda half, w: w * (half.float() * half.float().pow(2).mean(-1, True).rsqrt()).to(half.dtype),
    "built_in_rms_norm": lambda x, w: F.rms_norm(x, [8], w),
    "layer_norm_of_two_axes": lambda x, y: F.layer_norm(x + y, [3, 8], y[0], y[1]),
    "lstm_cell": _lstm_cell,
    "interleaved_rope": _interleaved_rope,
    "unet_block": _unet_block,
    "residual_in_place": _residual_in_place,
    "in_place_keeps_the_dtype": _in_place_keeps_the_dtype,
    "without_gradient": _without_gradient,
    "autocast_inside": _autocast_inside,
    "unrolled": _unrolled,
    "masked_softmax": lambda x, mask: (x * 0.5).masked_fill(mask, -1e9).softmax(-1),
    "causal_mask": lambda m: m.masked_fill(torch.ones(8, 8, dtype=torch.bool).triu(1), -torch.inf).log_softmax(-1),
    "cross_entropy": lambda x, index: F.cross_entropy(x.flatten(0, 1) * 2, index.flatten(), ignore_index=3),
    "smoothed_cross_entropy": lambda x, index: F.cross_entropy(x.flatten(0, 1), index.flatten(), label_smoothing=0.1),
    "cross_entropy_of_images": lambda x, index: F.cross_entropy(x.transpose(1, 2), index),
    "binary_cross_entropy": lambda ties, mask: F.binary_cross_entropy_with_logits(ties, mask.float()),
    "regression_losses": lambda x, y: F.mse_loss(x, y) + F.l1_loss(x, y) + F.smooth_l1_loss(x, y) + F.huber_loss(x, y),
    "normalize": lambda x, y: F.normalize(x, dim=-1) * F.normalize(y, 1.0),
    "instance_norm": lambda image, c: F.instance_norm(image, weight=c, bias=c),
    "channels_last": lambda nhwc, c: (F.relu(nhwc * c[:, None, None]), torch.cat([nhwc, nhwc], 1)),
    "channels_last_group_norm": lambda nhwc, c: F.group_norm(nhwc, 2, c, c).contiguous(),
    "to_channels_last": lambda image: image.sin().contiguous(memory_format=torch.channels_last),
    "pixel_shuffle": lambda image: F.pixel_unshuffle(F.pixel_shuffle(image, 2).relu(), 3),
    "padding": lambda image: F.pad(image, [1, 2, -1, 1], value=0.5),
    "reflected_padding": lambda image: F.pad(image, [1, 2, 2, 0], "reflect") + F.pad(image, [2, 1, 1, 1], "replicate"),
    "roll_flip_repeat": lambda x: x.roll([1, -3], [1, 2]).flip(0).repeat(1, 2, 1).repeat_interleave(2, 1),
    "permuted_input": lambda turned, w: (turned * w).exp(),
    "input_with_gaps": lambda gaps, x: gaps.sin() * x,
    "expanded_input": lambda w, x: w.expand(2, 3, 8).contiguous() + x,
    "zero_dimensional": lambda s, half, x: (s.detach() * half, s.exp() + 1, x.sum() * s),
    "doubles": lambda double, x: (double * 0.1).erf() + x,
    "integers": lambda n: (n // 4, n % -3, n * 2 - 1, n / 2, n.sum(-1), (n > 0) & (n != 3), n.float().mean()),
    "bytes_that_wrap": lambda small: (small + 200, small * 3 // 2, small.sum(-1), small / 255),
    "masks": lambda mask, x: (mask.any(-1), ~mask | (x > 0), mask.sum(), mask * x, mask.long().argmax(-1)),
    "ties": lambda ties, y: (ties.amax(-1), ties.max(), ties.relu(), ties.abs(), ties.clamp(-1, 1), ties.maximum(y)),
    "tensor_bounds": lambda ties, w: (ties.clamp(w.floor(), w.ceil()), ties.clamp_min(w.floor())),
    "first_of_equal_maxima": lambda ties: (*ties.max(-1), ties.min(1, keepdim=True).values),
    "kinks": lambda ties: (F.relu6(ties * 3), F.hardswish(ties * 3), F.leaky_relu(ties), F.elu(ties), F.selu(ties)),
    "more_activations": lambda ties, s: (F.logsigmoid(ties), F.prelu(ties, s[None]), F.mish(ties), F.glu(ties)),
    "rounding": lambda ties: ((ties / 2).round(), (ties / 2).ceil(), (ties / 2).trunc(), (ties / 2).floor()),
    "straight_through": lambda x: x + (x.sign() - x).detach(),
    "not_finite": lambda ties: ((1 / ties.detach()).isinf(), (ties.detach() / 0).nan_to_num(), ties.isfinite()),
    "interpolation": lambda x, y, w: (torch.lerp(x, y, 0.3), x.lerp(y, w), torch.addcmul(x, y, w, value=2)),
    "statistics": lambda x: (x.std(-1), *torch.var_mean(x, (0, 2)), x.logsumexp(1), x.norm(), x.prod(-1)),
    "look_ups": lambda m, x, index: (m[index], x.gather(2, index[..., None]), m.index_select(1, index[0])),
    "two_indices": lambda m, image, index: (m[index, index[0] - 8], image[:, index % 4, index[:, :1] % 6]),
    "global_pool": lambda nhwc: F.adaptive_avg_pool2d(nhwc.relu(), 1) * nhwc,
    "positions": lambda x: x + torch.arange(0, x.shape[-1] * 2, 2) * torch.full([3, 1], 0.5),
    "einsum_without_a_sum": lambda w: torch.einsum("i,j->ij", w, w).sin() + torch.outer(w, w),
    "view_of_a_result": lambda x: ((y := x.sin()), y[0], y.transpose(0, 2), y.view(-1)),
    "same_result_twice": lambda x: (x.sin(), x.sin(), x.clone(), x + 0),
    "result_without_gradient": lambda x, data: (x * 2, data * 2, x.detach() * 2, x > 0),
    "empty_part": lambda x, empty: torch.cat([empty.detach(), x], 1) * 2,
    "nested_results": lambda x: {"a": [x.sin(), None], "b": (x.size(0), x.cos())},
}
"""Functions in which everything is fused but matrix products and pools."""


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -3 * gradient


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5


def _writes_its_input(data, x):
    before = data.sin()
    data.mul_(2)
    return before + x, data + 1


def _writes_a_cache(cache, data):
    old = cache.sum(1)
    cache[:, 2:5] = data.sin()
    return old, cache * 2


def _writes_beneath_a_view(x):
    y = x * 2
    row = y[0]
    y.add_(1)
    return row.sin(), y


def _writes_through_a_view(x):
    y = x * 2
    before = y + 1
    y.view(-1)[:5].zero_()
    return before, y * 3


def _writes_what_may_be_a_copy(x):
    y, z = x * 2, x.transpose(0, 1) * 2
    y.reshape(-1).add_(1), z.reshape(-1).add_(1), y.contiguous().mul_(2), z.contiguous().mul_(2)
    y.to(torch.float32).sub_(1), y.double().sub_(1)
    return y, z


def _writes_a_detached_alias(x):
    y = x + 1
    y.detach().mul_(2)
    return y * x


def _writes_without_gradient(x):
    y = x + 1
    with torch.no_grad():
        y.clamp_(-0.5, 0.5)
    return y * x


def _writes_through_idle_dropout(x):
    y = x * 2
    F.dropout(y, training=False)[0].add_(1)
    F.dropout(y, 0.0).mul_(3)
    return y + 1, F.dropout(y, training=False)


def _writes_data(x):
    y = x + 1
    y.data.mul_(2)
    return y * x


def _overwrites_a_summand(x, y, mask):
    a = x + 1
    b = (a + y).relu()
    a[mask] = 0
    return a, b


def _changes_shape_in_place(x):
    y = x.sin()
    z = y + 1
    y.unsqueeze_(0).transpose_(1, 2)
    return y * 2, z


def _writes_with_out(data):
    y = torch.empty(2, 3, 8)
    torch.add(data.sin(), 1, out=y)
    return y * 2


def _scatters(x, index):
    return x.sin().scatter_reduce(2, index[..., None], x[..., :1].exp(), "amax") * 2


def _breaks_the_graph(x):
    y = x.sin() * 2
    return y.cos() + 1 if y.sum() > 0 else y.exp() - 1


def _hooks_a_gradient(x):
    y = x.sin()
    z = y * 2
    y.register_hook(lambda gradient: gradient * 7)
    return z + y


def _makes_a_leaf(data):
    y = (data * 2).requires_grad_()
    return torch.autograd.grad((y.sin() * y).sum(), y)[0] + 1


MIXED = {
    "custom_backward": lambda x: Reversed.apply(x.sin()).exp(),
    "custom_backward_in_place": lambda x: Doubled.apply(x + 1).sin(),
    "checkpoint": lambda x, m: checkpoint(lambda y: (y @ m).tanh() * y, x.sin(), use_reentrant=False) + 1,
    "reentrant_checkpoint": lambda data: checkpoint(torch.sin, data * 2, use_reentrant=True) + 1,
    "dropout": lambda x, y: F.dropout(x.sin(), 0.5) + F.dropout(y * 2, 0.5) * torch.rand_like(y),
    "filled_by_slices": _filled_by_slices,
    "interleaved_by_assignment": _interleaved_by_assignment,
    "scaled_by_columns": _scaled_by_columns,
    "circular_padding": lambda image: F.pad(image.sin(), [1, 1, 1, 1], "circular") * 2,
    "clamps_without_gradient": lambda x, y: F.cosine_similarity(x * 1e-3, y, -1, eps=0.1) * 2,
    "writes_through_idle_dropout": _writes_through_idle_dropout,
    "writes_its_input": _writes_its_input,
    "writes_a_cache": _writes_a_cache,
    "writes_beneath_a_view": _writes_beneath_a_view,
    "writes_through_a_view": _writes_through_a_view,
    "writes_what_may_be_a_copy": _writes_what_may_be_a_copy,
    "writes_a_detached_alias": _writes_a_detached_alias,
    "writes_without_gradient": _writes_without_gradient,
    "writes_data": _writes_data,
    "overwrites_a_summand": _overwrites_a_summand,
    "changes_shape_in_place": _changes_shape_in_place,
    "writes_with_out": _writes_with_out,
    "scatters": _scatters,
    "breaks_the_graph": _breaks_the_graph,
    "hooks_a_gradient": _hooks_a_gradient,
    "makes_a_leaf": _makes_a_leaf,
    "views_of_an_input": lambda x: (x, x[0], x.transpose(0, 1), x.detach(), x.float(), x.contiguous(), x * 2),
    "as_strided": lambda x: x.sin().transpose(0, 1).cos().as_strided([4, 4], [5, 1], 2) * 2,
    "bits": lambda data: (data * 2).view(torch.int32) >> 20,
    "sorts_and_scans": lambda x: x.exp().cumprod(-1).tanh().cumsum(-1).sort().values * 2,
    "data_dependent_shape": lambda x, mask: x.sin()[mask] * 2,
    "item": lambda x, n: x.sin() * n.sum().item(),
    "complex_numbers": lambda x: torch.view_as_real(torch.view_as_complex(x.sin().view(2, 3, 4, 2)) * 1j) + 1,
    "empty_tensors": lambda x, empty: (empty.sin(), torch.cat([empty, x], 1), empty.sum(1) + x[:, 0]),
    "constant": lambda x: x * torch.tensor([1.0, 2, 3])[:, None] + torch.tensor(0.5),
    "batch_norm_in_training": lambda image, c: F.batch_norm(image.sin(), None, None, c, c, True).relu(),
    "vmap": lambda x, w: torch.vmap(lambda row: (row * w.sin()).sum(-1))(x * 2) + 1,
    "gradient_inside": lambda data, w: torch.func.grad(lambda v: (v.sin() * data.exp()).sum())(w * 2) + 1,
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x * 2]) + 1,
    "foreach": lambda data, gaps: [y + 1 for y in torch._foreach_mul([data.sin(), gaps.cos()], 2)],
}
"""Functions with something that must stay with PyTorch."""
