"""Finds a checkpoint and its adapter, and reads their JSON files."""

import json
import re
from pathlib import Path
from typing import Any, TypeVar

import attrs
import msgspec
import torch

from omnirun.config.schema import ModelConfig
from omnirun.errors import ConfigError
from omnirun.models.loading import hub
from omnirun.models.loading.lora import Adapter
from omnirun.models.loading.merged_weights import MergedWeights
from omnirun.models.loading.weights import FileWeights, PickledWeights, RandomWeights, Weights, why_unreadable
from omnirun.system.files import user_path

T = TypeVar("T")

_BUNDLED = {"bundled:demo_voice": Path(__file__).parents[2] / "voices" / "demo"}
# A codec's pin is not in a preset, because every fine-tune of its talker needs it too.
_CODEC_REVISIONS = {"hubertsiuzdak/snac_24khz": "d73ad176a12188fcf4f360ba3bf2c2fbbe8f58ec"}
# The files that a fine-tuner may save beside an adapter. If one of a group is there, it hides all the base's.
_TEMPLATE_FILES = "chat_template.jinja", "chat_template.json"
_FINE_TUNED_FILES = [
    ("tokenizer.json", "tokenizer.model", "vocab.json"),
    ("tokenizer_config.json", "special_tokens_map.json"),
    _TEMPLATE_FILES,
    ("generation_config.json",),
    ("omnirun.json",),
    hub.POOLING_FILES,
]


@attrs.frozen(kw_only=True)
class Checkpoint:
    """A model's folder, from which a loader reads JSON files and weights."""

    name: str  # as the user gave it, or as the user's adapter names its base
    folder: Path | None  # None where `dims` stands in for the files
    dims: dict[str, Any]
    random: bool
    strict_generation: bool = True
    strict_voices: bool = True
    is_codec: bool = False  # one that is published apart from its talker, and may have only a pytorch_model.bin
    adapter: Adapter | None = None
    # Whether its weights hand out tensors that are not read yet. That saves reading what the weight cache has, and is
    # only for omnirun's own families, which keep no such tensor.
    lazy: bool = False

    @property
    def tokenizer_folder(self) -> Path | None:
        """The adapter's folder if a tokenizer was saved there, and otherwise `folder`."""
        return self.folder and self.file("tokenizer.json").parent

    def file(self, name: str) -> Path:
        """A file's path, which may not exist. A tokenizer's files and the like are the adapter's, if it has them."""
        group = next((group for group in _FINE_TUNED_FILES if name in group), None)
        if self.adapter and group:
            is_saved = any((self.adapter.folder / member).exists() for member in group)
            if group == _TEMPLATE_FILES and (self.adapter.folder / "tokenizer_config.json").exists():
                is_saved |= bool(self.read("tokenizer_config", dict[str, Any]).get("chat_template"))
            if is_saved:
                return self.adapter.folder / name
        return Path(self.folder or self.name) / name

    def fetch(self, *patterns: str) -> None:
        """Download a hub model's files that match these glob patterns. Only the usual files come without asking."""
        if self.folder is not None and not is_folder(self.name):
            hub.download(self.name, self.folder.name, with_weights=False, extra=patterns)

    def read(self, stem: str, schema: type[T], *, optional: bool = False) -> T:
        """The file `stem`.json as `schema`, such as an attrs class or `dict`. An `optional` one may be missing."""
        path = self.file(f"{stem}.json")
        try:
            if self.folder is None:
                return msgspec.convert(self.dims.get(stem, {}), schema)
            text = "{}" if optional and not path.exists() else path.read_text(encoding="utf-8-sig")
            return msgspec.convert(json.loads(text, object_hook=_special_float), schema, str_keys=True)
        except FileNotFoundError:
            key = "model.codec_path" if self.is_codec else "model.path"
            raise ConfigError(f"{path} is missing. Point {key} at the folder of a whole checkpoint.") from None
        except msgspec.ValidationError as error:
            raise ConfigError(f"{path} describes a model that omnirun cannot run: {error}.") from None
        except (ValueError, OSError) as error:
            raise ConfigError(why_unreadable(path, error)) from None

    def weights(self, subfolder: str = "", *, published_dtype: torch.dtype = torch.bfloat16) -> Weights:
        """The safetensors beside a config.json, or random stand-ins under `model.weights=random`.

        The adapter is merged into them, unless they are a `subfolder`'s, which is where a codec is kept.
        The stand-ins have `published_dtype`, because the precision of the weights decides how many bytes are read.
        """
        if self.folder is None:
            return RandomWeights(self.dims, published_dtype)
        folder = self.folder / subfolder
        config = (folder / "config.json").read_bytes()
        if self.random:
            return RandomWeights(config, published_dtype)
        if self.is_codec and not any(folder.glob("model*.safetensors")):
            return PickledWeights(folder, config)
        weights = FileWeights(folder, config, lazy=self.lazy)
        if self.adapter is None or subfolder:
            return weights
        return MergedWeights(weights, self.adapter, self.read("config", dict[str, Any]))

    def base_weights(self) -> FileWeights:
        """The checkpoint's own safetensors, without the adapter."""
        assert self.folder is not None
        return FileWeights(self.folder, (self.folder / "config.json").read_bytes(), lazy=self.lazy)


