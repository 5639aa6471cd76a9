"""Runs the backbone over a step's rows, and owns its KV cache."""

import inspect
from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from omnirun.models.api import Model
from omnirun.models.layers.backbone import AttentionMetadata, Cache, Wanted
from omnirun.models.layers.steering import Steering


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
        wanted: Wanted | None = None,
        steering: Steering | None = None,
    ) -> list[Tensor]:
        """Input rows [rows, channels] -> each layer's input and then the final normed state, all [rows, width].

        `given` are embeddings that replace the model's own, each with its first row. With `wanted`, only what it
        names need be right, and the list may end there.
        """


class LocalForward:
    """The Forward of a backbone that is all in this process."""

    def __init__(self, model: Model, block_size: int) -> None:
        self.capturable = model.backbone.capturable
        self._model = model
        self._backbone: Callable[..., list[Tensor]] = model.backbone
        self._takes_wanted = "wanted" in inspect.signature(self._backbone).parameters
        self._block_size = block_size
        self.allocate_cache(0)

    def allocate_cache(self, num_blocks: int) -> None:
        self.cache = self._model.backbone.new_cache(num_blocks + 1, self._block_size)  # with the scratch block

    def __call__(
        self,
        rows: Tensor,
        attention: AttentionMetadata,
        given: Sequence[tuple[int, Tensor]] = (),
        wanted: Wanted | None = None,
        steering: Steering | None = None,
    ) -> list[Tensor]:
        embeddings = self._model.embed(rows, attention.positions)
        for first_row, values in given:
            embeddings.narrow(0, first_row, len(values)).copy_(values)
        if self._takes_wanted:
            return self._backbone(embeddings, self.cache, attention, steering, wanted=wanted)
        return self._backbone(embeddings, self.cache, attention, steering)
