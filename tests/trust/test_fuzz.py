"""Mutated specs. Loading one succeeds or raises SpecError; one that loads can be described, formatted and called."""

import random
import re
from collections import Counter
from pathlib import Path

import pytest

from topsc.dsl.builtins import BUILTINS
from topsc.dsl.check.module import load_text
from topsc.dsl.transforms.gradients import backward
from topsc.grammar.errors import ShapeError, SpecError
from topsc.grammar.formatter import format_source
from topsc.grammar.reading import from_text

FILES = [Path(__file__).with_name("idioms.tops"), *sorted((Path(__file__).parents[2] / "examples").glob("*.tops"))]
WORD = re.compile(r"\d+\.\d+|\w+|\.\.\.|->|\*\*|//|[<>=!]=|\s+|.")
OPS = [WORD.findall(op) for path in FILES for op in re.findall(r"^op .*?^}", path.read_text(), re.M | re.S)]

VALUES = ["0", "1", "-1", "2", "7", "0.5", "1e400", "nan", "inf", "None", "true", "[]", "()", "[0]", "[1, -1]", '"a"']
VALUES += ["...", "_", "f16", "bool", "f8e4m3", "9223372036854775807", "0x", "1_", "arange(0)", "full([], 1)"]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "<", "==", " and ", " or ", " is ", " not in "]
FUNCTIONS = [*BUILTINS, "softmax", "rms_norm", "gelu", "relu"]
STRAYS = [
    *"()[]{},:;=.~#'\"\\\n\t\r\0\x0c\xa0\ufeff\u2212\u0301é²٣\ud800",
    "op ",
    "import ",
    "return ",
    " for ",
    " if ",
]
STRAYS += [" else ", "require ", " not ", "->", "|1", "list", "tensor", "ints", "= None"]


def mutated(chance):
    """Most changes swap like for like, so that many mutants get past the parser."""
    words = list(chance.choice(OPS))
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        at = chance.choice([at for at, word in enumerate(words) if word.strip()])
        word, names = words[at], [word for word in words if word.isidentifier()]
        if chance.random() < 0.25:
            other = chance.choice(OPS)
            start = chance.randrange(len(other))
            words[at : at + chance.randint(0, 3)] = chance.choice([[], [chance.choice(STRAYS)], other[start:][:8]])
        elif word in FUNCTIONS:
            words[at] = chance.choice(FUNCTIONS)
        elif word in OPERATORS:
            words[at] = chance.choice(OPERATORS)
        elif word[0].isalnum():
            value = chance.choice(chance.choice([VALUES, names]))
            forms = [value, value, f"[{word}]", f"{word}[{value}]", f"{word}[{value}:]", f"-{word}"]
            forms += [f"({word}{chance.choice(OPERATORS)}{value})", f"{chance.choice(FUNCTIONS)}({word})"]
            words[at] = chance.choice([*forms, f"{chance.choice(FUNCTIONS)}({word}, {value})"])
    return "".join(words)


def how_far(text):
    try:
        specs = load_text(text).ops.values()
    except SpecError as error:
        assert str(error).encode() and all(problem.span for problem in error.diagnostics)
        return "refused"
    again = load_text(format_source(from_text(text, "mutant"))).ops.values()
    assert [(spec.name, len(spec.conditions)) for spec in again] == [(s.name, len(s.conditions)) for s in specs]
    for spec in specs:
        assert spec.signature.startswith(spec.name)
        try:
            graph = spec.bind(spec.example_arguments({})).instance.graph
        except ShapeError:
            return "loaded"
        backward(graph, [node.name for node in graph.inputs], range(len(graph.outputs)))
    return "called"


@pytest.mark.parametrize("seeds", [range(800), pytest.param(range(800, 20_000), marks=pytest.mark.slow)], ids=len)
def test_a_mutated_spec_is_refused_with_its_place_or_works(seeds, record_property):
    outcomes, faults = Counter(), {}
    for seed in seeds:
        text = mutated(random.Random(seed))
        try:
            outcomes[how_far(text)] += 1
        except Exception as error:
            faults.setdefault(repr(error)[:60], f"seed {seed}: {error!r}\n{text!a}")
    record_property("outcomes", dict(outcomes))
    assert not faults, "\n\n".join(faults.values())
    assert min(outcomes["refused"], outcomes["called"]) > len(seeds) // 10
