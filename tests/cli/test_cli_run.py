"""`topsc run` and `topsc show`."""

import dataclasses
import re

import pytest
import torch
from command_line import SPEC, topsc

from topsc import loads
from topsc.dsl.transforms import pullback
from topsc.runtime.launch import machines


def run(spec, *words):
    return topsc("run", "-", "--interpret", *words, stdin=spec)


def test_run_reports_where_it_ran_and_each_passes_errors_launches_and_bytes():
    outcome = topsc("run", "-", "swiglu", "H=8", "--dtype", "bf16", "...=3", stdin=SPEC)
    assert outcome.status == 0
    assert ("on the GPU" if torch.cuda.is_available() else "in Triton's interpreter") in outcome.out
    x, y = 3 * 16 * 2, 3 * 8 * 2
    assert f"forward   1 launch, {x + y} B moved: 1.00x the floor of {x + y} B" in outcome.out
    assert f"backward  1 launch, {2 * x + y} B moved: 1.00x the floor of {2 * x + y} B" in outcome.out
    errors = dict(re.findall(r"(\w+) +bf16\[.*\] +error against float64 (\S+)", outcome.out))
    assert list(errors) == ["out", "d_x"]
    assert all(2**-12 < float(error) < 2**-8 for error in errors.values())


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("op f(x: [N]) { return log(x) + sqrt(x) }", []),
        ("op f(x: [N]) { return log(x - 2) }", []),
        ("op f(x: [N, D]) { return dropout(x, 0.5) }", []),
        ("op f(x: [N, D]) { return sum(softmax(x), 1) }", []),
        ("op f(x: [N, D], w: f32[D]) { return cast(rms_norm(x), bf16) * w }", ["N=40"]),
        ("op f(x: [N, D]) { return argmax(x, 1), x > 0, shape(x), N }", []),
        ("op f(x: [N], y: [N]) { return x // y, x % y }", ["--dtype", "i32"]),
        ("op f(x: [N], unused: [N]) { return floor(x), view(x[1:]) }", []),
        ("op f(x: [N, D]) { return mean(x, 0), x * 2 }", ["N=0"]),
        ("op f(xs: list[N]) { return [x * 2 for x in xs] }", ["xs=20", "--dtype", "f64"]),
        ("op f(x: [N], y: [N]) { return concat([x, y]) }", ["--dtype", "f8e4m3"]),
        ("op f(n: int) { return arange(n) }", []),
    ],
)
def test_right_kernels_pass(spec, words):
    outcome = run(spec, *words)
    assert outcome.status == 0, outcome
    assert outcome.out.endswith("1 of 1 op within the limits of error.\n")


def test_a_frozen_tensor_gets_no_gradient():
    assert re.findall(r"d_\w+", run(SPEC, "norm", "--no-grad", "w").out) == ["d_x"]
    assert "d_w" not in show("norm", "--stage", "backward", "--no-grad", "w")


def test_a_logarithm_is_checked_on_inputs_for_which_it_is_defined():
    assert "NaN" not in run("op f(x: [N]) { return log(x) }", "N=32").out


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("wrong", "said"), [("1.001 * tl.sqrt(", "1.0e-03"), ("float('nan') * tl.sqrt(", "NaN or infinite")]
)
def test_a_wrong_kernel_fails(monkeypatch, wrong, said):
    def spoilt(kernel, programs, arguments, interpret=machines.interpret):
        interpret(dataclasses.replace(kernel, source=kernel.source.replace("tl.sqrt(", wrong)), programs, arguments)

    monkeypatch.setattr(machines, "interpret", spoilt)
    outcome = run("op spoilt(x: [N]) { return sqrt(x * x) }\nop sound(x: [N]) { return -x }", "N=32")
    assert outcome.status == 1
    assert re.search(rf"out .*(?=.*FAILED).*{said}", outcome.out)
    assert outcome.out.endswith("1 of 2 ops within the limits of error. FAILED: spoilt\n")


