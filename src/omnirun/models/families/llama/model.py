"""Loads Llama, Qwen2, Qwen3 and Qwen3-MoE."""

import attrs

from omnirun.checking import Positive
from omnirun.errors import ConfigError
from omnirun.models.api import Model
from omnirun.models.layers.decoder import DecoderFeatures, DecoderSpec, load_backbone
from omnirun.models.loading.context import LoadContext
from omnirun.models.loading.weights import Reader
from omnirun.models.text.model import text_model

_FEATURES = {
    "llama": DecoderFeatures(),
    "qwen2": DecoderFeatures(qkv_bias=True),
    "qwen3": DecoderFeatures(qk_norm=True),
    "qwen3_moe": DecoderFeatures(qk_norm=True, experts=True),
}


@attrs.frozen(kw_only=True)
class _Spec(DecoderSpec):
    model_type: str
    vocab_size: Positive
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] | None = None
    use_sliding_window: bool = False


def load(context: LoadContext) -> Model:
    checkpoint = context.checkpoint
    spec = checkpoint.read("config", _Spec)
    if spec.use_sliding_window:
        raise ConfigError(
            f"'{checkpoint.name}' sets use_sliding_window, which is not supported. "
            "Set it to false in config.json and keep model.max_len within the window."
        )
    max_len = context.max_len(spec)
    weights = checkpoint.weights()
    reader = Reader(weights, context.backend)
    backbone = load_backbone(spec, _FEATURES[spec.model_type], reader / "model", max_len)
    model = text_model(
        checkpoint, reader, backbone, spec.vocab_size, max_len, spec.eos_token_id, tied=spec.tie_word_embeddings
    )
    weights.finish(unused=["*.rotary_emb.inv_freq"])
    return model
