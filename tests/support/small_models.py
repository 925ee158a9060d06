"""Unmodified models from `transformers` and `torchvision`, tiny and with random weights, each with a batch."""

import pytest
import torch

TEXT = dict(vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
TOKENS = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
GROUPED = dict(TEXT, num_key_value_heads=2, **TOKENS)
LANGUAGE = {
    "llama": ("LlamaForCausalLM", "LlamaConfig", GROUPED),
    "qwen3": ("Qwen3ForCausalLM", "Qwen3Config", dict(GROUPED, head_dim=8)),
    "gemma3": (
        "Gemma3ForCausalLM",
        "Gemma3TextConfig",
        dict(GROUPED, head_dim=8, sliding_window=4, layer_types=["sliding_attention", "full_attention"]),
    ),
    "phi3": ("Phi3ForCausalLM", "Phi3Config", GROUPED),
    "gpt_neox": ("GPTNeoXForCausalLM", "GPTNeoXConfig", dict(TEXT, rotary_pct=0.5, **TOKENS)),
    "gpt2": ("GPT2LMHeadModel", "GPT2Config", dict(vocab_size=50, n_embd=32, n_layer=2, n_head=4, **TOKENS)),
    "bert": ("BertForMaskedLM", "BertConfig", TEXT),
    "t5": (
        "T5ForConditionalGeneration",
        "T5Config",
        dict(vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, decoder_start_token_id=0),
    ),
    "mistral": ("MistralForCausalLM", "MistralConfig", dict(GROUPED, sliding_window=4)),
    "mixtral": ("MixtralForCausalLM", "MixtralConfig", dict(GROUPED, num_local_experts=4)),
    "gemma2": ("Gemma2ForCausalLM", "Gemma2Config", dict(GROUPED, head_dim=8, attn_implementation="eager")),
    "gptj": (
        "GPTJForCausalLM",
        "GPTJConfig",
        dict(vocab_size=50, n_embd=32, n_layer=2, n_head=4, rotary_dim=4, **TOKENS),
    ),
}
IMAGES = dict(image_size=16, num_labels=5)
VISION = {
    "vit": (
        "ViTForImageClassification",
        "ViTConfig",
        dict(IMAGES, patch_size=8, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4),
    ),
    "swin": (
        "SwinForImageClassification",
        "SwinConfig",
        dict(IMAGES, patch_size=2, embed_dim=8, depths=[2, 2], num_heads=[2, 2], window_size=4),
    ),
    "convnext": (
        "ConvNextForImageClassification",
        "ConvNextConfig",
        dict(IMAGES, num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], layer_scale_init_value=0.5),
    ),
    "resnet": (
        "ResNetForImageClassification",
        "ResNetConfig",
        dict(num_labels=5, embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1]),
    ),
}
TORCHVISION = {
    "densenet": lambda models: models.DenseNet(4, (2, 2), 8, bn_size=2, num_classes=5),
    "shufflenet": lambda models: models.ShuffleNetV2([2, 2, 2], [4, 8, 16, 32, 32], num_classes=5),
    "mobilenet": lambda models: models.MobileNetV2(5, 0.25, [[1, 16, 1, 1], [2, 24, 2, 2]]),
}
CAUSAL = [name for name in LANGUAGE if name not in ("bert", "t5")]
NAMES = [*LANGUAGE, *VISION, *TORCHVISION]


class Classifier(torch.nn.Module):
    """Gives a `torchvision` model the interface of the others."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values, labels=None):
        logits = self.model(pixel_values)
        return {"logits": logits, "loss": None if labels is None else torch.nn.functional.cross_entropy(logits, labels)}


def build(name, **changes):
    torch.manual_seed(0)
    if name in TORCHVISION:
        return Classifier(TORCHVISION[name](pytest.importorskip("torchvision").models))
    transformers = pytest.importorskip("transformers")
    model, config, settings = (LANGUAGE | VISION)[name]
    return getattr(transformers, model)(getattr(transformers, config)(**settings | changes))


def batch(name, size=2, length=6, labels=False):
    generator = torch.Generator().manual_seed(size * 100 + length)
    if name in LANGUAGE:
        tokens = torch.randint(3, 50, (size, length), generator=generator)
        decoded = {"decoder_input_ids": tokens.flip(1)} if name == "t5" else {}
        return {"input_ids": tokens} | decoded | ({"labels": tokens} if labels else {})
    side = {"shufflenet": 64, "densenet": 32}.get(name, 16)
    pixels = {"pixel_values": torch.randn(size, 3, side, side, generator=generator)}
    return pixels | ({"labels": torch.randint(5, (size,), generator=generator)} if labels else {})
