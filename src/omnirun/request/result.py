"""What a request gives back."""

from typing import TYPE_CHECKING, Literal, TypedDict

import attrs
import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:
    from torch import Tensor

FinishReason = Literal["stop", "length", "abort", "error"]
Samples = npt.NDArray[np.float32]


class TokenLogprob(TypedDict):
    token_id: int
    logprob: float
    rank: int  # how many tokens are at least as likely


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Result:
    """A request's whole output or, from `Engine.stream`, the part that is new since the previous chunk."""

    id: str
    index: int = 0  # the request's position in its call or file
    seed: int | None = None  # the one used, drawn at random if the request gave none
    text: str | None = None  # from a text model that has a tokenizer
    token_ids: list[int] = attrs.Factory(list)  # with the stop token, if one came; a talker's are codebook zero
    logprobs: list[list[TokenLogprob]] | None = None  # for each token: itself, then the most likely ones
    audio: Samples | None = None  # from a talker
    sample_rate: int | None = None
    tensors: dict[str, "Tensor"] = attrs.Factory(dict)
    segment_end: FinishReason | None = None  # an open text request has answered all its input up to one update
    finish_reason: FinishReason | None = None  # None on every chunk but the last
    error: str | None = None
    first_output_ms: float | None = None  # from submission to the first token, or to a talker's first audio
    total_ms: float | None = None

    def __repr__(self) -> str:
        """Shows the size of the output, never its content."""
        samples = "" if self.audio is None else f", samples={len(self.audio)}"
        error = "" if self.error is None else f", error={self.error!r}"
        return (
            f"Result(id={self.id!r}, finish_reason={self.finish_reason!r}, tokens={len(self.token_ids)}{samples}, "
            f"tensors={list(self.tensors)}{error})"
        )
