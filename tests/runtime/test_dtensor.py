"""Ops on DTensors: what stays sharded, what is redistributed, and that both give one process's values."""

import functools
import threading

import pytest
import torch
import torch.nn.functional as F
from cases import CASES, op_of
from ranks import Collectives, compared, on_ranks, placed
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.testing import assert_close

import topsc

S0, S1, S2, R, P = Shard(0), Shard(1), Shard(2), Replicate(), Partial()


def op(parameters, body):
    return topsc.loads(f"op f({parameters}) {{ {body} }}").f


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def check(mesh, op, reference, arguments, backend="interpret", **placements):
    return on_ranks(mesh, lambda mesh: compared(mesh, op, reference, arguments, placements), backend)[0]


NORM = op("x: [..., D], w: [D]", "return rms_norm(x) * w")


def norm(x, w):
    return F.rms_norm(x, w.shape, w, 1e-6)


@pytest.mark.parametrize(
    ("mesh", "shape", "placements"),
    [
        ((2,), (4, 3, 8), [S0]),
        ((3,), (2, 7, 8), [S1]),
        ((4,), (5, 1, 8), [S0]),
        ((2, 2), (3, 5, 8), [S0, S1]),
        ((2, 2), (5, 2, 8), [S0, S0]),
        ((2, 2), (3, 2, 8), [R, S1]),
    ],
    ids=["even", "uneven", "an empty shard", "two axes", "one axis twice", "replicas"],
)
def test_a_mapped_axis_stays_sharded_and_a_weights_gradient_is_partial(mesh, shape, placements):
    found = check(mesh, NORM, norm, {"x": randn(*shape), "w": randn(8)}, x=placements)
    assert (found.results, found.gradients["x"], found.collectives) == ([placements], placements, [])
    assert found.gradients["w"] == [R if placement == R else P for placement in placements]


@pytest.mark.parametrize(
    ("mesh", "x", "w", "result"),
    [
        ((2,), [S2], [R], [R]),
        ((2,), [P], [R], [R]),
        ((3,), [S0], [S0], [S0]),
        ((3,), [S1], [P], [S1]),
        ((2, 2), [S0, S2], [S0, R], [S0, R]),
        ((2, 2), [P, S1], [S0, P], [S2, S1]),
    ],
)
def test_any_other_placement_is_redistributed(mesh, x, w, result):
    found = check(mesh, NORM, norm, {"x": randn(4, 3, 7), "w": randn(7)}, "torch", x=x, w=w)
    assert found.results == [result] and found.collectives
    assert all(got == given for got, given in zip(found.gradients["w"], w, strict=True) if given.is_shard())


@pytest.mark.parametrize("name", CASES)
def test_each_workload_is_right_with_any_axis_of_its_first_argument_sharded(name):
    case = CASES[name]
    arguments = case.arguments(case.small, torch.float64)
    first, value = next(iter(arguments.items()))
    rank = (value[0] if isinstance(value, list) else value).ndim
    ours, placements = op_of(name), [{first: [Shard(axis)]} for axis in range(rank)]
    on_ranks((2,), lambda mesh: [compared(mesh, ours, case.reference, arguments, each) for each in placements])


@pytest.mark.parametrize(
    ("body", "reference", "sharded", "result"),
    [
        ("rearrange(x, 'b s (h d) -> b h s d', d=2)", lambda x: x.view(4, 3, 4, 2).transpose(1, 2), S2, S1),
        ("rms_norm(reshape(x, [B, S, -1, 4]))", lambda x: F.rms_norm(x.view(4, 3, 2, 4), [4], eps=1e-6), S2, S2),
        ("reshape(x, [B * S, D])", lambda x: x.flatten(0, 1), S0, S0),
        ("reshape(softmax(reshape(x, [-1, D])), shape(x))", lambda x: x.softmax(-1), S1, S1),
        ("repeat_interleave(x, 2, axis=0)", lambda x: x.repeat_interleave(2, 0), S0, S0),
        ("concat([x, -x], axis=2)[:, :, 1::3]", lambda x: torch.cat([x, -x], 2)[:, :, 1::3], S1, S1),
        ("x / B + S", lambda x: x / 4 + 3, S0, S0),
        ("x * arange(S)[:, None]", lambda x: x * torch.arange(3)[:, None], S1, S1),
        ("where(arange(D) <= arange(S)[:, None], x, 0)", lambda x: x.tril(), S2, S2),
        ("mean(x * x, [0, 1])", lambda x: (x * x).mean((0, 1)), S1, P),
    ],
)
def test_reshapes_sizes_positions_and_sums_need_no_communication(body, reference, sharded, result):
    ours = op("x: [B, S, D]", f"return {body}".replace("'", '"'))
    found = check((2,), ours, reference, {"x": randn(4, 3, 8)}, x=[sharded])
    assert (found.results, found.collectives) == ([[result]], [])


