"""Whatever a spec calls things, and whatever its comments say, stays text in the exported module."""

import ast
import builtins
import random

import pytest
import torch
from standalone import agree, export, exported, leaf, spaced

OWNED = [
    *("tl", "torch", "triton", "math", "numbers", "lambda", "class", "len", "max", "int", "float", "list", "self"),
    *("x_ptr", "BLOCK_D", "FLOAT", "pid", "grid", "num_warps", "debug", "out", "d_out", "grad_out", "ctx", "device"),
    *("dtype", "rows", "lead", "count", "programs", "_tensor", "_FLOATS", "__x", "__class__", "l", "größe", "宽"),
]
QUICK = ["tl", "torch", "lambda", "x_ptr", "d_out", "_tensor", "größe"]
HOSTILE = [
    '"""; raise SystemExit("escaped") #',
    "''' + __import__('builtins').__dict__.setdefault('escaped', 'yes') + '''",
    'ends with a quote"',
    "ends with a backslash \\",
    "\\N{bad} \\x {braces} %s \\u12",
    "-*- coding: utf-7 -*- +AAo-raise SystemExit",
    "ruff: noqa",
    "\N{GREEK SMALL LETTER ALPHA} \N{MULTIPLICATION SIGN} 2 \N{EN DASH} " + "宽" * 70,
    "breaks \x0c \x1c \x85 \u2028 raise SystemExit \u202e",
]


def named(name):
    """The name for an op, a tensor, a size, a number and a local."""
    spec = f"""
    op as_tensor({name}: [..., D], y: [D]) {{ return softmax({name} * y) }}
    op as_size(x: [N, 2*{name}]) {{ a, b = split(x, axis=1); return a * b * {name} }}
    op as_number(x: [N, D], {name}: float = 2.0) {{ return x * {name} }}
    op as_local(x: [N, D]) {{ {name} = exp(x); return {name} * {name}, {name} }}
    op {name}(x: [N, D]) {{ return -x }}
    """
    return spec, "N=2", "D=8"


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in OWNED])
@exported(named)
def test_a_name_that_python_triton_or_the_module_owns_works(kernels, name):
    for x in (leaf(2, 8), spaced(leaf(3, 6))):
        half = x.shape[1] // 2
        agree(kernels.as_tensor, lambda x, y: (x * y).softmax(-1), x, leaf(2 * half))
        agree(kernels.as_size, lambda x, half=half: x[:, :half] * x[:, half:] * half, x)
        agree(kernels.as_number, torch.mul, x, 3.0)
        agree(kernels.as_local, lambda x: (x.exp() ** 2, x.exp()), x)
        if name not in ("tl", "torch", "triton", "math", "numbers", "__class__"):
            agree(getattr(kernels, name), torch.neg, x)


@exported("op torch(x: [N], lambda: float) { return x * lambda }")
def test_an_op_or_parameter_whose_name_cannot_stay_gets_an_underscore(kernels):
    assert kernels.torch_(torch.ones(1), lambda_=2.0).item() == 2


def commented(text):
    escaped = text.replace("\\", "").replace('"', "")
    spec = f"""
    # {text}
    op noted(x: [N, D]) {{
        require D > 1, "{escaped}"
        y = exp(x)  # {text}
        return (y  # {text}
            + y * x)
    }}
    """
    return (spec,)


@pytest.mark.parametrize("text", HOSTILE)
@exported(commented)
def test_comments_and_messages_stay_text(kernels, text):
    agree(kernels.noted, lambda x: x.exp() + x.exp() * x, leaf(2, 3))
    assert text.split()[0] in kernels.noted.__doc__
    assert not text.isprintable() or text in kernels.noted.__doc__
    with pytest.raises(ValueError, match=r"noted: it needs .* D = 1"):
        kernels.noted(leaf(2, 1))
    assert not hasattr(builtins, "escaped")


@pytest.mark.parametrize(
    "name", ['a"""b', "a\nraise SystemExit\n", "a\\", "coding: utf-7", "größe\udcff", "def f(", "a" * 200]
)
def test_a_file_name_stays_text(tmp_path, name):
    def skeleton(file):
        file.write_text("op f(x: [N]) { return -x }")
        tree = ast.parse(export(tmp_path, file).read_bytes())
        return [type(node) for node in ast.walk(tree)]

    assert skeleton(tmp_path / f"{name}.tops") == skeleton(tmp_path / "plain.tops")


def test_any_text_survives_as_a_string_and_as_a_docstring():
    from topsc.dsl.text.wrap import laid_out
    from topsc.export.writers.python import docstring, quoted

    source = random.Random(0)
    for _ in range(2000):
        text = "".join(source.choices(['"', '"', "\\", "'", "a", ", ", "(", "#", "\n", "é", "\0", "x" * 50], k=9))
        call = "\n".join(laid_out([f"f({quoted(text)}, {'a, ' * 40}{quoted(text)})"]))
        arguments = ast.parse(call).body[0].value.args
        assert arguments[0].value == arguments[-1].value == text
        (statement,) = ast.parse("\n".join(laid_out(docstring(text)))).body
        assert statement.value.value.split() == text.split()


def test_folding_keeps_a_statements_meaning_and_fits_the_width():
    from topsc.dsl.text.wrap import WIDTH, laid_out

    source = random.Random(0)

    def expression(depth):
        if not depth:
            return source.choice(["name", "a_longer_name", "x[:, None]", "12"])
        parts = [expression(source.randrange(depth)) for _ in range(source.randint(2, 5))]
        form = source.choice(["f({})", "({})", "[{}]"])
        return form.format(source.choice([", ", " + ", " and ", " & ", " * ", " - "]).join(parts))

    for _ in range(300):
        form = source.choice(["y = {} + {}", "y += {} * {}", "if {} and {}:", "return {}, {}", "f({}, k={})"])
        lines = [form.format(expression(4), expression(3)), *["    pass"] * form.endswith(":")]
        folded = laid_out(lines)
        assert ast.dump(ast.parse("\n".join(folded))) == ast.dump(ast.parse("\n".join(lines)))
        assert max(map(len, folded)) <= WIDTH


def test_a_comment_that_looks_like_a_kernel_changes_no_host_code(tmp_path):
    def code(comment):
        (folder := tmp_path / str(len(comment))).mkdir()
        path = export(folder, f"op f(x: [N, D], s: str = 'a') {{\n    return x * 2  # {comment}\n}}")
        return ast.unparse(ast.parse(path.read_text()))

    assert code("tl.atomic_add(p, x), tl.multiple_of(p, 16)") == code("twice")
