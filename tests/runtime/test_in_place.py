"""`mut` parameters: what is stored, what is refused, and how PyTorch's machinery sees the change."""

import pickle

import pytest
import torch
from cases import op_of
from command_line import topsc as command
from ranks import on_ranks
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close
from watching import addresses, watched

import topsc

SPEC = """
op add(mut x: [N, D], y: [N, D]) { x += y }

op step(mut state: [N, D], x: [N, D]) {
    state = 0.5 * state + x
    return state * x
}

op append(mut cache: [L, D], rows: [S, D], at: i64[S]) { cache[at] = rows }

op double_each(mut xs: list, ys: list) { xs = [2 * x + y for x, y in zip(xs, ys)] }

op twice(mut x: [N, D], y: [N, D]) {
    add(x, y)
    add(x, y)
    return x * 1
}
"""


@pytest.fixture
def ops():
    return topsc.loads(SPEC)


def op(parameters, body):
    return topsc.loads(f"op f({parameters}) {{ {body} }}").f


def test_the_last_value_is_stored_with_the_callers_dtype_and_strides(ops, each_backend):
    room = torch.zeros(7, 12, dtype=torch.bfloat16)
    x, y = room.T[1::3], torch.randn(4, 7)
    version = room._version
    assert ops.add(x, y) is None
    assert torch.equal(x, y.bfloat16()) and room.count_nonzero() == y.numel()
    assert room._version > version


def test_a_call_changes_its_callers_names(ops, each_backend):
    x = torch.ones(2, 3)
    assert torch.equal(ops.twice(x, torch.ones(2, 3)), torch.full((2, 3), 3.0)) and (x == 3).all()


def test_a_result_that_is_a_mut_value_is_a_tensor_of_its_own(each_backend):
    x = torch.ones(3)
    old, new = op("mut x: [N]", "old = x; x = x + 1; return old, x")(x)
    x.zero_()
    assert (old.tolist(), new.tolist()) == ([1] * 3, [2] * 3)


