"""`@topsc.op` on functions and methods, and the modules that have one."""

import copy
import inspect
import io
import pickle
import re
import runpy
import textwrap
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import topsc

GATE = """
op gate(x: [..., 2*H], scale: [H], bias: [H] = None, gain: float = 1.0) {
    g, u = split(x, axis=-1)
    y = silu(g) * u * scale * gain
    return y if bias is None else y + bias
}
"""


class Mlp(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.up = nn.Linear(width, 2 * width)
        self.scale = nn.Parameter(torch.randn(width))
        self.bias = nn.Buffer(torch.randn(width))
        self.gain = 0.5

    @topsc.op(GATE)
    def gate(self, x): ...

    def forward(self, x):
        return self.gate(self.up(x))

    def in_pytorch(self, x):
        g, u = self.up(x).chunk(2, -1)
        return F.silu(g) * u * self.scale * self.gain + self.bias


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))

    @topsc.op("op scale(x: [N, D], weight: [D]) { return x * weight }")
    def forward(self, x): ...


@topsc.op("op affine(x: [N], a: float, b: float = 7.0, c: float = 1.0) { return a * x + b + c }")
def affine(a: float, /, x: torch.Tensor, *, b=2.0, out=None) -> torch.Tensor:
    """Scales and shifts."""
    raise AssertionError("only topsc.verify runs the body")


X = torch.arange(4.0)


def assert_trains_as_pytorch(model, call=None, rows=3):
    x = torch.randn(rows, 4, dtype=model.scale.dtype, requires_grad=True)
    leaves = [x, *model.parameters()]
    got, want = (model if call is None else call)(x), model.in_pytorch(x)
    assert_close((got, torch.autograd.grad(got, leaves, want)), (want, torch.autograd.grad(want, leaves, want)))


def run_file(path, text):
    path.write_text("import topsc\n" + textwrap.dedent(text).lstrip("\n"))
    return runpy.run_path(str(path))


def test_a_method_takes_parameters_buffers_and_attributes_from_self(each_backend):
    model = Mlp()
    assert_trains_as_pytorch(model)
    model.gain, model.scale = 3.0, nn.Parameter(torch.randn(4))
    assert_trains_as_pytorch(model)


def test_a_function_keeps_its_own_signature_defaults_and_docstring():
    assert_close((affine(3, X), affine(3, x=X, b=0)), (3 * X + 3, 3 * X + 1))
    assert (affine.__name__, affine.__doc__, affine.__module__) == ("affine", "Scales and shifts.", __name__)
    assert str(inspect.signature(affine)) == "(a: float, /, x: torch.Tensor, *, b=2.0, out=None) -> torch.Tensor"
    assert "gate(x: [..., 2*H]" in Mlp.gate.__doc__ and isinstance(Mlp().gate.op, topsc.Op)
    with pytest.raises(TypeError, match=r"affine\(\) missing 1 required positional argument: 'x'"):
        affine(3)


def test_out_is_handed_on():
    out = torch.zeros(8)
    affine(1, X, out=out[::2])
    assert out.tolist() == [3, 0, 4, 0, 5, 0, 6, 0]


def test_a_default_stands_in_for_a_missing_attribute_and_else_it_is_an_error():
    model, x = Mlp(), torch.randn(8)
    del model.bias, model.gain
    assert_close(model.gate(x), F.silu(x[:4]) * x[4:] * model.scale)
    del model.scale
    with pytest.raises(topsc.ShapeError, match="gate: scale is neither an argument nor an attribute of this Mlp"):
        model.gate(x)


def test_lists_the_training_flag_and_other_kinds_of_method():
    class Joiner(nn.Module):
        tail = X

        @topsc.op("op f(xs: list, extra: list, training: bool) { return concat(xs + extra) * (2 if training else 1) }")
        def forward(self, *xs): ...

        @classmethod
        @topsc.op("op f(x: [N], tail: [M]) { return concat([x, tail]) }")
        def extend(cls, x): ...

        @topsc.op("op f(x: [N]) { return -x }")
        @staticmethod
        def negate(x): ...

    model = Joiner()
    model.extra = nn.ParameterList([torch.ones(1)])
    assert model(X[:1], X[3:]).tolist() == [0, 6, 2] and model.eval()(X[3:]).tolist() == [3, 1]
    assert Joiner.extend(X[3:]).tolist() == [3, 0, 1, 2, 3] and model.negate(X).tolist() == [0, -1, -2, -3]


def test_a_spec_may_be_a_loaded_op_or_a_file_beside_the_python_file(tmp_path):
    (tmp_path / "my ops.tops").write_text("op double(x: [N]) { return 2 * x }\nop triple(x: [N]) { return 3 * x }")
    made = run_file(
        tmp_path / "model.py",
        """
        @topsc.op("my ops.tops:triple")
        def named(x): ...
        @topsc.op("my ops.tops")
        def double(x): ...
        @topsc.op(named.op)
        def loaded(x): ...
        @topsc.op('import "my ops.tops"\\nop next(x: [N]) { return x + 1 }\\nop f(x: [N]) { return next(double(x)) }')
        def last(x): ...
        """,
    )
    assert [made[name](X)[1].item() for name in ("named", "double", "loaded", "last")] == [3, 2, 3, 3]


