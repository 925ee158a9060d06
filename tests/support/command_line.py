"""Runs the command line in this process, as a shell would see it."""

import contextlib
import io
from dataclasses import dataclass
from unittest import mock

from topsc.cli import main

SPEC = """\
# The gated activation of an MLP.
op swiglu(x: [..., 2*H]) -> [..., H] {
    gate, up = split(x, axis=-1)
    active = silu(gate)
    return active * up
}

op norm(x: [N, D], w: [D], eps: float = 1e-6) {
    return rms_norm(x, eps=eps) * w
}

op join(a: [N, _], b: [N, _], c: [N, _]) {
    return concat([concat([a, b], axis=1), c], axis=-1)
}
"""


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def topsc(*words, stdin="", terminal=False):
    data = stdin.encode() if isinstance(stdin, str) else stdin
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", newline="") for _ in range(2))
    out.isatty = lambda: terminal
    with (
        mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(data))),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        status = main([str(word) for word in words])
    out.flush(), err.flush()
    return Outcome(status, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
