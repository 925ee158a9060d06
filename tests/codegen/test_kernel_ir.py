"""The printer says what the kernel IR means, and its passes keep that meaning."""

import operator
import random

import pytest

from topsc.codegen.emit.printer import function_lines, text
from topsc.codegen.kernel.ir import Assignment, Declaration, Function, Loop, Store
from topsc.codegen.kernel.passes import renamed, without_dead_code
from topsc.codegen.kernel.tiles import infix, literal, load, name, prefix

BINARY = {"+": operator.add, "-": operator.sub, "*": operator.mul, "&": operator.and_, "|": operator.or_}
BINARY |= {"^": operator.xor, "<": operator.lt, "==": operator.eq}


def drawn(source, depth):
    """An expression, and its value."""
    if not depth:
        number = source.randint(-9, 9)
        return literal(number), number
    (a, first), (b, second) = drawn(source, depth - 1), drawn(source, source.randrange(depth))
    op = source.choice([*BINARY, "neg"])
    return (prefix("neg", a), -first) if op == "neg" else (infix(a, op, b), BINARY[op](first, second))


@pytest.mark.parametrize("seed", range(4))
def test_brackets_keep_the_order_of_the_tree(seed):
    source = random.Random(seed)
    for expression, value in (drawn(source, 5) for _ in range(200)):
        assert eval(text(expression)) == value


def copying():
    p, i = name("p"), name("i")
    body = (
        Assignment(("idle",), infix(i, "*", 2)),
        Assignment(("idler",), infix(name("idle"), "+", 1)),
        Assignment(("a", "b"), load("p", infix(p, "+", i))),
        Store("p", p, name("b"), None),
    )
    return Function("f", (Declaration("p"),), "Copies", (Loop("i", literal(0), literal(4), literal(1), body),))


def test_dead_code_goes_with_all_that_only_it_read():
    (loop,) = without_dead_code(copying().body)
    assert [each.targets for each in loop.body if isinstance(each, Assignment)] == [("_", "b")]


def test_a_renamed_variable_leaves_no_trace():
    source = "\n".join(function_lines(renamed(copying(), {"p": "q", "i": "k", "b": "c"})))
    assert "def f(q):" in source and "while k < 4:" in source and "a, c = tl.load(q + k)" in source
    assert "tl.store(q, c)" in source