@pytest.mark.parametrize(
    ("body", "reference"),
    [
        ("flip(x, 0)", lambda x: x.flip(0)),
        ("roll(x, 1, 0)", lambda x: x.roll(1, 0)),
        ("x[1:]", lambda x: x[1:]),
        ("concat([x, x])", lambda x: torch.cat([x, x])),
        ("x + transpose(x, 0, 1)", lambda x: x + x.T),
        ("x - mean(x, 0)", lambda x: x - x.mean(0)),
        ("sum(x, 0) ** 2", lambda x: x.sum(0) ** 2),
        ("sum(x, 0) + 1", lambda x: x.sum(0) + 1),
        ("max(x, 0)", lambda x: x.amax(0)),
        ("reshape(x, [-1])", lambda x: x.flatten()),
        ("reshape(transpose(x, 0, 1), [-1])", lambda x: x.T.flatten()),
        ("take(x, arange(N) // 2)", lambda x: x[torch.arange(5) // 2]),
    ],
)
def test_what_crosses_uneven_shards_is_gathered_first(body, reference):
    found = check((2,), op("x: [N, N]", f"return {body}"), reference, {"x": randn(5, 5)}, "torch", x=[S0])
    assert found.results == [[R]]


def test_a_replicated_table_is_read_at_each_ranks_own_positions():
    ours = op("ids: i64[B, S], table: [V, D], cos: [S, D]", "return take(table, ids) * cos")
    arguments = {"ids": torch.randint(6, (3, 5)), "table": randn(6, 4), "cos": randn(5, 4)}
    for sharded in ([S0], [S1]):
        found = check((2,), ours, lambda ids, table, cos: table[ids] * cos, arguments, ids=sharded)
        assert (found.results, found.gradients["table"], found.collectives) == ([sharded], [P], [])
        assert found.gradients["cos"] == [P]


def test_a_replicated_result_beside_a_sharded_one_is_counted_once():
    ours = op("x: [N, D], w: [D]", "return x * w, exp(w)")
    found = check((2, 2), ours, lambda x, w: (x * w, w.exp()), {"x": randn(5, 3), "w": randn(3)}, x=[S0, S0])
    assert (found.results, found.collectives) == ([[S0, S0], [R, R]], [])


def test_an_axis_that_broadcasts_is_not_taken_for_a_shard():
    ours = op("x: [N, D], y: [N|1, D], z: tensor", "return x + y * z")
    arguments = {"x": randn(4, 3), "y": randn(1, 3), "z": randn(1, 3)}
    assert check((2,), ours, lambda x, y, z: x + y * z, arguments, x=[S0], y=[S0], z=[S0]).results == [[S0]]


def test_cotangents_may_be_placed_otherwise_and_second_derivatives_work():
    x, w, seed = randn(5, 4), randn(4), randn(5, 4)

    def second(function, x, w, seed):
        dx, dw = torch.autograd.grad(function(x, w), (x, w), seed, create_graph=True)
        return torch.autograd.grad((dx * dx).sum() + dw.cos().sum(), (x, w, seed))

    def run(mesh):
        for placement in (R, P, S1):
            found = second(NORM, placed(x, mesh, [S0]), placed(w, mesh), placed(seed, mesh, [placement]))
            assert_close([each.full_tensor() for each in found], second(norm, x, w, seed))

    on_ranks((2,), run)


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("a + b", [3, 3]),
        ("2 * (a + b)", [6, 6]),
        ("reshape(transpose(a + b, 0, 1), [D, 1, N])", [3, 3]),
        ("concat([a, b], axis=1) + concat([b, a], axis=1)", [6, 6]),
    ],
)
@pytest.mark.parametrize("second", [S0, R])
def test_gradients_that_share_memory_accumulate_apart(body, want, second):
    ours = op("a: [N, D], b: [N, D]", f"return {body}")

    def run(mesh):
        a, b = placed(randn(4, 3), mesh, [S0]), placed(randn(4, 3), mesh, [second])
        cotangent = torch.ones_like(ours(a, b))
        for _ in range(3):
            ours(a, b).backward(cotangent)
        assert [t.full_tensor().unique().item() for t in (a.grad, b.grad, cotangent)] == [*want, 1]

    on_ranks((2,), run)


def test_a_whole_cotangent_and_its_slices_accumulate_apart():
    def run(mesh, ours):
        given = {name: placed(randn(4, 2 if name == "c" else 1), mesh, [S0]) for name in "abc"}
        for _ in range(3):
            result = ours(**given)
            (result * torch.ones_like(result)).sum().backward()
        assert [t.grad.full_tensor().unique().tolist() for t in given.values()] == [[3]] * 3

    for order in ("abc", "cab", "acb"):
        ours = op(", ".join(f"{name}: [N, _]" for name in order), "return concat([a, b], axis=1) + c")
        on_ranks((2,), functools.partial(run, ours=ours))


@pytest.fixture
def seed_of_rank(monkeypatch):
    """Threads share one generator, so this gives each rank its own seed, as processes with their own would have."""
    own = threading.local()
    monkeypatch.setattr(torch, "randint", lambda *args, **kwargs: torch.tensor(own.seed))
    return own


