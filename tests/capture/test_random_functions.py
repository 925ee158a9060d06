"""Random PyTorch functions of views, joins, arithmetic and in-place ops, each called at several sizes."""

import random

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same_call, tensors
from capture_trials import capture_trial

import topsc

SIZES = [(2, 4, 8), (3, 6, 8), (5, 3, 12), (1, 4, 4), (4, 4, 4)]
VALUES = """
{a}.sin() | {a}.tanh() * 2 | {a} + {b} | {a} * {b}.cos() | {a} - 0.5 * {b} | F.silu({a}) | {a}.clone() | {a}.detach()
torch.where({a} > 0.123, {a}, {b}) | {a} / {a}.size({i}) | {a} * {a}.shape[-1] ** -0.5 | {a}.double().float()
{a}.sum({i}) | {a}.mean({i}, keepdim=True) | {a}.softmax({i}) | {a}.sum()
F.layer_norm({a} + {b}, {a}.shape[-1:], eps=1.0) | {a}.transpose({i}, {j}) | {a}.movedim({i}, {j}) | {a}.contiguous()
{a}.float() | {a}.unsqueeze({i}) | {a}.squeeze({i}) | {a}.flatten({i}) | {a}.flatten(0, 1) | {a}.reshape(-1)
{a}.view(-1, 2) | {a}.unflatten({i}, (2, -1)) | {a}.reshape_as({b}) | {a}.unflatten({i}, (-1, 2))
{a}.reshape({b}.size({j}), -1) | {a}.expand_as({b}) | {a}[None].expand(2, *{a}.shape) | {a}[1:] | {a}[:-1]
{a}[..., ::2] | {a}[..., 1::2] | {a}[:, -2:] | {a}[:, 1:3] | {a}[:, :5] | {a}[-1] | {a}[:, 0] | {a}[..., 1:-1:3]
{a}[..., : {a}.size(-1) // 2] | {a}[..., {a}.size(-1) // 2 :] | {a}[:, : {b}.size({j})] | {a}[..., -{b}.size(0) :]
{a}.chunk(2, {i})[1] | {a}.chunk(3, {i})[0] | {a}.split(2, {i})[-1] | {a}.unbind({i})[0] | {a}.narrow({i}, 1, 2)
torch.cat([{a}, {b}], {i}) | torch.cat([{a}, -{a}, {b}], {i}) | torch.stack([{a}, {b}], {i})
{a}.repeat_interleave(2, {i}) | {a}.flip({i}) | {a}.roll(1, {i}) | {a}.roll({a}.size({i}) // 2, {i})
F.pad({a}, [1, 2]) | F.pad({a}, [0, {b}.size(0) % 3 + 1]) | {a}.tril() | {a} + torch.arange({a}.size(-1)) / 9
torch.ones_like({a}) | {a}.new_zeros({b}.shape) | {a}.cumsum({i}) / 4 | {a} @ {b}.transpose(-1, -2) / 4
{a}[..., torch.arange({a}.size(-1)).flip(0)] | F.dropout({a}, 0.5, False) | {a}.diagonal() | {a}.mul_(0.5)
{a}.add_({b}.sin()) | {a}.tanh_() | {a}.copy_({b}.cos()) | {a}.masked_fill_({b} > 0.123, 1) | {a}[0].zero_()
F.linear({a}, v2[:, None] * v2 / 9, v2) | F.linear({a}, v2.expand(4, -1) / 4, v2[:4]) | {a} @ v3.T / 4
{a}.mT @ {a} / 9
F.scaled_dot_product_attention({a}, {b}, {a}) | torch.einsum("...ab,...cb->...ca", {a}, {b}) / 4 | v3.mul_(0.5)
v3.add_({a}.detach().mean()) | v3[1:].copy_(v3[:-1].sin()) | v3.index_copy_(0, torch.arange(2), v3[-2:].cos()) | v3[0]
F.batch_norm({a}, v3[0, :1].expand({a}.size(1)).clone(), {a}.new_ones({a}.size(1)), training=True, eps=1.0)
"""
STATEMENTS = [f"{{new}} = {value.strip()}" for line in VALUES.strip().splitlines() for value in line.split(" | ")]
STATEMENTS += ["{new} = {a}; {a} += 1", "{a}[..., :1] = 2; {new} = {b}", "with torch.no_grad(): {new} = {a} * 2"]
STATEMENTS += ["{a}[1:] = {b}[-1].sin(); {new} = {a}", "{a}[..., 1] += {b}.mean(); {new} = {a} * 2"]
STATEMENTS += ["v3[:, 1:3] = {a}.detach().sum(); {new} = {b} * 1", "{a}[{a} > 0.123] = 1; {new} = {a}"]


def arguments(batch, length, width):
    x, turned = torch.randn(batch, length, width), torch.randn(width, length, batch).permute(2, 1, 0)
    return x.requires_grad_(), turned.requires_grad_(), torch.randn(width).requires_grad_(), torch.randn(length, width)


def compiled(lines, results):
    namespace = {"torch": torch, "F": F}
    text = "\n    ".join(["def f(v0, v1, v2, v3):", *lines, f"return {', '.join(results)},"])
    exec(text, namespace)
    return namespace["f"], text


def is_valid(lines):
    """Whether eager runs it at every size, forward and backward, on tensors that stay small."""
    function, _ = compiled(lines, [f"v{number}" for number in range(4 + len(lines))])
    try:
        for size in SIZES:
            results = tensors(function(*arguments(*size)))
            sum(result.sum() for result in results).backward()
            if not all(result.numel() < 2000 and result.isfinite().all() for result in results):
                return False
    except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
        return False
    return True


def random_function(seed):
    chance, lines = random.Random(seed), []
    for count in range(4, chance.randint(8, 18)):
        while len(lines) + 4 == count:
            a, b = f"v{max(0, count - 1 - int(chance.expovariate(0.5)))}", f"v{chance.randrange(count)}"
            i, j = chance.randint(-2, 2), chance.randint(-2, 2)
            line = chance.choice(STATEMENTS).format(new=f"v{count}", a=a, b=b, i=i, j=j)
            lines += [line] * is_valid([*lines, line])
    return compiled(lines, [f"v{number}" for number in {len(lines) + 3, *chance.sample(range(4, len(lines) + 4), 2)}])


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 200))])
def test_a_random_function_agrees_with_eager_at_every_size(seed):
    function, text = random_function(seed)
    print(text)
    torch._dynamo.reset()
    fused = torch.compile(function, backend="topsc", dynamic=[None, True][seed % 2])
    for size in SIZES:
        with topsc.backend("interpret" if size is SIZES[1] else "torch"), torch.set_grad_enabled(seed % 5 != 0):
            assert_same_call(function, fused, *arguments(*size))


def pytest_generate_tests(metafunc):
    if "program" in metafunc.fixturenames:
        metafunc.parametrize("program", range(metafunc.config.getoption("--programs") or 30))


def test_a_random_training_step_has_eagers_masks_gradients_strides_and_memory(program):
    capture_trial(random.Random(program))
