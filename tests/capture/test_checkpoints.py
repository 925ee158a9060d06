"""A checkpoint inside fused code saves what it saves in eager, and recomputes what the forward pass computed."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import topsc

KEEP_PRODUCTS = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])


@pytest.mark.parametrize("compiler", [topsc.fuse, torch.compile(backend="topsc")], ids=["fuse", "compile"])
@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective", "nested"])
def test_a_checkpoint_with_dropout_has_eagers_gradients_and_saves_no_more(compiler, kind):
    weight, x = nn.Parameter(torch.randn(8, 8)), torch.randn(4, 8, requires_grad=True)
    options = {"use_reentrant": kind == "reentrant"} | ({"context_fn": KEEP_PRODUCTS} if kind == "selective" else {})

    def layer(x):
        return F.dropout((x @ weight).sin(), 0.5).exp()

    def two_layers(x):
        return layer(checkpoint(layer, x, **options))

    def model(x):
        return checkpoint(two_layers if kind == "nested" else layer, x, **options) + 1

    def step(function):
        saved, x.grad, weight.grad = [], None, None
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
            result = function(x)
        result.sum().backward()
        return sum(saved), (result, x.grad, weight.grad)

    (eager_saved, expected), (saved, actual) = step(model), step(compiler(model))
    assert_close(actual, expected)
    assert saved <= eager_saved
