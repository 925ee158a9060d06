"""Where no tensor is a float, a float result has PyTorch's default dtype at the time of the call."""

import json
from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

import topsc
from topsc.runtime.dispatch import library

pytestmark = pytest.mark.usefixtures("interpreted")

ops = topsc.loads("""
op mixed(i: [N], x: [N], by: float) { return i * by, i / 4, sqrt(i), where(i > 1, 1.5, 0), x * by, i * by * x }
op pinned(i: i64[N]) -> f32[N] { return i * 0.5 }
op drop(x: [N], p: float) { return dropout(x, p) }
""")
ARGUMENTS = torch.arange(4), torch.ones(4, dtype=torch.bfloat16), 0.25


def mixed(i, x, by):
    return i * by, i / 4, i.sqrt(), torch.where(i > 1, 1.5, 0), x * by, i * by * x


@contextmanager
def default(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("compiled", [False, True])
def test_results_follow_a_default_that_changes_between_calls(compiled):
    op = torch.compile(lambda *given: ops.mixed(*given), backend="aot_eager", fullgraph=True) if compiled else ops.mixed
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float64, torch.float32):
        with default(dtype):
            assert_close(op(*ARGUMENTS), mixed(*ARGUMENTS))


def test_an_op_that_declares_f32_keeps_it():
    with default(torch.float64):
        assert_close(ops.pinned(torch.arange(3)), torch.arange(3, dtype=torch.float32) / 2)


def test_a_traced_launch_keeps_the_default_that_it_was_traced_under():
    with default(torch.float64):
        launch, want = ops.mixed.library_args(*ARGUMENTS), mixed(*ARGUMENTS)
    library._descriptions.clear()
    assert_close(torch.ops.topsc.launch(*launch), want)


def without_settings(text):
    """As the first release described a launch."""
    name, (root, *steps), *rest = json.loads(text)
    return json.dumps([name, [root[:2], *steps], *rest])


def test_a_saved_launch_that_names_no_settings_has_f32_and_a_seed():
    text, *rest = ops.mixed.library_args(*ARGUMENTS)
    want = mixed(*ARGUMENTS)
    with default(torch.float64):
        assert_close(torch.ops.topsc.launch(without_settings(text), *rest), want)
    x = torch.ones(4)
    text, tensors, sizes, _ = ops.drop.library_args(x, 0.375)
    text = without_settings(text).replace("0.375", "0.0")
    assert_close(torch.ops.topsc.launch(text, tensors, sizes, [0.0]), [x])
