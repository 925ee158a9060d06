"""An exported op is a PyTorch op to `torch.compile`, `torch.export` and their kin."""

import io
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from standalone import agree, exported, leaf, load, spaced
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

SPEC = """
op norm(x: [..., D], w: [D], eps: float = 1e-6) { return rms_norm(x, eps=eps) * w }
op centre(x: [N, D], cut: int = 3) { return (x - mean(x, axis=0)) / sqrt(N), view(x[:, :cut]) }
op join(xs: list[N, _]) { return concat(xs, axis=1) }
op overlap(a: [N, D], b: [N, D], c: [N, 1]) { return concat([a, c], axis=1) + concat([c, b], axis=1) }
op mirror(mut x: [N, D], y: [N, D]) { x += flip(y, -1) }
op drop(x: [N, D]) { return dropout(x, 0.5) }
op tint(x: [B, C, H, W], w: [C]) { return x * w[:, None, None] }
op temper(x: [N, D], a: float = 1.0, k: int = 1) { return x * log(N) * maximum(a, 0.5) + k, N > 3 }
op total(x: [N, D], axis: ints = -1) { return sum(x, axis) }
"""
with_spec = exported(SPEC, "N=4", "D=16", "xs=3", "...=4", "B=2", "C=4", "H=2", "W=2")


def norm(x, w, eps=1e-6):
    return F.rms_norm(x, x.shape[-1:], eps=eps) * w


def centre(x, cut=3):
    return (x - x.mean(0)) / x.shape[0] ** 0.5, x[:, :cut]


def temper(x, a=1.0, k=1):
    return x * math.log(len(x)) * max(a, 0.5) + k


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options)


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@with_spec
def test_one_graph_serves_all_sizes_and_still_picks_the_tuned_kernels(kernels):
    op = compiled(kernels.norm, dynamic=True)
    agree(op, norm, leaf(3, 10), leaf(10))
    with torch.compiler.set_stance("fail_on_recompile"):
        agree(op, norm, leaf(200, 24), leaf(24))
        kernels.launched.clear()
        agree(op, norm, leaf(4, 16), leaf(16))
    assert kernels.launched[:2] == ["norm_forward", "norm_backward"]


@with_spec
def test_views_lists_and_floats_of_sizes_compile_with_dynamic_shapes(kernels):
    op = compiled(lambda x, y: (*kernels.centre(x), kernels.join([x, y, x])), dynamic=True)

    def reference(x, y):
        return *centre(x), torch.cat([x, y, x], 1)

    agree(op, reference, leaf(5, 8), leaf(5, 6))
    with torch.compiler.set_stance("fail_on_recompile"):
        agree(op, reference, leaf(7, 9), leaf(7, 4))


@with_spec
def test_what_only_the_kernels_take_of_a_size_puts_no_guard_on_it(kernels):
    op = compiled(lambda x: kernels.temper(x)[0], dynamic=True)
    agree(op, temper, leaf(5, 8))
    with torch.compiler.set_stance("fail_on_recompile"):
        agree(op, temper, leaf(7, 8))


@with_spec
def test_a_size_may_depend_on_values_and_be_zero(kernels):
    op = compiled(lambda x: kernels.centre(x[x[:, 0] > 0])[0].square().sum(0))
    for x in (leaf(9, 4), torch.full((9, 4), -1.0, requires_grad=True)):
        agree(op, lambda x: centre(x[x[:, 0] > 0])[0].square().sum(0), x)


@with_spec
def test_numbers_are_taken_and_given_as_in_an_eager_call(kernels):
    x = torch.randn(5, 4)
    result, flag = compiled(kernels.temper)(x, 0.25)
    assert_close(result, temper(x, 0.25))
    assert flag is True
    assert_close(compiled(kernels.total, dynamic=True)(x, -1), x.sum(-1))
    op = compiled(lambda x, k: kernels.temper(x, np.sqrt(x.shape[1]), k)[0], fullgraph=False)
    assert_close(op(x, np.int64(3)), temper(x, 2.0, 3))


@with_spec
def test_compiled_autograd_leaves_the_launches_alone(kernels):
    x, w = leaf(4, 16), torch.randn(16)
    total = kernels.norm(x, w).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        total.backward()
    assert_close(x.grad, torch.autograd.grad(norm(x, w).sum(), x)[0])


@pytest.mark.slow
@with_spec
def test_inductor_reads_a_tensor_before_the_op_that_writes_it(kernels):
    def function(x, y, w, mirror=kernels.mirror):
        old = x * 2
        mirror(x, y)
        return old + x + w

    x, y, w = torch.randn(4, 16), torch.randn(4, 16), leaf(16)
    assert_close(compiled(function, "inductor")(x.clone(), y, w), 3 * x + y.flip(-1) + w)


@with_spec
def test_inductor_keeps_layouts_and_skips_a_frozen_weight(kernels):
    op = compiled(kernels.tint, "inductor")
    x = leaf(2, 4, 3, 5).detach().to(memory_format=torch.channels_last).requires_grad_()
    assert agree(op, lambda x, w: x * w[:, None, None], x, torch.randn(4)).stride() == x.stride()


