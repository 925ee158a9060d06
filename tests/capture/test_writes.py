"""Regions that write in place: running statistics, caches and assignments."""

import copy

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_near, assert_same_call, checked
from torch import nn
from torch.testing import assert_close

import topsc


def index_copy(cache, x, places):
    cache.index_copy_(1, places, x.sin())
    return cache @ cache.mT


def indexed(cache, x, places):
    cache[:, places] = x.cos() * 2


def sliced(cache, x, places):
    cache[:2, 4 : 4 + x.size(1)] = x.tanh()
    return cache[:, :7].sum(1)


def one_layer_of_many(cache, x, places):
    keys, values = cache[0], cache[1]
    keys.index_copy_(0, places, x[0].sin())
    values.index_copy_(0, places, x[1].cos())
    return keys @ values.T, cache.sum()


def moving_average(cache, x, places):
    before = cache.sum(-1)
    cache.mul_(0.9).add_(x.mean(1, keepdim=True), alpha=0.1)
    return before, cache.sum(-1), cache


def swapped(cache, x, places):
    old = x.clone()
    x.copy_(cache[:, :3])
    cache[:, :3] = old
    return old


def shifted(cache, x, places):
    cache.copy_(torch.cat([cache[:, 3:], x], 1))


def counted(cache, x, places):
    at = places * 2
    places += 1
    cache[..., 0] += 1
    cache[cache > 2] = 0
    return at, places


def read_through_an_old_view(cache, x, places):
    rows = cache[:, :3]
    before = rows.exp()
    cache[:, 1] = 7
    return before * rows


WRITERS = [index_copy, indexed, sliced, one_layer_of_many, moving_average, swapped, shifted, counted]
WRITERS += [read_through_an_old_view]


def arguments(length=9):
    return torch.randn(2, length, 4), torch.randn(2, 3, 4), torch.tensor([5, 0, 2])


@pytest.mark.parametrize("function", WRITERS)
def test_a_write_to_the_callers_tensor_is_fused_and_agrees_with_eager(function):
    report = checked(function, *arguments())
    assert [call for call in report.left if not call.is_heavy] == []
    fused = topsc.fuse(function)
    for length in (9, 11, 14):
        assert_same_call(function, fused, *arguments(length))


@pytest.mark.parametrize("function", [indexed, lambda cache, x, _: cache.__setitem__((..., slice(5, 8), slice(4)), x)])
def test_an_append_moves_only_its_rows(function):
    report = topsc.explain(function, *arguments(5000))
    assert report.launches == 1 and report.bytes < 400


def test_a_position_that_varies_is_an_argument(interpreted):
    def function(cache, x, start):
        cache[:, start : start + 3] = x * 2
        return cache[:, : start + 3].sum(1)

    fused = topsc.fuse(function)
    for start in range(7):
        assert_same_call(function, fused, *arguments()[:2], start)
    assert topsc.explain(fused, *arguments(5000)[:2], 4).bytes < 1000


def test_assignments_to_a_new_tensor_carry_gradients():
    def function(x, y):
        out = x.new_empty(2, 8, 4)
        out[:, :3] = x.sin()
        out[:, 3:] = y[:, :1]
        out[1, 2] *= y[0, 0]
        out[..., -1] = 0
        return out

    report = checked(function, *(torch.randn(2, 3, 4, requires_grad=True) for _ in range(2)))
    assert report.launches == 1


@pytest.mark.filterwarnings("ignore:.*hardly fused")
def test_a_scaled_slice_that_stays_with_pytorch_keeps_its_old_value_for_the_backward_pass():
    def function(x, scale):
        y = x.sin()
        y[:, ::2] *= scale
        y[1::2] /= scale
        return y

    x, scale = torch.randn(3, 4, requires_grad=True), torch.tensor(1.5, requires_grad=True)
    assert_close(*(torch.autograd.grad(each(x, scale).sum(), (x, scale)) for each in (topsc.fuse(function), function)))


def test_a_write_raises_the_version_that_autograd_checks():
    cache, x, places = arguments()
    result = cache * torch.ones((), requires_grad=True)
    topsc.fuse(indexed)(cache, x, places)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_arguments_that_come_to_overlap_are_not_fused_and_a_warning_says_so():
    def function(a, b):
        a.add_(1)
        return b * 2

    fused, memory = topsc.fuse(function), torch.zeros(5)
    fused(torch.zeros(4), torch.zeros(4))
    with pytest.warns(UserWarning, match="share memory"):
        assert fused(memory[:4], memory[1:]).tolist() == [2, 2, 2, 0]


class Twice(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return F.relu(self.norm(self.norm(x).tanh()) + x) * self.norm.running_var.sum()


NORMS = {
    "images": (lambda: nn.BatchNorm2d(4), (3, 4, 5, 6), torch.float32),
    "rows": (lambda: nn.BatchNorm1d(4, momentum=0.3, affine=False), (7, 4), torch.float32),
    "bf16 under f32 statistics": (lambda: nn.BatchNorm2d(4), (3, 4, 5, 6), torch.bfloat16),
    "called twice": (lambda: Twice(nn.BatchNorm1d(4)), (3, 4, 5), torch.float32),
}


@pytest.mark.parametrize("name", NORMS)
def test_batch_norm_in_training_has_eagers_statistics_and_gradients(name, interpreted):
    make, shape, dtype = NORMS[name]
    plain = make()
    fused = topsc.fuse(copy.deepcopy(plain))
    for batch in range(3):
        x = (torch.randn(shape[0] + batch, *shape[1:]) * 2 + 1).to(dtype).requires_grad_()
        assert_same_call(plain, fused, x)
    for key, value in plain.state_dict().items():
        assert_near(fused.state_dict()[key], value, key)
    assert topsc.explain(fused, x).share == 1


def test_running_statistics_keep_their_version_so_an_earlier_call_can_still_go_backward():
    norm, x = nn.BatchNorm1d(4), torch.randn(5, 4, requires_grad=True)
    first = norm(x)
    second = topsc.fuse(norm)(x)
    assert_close(*(torch.autograd.grad(result.sin().sum(), x) for result in (first, second)))
