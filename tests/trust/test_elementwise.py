"""Every element-wise op and conversion, in every dtype and on special values: as PyTorch has it, and it compiles."""

import math

import pytest
import torch
import torch.nn.functional as F

import topsc

FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
INTEGERS = {"u8": torch.uint8, "i8": torch.int8, "i16": torch.int16, "i32": torch.int32, "i64": torch.int64}
EIGHTS = {"f8e4m3": torch.float8_e4m3fn, "f8e5m2": torch.float8_e5m2}
DTYPES = {"bool": torch.bool, **INTEGERS, **EIGHTS, **FLOATS}

FUNCTIONS = ["exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid"]
COMPARISONS = ["==", "!=", "<", "<=", ">", ">="]


def _either_way(function):
    return lambda a, b: function(*(x if torch.is_tensor(x) else torch.tensor(x, dtype=_kind(x)) for x in (a, b)))


def _kind(number):
    return torch.float64 if isinstance(number, float) else None


IN_PYTORCH = {
    **{
        name: getattr(torch, name)
        for name in [*FUNCTIONS, "abs", "sign", "floor", "ceil", "round", "where", "clamp", "relu"]
    },
    **{"maximum": _either_way(torch.maximum), "minimum": _either_way(torch.minimum)},
    **{"silu": F.silu, "gelu": F.gelu, "softplus": F.softplus, "cast": torch.Tensor.to, **DTYPES},
    **{"inf": math.inf, "nan": math.nan, "true": True, "false": False},
}


