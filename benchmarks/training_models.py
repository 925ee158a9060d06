"""Small, unmodified models of four libraries, each with a batch. Nothing is downloaded."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Model:
    build: Callable[[], nn.Module]
    batch: Callable[[], dict[str, Any]]
    loss: Callable[[Any], Tensor] = lambda output: output.loss


_TEXT = dict(vocab_size=320, hidden_size=64, num_hidden_layers=2, pad_token_id=0, bos_token_id=1, eos_token_id=2)
_DECODER = dict(intermediate_size=176, num_attention_heads=4, num_key_value_heads=2, head_dim=16)


def _from_config(kind: str, head: str = "CausalLM", **sizes: Any) -> Any:
    transformers = import_module("transformers")
    config = transformers.AutoConfig.for_model(kind, **_TEXT | sizes)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def _llama(layers: int, checkpointed: bool) -> nn.Module:
    model = _from_config("llama", **_DECODER, num_hidden_layers=layers)
    if checkpointed:
        model.gradient_checkpointing_enable()
    return model


def _gpt2() -> nn.Module:
    return _from_config("gpt2", n_head=4, resid_pdrop=0.1, embd_pdrop=0.1, attn_pdrop=0.1)


def _bert() -> nn.Module:
    sizes = dict(num_attention_heads=4, intermediate_size=256, max_position_embeddings=128)
    return _from_config("bert", "MaskedLM", **sizes, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)


def _qwen3_moe() -> nn.Module:
    experts = dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=48)
    return _from_config("qwen3_moe", **_DECODER, **experts, norm_topk_prob=True, output_router_logits=True)


def _whisper() -> nn.Module:
    encoder = dict(num_mel_bins=16, encoder_attention_heads=4, encoder_ffn_dim=256, max_source_positions=100)
    decoder = dict(decoder_layers=2, decoder_attention_heads=4, decoder_ffn_dim=256, max_target_positions=48)
    return _from_config("whisper", "SpeechSeq2Seq", **encoder, **decoder, decoder_start_token_id=1)


def _mamba2() -> nn.Module:
    return _from_config("mamba2", num_heads=8, head_dim=16, state_size=12, n_groups=1, chunk_size=24)


def _resnet18() -> nn.Module:
    return import_module("torchvision").models.resnet18(num_classes=10)


def _convnext() -> nn.Module:
    sizes = dict(depths=(1, 1, 2, 1), dims=(24, 48, 96, 192), num_classes=10)
    return import_module("timm").models.ConvNeXt(**sizes, drop_path_rate=0.4)


def _unet() -> nn.Module:
    return import_module("diffusers").UNet2DModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        norm_num_groups=8,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=16,
    )


def _tokens(length: int = 96) -> Tensor:
    return torch.randint(3, _TEXT["vocab_size"], (2, length))


def _text() -> dict[str, Any]:
    return dict(input_ids=(ids := _tokens()), labels=ids, use_cache=False)


def _padded_text() -> dict[str, Any]:
    live = torch.arange(96) < torch.tensor([[96], [70]])
    return dict(input_ids=_tokens() * live, attention_mask=live.long(), labels=_tokens().masked_fill(~live, -100))


def _speech() -> dict[str, Any]:
    return dict(input_features=torch.randn(2, 16, 200), labels=_tokens(40), use_cache=False)


def _images() -> dict[str, Any]:
    return dict(x=torch.randn(4, 3, 64, 64))


def _noise() -> dict[str, Any]:
    return dict(sample=torch.randn(2, 3, 16, 16), timestep=torch.tensor([10, 700]))


def _classify(logits: Tensor) -> Tensor:
    return F.cross_entropy(logits, torch.arange(len(logits)))


def llama(layers: int = 2, checkpointed: bool = False) -> Model:
    return Model(partial(_llama, layers, checkpointed), _text)


MODELS = {
    "llama": llama(),
    "llama_checkpointed": llama(checkpointed=True),
    "gpt2": Model(_gpt2, _text),
    "bert": Model(_bert, _padded_text),
    "qwen3_moe": Model(_qwen3_moe, _text),
    "whisper": Model(_whisper, _speech),
    "mamba2": Model(_mamba2, _text),
    "resnet18": Model(_resnet18, _images, _classify),
    "convnext": Model(_convnext, _images, _classify),
    "unet": Model(_unet, _noise, lambda output: output.sample.square().mean()),
}
