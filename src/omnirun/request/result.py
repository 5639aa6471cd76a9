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
    """The request's id."""
    index: int = 0
    """The request's position in its call or file."""
    seed: int | None = None
    """The seed that was used, which is random if the request gave none."""
    text: str | None = None
    """The output of a text model that has a tokenizer, without its tool calls."""
    tool_calls: list[ToolCall] | None = None
    """The answer's calls, as `{id, type, function: {name, arguments}}`. A stream has each whole in one chunk."""
    token_ids: list[int] = attrs.Factory(list)
    """The output tokens, with the stop token if one came. A talker's are the codes of codebook zero."""
    logprobs: list[list[TokenLogprob]] | None = None
    """For each output token, its own `{token_id, logprob, rank}` and then those of the likeliest tokens. `rank` is the
    number of tokens that are at least as likely."""
    prompt_logprobs: list[list[TokenLogprob] | None] | None = None
    """The same for each token of the prompt, or None for the first and for a position of `prompt_embeds`. A stream has
    them all in its first chunk."""
    audio: Samples | None = None
    """A talker's samples, as a 1-D float32 NumPy array that you own."""
    sample_rate: int | None = None
    """The rate of `audio`, in Hz."""
    segments: list[TimedSegment] | None = None
    """The pieces in which a text was spoken, as `{text, start_s, end_s}`. A stream has each in the chunk that ends it.
    """
    tensors: dict[str, Tensor] = attrs.Factory(dict)
    """The exports by name, on the CPU."""
    segment_end: FinishReason | None = None
    """Set on the chunk that ends one answer of an open text request, to say why it ended."""
    capped_segments: list[TimedSegment] | None = None
    """Those of a long text's segments that reached `max_tokens` instead of ending."""
    warnings: list[str] = attrs.Factory(list)
    """Text that a voice skipped, speech that was cut off, and the like. A stream has each once. Do not parse them."""
    finish_reason: FinishReason | None = None
    """`stop`, `length`, `abort` or `error`. It is None on every chunk but the last."""
    error: str | None = None
    """The message, if `finish_reason` is `error`."""
    error_kind: ErrorKind | None = None
    """`request` if the request cannot succeed as written. `engine` if a step, a part or a callback failed, or speech
    never ended or stopped early. A result folder does not store it."""
    first_output_ms: float | None = None
    """The time from submission to the first token, or to a talker's first audio."""
    total_ms: float | None = None
    """The time from submission to the end."""
    metadata: dict[str, Any] = attrs.Factory(dict)
    """From a job: the columns of its input that are not request fields."""
    quality: dict[str, float | None] = attrs.Factory(dict)
    """From a job: the item's scores, by the scorer's name."""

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
