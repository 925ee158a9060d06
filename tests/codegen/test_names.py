"""A kernel's names say what things are, and change nothing else."""

import re
from dataclasses import replace
from functools import cache

import pytest
import torch
from cases import CASES, op_of
from irregular_ops import IRREGULAR

import topsc
from topsc.codegen.emit.printer import function_lines
from topsc.codegen.kernel.ir import Assignment, Invocation, Store, nested, operands
from topsc.codegen.kernel.passes import renamed, variables
from topsc.codegen.naming.words import common_name, number_in_words, place_tags, size_in_words
from topsc.dsl.symbolic.host_floats import FloatSymbol, Formula
from topsc.dsl.symbolic.sizes import ZERO, symbol

WORKLOADS = CASES | IRREGULAR
D, H = symbol("D"), symbol("H")


@cache
def launches(name):
    case = WORKLOADS[name]
    report = op_of(name).inspect(**case.arguments(case.full, torch.bfloat16, "meta"), arch="sm_90")
    return report.forward + report.backward


def names_in(x):
    """Those of an address, without the addresses of the values that it loads."""
    inner = () if x.op == "load" else x.args
    return {x.attribute} if x.op == "name" else set().union(*map(names_in, inner))


def addresses(function):
    """Each access's pointer, with the names that its address is made from."""
    made_from = {}
    for statement in nested(function.body):
        loads = [(x.attribute, x.args[0]) for root in operands(statement) for x in root.walk() if x.op == "load"]
        for pointer, address in loads + ([(statement.tensor, statement.pointers)] if type(statement) is Store else []):
            yield pointer, {inner for name in names_in(address) for inner in (name, *made_from.get(name, ()))}
        if isinstance(statement, Assignment) and "_offsets" in statement.targets[0]:
            made_from[statement.targets[0]] = names_in(statement.value)


def accesses(kernel):
    """Those of each function in its own names, and then those of each call in the launch's."""
    yield from ([*addresses(function)] for function in kernel.functions)
    functions, called = {function.name: function for function in kernel.functions}, []
    for call in (each for each in kernel.statements() if isinstance(each, Invocation)):
        pairs = zip(functions[call.function].parameters, call.args, strict=True)
        passed = {parameter.name: x.attribute for parameter, x in pairs if x.op == "name"}
        for pointer, names in addresses(functions[call.function]):
            called.append((passed[pointer], {passed[name] for name in names if name in passed}))
    yield called


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_stride_or_an_offset_that_is_named_after_a_tensor_serves_no_other(name):
    for launch in launches(name):
        for found in accesses(launch.plan.kernel):
            tensors = {pointer.removesuffix("_ptr") for pointer, _ in found}
            for pointer, names in found:
                for each in names:
                    named = re.fullmatch(r"(\w+)_(stride|offsets?)(_\d+)?", each)
                    if not named or "partials" in each:
                        continue
                    owners = {t for t in tensors if len(t) > 1 or t in "xw" if f"{named[1]}_".startswith(f"{t}_")}
                    assert not owners or pointer.removesuffix("_ptr") in owners, f"{each} indexes {pointer}"


@pytest.mark.parametrize("name", WORKLOADS)
def test_no_name_is_a_trail_of_ops_or_says_nothing(name):
    for launch in launches(name):
        for word in (word for function in launch.plan.kernel.functions for word in variables(function)):
            assert not re.search(r"_(plus|minus|times|over)(_[2-9])?$|^(literal|value|constant)(_\d+)?$", word)


def test_a_body_that_serves_queries_and_keys_is_named_for_both():
    forward = launches("qkv_norm_rope")[0]
    names = variables(forward.plan.kernel.functions[0])
    assert {"w_ptr", "Hq_or_Hk", "q_or_k_lo", "cos_lo", "cos_hi", "half_D", "sum_of_squares"} <= names
    assert not any(re.search(r"wq|out0|_\d+$", name) for name in names)


def test_a_gradient_is_named_after_what_it_is_the_gradient_of():
    assert "d_silu = d_out * up" in launches("swiglu")[1].source


def loaded(tmp_path, text):
    path = tmp_path / f"spec{len([*tmp_path.iterdir()])}.tops"
    path.write_text(text)
    return topsc.load(path).f


