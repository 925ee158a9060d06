"""Holds one random PyTorch program under `fuse` against eager, as a training loop would use it.

Masks and kinks are put only on `exact` values, for which eager's every bit can be had. A sum or a sine may differ in
its last bit, and so may a value that is handed from one graph to the next.
"""

import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from against_eager import assert_near, steps
from footprints import peak_bytes, saving

import topsc

SIZES = [(2, 4, 4, 8), (3, 4, 6, 8), (4, 4, 5, 8)]
EXACT = """
{a} * 0.37 | {a} + {b} | {a} - {b} * 0.5 | {a} * {b} | {a} / 0.7 | {a} + 0.1 | {a}.clone() | {a}.detach() | -{a}
{a}.float() | {a}.to(v0.dtype) | {a}.transpose({i}, {j}) | {a}.contiguous() | {a}.flatten(1) | {a}[..., ::2]
{a}[:, 1:] | {a}.roll(1, {i}) | {a}.flip({i}) | torch.cat([{a}, {b}], {i}) | F.pad({a}, [1, 1], value=0.1)
{a}.contiguous(memory_format=torch.channels_last) | {a}.reshape({a}.size(0), -1) | {a} * state | {a} + state
{a} / (state.clone() * state + 1) | {a}.mul_(0.5) | {a}.add_({b}) | {a}.repeat(1, 1, 1, 2) | {a}.tril()
"""
STEPS = """
{a}.relu() | F.relu({a} + {b}) | {a}.relu_() | {a} * ({a} > 0.1) | torch.where({a} <= {b}, {a}, {b} * 3)
{a}.masked_fill({b} >= 0.3, -7.3) | ({a} == -7.3) * {b} | ({a} * 3).floor() * {b} | {a}.clamp(-0.3, 0.1)
{a} - {a}.amax({i}, keepdim=True) | ({a} == {a}.amin({i}, keepdim=True)) * {b} | torch.maximum({a}, {b}) | {a}.abs()
F.leaky_relu({a}, 0.25) | F.hardtanh({a}, -0.3, 0.1) | ({a} * 10).round() + {b}
({a} / 0.7).amax({i}, keepdim=True) - {a} / 0.7 | F.leaky_relu_({a} * 2, 0.25)
"""
SMOOTH = """
{a}.sin() | {a}.tanh() | {a}.sigmoid() | F.gelu({a} + {b}) | F.silu({a}) * {b} | {a}.softmax({i}) | {a}.log_softmax({i})
{a}.mean({i}, keepdim=True) | F.layer_norm({a}, {a}.shape[-1:], eps=1.0) | {a} @ matrix | {a}.cumsum({i}) / 4
{a} * torch.rsqrt(state * state + 1) | F.batch_norm({a}, state[:4], state[4:] ** 2 + 1) | F.avg_pool2d({a}, 1)
sum(({a} @ (matrix * k)).tanh() for k in range(1, 10)) / 9 | (sum({a} @ (matrix * k) for k in range(1, 13)) / 78).sin()
"""
BREAKS = ["torch._dynamo.graph_break(); {new} = {a} * 1", "{new} = {a} * 2 if {b}.isfinite().all() else {a}"]
UPDATES = ["state.data.mul_(0.5); {new} = {a} * 1"]


def _statements(table):
    return [f"{{new}} = {value.strip()}" for line in table.strip().splitlines() for value in line.split(" | ")]


KINDS = {"exact": _statements(EXACT), "step": _statements(STEPS), "smooth": _statements(SMOOTH)}
KINDS |= {"break": BREAKS, "update": UPDATES}


def arguments(size, dtype):
    generator = torch.Generator().manual_seed(sum(size))

    def values(*shape):
        """Tenths, so that there are ties, and values that lie on a threshold."""
        return (torch.randint(-20, 21, shape, generator=generator) / 10).to(dtype)

    image = values(*size).contiguous(memory_format=torch.channels_last)
    given = values(*size).requires_grad_(), image.requires_grad_(), values(size[-1]).requires_grad_(), values(*size)
    return *given, values(size[-1]), (values(size[-1], size[-1]) / 8).requires_grad_()


def define(lines, results):
    namespace = {"torch": torch, "F": F}
    head = "def f(v0, v1, v2, v3, state, matrix):"
    text = "\n    ".join([head, *lines, f"return {', '.join(f'v{number}' for number in results)},"])
    exec(text, namespace)
    return namespace["f"], text


