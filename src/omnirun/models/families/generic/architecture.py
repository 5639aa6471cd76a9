"""Finds a checkpoint's class in transformers, and refuses what config.json alone shows that omnirun cannot run."""

from typing import Any, NamedTuple

import transformers
from transformers import PretrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from omnirun.errors import ConfigError, gist
from omnirun.models.loading.checkpoint import Checkpoint

RECURRENT_LAYER_TYPES = {"linear_attention", "conv", "mamba", "hybrid"}  # Such a layer needs one of mixers.py.
_LAYER_TYPES = {"full_attention", "sliding_attention", "attention", "mlp", "moe", *RECURRENT_LAYER_TYPES}
NOT_CAUSAL = "its attention is neither causal nor a sliding window"


class Architecture(NamedTuple):
    cls: type[PreTrainedModel]
    config: PretrainedConfig
    has_head: bool


def refusal(checkpoint: Checkpoint, name: str, reason: str) -> ConfigError:
    return ConfigError(
        f"'{checkpoint.name}' has the unsupported architecture {name}: {reason}. "
        "Use another model, or name a loader of your own in model.loader._target_."
    )


def find_architecture(checkpoint: Checkpoint) -> Architecture:
    """Raises ConfigError. `auto_map` in config.json is never followed, so no code of the checkpoint's is run."""
    values = checkpoint.read("config", dict[str, Any])
    model_type = values.get("model_type") or ""
    if model_type == "mistral" and values.get("layer_types"):  # as AutoConfig has it: Mistral's code has one window
        model_type = values["model_type"] = "ministral"
        values["architectures"] = [name.replace("Mistral", "Ministral") for name in values.get("architectures") or ()]
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    multimodal = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
    base = modeling_auto.MODEL_MAPPING_NAMES.get(model_type)
    registered = _registered_class(model_type)
    if registered:
        causal = registered.__name__
    [name, *_] = values.get("architectures") or [causal or model_type]
    if not (causal or multimodal) or name not in (causal, multimodal, base):
        known = f"transformers {transformers.__version__} has no causal language model of that name"
        raise refusal(
            checkpoint, f"{name} (model_type {model_type or None})", f"{known}, and no checkpoint's code is run"
        )
    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(values)
    except Exception as error:  # a config's validators raise errors of several libraries
        raise ConfigError(f"transformers refuses the config.json of '{checkpoint.name}' ({gist(error)}).") from None

    text_config = config.get_text_config()
    # A base model's embeddings may be its head too.
    is_tied = causal is not None and getattr(config, "tie_word_embeddings", False)
    class_name = causal if name == base and is_tied else name
    cls: type[PreTrainedModel] = (
        registered if registered and class_name == causal else getattr(transformers, str(class_name))
    )
    other_layers = set(getattr(text_config, "layer_types", None) or ()) - _LAYER_TYPES
    if other_layers:
        raise refusal(checkpoint, name, f"it has layers of the type {min(other_layers)}")
    if config.is_encoder_decoder:
        raise refusal(checkpoint, name, "it has an encoder")
    # Before version 5, transformers' masks ignore this key, so the survey would find them causal.
    if any(vars(part).get("is_causal") is False for part in (config, text_config)):
        raise refusal(checkpoint, name, NOT_CAUSAL)
    if vars(text_config).get("altup_num_inputs"):  # Gemma 3n
        raise refusal(checkpoint, name, "its layers pass on several hidden states for each token")
    return Architecture(cls, config, has_head=class_name != base)


def _registered_class(model_type: str) -> Any:
    """The class that this process has given to `AutoModelForCausalLM.register`, for a model type of its own."""
    if model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or model_type not in transformers.CONFIG_MAPPING:
        return None
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(transformers.CONFIG_MAPPING[model_type], None)
