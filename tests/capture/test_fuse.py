"""`topsc.fuse` on functions, classes and modules, and beside the rest of PyTorch."""

import copy
import inspect
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_same_call, checked
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import topsc


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 12), nn.Linear(6, 8)

    def forward(self, x, scale=1.0):
        """A gated MLP."""
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up) * scale


@topsc.fuse
class FusedBlock(Block):
    pass


def gated(x, y):
    """A gate."""
    return F.silu(x) * y


def is_fused(result):
    return type(result.grad_fn).__module__.startswith(("topsc", "torch.autograd.function"))


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def plain_twin(module):
    twin = Block()
    twin.load_state_dict(module.state_dict())
    return twin


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.fixture(params=["class", "instance"])
def block(request):
    return FusedBlock() if request.param == "class" else topsc.fuse(Block())


@pytest.fixture
def x():
    return torch.randn(2, 3, 8, requires_grad=True)


def test_a_function_keeps_its_name_signature_and_docstring():
    fused = topsc.fuse(gated)
    assert (fused.__name__, fused.__doc__, inspect.signature(fused)) == ("gated", "A gate.", inspect.signature(gated))


@pytest.mark.parametrize("module", ["__main__", "never_imported"])
def test_a_function_of_a_script_that_is_not_in_sys_modules_is_fused(x, module):
    namespace = {"__name__": module, "torch": torch, "SCALE": 2}
    exec("def scaled(x): return torch.sin(x) * SCALE", namespace)
    assert len(checked(namespace["scaled"], x).regions) == 1


def test_a_module_keeps_its_class_keys_and_signature(block, x):
    assert isinstance(block, Block)
    assert list(block.state_dict()) == list(Block().state_dict())
    assert inspect.signature(block.forward) == inspect.signature(Block().forward)
    assert block.forward.__doc__ == "A gated MLP."
    assert is_fused(block(x))
    assert_same_call(plain_twin(block), block, x)


def test_fusing_leaves_other_modules_of_the_class_and_of_its_base_alone(block, x):
    assert not is_fused(Block()(x))


