"""A bad spec says where, what and what to do."""

import pytest

from topsc.dsl.check.module import load_text
from topsc.grammar.errors import SpecError

# A body, the text at the caret, and words of the error.
BODIES = [
    ("return sofmax(x)", "sofmax", "did you mean softmax?"),
    ("gate = x; return gaet", "gaet", "did you mean gate?"),
    ("return sum(x, dim=1)", "dim", "write axis="),
    ("return sum(x, keepdim=true)", "keepdim", "write keepdims="),
    ("return cat([x, x])", "cat", "write concat"),
    ("return chunk(x, 2)", "chunk", "parts=K"),
    ("return x.sum()", "x.sum", "write sum(x"),
    ("return torch.exp(x)", "torch", "drop the prefix"),
    ("return x @ y", "@", "left to PyTorch"),
    ("z = x", "f(", "return z"),
    ("return x; z = x", "z", "after the return"),
    ("return exp(x", "(x", "never closed"),
    ("return concat([x, x)", "[x", "never closed"),
    ("if N: return x", "if", "no `if` statement"),
    ("return 2x", "x", "2*H"),
    ("return x + y", "+", "x is [N, D], but y is [M, D]"),
    ("return concat([x, y], axis=1)", "y]", "did you mean axis=0?"),
    ("return concat([x, x[0]])", "x[0]", "differ in rank"),
    ("return concat([sum(x), sum(x)])", "[sum", "use stack"),
    ("return concat([])", "[]", "empty"),
    ("return concat([x, x], axis=1, order='NCHW')", "'NCHW", "not both"),
    ("return concat3d([x, x], 0)", "x, x", "rank 3"),
    ("return split(x, 2)", "2", "parts=2"),
    ("return split(x, [N, N])", "[N", "add up to 2*N"),
    ("a, b = split(x, parts=3); return a", "a, b", "2 names on the left, but 3 values"),
    ("return sum(x, 2)", "2", "axis 2 is out of range for x, which has rank 2"),
    ("return sum(x, [1, -1])", "[1", "repeated"),
    ("return reshape(x, [M, D])", "[M", "D*N elements"),
    ("return reshape(x, [N, D / 2, 2])", "D /", "write //"),
    ("return permute(x, [0, 0])", "[0", "each axis once"),
    ("return x[:N + 1]", ":N", "out of range"),
    ("return x[::-1]", "::", "flip"),
    ("return x if x > 0 else y", "x if", "where("),
    ("return 1 - (x > 0)", "-", "~mask"),
    ("return mean(arange(N))", "arange", "needs floats"),
    ("return rearrange(x, 'a b -> a')", "'a", "only one side"),
    ("exp = x; return exp(x)", "exp(", "hides the op"),
    ("return f(x, y)", "f(x, y", "recursion"),
    ("return view(x + 1)", "view", "not a view"),
    ("return softmax(x, 4)", "softmax", "in softmax: axis 4"),
    ("a, (b, c) = x, x; return a", "b, c", "cannot be unpacked into 2 names"),
    ("return x * float('inf')", "float", "for a number, inf"),
    ("return x \u2212 1", "\u2212", "MINUS SIGN"),
]
FILES = [
    ("op f(x: [A * B]) { return x }", "A *", "cannot solve"),
    ("op f(x: fp16[N]) { return x }", "fp16", "write f16"),
    ("op f(x) { return x }", "x)", "needs a type"),
    ("op f(x: [..., N]) -> [..., 2*N] { return x }", "x }", "not 2*N"),
    ("op f(x: [..., D], w: [S, D]) { return x * w }", "*", "[..., S, D]"),
    ("op f(x: [B, C], w: [B]) { return x * w }", "*", "w[:, None]"),
    ("op f(x: [B, C], w: [H]) { return x * w }", "*", "different names"),
    ("def f(x: [N]): return x", "def", "op name("),
    ("op f(x: [N]) { return x", "{", "never closed"),
    ("op g(x: [N]) { return x[N - 1:3] }\nop f(x: [2]) { return g(x) }", "g(x) }", "inside g"),
]
CASES = [(f"op f(x: [N, D], y: [M, D]) {{ {body} }}", at, words) for body, at, words in BODIES] + FILES


@pytest.mark.parametrize(("text", "at", "words"), CASES, ids=[f"{i}-{case[2]}" for i, case in enumerate(CASES)])
def test_a_mistake_is_located_and_explained_once(text, at, words):
    with pytest.raises(SpecError) as caught:
        load_text(text)
    assert words in str(caught.value)
    assert len(caught.value.diagnostics) == 1
    assert text.split("\n")[caught.value.line - 1][caught.value.column - 1 :].startswith(at)


def test_all_mistakes_come_in_one_run():
    with pytest.raises(SpecError) as caught:
        load_text(
            "op f(x: [N]) {\n a = nope\n b = x +* 2\n c = exp(x\n d = x\n return a + b + c + d + e\n}\nop g(x) {}"
        )
    assert [diagnostic.span.line for diagnostic in caught.value.diagnostics] == [2, 3, 4, 6, 8]


def test_a_requirement_that_only_a_call_can_work_out_is_listed_too():
    spec = load_text("op f(x: [A, B]) { require A == 1 or A == B; return x }").ops["f"]
    assert spec.conditions == ("A == 1 or A == B (required)",)


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        ("concat(x, y)", "concat([x, y])"),
        ("concat(x, y, axis=1)", "concat([x, y], axis=1)"),
        ("concat(x, -y, 1)", "concat([x, -y], 1)"),
        ("concat(z, z, axis=1)", "concat([z, z], axis=1)"),
        ("stack(x, y, x, y)", "stack([x, y, x, y])"),
        ("own(x, y)", "own([x, y])"),
    ],
)
def test_tensors_that_are_given_one_by_one_get_a_hint_at_a_list(call, hint):
    with pytest.raises(SpecError) as caught:
        load_text(f"op own(parts: list) {{ return parts }}\nop f(x: [N, D], y: [N, D], z: tensor) {{ return {call} }}")
    assert hint in str(caught.value)
