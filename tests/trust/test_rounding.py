"""Compiled, a value has the same bits for all its readers, and whatever reaches a step is rounded as in PyTorch."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import topsc

LOWEST = torch.finfo(torch.float32).min
IN_PYTORCH = {name: getattr(torch, name) for name in ("floor", "sqrt", "log", "exp", "where", "sign", "abs", "maximum")}
IN_PYTORCH |= {"max": lambda x: x.amax(-1, keepdim=True), "min": lambda x: x.amin(-1, keepdim=True)}
IN_PYTORCH |= {"softmax": lambda x: x.softmax(-1), "cast": torch.Tensor.to, "detach": torch.Tensor.detach}
IN_PYTORCH |= {"log_softmax": lambda x: x.log_softmax(-1), "i32": torch.int32, "f32": torch.float32}
IN_PYTORCH |= {"sigmoid": torch.sigmoid, "exact": lambda x: x}
IN_PYTORCH |= {"flip": lambda x, axis: x.flip(axis), "f8e4m3": torch.float8_e4m3fn, "concat": torch.cat}


def op_of(text, *names):
    """`max` and `min` are along rows."""
    head = ", ".join(f"{name}: float" if name == "s" else f"{name}: [N, D]" for name in names)
    extremes = "".join(
        f"op row_{name}(x: [N, D]) {{ return {name}(x, 1, keepdims=true) }}\n" for name in ("max", "min")
    )
    body = re.sub(r"\b(max|min)\(", r"row_\1(", text)
    return topsc.loads(f"{extremes}op f({head}) {{ return {body} }}").f


def both(text, **arguments):
    return op_of(text, *arguments)(**arguments), eval(text, IN_PYTORCH | arguments)


def assert_same_bits(got, want):
    assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "text",
    [
        "softmax(x * s)",
        "softmax(x * s + zeros)",
        "softmax(where(m, x * s, y * s))",
        "softmax(x * s + y * s)",
        "softmax(-(x * -s))",
        "log_softmax(x / 3 + zeros)",
        "exp(x * s - max(x) * s)",
        "2 ** (x * s - max(x) * s)",
        "sigmoid(x * s - max(x) * s)",
        "exp(s * x - detach(max(flip(x, 1) * s)))",
    ],
)
def test_a_row_of_the_lowest_float_less_its_maximum_is_zero(text, compiled):
    x = torch.full((16, 128), LOWEST, requires_grad=True)
    got, want = both(text, x=x, y=x.detach().clone(), zeros=torch.zeros(16, 128), m=torch.randn(16, 128) > 0, s=0.3)
    assert_close(got, want)
    seed = torch.randn(16, 128)
    assert_close(*(torch.autograd.grad(result, x, seed) for result in (got, want)))


def test_a_captured_softmax_of_a_masked_row_with_a_bias_of_zeros_is_uniform(compiled):
    masked = topsc.fuse(lambda x: (x * 0.3 + torch.zeros(16, 64)).softmax(-1))
    assert_close(masked(torch.full((16, 64), LOWEST)), torch.full((16, 64), 1 / 64))


def test_backward_divides_as_forward_did_though_only_forward_compares(compiled):
    """It reads the row's peak from forward, and a quotient that is a last bit above that would overflow."""
    op = topsc.loads("op f(x: [N, D], y: [N, D]) { q = x / y\n return logsumexp(q, 1), floor(q) }").f
    y = torch.arange(1.0, 65)[:, None].repeat(1, 512)
    x = (y * -(2.0**100)).requires_grad_()
    (gradient,) = torch.autograd.grad(op(x, y)[0].sum(), x)
    assert_close(gradient, 1 / 512 / y)


@pytest.mark.parametrize(
    "text",
    [
        "x * s - min(x * s)",
        "sqrt(x * s - min(x * s)) >= 0",
        "sqrt(x * s - min(x) * s) >= 0",
        "x * s - floor(x * s)",
        "x * s == max(x * s)",
        "x * x - y * y == 0",
        "1 / (x * s + y * s)",
        "floor(x * 1e-40)",
        "floor(x * 1e7 + 0.5)",
    ],
)
def test_a_product_is_rounded_for_all_its_readers(text, compiled):
    x = torch.randn(16, 64)
    assert_same_bits(*both(text, x=x, y=-x, s=0.3))


@pytest.mark.parametrize(
    "text", ["sqrt(x * x - y * y)", "sqrt(1 - x / y * (x / y))", "sqrt(x * s - min(x) * s)", "sqrt(y * y + x * x * s)"]
)
def test_a_root_is_not_taken_of_a_rounding_error(text, compiled):
    x = torch.randn(16, 64)
    assert_close(*both(text, x=x, y=-x, s=0.3 if "min" in text else -1.0))


@pytest.mark.parametrize(
    "text",
    [
        "floor(x / y)",
        "cast(x / y, i32)",
        "x / y >= whole",
        "sign(x / y - whole)",
        "x / y % 1",
        "(x / y) // 1",
        "floor(flip(concat([x / y, y], 1), 0) * 2 + 1)",
        "floor(max(x / y))",
        "exact(x / y)",
        "(-1) ** (x / y)",
        "floor(sqrt(y * y))",
        "floor(y ** (whole * 0 + 3))",
        "cast(cast(x / y * 0.0625, f8e4m3), f32)",
    ],
)
def test_a_whole_quotient_stays_whole_on_its_way_to_a_step(text, compiled):
    y, whole = torch.meshgrid(torch.arange(1.0, 65), torch.arange(1.0, 257), indexing="ij")
    assert_same_bits(*both(text, x=whole * y, y=y.contiguous(), whole=whole.contiguous()))


