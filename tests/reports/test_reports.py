"""What `topsc explain` counts and finds, against arithmetic and PyTorch's autograd."""

import json

import numpy as np
import pytest
import torch
from cases import CASES, op_of
from command_line import SPEC, topsc

from topsc.cli import chips
from topsc.cli.calls import Example
from topsc.dsl.check.module import load_text
from topsc.dsl.ir.dtypes import DType
from topsc.reports import regions, report


def explained(*words, spec=SPEC):
    outcome = topsc("explain", "-", *words, "--json", stdin=spec)
    assert outcome.status == 0, outcome
    return json.loads(outcome.out)["ops"][0]


def example(text, **sizes):
    (spec,) = load_text(text).ops.values()
    return Example(spec, spec.example_arguments(sizes), DType.f32, {})


def gathered(text, **sizes):
    call = example(text, **sizes)
    return report.gather("", chips.inspect(call, "sm_90"), compiled=False)


@pytest.mark.parametrize(
    ("body", "read", "written"),
    [
        ("x + w", 60 + 10, 60),
        ("x[:, :3] * 2", 18, 18),
        ("x[:4, :5] + x[2:, 3:8]", 20 + 20 - 4, 20),
        ("reshape(x, [60])[::7]", 9, 9),
        ("transpose(x, 0, 1)[8:] + w[0]", 12 + 1, 12),
        ("flip(x, 1)[:, :2] + x[:, 7:9]", 18, 12),
        ("concat([x, broadcast(w, [6, 10])], axis=1)[:, 8:13]", 12 + 3, 30),
        ("pad(x, 2, 2, axis=0)[:3]", 10, 30),
        ("sum(x, 1)[1:3]", 20, 2),
        ("take(x, arange(2))", 20, 20),
        ("view(x[1:]), -w", 10, 10),
    ],
)
def test_the_floor_counts_each_needed_element_once(body, read, written):
    assert gathered(f"op f(x: [6, 10], w: [10]) {{ return {body} }}").forward.floor_bytes == 4 * (read + written)


def test_a_gradient_that_is_a_view_or_equals_another_adds_nothing_to_the_floor():
    found = gathered("op f(a: [8], b: [8], c: [8]) { return concat([(a + b) * 2, c]) }").backward
    assert (found.floor_bytes, found.views) == (4 * (8 + 8), ["d_c"])


def test_eager_stores_every_intermediate_but_no_view():
    found = gathered("op f(x: [6, 20], w: [10]) { a, b = split(x, axis=1); return exp(a) * b + w }")
    exp, mul, add = 60 + 60, 2 * 60 + 60, 60 + 10 + 60
    assert (found.forward.eager_bytes, found.forward.eager_launches) == (4 * (exp + mul + add), 3)


def test_json_has_launches_bytes_widths_registers_and_what_is_saved():
    found = explained("norm", "N=8192", "D=1024", "--dtype", "bf16")
    x, w, statistic = 8192 * 1024 * 2, 1024 * 2, 8192 * 4
    assert found["forward"]["floor_bytes"] == 2 * x + w
    assert found["forward"]["bytes_moved"] == 2 * x + w + statistic
    assert found["backward"]["floor_bytes"] == 3 * x + 2 * w
    assert found["saved_bytes"] == statistic
    assert [saved["bytes"] for saved in found["saved"] if saved["kind"] == "statistic"] == [statistic]
    (launch,) = found["forward"]["launches"]
    widths = {(access["kind"], access["tensor"]): access["width"] for access in launch["accesses"]}
    assert widths["load", "x"] == widths["store", "out"] == 16
    assert all(f"tl.{a['kind']}(" in launch["source"].split("\n")[a["line"] - 1] for a in launch["accesses"])
    assert 0 < launch["registers"] <= 255
    assert (launch["spills"], launch["notes"]) == (0, [])
    assert {line["first"] for line in launch["lines"]} <= {8, 9}
    assert "needs no such launch" in found["backward"]["launches"][1]["notes"][0]


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_widths_are_read_for_either_maker(arch):
    (launch,) = explained("join", "--arch", arch)["forward"]["launches"]
    assert {access["width"] for access in launch["accesses"] if access["large"]} == {16}


