"""Picks the model family from a checkpoint's config.json."""

import attrs

from omnirun.errors import ConfigError
from omnirun.models.api import Model
from omnirun.models.families.qwen3_speech.omni.talker import load_omni_talker
from omnirun.models.families.qwen3_speech.omni.thinker import load_thinker
from omnirun.models.families.qwen3_speech.talker import load_talker
from omnirun.models.loading.backend import Backend
from omnirun.models.loading.checkpoint import ModelConfig, find_checkpoint
from omnirun.models.text.model import FAMILIES, load_text_model

_OMNI = "qwen3_omni_moe"


@attrs.frozen(kw_only=True)
class _Identity:
    model_type: str | None = None
    architectures: list[str] | None = None
    quantization_config: dict[str, object] | None = None
    quantization: dict[str, object] | None = None  # as MLX writes it
    enable_audio_output: bool = True


def load_model(config: ModelConfig, backend: Backend, *, speaks: bool) -> Model:
    """`speaks` says whether the runner has an MTP head, and so which kind of model it can run."""
    identity = find_checkpoint(config, with_weights=False).read("config", _Identity)
    family, talker = identity.model_type, identity.model_type == "qwen3_tts"
    architecture = identity.architectures[0] if identity.architectures else None
    if not (talker or family == _OMNI or (family in FAMILIES and architecture in (None, FAMILIES[family][0]))):
        raise ConfigError(
            f"'{config.path}' has the unsupported architecture {architecture or family} (model_type {family}). "
            "Use a Llama, Qwen2, Qwen3 or Qwen3-MoE causal language model, Qwen3-TTS 12Hz, or Qwen3-Omni."
        )
    if identity.quantization_config or identity.quantization:
        raise ConfigError(f"'{config.path}' is stored quantized. Use the model's unquantized checkpoint.")
    if talker != speaks and family != _OMNI:
        kind, runner, head = ("speech", "ar_mtp", "which has") if talker else ("text", "ar", "which runs without")
        raise ConfigError(f"'{config.path}' is a {kind} model. Run it with +runner={runner}, {head} an MTP head.")
    checkpoint = find_checkpoint(config, with_weights=True)
    if family == _OMNI:
        return (load_omni_talker if speaks else load_thinker)(checkpoint, backend, config)
    return (load_talker if talker else load_text_model)(checkpoint, backend, config)


def has_own_talker(config: ModelConfig) -> bool:
    identity = find_checkpoint(config, with_weights=False).read("config", _Identity)
    return identity.model_type == _OMNI and identity.enable_audio_output
