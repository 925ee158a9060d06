"""Gradients that are views of one tensor must not share memory once autograd has taken them as `.grad`."""

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import topsc

SHAPES = {"a": "[N]", "b": "[N]", "c": "[2*N]", "d": "[2*N, 1]"}
CASES = [
    ("ab", "a + b", 1),
    ("ab", "reshape(2 * (a + b), [N, 1])", 2),
    ("abc", "concat([a, b]) + c", 1),
    ("cab", "concat([a, b]) + c", 1),
    ("acb", "2 * (concat([a, b]) + c)", 2),
    ("abd", "concat([a, b]) + d[:, 0]", 1),
    ("dc", "c + d[:, 0]", 1),
    ("cd", "c + d[:, 0]", 1),
]


class Calling(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, *tensors):
        return self.op(*tensors)


@pytest.mark.parametrize("way", ["eager", "subclass", "export", "compile"])
@pytest.mark.parametrize(("names", "body", "slope"), CASES)
def test_three_backward_passes_add_up_to_three_gradients(names, body, slope, way):
    call = topsc.loads(f"op f({', '.join(f'{name}: {SHAPES[name]}' for name in names)}) {{ return {body} }}").f
    tensors = [torch.ones({"c": (8,), "d": (8, 1)}.get(name, (4,))) for name in names]
    if way == "subclass":
        tensors = [TwoTensor(tensor, tensor.clone()) for tensor in tensors]
    elif way == "export":
        module = Calling(call)
        call = torch.export.export(module, tuple(tensors)).module()
    elif way == "compile":
        torch.compiler.reset()
        call = torch.compile(Calling(call), backend="aot_eager", fullgraph=True)
    for _ in range(3):
        result = call(*(tensor.requires_grad_() for tensor in tensors))
        (result * torch.ones_like(result)).sum().backward()
    assert [getattr(tensor.grad, "a", tensor.grad).unique().tolist() for tensor in tensors] == [[3 * slope]] * len(
        names
    )
