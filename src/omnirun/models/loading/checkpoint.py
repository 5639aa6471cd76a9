"""Finds a checkpoint and reads its JSON files."""

import contextlib
import hashlib
import re
from pathlib import Path
from typing import Any, Literal, TypeVar

import attrs
import msgspec
import torch

from omnirun import disk_cache
from omnirun.checking import Positive, checked
from omnirun.errors import ConfigError
from omnirun.files import user_path, write_bytes
from omnirun.models.loading import hub
from omnirun.models.loading.lora import Adapter
from omnirun.models.loading.quantizer import Recipe
from omnirun.models.loading.weights import FileWeights, PickledWeights, RandomWeights, Weights, why_unreadable

T = TypeVar("T")

_BUNDLED = {"bundled:demo_voice": Path(__file__).parents[2] / "voices" / "demo"}
# The files by which a result folder knows its checkpoint, beside the weights.
_MODEL_FILES = [
    "*config.json",
    "*token*.json",
    "*template.json",
    "vocab.json",
    "omnirun.json",
    "*.jinja",
    "merges.txt",
    "tokenizer.model",
    "*/config.json",
]
_MAX_HASHED_BYTES = 64 << 20


@attrs.frozen(kw_only=True, field_transformer=checked)
class ModelConfig:
    path: str
    revision: str | None = None
    codec_path: str | None = None  # for a talker whose codec is published apart from it
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    codec_dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    quantize: Recipe | None = None
    max_len: Positive | None = None
    weights: Literal["pretrained", "random"] = "pretrained"
    loader: dict[str, Any] | None = None  # a user's own `Loader`: its `_target_`, and the keys that it takes
    # What a preset knows of the hub model that `of` names: the `revision` that was checked, and its JSON files by
    # their stems, which let random weights work offline. None of it applies to another path.
    dims: dict[str, Any] | None = None

    def __attrs_post_init__(self) -> None:
        if self.loader == {"_target_": None}:  # the YAML spells the key out, so that setting it needs no plus sign
            object.__setattr__(self, "loader", None)


@attrs.frozen(kw_only=True)
class Checkpoint:
    """A model's folder, from which a loader reads JSON files and weights."""

    name: str  # as the user gave it
    folder: Path | None  # None where `dims` stands in for the files
    dims: dict[str, Any]
    random: bool
    is_codec: bool = False  # one that is published apart from its talker, and may have only a pytorch_model.bin
    adapter: Adapter | None = None

    def read(self, stem: str, schema: type[T], *, optional: bool = False) -> T:
        """The file `stem`.json as `schema`, such as an attrs class or `dict`. An `optional` one may be missing."""
        path = Path(self.folder or self.name) / f"{stem}.json"
        try:
            if self.folder is None:
                return msgspec.convert(self.dims.get(stem, {}), schema)
            text = "{}" if optional and not path.exists() else path.read_text(encoding="utf-8-sig")
            return msgspec.json.decode(text, type=schema)
        except FileNotFoundError:
            key = "model.codec_path" if self.is_codec else "model.path"
            raise ConfigError(f"{path} is missing. Point {key} at the folder of a whole checkpoint.") from None
        except msgspec.ValidationError as error:
            raise ConfigError(f"{path} describes a model that omnirun cannot run: {error}.") from None
        except (ValueError, OSError) as error:
            raise ConfigError(why_unreadable(path, error)) from None

    def weights(self, subfolder: str = "", *, published_dtype: torch.dtype = torch.bfloat16) -> Weights:
        """The safetensors beside a config.json, or random stand-ins under `model.weights=random`.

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
        return FileWeights(folder, config)

    def base_weights(self) -> FileWeights:
        """The checkpoint's own safetensors, without the adapter."""
        assert self.folder is not None
        return FileWeights(self.folder, (self.folder / "config.json").read_bytes())


