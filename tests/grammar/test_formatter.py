"""The formatter changes only white space, and nothing the second time."""

import random
from pathlib import Path

import pytest

from topsc.grammar import syntax
from topsc.grammar.errors import SpecError
from topsc.grammar.formatter import WIDTH, format_source
from topsc.grammar.lexer import tokenize
from topsc.grammar.parser import parse
from topsc.grammar.source import Source

EXAMPLES = {path.name: path.read_text() for path in sorted((Path(__file__).parents[2] / "examples").glob("*.tops"))}
ODD = """import "a.tops" # why
# not a docstring
; op f(x: [B|1, 2*H] = None, n: int = -1) -> [B] { require n is not None, 'a # b'; a, = x; op = 1 .real
return [-a ** -2 for a, b in zip(x[::-1, ..., :], (1,)) if not a], f(x, n=~1)[1:-1] } op g() { return ... }
"""


def formatted(text):
    return format_source(Source("spec.tops", text))


def meaning(text):
    """Tokens, the ends of statements, comments and docstrings."""
    source = Source("spec.tops", text)
    tokens, comments = tokenize(source, [])
    ops = [item for item in parse(source).items if isinstance(item, syntax.Op)]
    return (
        [token.text for token in tokens if token.kind != "END"],
        [comment.text.rstrip() for comment in comments],
        [(op.doc, len(op.body)) for op in ops],
    )


@pytest.mark.parametrize(
    ("written", "wanted"),
    [
        ("y=x [ : , 1 : : 2 ]*-2", "y = x[:, 1::2] * -2"),
        ("a,b=split( x,axis = - 1 )", "a, b = split(x, axis=-1)"),
        ("y=2 * N+2*x", "y = 2*N + 2 * x"),
        ("y=[f(v)for v in[1,2,]if not(v)]", "y = [f(v) for v in [1, 2,] if not (v)]"),
        ("require(N>1)and x is  not None,'why'", "require (N > 1) and x is not None, 'why'"),
        ("x[ 1: ]<<=x>>2;f(x)", "x[1:] <<= x >> 2\n    f(x)"),
        ("y=x|~x;z=1E3", "y = x | ~x\n    z = 1E3"),
        ("y = x#why  \n\n\n\n#then\nz = y", "y = x  #why\n\n    #then\n    z = y"),
        ("y = f([\nx, # one\n# two\nx\n])", "y = f([\n        x,  # one\n        # two\n        x\n    ])"),
    ],
)
def test_statements_are_spaced_and_indented(written, wanted):
    assert formatted(f"op f(x:[N]){{\n\n{written}\n\n}}") == f"op f(x: [N]) {{\n    {wanted}\n}}\n"


def test_headers_are_spaced_and_items_are_parted_by_one_blank_line():
    text = 'import"a.tops";import "b.tops"\n# f\nop f (x :T [B | 1,2 * H],e:float=1)->[B]\n{return x}op g(){return 1}'
    assert formatted(text) == (
        'import "a.tops"\nimport "b.tops"\n\n# f\nop f(x: T[B|1, 2*H], e: float = 1) -> [B] {\n    return x\n}\n\n'
        "op g() {\n    return 1\n}\n"
    )


def test_a_backward_block_follows_its_bodys_brace():
    text = "op f(mut  s:[N],x:[N]){s+=x;return x}\nbackward(g){return None,g}"
    assert formatted(text) == (
        "op f(mut s: [N], x: [N]) {\n    s += x\n    return x\n} backward(g) {\n    return None, g\n}\n"
    )


def test_long_lines_are_broken_inside_brackets():
    names = [f"input_{number}" for number in range(40)]
    text = f"op f({', '.join(f'{name}: [B, D]' for name in names)}) -> [B] {{ return concat([{', '.join(names)}]) }}"
    result = formatted(text)
    assert max(map(len, result.split("\n"))) <= WIDTH
    assert result.count("[B, D]") == len(names)
    assert (meaning(result), formatted(result)) == (meaning(text), result)


@pytest.mark.parametrize("text", [*EXAMPLES.values(), "", "# only a comment\n"], ids=[*EXAMPLES, "empty", "comment"])
def test_a_tidy_file_stays_as_it_is(text):
    assert formatted(text) == text


def test_a_syntax_error_is_reported_and_an_unknown_name_is_not():
    assert "unknown" in formatted("op f() { return unknown }")
    with pytest.raises(SpecError, match="never closed"):
        formatted("op f() { return (1 }")


def scrambled(text, seed):
    """With white space and comments between tokens, wherever the grammar lets a line end."""
    draw, depth, in_body, parts, end = random.Random(seed), 0, False, [], 0
    for token in tokenize(Source("", text), [])[0]:
        if token.kind != "END":
            may_end = depth > 0 or not (in_body or parts[-1:] in (["op"], ["import"]))
            gaps = ["", "", " ", "\t "] + ["\n", "\n\n\n", f" # {end}\n", f"\n#{end}\n"] * may_end
            parts += [text[end : token.start], draw.choice(gaps) * (draw.random() < seed % 4 / 3), token.text]
            depth += (token.kind in ("(", "[")) - (token.kind in (")", "]"))
            in_body, end = token.kind == "{" or (in_body and token.kind != "}"), token.end
    return "".join(parts)


@pytest.mark.parametrize("seed", range(24))
def test_meaning_and_comments_stay_and_a_second_run_changes_nothing(seed):
    text = scrambled(ODD + list(EXAMPLES.values())[seed % len(EXAMPLES)], seed)
    result = formatted(text)
    assert meaning(result) == meaning(text)
    assert formatted(result) == result
    assert not any(line != line.rstrip() for line in result.split("\n"))
