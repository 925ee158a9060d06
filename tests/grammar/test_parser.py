"""Text to syntax tree."""

import pytest

from topsc.dsl.check.module import load_text
from topsc.grammar import syntax
from topsc.grammar.errors import SpecError
from topsc.grammar.parser import parse
from topsc.grammar.reading import from_text


@pytest.mark.parametrize(
    "text",
    [
        "-2 ** 2",
        "2 ** 3 ** 2",
        "7 - 2 - 1",
        "-7 // 2 * 3 % 4",
        "1 | 6 & 3 + 1",
        "1 if not 1 < 2 < 2 else 0",
        "0x1_f + 0b11",
        "1 if 2 not in [1, 3] and 1 + 2 in [3] else 0",
        "sum([a * c for a, (b, [c]) in [(2, (3, [5]))]])",
    ],
)
def test_precedence_is_pythons(text):
    results = load_text(f"op f() {{ return {text} }}").ops["f"].bind({}).instance.results
    assert results.items[0].numbers == (eval(text),)


def test_a_statement_ends_at_a_line_end_outside_brackets():
    file = parse(from_text("op f(op: [N])\n-> [N] {\n require = (op # sum\n + 1); require N > 0\n return op }", "f"))
    assert [type(statement) for statement in file.items[0].body] == [syntax.Assign, syntax.Require, syntax.Return]
    assert [comment.text for comment in file.comments] == ["# sum"]


def test_lines_count_from_where_the_spec_lies_in_its_file():
    with pytest.raises(SpecError, match=r"model\.py:41:2: error"):
        parse(from_text("op f() {\n $ }", "model.py", first_line=40))
