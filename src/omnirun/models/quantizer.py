"""Quantizes a model's matrices as they load, and keeps the results for the next start."""

import contextlib
import hashlib
import logging
import tempfile
import zlib
from pathlib import Path
from typing import Literal

import attrs
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from omnirun.kernels import quantized

logger = logging.getLogger(__name__)

Recipe = Literal["int8", "int4"]

_METHOD = hashlib.sha256(Path(quantized.__file__).read_bytes()).hexdigest()


@attrs.frozen
class Quantizer:
    recipe: Recipe
    cache: Path
    _odd_widths: set[int] = attrs.field(init=False, factory=set, eq=False)

    def __call__(self, weight: Tensor, *, tolerant: bool) -> Tensor | None:
        """Under int4 only `tolerant` matrices get 4 bits. None for a matrix whose inputs are not whole groups."""
        bits = 4 if tolerant and self.recipe == "int4" else 8
        if (width := weight.shape[1]) % (group := quantized.group_size(bits)):
            if width not in self._odd_widths:
                logger.warning("matrices with %d inputs stay unquantized, as that is no multiple of %d", width, group)
            self._odd_widths.add(width)
            return None
        # Named by content, so no change to a checkpoint can leave a stale file in use.
        name = hashlib.sha256(f"{_METHOD} {bits} {weight.dtype} {list(weight.shape)}".encode())
        name.update(weight.contiguous().view(torch.uint8).numpy().data)
        path = self.cache / f"{name.hexdigest()}.safetensors"
        with contextlib.suppress(OSError, SafetensorError, ValueError):
            [(checksum, packed)] = load_file(path).items()
            if checksum == _checksum(packed):
                return packed
        packed = quantized.quantize(weight, bits)
        with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
            self.cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.cache) as folder:
                (partial := Path(folder) / "partial").write_bytes(save({_checksum(packed): packed}))
                partial.replace(path)
        return packed


def _checksum(packed: Tensor) -> str:
    """The tensor's name in its file, which shows damage from a crash or a bad disk."""
    return f"{list(packed.shape)} {zlib.crc32(packed.numpy().data)}"
