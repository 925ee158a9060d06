"""Loading ops, calling them well and badly, and holding them as Python objects."""

import copy
import inspect
import pickle
import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import topsc

SPEC = """
# Scales and shifts.
op affine(x: [N, D], w: [D], b: [D] = None, scale: float = 1.0, T: dtype = f32) {
    y = x * w * scale
    return cast(y if b is None else y + b, T)
}
op items(xs: list[_], lambda: int, größe: bool = false) { return [x * lambda for x in xs], split_info(xs), len(xs) }
op count(n: int) { return arange(n) }
"""
ops = topsc.loads(SPEC)
X, W = torch.arange(6.0).view(2, 3), torch.tensor([1.0, 0.0, -1.0])


def test_arguments_go_by_position_or_name_and_have_defaults(each_backend):
    assert_close(ops.affine(X, W), X * W)
    assert_close(ops["affine"](w=W, x=X, scale=np.float32(2)), 2 * X * W)
    assert_close(ops.affine(X, W, W, 3, torch.float64), (3 * X * W + W).double())
    assert_close(ops.affine(X, W, None, T=torch.int32), (X * W).int())


def test_results_come_as_tuples_lists_int_tensors_and_numbers(each_backend):
    parts, sizes, count = result = ops.items((W, W[:1]), **{"lambda": np.int64(2), "größe": True})
    assert (type(result), type(parts), sizes.dtype, sizes.tolist(), count) == (tuple, list, torch.int32, [3, 1], 2)
    assert_close(parts, [2 * W, 2 * W[:1]])


def test_an_op_with_no_tensors_uses_the_default_device(each_backend):
    assert ops.count(3).tolist() == [0, 1, 2]
    with torch.device("meta"):
        assert ops.count(3).is_meta


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X,), {}, "affine: missing w"),
        ((X, W), {"scael": 2}, "no parameter scael; did you mean scale"),
        ((X, W, W, 1, torch.float32, 0), {}, "takes 5 arguments"),
        ((X, None), {}, "w must be a tensor, not None"),
        ((X.numpy(), W), {}, "x must be a tensor, not ndarray"),
        ((X, W), {"scale": W[0]}, "scale must be a number, not a torch.float32 tensor"),
        ((X, W), {"T": "f32"}, "T must be a torch dtype"),
        ((X.cfloat(), W), {}, "x is torch.complex64"),
        ((X.to_sparse(), W), {}, "x must be a strided tensor"),
        ((X, W.to("meta")), {}, "w is on meta, but x is on cpu"),
        ((X, W[:2]), {}, r"(?s)affine.*w.*3.*2|affine.*w.*2.*3"),
    ],
)
def test_a_bad_call_names_its_cause_before_any_launch(driver, args, kwargs, message):
    with pytest.raises(topsc.ShapeError, match=message):
        ops.affine(*args, **kwargs)
    assert not driver.launches


def test_the_errors_are_a_family():
    assert issubclass(topsc.SpecError, topsc.TopsError)
    assert issubclass(topsc.ShapeError, topsc.TopsError) and issubclass(topsc.ShapeError, ValueError)
    with pytest.raises(TypeError):
        ops.affine()
    with pytest.raises(topsc.SpecError, match=r"mine\.tops:1:23"):
        topsc.loads("op f(x: [N]) { return y }", "mine.tops")


def test_an_index_out_of_range_is_an_index_error(each_backend):
    op = topsc.loads("op f(x: [N], i: i64[M]) { return take(x, i) }").f
    with pytest.raises(IndexError):
        op(W, torch.tensor([3]))


def test_an_op_has_a_name_a_signature_and_a_docstring():
    op = ops.affine
    assert (op.__name__, isinstance(op, topsc.Op)) == ("affine", True)
    assert str(inspect.signature(op)) == "(x, w, b=None, scale=1.0, T=torch.float32, *, out=None)"
    assert "Scales and shifts." in op.__doc__ and "affine(x: [N, D]" in repr(op)


def test_a_specs_ops_can_be_listed_and_a_wrong_name_gets_a_hint():
    assert list(ops) == ["affine", "items", "count"] and "count" in ops and "count" in dir(ops)
    with pytest.raises(AttributeError, match="did you mean affine"):
        ops.afine  # noqa: B018
    with pytest.raises(KeyError, match="its ops are affine, items, count"):
        ops["zzz"]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my specs"
    folder.mkdir()
    (folder / "main.tops").write_text('import "inner.tops"\nop outer(x: [N]) { return inner(x) + 1 }')
    (folder / "inner.tops").write_text("op inner(x: [N]) { return 2 * x }")
    return folder


def test_a_pickle_needs_none_of_the_files(folder):
    loaded = topsc.load(folder / "main.tops")
    data = pickle.dumps((loaded, loaded.outer))
    shutil.rmtree(folder)
    whole, op = pickle.loads(data)
    for copied in (whole.outer, op, copy.deepcopy(loaded).outer, copy.deepcopy(op), copy.copy(op)):
        assert_close(copied(W), 2 * W + 1)


def test_an_edited_import_never_gets_a_stale_kernel(folder, driver):
    before = topsc.load(folder / "main.tops").outer
    assert_close(before(W), 2 * W + 1)
    (folder / "inner.tops").write_text("op inner(x: [N]) { return 3 * x }")
    after = topsc.load(str(folder / "main.tops")).outer
    assert_close((after(W), before(W)), (3 * W + 1, 2 * W + 1))
    assert_close(torch.vmap(after)(X), 3 * X + 1)


def test_loads_points_a_path_to_load(folder):
    with pytest.raises(TypeError, match=r"topsc\.load reads a file"):
        topsc.loads(folder / "main.tops")
