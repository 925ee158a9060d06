"""`--inputs`, `--key` and `--save`, and a bare `--no-grad`."""

import json
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from command_line import SPEC, topsc
from safetensors.torch import load_file, save_file
from torch.nn import functional

from topsc.bench import host, session

MORE = """
op total(xs: list[N], bias: [N] = None, scale: float = 1.0) { return [x * scale for x in xs] }
op append(mut cache: [L, D], new: [S, D], at: i64[S]) { cache[at] = new }
op heads(x: [N, H*D], H: int, sizes: ints, flip: bool = false) { return split(reshape(x, [N, H, D]), sizes, axis=2) }
op clash(x: [N], d_out: [N]) { file = x * d_out; return x + d_out, file }
op w(w: [N], v: [N]) { return w * v }
"""
FORMATS = {
    "safetensors": (lambda tensors, path: save_file(tensors, path), load_file),
    "npz": (
        lambda tensors, path: np.savez(path, **{key: x.numpy() for key, x in tensors.items()}),
        lambda path: {key: torch.from_numpy(x) for key, x in np.load(path).items()},
    ),
    "pt": (torch.save, torch.load),
}
each_format = pytest.mark.parametrize("suffix", FORMATS)
X, W = torch.linspace(-2, 3, 24).reshape(3, 8), torch.linspace(1, 2, 8)


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ops.tops").write_text(SPEC + MORE)


def run(line, content=None):
    if content is not None:
        torch.save(content, "in.pt")
    return topsc("run", "ops.tops", "--interpret", *["--inputs", "in.pt"] * (content is not None), *line.split())


def saved(line, content=None):
    outcome = run(f"{line} --save out.pt --force", content)
    assert outcome.status == 0, outcome
    return torch.load("out.pt")


@each_format
def test_the_saved_results_and_gradients_are_those_of_the_files_tensors(suffix):
    write, read = FORMATS[suffix]
    write({"x": X, "w": W, "eps": torch.tensor(0.5), "d_out": X.cos(), "unused": W * 2}, f"in.{suffix}")
    outcome = run(f"norm --inputs in.{suffix} --save out.{suffix}")
    assert outcome.status == 0 and "norm(x: f32[3, 8], w: f32[8], eps=0.5)" in outcome.out
    x, w = X.clone().requires_grad_(), W.clone().requires_grad_()
    (y := functional.rms_norm(x, [8], w, 0.5)).backward(X.cos())
    torch.testing.assert_close(read(f"out.{suffix}"), {"out": y, "d_x": x.grad, "d_w": w.grad})


def test_what_was_drawn_is_saved_too_and_gives_the_same_run_again():
    first = saved("norm x=5x8", {"w": W.half()})
    assert first["x"].dtype == torch.float16 and list(first) == ["x", "d_out", "out", "d_x", "d_w"]
    os.rename("out.pt", "first.pt")
    again = saved("norm --inputs first.pt", {"w": W.half()})
    torch.testing.assert_close(again, {key: first[key] for key in ("out", "d_x", "d_w")}, rtol=0, atol=0)


def test_several_ops_are_saved_under_their_names_and_inference_saves_no_gradient():
    assert list(saved("swiglu norm --no-grad", {"x": X, "w": W})) == ["swiglu.out", "norm.out"]


def test_a_checkpoints_keys_are_mapped_and_a_file_can_be_chosen():
    save_file({"model.norm.weight": W, "x": X * 0}, "model.safetensors")
    line = "norm --inputs model.safetensors --key w=model.norm.weight"
    assert "x is in both in.pt and model.safetensors" in run(line, {"x": X}).err
    torch.testing.assert_close(saved(f"{line} --key x=in.pt:x", {"x": X})["out"], functional.rms_norm(X, [8], W, 1e-6))


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ({"xs": [W * n for n in range(11)]}, ""),
        ({f"xs.{n}": W * n for n in reversed(range(11))}, "xs=11"),
        ({"layers": [{"w": W * n, "b": W} for n in range(11)]}, "--key xs=layers.*.w"),
        ({f"k{n}": W * n for n in range(11)}, "--key xs=" + ",".join(f"k{n}" for n in range(11))),
    ],
)
def test_a_list_has_its_items_in_order_and_an_absent_optional_tensor_is_none(content, line):
    outcome = run(f"total {line} scale=2 --no-grad --save out.pt", content | {"scale": 3})
    assert "bias=None, scale=2.0" in outcome.out
    torch.testing.assert_close(list(torch.load("out.pt").values()), [W * n * 2 for n in range(11)])


def test_a_lone_tensor_has_its_files_name():
    torch.save(torch.nn.Parameter(X), "x.pt")
    torch.testing.assert_close(saved("swiglu --inputs x.pt")["out"], functional.silu(X[:, :4]) * X[:, 4:])