def test_a_wrong_rule_of_differentiation_fails(monkeypatch):
    monkeypatch.setattr(pullback, "add_up", lambda terms: terms[0])
    outcome = run("op forgets_a_term(x: [N]) { return sin(x) + exp(x) }")
    assert outcome.status == 1
    assert re.search(r"out .* ok\n.*\n +d_x .* FAILED", outcome.out)


def show(*words, **options):
    outcome = topsc("show", "-", *words, stdin=SPEC, **options)
    assert outcome.status == 0, outcome
    return outcome.out


def test_the_graph_shows_nested_concats_merged():
    text = show("join", "--stage", "graph")
    assert text.count("concat(") == 1
    parts = [torch.randn(2, width) for width in (1, 2, 3)]
    assert torch.equal(loads(text).join(*parts), torch.cat(parts, 1))


def test_graph_and_backward_load_again_in_the_users_names():
    x, seed = torch.randn(3, 8, requires_grad=True), torch.randn(3, 4)
    want = torch.nn.functional.silu(x[:, :4]) * x[:, 4:]
    graph, backward = (show("swiglu", "...=3", "--stage", stage) for stage in ("graph", "backward"))
    assert "gate = " in graph
    torch.testing.assert_close(loads(graph).swiglu(x), want)
    torch.testing.assert_close(loads(backward).swiglu_backward(x, seed), torch.autograd.grad(want, x, seed)[0])


def test_the_schedule_has_each_passs_steps_with_the_calls_numbers():
    text = show("swiglu", "...=3", "H=100", "--stage", "schedule")
    assert re.findall(r"^schedule (\w+)", text, re.M) == ["swiglu", "swiglu_backward"]
    assert re.findall(r"reads ([\d,]+) bytes of tensors, writes ([\d,]+)", text) == [
        ("2,400", "1,200"),
        ("3,600", "2,400"),
    ]
    assert re.search(r"d1 = 100: across programs, in blocks of \d+, masked, contiguous", text)
    assert "# backward: no launch" in show("join", "--stage", "schedule")


def test_the_graph_keeps_a_default():
    text = topsc("show", "-", "f", "--stage", "graph", stdin="op f(x: [N], by: float = 0.25) { return x + by }").out
    assert loads(text).f(torch.ones(2)).tolist() == [1.25, 1.25]


def test_triton_is_python_with_the_kernels_of_the_passes_asked_for():
    compile(show("swiglu"), "kernels.py", "exec")
    helpers = ["reciprocal", "sigmoid", "lesser"]
    assert re.findall(r"^def (\w+)", show("swiglu"), re.M) == [*helpers, "swiglu", *helpers, "swiglu_backward"]
    assert re.findall(r"^def (\w+)", show("swiglu", "--pass", "backward"), re.M) == [*helpers, "swiglu_backward"]
    assert "# backward: no launch" in show("join")


@pytest.mark.parametrize(
    ("stage", "arch", "said"),
    [
        ("ttir", "sm_90", "tt.load"),
        ("ttgir", "sm_90", "#blocked"),
        ("llir", "sm_90", "define "),
        ("ptx", "sm_90", ".target sm_90"),
        ("sass", "sm_90", "LDG"),
        ("sass", "gfx942", "s_endpgm"),
    ],
)
def test_compiled_stages_need_no_gpu(stage, arch, said):
    assert said in show("swiglu", "--stage", stage, "--arch", arch, "--pass", "forward")


@pytest.mark.parametrize("stage", ["graph", "triton", "ptx"])
def test_a_terminal_gets_the_same_text_in_colour(stage, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    words = ("swiglu", "--stage", stage, "--pass", "forward")
    plain, coloured = show(*words), show(*words, terminal=True)
    assert "\x1b" not in plain
    assert "\x1b" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == plain
    monkeypatch.setenv("NO_COLOR", "1")
    assert show(*words, terminal=True) == plain
