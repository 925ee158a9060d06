"""PyTorch's OpInfo database through generated kernels: values, dtypes, gradients and errors.

A result must agree with PyTorch run on the same numbers in their own dtype, in f32 or in f64. The default run takes a
seeded sample; `--slow` takes every case.
"""

import functools
import inspect
import random
import re
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch
from counterparts import COUNTERPARTS, Operand, Unwritable
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten
from watching import watched

import topsc

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.int16]
DTYPES += [torch.int8, torch.uint8, torch.bool]
WITH_REFERENCE_INPUTS = [torch.float32, torch.bfloat16, torch.int64]
MOST_ELEMENTS = 20_000  # the interpreter takes seconds for the few larger samples
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
SCALES = {"pow": 1000.0}  # its error grows with its logarithm, and shows where large powers cancel in a gradient's sum

REFUSALS = {
    "a 0-d tensor has no axes": r"has rank 0|but it has rank 0|index of rank 0",
    "ranks must agree": r"concat inputs differ in rank|which has rank 1: \[0\]|needs an index of rank",
    "`squeeze` refuses an axis whose size is not 1": r"cannot be squeezed",
    "a slice must lie in range": r"slice must lie in range",
}
"""Calls that PyTorch takes and topsc refuses: the words of the manual, and of the error."""

NUMBERS = "a number may stand on either side"
"""The calls that PyTorch refuses and topsc takes, in the words of the manual."""


@functools.cache
def database():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


@functools.lru_cache(maxsize=256)
def loaded(text):
    return topsc.loads(text).f


def through_topsc(name, args, kwargs):
    given = {}

    def named(value):
        if isinstance(value, complex) or (torch.is_tensor(value) and value.dtype not in DTYPES):
            raise Unwritable("a dtype that topsc lacks")
        if not isinstance(value, torch.Tensor | float):
            return value
        operand = Operand(f"x{len(given)}", value)
        given[operand.name] = value
        return operand

    args, kwargs = tree_map(named, (args, kwargs))
    try:
        inspect.signature(COUNTERPARTS[name]).bind(*args, **kwargs)
    except TypeError as error:
        raise Unwritable(str(error)) from None
    expression = COUNTERPARTS[name](*args, **kwargs)
    parameters = ", ".join(f"{key}: {'tensor' if torch.is_tensor(value) else 'float'}" for key, value in given.items())
    return loaded(f"op f({parameters}) {{ return {expression} }}")(**given)


