"""The three forms that a drafter can take, and the context that it is built with."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import attrs
import numpy as np
import numpy.typing as npt
from torch import Tensor

from omnirun.config.schema import ModelConfig
from omnirun.runner.forward import Forward
from omnirun.runner.parts.protocols import InputBatch, SlotOwner, Span, StreamerContext


@attrs.frozen(kw_only=True)
class DrafterContext(StreamerContext):
    """A drafter's context. One that runs a model needs more of the runner than other parts do."""

    input_batch: InputBatch
    forward: Forward
    model_config: ModelConfig  # what `model` was loaded from
    decodes_alone: bool  # whether this process has all the layers, and goes on after a prefill
    has_stock_parts: bool  # whether none of the other parts has been replaced


@runtime_checkable
class Drafter(Protocol):
    """Guesses a text model's next tokens from one request's token ids. One step then verifies them."""

    @property
    def max_tokens(self) -> int:
        """The longest draft; 0 if it is never to be asked."""

    def __call__(self, token_ids: npt.NDArray[np.int32]) -> list[int]:
        """Guess what follows a request's prompt and output, in which -1 stands for an embedding."""


@runtime_checkable
class BatchDrafter(SlotOwner, Protocol):
    """A drafter that is one call on tensors for the whole batch. It is compiled and captured, as an MTP head is."""

    @property
    def max_tokens(self) -> int: ...

    @property
    def hidden_states(self) -> Sequence[int]:
        """The hidden states that it reads, maybe none: `n` is the input of layer `n`, and -1 the final normed state."""

    def __call__(self, tokens: Tensor, hidden: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """Each request's last token [batch] -> guesses at the tokens after it, [batch, max_tokens].

        That token is at `positions`, and has not been fed. `hidden` is [batch, len(hidden_states), width], from the
        position before. With `SeededDraw` at `positions + n`, guess `n` has the noise that the sampler will use.
        """


@runtime_checkable
class SpanDrafter(SlotOwner, Protocol):
    """A drafter that runs its own passes, as one with a KV cache must. It wraps its units with `context.capture`."""

    @property
    def max_tokens(self) -> int: ...

    @property
    def hidden_states(self) -> Sequence[int]:
        """As for a BatchDrafter."""

    def draft(self, spans: Sequence[Span]) -> Sequence[Tensor]:
        """Before a step, guess `len(span.drafts)` tokens for each span. The spans that want the most come first.

        Tensor `n` of the result has guess `n` for at least those that want it. Their blocks of the KV cache exist.
        """

    def observe(self, spans: dict[int, Span], states: Sequence[Tensor]) -> None:
        """After each step, whether it had drafts or not. The arguments are those of `HiddenExporter.collect`."""
