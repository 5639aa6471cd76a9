"""The fields of OpenAI's chat and text completions, and their conversion to Requests."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from omnirun.audio.audio_file import AudioFormat
from omnirun.errors import RequestError
from omnirun.models.text.messages import text_part
from omnirun.request.request import CHAT_FIELDS, ExportPositions, Request, given_fields
from omnirun.serve.budget import SMALL_CALL
from omnirun.serve.errors import ApiError
from omnirun.serve.service import Service
from omnirun.serve.speech.encoding import ChunkEncoder
from omnirun.serve.speech.fields import (
    SpeechFields,
    default_format,
    field_warnings,
    inline_audio,
    new_encoder,
    to_request,
)

_MAX_BATCH = 2048  # prompts, times n
_MAX_GRAMMAR_BYTES = 65_536
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
RawPrompts = str | list[str | int | list[int]]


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
    allowed_token_ids: list[int] | None = None
    bad_words: Annotated[list[str | list[int]], Meta(max_length=1000)] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    regex: str | None = None
    logprobs_mode: Literal["raw", "processed"] | None = None
    prompt_logprobs: TopLogprobs | None = None
    steer: Annotated[list[dict[str, Any]], Meta(max_length=64)] | None = None
    export: Annotated[list[str], Meta(max_length=4)] | None = None
    export_positions: ExportPositions | None = None


class _Ignored(_PassedThrough, kw_only=True):
    """OpenAI's fields for billing, caching, speed and its own records. None of them can change an answer."""

    model: str | None = None
    user: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool = False
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prediction: dict[str, Any] | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # as in vLLM, every chunk then has the usage so far


class _Schema(msgspec.Struct):
    schema: dict[str, Any]


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None


class TextFields(_Ignored, kw_only=True):
    """The fields that chat completions and text completions share."""

    n: Annotated[int, Meta(ge=1)] = 1
    priority: Annotated[int, Meta(ge=0, le=1_000_000)] = 0  # added to the server's, so a client can only yield
    json_schema: dict[str, Any] | None = None
    seed: int | None = None
    max_tokens: int | None = None
    response_format: _Format = msgspec.field(default_factory=_Format)
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)

    def _requests(
        self, prompts: list[dict[str, Any]], service: Service, talker: dict[str, Any] | None, **fields: Any
    ) -> list[Request]:
        """Returns `n` consecutive requests for each prompt. In a pipeline, `talker=None` leaves the answer unspoken."""
        count = len(prompts) * self.n
        if self.n > SMALL_CALL or count > _MAX_BATCH:
            raise ApiError(400, f"n must be from 1 to {SMALL_CALL}, and prompts times n at most {_MAX_BATCH:,}.", "n")
        schema = self._json_schema()
        _check_grammar("json_schema" if self.json_schema else "response_format", schema)
        _check_grammar("regex", self.regex)
        fields = {name: getattr(self, name) for name in _PassedThrough.__struct_fields__} | fields
        fields["json_schema"] = schema
        fields["priority"] = service.priority + self.priority
        # Each choice gets its own copy of the settings.
        if count > SMALL_CALL and count * len(msgspec.json.encode(fields)) > service.config.max_body_mb << 20:
            raise ApiError(400, "these settings are too large to repeat for so many prompts. Send fewer.", "prompt")
        if self.top_p == 0:  # in OpenAI's API, 0 keeps only the most likely token
            fields["top_p"] = 1e-9
        if service.speech_model.speech:
            fields["talker"] = {"max_tokens": 0} if talker is None else talker
        seeds = [None if self.seed is None else (self.seed + choice) % 2**63 for choice in range(self.n)]
        return [Request(**prompt, **fields, seed=seed) for prompt in prompts for seed in seeds]

    def _json_schema(self) -> dict[str, Any] | None:
        """Returns the schema that the request asks for, or None for free text."""
        response_format = self.response_format
        if response_format.type == "text":
            return self.json_schema
        if self.json_schema is not None:
            raise ApiError(400, "json_schema and response_format each give a grammar. Keep one.", "json_schema")
        if response_format.type == "json_object":
            return {"type": "object"}
        if response_format.json_schema is None:
            raise ApiError(400, "response_format lacks its json_schema.", "response_format")
        return response_format.json_schema.schema


def _check_grammar(name: str, grammar: object) -> None:
    if len(msgspec.json.encode(grammar)) > _MAX_GRAMMAR_BYTES:
        raise ApiError(400, f"{name} is over the limit of {_MAX_GRAMMAR_BYTES:,} bytes. Simplify it.", name)