def special_values(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        return torch.tensor([0, 1, 2, 3, 7, 64, 100, -1, -2, -3, -7, low + 1, high - 1, high, high // 3]).to(dtype)
    info = torch.finfo(dtype)
    sizes = [0, info.tiny, 1e-9, 1e-3, 0.1, 0.3, 0.45, 0.5, 1, 1.5, 2, 3, 7.25, 21, 100, 12345678, info.max, math.inf]
    return torch.tensor([*sizes, *(-float(size) for size in sizes), math.nan], dtype=torch.float64).to(dtype)


def pairs(dtype):
    values = special_values(dtype)
    return values.repeat_interleave(len(values)), values.repeat(len(values))


def expressions(name):
    """`a` and `b` are tensors, `d` is `b` with no integer zero, `z` is 0-d, `n` is an int and `s` a float."""
    every = [f"a {op} b" for op in ("+", "*", "/", *COMPARISONS)] + ["maximum(a, b)", "minimum(a, b)"]
    every += ["where(a > b, a, b)", "where(a > b, a, z)", "a + z", "z * z + a", "~((z > z) | (a > b))"]
    if name not in EIGHTS:
        every += [f"{function}(a)" for function in FUNCTIONS] + ["a * s", "a + n", "a < s", "a == n", "2.5 / a"]
    if name == "bool":
        return [*every, "a & b", "a | b", "a ^ b", "~a", "sign(a)", "a & true", "a | false", "a + true", "a * 3"]
    every += ["a - b", "a // d", "a % d", "-a", "abs(a)", "sign(a)", "floor(a)", "relu(a)", "clamp(a, 1, 7)"]
    every += ["ceil(a)", "round(a)"]
    every += [f"a {op} 3" for op in ("+", "-", "*", "//", "%", *COMPARISONS)] + ["3 - a", "7 // d", "7 % d", "a // n"]
    every += ["maximum(a, 2)", "minimum(2, a)", "where(a > b, 2, a)", "a - (b - a)", "-(a * b)", "-(-a)", "a % n"]
    every += [f"a ** {power}" for power in (0, 1, 2, 3, 4, 7, 11)]
    if name in INTEGERS:
        every += ["a & b", "a | b", "a ^ b", "~a", "a & 5", "6 | a", "a ** (b & 7)", "3 ** (b & 63)", "a ** n"]
        every += ["a << b", "a >> b", "a << 3", "a >> n", "1 << b"]
        return every + ["a ** b", "a // -3", "a % -3", "a * -1"] * (name != "u8")
    every += [f"a ** {power}" for power in (0.5, -0.5, -1, -2, -3, 1.5, -2.5, "b", "s", "n")] + ["2 ** a", "0.3 ** a"]
    every += [f"a * {number}" for number in ("-0.0", "0.1", "1e-40", "1e39", "inf", "-inf", "nan")]
    return [*every, "a // -0.3", "a % -0.3", "where(a > b, -inf, a)", "silu(a)", "softplus(a)"]


def call_of(name):
    dtype = DTYPES[name]
    a, b = pairs(dtype)
    d = b if dtype.is_floating_point else torch.where(b == 0, torch.ones_like(b), b)
    arguments = {"a": a, "b": b, "d": d, "z": special_values(dtype)[1].clone(), "n": 5, "s": 0.7}
    head = "op f(a: [N], b: [N], d: [N], z: [], n: int, s: float)"
    return topsc.loads(f"{head} {{ return {', '.join(expressions(name))} }}").f, arguments


def widened(value):
    return value.float() if torch.is_tensor(value) and value.is_floating_point() and value.itemsize < 4 else value


def saturated(value, dtype, backend):
    """Kernels saturate at f8e4m3's largest value, as PyTorch 2.13 does. PyTorch 2.11 gives NaN there."""
    if dtype is not torch.float8_e4m3fn or backend == "torch":
        return value
    return (value if value.dtype is torch.float64 else value.float()).clamp(-448, 448)


def wrong(got, expected, arguments, ulps):
    """Where two tensors differ by more than some roundings of `got`'s dtype, as a line of text."""
    if got.is_floating_point():
        info, wide = torch.finfo(got.dtype), torch.finfo(widened(got).dtype)
        tolerance = info.eps * (got.itemsize < 4 and ulps > 0) + ulps * wide.eps
        got, expected = got.double(), expected.to(got.dtype).double()
        same = torch.isclose(got, expected, rtol=tolerance, atol=info.tiny * (ulps > 0), equal_nan=True)
        same &= (got.signbit() == expected.signbit()) | (got != 0) | (expected != 0)
    else:
        same = got == expected
    places = (~same).nonzero()[:4, 0].tolist()
    return "; ".join(
        f"{[x[at].item() for x in arguments]}: {got[at].item()}, not {expected[at].item()}" for at in places
    )


@pytest.mark.parametrize("name", DTYPES)
def test_each_op_gives_what_pytorch_gives(name, each_backend):
    op, arguments = call_of(name)
    scope = IN_PYTORCH | {key: widened(value) for key, value in arguments.items()}
    faults = {}
    for text, got in zip(expressions(name), op(**arguments), strict=True):
        expected = eval(text, scope)
        if text == "relu(a)":  # the sign of its zero differs among PyTorch's own kernels
            expected = expected.abs()
        if text in ("maximum(a, b)", "minimum(a, b)") and got.is_floating_point() and each_backend != "torch":
            a, b = scope["a"], scope["b"]  # 0 is above -0 in IEEE 754; on the CPU, PyTorch's own kernels differ
            expected = torch.where(a == b, torch.where(a.signbit() == (text[1] == "a"), b, a), expected)
        if "%" in text and got.is_floating_point():  # PyTorch's vector kernel gives NaN where the quotient overflows
            quotient = eval(text.replace("%", "/"), scope)
            expected = torch.where(
                expected.isnan() & quotient.isinf() & widened(got).isfinite(), widened(got), expected
            )
        if text == "a ** b" and name in FLOATS:  # a power within its error of the largest float may overflow
            got, expected = (x.clamp(torch.finfo(got.dtype).min, torch.finfo(got.dtype).max) for x in (got, expected))
        if name not in EIGHTS:
            assert got.dtype == eval(text, IN_PYTORCH | arguments).dtype, text
        # A power's error grows with the logarithm of its size.
        ulps = math.log(torch.finfo(expected.dtype).max) if "**" in text and expected.is_floating_point() else 4
        if fault := wrong(got, saturated(expected, got.dtype, each_backend), [scope["a"], scope["b"]], ulps):
            faults[text] = fault
    assert not faults, "\n".join(f"{text} at {fault}" for text, fault in faults.items())


def convertible(source):
    """Every value of a small dtype; else special values, and those on and beside each tie of the narrow floats."""
    if source is torch.bool:
        return special_values(source)
    if source.itemsize == 1:
        return torch.arange(256).to(torch.uint8).view(source)
    if not source.is_floating_point:
        return torch.cat([special_values(source), torch.tensor([257, 259, 2049, 2051, 2**24 + 1, -465]).to(source)])
    ties = [torch.tensor([464.0, 480, 61440, 65520, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 2**-25, 255.9, 300.5])]
    for narrow in EIGHTS.values():
        steps = torch.arange(127).to(torch.uint8).view(narrow).float()
        ties += [steps, (steps[1:] + steps[:-1]) / 2]
    points = torch.cat(ties).to(source)
    near = torch.cat([points * (1 + step * torch.finfo(source).eps) for step in (-1, 0, 1)])
    return torch.cat([special_values(source), near, -near])


def conversions():
    return topsc.loads(f"op f(a: [N]) {{ return {', '.join(f'cast(a, {name})' for name in DTYPES)} }}").f


@pytest.mark.parametrize("name", DTYPES)
def test_each_conversion_rounds_as_pytorch_does(name, each_backend):
    a = convertible(DTYPES[name])
    faults = {}
    for dtype, got in zip(DTYPES.values(), conversions()(a), strict=True):
        assert got.dtype == dtype
        defined = torch.ones(len(a), dtype=torch.bool)
        if a.is_floating_point() and dtype in INTEGERS.values():  # C leaves the others undefined
            defined = a.double().abs() < (2**63 if dtype is torch.int64 else 2**31)
        expected = widened(saturated(a, dtype, each_backend).to(dtype))[defined]
        if fault := wrong(widened(got)[defined], expected, [widened(a)[defined]], ulps=0):
            faults[dtype] = fault
    assert not faults, "\n".join(f"{dtype} at {fault}" for dtype, fault in faults.items())


@pytest.mark.parametrize("name", ["f32", "f64"])
def test_functions_are_accurate_over_their_whole_range(name, interpreted):
    sizes = torch.cat([torch.logspace(-30, 1.9, 1500, dtype=torch.float64), torch.linspace(0, 2, 548)])
    a = torch.cat([sizes, -sizes]).to(DTYPES[name])
    op = topsc.loads(f"op f(a: [N]) {{ return {', '.join(f'{function}(a)' for function in FUNCTIONS)} }}").f
    for function, got in zip(FUNCTIONS, op(a), strict=True):
        assert not wrong(got, getattr(torch, function)(a.double()), [a], ulps=6), function


DIFFERENTIABLE = [f"{function}(a)" for function in [*FUNCTIONS, "abs", "sign", "floor", "relu", "softplus"]]
DIFFERENTIABLE += [f"a {op} b" for op in ("+", "-", "*", "/", "%", "**")] + ["maximum(a, b)", "minimum(a, b)"]
DIFFERENTIABLE += [f"a ** {power}" for power in (0, 1, 2, 3, 4, 0.5, -1, -2, 1.5)] + ["2 ** a", "0 ** a"]
DIFFERENTIABLE += ["clamp(a, -1, 2)", "clamp(a, b)", "clamp(a, None, b)", "clamp(a, b, b * b)", "where(a > b, a, b)"]
DIFFERENTIABLE += ["abs(a) ** -0.5"]


@pytest.mark.parametrize("text", DIFFERENTIABLE)
def test_gradients_at_kinks_zeros_and_infinities_are_pytorchs(text, each_backend):
    values = torch.tensor([0, 0.5, 1, 2, 3, 21, math.inf, -0.5, -1, -2, -3, -math.inf, math.nan], dtype=torch.float64)
    a, b = (x.requires_grad_() for x in (values.repeat_interleave(len(values)), values.repeat(len(values))))
    results = (
        topsc.loads(f"op f(a: [N], b: [N]) {{ return {text} }}").f(a, b),
        eval(text, IN_PYTORCH | {"a": a, "b": b}),
    )
    got, expected = (torch.autograd.grad(y, (a, b), torch.full_like(y, 1.5), materialize_grads=True) for y in results)
    sensible = ~(a.isnan() & (b > b * b) & ("b * b" in text))  # there PyTorch 2.14 counts the gradient twice
    for ours, theirs in zip(got, expected, strict=True):
        assert not wrong(ours[sensible] + 1, theirs[sensible] + 1, [a[sensible], b[sensible]], ulps=1000)


@pytest.mark.parametrize(("before_2_14", "at_a_number", "at_a_tensor"), [(True, 1, 1), (False, 0, 0.5)])
def test_clamps_gradient_at_a_bound_follows_pytorchs_version(before_2_14, at_a_number, at_a_tensor, monkeypatch):
    monkeypatch.setattr("topsc.dsl.builtins.clamp.bounds_are_inside", lambda: before_2_14)
    x = torch.tensor([-2.0, -1, 0, 1, 2], requires_grad=True)
    op = topsc.loads("op f(x: [N], b: []) { return clamp(x, -1, 1), clamp(x, -b, b) }").f
    for y, share in zip(op(x, torch.tensor(1.0)), (at_a_number, at_a_tensor), strict=True):
        assert y.tolist() == [-1, -1, 0, 1, 1]
        assert torch.autograd.grad(y.sum(), x, retain_graph=True)[0].tolist() == [0, share, 1, share, 0]


QUICK = {("bool", "sm_90"), ("u8", "gfx942"), ("f32", "sm_90")}


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        pytest.param(name, arch, marks=[] if (name, arch) in QUICK else [pytest.mark.slow])
        for name in DTYPES
        for arch in ("sm_90", "gfx942")
    ],
)
def test_each_op_and_conversion_compiles(name, arch):
    op, arguments = call_of(name)
    few = {key: value[:2] if torch.is_tensor(value) and value.dim() else value for key, value in arguments.items()}
    launches = [*op.inspect(**few, arch=arch).forward, *conversions().inspect(few["a"], arch=arch).forward]
    assert launches and all(launch.asm["cubin" if arch == "sm_90" else "hsaco"] for launch in launches)