def test_fusing_twice_changes_nothing(block, x):
    assert topsc.fuse(block) is block
    assert topsc.fuse(FusedBlock) is FusedBlock
    assert_close(block(x), plain_twin(block)(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_a_copy_is_fused_and_uses_its_own_weights(block, x, duplicate):
    expected, twin = block(x), duplicate(block)
    nn.init.zeros_(block.down.weight)
    assert is_fused(twin(x))
    assert_close(twin(x), expected)


def test_a_fused_module_that_version_0_1_pickled_still_loads(x):
    made = pickle.dumps(torch.nn.SiLU(), protocol=0)
    assert made.endswith(b"sb.")
    forward = b"sVforward\nctopsc.capture.fusing\nFusedForward\n(g4\nNtR"
    module = pickle.loads(made[:-3] + forward + b"sb.")
    assert is_fused(module(x))
    assert_close(module(x), F.silu(x))


def test_a_forward_that_was_set_on_the_module_is_the_one_that_is_fused(x):
    module = nn.SiLU()
    module.forward = torch.sin
    assert is_fused(topsc.fuse(module)(x))
    assert_close(copy.deepcopy(module)(x), x.sin())


def test_a_module_follows_new_weights_dtypes_and_devices(x):
    with torch.device("meta"):
        block = topsc.fuse(Block())
    assert block(x.to("meta")).shape == x.shape
    plain = Block()
    block.load_state_dict(plain.state_dict(), assign=True)
    assert_close(block(x), plain(x))
    assert_close(block.double()(x.double()), plain.double()(x.double()))


def test_hooks_run_even_if_added_after_the_first_call(block, x):
    plain = plain_twin(block)
    block(x)
    for module in (block, plain):
        module.register_forward_pre_hook(lambda module, args: args[0] * 2)
        module.up.register_forward_hook(lambda module, args, result: result + 1)
    assert_same_call(plain, block, x)


def test_a_backward_hook_on_a_submodule_sees_eagers_gradient(block, x):
    seen = []
    for module in (block, plain_twin(block)):
        module.norm.register_full_backward_hook(lambda module, inputs, outputs: seen.append(inputs[0]))
        module(x).sum().backward()
    assert_close(*seen)


def test_a_method_and_a_subclass_that_calls_it_are_fused(x):
    class Scaled(FusedBlock):
        @topsc.fuse
        def forward(self, x):
            return super().forward(x).tanh() * 2

    block = Scaled()
    assert_close(block(x), plain_twin(block)(x).tanh() * 2)
    assert len(topsc.explain(block, x).regions) == 3


def test_equal_layers_share_one_graph(x):
    layers = [topsc.fuse(Block()) for _ in range(4)]
    layers[0](x)
    before = graphs()
    for layer in layers:
        assert_close(layer(x), plain_twin(layer)(x))
    assert graphs() == before


def test_numbers_that_vary_are_arguments_and_not_new_graphs(x, interpreted):
    def shifted(x, scale, count):
        return (x * scale + count).clamp(max=scale * 2).roll(count, -1) / (scale + 1)

    fused, before = topsc.fuse(shifted), graphs()
    for step in range(2, 7):
        assert_same_call(shifted, fused, x, step * 0.3, step)
    assert graphs() - before <= 2
    assert topsc.explain(fused, x, 0.7, 3).share == 1


def test_more_kinds_of_call_than_dynamos_limit_are_all_fused():
    fused = topsc.fuse(gated)
    for rank in range(12):
        assert is_fused(fused(*[torch.ones([1] * rank, requires_grad=True)] * 2))
    assert torch._dynamo.config.recompile_limit == 8


@pytest.mark.parametrize("target", [3, "op f() {}", dict])
def test_anything_else_is_refused_by_name(target):
    with pytest.raises(TypeError, match=r"takes a function, an nn\.Module class, a module or an optimizer, not"):
        topsc.fuse(target)


def test_a_mistake_in_the_function_raises_what_eager_raises(x):
    with pytest.raises(RuntimeError, match="must match the size of tensor b"):
        topsc.fuse(gated)(x, torch.ones(5))


@pytest.mark.parametrize("look_up", [lambda t, i: F.embedding(i - 9, t), lambda t, i: t[i, i], lambda t, i: t[i * 2]])
def test_an_index_out_of_range_is_an_error(look_up, each_backend):
    with pytest.raises(IndexError):
        topsc.fuse(look_up)(torch.ones(9, 4), torch.tensor([0, 5]))


def test_the_backend_is_found_by_name_with_no_import():
    code = """
import torch
x = torch.ones(4, requires_grad=True)
print(type(torch.compile(lambda x: x.sin() * 2, backend="topsc", fullgraph=True)(x).grad_fn).__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).startswith("sin_mul_")


def test_second_derivatives_are_right(interpreted):
    arguments = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradgradcheck(topsc.fuse(gated), arguments)


def test_function_transforms_of_a_fused_function_agree_with_eager(x):
    def derivatives(function):
        total = torch.func.grad(lambda x: function(x, x).sum())
        return torch.vmap(total)(x.detach()), torch.func.jvp(function, (x, x), (x, x))

    assert_close(derivatives(topsc.fuse(gated)), derivatives(gated))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_fused_module_can_be_checkpointed(block, x, reentrant):
    checkpoint(block, x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, torch.autograd.grad(plain_twin(block)(x).sum(), x)[0])


def test_a_whole_training_step_can_be_fused(x, interpreted):
    def step(block):
        optimizer = torch.optim.SGD(block.parameters(), 0.1)
        block(x).square().mean().backward()
        optimizer.step()

    block = Block()
    plain = plain_twin(block)
    topsc.fuse(step)(block)
    step(plain)
    assert_close(block.state_dict(), plain.state_dict())


def test_an_outer_compiler_or_export_sees_the_plain_module(block, x):
    expected = plain_twin(block)(x)
    assert_close(torch.compile(block, backend="aot_eager", fullgraph=True)(x), expected)
    assert_close(torch.export.export(block, (x,)).module()(x), expected)


def test_a_written_op_inside_a_fused_function_stays_as_it_is(x):
    twice = topsc.loads("op twice(x: tensor) { return 2 * x }").twice
    report = checked(lambda x: twice(x.sin()).cos(), x)
    assert [call.reason for call in report.left] == ["it is a topsc op already"]


def test_one_tensor_passed_twice_and_written_is_seen_through_both():
    def bump(a, b):
        before = b * 2
        a.add_(1)
        return before, b * 2

    data = torch.randn(4, 4)
    checked(bump, data, data)
    checked(bump, data[1:], data.T)


def test_an_unused_result_leaves_its_inputs_without_a_gradient(x):
    other = torch.ones(3, requires_grad=True)
    topsc.fuse(lambda x, y: (x.sin(), y.cos()))(x, other)[0].sum().backward()
    assert other.grad is None


def test_a_result_can_be_changed_in_place_before_backward(x):
    assert_same_call(lambda x: gated(x, x).relu_(), lambda x: topsc.fuse(gated)(x, x).relu_(), x)


def test_data_parallel_training_cuts_the_graph_into_buckets_that_are_each_fused(x, tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        plain = nn.Sequential(nn.Linear(8, 600), *(nn.Sequential(nn.Linear(600, 600), nn.GELU()) for _ in range(3)))
        model = nn.parallel.DistributedDataParallel(topsc.fuse(copy.deepcopy(plain)), bucket_cap_mb=1)
        for batch in (x, torch.randn(5, 4, 8)):
            result = model(batch)
            assert is_fused(result)
            (result.sum() + plain(batch).sum()).backward()
        assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    finally:
        torch.distributed.destroy_process_group()
