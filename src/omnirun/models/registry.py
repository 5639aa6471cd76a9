"""Finds the loader for a checkpoint: its family's, by the `model_type` in config.json, or else a user's own."""

import functools
import inspect
import pkgutil
from typing import Any, Protocol

import attrs
import torch

from omnirun.config.schema import ModelConfig
from omnirun.errors import ConfigError, NeedsMTPHeadError
from omnirun.models.api import Model
from omnirun.models.layers.decoder import Decoder
from omnirun.models.loading.backend import Backend
from omnirun.models.loading.checkpoint import Checkpoint, find_checkpoint
from omnirun.models.loading.context import LoadContext, load_context
from omnirun.models.loading.fingerprints import refusing_changes
from omnirun.models.loading.places import WeightPlaces
from omnirun.system import machine
from omnirun.system.checking import resolve_target


class Loader(Protocol):
    """A function that loads a model. `model.loader._target_` names one, and the keys beside it are its `settings`."""

    def __call__(self, context: LoadContext, /, **settings: Any) -> Model:
        """Raises ConfigError for a checkpoint that it cannot run."""


@attrs.frozen(kw_only=True)
class Family:
    """A family's functions, by their names under `families/`. A family is imported only when it is loaded."""

    load_text: str | None = None
    load_talker: str | None = None
    needs_mtp_head: bool = False  # its talker does; this lets a wrong runner be refused before a download
    architecture: str | None = None  # it runs only the classes that are this plus "ForCausalLM" or "Model"
    fits: str | None = None  # takes a Checkpoint, and says if the family's own code has all that it needs
    has_talker: str | None = None  # for a family with both loaders: takes a Checkpoint, and says if it has both
    # For a talker that is saved as a text model is: takes a Checkpoint, and says if it is the talker.
    is_talker: str | None = None
    # For a codec that is published apart: takes a Checkpoint, and gives the default of `model.codec_path`.
    codec: str | None = None


FAMILIES = {
    "csm": Family(load_talker="csm.model:load", needs_mtp_head=True),
    "llama": Family(
        load_text="llama.model:load",
        load_talker="orpheus.model:load",
        architecture="Llama",
        fits="llama.model:fits",
        is_talker="orpheus.model:is_orpheus",
        codec="orpheus.model:default_codec",
    ),
    "mistral": Family(load_text="llama.model:load", architecture="Mistral", fits="llama.model:fits"),
    "pocket_tts": Family(
        load_talker="pocket_tts.model:load", needs_mtp_head=True, codec="pocket_tts.model:default_codec"
    ),
    "qwen2": Family(load_text="llama.model:load", architecture="Qwen2", fits="llama.model:fits"),
    "qwen3": Family(load_text="llama.model:load", architecture="Qwen3", fits="llama.model:fits"),
    "qwen3_moe": Family(load_text="llama.model:load", architecture="Qwen3Moe", fits="llama.model:fits"),
    "qwen3_tts": Family(load_talker="qwen3_speech.tts.model:load", needs_mtp_head=True),
    "qwen3_omni_moe": Family(
        load_text="qwen3_speech.omni.thinker:load",
        load_talker="qwen3_speech.omni.talker:load",
        needs_mtp_head=True,
        has_talker="qwen3_speech.omni.talker:has_talker",
    ),
}
_GENERIC = Family(load_text="generic.model:load")  # for every other checkpoint


@attrs.frozen(kw_only=True)
class _Precision:
    dtype: object = None
    torch_dtype: object = None  # the older name


@attrs.frozen(kw_only=True)
class _Identity(_Precision):
    """The keys of config.json that say what a checkpoint is."""

    model_type: str = ""
    architectures: list[str] | None = None
    text_config: _Precision | None = None  # Qwen3.5 states its dtype only here.
    quantization_config: dict[str, object] | None = None
    quantization: dict[str, object] | None = None  # as MLX writes it


def load_model(
    config: ModelConfig, backend: Backend, *, has_mtp_head: bool, codec_paths: list[str] | None = None
) -> Model:
    """`has_mtp_head` is about the runner. It picks the talker from a checkpoint that holds a text model too.

    The path of each codec that the loader asks for is appended to `codec_paths`.
    """
    if config.loader:
        loader: Loader = _users_function("model.loader", config.loader, "a LoadContext")
        backend = attrs.evolve(backend, weight_cache=None)  # the cache's key does not cover a user's code
    else:
        loader = _familys_loader(config, has_mtp_head)
    if config.layer:
        backend = attrs.evolve(backend, make_layer=_users_function("model.layer", config.layer, "a LayerContext"))
    # A user's code may keep anything that it derives from a tensor, and other ranks would not hear of an update.
    places = None if config.loader or config.layer or backend.shard else WeightPlaces(backend.dtype, backend.kernels)
    backend = attrs.evolve(backend, weight_places=places)
    checkpoint = find_checkpoint(config, with_weights=True)
    checkpoint = attrs.evolve(checkpoint, lazy=not (config.loader or config.layer))
    with refusing_changes(checkpoint):
        model = loader(load_context(config, checkpoint, backend, [] if codec_paths is None else codec_paths))
    if not isinstance(model, Model):
        raise ConfigError(f"model.loader returned {type(model).__name__}. It must return an omnirun.models.Model.")
    if config.layer and not isinstance(model.backbone, Decoder):
        raise ConfigError(f"model.layer is for the native decoder, which '{config.path}' does not use. Remove it.")
    if checkpoint.adapter and not checkpoint.random and not checkpoint.adapter.is_matched:
        raise ConfigError("model.loader left the adapter out. Have it read its tensors from checkpoint.weights().")
    codes_per_step = model.speech.layout.codes_per_step if model.speech else 1
    if len(model.blank_row) < codes_per_step:
        raise ConfigError(
            f"the model samples {codes_per_step} codes a step, and its blank_row has a length of "
            f"{len(model.blank_row)}. Give blank_row a value for each channel of an input row."
        )
    _check_runner(config, model.speech is not None, codes_per_step > 1, has_mtp_head)
    return attrs.evolve(model, weight_places=places.copy() if places else None)


