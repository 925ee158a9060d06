"""`out=`: results written into the caller's tensors."""

import pytest
import torch
from torch.testing import assert_close

import topsc

pytestmark = pytest.mark.usefixtures("each_backend")

ops = topsc.loads("""
op step(k: [B, H, S, D], v: [B, H, S, D], cos: [S, D], sin: [S, D]) {
    lo, hi = split(k, axis=-1)
    return k * cos + concat([-hi, lo], axis=-1) * sin, view(v)
}
op double(x: [N]) { return 2 * x }
op twice(x: [N]) { y = x + 1; return y, y }
op named(x: [N], out: [N]) { return x - out }
""")


def test_a_decode_step_rotates_keys_into_a_preallocated_cache():
    cache, want = torch.zeros(2, 2, 2, 5, 3, 8).unbind()
    for position in range(4):
        (k, v), (cos, sin) = torch.randn(2, 2, 3, 1, 8), torch.randn(2, 1, 8)
        out = cache[:, :, position, :, None].unbind(1)
        got = ops.step(k, v, cos, sin, out=out)
        assert got[0] is out[0] and got[1] is out[1]
        want[:, 0, position] = (k * cos + torch.cat([-k[..., 4:], k[..., :4]], -1) * sin)[:, :, 0]
        want[:, 1, position] = v[:, :, 0]
    assert_close(cache, want)


def test_equal_results_and_lists_are_each_written():
    x, out = torch.arange(4.0), torch.zeros(2, 4)
    ops.twice(x, out=out.unbind())
    assert out.tolist() == [[1, 2, 3, 4]] * 2
    topsc.split(x, [1, 3], out=[out[1, :1], out[0, 1:]])
    assert out.tolist() == [[1, 1, 2, 3], [0, 2, 3, 4]]
    assert topsc.concat([x], out=out[0]).data_ptr() == out.data_ptr() and torch.equal(out[0], x)


def test_overlap_is_an_error_on_every_call_but_interleaving_is_not():
    memory = torch.arange(16.0)
    ops.double(memory[:8], out=memory[8:])
    before = memory.clone()
    with pytest.raises(topsc.ShapeError, match="double: out overlaps x"):
        ops.double(memory[:8], out=memory[4:12])
    with pytest.raises(topsc.ShapeError, match=r"out\[1\] overlaps out\[0\]"):
        ops.twice(torch.ones(8), out=(memory[:8], memory[7:15]))
    with pytest.raises(topsc.ShapeError, match="overlap each other"):
        ops.double(torch.ones(8), out=memory[:1].expand(8))
    assert torch.equal(memory, before)
    ops.double(memory[::2], out=memory[1::2])
    assert torch.equal(memory[1::2], 2 * before[::2])


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (torch.zeros(5), r"out has shape \[5\], but the result has \[4\]"),
        (torch.zeros(4).double(), "out is torch.float64, but the result is torch.float32"),
        (torch.zeros(4, device="meta"), "out is on meta"),
        ((torch.zeros(4), torch.zeros(4)), "out has 2 tensors, but the op gives 1"),
        ((), "out has 0 tensors"),
        (torch.zeros(4, requires_grad=True), "gradient"),
        (3, "out must be a tensor"),
    ],
)
def test_an_unfit_out_is_refused(out, message):
    ops.double(torch.ones(4))
    with pytest.raises(topsc.ShapeError, match=message):
        ops.double(torch.ones(4), out=out)


def test_out_is_refused_only_while_a_gradient_is_wanted():
    x, out = torch.ones(3, requires_grad=True), torch.zeros(3)
    with torch.no_grad():
        assert ops.double(x, out=out).tolist() == [2] * 3
    with pytest.raises(topsc.ShapeError, match="no_grad"):
        ops.double(x, out=out)


def test_autograd_notices_that_out_was_written():
    x, out = torch.ones(3, requires_grad=True), torch.ones(3)
    product = x * out
    ops.double(torch.ones(3), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_a_parameter_called_out_is_an_input():
    assert ops.named(torch.ones(2), out=torch.full((2,), 3.0)).tolist() == [-2, -2]