def raw_prompts(given: RawPrompts, name: str) -> list[dict[str, Any]]:
    """Returns the Request fields of each prompt in the field `name`: a text, a list of ids, or a list of either."""
    is_one_prompt = isinstance(given, str) or all(isinstance(item, int) for item in given)
    prompts = [given] if is_one_prompt else given
    if len(prompts) > _MAX_BATCH:
        raise ApiError(400, f"{name} has {len(prompts):,} entries, and the limit is {_MAX_BATCH:,}. Send fewer.", name)
    no_chat = {"raw": True, "tool_choice": "none"}
    return [{"text" if isinstance(prompt, str) else "token_ids": prompt, **no_chat} for prompt in prompts]


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # this and the next are other names for the field above
    thinking: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def to_dict(self, recordings: list[bytes]) -> dict[str, Any]:
        """Returns the message in the form that `Request.messages` takes, and appends its audio to `recordings`."""
        fields = msgspec.structs.asdict(self)
        if isinstance(self.content, list):
            fields["content"] = [_part(part, recordings) for part in self.content]
        return {name: value for name, value in fields.items() if value is not None}


def _part(part: dict[str, Any], recordings: list[bytes]) -> dict[str, str]:
    """A request holds its recordings beside its messages, in which a part only marks the place of each."""
    kind = part.get("type")
    if kind in ("input_audio", "audio_url"):
        match part.get("input_audio") or part.get("audio_url"):
            case {"data": str(inline)} | {"url": str(inline)}:
                recordings.append(inline_audio(inline, kind))
                return {"type": "audio"}
        raise ApiError(400, f"{kind} lacks its recording. Give it as data or as url.", "messages")
    try:
        return text_part(part)
    except RequestError as error:
        raise ApiError(400, str(error), "messages") from None


class _Audio(SpeechFields, kw_only=True):
    format: AudioFormat | Literal["pcm16"] | None = None

    def audio_format(self, service: Service) -> AudioFormat:
        name = self.response_format or self.format or default_format(service, "wav")
        return "pcm" if name == "pcm16" else name


class ChatFields(TextFields, kw_only=True):
    """The body of POST /v1/chat/completions."""

    messages: list[_Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: list[Literal["text", "audio"]] | None = None
    audio: _Audio | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None  # this and the next are variables for the template
    verbosity: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None  # vLLM's clients turn it off along with setting the field above

    def requests(self, service: Service) -> list[Request]:
        if self.add_generation_prompt == bool(self.continue_final_message):
            message = "add_generation_prompt is always the opposite of continue_final_message. Remove it."
            raise ApiError(400, message, "add_generation_prompt")
        has_grammar = self.regex is not None or self._json_schema() is not None
        if self.tool_choice != "none" and (has_grammar or self.tool_choice not in (None, "auto")):
            _check_grammar("tools", self.tools)
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs set to true.", "top_logprobs")
        if not service.speech_model.speech and (self.audio or "audio" in (self.modalities or ())):
            raise ApiError(400, "this server answers in text alone. Start it with +runner=omni.", "modalities")
        recordings: list[bytes] = []
        messages = [message.to_dict(recordings) for message in self.messages]
        prompt: dict[str, Any] = {name: getattr(self, name) for name in CHAT_FIELDS}
        prompt |= {"messages": messages, "audio": recordings or None}
        variables = self._hints() | (self.chat_template_kwargs or {})
        prompt["chat_template_kwargs"] = variables or None
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        talker = None
        if self.speaks(service):
            audio = self.audio or _Audio()
            talker = given_fields(to_request(audio, service, None, audio.audio_format(service)))
        return self._requests([prompt], service, talker, max_tokens=limit, logprobs=logprobs)

    def speaks(self, service: Service) -> bool:
        """Whether the answer is spoken. A server that can speak does so unless `modalities` leaves audio out."""
        return service.speech_model.speech is not None and "audio" in (self.modalities or ["audio"])

    def audio_encoder(self, service: Service) -> ChunkEncoder | None:
        if not self.speaks(service):
            return None
        audio = self.audio or _Audio()
        return new_encoder(audio, service, audio.audio_format(service), streams=self.stream)

    def warnings(self, service: Service) -> list[str]:
        """Says which fields have no effect. Ordinary clients send these unasked, so they are not refused."""
        warnings = field_warnings(self.audio) if self.audio and self.speaks(service) else []
        template = service.model.vocabulary.render_chat if service.model.vocabulary else None
        for name in self._hints():
            if not (template and template.names(name)):
                warnings.append(f"{name} was ignored, because this model's chat template does not read it.")
        return warnings

    def _hints(self) -> dict[str, str]:
        hints = {"reasoning_effort": self.reasoning_effort, "verbosity": self.verbosity}
        return {name: hint for name, hint in hints.items() if hint}


class CompletionFields(TextFields, kw_only=True):
    """The body of POST /v1/completions."""

    prompt: RawPrompts
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: Literal[1] = 1

    def requests(self, service: Service) -> list[Request]:
        prompts = raw_prompts(self.prompt, "prompt")
        scored = self.prompt_logprobs
        if self.echo and self.logprobs is not None:
            if scored not in (None, self.logprobs):
                raise ApiError(400, "with echo, logprobs covers the prompt too. Remove prompt_logprobs.", "echo")
            scored = self.logprobs
        limit = self.max_tokens
        if limit is None and service.defaults.max_tokens is None:
            limit = 16  # OpenAI's default
        return self._requests(prompts, service, None, max_tokens=limit, logprobs=self.logprobs, prompt_logprobs=scored)
