"""Each builtin's graph, evaluated, against PyTorch: values, dtypes and gradients."""

import einops
import pytest
import torch
import torch.nn.functional as F

from topsc.dsl.check.module import load_text
from topsc.dsl.check.spec import TensorType
from topsc.dsl.ir.dtypes import DType
from topsc.runtime.launch.evaluate import evaluate

DTYPES = {getattr(torch, dtype.torch_name): dtype for dtype in DType}
INF, NAN = float("inf"), float("nan")


def run(body, **tensors):
    spec = load_text(f"op f({', '.join(f'{name}: tensor' for name in tensors)}) {{ return {body} }}").ops["f"]
    call = spec.bind({name: TensorType(tuple(t.shape), DTYPES[t.dtype]) for name, t in tensors.items()})
    inputs = [tensors.get(source.parameter, torch.tensor(7)) for source in call.instance.sources]
    return evaluate(call.instance.graph, inputs, call.values, "cpu")[0]


SAME_AS = {
    "x[1, :, 1::2] * x[-1, None, 0, :-2]": lambda x: x[1, :, 1::2] * x[-1, None, 0, :-2],
    "x + x[:1, :, :1] ** 3": lambda x: x + x[:1, :, :1] ** 3,
    "concat(split(x, [1, -1], axis=1)[::-1], order='NCHW')": lambda x: x.roll(-1, 1),
    "stack(unbind(x, 1), axis=-1)": lambda x: x.permute(0, 2, 1),
    "split_by_lengths(x, [1, 0, 1, 2], parts=2, axis=2)[1]": lambda x: x[..., 1:],
    "roll(flip(x, [0, 2]), -5, 2)": lambda x: x.flip(0, 2).roll(-5, 2),
    "pad(x, 2, -1, 1, value=0.5)": lambda x: F.pad(x, (0, 0, 2, -1), value=0.5),
    "tile(repeat_interleave(x, 2, 1), 3, -1)": lambda x: x.repeat_interleave(2, 1).tile(3),
    "rearrange(x, '... (h d) -> d 1 (... h)', h=2)": lambda x: einops.rearrange(x, "... (h d) -> d 1 (... h)", h=2),
    "take(x, reshape(arange(4) % 3 - 1, [2, 2]), 1)": lambda x: x[:, torch.tensor([[-1, 0], [1, -1]])],
    "take_along(x, argmax(x, 1, keepdims=true)[:1], 1)": lambda x: x.take_along_dim(x.argmax(1, True)[:1], 1),
    "var(x, [0, 2]) + mean(x) + prod(x, [0, -1])": lambda x: x.var((0, 2)) + x.mean() + x.prod(2).prod(0),
    "logsumexp(x, 1) + max(x, 1) * argmin(x)": lambda x: x.logsumexp(1) + x.amax(1) * x.argmin(),
    "softmax(x, 1) + log_softmax(x)": lambda x: x.softmax(1) + x.log_softmax(-1),
    "layer_norm(x, [1, 2]) + rms_norm(x)": lambda x: F.layer_norm(x, (3, 4)) + F.rms_norm(x, (4,), eps=1e-6),
    "gelu(x) + gelu(x, approximate='tanh') * silu(x)": lambda x: F.gelu(x) + F.gelu(x, approximate="tanh") * F.silu(x),
    "x * shape(x)[2] ** -0.5 * log(4)": lambda x: x * 0.5 * torch.tensor(4.0).double().log(),
}
AT_KINKS = {
    "relu(x)": F.relu,
    "softplus(x)": F.softplus,
    "clamp(x, 0, 1)": lambda x: x.clamp(0, 1),
    "clamp(x, max=1)": lambda x: x.clamp(max=1),
}


def compare(body, reference, x):
    x.requires_grad_()
    got, expected = run(body, x=x), reference(x)
    torch.testing.assert_close(got, expected, equal_nan=True)
    cotangent = torch.rand_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, cotangent) for y in (got, expected)), equal_nan=True)


@pytest.mark.parametrize("body", SAME_AS)
def test_values_and_gradients_are_pytorchs(body):
    compare(body, SAME_AS[body], torch.randn(2, 3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("body", AT_KINKS)
def test_kinks_and_special_values_are_pytorchs(body):
    compare(body, AT_KINKS[body], torch.tensor([-INF, -1, 0, 0.5, 1, 500, INF, NAN]))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "argmax", "argmin"])
def test_rows_with_infinities_are_pytorchs(name):
    x = torch.tensor([[-INF, -INF, 0], [-INF, -INF, -INF], [INF, 0, 1], [1, NAN, NAN]])
    torch.testing.assert_close(run(f"{name}(x, 1)", x=x), getattr(torch, name)(x, 1), equal_nan=True)


@pytest.mark.parametrize("body", ["x + y", "x / y", "x * 2", "x * 0.5", "x < y", "x + y[0]", "sum(x)", "any(x)"])
def test_dtypes_are_pytorchs(body):
    dtypes = [dtype for dtype in DTYPES if "float8" not in str(dtype)]
    for x, y in ((torch.ones(2, dtype=a), torch.ones(2, dtype=b)) for a in dtypes for b in dtypes):
        expected = eval(body, {"x": x, "y": y, "sum": torch.sum, "any": torch.any})
        torch.testing.assert_close(run(body, x=x, y=y), expected)


@pytest.mark.parametrize("name", ["softmax", "logsumexp", "sum", "mean", "prod", "any", "all"])
def test_an_empty_axis_is_as_in_pytorch(name):
    x = torch.ones(2, 0)
    torch.testing.assert_close(run(f"{name}(x, 1)", x=x), getattr(torch, name)(x, 1), equal_nan=True)


def test_two_dropouts_keep_their_share_independently():
    kept = run("stack([dropout(x, 0.25), dropout(x, 0.25)])", x=torch.ones(20_000))
    torch.testing.assert_close(kept.unique(), torch.tensor([0, 4 / 3]))
    assert abs((kept != 0).all(0).float().mean() - 0.75**2) < 0.02