SPEC = """op f({x}: [N, D], {w}: [D], {i}: i64[N]) {{
    {a}, {b} = split(layer_norm(take({x}, {i})) * {w}, axis=-1)
    return concat([silu({a}) * {b} + {a} * {a} * {b} - {b}, {a} - {b}], axis=-1)
}}
"""
PLAIN = {key: key for key in "xwiab"}
AWKWARD = [
    {"x": "mean", "w": "rsqrt", "i": "half_D", "a": "sum_of_squares", "b": "out_lo"},
    {"x": "w_lo", "w": "w", "i": "w_hi", "a": "d_silu", "b": "silu_"},
    {"x": "i_safe", "w": "partials", "i": "i", "a": "i_wrapped", "b": "split_count"},
    {key: key * 40 for key in "xwiab"},
]


def anonymous(launch):
    """A launch's code, with its names numbered in the order in which they first appear."""
    for function in launch.plan.kernel.functions:
        code = [line for line in function_lines(replace(function, doc="")) if not line.lstrip().startswith("#")]
        own = variables(function)
        order = dict.fromkeys(word for word in re.findall(r"(?<!\.)\b\w+", " ".join(code)) if word in own)
        plain = renamed(function, {word: f"v{number}" for number, word in enumerate(order)})
        yield [(type(each), *operands(each)) for each in nested(plain.body)]


@pytest.mark.parametrize("names", AWKWARD, ids=lambda names: names["a"][:20])
def test_a_specs_names_change_neither_values_nor_code(names, tmp_path, interpreted):
    op = loaded(tmp_path, SPEC.format(**names))
    x, w, i = (
        torch.randn(5, 12, requires_grad=True),
        torch.randn(12, requires_grad=True),
        torch.tensor([4, 0, 0, -1, 2]),
    )
    a, b = (torch.nn.functional.layer_norm(x[i], (12,)) * w).chunk(2, -1)
    got, want = op(x, w, i), torch.cat([torch.nn.functional.silu(a) * b + a * a * b - b, a - b], -1)
    mine, theirs = ((y, *torch.autograd.grad(y, (x, w), torch.ones_like(y))) for y in (got, want))
    torch.testing.assert_close(mine, theirs, rtol=1e-4, atol=1e-4)
    reports = [each.inspect(x, w, i) for each in (op, loaded(tmp_path, SPEC.format(**PLAIN)))]
    own, plain = ([[*anonymous(launch)] for launch in report.forward + report.backward] for report in reports)
    assert own == plain


@pytest.mark.parametrize(
    ("names", "taken", "common"),
    [
        (["x", "x"], (), "x"),
        (["xs0", "xs1", "xs12"], (), "xs"),
        (["d_wq", "d_wk"], (), "d_w"),
        (["wq", "wk"], ("w",), "wq_or_wk"),
        (["d_cos", "d_sin"], (), "d_cos_or_sin"),
        (["a_offsets", "b_offsets"], (), "a_or_b_offsets"),
        (["d_a", "d_b", "d_c"], (), "d_item"),
    ],
)
def test_several_things_get_a_name_that_holds_for_each(names, taken, common):
    assert common_name(names, taken) == common


def test_sizes_and_floats_are_spelled_if_they_are_plain():
    sizes = [2 * H, D * H, D + H, H - 1, 100 * H, D // H]
    assert [*map(size_in_words, sizes)] == ["twice_H", "D_H", "D_plus_H", "H_minus_1", None, None]
    floats = [Formula("/", (1, D)), Formula("/", (2, D)), Formula("-", (1.0, FloatSymbol("p")))]
    assert [*map(number_in_words, floats)] == ["inverse_D", "two_over_D", "one_minus_p"]


def test_places_are_told_apart_only_if_their_order_is_certain():
    assert place_tags([(H,), (ZERO,)]) == {(ZERO,): "lo", (H,): "hi"}
    assert place_tags([(2 * H,), (ZERO,), (H,)]) == {(ZERO,): "0", (H,): "1", (2 * H,): "2"}
    assert place_tags([(D,), (H,)]) == {}