@pytest.mark.parametrize("text", ["max(x / y)", "maximum(x / y, whole)", "abs(x / y - whole)"])
def test_quotients_that_tie_share_the_gradient(text, compiled):
    whole, y = (t.contiguous() for t in torch.meshgrid(torch.arange(1.0, 17), torch.arange(1.0, 129), indexing="ij"))
    x = (whole * y).requires_grad_()
    assert_close(*(torch.autograd.grad(result.sum(), x) for result in both(text, x=x, y=y, whole=whole)))


def test_a_captured_round_of_a_product_sends_ties_to_even(compiled):
    x = (torch.arange(-1024.0, 1024) + 0.5) / 10
    assert_same_bits(topsc.fuse(lambda x: torch.round(x * 10) + 1)(x), torch.round(x * 10) + 1)


def test_captured_min_max_quantising_gives_eagers_levels(compiled):
    def levels(x):
        low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
        return ((x - low) / (high - low) * 255).to(torch.uint8)

    x = torch.randn(256, 64)
    assert_same_bits(topsc.fuse(levels)(x), levels(x))


def floor_after_a_break(q):
    torch._dynamo.graph_break()
    return q.floor()


@pytest.mark.parametrize("step", [torch.frac, lambda q: q.sort().values.int(), floor_after_a_break])
def test_a_captured_quotient_is_exact_for_a_step_outside_its_region(step, compiled):
    y, whole = (t.contiguous() for t in torch.meshgrid(torch.arange(1.0, 65), torch.arange(1.0, 65), indexing="ij"))
    assert_same_bits(topsc.fuse(lambda x, y: step(x / y * 2))(whole * y, y), step(whole * 2))


def test_a_whole_power_of_an_f64_is_whole(compiled):
    powers = torch.arange(16.0, dtype=torch.float64)[None]
    assert op_of("cast(10 ** z, i64)", "z")(powers).tolist() == [[10**k for k in range(16)]]


def test_a_captured_logarithm_of_a_power_of_its_base_is_whole(compiled):
    twos, tens = torch.arange(-126.0, 128), torch.arange(11.0)
    exponents = topsc.fuse(lambda a, b: (a.log2().ceil() + 1, a.log2().floor() + 1, b.log10().floor() + 1))
    assert_same_bits(exponents(2**twos, 10**tens), (twos + 1, twos + 1, tens + 1))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_remainder_is_exact_whatever_the_quotient(dtype, compiled):
    whole = torch.int32 if dtype is torch.float32 else torch.int64
    x, y = torch.randint(torch.iinfo(whole).min, torch.iinfo(whole).max, (2, 8, 512), dtype=whole).view(dtype)
    tiny = torch.finfo(dtype).tiny
    x[0], y[:2], y[2] = torch.randn(512, dtype=dtype) * tiny, torch.randn(512, dtype=dtype) * tiny / 999, x[2] / 7
    want = torch.from_numpy(x.numpy() % y.numpy())  # PyTorch's vector kernel gives NaN where the quotient overflows
    assert_same_bits(op_of("x % y", "x", "y")(x, y), want)


def test_the_remainder_of_a_number_has_the_sign_of_its_divisor(compiled):
    assert_same_bits(*both("7 % y, 7 // y", y=torch.tensor([[0.1, 0.001, -0.1]], dtype=torch.float64)))


@pytest.mark.parametrize(
    ("name", "function"),
    [(name, getattr(torch, name)) for name in ("exp", "exp2", "expm1", "sigmoid", "tanh", "erf")]
    + [("silu", F.silu), ("softplus", lambda x: F.softplus(x, threshold=100))],
)
def test_functions_built_on_exp_are_within_six_epsilons(name, function, compiled):
    x = torch.cat([torch.linspace(-80, 80, 8192), torch.linspace(-2, 2, 8192)])[None]
    limit = 6 * torch.finfo(torch.float32).eps
    assert_close(op_of(f"{name}(x)", "x")(x).double(), function(x.double()), rtol=limit, atol=0)


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "erf"])
def test_a_saturating_function_is_exact_at_0_and_at_its_ends(name, compiled):
    x = torch.tensor([[0.0, -0.0, 20, 1e30, -200, -1e30, torch.inf, -torch.inf, torch.nan]])
    got, want = op_of(f"{name}(x)", "x")(x), getattr(torch, name)(x)
    assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got[:, :-1].signbit(), want[:, :-1].signbit())


@pytest.mark.parametrize("shift", [-3, 2, 2**31 - 2, 2**32, -(2**32) + 1])
def test_positions_are_compared_in_32_bits_only_where_they_fit(shift, compiled):
    op = topsc.loads("op f(x: [S, K], by: int) { return where(arange(K) <= arange(S)[:, None] + by, x, 0) }").f
    x = torch.randn(5, 9)
    assert torch.equal(op(x, 0), x.tril())
    assert torch.equal(op(x, shift), x.where(torch.arange(9) <= torch.arange(5)[:, None] + shift, 0))


def test_exp_keeps_subnormal_results(compiled):
    assert_close(*both("log(exp(x))", x=torch.linspace(-95, -85, 64)[None]), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("text", "has"),
    [("x * y + s", "fma.rn"), ("s - x * y", "fma.rn"), ("x / y", "div.full"), ("softmax(x / s)", "div.full")]
    + [(f"{name}(x) * y + s", "div.full") for name in ("rms_norm", "layer_norm")]
    + [("silu(x) * y + s", "rsqrt.approx")],
)
def test_the_fast_forms_stay_where_no_step_follows(text, has):
    x = torch.empty(96, 96, device="meta", requires_grad=True)
    report = op_of(text, "x", "y", "s").inspect(x, x.detach(), 0.3)
    assert has in report.forward[0].ptx
    assert not any("div.rn" in launch.ptx for launch in report.forward + report.backward)
