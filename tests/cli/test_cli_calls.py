"""A command line's words become valid calls."""

import argparse

import pytest
import torch

import topsc
from topsc.cli import calls
from topsc.dsl.check.module import load_text


def example(spec, line="", large=False):
    parser = argparse.ArgumentParser()
    calls.add_arguments(parser)
    (found,) = calls.examples(parser.parse_args(["spec.tops", *line.split()]), large, load_text(spec))
    return found


@pytest.mark.parametrize(
    ("parameters", "line", "call"),
    [
        ("x: [B, 2*H]", "B=3 H=5 --dtype bf16", "x: bf16[3, 10]"),
        ("x: [..., D]", "...=2x3 D=4 --dtype float16", "x: f16[2, 3, 4]"),
        ("x: [..., D]", "...= D=4", "x: f32[4]"),
        ("x: [..., 2*H], y: [..., H]", "x=[5,6]", "x: f32[5, 6], y: f32[5, 3]"),
        ("x: tensor", "x=i32[2,0,3]", "x: i32[2, 0, 3]"),
        ("x: [N], w: [N]", "N=2 w=f64", "x: f32[2], w: f64[2]"),
        ("x: T[N], y: T[N]", "N=2 x=f16", "x: f16[2], y: f16[2]"),
        ("x: [N], b: [N] = None", "N=2 b=None", "x: f32[2], b=None"),
        ("x: list[B, D]", "x=2 B=3 D=1", "x: [f32[3, 1], f32[3, 1]]"),
        ("x: list[B, _], y: [B]", "x=2x3,2x5", "x: [f32[2, 3], f32[2, 5]], y: f32[2]"),
        ("x: [], k: int, s: ints, t: ints", "k=-1 s=3,2 t=7", "x: f32[], k=-1, s=[3, 2], t=[7]"),
        ("x: [], p: float, on: bool, T: dtype", "p=1e-3 on=true T=bf16", "x: f32[], p=0.001, on=True, T=bf16"),
    ],
)
def test_each_kind_of_name_takes_its_own_kind_of_value(parameters, line, call):
    assert str(example(f"op f({parameters}) {{ return x }}", line)) == f"f({call})"


def test_sizes_left_out_fit_those_that_are_given():
    found = example("op f(x: [N, D], sizes: ints) { return split(x, sizes, axis=1) }", "sizes=3,2,4")
    assert found.arguments["x"].shape[1] == 3 + 2 + 4


@pytest.mark.parametrize("index", ["i", "i + 2", "2 * i + j", "take(j, i)"])
def test_integers_that_become_indices_are_in_range(index):
    spec = f"op f(table: [P, D], i: i64[N], j: i32[N]) {{ return take(table, {index}) }}"
    arguments = example(spec, "P=7 N=50").tensors()
    assert arguments["i"].unique().numel() > 1 or index == "2 * i + j"
    assert topsc.loads(spec).f(**arguments).shape[0] == 50


def test_tensors_are_the_same_each_time_and_floats_want_gradients():
    found = example("op f(x: [N], keep: bool[N]) { return where(keep, x, 0) }", "N=64")
    first, second = found.tensors(), found.tensors()
    assert torch.equal(first["x"], second["x"])
    assert first["x"].requires_grad
    assert first["keep"].unique().tolist() == [False, True]
    assert example("op f(x: [N]) { return x }", f"N={2**40}").tensors("meta")["x"].shape == (2**40,)


@pytest.mark.parametrize(
    ("parameters", "line", "shapes"),
    [
        ("x: [B, S, (Hq + 2*Hk) * D], cos: [S, D], Hq: int, Hk: int", "Hq=32 Hk=8", [(8, 2048, 48 * 128), (2048, 128)]),
        ("x: [B, C, H, W]", "", [(8, 256, 64, 64)]),
        ("x: [N, H, D], table: [P, D]", "", [(8192, 32, 128), (8192, 128)]),
        ("x: [N, V]", "V=150000", [(512, 150_000)]),
    ],
)
def test_large_sizes_are_those_of_a_model(parameters, line, shapes):
    found = example(f"op f({parameters}) {{ return x }}", line, large=True)
    assert [value.shape for value in found.arguments.values() if hasattr(value, "shape")] == shapes


def test_large_sizes_make_neither_a_huge_result_nor_thousands_of_them():
    assert example("op f(x: [N, D]) { return unbind(x, 0) }", large=True).arguments["x"].shape == (8, 1024)
    table, index = example("op f(t: [V, D], i: i64[B, L]) { return take(t, i) }", large=True).arguments.values()
    assert index.shape[0] * index.shape[1] * table.shape[1] <= 2**27
