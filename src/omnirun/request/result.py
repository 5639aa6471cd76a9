"""What a request gives back."""

import json
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

import attrs
import numpy as np
import numpy.typing as npt
import safetensors.torch
import torch
from torch import Tensor

from omnirun.errors import ErrorKind

FinishReason = Literal["stop", "length", "abort", "error"]
Samples = npt.NDArray[np.float32]


class TokenLogprob(TypedDict):
    """A token's log probability at one position."""

    token_id: int
    logprob: float
    rank: int  # how many tokens are at least as likely


class FunctionCall(TypedDict):
    name: str
    arguments: str  # a JSON object


class ToolCall(TypedDict):
    """A call of one of the request's tools, in OpenAI's shape."""

    id: str
    type: Literal["function"]
    function: FunctionCall


class TimedSegment(TypedDict):
    """A piece of the text that was spoken, and where its speech lies in the whole audio."""

    text: str
    start_s: float
    end_s: float


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Result:
    """A request's whole output or, from `Engine.stream`, the part that is new since the previous chunk."""

    id: str
    index: int = 0  # the request's position in its call or file
    seed: int | None = None  # the one used, drawn at random if the request gave none
    text: str | None = None  # from a text model that has a tokenizer
    tool_calls: list[ToolCall] | None = None  # `text` leaves them out, and a stream has each whole in one chunk
    token_ids: list[int] = attrs.Factory(list)  # with the stop token, if one came; a talker's are codebook zero
    logprobs: list[list[TokenLogprob]] | None = None  # for each token: itself, then the most likely ones
    # The same for each token of the prompt, and None for the first. A stream has them in its first chunk.
    prompt_logprobs: list[list[TokenLogprob] | None] | None = None
    audio: Samples | None = None  # from a talker
    sample_rate: int | None = None
    segments: list[TimedSegment] | None = None  # from a talker; a stream has each in the chunk that ends it
    tensors: dict[str, Tensor] = attrs.Factory(dict)
    segment_end: FinishReason | None = None  # an open text request has finished a turn, and why
    capped_segments: list[TimedSegment] | None = None  # of a long text: those that never ended by themselves
    warnings: list[str] = attrs.Factory(list)  # what was asked for and not done; a stream has each once
    finish_reason: FinishReason | None = None  # None on every chunk but the last
    error: str | None = None
    error_kind: ErrorKind | None = None  # "request" if it would fail again as it is, otherwise "engine"
    first_output_ms: float | None = None  # from submission to the first token, or to a talker's first audio
    total_ms: float | None = None
    metadata: dict[str, Any] = attrs.Factory(dict)  # from a job: the columns of its input that are not request fields
    quality: dict[str, float | None] = attrs.Factory(dict)  # from a job: what each of its scorers returned

    def __repr__(self) -> str:
        """Shows the size of the output, never its content."""
        samples = "" if self.audio is None else f", samples={len(self.audio)}"
        error = "" if self.error is None else f", error={self.error!r}"
        return (
            f"Result(id={self.id!r}, finish_reason={self.finish_reason!r}, tokens={len(self.token_ids)}{samples}, "
            f"tensors={list(self.tensors)}{error})"
        )


def pack(result: Result) -> bytes:
    """The result as a safetensors file. The other fields are JSON in a tensor, since logprobs can outgrow a header."""
    fields = attrs.asdict(result, recurse=False)
    del fields["metadata"], fields["quality"]  # only a job's records hold them
    tensors = dict(fields.pop("tensors"))
    if (audio := fields.pop("audio")) is not None:
        tensors["audio"] = torch.from_numpy(audio)
    encoded = torch.frombuffer(bytearray(json.dumps(fields).encode()), dtype=torch.uint8)
    return safetensors.torch.save(tensors | {"fields": encoded})


def unpack(content: bytes) -> Result:
    tensors = safetensors.torch.load(content)
    audio = tensors.pop("audio").numpy() if "audio" in tensors else None
    return Result(**json.loads(tensors.pop("fields").numpy().tobytes()), audio=audio, tensors=tensors)


def join(chunks: Sequence[Result]) -> Result:
    """A request's chunks as one result."""
    texts = [chunk.text for chunk in chunks if chunk.text is not None]
    audio = [chunk.audio for chunk in chunks if chunk.audio is not None]
    names = dict.fromkeys(name for chunk in chunks for name in chunk.tensors)
    capped = [segment for chunk in chunks for segment in chunk.capped_segments or ()]
    reason = chunks[-1].finish_reason
    return attrs.evolve(
        chunks[-1],
        text="".join(texts) if texts else None,
        tool_calls=[call for chunk in chunks for call in chunk.tool_calls or ()] or None,
        token_ids=[token_id for chunk in chunks for token_id in chunk.token_ids],
        logprobs=[best for chunk in chunks for best in chunk.logprobs or ()] or None,
        prompt_logprobs=[best for chunk in chunks for best in chunk.prompt_logprobs or ()] or None,
        audio=np.concatenate(audio) if audio else None,
        tensors={name: torch.cat([c.tensors[name] for c in chunks if name in c.tensors]) for name in names},
        segments=[segment for chunk in chunks for segment in chunk.segments or ()] or None,
        capped_segments=capped or None,
        warnings=list(dict.fromkeys(warning for chunk in chunks for warning in chunk.warnings)),
        finish_reason="length" if capped and reason == "stop" else reason,
    )
