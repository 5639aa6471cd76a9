"""A request as the scheduler and the runner see it: tokenized, checked, every default filled in."""

import attrs
import numpy as np
import numpy.typing as npt

from omnirun.request.request import ExportPositions


@attrs.frozen(kw_only=True, eq=False)
class Prompt:
    """The input rows that are known before generation.

    A text model's row is one token id. A talker's row is a frame's codes followed by a text id, with -1 for a code
    that is absent. Rows past `length` hold text that will be read beside the generated frames.
    """

    rows: npt.NDArray[np.int32] = attrs.field(repr=False)  # [at least length, channels]
    length: int
    max_tokens: int  # the output limit for a request that sets none
    warning: str | None = None


@attrs.frozen(kw_only=True)
class DrawSettings:
    temperature: float  # 0 is greedy
    top_k: int  # 0 or less keeps every token
    top_p: float


@attrs.frozen(kw_only=True)
class SamplingParams:
    draw: DrawSettings
    mtp: DrawSettings
    seed: int
    repetition_penalty: float
    min_tokens: int
    stop_token_ids: frozenset[int]  # they end the request, and are forbidden before `min_tokens`


@attrs.frozen(kw_only=True)
class Export:
    names: tuple[str, ...]
    layers: dict[str, int]  # the hidden states among `names`: 0 is the embeddings, -1 is after the final norm
    positions: ExportPositions

    @property
    def needs_inner_layers(self) -> bool:
        return any(layer != -1 for layer in self.layers.values())

    def select(self, prompt_length: int, start: int, stop: int) -> slice:
        """Which of the positions from `start` to `stop` count, as offsets from `start`."""
        border = min(max(prompt_length, start), stop) - start
        return {"prompt": slice(0, border), "output": slice(border, stop - start)}.get(self.positions, slice(None))


@attrs.frozen(kw_only=True, eq=False)
class PreparedRequest:
    key: int  # unique within an engine, whatever ids its users choose
    prompt: Prompt
    max_tokens: int
    sampling: SamplingParams
    export: Export

    @property
    def max_positions(self) -> int:
        """The most rows that it can feed to the model: the last token is never fed."""
        return self.prompt.length + max(self.max_tokens - 1, 0)
