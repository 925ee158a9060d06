"""Fused models whose tensors are on a GPU, where PyTorch has other layouts, autocast rules and threads."""

import pytest
import small_models
import torch
from against_eager import assert_same_step
from small_models import build

import topsc

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _fresh_and_precise(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # it would magnify a last bit to the tenth


def batch(name, **options):
    return {key: tensor.cuda() for key, tensor in small_models.batch(name, **options).items()}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", small_models.NAMES)
def test_a_training_step_matches_eager(name, autocast):
    assert_same_step(build(name).cuda().train(), batch(name, labels=True), autocast, "triton")


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_layers_have_eagers_gradients(reentrant):
    model = build("llama", use_cache=False).cuda().train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(model, batch("llama", labels=True), backend="triton")


@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
def test_generating_gives_eagers_tokens(name):
    model = build(name, initializer_range=0.5, tie_word_embeddings=False).cuda().eval()
    prompt, settings = batch(name, length=3)["input_ids"], dict(do_sample=False, min_new_tokens=9, max_new_tokens=9)
    expected = model.generate(prompt, **settings)
    assert topsc.fuse(model).generate(prompt, **settings).tolist() == expected.tolist()
