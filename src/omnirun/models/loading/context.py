"""What a family's loader is given."""

import attrs
import torch

from omnirun.config.schema import ModelConfig
from omnirun.errors import ConfigError
from omnirun.models.layers.decoder_layer import DecoderSpec
from omnirun.models.loading.backend import Backend
from omnirun.models.loading.checkpoint import Checkpoint, find_codec
from omnirun.system import machine


@attrs.frozen(kw_only=True)
class LoadContext:
    """The checkpoint to load, and where to put it."""

    checkpoint: Checkpoint
    backend: Backend
    codec_backend: Backend  # the same device, in the precision that `model.codec_dtype` asks for
    _config: ModelConfig
    _codec_paths: list[str]  # takes the path of each codec that is asked for

    def codec_checkpoint(self, default: str) -> Checkpoint:
        """A codec that is published apart from its talker: `model.codec_path`, or else the hub id `default`."""
        path = self._config.codec_path or default
        self._codec_paths.append(path)
        return find_codec(self._config, path, with_weights=True)

    def max_len(self, spec: DecoderSpec) -> int:
        """The longest sequence to allow for this backbone: `model.max_len`, or else all that it can take."""
        rope = spec.rope
        stated = spec.max_position_embeddings
        # Rope scaling stretches the length that a model was trained on, and configs often keep the old length.
        most = stated
        if rope.kind in ("yarn", "linear"):
            most = max(stated, int(rope.factor * (rope.original_max_position_embeddings or stated)))
        # With linear scaling, the config does not tell whether its length is the stretched one already.
        return self.chosen_len(default=stated if rope.kind == "linear" else most, most=most)

    def chosen_len(self, *, default: int, most: int) -> int:
        """`model.max_len`, or else `default`. Raises ConfigError if it is more than `most`."""
        asked = self._config.max_len
        if asked is None:
            return default
        if asked > most:
            raise ConfigError(f"model.max_len={asked} is more than the checkpoint's {most} positions. Lower it.")
        return asked


def codec_matrix_dtype(config: ModelConfig, backend: Backend) -> torch.dtype:
    """The dtype of the codec's matrices. Raises ConfigError if this backend cannot multiply the one asked for."""
    if config.codec_dtype == "int16" and not backend.kernels.fuses:
        raise ConfigError("model.codec_dtype=int16 needs the CPU kernels. Leave it at auto, or turn them on.")
    if config.codec_dtype != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "int16": torch.int16}[config.codec_dtype]
    if backend.dtype != torch.bfloat16 and backend.quantizer is None:
        return torch.float32
    # Only x86 multiplies 16-bit integers faster than floats.
    return torch.int16 if backend.kernels.fuses and "avx2" in machine.cpu_flags() else torch.bfloat16


def load_context(config: ModelConfig, checkpoint: Checkpoint, backend: Backend, codec_paths: list[str]) -> LoadContext:
    # A codec's signals stay in float32. Only what goes through its matrix products may be narrower.
    matrix_dtype = codec_matrix_dtype(config, backend)
    codec_backend = attrs.evolve(
        backend,
        dtype=torch.float32,
        matrix_dtype=None if matrix_dtype == torch.float32 else matrix_dtype,
        quantizer=None,
        weight_places=None,
    )
    return LoadContext(
        checkpoint=checkpoint, backend=backend, codec_backend=codec_backend, config=config, codec_paths=codec_paths
    )