def test_numbers_come_from_arrays_and_from_python():
    np.savez("in.npz", x=X.numpy().astype(">f4"), H=2, sizes=[1, 3], flip=True)
    call = "heads(x: f32[3, 8], H=2, sizes=[1, 3], flip=True)"
    assert call in run("heads --inputs in.npz").out
    assert call in run("heads", {"x": X, "H": 2, "sizes": (1, 3), "flip": True}).out


def test_a_mut_tensor_is_saved_as_it_ends_though_it_shared_memory():
    found = saved("append --no-grad", {"cache": X, "new": X[:2], "at": torch.tensor([2, 0])})
    torch.testing.assert_close(found, {"new_cache": X[[1, 1, 0]]})
    assert "elements of cache overlap" in run("append", {"cache": W.expand(3, 8), "new": X, "at": torch.arange(3)}).err


def test_names_that_clash_are_all_saved():
    assert run("clash --save out.npz", {"x": W, "d_out": W}).status == 0
    assert sorted(np.load("out.npz")) == ["d_d_out", "d_file", "d_out0", "d_x", "file", "out0"]


def test_strides_and_alignment_are_kept():
    def source(x):
        torch.save({"x": x}, "in.pt")
        report = topsc("explain", "ops.tops", "swiglu", "--inputs", "in.pt", "--json", "--no-grad").out
        (op,) = json.loads(report)["ops"]
        assert op["backward"] is None
        return op["forward"]["launches"][0]["source"]

    assert source(torch.ones(64, 64)) != source(torch.ones(64, 64).T)
    for x in (X.T.contiguous().T, X[1:, 1:7], W.expand(3, 8), X[:0]):
        gate, up = x.chunk(2, -1)
        torch.testing.assert_close(saved("swiglu --no-grad", {"x": x})["out"], functional.silu(gate) * up)


def test_a_dtype_on_the_command_line_converts_and_says_so():
    outcome = run("norm --dtype bf16 w=f64", {"x": X, "w": W})
    assert "norm(x: bf16[3, 8], w: f64[8]" in outcome.out and "x is x in in.pt, converted from f32" in outcome.out
    content = {"cache": X, "new": X[:1], "at": torch.tensor([1], dtype=torch.int32)}
    assert "new: f16[1, 8], at: i64[1]" in run("append --dtype f16 at=i64", content).out


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("f8e4m3", torch.float8_e4m3fn)])
def test_npz_takes_narrow_floats_as_raw_items_and_gives_them_as_f32(name, dtype):
    x = X.to(dtype)
    np.savez("in.npz", **dict.fromkeys("abc", x.view(torch.uint8).numpy().view(f"V{dtype.itemsize}")))
    assert f"as in a={name}" in run("join --inputs in.npz").err
    assert "as f32" in run(f"join --inputs in.npz --dtype {name} --no-grad --save out.npz").out
    torch.testing.assert_close(torch.from_numpy(np.load("out.npz")["out"]), x.float().repeat(1, 3))


@pytest.mark.parametrize(
    ("line", "content", "said"),
    [
        ("norm", {"x": X, "model.w": W}, "in.pt has no w\nhint: did you mean model.w?"),
        ("", {"x": X}, "this is for norm"),
        ("norm --key w=wait", {"x": X, "w": W}, "in.pt has no wait, for w"),
        ("norm --key ww=w", {"x": X, "w": W}, "no op has a parameter ww"),
        ("norm --key d_y=x", {"x": X, "w": W}, "no op has a parameter d_y"),
        ("norm --key w", {}, "as in w=model.norm.weight"),
        ("norm --key w=a", None, "with --inputs"),
        ("norm", {"x": X, "w": W[:7]}, "axis 0 of w must be 8, but is 7"),
        ("norm", {"x": W, "w": W}, "x is x in in.pt"),
        ("norm D=4", {"x": X, "w": W}, "D is given as 4, but the shapes make it 8"),
        ("norm x=2x8", {"x": X, "w": W}, "x is given as 2x8, but x in in.pt is [3, 8]"),
        ("swiglu ...=5", {"x": X}, "... is given as [5]"),
        ("norm", {"x": X, "w": W, "d_out": W}, "d_out in in.pt is [8], but the result out is [3, 8]"),
        ("norm", {"x": X, "w": W, "eps": W}, "eps in in.pt is [8]"),
        ("norm", {"x": X, "w": W, "eps": "small"}, "eps must be a number"),
        ("swiglu", {"x": 3}, "x in in.pt must be a tensor"),
        ("swiglu", {"x": X.to_sparse()}, "sparse"),
        ("swiglu", {"x": X.to("meta")}, "meta"),
        ("swiglu", {"x": X.cfloat()}, "x in in.pt is torch.complex64"),
        ("swiglu --dtype f16", {"x": X * 1e6}, "values that f16 cannot hold"),
        ("swiglu x=i32", {"x": X}, "values that i32 cannot hold"),
        ("total", {"xs.0": W, "xs.2": W}, "has no xs.1"),
        ("total", {"xs": X}, "xs.0, xs.1"),
        ("total xs=3", {"xs": [W, W]}, "xs is given as 3"),
        ("heads sizes=2,2", {"x": X}, "as H=VALUE"),
        ("heads sizes=2,2", {"x": X, "H": "two"}, "H in in.pt must be an int"),
        ("append", {"cache": X, "new": X, "at": torch.arange(3).int()}, "at=i64 converts it"),
        ("append", {"cache": X, "new": X, "at": torch.arange(3) + 1}, "index 3 is out of range"),
        ("swiglu --inputs absent.npz", None, "absent.npz: no such file"),
        ("swiglu --inputs ops.tops", None, "must end in one of .safetensors"),
        ("swiglu --save out.txt", None, "must end in one of .safetensors"),
        ("swiglu --save nowhere/out.pt", None, "its folder does not exist"),
    ],
)
def test_a_mistake_is_named(line, content, said):
    outcome = run(line, content)
    assert said in outcome.err
    assert outcome.status == 2


