"""The gradient of a large 16-bit table sums only the rows that were taken."""

import pytest
import torch

import topsc
from topsc.codegen.lower import scatters

TAKE = "op f(table: [V, D], ids: i64[...]) { return take(table, ids) }"
IDS = {
    "distinct": [5, 0, 39, 7],
    "repeated": [[3, 3, 9], [3, 0, 9]],
    "from both ends": [-1, 39, -40, 0, 4],
    "all alike": [8] * 17,
    "one": [2],
    "none": [],
}


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(scatters, "_LEAST_BYTES", 0)


def assert_sums(op, reference, table, ids):
    """Whole numbers add up exactly in any order, and past 256 only if the sums are wider than bf16."""
    exact = table.double().requires_grad_()
    got, want = op(table.requires_grad_(), ids), reference(exact, ids)
    cotangent = torch.randint(1, 200, want.shape).to(table.dtype)
    (mine,), (theirs,) = (
        torch.autograd.grad(got, table, cotangent),
        torch.autograd.grad(want, exact, cotangent.double()),
    )
    assert torch.equal(mine, theirs.to(table.dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
def test_each_row_gets_the_sum_of_its_cotangents(ids, dtype, any_size, interpreted):
    table, ids = torch.ones(40, 24, dtype=dtype), torch.tensor(ids, dtype=torch.int64)
    assert_sums(topsc.loads(TAKE).f, lambda table, ids: table[ids], table, ids)


def test_it_holds_on_an_inner_axis_of_a_table_that_is_also_used_whole(any_size, compiled):
    op = topsc.loads("op f(x: [A, V, D], ids: i32[N]) { return concat([take(x, ids, axis=1), x], axis=1) }").f
    x, ids = torch.ones(3, 40, 16, dtype=torch.bfloat16), torch.tensor([7, -1, 7, 39, 0], dtype=torch.int32)
    assert_sums(op, lambda x, ids: torch.cat([x[:, ids], x], 1), x, ids)
    assert len(op.inspect(x, ids).backward) == 3


def test_a_vocabularys_gradient_moves_little_more_than_the_table():
    table = torch.empty(128256, 4096, dtype=torch.bfloat16, device="meta", requires_grad=True)
    report = topsc.loads(TAKE).f.inspect(table, torch.empty(8192, dtype=torch.int64, device="meta"))
    assert sum(launch.bytes_read + launch.bytes_written for launch in report.backward) < 1.6 * table.nbytes