@with_spec
def test_the_choice_of_channels_last_fixes_no_size(kernels):
    op = compiled(kernels.tint, dynamic=True)
    op(torch.randn(2, 4, 3, 5), torch.randn(4))
    with torch.compiler.set_stance("fail_on_recompile"):
        agree(op, lambda x, w: x * w[:, None, None], torch.randn(3, 6, 7, 9), torch.randn(6))


@with_spec
def test_gradients_that_overlap_accumulate_apart_when_compiled(kernels):
    op, given = compiled(kernels.overlap), [leaf(1, 4), leaf(1, 4), leaf(1, 1)]
    for _ in range(3):
        (op(*given) * 2).sum().backward()
    assert [tensor.grad.tolist() for tensor in given[:2]] == [[[6.0] * 4]] * 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dynamic", [False, True])
@with_spec
def test_a_view_is_written_where_it_lies_and_a_clone_of_it_is_read_as_it_was(kernels, backend, dynamic):
    def function(cache, mirror=kernels.mirror):
        mirror(cache[1, 1:], cache[1, 1:].clone())

    op = compiled(function, backend, dynamic=dynamic)
    for rows, start in ((4, 0), (5, 0), (5, 1)):
        room = torch.randn(4, rows, 6)
        want = room.clone()
        function(want[start:][:3], lambda x, y: x.add_(y.flip(-1)))
        op(room[start:][:3])
        assert torch.equal(room, want)


@with_spec
def test_two_calls_of_dropout_draw_two_masks_when_compiled(kernels):
    x = torch.ones(8, 16, requires_grad=True)
    first, second = compiled(lambda x: (kernels.drop(x), kernels.drop(x)))(x)
    assert not torch.equal(first, second)
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)


@pytest.mark.parametrize("strict", [False, True])
@with_spec
def test_an_exported_program_has_dynamic_sizes_and_gradients_and_can_be_saved(kernels, strict):
    model, rows = Calling(lambda x, w: kernels.centre(kernels.norm(x, w))), torch.export.Dim("rows")
    shapes = [({0: rows}, None)]
    program = torch.export.export(model, (leaf(4, 16), leaf(16)), dynamic_shapes=shapes, strict=strict)
    module = reloaded(program)
    for count in (1, 7):
        agree(module, lambda x, w: centre(norm(x, w)), leaf(count, 16), leaf(16))

    x, w = leaf(9, 16), leaf(16)
    results = reloaded(program.run_decompositions())(x, w)
    assert_close(results, centre(norm(x, w)))
    with pytest.raises(RuntimeError, match="no autograd formula"):
        results[0].sum().backward()


@with_spec
def test_the_ops_pass_opcheck(kernels):
    torch.library.opcheck(kernels.norm.op, (leaf(2, 3, 16), leaf(16)))
    torch.library.opcheck(kernels.centre.op, (spaced(leaf(4, 16)), 2))
    torch.library.opcheck(kernels.join.op, ([leaf(4, 2), leaf(4, 3), torch.randn(4, 5)],))
    torch.library.opcheck(kernels.mirror.op, (torch.randn(4, 16), torch.randn(4, 16)))


@with_spec
def test_autocast_changes_nothing_and_the_dtypes_that_it_mixes_are_served(kernels):
    def function(x, matrix, w, norm=kernels.norm):
        with torch.autocast("cpu", torch.bfloat16):
            return norm(x @ matrix, w)

    for op in (function, compiled(function)):
        result = agree(op, lambda x, matrix, w: norm(x @ matrix, w), leaf(4, 8), leaf(8, 16), leaf(16), tolerance=4e-2)
        assert result.dtype == torch.float32


@with_spec
def test_an_eager_call_meets_no_op_of_the_module_unless_a_mode_watches(kernels):
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.name())
            return op(*args, **(kwargs or {}))

    with torch.profiler.profile() as profile:
        kernels.norm(leaf(4, 16), leaf(16)).sum().backward()
    assert not [event.name for event in profile.events() if event.name.startswith("topsc_")]
    with Watching():
        agree(kernels.norm, norm, leaf(4, 16), leaf(16))
    own = [name.partition("::")[2] for name in seen if name.startswith("topsc_")]
    assert own == ["launch_norm_forward", "launch_norm_backward"]


@exported("op twice(x: [N]) { return x * 2 }")
def test_a_module_imported_twice_and_an_edited_copy_of_it_live_in_one_process(kernels):
    path = Path(kernels.__file__)
    edited = Path(shutil.copy(path, path.with_name("edited.py")))
    edited.write_text(path.read_text().replace("x * 2.0", "x * 3.0"))
    again, other = load(path), load(edited)
    assert again.twice.op is kernels.twice.op is not other.twice.op
    results = compiled(lambda x: [module.twice(x).sum() for module in (kernels, again, other)])(torch.ones(2))
    assert [result.item() for result in results] == [4, 4, 6]


@with_spec
def test_a_bad_call_is_refused_when_compiled(kernels):
    with pytest.raises(RuntimeError, match=r"norm: w is declared \[D\]"):
        compiled(kernels.norm)(leaf(4, 16), leaf(15))
    x = torch.ones(4, 4)
    with pytest.raises((RuntimeError, ValueError), match=r"overlap|single memory location"):
        compiled(kernels.mirror)(x[:1].expand(4, 4), x)
