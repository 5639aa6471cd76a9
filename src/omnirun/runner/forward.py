"""Runs the backbone over a step's rows, and owns its KV cache."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from torch import Tensor

from omnirun.models.api import Model
from omnirun.models.layers.backbone import AttentionMetadata, Cache, Steering
from omnirun.request.prepared import Export


class Forward(Protocol):
    """Where the backbone runs: in this process, or spread over several (`scale/ranks/forward.py`)."""

    cache: Cache  # of the layers in this process; until `allocate_cache` it is the scratch block alone

    @property
    def capturable(self) -> bool:
        """Whether a call can be recorded in a CUDA graph."""

    def allocate_cache(self, num_blocks: int) -> None: ...

    def __call__(
        self,
        rows: Tensor,
        attention: AttentionMetadata,
        given: Sequence[tuple[int, Tensor]] = (),
        exports: Iterable[Export] = (),
        steering: Steering | None = None,
    ) -> list[Tensor]:
        """Input rows [rows, channels] -> each layer's input and then the final normed state, all [rows, width].

        `given` are embeddings that replace the model's own, each with its first row. Of the states before the last,
        only those that `exports` name need be right.
        """


class LocalForward:
    """The Forward of a backbone that is all in this process."""

    def __init__(self, model: Model, block_size: int) -> None:
        self.capturable = model.backbone.capturable
        self._model = model
        self._block_size = block_size
        self.allocate_cache(0)

    def allocate_cache(self, num_blocks: int) -> None:
        self.cache = self._model.backbone.new_cache(num_blocks + 1, self._block_size)  # with the scratch block

    def __call__(
        self,
        rows: Tensor,
        attention: AttentionMetadata,
        given: Sequence[tuple[int, Tensor]] = (),
        exports: Iterable[Export] = (),
        steering: Steering | None = None,
    ) -> list[Tensor]:
        embeddings = self._model.embed(rows, attention.positions)
        for first_row, values in given:
            embeddings.narrow(0, first_row, len(values)).copy_(values)
        return self._model.backbone(embeddings, self.cache, attention, steering)
