"""Whole training steps: blocks, checkpoints, eager's own kernels, and what `fuse` and `explain` say of them."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_near, heavy_calls
from small_models import batch, build
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import topsc


@pytest.fixture(autouse=True)
def _no_warnings():
    torch._dynamo.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*topsc")
        yield


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


class Block(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.norm, self.linear, self.breaks = nn.LayerNorm(8), nn.Linear(8, 8), breaks

    def forward(self, x):
        y = self.linear(self.norm(x))
        if self.breaks:
            torch._dynamo.graph_break()
        return x + F.dropout(F.gelu(y), 0.5)


class Model(nn.Module):
    def __init__(self, depth, reentrant=None, breaks=False):
        super().__init__()
        self.embed, self.norm = nn.Embedding(9, 8), nn.LayerNorm(8)
        self.blocks, self.reentrant = nn.ModuleList(Block(breaks) for _ in range(depth)), reentrant

    def forward(self, tokens):
        x = self.embed(tokens) * 2
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return F.cross_entropy(self.norm(x).flatten(0, 1), tokens.flatten() % 8)


TOKENS = torch.arange(12).view(2, 6) % 9


def step(model):
    torch.manual_seed(0)
    model.zero_grad()
    (loss := model(TOKENS)).backward()
    return [loss, *(weight.grad for weight in model.parameters())]


def left_in(report):
    calls = report.left + (report.backward.left if report.backward else [])
    return {op for call in calls if not call.is_heavy for op in call.ops}


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(("depth", "breaks"), [(2, False), (2, True), (5, False)])
def test_blocks_and_the_code_around_their_loop_are_fused_in_every_pass(depth, breaks, reentrant):
    model = Model(depth, reentrant, breaks)
    assert_close(step(topsc.fuse(copy.deepcopy(model))), step(model))
    topsc.fuse(model, dropout=True)
    report = topsc.explain(lambda: model(TOKENS).backward())
    assert {op for call in report.left if not call.is_heavy for op in call.ops} == {"randint", "ones_like"}
    assert left_in(report) <= {"randint", "ones_like", "add", "add_", *["sum"] * breaks}  # a break cuts a bias off


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_block_draws_the_masks_that_it_drew_at_first(reentrant):
    model = topsc.fuse(Model(4), dropout=True)
    expected, model.reentrant = step(model), reentrant
    assert_close(step(model), expected)


def test_a_deep_model_makes_no_more_graphs_than_a_shallow_one():
    counts = []
    for depth in (4, 12):
        torch._dynamo.reset()
        before = graphs()
        step(topsc.fuse(Model(depth)))
        counts.append(graphs() - before)
    assert counts == [3, 3]  # before the loop, a block, and after it


def test_without_gradients_a_deep_model_is_one_graph():
    model, before = topsc.fuse(Model(6)), graphs()
    with torch.no_grad():
        model(TOKENS)
    assert graphs() - before == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_option_and_has_blocks_of_its_own(duplicate):
    model = topsc.fuse(Model(4), dropout=True)
    expected, other = step(model), duplicate(model)
    assert b"topsc" not in pickle.dumps(model.blocks[0])
    nn.init.zeros_(model.blocks[1].linear.weight)
    assert_close(step(other), expected)


def test_explaining_a_model_leaves_its_blocks_plain():
    model = Model(4, reentrant=False)
    assert topsc.explain(model, TOKENS).regions
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_deep_sequential_has_its_other_modules_fused_too():
    model = nn.Sequential(nn.LayerNorm(8), *(Block(False) for _ in range(4)), nn.GELU())
    assert left_in(topsc.explain(topsc.fuse(model, dropout=True), torch.randn(3, 8))) == {"randint"}


def test_a_loop_that_is_moved_out_keeps_its_meaning():
    class Base(nn.Module):
        def forward(self, x):
            return x.cos()

    class Looping(Base):
        def forward(self, x, *rest, scale=2, **options):
            seen = []
            for count, extra in enumerate(rest):
                torch._dynamo.graph_break()
                if count == options["stop"]:
                    break
                last = x = x * scale + extra
                seen.append(lambda: count)  # noqa: B023
            else:
                x = -x
            for _ in range(2):
                x = x + offset
            return super().forward(x + last), [each() for each in seen]

    offset, plain, fused, x = 3, Looping(), topsc.fuse(Looping()), torch.randn(4)
    with pytest.warns(UserWarning, match="`forward` is not fused"):
        for stop in (1, 2, 5):
            assert_close(fused(x, x, 1, 2, stop=stop), plain(x, x, 1, 2, stop=stop))
        with pytest.raises(NameError):
            fused(x, x, stop=0)


def test_torch_compile_takes_a_class_whose_loop_has_been_moved_out():
    model = Model(4)
    expected = step(topsc.fuse(copy.deepcopy(model)))
    assert_close(step(torch.compile(model, backend="eager")), expected)


def test_a_loop_over_blocks_gets_no_warning_whatever_its_module_is_called():
    def function(layers, x):
        for layer in layers:
            x = layer(x)
        return x.sin()

    model = topsc.fuse(Model(4), dropout=True)
    topsc.fuse(function, dropout=True)(model.blocks, torch.randn(3, 8))


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("trace", [lambda model, _: torch.fx.symbolic_trace(model), torch.jit.trace])
def test_other_tracers_see_the_plain_code(trace):
    plain, x = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(4))), torch.randn(3, 8)
    assert_close(trace(topsc.fuse(copy.deepcopy(plain)), x)(x), plain(x))


def test_the_blocks_of_a_fused_model_can_be_scripted():
    plain, x = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(4))), torch.randn(3, 8)
    fused = topsc.fuse(copy.deepcopy(plain))
    scripted = torch.jit.script(fused[1])
    assert_close((scripted(x), fused(x)), (plain[1](x), plain(x)))
    assert next(scripted.parameters()).data_ptr() == fused[1][0].weight.data_ptr()


class Static(nn.Sequential):
    forward = staticmethod(lambda x: x.sin())


ODD_BLOCKS = {
    "lazy": lambda: nn.Sequential(nn.LazyLinear(8), nn.GELU()),
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.GELU())),
    "static": lambda: Static(nn.GELU()),
}


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("name", ODD_BLOCKS)
def test_a_stack_of_odd_blocks_runs_as_in_eager(name):
    def run(change):
        torch.manual_seed(0)
        return change(nn.Sequential(*(ODD_BLOCKS[name]() for _ in range(4))))(torch.ones(3, 8))

    with warnings.catch_warnings(action="ignore"):
        assert_close(run(topsc.fuse), run(lambda model: model))


def test_a_blocks_entry_passes_for_its_method():
    block = topsc.fuse(Model(2)).blocks[0]
    assert (block.forward.__name__, block.forward.__self__, block.forward.__func__) == ("forward", block, Block.forward)


def test_fused_code_takes_the_branch_that_eager_takes_and_another_compiler_does_not():
    def function(x):
        return x.sin() if torch.compiler.is_compiling() else x.cos()

    x = torch.randn(4)
    assert_close(topsc.fuse(function)(x), x.cos())
    assert_close(torch.compile(function, backend="topsc")(x), x.sin())


@pytest.mark.parametrize("name", ["llama", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_attention_and_matrix_products_are_called_as_in_eager(name):
    model, inputs, seen = build(name, use_cache=False).train(), batch(name, labels=True), []
    fused = topsc.fuse(copy.deepcopy(model))
    fused(**inputs)
    for each in (model, fused):
        with heavy_calls() as calls:
            each(**inputs)
        seen.append(calls)
    assert seen[0] == seen[1] and any("attention" in call[0] for call in seen[0])


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_checkpointed_layers_are_fused_under_lora(reentrant):
    peft = pytest.importorskip("peft")
    model = build("llama", use_cache=False, num_hidden_layers=4).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    )
    fused, inputs = topsc.fuse(copy.deepcopy(model)), batch("llama", labels=True)
    model(**inputs).loss.backward()
    report = topsc.explain(lambda: fused(**inputs).loss.backward())
    for (name, mine), theirs in zip(fused.named_parameters(), model.parameters(), strict=True):
        assert_near(mine.grad, theirs.grad, name, floor=0)
    assert left_in(report) <= {"ones_like", "add", "add_"}


def test_a_whole_step_is_explained_with_its_backward_pass_and_saved_bytes():
    x, weight = (torch.randn(size, requires_grad=True) for size in [(64, 32), (32, 32)])
    cotangent = torch.ones(64, 32)

    def whole():
        torch.autograd.grad(((x @ weight).sin().exp() @ weight).erfinv(), x, cotangent)

    with warnings.catch_warnings(action="ignore"):
        fused, eager = topsc.explain(whole), topsc.explain(torch.compiler.disable(whole))
    (region,) = fused.backward.regions
    assert region.bytes == 3 * x.nbytes and not eager.backward.regions
    assert fused.backward.saved_bytes == eager.backward.saved_bytes == 3 * x.nbytes
    assert eager.backward.launches - fused.backward.launches == 2
    assert f"The whole step: {fused.launches + fused.backward.launches} launches" in str(fused)
    assert topsc.explain(torch.sin, x).backward is None


def checkpoint_with_a_side_effect(x, seen={}):  # noqa: B006
    return checkpoint(lambda x: seen.update(x=1) or x.sin().exp(), x.cos(), use_reentrant=False)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sort().values.cumprod(0) * 2, "hardly fused by topsc: 1 of 3 .* no counterpart"),
        (lambda x: F.dropout(x), "random numbers\nhint: .*dropout=True"),
        (lambda x: x @ x, "nothing for topsc to fuse: .* a matrix product"),
        (checkpoint_with_a_side_effect, "has a checkpoint whose function is not fused"),
    ],
)
def test_capturing_little_or_nothing_warns_once_with_the_reason(function, message):
    fused, x = topsc.fuse(function), torch.randn(4, 4, requires_grad=True)
    with pytest.warns(UserWarning, match=message):
        fused(x)
    fused(x)