def both_passes(function, sample, differentiate, widen=lambda x: x):
    """The results, and then the gradient of each float input. Cotangents are exact in every dtype."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    leaves = [widen(x.detach()) if torch.is_tensor(x) and x.is_floating_point() else x for x in leaves]
    inputs = [x.requires_grad_() for x in leaves if differentiate and torch.is_tensor(x) and x.is_floating_point()]
    results = [torch.as_tensor(y) for y in tree_leaves(function(*tree_unflatten(leaves, structure)))]
    live, generator = [y for y in results if y.requires_grad], torch.Generator().manual_seed(0)
    if not live or not inputs:
        return results + [torch.zeros_like(x) for x in inputs]
    cotangents = [(torch.randint(1, 9, y.shape, generator=generator) / 2 - 2.25).to(y.dtype) for y in live]
    return results + list(torch.autograd.grad(live, inputs, cotangents, materialize_grads=True))


def agrees(got, expected, tolerance, scale=1.0):
    """Near 0 the tolerance is taken of the largest element, within bounds: where terms cancel, both sides are noise."""
    if not got.is_floating_point():
        return got == expected
    expected = expected.detach().to(got.dtype).double()
    finite = expected[expected.isfinite()].abs()
    floor = tolerance * max(0.01, min(scale, finite.max().item() if finite.numel() else 0.0))
    return torch.isclose(got.detach().double(), expected, rtol=tolerance, atol=floor, equal_nan=True)


def _first_of_equals(x, k, dim=-1, largest=True, sorted=True):
    """`torch.topk` may take any of equal values, and a stable sort takes the first."""
    want = torch.topk(x, k, dim, largest, sorted)
    return [t.narrow(dim, 0, k) for t in x.sort(dim=dim, descending=largest, stable=True)] if x.ndim else want


def outcome(name, sample, dtype):
    """How one case ended, in a few words. A fault raises."""
    info = database()[name]

    def pytorch(args, kwargs):
        return (_first_of_equals if name == "topk" else info.op)(*args, **kwargs)

    differentiate = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    try:
        expected = both_passes(pytorch, sample, differentiate)
    except (RuntimeError, TypeError):
        return "PyTorch fails on it"
    try:
        got = both_passes(functools.partial(through_topsc, name), sample, differentiate)
    except Unwritable:
        return "cannot be written"
    except topsc.TopsError as error:
        for words, pattern in REFUSALS.items():
            if re.search(pattern, str(error)):
                return words
        raise
    assert [(y.shape, y.dtype) for y in got] == [(y.shape, y.dtype) for y in expected]
    floats = [y.dtype for y in [*got, *tree_leaves(sample.input)] if torch.is_tensor(y) and y.is_floating_point()]
    tolerance = max((TOLERANCES[dtype] for dtype in floats), default=0)
    close = functools.partial(agrees, tolerance=tolerance, scale=SCALES.get(name, 1.0))
    right = [close(*pair) for pair in zip(got, expected, strict=True)]
    for widen in (torch.Tensor.float, torch.Tensor.double):
        if not all(mask.all() for mask in right):
            wider = both_passes(pytorch, sample, differentiate, widen)
            right = [mask | close(*pair) for mask, *pair in zip(right, got, wider, strict=True)]
    for place, mask in enumerate(right):
        assert mask.all(), f"value {place}: {got[place][~mask][:4].tolist()}, not {expected[place][~mask][:4].tolist()}"
    return "agrees"


def cases(name, dtype):
    """The reference inputs, which start with the sample inputs, and each sample input again with gaps in memory."""
    info = database()[name]
    torch.manual_seed(0)
    inputs = info.reference_inputs if dtype in WITH_REFERENCE_INPUTS else info.sample_inputs
    samples = [*inputs("cpu", dtype), *(sample.noncontiguous() for sample in info.sample_inputs("cpu", dtype))]
    return [
        sample
        for sample in samples
        if all(x.numel() <= MOST_ELEMENTS for x in tree_leaves([sample.input, sample.args]) if torch.is_tensor(x))
    ]


def dtypes_of(name):
    return [dtype for dtype in DTYPES if dtype in database()[name].supported_dtypes("cpu")]


def hold(name, chosen, record_property):
    outcomes, faults = Counter(), []
    with warnings.catch_warnings(action="ignore"):
        for dtype, sample in chosen:
            try:
                with watched(overwrites=name in ("index_copy", "topk")):
                    outcomes[outcome(name, sample, dtype)] += 1
            except Exception as error:
                faults.append(f"{dtype} {sample.summary()}: {type(error).__name__}: {error}")
    record_property("outcomes", dict(outcomes))
    assert not faults, f"{len(faults)} cases fail:\n" + "\n".join(faults[:: len(faults) // 5 + 1])
    return outcomes


@pytest.mark.parametrize("name", COUNTERPARTS)
def test_a_sample_of_cases_agrees(name, interpreted, record_property):
    chooser, dtypes = random.Random(name), dtypes_of(name)
    chosen = [
        (dtype, chooser.choice(list(database()[name].sample_inputs("cpu", dtype))))
        for dtype in (dtypes[0], dtypes[0], chooser.choice(dtypes))
    ]
    hold(name, [*chosen[1:], (chosen[0][0], chosen[0][1].noncontiguous())], record_property)


@pytest.mark.slow
@pytest.mark.parametrize("name", COUNTERPARTS)
def test_every_case_agrees(name, interpreted, record_property):
    chosen = ((dtype, sample) for dtype in dtypes_of(name) for sample in cases(name, dtype))
    assert hold(name, chosen, record_property)["agrees"]


def test_what_pytorch_refuses_is_refused(interpreted, record_property):
    outcomes, taken = Counter(), []
    for name in COUNTERPARTS:
        info = database()[name]
        for case in info.error_inputs("cpu") if info.error_inputs_func else ():
            sample = case.sample_input
            try:
                through_topsc(name, (sample.input, *sample.args), sample.kwargs)
            except Unwritable:
                outcomes["cannot be written"] += 1
            except topsc.TopsError:
                outcomes["refused"] += 1
            except IndexError as error:
                assert "out of range" in str(error)
                outcomes["refused"] += 1
            else:
                if len(sample.args) == 1 and int in map(type, (sample.input, *sample.args)) and not case.error_regex:
                    outcomes[NUMBERS] += 1
                else:
                    taken.append(f"{name} {sample.summary()}: {case.error_regex}")
    record_property("outcomes", dict(outcomes))
    assert not taken, "\n".join(taken)
    assert outcomes["refused"]


def test_the_manual_lists_each_difference():
    manual = " ".join((Path(__file__).parents[2] / "docs" / "guarantees.md").read_text().lower().split())
    assert [words for words in [*REFUSALS, NUMBERS] if words.lower() not in manual] == []
