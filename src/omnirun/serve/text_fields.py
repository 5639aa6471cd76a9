"""The fields of OpenAI's chat and text completions, and their conversion to Requests."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from omnirun.models.text.prompt import NO_PICTURES
from omnirun.request.request import ExportPositions, Request, given_fields
from omnirun.serve.encoder import AudioFormat
from omnirun.serve.errors import ApiError
from omnirun.serve.service import Service
from omnirun.serve.speech_fields import ChunkEncoder, SpeechFields, inline_audio, to_request

_MAX_CHOICES = 16
_MAX_GRAMMAR_BYTES = 65_536
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]


class _PassedThrough(msgspec.Struct, kw_only=True):
    """The fields that are copied to the Request field of the same name."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    regex: str | None = None
    export: Annotated[list[str], Meta(max_length=4)] | None = None
    export_positions: ExportPositions | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False


class _Schema(msgspec.Struct):
    schema: dict[str, Any]


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None


class TextFields(_PassedThrough, kw_only=True):
    """The fields that chat completions and text completions share."""

    model: str | None = None
    user: str | None = None
    n: Annotated[int, Meta(ge=1)] = 1
    seed: int | None = None
    max_tokens: int | None = None
    response_format: _Format = msgspec.field(default_factory=_Format)
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)

    def _requests(
        self, prompts: list[dict[str, Any]], service: Service, talker: dict[str, Any] | None, **fields: Any
    ) -> list[Request]:
        """Returns `n` consecutive requests for each prompt. In a pipeline, `talker=None` leaves the answer unspoken."""
        if not 0 < len(prompts) * self.n <= _MAX_CHOICES:
            raise ApiError(400, f"the number of prompts times n must be from 1 to {_MAX_CHOICES}.", "n")
        schema = self._json_schema()
        for name, grammar in ("response_format", schema), ("regex", self.regex):
            if len(msgspec.json.encode(grammar)) > _MAX_GRAMMAR_BYTES:
                raise ApiError(400, f"{name} is over the limit of {_MAX_GRAMMAR_BYTES:,} bytes. Simplify it.", name)
        fields |= {name: getattr(self, name) for name in _PassedThrough.__struct_fields__}
        fields["json_schema"] = schema
        if self.top_p == 0:  # in OpenAI's API, 0 keeps only the most likely token
            fields["top_p"] = 1e-9
        if service.speaker.speech:
            fields["talker"] = {"max_tokens": 0} if talker is None else talker
        seeds = [None if self.seed is None else (self.seed + choice) % 2**63 for choice in range(self.n)]
        return [Request(**prompt, **fields, seed=seed) for prompt in prompts for seed in seeds]

    def _json_schema(self) -> dict[str, Any] | None:
        """Returns the schema that `response_format` asks for, or None for free text."""
        response_format = self.response_format
        if response_format.type == "text":
            return None
        if response_format.type == "json_object":
            return {"type": "object"}
        if response_format.json_schema is None:
            raise ApiError(400, "response_format lacks its json_schema.", "response_format")
        return response_format.json_schema.schema


class _Inline(msgspec.Struct):
    data: str = ""
    url: str = ""


class _Part(msgspec.Struct):
    type: Literal["text", "input_audio", "audio_url", "image_url", "video_url"]
    text: str = ""
    input_audio: _Inline | None = None
    audio_url: _Inline | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None

    def to_dict(self, recordings: list[bytes]) -> dict[str, Any]:
        """Returns the message in the form that `Request.messages` takes, and appends its audio to `recordings`."""
        role = "system" if self.role == "developer" else self.role
        if self.content is None:
            raise ApiError(
                400, "a message needs its content. For an earlier spoken answer, send its transcript.", "messages"
            )
        if isinstance(self.content, str):
            return {"role": role, "content": self.content}
        if all(part.type == "text" for part in self.content):
            return {"role": role, "content": "\n".join(part.text for part in self.content)}
        parts = []
        for part in self.content:
            if part.type in ("image_url", "video_url"):
                raise ApiError(400, f"{part.type}: {NO_PICTURES}", "messages")
            if part.type == "text":
                parts.append({"type": "text", "text": part.text})
            else:
                audio = part.input_audio or part.audio_url or _Inline()
                recordings.append(inline_audio(audio.data or audio.url, part.type))
                parts.append({"type": "audio"})
        return {"role": role, "content": parts}


class _Audio(SpeechFields, kw_only=True):
    format: AudioFormat | Literal["pcm16"] = "wav"


class ChatFields(TextFields, kw_only=True):
    """The body of POST /v1/chat/completions."""

    messages: list[_Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: list[Literal["text", "audio"]] | None = None
    audio: _Audio | None = None
    tools: list[Any] = []
    store: bool = False

    def requests(self, service: Service) -> list[Request]:
        for name, wanted in ("tools", self.tools), ("store", self.store):
            if wanted:
                raise ApiError(400, f"{name} is not supported. Remove it.", name)
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs set to true.", "top_logprobs")
        if not service.speaker.speech and (self.audio or "audio" in (self.modalities or ())):
            raise ApiError(400, "this server answers in text alone. Start it with +runner=omni.", "modalities")
        recordings: list[bytes] = []
        messages = [message.to_dict(recordings) for message in self.messages]
        prompt = {"messages": messages, "audio": recordings or None}
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        talker = None
        if self.speaks(service):
            talker = given_fields(to_request(self.audio or _Audio(), service, None))
        return self._requests([prompt], service, talker, max_tokens=limit, logprobs=logprobs)

    def speaks(self, service: Service) -> bool:
        """Whether the answer is spoken. A server that can speak does so unless `modalities` leaves audio out."""
        return service.speaker.speech is not None and "audio" in (self.modalities or ["audio"])

    def audio_encoder(self, service: Service) -> ChunkEncoder | None:
        if not self.speaks(service):
            return None
        audio = self.audio or _Audio()
        name = audio.response_format or audio.format
        return ChunkEncoder(service, audio, "pcm" if name == "pcm16" else name, streams=self.stream)


class CompletionFields(TextFields, kw_only=True):
    """The body of POST /v1/completions."""

    prompt: str | list[str | int | list[int]]
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: Literal[1] = 1

    def requests(self, service: Service) -> list[Request]:
        if self.echo:
            raise ApiError(400, "echo is not supported. Remove it.", "echo")
        is_one_prompt = isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt)
        given = [self.prompt] if is_one_prompt else self.prompt
        prompts = [{"text": prompt} if isinstance(prompt, str) else {"token_ids": prompt} for prompt in given]
        limit = self.max_tokens
        if limit is None and service.input_processor.settings.defaults.max_tokens is None:
            limit = 16  # OpenAI's default
        return self._requests(prompts, service, None, max_tokens=limit, logprobs=self.logprobs, raw=True)