def has_own_talker(config: ModelConfig) -> bool:
    """Whether this text model's checkpoint also holds a talker that was trained with it."""
    if config.loader:
        return False
    checkpoint = find_checkpoint(config, with_weights=False)
    family = FAMILIES.get(checkpoint.read("config", _Identity).model_type)
    return bool(family and family.has_talker and _import(family.has_talker)(checkpoint))


def default_codecs(config: ModelConfig) -> list[str]:
    """The codec that a family's talker loads from elsewhere, if the config names none."""
    checkpoint = find_checkpoint(config, with_weights=False)
    family = FAMILIES.get(checkpoint.read("config", _Identity).model_type)
    if not (family and family.codec) or (family.is_talker and not _import(family.is_talker)(checkpoint)):
        return []
    return [_import(family.codec)(checkpoint)]


def default_dtype(config: ModelConfig, device: torch.device) -> str:
    """`model.dtype`, where "auto" stays only if the 16 bits that it may choose will do for this model.

    Outside our own families, only those do that a model was published in. Pythia writes nonsense in bfloat16, and Gemma
    overflows float16.
    """
    if config.dtype != "auto" or config.loader:
        return config.dtype
    checkpoint = find_checkpoint(config, with_weights=False)
    identity = checkpoint.read("config", _Identity)
    text = identity.text_config or identity
    published = identity.dtype or identity.torch_dtype or text.dtype or text.torch_dtype
    if identity.model_type in FAMILIES or (published == "bfloat16" and machine.has_bfloat16(device)):
        return "auto"
    return "float16" if published == "float16" and device.type == "cuda" else "float32"


def _familys_loader(config: ModelConfig, has_mtp_head: bool) -> Loader:
    checkpoint = find_checkpoint(config, with_weights=False)
    identity = checkpoint.read("config", _Identity)
    family = FAMILIES.get(identity.model_type)
    architecture = identity.architectures[0] if identity.architectures else None
    if not identity.model_type and not architecture:
        raise ConfigError(
            f"the config.json of '{config.path}' has no model_type, so it is not in transformers' layout. "
            "Convert the checkpoint to that, or name a loader of your own in model.loader._target_."
        )
    if family is None or not _fits(family, architecture, checkpoint):
        _import("generic.architecture:find_architecture")(checkpoint)  # it refuses a model before its download
        family = _GENERIC
    if identity.quantization_config or identity.quantization:
        raise ConfigError(f"'{config.path}' is stored quantized. Use the model's unquantized checkpoint.")
    if family.is_talker:
        speaks = config.codec_path is not None or (has_mtp_head and _import(family.is_talker)(checkpoint))
    elif config.codec_path is not None and not family.codec:
        raise ConfigError(f"'{config.path}' takes no codec from elsewhere. Set model.codec_path=null.")
    else:
        speaks = family.load_talker is not None and (has_mtp_head or family.load_text is None)
    _check_runner(config, speaks, speaks and family.needs_mtp_head, has_mtp_head)
    loader: Loader = _import(family.load_talker if speaks else family.load_text)
    return loader


def _fits(family: Family, architecture: str | None, checkpoint: Checkpoint) -> bool:
    stem = family.architecture
    if stem and architecture not in (None, f"{stem}ForCausalLM", f"{stem}Model"):
        return False
    return family.fits is None or bool(_import(family.fits)(checkpoint))


def _users_function(key: str, values: object, context: str) -> Any:
    """What the `_target_` under `key` names, with the keys beside it bound, so that it takes only its `context`."""
    path, function, settings = resolve_target(key, values)
    try:
        inspect.signature(function).bind(None, **settings)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"{key}: '{path}' cannot be called with {context} and the keys beside its _target_ ({error})."
        ) from None
    return functools.partial(function, **settings)


def _check_runner(config: ModelConfig, speaks: bool, needs_mtp_head: bool, has_mtp_head: bool) -> None:
    if needs_mtp_head and not has_mtp_head:
        raise NeedsMTPHeadError(
            f"'{config.path}' is a speech model. Run it with +runner=ar_mtp, which has an MTP head."
        )
    if has_mtp_head and not speaks:
        raise ConfigError(f"'{config.path}' is a text model. Run it with +runner=ar, which runs without an MTP head.")


def _import(name: str | None) -> Any:
    return pkgutil.resolve_name(f"omnirun.models.families.{name}")
