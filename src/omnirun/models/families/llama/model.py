"""Loads Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE."""

import typing
from typing import Any

import attrs

from omnirun.models.api import Model
from omnirun.models.layers.decoder import load_backbone
from omnirun.models.layers.decoder_layer import DecoderFeatures, DecoderSpec
from omnirun.models.layers.rope import RopeType
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.loading.context import LoadContext
from omnirun.models.loading.reader import Reader
from omnirun.models.text.model import load_embeddings, text_model
from omnirun.system.checking import Positive

_FEATURES = {
    "llama": DecoderFeatures(),
    "mistral": DecoderFeatures(),
    "qwen2": DecoderFeatures(qkv_bias=True),
    "qwen3": DecoderFeatures(qk_norm=True),
    "qwen3_moe": DecoderFeatures(qk_norm=True, experts=True),
}


@attrs.frozen(kw_only=True)
class _Spec(DecoderSpec):
    model_type: str
    architectures: list[str] | None = None
    vocab_size: Positive
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] | None = None


@attrs.frozen(kw_only=True)
class _MistralSpec:
    sliding_window: Positive | None = 4096


@attrs.frozen(kw_only=True)
class _Options:
    """The keys of config.json with which a checkpoint of these families can leave the native decoder."""

    hidden_act: str = "silu"
    is_causal: bool = True
    use_sliding_window: bool = False
    layer_types: list[str] | None = None
    model_type: str
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


def fits(checkpoint: Checkpoint) -> bool:
    options = checkpoint.read("config", _Options)
    rope = options.rope_scaling or options.rope_parameters or {}
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    has_usual_rope = rope_type in typing.get_args(RopeType) and rope.get("mscale") is None
    windows_differ = options.use_sliding_window or (options.model_type == "mistral" and options.layer_types)
    has_dense_layers = options.decoder_sparse_step != 1 or options.mlp_only_layers
    is_plain = options.is_causal and options.hidden_act == "silu"
    return is_plain and has_usual_rope and not windows_differ and not has_dense_layers


def load(context: LoadContext) -> Model:
    checkpoint = context.checkpoint
    spec = checkpoint.read("config", _Spec)
    max_len = context.max_len(spec)
    weights = checkpoint.weights()
    reader = Reader(weights, context.backend)
    body = reader if "embed_tokens.weight" in weights else reader / "model"  # a base model's names have no prefix
    window = checkpoint.read("config", _MistralSpec).sliding_window if spec.model_type == "mistral" else None
    backbone = load_backbone(spec, _FEATURES[spec.model_type], body, max_len, window or 0)
    is_base = any(name.endswith("Model") for name in spec.architectures or ())
    embed, head = load_embeddings(
        reader, body, spec, spec.vocab_size, tied=spec.tie_word_embeddings, needs_head=not is_base
    )
    model = text_model(checkpoint, embed, backbone, head, spec.vocab_size, max_len, spec.eos_token_id)
    weights.finish(unused=["*.rotary_emb.inv_freq"])
    reader.places.unused.append("*.rotary_emb.inv_freq")
    return model
