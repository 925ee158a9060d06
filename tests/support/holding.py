"""Holds one spec's kernels against a PyTorch function, in both passes, while their memory is watched."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from watching import shrunk, watched

import topsc


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


def hold(body, reference, *arguments, seed=torch.randn_like, compiles=False, **limits):
    """`body` is an op from its parameters on, and `limits` shrink the target. Returns the op's inspection."""

    def with_gradients():
        return tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), arguments)

    def gradients(results, given):
        inputs = [t for t in tree_leaves(given) if isinstance(t, torch.Tensor) and t.requires_grad]
        return torch.autograd.grad(results, inputs, seeds, allow_unused=True, materialize_grads=True)

    mine, theirs = with_gradients(), with_gradients()
    want = tree_leaves(reference(*theirs))
    seeds = [seed(result) for result in want]
    with shrunk(**limits), topsc.backend("interpret"):
        op = topsc.loads(f"op f{body}").f
        with watched() as seen:
            got = tree_leaves(op(*mine))
        with watched():
            grads = gradients(got, mine)
        report = op.inspect(*mine)
        assert not compiles or all(launch.ptx for launch in report.forward + report.backward)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(grads, gradients(want, theirs))
    if all(t.is_floating_point() for t in tree_leaves(arguments) if isinstance(t, torch.Tensor)):
        assert seen.launches == [launch.bytes_read + launch.bytes_written for launch in report.forward]
    return report