HAZARDS = {
    "x = x + flip(x, 0)": lambda x: x + x.flip(0),
    "x = x + flip(x, 1)": lambda x: x + x.flip(1),
    "x = roll(x, 1, 0)": lambda x: x.roll(1, 0),
    "x[1:] = x[:-1]": lambda x: torch.cat([x[:1], x[:-1]]),
    "x[:, :-1] = x[:, 1:]": lambda x: torch.cat([x[:, 1:], x[:, -1:]], 1),
    "lo, hi = split(x, axis=1); x = concat([hi, lo], 1)": lambda x: x.roll(x.shape[1] // 2, 1),
    "x = transpose(x, 0, 1)": lambda x: x.T,
    "x = x - x[0]": lambda x: x - x[0],
    "x = x - x[:, :1]": lambda x: x - x[:, :1],
    "x -= max(x, 0)": lambda x: x - x.amax(0),
    "x -= max(x)": lambda x: x - x.max(),
    "x = cumsum(x, 0)": lambda x: x.cumsum(0),
    "x = take(x, (arange(N) * 7) % N)": lambda x: x[torch.arange(len(x)) * 7 % len(x)],
}


@pytest.mark.parametrize("backend", ["interpreted", "compiled"])
@pytest.mark.parametrize("body", HAZARDS)
def test_each_read_sees_the_value_that_the_text_says_with_many_programs(body, backend, request):
    request.getfixturevalue(backend)
    x = torch.randint(100, (192, 192)).float()
    want = HAZARDS[body](x.clone())
    op("mut x: [N, N]", body)(x)
    assert torch.equal(x, want)


def _sparse_momentum(a, b, i, j, v):
    b[i] = b[i] * 2 + v
    a[i] -= b[i]


def _swap_rows(a, b, i, j, v):
    old = b[j].clone()
    b[i] = v
    a[i] = b[j] - old


ROWS = {
    "b[i] = b[i] * 2 + v; a[i] -= b[i]": (_sparse_momentum, 4),
    "old = b[j]; b[i] = v; a[i] = b[j] - old": (_swap_rows, None),
    "a[i] = v; a[j] += v; b[i] = a[i]": (
        lambda a, b, i, j, v: b.index_copy_(0, i, a.index_copy_(0, i, v).index_add_(0, j, v)[i]),
        4,
    ),
    "a[i] *= 2; a[j] -= v": (lambda a, b, i, j, v: a.index_add_(0, i, a[i]).index_add_(0, j, -v), 4),
    "a[i] = take(a, i, unique=true) - v": (lambda a, b, i, j, v: a.index_add_(0, i, -v), 1),
    "a[i] = take(a, j, unique=true) - v": (lambda a, b, i, j, v: a.index_copy_(0, i, a[j] - v), 2),
    "a[i] = flip(take(a, i, unique=true), 0)": (lambda a, b, i, j, v: a.index_copy_(0, i, a[i].flip(0)), 2),
    "r = take(a, i, unique=true); a[i] = r - max(r, 1)[:, None]": (
        lambda a, b, i, j, v: a.index_add_(0, i, -a[i].amax(1, True).expand_as(v)),
        1,
    ),
}


@pytest.mark.parametrize("backend", ["interpreted", "compiled"])
@pytest.mark.parametrize("body", ROWS)
def test_rows_that_are_read_and_written_cost_no_copy_of_their_table(body, backend, request):
    request.getfixturevalue(backend)
    rows, (reference, launches) = op("mut a: [N, D], mut b: [N, D], i: i64[S], j: i64[S], v: [S, D]", body), ROWS[body]
    a, b, v = (torch.randint(9, (count, 128)).float() for count in (90, 90, 60))
    i, j = torch.randperm(90)[:60], torch.randperm(90)[:60]
    reference(*(want := [a.clone(), b.clone()]), i, j, v), rows(a, b, i, j, v)
    assert_close([a, b], want, rtol=0, atol=0)
    if launches:
        large = torch.empty(10**6, 128, device="meta")
        found = rows.inspect(large, large.clone(), i.to("meta"), j.to("meta"), v.to("meta")).forward
        assert len(found) == launches and sum(each.bytes_read + each.bytes_written for each in found) < 12 * v.nbytes


@pytest.mark.parametrize("backend", ["interpreted", "compiled"])
@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("new", ["concat([s[{0}1:], x], {1})", "concat([s, x], {1})[{0}1:]"])
def test_a_short_state_shifts_in_one_launch(new, axis, backend, request):
    request.getfixturevalue(backend)
    shapes = [("[B, W, D]", "[B, 1, D]"), ("[B, D, W]", "[B, D, 1]")][axis - 1]
    shift = op(f"mut s: {shapes[0]}, x: {shapes[1]}", f"s = {new.format(':, ' * axis, axis)}; return sum(s, {axis})")
    for width, launches in [(4, 1), (3, 1), (9, 2)]:
        s, x = (torch.randint(9, (5, count, 512)).float().movedim(1, axis).contiguous() for count in (width, 1))
        want = torch.cat([s, x], axis).narrow(axis, 1, width)
        assert len(shift.inspect(s, x).forward) == launches
        assert torch.equal(shift(s, x), want.sum(axis)) and torch.equal(s, want)


def test_backward_keeps_the_rows_that_were_read_and_not_their_cache(each_backend):
    read = op("mut c: [N, D], i: i64[S], v: [S, D]", "y = c[i] * v; c[i] = v; return y")
    cache, at, v = torch.randn(1000, 4), torch.tensor([7, 3]), torch.randn(2, 4, requires_grad=True)
    want = cache[at]
    assert read.inspect(cache, at, v).saved_bytes == v.nbytes
    read(cache, at, v).sum().backward()
    assert_close(v.grad, want)


def test_two_tensors_are_swapped(each_backend):
    a, b = torch.zeros(3000), torch.ones(3000)
    op("mut a: [N], mut b: [N]", "a, b = b, a")(a, b)
    assert a.eq(1).all() and b.eq(0).all()


def test_strides_may_differ_on_an_axis_of_size_one(ops, each_backend):
    xs = [torch.ones(4, 1, 3), torch.ones(1, 5)]
    ys = [torch.arange(12.0).as_strided((4, 1, 3), (3, 77, 1)), torch.arange(5.0).as_strided((1, 5), (0, 1))]
    ops.double_each(xs, ys)
    assert_close(xs, [2 + y for y in ys])
    ops.double_each(ys, xs)
    assert_close(ys, [3 * x - 4 for x in xs])


def test_only_what_changes_is_touched(ops, interpreted):
    cache = torch.zeros(500, 8)
    with watched() as seen:
        ops.append(cache, torch.ones(2, 8), torch.tensor([499, 3]))
        op("mut x: [N, D]", "x[1:3, ::2] += 1")(cache)
    assert seen.launches == [2 * 8 * 4 * 2 + 2 * 8, 2 * 4 * 4 * 2] and cache.sum() == 24
    assert not {*addresses(cache[5])} & {address for load in seen.loads for address in load}


def test_an_append_costs_the_same_whatever_the_caches_size(ops):
    def cost(size):
        rows, at = torch.empty(64, 128, device="meta"), torch.empty(64, dtype=torch.long, device="meta")
        (launch,) = ops.append.inspect(torch.empty(size, 128, device="meta"), rows, at).forward
        return launch.grid, launch.bytes_read, launch.bytes_written

    assert cost(1000) == cost(10**8)


def test_an_optimizers_kernel_does_not_grow_with_its_list():
    def source(count):
        lists = [[torch.empty(64 * (1 + at % 3), 1024, device="meta") for at in range(count)] for _ in range(4)]
        (launch,) = op_of("adamw").inspect(*lists, 0.1, 0.1, 0.5, 0.5).forward
        return launch.source

    assert len(source(270)) <= len(source(30)) + 20


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda x: (x.requires_grad_(), torch.ones(4, 4)), "gradient"),
        (lambda x: (x[:1].expand(4, 4), torch.ones(4, 4)), "overlap each other"),
        (lambda x: (x.as_strided((4, 4), (1, 1)), torch.ones(4, 4)), "overlap each other"),
        (lambda x: (x, x.T), "overlap"),
        (lambda x: (x[1:], x[:-1]), "overlap"),
    ],
    ids=["needs a gradient", "expanded", "windows", "its transpose", "shifted"],
)
def test_a_bad_argument_is_refused_before_anything_is_written(ops, each_backend, arguments, cause):
    ops.add(torch.ones(4, 4), torch.ones(4, 4)), ops.add(torch.ones(3, 4), torch.ones(3, 4))
    x = torch.ones(4, 4)
    with pytest.raises(topsc.TopsError, match=cause):
        ops.add(*arguments(x))
    assert (x == 1).all()


