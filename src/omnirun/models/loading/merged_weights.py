"""A checkpoint's tensors with an adapter merged into them."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.models.loading.lora import Adapter, Shapes
from omnirun.models.loading.tensor_file import in_memory
from omnirun.models.loading.weights import FileWeights
from omnirun.system import disk_cache

# CSM and Qwen3-Omni keep their codecs in the same files as their talkers.
_CODECS = "codec_model.", "code2wav."
# Newer versions of transformers move these modules as they load them, and an adapter has the moved names.
_STORED_PREFIXES = {
    "thinker.model.language_model.": "thinker.model.",
    "thinker.model.audio_tower.": "thinker.audio_tower.",
    "thinker.model.visual.": "thinker.visual.",
    "codec_model.decoder.decoder_transformer.": "codec_model.decoder_transformer.",
    "codec_model.encoder.encoder_transformer.": "codec_model.encoder_transformer.",
}
# The tensors that may be tied, and the path to the key of config.json that says whether they are.
_TIES = {
    ("model.embed_tokens.weight", "lm_head.weight"): ["tie_word_embeddings"],
    ("thinker.model.embed_tokens.weight", "thinker.lm_head.weight"): ["thinker_config", "tie_word_embeddings"],
    ("backbone_model.embed_tokens.embed_audio_tokens.weight", "depth_decoder.model.embed_tokens.weight"): [
        "tie_codebooks_embeddings"
    ],
}


class MergedWeights:
    """The `Weights` of a checkpoint with an adapter. Each tensor is merged as it is taken.

    The files hold tied tensors once. If the adapter changes either, they differ, so these weights then hold both.
    """

    def __init__(self, base: FileWeights, adapter: Adapter, config: Mapping[str, Any]) -> None:
        """`config` is the base's config.json."""
        self.version = disk_cache.key(base.version, adapter.version)
        self._base = base
        self._adapter = adapter

        shapes = base.shapes()
        ties = [pair for pair, path in _TIES.items() if _is_tied(pair, _look_up(config, path), shapes)]
        sources = {name: twin for pair in ties for name, twin in (pair, pair[::-1]) if name not in shapes}
        shapes |= {name: shapes[twin] for name, twin in sources.items()}
        self._changes = adapter.match(shapes, ties, _stored_name)
        self._untied = {name: base.peek(twin) for name, twin in sources.items() if self._changes.keys() & {name, twin}}

        # A name such as q_proj in target_modules catches a codec's layers too, but training never reaches those.
        for name in [name for name in self._changes if name.startswith(_CODECS)]:
            if not self._changes.pop(name).is_untrained(in_memory(base.peek(name))):
                raise ConfigError(
                    f"the adapter '{adapter.name}' changes {name}, and a codec takes no adapter. "
                    "Remove the codec's tensors from the adapter, or merge it with peft's merge_and_unload."
                )

    def __contains__(self, name: str) -> bool:
        return name in self._base or name in self._untied

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        is_untied = name in self._untied and self._untied[name].shape == shape
        tensor = self._untied.pop(name) if is_untied else self._base.take(name, shape)
        change = self._changes.pop(name, None)
        return tensor if change is None else change.apply(in_memory(tensor))

    def skip(self, prefix: str) -> None:
        self._base.skip(prefix)
        self._untied = {name: tensor for name, tensor in self._untied.items() if not name.startswith(prefix)}

    def finish(self, unused: Iterable[str]) -> None:
        unused = list(unused)
        self._base.finish(unused)
        for name in self._untied:
            if not any(fnmatchcase(name, glob) for glob in unused):
                raise ConfigError(
                    f"the adapter '{self._adapter.name}' unties {name}, which the model's loader did not read. "
                    "Have the loader take that tensor whenever the weights hold it."
                )


def _stored_name(name: str) -> str:
    for moved, stored in _STORED_PREFIXES.items():
        if name.startswith(moved):
            return stored + name.removeprefix(moved)
    return name


def _is_tied(pair: tuple[str, str], setting: object, shapes: Shapes) -> bool:
    """Families differ in the default for `setting`. Without one, the files tell, by holding only one of the two."""
    stored = sum(name in shapes for name in pair)
    return stored == 1 if setting is None else stored > 0 and bool(setting)


def _look_up(config: Any, path: list[str]) -> object:
    for key in path:
        config = config.get(key) if isinstance(config, Mapping) else None
    return config
