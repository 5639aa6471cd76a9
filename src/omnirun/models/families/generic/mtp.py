"""Loads a checkpoint's multi-token prediction layers, as transformers' `MtpModel` defines them."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from omnirun.errors import ConfigError, gist
from omnirun.models.families.generic.architecture import Architecture
from omnirun.models.families.generic.backbone import TransformersBackbone
from omnirun.models.families.generic.layers import watch_layers
from omnirun.models.families.generic.modules import empty_model, freeze_rope, load_module
from omnirun.models.families.generic.survey import survey_layer
from omnirun.models.loading.backend import Backend
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.loading.reader import Reader
from omnirun.system import disk_cache
from omnirun.system.quiet import quiet_transformers

# Their checkpoints have one MTP layer, with full attention, of which transformers' configs say nothing.
_UNANNOUNCED = "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"


class _AsDecoder(nn.Module):
    """Gives one MTP layer the call of a transformers decoder. A row is an embedding and a hidden state side by side."""

    def __init__(self, mtp: Any, index: int) -> None:
        super().__init__()
        self.layer = mtp.layers[index]
        self.rotary_emb = mtp.rotary_emb
        self.norm = mtp.shared_post_norm if mtp.use_shared_post_norm else nn.Identity()
        self._rope_options = {"layer_type": mtp.config.layer_types[index]} if mtp.has_per_layer_rope else {}

    def forward(self, inputs_embeds: Tensor, position_ids: Tensor, use_cache: bool) -> tuple[Tensor]:
        embeddings, hidden = inputs_embeds.chunk(2, -1)  # each [rows, 1, width]
        rope = self.rotary_emb(embeddings, position_ids=position_ids, **self._rope_options)
        return (self.norm(self.layer(embeddings, hidden, rope, None, position_ids, None)),)


def has_mtp_layers(checkpoint: Checkpoint, architecture: Architecture) -> bool:
    """Whether the config announces some. Many checkpoints were saved without them all the same."""
    count = getattr(_announcing(architecture).config.get_text_config(), "num_mtp_layers", None)
    return bool(count) and architecture.has_head and not checkpoint.random


def load_mtp_layers(
    checkpoint: Checkpoint, architecture: Architecture, max_len: int, backend: Backend
) -> list[TransformersBackbone]:
    """Each layer as a backbone of its own. Raises ConfigError."""
    from transformers.modeling_layers import MtpModel  # Older versions lack it, and their configs announce no layers.

    cls, config, _ = _announcing(architecture)
    main = empty_model(cls, config, backend.dtype)
    main.config.name_or_path = str(checkpoint.folder)
    main.config.dtype = backend.dtype
    files = checkpoint.base_weights()
    files.version = disk_cache.key(files.version, transformers.__version__, "mtp")
    reader = Reader(files, backend)
    try:
        with quiet_transformers(), torch.random.fork_rng(devices=[]):
            mtp = MtpModel.from_pretrained(main).eval()
        return [_load_layer(mtp, index, max_len, reader) for index in range(len(mtp.layers))]
    except (RuntimeError, ValueError, TypeError) as error:
        raise ConfigError(
            f"runner/drafter=mtp: the MTP layers of '{checkpoint.name}' cannot be used ({gist(error)}). "
            "Choose another drafter."
        ) from None


def _announcing(architecture: Architecture) -> Architecture:
    """The architecture, or one that describes the MTP layer as `MtpModel` needs it."""
    config: Any = architecture.config.get_text_config()
    if config.model_type not in _UNANNOUNCED:
        return architecture
    config = copy.deepcopy(config)
    config.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]})
    config.layer_types[-1] = "full_attention"  # `MtpModel` takes its classes from the last layer.
    # A multimodal class stacks only the experts within its language model, and the MTP layer's lie outside it.
    text_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return architecture._replace(cls=text_class, config=config)


def _load_layer(mtp: Any, index: int, max_len: int, reader: Reader) -> TransformersBackbone:
    backend = reader.backend
    decoder = _AsDecoder(mtp, index)
    prefix = f"mtp.{index}."
    tensors = decoder.state_dict(prefix=prefix)
    load_module(decoder, prefix, lambda name, shape: tensors[name], reader)
    freeze_rope(decoder, max_len, backend.device)
    watch_layers(nn.ModuleList([decoder.layer.mtp_block]))
    findings = survey_layer(decoder, decoder.layer.mtp_block, 2 * mtp.config.hidden_size, backend)
    return TransformersBackbone(decoder, mtp.config, findings, max_len, backend)