@pytest.mark.parametrize(
    ("body", "placements", "seeds", "communicates"),
    [
        ("dropout(x, 0.5) * w", [S0, S1], [7, 7, 7, 7], False),
        ("dropout(x, 0.5) * w", [S0, R], [7, 1, 7, 2], True),
        ("x * dropout(w, 0.5)", [S0, S0], [7, 1, 2, 3], True),
    ],
)
def test_dropout_has_one_processs_mask_and_replicas_share_a_seed(seed_of_rank, body, placements, seeds, communicates):
    ours = op("x: [N, D], w: [D]", f"return {body}")
    arguments = {"x": randn(5, 32), "w": randn(32)}
    seed_of_rank.seed = 7
    kept = ours(**arguments) != 0

    def run(mesh):
        seed_of_rank.seed = seeds[mesh.get_rank()]
        return compared(mesh, ours, lambda x, w: 2 * kept * x * w, arguments, {"x": placements})

    assert bool(on_ranks((2, 2), run, "interpret")[0].collectives) == communicates


def test_ready_made_ops_and_shapes_see_the_whole_tensor():
    x = torch.randn(5, 6)

    def run(mesh):
        parts = topsc.split(placed(x, mesh, [S0]), [2, -1], axis=1)
        assert (topsc.shape(parts[0]).tolist(), topsc.split_info(parts, 1).tolist()) == ([5, 2], [2, 4])
        assert_close(topsc.concat(parts[::-1], axis=1).full_tensor(), x.roll(-2, 1))

    on_ranks((2,), run)


def test_out_is_written_in_place_however_it_is_placed():
    x, w = torch.randn(5, 4), torch.randn(4)

    def run(mesh):
        for placement in (S0, S1, R):
            out, given = placed(torch.zeros(5, 4), mesh, [placement]), (placed(x, mesh, [S0]), placed(w, mesh))
            with Collectives() as seen:
                assert NORM(*given, out=out) is out
            assert bool(seen.names) == (placement != S0)
            assert_close(out.full_tensor(), norm(x, w))

    on_ranks((2,), run, "interpret")


def test_a_view_or_gradient_with_gaps_or_repeats_does_not_pass_for_contiguous():
    def run(mesh):
        x = placed(randn(4, 6), mesh, [S0])
        half = op("x: [N, D]", "return view(x[:, :3])")(x)
        assert half.stride() == (6, 1) and half.reshape(-1).shape == (12,)
        for _ in range(2):
            topsc.concat([x, x.detach()], axis=1).sum().backward()
        assert x.grad.full_tensor().unique().tolist() == [2]

    on_ranks((2,), run)


def test_channels_last_shards_give_a_channels_last_result():
    def run(mesh):
        shard = torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
        result = op("x: [B, C, H, W]", "return relu(x)")(DTensor.from_local(shard, mesh, [S0]))
        assert result.stride() == result.to_local().stride() == shard.stride()

    on_ranks((2,), run)


@pytest.mark.parametrize("edited", ["x", "result"])
def test_editing_a_tensor_that_backward_reads_is_autograds_usual_error(edited):
    exp, square, start = op("x: [N]", "return exp(x)"), op("x: [N]", "return x * x"), randn(4)

    def run(mesh):
        leaf = placed(start, mesh, [S0])
        x = leaf.clone()
        result = square(x) if edited == "x" else exp(x)
        (x if edited == "x" else result).mul_(2)
        try:
            (gradient,) = torch.autograd.grad(result.sum(), leaf)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:
            assert edited == "result"
            assert_close(gradient.full_tensor(), 2 * start.exp())

    on_ranks((2,), run)


def test_plain_tensors_other_meshes_and_wrong_shards_are_refused():
    x, w = torch.randn(4, 3), torch.randn(3)

    def run(mesh):
        rows, columns = (type(mesh).from_group(mesh.get_group(dim), "cpu") for dim in range(2))
        sharded = placed(x, rows, [S0])
        with pytest.raises(topsc.ShapeError, match="x is a DTensor, but w is a plain tensor"):
            NORM(sharded, w)
        with pytest.raises(topsc.ShapeError, match=r"w is on DeviceMesh.*, but x is on"):
            NORM(sharded, placed(w, columns))
        with pytest.raises(topsc.ShapeError, match=r"x must be torch.float32 \[2, 3\]"):
            NORM(DTensor.from_local(x[:1], rows, [S0], shape=x.shape, stride=x.stride()), placed(w, rows))
        assert_close(op("x: [N, D], s: []", "return x * s")(sharded, w[0]).full_tensor(), x * w[0])

    def run_implicitly(mesh):
        with implicit_replication():
            assert_close(NORM(placed(x, mesh, [S0]), w).full_tensor(), norm(x, w))

    on_ranks((2, 2), run)
    on_ranks((1,), run_implicitly)