def test_a_narrow_access_comes_with_its_cause_and_cure():
    text = " ".join(topsc("explain", "-", "swiglu", "H=1001", "--dtype", "bf16", stdin=SPEC).out.split())
    assert "2 bytes wide: load x" in text
    assert "H is not a multiple of 8" in text
    assert "pad that size" in text


def test_the_rewrites_of_both_passes_are_named():
    assert "merge_nested: concat(a, concat(b, c)) = concat(a, b, c)" in topsc("explain", "-", "join", stdin=SPEC).out
    found = gathered("op f(x: [8]) { a, b = split(x); return a * 2, b * 3 }")
    assert any("concat" in rewrite.identity for rewrite in found.backward.rewrites)


def test_pieces_that_share_a_function_name_all_their_tensors():
    (launch,) = explained(spec="op f(a: [N, D], b: [M, D]) { return softmax(a), softmax(b) }")["forward"]["launches"]
    assert {access["tensor"] for access in launch["accesses"] if access["large"]} == {"a", "b", "out0", "out1"}


def test_a_frozen_weight_saves_the_launch_that_finishes_its_gradient():
    assert len(explained("norm", "--no-grad", "w")["backward"]["launches"]) == 1


def test_an_op_on_integers_has_no_backward_pass():
    assert explained("join", "--dtype", "i32")["backward"] is None


def links(text, **sizes):
    call = example(text, **sizes).call
    flow = regions.flow(call.instance.graph, call.values)
    sources, targets = ([name for tensor in side for name in tensor.regions] for side in (flow.inputs, flow.results))
    return {f"{sources[a]} {'~>' if (a, b) in flow.reduced else '->'} {targets[b]}" for a, b in flow.links}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("x[:, :4] * x[:, 4:]", {"x[:, :4] -> out", "x[:, 4:] -> out"}),
        ("roll(x, 3, axis=1)", {"x[:, :5] -> out[:, 3:]", "x[:, 5:] -> out[:, :3]"}),
        ("concat([x[:, 1::2], x[:, ::2]])", {"x[:, 1::2] -> out[:6]", "x[:, ::2] -> out[6:]"}),
        ("pad(transpose(x, 0, 1)[:2], 1, 0, axis=1)", {"x[:, :2] -> out[:, 1:]"}),
        ("reshape(x, [6, 2, 4])[:, 1] + sum(x[:, :2])", {"x[:, 4:] -> out", "x[:, :2] ~> out"}),
    ],
)
def test_regions_are_named_as_slices_and_linked(body, expected):
    assert links(f"op f(x: [6, 8]) {{ return {body} }}") == expected


def test_regions_of_a_huge_tensor_cost_no_more_than_its_cut_axis():
    found = links("op f(x: [N, 2*H]) { a, b = split(x, axis=1); return a, b }", N=2**40, H=4096)
    assert found == {"x[:, :4096] -> a", "x[:, 4096:] -> b"}


@pytest.mark.parametrize("name", [name for name in CASES if name != "rope_positions"])
def test_regions_are_linked_exactly_where_a_gradient_flows(name):
    spec = op_of(name).spec
    call = Example(spec, spec.example_arguments({}, DType.f64), DType.f64, {})
    flow = regions.flow(call.call.instance.graph, call.call.values)
    arguments = call.tensors()
    inputs = [t for t in torch.utils._pytree.tree_leaves(arguments) if torch.is_tensor(t)]
    results = torch.utils._pytree.tree_leaves(op_of(name)(**arguments))

    def masks(tensors):
        for place, tensor in enumerate(tensors):
            cells = torch.tensor(np.broadcast_to(tensor.cells, tensor.shape))
            yield from ((place, cells == region) for region in range(len(tensor.regions)))

    flows = set()
    for target, (result, inside) in enumerate(masks(flow.results)):
        seed = torch.randn_like(results[result]) * inside
        gradients = torch.autograd.grad(results[result], inputs, seed, retain_graph=True, materialize_grads=True)
        flows |= {(source, target) for source, (at, own) in enumerate(masks(flow.inputs)) if gradients[at][own].any()}
    assert set(flow.links) == flows
