"""Unmodified models, fused, against eager."""

import copy
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import small_models
import torch
from against_eager import assert_near, assert_same_step
from small_models import batch, build
from torch.utils._python_dispatch import TorchDispatchMode

import topsc
from topsc.runtime.launch import machines

MODES = ["eval", "training", "autocast"]
QUICK = {("llama", "autocast"), ("gpt2", "training"), ("convnext", "eval"), ("densenet", "training")}


def case(*values, is_quick):
    return pytest.param(*values, marks=() if is_quick else pytest.mark.slow)


@pytest.fixture(autouse=True)
def _forgotten_graphs():
    """Dynamo remembers which sizes of a function have varied."""
    torch._dynamo.reset()


class Glue(TorchDispatchMode):
    """Lists the ATen ops that move data, other than matrix products, convolutions, pools and attention."""

    def __init__(self):
        super().__init__()
        self.ops = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    @torch.compiler.disable
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and not re.search(
            r"mm|convolution|pool|attention|empty|view|as_strided|scalar_dense", str(op)
        ):
            self.ops.append(op)
        return op(*args, **kwargs or {})


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("name", "mode"),
    [case(name, mode, is_quick=(name, mode) in QUICK) for name in small_models.NAMES for mode in MODES],
)
def test_the_loss_and_every_gradient_match_eager(name, mode):
    assert_same_step(build(name).train(mode != "eval"), batch(name, labels=True), autocast=mode == "autocast")


@pytest.mark.parametrize(
    "name", [case(name, is_quick=name in ("gemma3", "swin")) for name in small_models.NAMES if name != "mixtral"]
)
def test_nine_tenths_of_the_ops_between_heavy_ones_run_in_kernels(name):
    model, inputs = build(name).eval(), batch(name)
    with torch.no_grad(), topsc.backend("interpret"):
        with Glue() as eager:
            expected = model(**inputs)["logits"]
        topsc.fuse(model)(**inputs)
        with Glue() as fused:
            actual = model(**inputs)["logits"]
    assert_near(actual, expected, "logits", floor=0)
    assert len(fused.ops) <= len(eager.ops) / 10


@pytest.mark.parametrize("mode", [case(mode, is_quick=mode == "eval") for mode in [*MODES, "bf16"]])
def test_a_llama_layer_takes_four_launches_and_no_kernel_of_its_own(mode):
    launched = []
    for layers in (2, 3):
        model = topsc.fuse(build("llama", num_hidden_layers=layers).train(mode == "training"))
        model.to(torch.bfloat16 if mode == "bf16" else torch.float32)
        with (
            mock.patch.object(machines, "interpret", wraps=machines.interpret) as interpret,
            torch.set_grad_enabled(mode == "training"),
            torch.autocast("cpu", enabled=mode == "autocast"),
            topsc.backend("interpret"),
        ):
            model(**batch("llama"))
        launched.append([call.args[0].source for call in interpret.call_args_list])
    assert len(launched[1]) - len(launched[0]) == 4
    assert len(launched[0]) <= 2 * 4 + 3
    assert set(launched[1]) == set(launched[0])


@pytest.mark.parametrize("name", [case(name, is_quick=name == "llama") for name in small_models.NAMES])
def test_new_batch_sizes_and_lengths_stop_compiling_after_the_second(name):
    model = build(name).eval()
    fused, before = topsc.fuse(copy.deepcopy(model)), graphs()
    with torch.no_grad():
        for size, length in [(2, 6), (3, 7), (4, 9), (5, 11), (7, 16), (2, 33)]:
            inputs = batch(name, size, length)
            assert_near(fused(**inputs)["logits"], model(**inputs)["logits"], "logits", floor=0)
    assert graphs() - before == 2


@pytest.mark.parametrize("name", [case(name, is_quick=name == "llama") for name in small_models.CAUSAL])
def test_generating_with_a_growing_cache_gives_eagers_tokens(name):
    model = build(name, initializer_range=0.5, tie_word_embeddings=False).eval()  # or it would repeat one token
    prompt, mask = batch(name, length=3)["input_ids"], torch.tensor([[0, 1, 1], [1, 1, 1]])
    settings = dict(attention_mask=mask, do_sample=False, min_new_tokens=9, max_new_tokens=9)
    expected = model.generate(prompt, **settings)
    with topsc.backend("interpret"):
        assert topsc.fuse(model).generate(prompt, **settings).tolist() == expected.tolist()
    assert len(expected[:, 3:].unique()) > 3
    before = graphs()
    model.generate(prompt, **settings | dict(min_new_tokens=20, max_new_tokens=20))
    assert graphs() == before


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_model_with_checkpointed_layers_has_eagers_gradients(reentrant):
    model = build("llama", use_cache=False).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(model, batch("llama", labels=True))


@pytest.mark.slow
@pytest.mark.parametrize("as_kernels", [False, True], ids=["by default", "compiled"])
def test_the_pretrained_example_says_what_eager_says(as_kernels, capsys, monkeypatch, request):
    pytest.importorskip("transformers")
    if as_kernels:
        request.getfixturevalue("compiled")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # the fixture takes CPU tensors
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fuse_pretrained.py"))["main"](["--tokens", "8"])
    eager, fused = (line.partition(": ")[2] for line in capsys.readouterr().out.splitlines()[:2])
    assert fused == eager
    assert "Paris" in fused
