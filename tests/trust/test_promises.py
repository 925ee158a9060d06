"""Two promises that no comparison of values shows: the same bits on each run, and that a spec is only text."""

from pathlib import Path

import pytest
import torch

import topsc

OPS = topsc.loads("""
op weigh(x: [N, D], w: [D]) { return rms_norm(x) * w, sum(x), var(x, 0) }
op look_up(x: [N, D], index: i64[K]) { return take(x, index) }
""")


def uses_atomics(op, *arguments):
    report = op.inspect(*arguments)
    return any("atomic" in launch.source for launch in report.forward + report.backward)


@pytest.mark.parametrize("shape", [(100_000, 64), (3, 1_000_000), (4096, 4096)])
def test_a_reduction_that_is_shared_among_programs_uses_no_atomics(shape):
    x, w = (torch.empty(size, device="meta", requires_grad=True) for size in (shape, shape[1:]))
    assert not uses_atomics(OPS.weigh, x, w)


def test_the_gradient_of_take_gives_up_its_atomics_in_deterministic_mode():
    x, index = torch.randn(50, 8, requires_grad=True), torch.tensor([3, 3, -1, 7])
    assert uses_atomics(OPS.look_up, x, index)
    torch.use_deterministic_algorithms(True)
    try:
        assert not uses_atomics(OPS.look_up, x, index)
        with topsc.backend("interpret"):
            gradients = [torch.autograd.grad(y.sum(), x) for y in (OPS.look_up(x, index), x[index])]
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("escape", ['"""', "'''", "\\", "\x0c", "\u2028", "\x85"])
def test_python_in_comments_messages_and_file_names_is_never_run(escape, interpreted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = f"{escape};open(chr(97), chr(119));{escape}"
    message = repr("x").replace("x", code.replace("'", ""))
    text = f"# {code}\nop f(x: [N]) {{\n require N > 0, {message}\n y = exp(x)  # {code}\n return y * y  # {code}\n}}"
    x = torch.ones(3, requires_grad=True)
    topsc.loads(text, name=f"{code}\n{code}").f(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * (2 * x).exp())
    assert not list(Path().iterdir())
