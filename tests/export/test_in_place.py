"""Exported ops that write in place, have their own gradients, scan or follow offsets."""

import pytest
import torch
from cases import file_of
from irregular_ops import IRREGULAR
from standalone import assert_like_its_reference, exported, words_for

QUICK = {"paged_append", "adamw", "join_batch_norm", "fake_quantise", "route", "chunk_decay", "part_sequences"}
SPEC = """
op add(mut x: [N, D], y: [N, D]) { x += y }

op mirror(mut x: [..., D]) { x = x + flip(x, -1) }

op step(mut state: [N, D], x: [N, D]) { state = 0.5 * state + x; return state * x }
"""
with_spec = exported(SPEC, "...=4", "N=4", "D=16")


def tuned_small(name):
    case = IRREGULAR[name]
    return file_of(name), name, *words_for(case.arguments(case.small, torch.float32), case.constants)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in IRREGULAR])
@exported(tuned_small)
def test_an_exported_workload_agrees_with_pytorch(kernels, name):
    case = IRREGULAR[name]
    for sizes in (case.small, (case.small[0] + 3, *case.small[1:])):
        assert_like_its_reference(getattr(kernels, name), case, sizes, torch.float32)


@with_spec
def test_the_callers_tensor_is_changed_whatever_its_strides(kernels):
    room = torch.randn(5, 3, 2, 8)
    for x in (room[0, 0], room[1:3, 1, 0].T, room[:, 2, 1, ::2]):
        want, version = x + x.flip(-1), room._version
        assert kernels.mirror(x) is None
        assert torch.equal(x, want) and room._version > version
    with pytest.raises(NotImplementedError, match="--also"):  # to flatten other ranks could be to write to a copy
        kernels.mirror(room)


@with_spec
def test_a_bad_argument_is_refused_before_anything_is_written(kernels):
    x = torch.ones(4, 4)
    for given, cause in [
        ((x.detach().requires_grad_(), x.clone()), "gradient"),
        ((x[:1].expand(4, 4), x.clone()), "overlap"),
        ((x, x.T), "overlap"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=cause):
            kernels.add(*given)
    assert (x == 1).all()


@with_spec
def test_a_gradient_sees_the_state_as_it_was_at_the_call(kernels):
    state, x = torch.full((4, 16), 4.0), torch.randn(4, 16, requires_grad=True)
    y = kernels.step(state, x)
    kernels.step(state, x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, 2 + 2 * x.detach())
    assert not state.requires_grad
