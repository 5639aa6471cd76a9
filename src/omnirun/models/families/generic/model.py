"""Loads a text model that runs on transformers' layers. Of a multimodal checkpoint, it loads the language model."""

import functools
import itertools
import logging
import sys
from collections.abc import Callable
from typing import Any

import attrs
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from omnirun.errors import ConfigError, gist
from omnirun.kernels.linear import linear
from omnirun.models.api import Model
from omnirun.models.families.generic.architecture import Architecture, find_architecture, refusal
from omnirun.models.families.generic.backbone import TransformersBackbone
from omnirun.models.families.generic.layers import needs_ids, watch_layers
from omnirun.models.families.generic.mixers import find_mixer
from omnirun.models.families.generic.modules import (
    PackedLinear,
    TensorSource,
    empty_model,
    freeze_rope,
    load_module,
    read_tensors,
)
from omnirun.models.families.generic.mtp import has_mtp_layers, load_mtp_layers
from omnirun.models.families.generic.survey import UnsupportedError, refuse_other_state, survey
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.loading.context import LoadContext
from omnirun.models.loading.places import WeightPlaces
from omnirun.models.loading.reader import Reader
from omnirun.models.loading.tensor_file import storage_key
from omnirun.models.loading.weights import Weights
from omnirun.models.text.model import text_model
from omnirun.system import disk_cache

logger = logging.getLogger(__name__)

_RECURRENT_MAX_LEN = 32_768  # the default for a model that states no limit, as Mamba 2 does not


def load(context: LoadContext) -> Model:
    checkpoint = context.checkpoint
    architecture = find_architecture(checkpoint)
    if context.backend.shard:
        raise ConfigError(
            f"'{checkpoint.name}' runs on transformers' layers, which cannot be split. Set ranks.count=1."
        )
    try:
        return _load(context, architecture)
    except UnsupportedError as error:
        raise refusal(checkpoint, architecture.cls.__name__, str(error)) from None
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, NotImplementedError, RuntimeError) as error:
        if isinstance(error, ConfigError) or "memory" in str(error):
            raise
        logger.debug("transformers' layers failed", exc_info=True)
        reason = f"its layers do not run on transformers' attention interface ({type(error).__name__}: {gist(error)})"
        raise refusal(checkpoint, architecture.cls.__name__, reason) from None


def _load(context: LoadContext, architecture: Architecture) -> Model:
    backend = context.backend
    if not architecture.cls.__module__.startswith("transformers."):  # the cache's key does not cover a user's code
        backend = attrs.evolve(backend, weight_cache=None)
    model = empty_model(architecture.cls, architecture.config, backend.dtype)
    decoder, layers = _find_decoder(model)
    config = decoder.config
    refuse_other_state(layers, config)
    max_len = _max_len(context, config, is_recurrent=any(map(find_mixer, layers)))
    if vars(config).get("output_router_logits"):  # left on from training; its hooks could not be compiled
        config.output_router_logits = False

    prefixes = {module: f"{name}." if name else "" for name, module in model.named_modules()}
    weights, source = _tensors(context.checkpoint, architecture, prefixes[decoder], backend.weight_places)
    reader = Reader(weights, backend)
    load_module(decoder, prefixes[decoder], source, reader)
    head = None
    if architecture.has_head:
        empty_head: Any = model.get_output_embeddings()
        packed = load_module(empty_head, prefixes[empty_head], source, reader)
        if not isinstance(packed, PackedLinear):
            raise UnsupportedError("its head is not a linear layer")
        model.set_output_embeddings(packed)
        head = packed.layer
    weights.finish(unused=[])
    transform_logits = _logit_transform(config)
    unembed = (lambda hidden: transform_logits(linear(hidden, head))) if head else None
    freeze_rope(decoder, max_len, backend.device)
    watch_layers(layers)
    findings = survey(model, decoder, layers, unembed, max_len, backend)
    backbone = TransformersBackbone(decoder, config, findings, max_len, backend)
    embeddings = decoder.get_input_embeddings()
    passes_ids = needs_ids(decoder)

    def embed(rows: Tensor, positions: Tensor) -> Tensor:
        token_ids = rows[:, 0].clamp(min=0)
        return token_ids if passes_ids else embeddings(token_ids)

    eos = getattr(architecture.config, "eos_token_id", None) or getattr(config, "eos_token_id", None)
    loaded = text_model(context.checkpoint, embed, backbone, head, config.vocab_size, max_len, eos)
    if has_mtp_layers(context.checkpoint, architecture):
        load_mtp = functools.partial(load_mtp_layers, context.checkpoint, architecture, max_len, backend)
        loaded = attrs.evolve(loaded, load_mtp_layers=load_mtp)
    return attrs.evolve(loaded, transform_logits=transform_logits, backbone_takes_ids=passes_ids)


