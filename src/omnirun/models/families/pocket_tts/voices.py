"""The voices that a checkpoint ships. Each is a file in `voices/`, with the KV cache that its recording left."""

import hashlib
from typing import NamedTuple

import torch
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.models.layers.decoder_layer import DecoderSpec
from omnirun.models.loading.checkpoint import Checkpoint
from omnirun.models.loading.tensor_file import in_memory
from omnirun.models.loading.weights import RandomWeights, open_safetensors
from omnirun.request.payload import raw_bytes

_FILES = "voices/*.safetensors"


class ShippedVoice(NamedTuple):
    kv: Tensor  # as in `Prompt.kv`
    digest: bytes


def load_voices(checkpoint: Checkpoint, spec: DecoderSpec, dtype: torch.dtype) -> dict[str, ShippedVoice]:
    """By their names in lower case. A preset with random weights gives their lengths in `dims.voices`."""
    names = [f"layers.{layer}.{kind}" for layer in range(spec.num_hidden_layers) for kind in ("keys", "values")]

    def voice(tensors: list[Tensor]) -> ShippedVoice:
        kv = torch.cat(tensors).transpose(1, 2).contiguous()
        return ShippedVoice(kv.to(dtype), hashlib.sha256(raw_bytes(kv)).digest())

    voices = {}
    if checkpoint.folder is None:
        for name, length in checkpoint.read("voices", dict[str, int]).items():
            random = RandomWeights()
            voices[name] = voice([random.take(name + key, (1, spec.kv_heads, length, spec.head_size)) for key in names])
        return voices

    checkpoint.fetch(_FILES)
    for path in sorted(checkpoint.folder.glob(_FILES)):
        tensors = open_safetensors(path)
        shape, *other_shapes = {tuple(tensor.shape) for tensor in tensors.values()} or {()}
        fits = len(shape) == 4 and shape == (1, spec.kv_heads, shape[2], spec.head_size)
        if tensors.keys() != set(names) or other_shapes or not fits:
            raise ConfigError(
                f"{path} is not a voice of this checkpoint, which has the keys and values of {spec.num_hidden_layers} "
                f"layers, each [1, {spec.kv_heads}, positions, {spec.head_size}]. Move it out of that folder."
            )
        voices[path.stem.lower()] = voice([in_memory(tensors[key]) for key in names])
    return voices
