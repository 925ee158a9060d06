"""A pickle of an op is plain data and one name, so that every later release can load it."""

import io
import pickle
import pickletools
from unittest import mock

import pytest
import torch
from torch import nn

import topsc
from topsc.dsl.check import static

# Written by topsc 0.1.0, of `(ops, ops.outer)`. Never change it: add a sample for a new format.
FORMAT_1 = (
    b"(ctopsc\n_unpickle\np0\n(I1\n((Vinner.tops\np1\nVop inner(x: [N]) { return 2 * x }\np2\nI1\n("
    b'tt(Vmain.tops\np3\nVimport "inner.tops"\\u000aop outer(x: [N]) { return inner(x) + 1 }\n'
    b"p4\nI1\n((g1\nI0\nttttNtRg0\n(I1\n((g1\ng2\nI1\n(tt(g3\ng4\nI1\n((g1\nI0\nttttVouter\ntRt."
)
X = torch.arange(3.0)


def test_a_pickle_of_the_first_format_loads():
    ops, op = pickle.loads(FORMAT_1)
    assert list(ops) == ["outer"] and ops.outer(X).tolist() == op(X).tolist() == [1, 3, 5]


def test_a_pickle_names_one_function_and_holds_each_file_once(tmp_path):
    (tmp_path / "base.tops").write_text("op double(x: [N]) { return 2 * x }")
    (tmp_path / "left.tops").write_text('import "base.tops"\nop four(x: [N]) { return double(double(x)) }')
    (tmp_path / "main.tops").write_text(
        'import "base.tops"\nimport "left.tops"\nop f(x: [N]) { return four(double(x)) }'
    )
    ops = topsc.load(tmp_path / "main.tops")
    data = pickle.dumps([ops, ops.f], protocol=2)
    assert {name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL"} == {"topsc _unpickle"}
    assert data.count(b"return 2 * x") == 1 and pickle.loads(data)[1](X).tolist() == [0, 8, 16]


def test_a_module_that_holds_an_op_goes_through_torch_save():
    module = nn.Module()
    module.op = topsc.loads("op f(x: [N]) { return -x }").f
    torch.save(module, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False).op(X).tolist() == [0, -1, -2]


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(topsc.TopsError, match=r"format 2 by a newer topsc.*upgrade topsc"):
        pickle.loads(FORMAT_1.replace(b"(I1\n", b"(I2\n", 1))


def test_the_ops_of_one_file_are_checked_once_together_with_its_imports(tmp_path):
    (tmp_path / "base.tops").write_text("op base(x: [N]) { return 2 * x }")
    lines = [f"op f{i}(x: [N]) {{ return base(x) + {i} }}" for i in range(9)]
    (tmp_path / "main.tops").write_text("\n".join(['import "base.tops"', *lines]))
    ops = topsc.load(tmp_path / "main.tops")
    with mock.patch.object(static, "check", wraps=static.check) as check:
        restored = [pickle.loads(pickle.dumps(ops[name])) for name in ops]
    assert check.call_count == 10 and restored[8](X).tolist() == [8, 10, 12]


def test_one_text_with_other_imports_is_another_file():
    tripled = pickle.loads(FORMAT_1.replace(b"2 * x", b"3 * x"))[1]
    assert (pickle.loads(FORMAT_1)[1](X).tolist(), tripled(X).tolist()) == ([1, 3, 5], [1, 4, 7])