def test_a_list_that_has_a_tensor_twice_is_refused(ops, each_backend):
    x = torch.ones(3)
    with pytest.raises(topsc.TopsError, match="overlap"):
        ops.double_each([x, x], [torch.ones(3), torch.ones(3)])


def test_arguments_may_interleave_in_one_buffer(ops, each_backend):
    both = torch.arange(24.0).view(4, 6)
    want = both[:, :3] + both[:, 3:]
    ops.add(both[:, :3], both[:, 3:])
    assert torch.equal(both[:, :3], want)


def test_a_parameter_is_updated_where_gradients_are_off(ops, each_backend):
    weight = torch.nn.Parameter(torch.ones(2, 2))
    with torch.no_grad():
        ops.add(weight, torch.ones(2, 2))
    with torch.inference_mode():
        ops.add(made := torch.ones(2, 2), weight)
    assert (weight == 2).all() and (made == 3).all()


def test_autograd_notices_that_a_saved_tensor_was_changed(ops, each_backend):
    x, w = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    loss = (x * w).sum()
    ops.add(x, torch.ones(2, 2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_gradient_sees_the_state_as_it_was_at_the_call(ops, each_backend):
    state, x = torch.full((2, 3), 4.0), torch.randn(2, 3, requires_grad=True)
    y = ops.step(state, x)
    assert not state.requires_grad
    ops.step(state, x)
    y.sum().backward()
    assert_close(x.grad, 2 + 2 * x.detach())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_torch_compile_keeps_the_change_and_its_order(ops, each_backend, compiler, training):
    def step(state, x):
        before = state + 1
        return before + ops.step(state, x) * state

    found = []
    for function in (step, torch.compile(step, backend=compiler, fullgraph=True)):
        state, x = torch.ones(2, 3), torch.arange(6.0).view(2, 3).requires_grad_(training)
        y = function(state, x)
        found.append((state, y, *(torch.autograd.grad(y.sum(), x) if training else ())))
    assert_close(*found)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("dynamic", [None, True])
def test_torch_compile_writes_a_view_where_it_lies_at_any_size(ops, dynamic, compiler):
    doubled = op("y: [N, D]", "return 2 * y")

    def step(kv, rows, at):
        ops.append(kv.unbind()[1], rows, at)
        ops.add(kv[3:].flatten(0, 1)[2:4], rows)
        ops.double_each([kv[0, 2:], kv[2]], [rows[:1].expand(len(kv[0]) - 2, 3), kv[1]])
        doubled(rows, out=kv[3, :2])

    torch.compiler.reset()
    compiled = torch.compile(step, backend=compiler, dynamic=dynamic, fullgraph=True)
    for length, layer in [(4, 1), (4, 2), (6, 1), (6, 0)]:
        got, rows, at = torch.randn(3, 4, length, 3), torch.randn(2, 3), torch.tensor([0, 2])
        want = got.clone()
        step(want[layer], rows, at), compiled(got[layer], rows, at)
        assert_close(got, want)


def test_one_compiled_graph_serves_each_layers_part_of_a_cache(ops):
    torch.compiler.reset()
    append, caches = torch.compile(lambda *a: ops.append(*a), fullgraph=True), torch.zeros(12, 4, 2)
    for layer, cache in enumerate(caches):
        append(cache, torch.full((1, 2), 1.0 + layer), torch.tensor([1]))
    assert caches.sum((1, 2)).tolist() == [2 + 2 * layer for layer in range(12)]


def test_a_clone_that_a_compiler_drops_still_keeps_arguments_apart(ops):
    x = torch.ones(4, 3)
    torch.compile(lambda x: ops.add(x[1:], x[:-1].clone()), fullgraph=True)(x)
    assert x[:, 0].tolist() == [1, 2, 2, 2]


def test_transforms_refuse_the_same_arguments():
    both, y = op("mut a: [N], mut b: [N], y: [N]", "a += y; b *= 2; return y * y"), torch.ones(1, 3, requires_grad=True)
    x = torch.ones(1, 4)
    for function in (
        lambda x: torch.vmap(both)(x[:, :3], x[:, 1:], y),
        torch.compile(lambda x: both(x[0, :3], x[0, 1:], y[0]), fullgraph=True),
    ):
        with pytest.raises(topsc.ShapeError, match="b overlaps a"):
            function(x)
    with pytest.raises(topsc.ShapeError, match="cannot carry a gradient"):
        torch.vmap(both)(y * 1, x[:, :3], y)
    assert (x == 1).all()


def test_an_exported_program_changes_its_buffer(ops, each_backend):
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(5, 2))

        def forward(self, new, at):
            ops.append(self.rows, new, at)
            return self.rows.sum()

    program = torch.export.export(Cache(), (torch.ones(1, 2), torch.tensor([0])))
    module = program.run_decompositions().module()
    assert [module(torch.ones(1, 2), torch.tensor([at])).item() for at in (1, 4, 4)] == [2, 4, 4]


def test_vmap_changes_each_slice_and_refuses_a_tensor_that_they_share(ops, each_backend):
    x, y = torch.zeros(3, 2, 4), torch.randn(2, 4, 3)
    torch.vmap(ops.step, in_dims=(0, 2))(x, y)
    assert_close(x, y.permute(2, 0, 1))
    with pytest.raises((RuntimeError, topsc.TopsError), match="vmap"):
        torch.vmap(ops.step, in_dims=(None, 2))(x[0], y)


def test_verify_compares_the_changes_on_copies(ops, interpreted):
    right, wrong = (topsc.op(ops.add)(body) for body in (lambda x, y: _add(x, y, 1), lambda x, y: _add(x, y, 2)))
    x = torch.zeros(3, 4)
    assert "x, afterwards" in topsc.verify(right, x, torch.ones(3, 4)).results
    with pytest.raises(AssertionError, match="x, afterwards"):
        topsc.verify(wrong, x, torch.ones(3, 4))
    assert not x.any()


def _add(x, y, times):
    x.add_(y, alpha=times)


def test_the_command_line_runs_explains_and_shows_them(tmp_path):
    (path := tmp_path / "ops.tops").write_text(SPEC)
    for words in (["run"], ["explain", "append"], ["show", "step", "--stage", "graph"], ["check"]):
        outcome = command(words[0], path, *words[1:])
        assert outcome.status == 0, outcome


def test_the_command_line_draws_offsets_that_are_searched_and_takes_a_dtype_for_a_bitcast(tmp_path):
    (path := tmp_path / "ops.tops").write_text("""
    op share(x: [N], at: i32[B + 1]) { return x * take(segment_sum(x, at), searchsorted(at, arange(N), true) - 1) }
    op bits(x: [N]) { return bitcast(x, i16) }
    """)
    assert command("run", path, "share").status == command("run", path, "bits", "x=f16").status == 0


def test_inspecting_writes_nothing_and_a_pickle_still_writes(ops, interpreted):
    x = torch.zeros(3, 4)
    ops.add.inspect(x, torch.ones(3, 4))
    pickle.loads(pickle.dumps(ops.add))(x, torch.ones(3, 4))
    assert (x == 1).all()


def test_each_rank_updates_its_shard(ops):
    def run(mesh):
        x, y = (
            distribute_tensor(torch.arange(15.0).view(5, 3), mesh, [each], src_data_rank=None)
            for each in (Shard(0), Replicate())
        )
        ops.add(x, y)
        with pytest.raises(topsc.TopsError, match="each rank can update alone"):
            ops.append(x, y, distribute_tensor(torch.arange(5), mesh, [Replicate()], src_data_rank=None))
        return x.placements, x.full_tensor()

    placements, x = on_ranks((2,), run, "interpret")[0]
    assert placements == (Shard(0),) and torch.equal(x, 2 * torch.arange(15.0).view(5, 3))


def test_the_new_words_are_still_names(each_backend):
    text = """
    op put(mut: [N], backward: [N]) { return mut - backward }
    op backward(mut mut: [N], topk: [N]) {
        cumsum, round = put(mut, topk), 2
        mut = cumsum * round
    }
    """
    x = torch.full((2,), 5.0)
    topsc.loads(text).backward(x, torch.ones(2))
    assert x.tolist() == [8, 8]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("op f(mut x: [N]) { x = x[1:] }", "shape|size"),
        ("op f(mut x: [N]) { x = 0 }", r"x\[...\] = 0"),
        ("op f(mut n: int) { n = 1 }", "mut"),
        ("op f(mut xs: list[N]) { xs = xs[0] }", "list"),
        ("op f(x: [N]) { x = x + 1 }", "return"),
        ("op f(x: [N, N], i: i64[M]) { x[i, i] = 0; return x }", "one"),
        ("op g(mut x: [N]) { x += 1 }\nop f(mut x: [N]) { g(x * 2) }", "name"),
    ],
)
def test_a_mistake_is_found_at_load(text, cause):
    with pytest.raises(topsc.SpecError, match=cause):
        topsc.loads(text)


def test_overlap_is_found_among_many_tensors_at_each_call():
    add = topsc.loads("op add(mut xs: list, ys: list) { xs = [x + y for x, y in zip(xs, ys)] }").add
    flat = torch.zeros(400)
    xs, ys = list(flat[40:200].view(20, 8)), [flat[300:308]] * 20
    add(xs, ys)
    for start in (36, 40, 100, 196):
        with pytest.raises(topsc.ShapeError, match="overlaps"):
            add(xs, [*ys[1:], flat[start : start + 8]])
    for start in (32, 200, 304):
        add(xs, [*ys[1:], flat[start : start + 8]])