def _is_valid(lines, dtype):
    function, _ = define(lines, range(4, 4 + len(lines)))
    try:
        for size in SIZES:
            results = function(*arguments(size, dtype))
            if not all(0 < result.numel() < 4000 and result.abs().max() < 100 for result in results):
                return False
        sum(result.sum() for result in results).backward()
    except (RuntimeError, IndexError, ValueError):
        return False
    return True


def draw(random, dtype):
    lines, exact, length = [], {0, 1, 2, 3}, random.randint(3, 8)
    while len(lines) < length:
        count = 4 + len(lines)
        kind = random.choices(list(KINDS), [10, 6, 7, 1, 0.5])[0]
        form = random.choice(KINDS[kind])
        a, b = max(0, count - 1 - int(random.expovariate(0.6))), random.randrange(count)
        is_exact = a in exact and (b in exact or "{b}" not in form)
        line = form.format(new=f"v{count}", a=f"v{a}", b=f"v{b}", i=random.randint(-2, 2), j=random.randint(-2, 2))
        # Once `state` changes behind its back, eager's own gradient is wrong wherever it has saved it.
        is_spoilt = kind == "update" and any("* state" in each or "state[" in each for each in lines)
        if (kind != "step" or is_exact) and not is_spoilt and _is_valid([*lines, line], dtype):
            lines.append(line)
            exact |= {count} if is_exact and kind != "smooth" else set()
            if kind in ("break", "update") or ("_(" in form and not is_exact):
                exact &= {0, 1, 2} if "_(" in form else {0, 1, 2, 3}
    return define(lines, sorted({3 + length, *random.sample(range(4, 4 + length), random.choice([0, 1, 2]))}))


@dataclass
class Step:
    results: list
    strides: list
    saved: dict
    gradients: list
    of_results: list | None
    warned: bool


def _step(function, given, changed, asks):
    """`changed` picks the arguments and results to overwrite between the passes. `asks` for the results' gradients."""
    with saving() as saved:
        results = function(*given)
    values, strides = [result.detach().clone() for result in results], [steps(result) for result in results]
    roots = [result for result in results if result.requires_grad]
    generator = torch.Generator().manual_seed(0)
    loss = sum((root * torch.randn(root.shape, generator=generator).to(root.dtype)).float().sum() for root in roots)
    for tensor in changed([*given, *results], saved):
        tensor.data.fill_(3)
    leaves = [tensor for tensor in given if tensor.requires_grad]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = torch.autograd.grad(loss, leaves + roots * asks, materialize_grads=True) if roots else ()
    warned = any("topsc.fuse" in str(warning.message) for warning in caught)
    return Step(values, strides, saved, found[: len(leaves)], found[len(leaves) :], warned)


def _compare(function, fused, size, dtype, asks):
    free = []

    def unsaved(tensors, saved):
        free.extend(at for at, tensor in enumerate(tensors) if tensor.untyped_storage().data_ptr() not in saved)
        return []

    want = _step(function, arguments(size, dtype), unsaved, asks)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "topsc")
        got = _step(fused, arguments(size, dtype), lambda tensors, _: [tensors[at] for at in free], asks)
    assert got.strides == want.strides
    assert asks or not got.warned
    tolerance = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}[dtype]
    for what in ("results", "gradients", *["of_results"] * (not got.warned)):
        for at, (mine, theirs) in enumerate(zip(getattr(got, what), getattr(want, what), strict=True)):
            assert_near(mine, theirs, f"{what}[{at}]", tolerance=tolerance)
    mine, theirs = sum(got.saved.values()), sum(want.saved.values())
    statistics = 4  # a row's mean and scale are kept in f32, where eager on the CPU keeps 16-bit ones
    assert mine <= 1.05 * theirs + statistics, f"it saves {mine} bytes, and eager {theirs}"


def capture_trial(random, log=print):
    dtype = random.choice([torch.float32, torch.bfloat16, torch.float16])
    function, text = draw(random, dtype)
    log(text, dtype)
    torch._dynamo.reset()
    fused, asks = topsc.fuse(function), random.random() < 0.5
    with topsc.backend("interpret"):
        _compare(function, fused, SIZES[0], dtype, asks)
        mine, theirs = (peak_bytes(each, *arguments(SIZES[0], dtype)) for each in (fused, function))
        assert mine <= 3 * theirs + 1024, f"it peaks at {mine} bytes, and eager at {theirs}"
    if random.random() < 0.3:
        for size in SIZES[1:]:
            _compare(function, fused, size, dtype, asks)