def find_checkpoint(config: ModelConfig, *, with_weights: bool, is_codec: bool = False) -> Checkpoint:
    """A hub model's weights are fetched only `with_weights`, so that a wrong model is refused before that."""
    random = config.weights == "random"
    dims = config.dims or {}
    if random and dims.get("of") == config.path:
        return Checkpoint(name=config.path, folder=None, dims=dims, random=True)
    folder = _BUNDLED.get(config.path) or user_path(config.path)
    if not config.path or not folder.is_dir():
        if folder.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", config.path, re.ASCII):
            example = "" if is_codec else " such as HuggingFaceTB/SmolLM2-135M-Instruct"
            raise ConfigError(
                f"model.path '{config.path}' is not a folder. Give the folder that holds config.json, "
                f"or a hub id{example}."
            )
        revision = config.revision or (dims.get("revision") if dims.get("of") == config.path else None)
        with_weights = with_weights and not random
        folder = hub.download(config.path, revision, with_weights=with_weights, may_be_pickled=is_codec)
    if (folder / "adapter_config.json").exists():
        raise ConfigError(
            f"'{config.path}' holds a PEFT adapter (adapter_config.json), which omnirun does not apply. Merge it with "
            "peft's merge_and_unload and save the result, or remove the adapter's files to run the base model."
        )
    return Checkpoint(name=config.path, folder=folder, dims={}, random=random, is_codec=is_codec)


def find_codec(config: ModelConfig, path: str, *, with_weights: bool) -> Checkpoint:
    """The checkpoint of a codec that is published apart from its talker. A preset describes it in `dims.codec`."""
    own = ModelConfig(path=path, weights=config.weights, dims=(config.dims or {}).get("codec"))
    try:
        return find_checkpoint(own, with_weights=with_weights, is_codec=True)
    except ConfigError as error:
        raise ConfigError(str(error).replace("model.path", "model.codec_path")) from None


def fingerprint(config: ModelConfig) -> str | None:
    """Changes when the checkpoint does, or the codec in `codec_path`."""
    own = _fingerprint(find_checkpoint(config, with_weights=False))
    if config.codec_path is None:
        return own
    return f"{own} {_fingerprint(find_codec(config, config.codec_path, with_weights=False))}"


def _fingerprint(checkpoint: Checkpoint) -> str | None:
    """A hub model is known by its commit, and a large file by its time."""
    if (folder := checkpoint.folder) is None:
        return None
    if checkpoint.name not in _BUNDLED and not user_path(checkpoint.name).is_dir():
        return folder.name

    def version(file: Path) -> object:
        stat = file.stat()
        large = stat.st_size > _MAX_HASHED_BYTES
        return (stat.st_size, stat.st_mtime_ns) if large else hashlib.sha256(file.read_bytes()).hexdigest()

    patterns = [*_MODEL_FILES, *hub.weight_patterns(folder)]
    if checkpoint.is_codec:
        patterns.append(hub.PICKLED_WEIGHTS)
    files = {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    listing = [(str(file.relative_to(folder)), version(file)) for file in sorted(files)]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def content_digest(config: ModelConfig) -> str:
    """A hash that is the same for every copy of a checkpoint's weights and configs, on any machine."""
    folder = find_checkpoint(config, with_weights=True).folder
    patterns = ["config.json", "*/config.json"]
    if folder and config.weights != "random":
        patterns += hub.weight_patterns(folder)
    files = sorted(file for pattern in patterns for file in folder.glob(pattern)) if folder else []
    listing: list[object] = [config.weights, [*map(_file_digest, files)] if folder else config.dims]
    if config.loader:
        listing.append(sorted(config.loader.items()))
    return hashlib.sha256(ascii(listing).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    """A large file's digest is cached for as long as the file is unchanged."""
    note = disk_cache.entry("weights", disk_cache.file_version(path), suffix=".sha256")
    with contextlib.suppress(OSError):
        return note.read_text()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if path.stat().st_size > _MAX_HASHED_BYTES:
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(note, digest.encode())
    return digest