def _find_decoder(model: PreTrainedModel) -> tuple[PreTrainedModel, nn.ModuleList]:
    """The module that holds the text embeddings and the layers, and those layers."""
    embeddings = model.get_input_embeddings()
    depth = model.config.get_text_config().num_hidden_layers
    for module in model.modules():
        children = list(module.children())
        layers = [child for child in children if isinstance(child, nn.ModuleList) and len(child) == depth]
        if isinstance(module, PreTrainedModel) and embeddings in children and len(layers) == 1:
            return module, layers[0]
    raise UnsupportedError("its layers are not one list beside its embeddings")


def _tensors(
    checkpoint: Checkpoint, architecture: Architecture, decoder_prefix: str, places: WeightPlaces | None
) -> tuple[Weights, TensorSource]:
    """The weights, whose version keys the cache of packed matrices, and the function that reads them."""
    if checkpoint.random:
        weights = checkpoint.weights()
        return weights, weights.take
    files = checkpoint.base_weights()
    tensors, new_names = read_tensors(architecture.cls, architecture.config, files, checkpoint.name)
    # AutoModelForCausalLM makes a text model of some multimodal checkpoints, and a trainer then uses its names.
    within = {"model." + name.removeprefix(decoder_prefix): name for name in tensors if name.startswith(decoder_prefix)}
    new_names = {alias: name for alias, name in within.items() if alias not in tensors} | new_names
    if places:
        # An update may use the stored names or transformers', and either name of a tied tensor.
        first_names: dict[object, str] = {}
        tied = {name: first_names.setdefault((storage_key(x), x.shape), name) for name, x in tensors.items()}
        places.aliases |= {stored: tied[name] for stored, name in new_names.items()} | tied
        places.unused += ["*.masked_bias", "*.attn.bias"]
    adapter = checkpoint.adapter
    files.version = disk_cache.key(files.version, transformers.__version__, adapter and adapter.version)
    if adapter is None:
        return files, lambda name, shape: tensors.pop(name)
    addresses = {name: storage_key(tensor) for name, tensor in tensors.items()}
    ties = [(one, other) for one, other in itertools.combinations(tensors, 2) if addresses[one] == addresses[other]]
    merge = adapter.merger(
        {name: tuple(tensor.shape) for name, tensor in tensors.items()}, ties, lambda name: new_names.get(name, name)
    )
    return files, lambda name, shape: merge(name, tensors.pop(name))


def _max_len(context: LoadContext, config: Any, *, is_recurrent: bool) -> int:
    stated = getattr(config, "max_position_embeddings", None)
    if stated is None and is_recurrent:
        return context.chosen_len(default=_RECURRENT_MAX_LEN, most=sys.maxsize)
    if stated is None:
        raise UnsupportedError("it has neither rotary nor learned positions")
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    kind = rope.get("rope_type") or rope.get("type")
    original = rope.get("original_max_position_embeddings") or getattr(config, "original_max_position_embeddings", None)
    if kind == "longrope":  # it has other frequencies for a longer sequence, and one engine has one set
        return context.chosen_len(default=original or stated, most=stated)
    if kind == "yarn":
        stated = max(stated, int((rope.get("factor") or 1) * (original or stated)))
    return context.chosen_len(default=stated, most=stated)


def _logit_transform(config: Any) -> Callable[[Tensor], Tensor]:
    """What a family does after its head. The survey refuses one that does anything else."""
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    scale *= getattr(config, "lm_head_multiplier", None) or 1
    softcap = getattr(config, "final_logit_softcapping", None)
    return functools.partial(_scale_and_cap, scale=scale, softcap=softcap)


def _scale_and_cap(logits: Tensor, *, scale: float, softcap: float | None) -> Tensor:
    if scale != 1:
        logits = logits * scale
    return softcap * torch.tanh(logits / softcap) if softcap else logits