@pytest.mark.parametrize(
    ("text", "where"),
    [
        ('\n\n@topsc.op("op f(x: [N]) { return y }")\ndef f(x): ...', "2:34"),
        ('class M:\n  @topsc.op("""\n    op f(x: [N]) {\n      return y\n    }""")\n  def f(self, x): ...', "5:14"),
        ('S = """\\\nop f(x: [N]) {\n return y }"""\n\n@topsc.op(S)\ndef f(x): ...', "4:9"),
        (
            'import textwrap\n@topsc.op(textwrap.dedent("""\n  op f(x: [N]) {\n    return y }"""))\ndef f(x): ...',
            "5:12",
        ),
        ('@topsc.op(\n  "op f(x: [N]) {\\n"\n  " return y }"\n)\ndef f(x): ...', "4:12"),
        ("name = 'y'\n@topsc.op(f'op f(x: [N]) {{ return {name} }}')\ndef f(x): ...", "3: in its spec:1:23"),
    ],
    ids=["one line", "indented", "a constant", "dedented", "joined", "formatted"],
)
def test_a_mistake_in_an_inline_spec_points_into_the_python_file(tmp_path, text, where):
    with pytest.raises(topsc.SpecError, match="^" + re.escape(f"{tmp_path / 'model.py'}:{where}: error:")):
        run_file(tmp_path / "model.py", text)


@pytest.mark.parametrize(
    ("spec", "header", "message"),
    [
        ("op f(x: [N], w: [N]) { return x * w }", "x", "f does not take w, which the op needs"),
        ("op f(x: [N], eps: float = 1) { return x }", "x, esp", "(?s)f takes esp, but .* did you mean eps"),
        ("op f(x: [N]) { return x }", "self, x, mask=None", "f takes mask, but the op has no parameter"),
        ("op f(x: [N]) { return x }", "*args", r"f takes \*args, but arguments go to the op by name"),
        ("", "x", "this spec has no op f"),
        ("two.tops:c", "x", "two.tops has no op c; its ops are a, b"),
        ("two.tops", "x", "two.tops has no op f; its ops are a, b"),
        ("none.tops:f", "x", "no such file: .*none.tops"),
    ],
)
def test_a_function_that_does_not_fit_its_spec_is_refused_where_it_is_defined(tmp_path, spec, header, message):
    (tmp_path / "two.tops").write_text("op a(x: [N]) { return x }\nop b(x: [N]) { return x }")
    with pytest.raises(topsc.SpecError, match=message) as caught:
        run_file(tmp_path / "model.py", f"@topsc.op({spec!r})\ndef f({header}): ...")
    assert str(caught.value).startswith(f"{tmp_path / 'model.py'}:2: error:")


def test_a_forgotten_spec_and_a_class_get_the_way_out():
    with pytest.raises(TypeError, match=r"not function; write @topsc\.op\("):
        topsc.op(lambda x: x)
    with pytest.raises(TypeError, match="put it on the forward method"):
        topsc.op(GATE)(Mlp)


def test_a_bad_calls_traceback_passes_through_the_decorators_line():
    with pytest.raises(topsc.ShapeError, match="scale") as caught:
        Mlp().gate(torch.ones(6))
    frames = [(frame.name, frame.line) for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__]
    assert frames[-1] == ("gate", "@topsc.op(GATE)")


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    assert b"topsc" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_a_copy_of_a_module_reads_its_own_parameters(duplicate):
    model = Mlp()
    model(torch.randn(3, 4))
    twin = duplicate(model)
    twin.scale.data.mul_(2)
    assert list(twin.state_dict()) == ["scale", "bias", "up.weight", "up.bias"]
    assert_trains_as_pytorch(twin)


def test_a_module_follows_to_and_may_be_built_on_the_meta_device(interpreted):
    with torch.device("meta"):
        model = Mlp()
        assert model(torch.empty(3, 4)).is_meta
    model.to_empty(device="cpu").load_state_dict(Mlp().state_dict())
    assert_trains_as_pytorch(model)
    assert_trains_as_pytorch(model.to(torch.float64))


def test_hooks_parametrizations_and_functional_calls_reach_a_decorated_forward():
    model, x, seen = Scale(), torch.randn(3, 4, requires_grad=True), []
    assert_close(torch.func.functional_call(model, {"weight": X}, x), x * X)
    weight = model.weight
    nn.utils.parametrize.register_parametrization(model, "weight", nn.Tanh())
    model.register_forward_pre_hook(lambda module, args: args[0] + 1)
    model.register_forward_hook(lambda module, args, result: 2 * result)
    model.register_full_backward_hook(lambda module, inputs, results: seen.append(inputs[0]))
    result = model(x)
    result.sum().backward()
    assert_close((result, seen), (2 * (x + 1) * weight.tanh(), [2 * weight.tanh().expand(3, 4)]))


def test_a_decorated_module_compiles_whole_and_exports(interpreted):
    torch.compiler.reset()
    model = Mlp()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_trains_as_pytorch(model, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_as_pytorch(model, compiled, rows=7)
    model.gain = 2.0
    assert_trains_as_pytorch(model, compiled)
    x = torch.randn(3, 4)
    assert_close(torch.export.export(model, (x,)).module()(x), model.in_pytorch(x))
    assert_close(torch.compile(affine, fullgraph=True, backend="aot_eager")(3.0, X), 3 * X + 3)
    model = Scale()
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), x * model.weight)