@each_format
def test_a_damaged_file_is_named(suffix):
    FORMATS[suffix][0]({"x": X}, path := Path(f"in.{suffix}"))
    whole = path.read_bytes()
    for data in (b"", whole[:7], whole[: len(whole) // 2], b"version 1\n", random.Random(0).randbytes(200)):
        path.write_bytes(data)
        outcome = run(f"swiglu --inputs {path}")
        assert outcome.status == 2 and re.fullmatch(rf"topsc: error: {path}: this is damaged.*\n", outcome.err)
        assert "weights_only" not in outcome.err


class Marking:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_no_object_is_unpickled():
    np.savez("in.npz", x=np.array([Marking()]))
    assert "in.npz: cannot read x" in run("swiglu --inputs in.npz").err
    assert "could run code" in run("swiglu", {"x": X, "other": Marking()}).err
    assert not os.path.exists("unpickled")


def test_saving_replaces_a_file_only_by_force_and_never_an_input(monkeypatch):
    Path("out.pt").write_text("mine")
    os.symlink("in.pt", "link.pt")
    os.symlink("ops.tops", "spec.pt")
    assert "add --force" in run("swiglu --save out.pt", {"x": X}).err
    assert "one of the inputs" in run("swiglu --save link.pt --force", {"x": X}).err
    assert "the spec itself" in run("swiglu --save spec.pt --force", {"x": X}).err
    assert "one of the inputs" in topsc(*"explain ops.tops swiglu --inputs in.pt --html in.pt --force".split()).err  # noqa: SIM905
    before = sorted(os.listdir())
    monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device")))
    assert "No space" in run("swiglu --save out.pt --force", {"x": X}).err
    assert Path("out.pt").read_text() == "mine" and sorted(os.listdir()) == before


def test_bench_measures_the_files_call(monkeypatch):
    seen = []
    monkeypatch.setattr(session, "find_gpu", lambda: None)
    monkeypatch.setattr(host, "host_times", lambda workload: seen.extend(workload.arguments("cpu")) or {})
    torch.save({"x": torch.ones(512, 64).half(), "w": torch.ones(64), "eps": 0.5}, "in.pt")
    outcome = topsc("bench", "ops.tops", "norm", "--inputs", "in.pt", "--no-grad", "--json")
    found = json.loads(outcome.out)["workloads"]["norm"]
    assert found["call"] == "norm(x: f16[512, 64], w: f32[64], eps=0.5)"
    assert found["counts"]["topsc"]["launches"] == [1, 0]
    assert [seen[0].dtype, seen[0].requires_grad, seen[1].dtype, seen[2]] == [torch.half, False, torch.float, 0.5]


@pytest.mark.parametrize(
    ("line", "gradients"),
    [
        ("ops.tops norm --no-grad", []),
        ("--no-grad ops.tops norm", []),
        ("ops.tops --no-grad norm", []),
        ("ops.tops norm --no-grad D=8", []),
        ("ops.tops norm --no-g D=8 --no-grad w", []),
        ("--no-grad -- ops.tops norm", []),
        ("--no-grad - norm", []),
        ("--no-grad w ops.tops norm", ["d_x"]),
        ("ops.tops --no-grad w norm", ["d_x"]),
        ("ops.tops w --n w", ["d_v"]),
        ("ops.tops --no-grad a,c join N=2", ["d_b"]),
        ("ops.tops norm --no-grad=", ["d_x", "d_w"]),
    ],
)
def test_the_word_after_no_grad_is_its_own_only_if_it_names_tensors(line, gradients):
    outcome = topsc("run", "--in", *line.split(), stdin=SPEC)
    assert outcome.out.endswith("1 of 1 op within the limits of error.\n"), outcome
    assert re.findall(r"d_\w+", outcome.out) == gradients


@pytest.mark.parametrize("command", ["build", "show"])
def test_a_bare_no_grad_names_every_tensor(command):
    bare = topsc(command, "ops.tops", "--no-grad", "swiglu", "norm")
    assert bare.status == 0 and bare.out == topsc(command, "ops.tops", "swiglu", "norm", "--no-grad", "x,w").out