def _special_float(value: dict[str, Any]) -> object:
    """transformers 4 saves an infinity as Python's json does, and transformers 5 as {"__float__": "Infinity"}."""
    return float(str(value["__float__"])) if value.keys() == {"__float__"} else value


def find_checkpoint(config: ModelConfig, *, with_weights: bool, is_codec: bool = False) -> Checkpoint:
    """A hub model's weights are fetched only `with_weights`, so that a wrong model is refused before that."""
    random = config.weights == "random"
    dims = config.dims or {}
    if random and dims.get("of") == config.path:
        return Checkpoint(name=config.path, folder=None, dims=dims, random=True)
    with_weights = with_weights and not random
    adapter = None if config.adapter is None else find_adapter(config.adapter, with_weights=with_weights)
    name = config.path
    folder = _find_folder(name, config.revision, dims, with_weights=with_weights, is_codec=is_codec)
    if (folder / hub.ADAPTER_CONFIG).exists():
        if is_codec:
            raise ConfigError(f"model.path '{name}' holds a PEFT adapter, and a codec takes none.")
        if adapter:
            raise ConfigError(
                f"model.path '{name}' holds a PEFT adapter, and model.adapter names one too. Only one can be merged: "
                "give a model without an adapter as model.path."
            )
        adapter = Adapter(name, folder)
        if not _holds_a_model(name):
            name, folder = _find_base(adapter, dims, with_weights=with_weights)
    return Checkpoint(
        name=name,
        folder=folder,
        dims={},
        random=random,
        strict_generation=config.strict_generation,
        strict_voices=config.strict_voices,
        is_codec=is_codec,
        adapter=adapter,
    )


def find_adapter(name: str, *, with_weights: bool) -> Adapter:
    """The adapter that `model.adapter` names."""
    if not is_folder(name) and not _is_hub_id(name):
        raise ConfigError(
            f"model.adapter '{name}' is not a folder. Give the folder that holds {hub.ADAPTER_CONFIG}, or a hub id."
        )
    try:
        folder = _find_folder(name, None, {}, with_weights=False)
        if with_weights and (folder / hub.ADAPTER_CONFIG).exists():  # a whole model is not worth its download
            folder = _find_folder(name, None, {}, with_weights=True)
    except ConfigError as error:
        raise ConfigError(str(error).replace("model.path", "model.adapter")) from None
    if not (folder / hub.ADAPTER_CONFIG).exists():
        raise ConfigError(
            f"model.adapter '{name}' has no {hub.ADAPTER_CONFIG}. Give the folder that PEFT saved the adapter in. "
            "A whole model goes in model.path."
        )
    return Adapter(name, folder)


def _find_base(adapter: Adapter, dims: dict[str, Any], *, with_weights: bool) -> tuple[str, Path]:
    """The name and folder of the model that an adapter says it was trained on."""
    name = adapter.config.base_model_name_or_path
    advice = f"Give the base as model.path, with model.adapter={adapter.name}."
    if not name:
        raise ConfigError(f"the adapter '{adapter.name}' has no base_model_name_or_path. {advice}")
    try:
        folder = _find_folder(name, adapter.config.revision, dims, with_weights=with_weights)
    except ConfigError as error:
        cause = str(error).removeprefix("model.path ").partition(". ")[0]
        raise ConfigError(f"the adapter '{adapter.name}' needs its base, but {cause}. {advice}") from None
    if (folder / hub.ADAPTER_CONFIG).exists():
        raise ConfigError(f"the base of the adapter '{adapter.name}', '{name}', holds an adapter too. {advice}")
    return name, folder


def _find_folder(
    name: str, revision: str | None, dims: dict[str, Any], *, with_weights: bool, is_codec: bool = False
) -> Path:
    if is_folder(name):
        return _BUNDLED.get(name) or user_path(name)
    if not _is_hub_id(name):
        example = "" if is_codec else " such as HuggingFaceTB/SmolLM2-135M-Instruct"
        raise ConfigError(
            f"model.path '{name}' is not a folder. Give the folder that holds config.json, or a hub id{example}."
        )
    revision = revision or (dims.get("revision") if dims.get("of") == name else None)
    return hub.download(name, revision, with_weights=with_weights, may_be_pickled=is_codec)


def is_folder(name: str) -> bool:
    return name in _BUNDLED or (bool(name) and user_path(name).is_dir())


def _is_hub_id(name: str) -> bool:
    return not user_path(name).exists() and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII))


def _holds_a_model(name: str) -> bool:
    """Whether an adapter's local folder is its base too. A config.json is not enough: some trainers save a copy."""
    folder = user_path(name)
    patterns = [*hub.weight_patterns(folder), "pytorch_model*.bin"]
    return (folder / "config.json").exists() and any(any(folder.glob(pattern)) for pattern in patterns)


def find_codec(config: ModelConfig, path: str, *, with_weights: bool) -> Checkpoint:
    """The checkpoint of a codec that is published apart from its talker. A preset describes it in `dims.codec`."""
    dims = (config.dims or {}).get("codec")
    own = ModelConfig(path=path, revision=_CODEC_REVISIONS.get(path), weights=config.weights, dims=dims)
    try:
        return find_checkpoint(own, with_weights=with_weights, is_codec=True)
    except ConfigError as error:
        raise ConfigError(str(error).replace("model.path", "model.codec_path")) from None
