"""A request as the user writes it."""

import ast
import inspect
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import attrs
from msgspec import Meta

from omnirun.errors import RequestError
from omnirun.system.checking import Count, Fraction, unknown

Temperature = Annotated[float, Meta(ge=0, le=1e6)]
TopK = Annotated[int, Meta(ge=-1)]  # 0 and -1 keep every token
ExportPositions = Literal["all", "prompt", "output", "last", "mean"]
TextLayout = Literal["whole", "incremental"]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(min_length=1, max_length=1000)]
SomeTokens = Annotated[list[Count], Meta(min_length=1)]
Name = Annotated[str, Meta(max_length=1000)]
Markup = Literal["plain", "markdown", "tags"]
Lexicon = dict[Annotated[str, Meta(min_length=1, max_length=100)], Annotated[str, Meta(max_length=200)]]
PauseSeconds = Annotated[float, Meta(ge=0, le=10)]
Speed = Annotated[float, Meta(ge=0.25, le=4)]
SampleRate = Literal[8000, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000]

PROMPT_FIELDS = ("text", "text_file", "messages", "token_ids", "prompt_embeds")
CLONING_FIELDS = ("ref_audio", "ref_text", "clone", "speaker_embedding")
VOICE_FIELDS = ("voice", "ref_audio", "speaker_embedding")
TALKER_FIELDS = (
    *("mtp", "voice", "language", "instructions", "text_layout", "split", "audio_format", *CLONING_FIELDS),
    *("markup", "lexicon", "paragraph_pause_s", "speed", "sample_rate", "trim_silence", "subtitles"),
)
CHAT_FIELDS = ("chat_template_kwargs", "continue_final_message", "tools", "tool_choice", "parallel_tool_calls")
_FILE_FIELDS = ("text_file", "ref_audio", "audio")
# These fields hold a user's content, so `repr` shows only their size.
_PRIVATE_FIELDS = (
    *PROMPT_FIELDS,
    *("instructions", "stop", "stop_token_ids", "logit_bias", "allowed_token_ids", "bad_words"),
    *("json_schema", "regex", "ref_audio", "ref_text", "speaker_embedding", "additional_information"),
    *("audio", "talker", "steer", "tools", "tool_choice", "chat_template_kwargs", "lexicon"),
)
MTP_FIELDS = {"temperature": Temperature, "top_k": TopK, "top_p": Fraction}


@attrs.frozen(kw_only=True, repr=False)
class Request:
    """A prompt and its settings, like vLLM's prompt and `SamplingParams` in one object. See docs/requests.md.

    A field left at None takes the engine's `request.*` default, then the checkpoint's. Values are checked when the
    request is submitted, so that a bad one becomes an `error` result and its neighbours still run.
    """

    id: str | None = None
    """The request's name in its result. By default it is its position in the call, from 0."""
    priority: Annotated[int, Meta(gt=-(2**31), lt=2**31)] | None = None
    """0 by default. A lower number runs first, and may preempt a higher one, but cannot starve it."""

    text: str | None = None
    """What a talker speaks, or a text model's prompt. A chat template makes it a user's turn. A talker never parses
    special tokens in it."""
    text_file: str | os.PathLike[str] | None = None
    """The path of a file that holds the text, as plain text or Markdown."""
    text_file_encoding: Name | None = None
    """The encoding of a `text_file` that is not UTF-8 and has no byte order mark, such as `windows-1252`."""
    messages: list[dict[str, Any]] | None = None
    """A chat, as `[{"role": ..., "content": ...}]`."""
    token_ids: list[Count] | None = None
    """The tokenized prompt. For a talker, it is the tokenized text to speak."""
    prompt_embeds: Any = None
    """The backbone's whole input, as a tensor or nested lists of [length, hidden size]."""
    audio: Any = None
    """One recording or a list, for a model that listens, in any form that `ref_audio` takes. Each may last from 0.05 s
    to 15 minutes."""
    raw: bool | None = None
    """True takes `text` as it stands, without the chat template."""

    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the chat template, such as `{"enable_thinking": false}`. They are merged with the engine's, and
    cannot replace `messages`, `tools` or `add_generation_prompt`."""
    continue_final_message: bool | None = None
    """True continues the last message instead of answering it. The result holds only the continuation."""
    tools: list[dict[str, Any]] | None = None
    """The functions that the model may call, in OpenAI's format."""
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    """`auto` is the default, `none` hides the tools, and `required` forces a call. To force one function, give
    `{"type": "function", "function": {"name": ...}}`."""
    parallel_tool_calls: bool | None = None
    """False ends the answer after its first call."""

    max_tokens: Count | None = None
    """The most tokens to generate, or a talker's steps. 0 only prefills the prompt.

    A talker's step makes one frame of 80 ms, except that Orpheus takes seven steps for a frame.

    By default a talker gets 12 frames for each token of its text, and at least 192. A chat may run until it reaches
    `model.max_len`, fills the KV cache, or has returned 4 million `logprobs`. A raw prompt gets 512 tokens, and so does
    each turn of an open request, and an answer that is spoken as one utterance.
    """
    min_tokens: Count | None = None
    """How many tokens to generate before a stop counts."""
    stop: StopString | Annotated[list[StopString], Meta(max_length=256)] | None = None
    """The text ends before the first match of any of these. A match is never streamed."""
    stop_token_ids: list[Count] | None = None
    """Tokens that end the output, in addition to the model's EOS."""
    ignore_eos: bool | None = None
    """True generates past the model's EOS."""

    temperature: Temperature | None = None
    """0 is greedy, and higher is more varied."""
    top_k: TopK | None = None
    """Only this many of the likeliest tokens can be drawn. 0 or -1 keeps all."""
    top_p: Fraction | None = None
    """Only the likeliest tokens can be drawn, as many as it takes to reach this probability."""
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    """A token can be drawn only if it has at least this share of the best token's probability."""
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    """Fixes the sampling noise, whatever else is in the batch. By default it is random."""
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    """Above 1, it weakens the tokens of the prompt and the output, as in transformers. A talker's prompt is exempt."""
    frequency_penalty: Penalty | None = None
    """Subtracted from a token's logit for each time that it is in the output."""
    presence_penalty: Penalty | None = None
    """Subtracted once from the logit of a token that is in the output."""
    logit_bias: dict[Count, Annotated[float, Meta(ge=-1e30, le=1e30)]] | None = None
    """Amounts to add to the logits, by token id."""
    allowed_token_ids: SomeTokens | None = None
    """Every other token is banned, including EOS."""
    bad_words: list[Annotated[str, Meta(min_length=1, max_length=1000)] | SomeTokens] | None = None
    """Strings, or lists of ids, that the output must not hold.

    A string is banned with and without a leading space, however the model cuts it into tokens. It is matched exactly,
    so `ass` bans neither `Ass` nor the token `class`. In the strings' usual tokenization, a request may ban 512
    sequences of 2 to 16 tokens. Single tokens do not count towards that limit.
    """
    logprobs: Annotated[int, Meta(ge=-1)] | None = None
    """Reports the logprob of each output token, and of this many of the likeliest. -1 is the whole vocabulary. This
    number times `max_tokens` may be at most 4 million."""
    logprobs_mode: Literal["raw", "processed"] | None = None
    """`raw`, the default, reports the model's distribution after any grammar. `processed` reports the one that is drawn
    from, without the tokens that could not be drawn, and needs omnirun's own sampler."""
    prompt_logprobs: Annotated[int, Meta(ge=-1)] | None = None
    """As `logprobs`, for each token of the prompt, and always raw. This number times the prompt's length may be at most
    4 million. The prompt then cannot use the prefix cache. Talkers and open requests refuse it."""
    json_schema: dict[str, Any] | str | None = None
    """The output must be JSON that matches this schema."""
    regex: str | None = None
    """The output must match this regular expression."""
    mtp: dict[str, Any] | None = None
    """The `temperature`, `top_k` and `top_p` of a talker's codebooks after the first. A greedy request is greedy in
    those too, unless this sets a temperature."""
    talker: dict[str, Any] | None = None
    """Under `+runner=omni`, the talker's own sampling and length fields, `steer` and `export`. Those at the top level
    are the thinker's."""

    voice: Name | None = None
    """One of `engine.voices()`, in any case. By default it is the checkpoint's first."""
    language: Name | None = None
    """The language to speak, as a name such as `english` or a tag such as `en-US`. The default is `auto`."""
    instructions: str | None = None
    """A speaking style for Qwen3-TTS 1.7B CustomVoice, or the voice's description for VoiceDesign."""
    text_layout: TextLayout | None = None
    """Whether Qwen3-TTS reads its whole text before it speaks, which is its `non_streaming_mode`, or as it speaks."""
    split: Literal["auto", "sentence", "none"] | None = None
    """How a text is cut into segments. `auto`, the default, cuts one of over 600 characters into whole sentences of up
    to 300 together."""
    markup: Markup | None = None
    """How the text is written. `tags` reads `[pause:1.5s]` and `[voice:NAME]`. The default is `markdown` for a `.md`
    file, and otherwise `plain`."""
    lexicon: Lexicon | None = None
    """Respellings of whole words or phrases, such as `{"nginx": "engine x"}`, which are added to the engine's. The
    longest entry wins. One in lower case matches in any case, and one with a capital only as written."""
    paragraph_pause_s: PauseSeconds | None = None
    """The silence before each paragraph. With it, each paragraph is spoken separately, even under `split=none`. The
    default is 0.6 s / `speed` in a long text, and none elsewhere. A scene break lasts three pauses."""
    speed: Speed | None = None
    """Above 1 is faster. FFmpeg's `atempo` keeps the pitch."""
    sample_rate: SampleRate | None = None
    """The audio's rate in Hz. By default it is the codec's. Opus does not take 22050, 32000 or 44100."""
    trim_silence: bool | None = None
    """True cuts the silence at both ends of each segment, to 50 ms from the nearest sample above -40 dBFS."""
    audio_format: Literal["wav", "flac", "mp3", "opus"] | None = None
    """The format of the audio file in a result folder, and a server's default format."""
    subtitles: Literal["srt", "vtt"] | None = None
    """Makes each sentence a segment, unless `split` is `none`. A job writes their times beside the audio."""

    ref_audio: Any = None
    """A recording of the voice to clone, of 0.25 to 60 s: a path, a file's bytes, or `(samples, sample_rate)`."""
    ref_text: str | None = None
    """What that recording says."""
    clone: Literal["embedding", "in_context"] | None = None
    """`in_context` continues the recording, and is the default if there is a `ref_text`, which it needs. `embedding`
    gives the talker only a speaker embedding."""
    speaker_embedding: Any = None
    """A vector from this checkpoint's speaker encoder, in place of a recording."""

    steer: Any = None
    """A list of edits, each to one site of one layer, as a hook in transformers would make them.

    Each is a mapping with these keys:

    - `layer`: the layer's index, which must be in `runner.steering.layers`.
    - `site`: the layer's `input` (the default), or `attention_out` or `mlp_out`, which its sublayers add.
    - `op`: `add` (the default) adds `scale * vector`, `set` puts that in the value's place, and `project_out` removes
      the vector's direction.
    - `vector`: a tensor or a list, of [hidden size], [1, hidden size], or a row for each listed position.
    - `scale`: 1 by default, and not for `project_out`.
    - `positions`: `all` (the default), `prompt`, `output`, or a list of indices, in which -1 is the prompt's last.
    """
    export: list[Name] | None = None
    """The names of the tensors to return in `result.tensors`.

    In these names, a negative N counts from the end, and `*` in its place means every layer that has the tensor.

    - `hidden` [positions, hidden size]: the last hidden state, after the final norm.
    - `hidden.N` [positions, hidden size]: transformers' `hidden_states[N]`, so `hidden.0` is the embeddings.
    - `attention_out.N`, `mlp_out.N` [positions, hidden size]: what layer N's sublayers add to the residual stream. The
      layer must be in `runner.steering.layers`.
    - `attention.N` [heads, positions, positions]: such a layer's attention weights, in float32.
    - `logits` [positions, vocabulary]: the LM head's output, before any sampling field. Orpheus and Pocket TTS
      have none.
    - `token_ids` [positions]: the input ids. A talker's are codebook zero, or -1 where there is no code.
    - `codes` [steps, codes per step]: a talker's frames, or Orpheus's tokens.
    - `latents` [frames, latent size]: Pocket TTS's continuous frames, in place of `codes`.
    - `waveform` [samples]: a talker's audio in float32, after `speed`, `sample_rate` and `trim_silence`.
    """
    export_positions: ExportPositions | None = None
    """The rows to export, of the prompt and every generated token but the last. The default is `all`. `last` and `mean`
    give one row when the request ends. With `mean`, `logits` are those of the mean hidden state, and `token_ids` lists
    the tokens that were averaged."""
    additional_information: Any = None
    """A mapping of tensors, lists and scalars for your own parts. Nested keys are joined with dots. vLLM-Omni's
    `tensor_data`, `list_data` and `scalar_data` entries are read too."""

    def __new__(cls, /, **fields: Any) -> Self:
        for name in fields:
            if name not in _FIELDS:
                raise RequestError(unknown("request field", name, _FIELDS))
        return object.__new__(cls)

    def __repr__(self) -> str:
        """Shows the length of a user's text and tokens, never their content."""
        shown = []
        for name, value in given_fields(self).items():
            summary = _size(value) if name in _PRIVATE_FIELDS else repr(value)
            shown.append(f"{name}={summary}")
        return f"Request({', '.join(shown)})"


def _field_summaries() -> str:
    """A line for each field, from the docstring below it. Python drops those, so `help` would not show them."""
    module = ast.parse(Path(__file__).read_bytes())
    [cls] = (node for node in module.body if isinstance(node, ast.ClassDef))
    lines = []
    for field, below in itertools.pairwise(cls.body):
        match field, below:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(value=ast.Constant(str(text))):
                summary, _, _ = text.partition("\n\n")
                lines.append(f"{name}: {' '.join(summary.split())}")
    return "\n".join(lines)


Request.__doc__ = f"{inspect.getdoc(Request)}\n\n{_field_summaries()}"
_FIELDS = attrs.fields_dict(Request)


def given_fields(request: Request) -> dict[str, Any]:
    """Returns the request's fields that are not None."""
    fields = {}
    for name in _FIELDS:
        value = getattr(request, name)
        if value is not None:
            fields[name] = value
    return fields


def with_files(fields: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Returns a copy of the fields in which `change` has been applied to every file path that is a string."""

    def changed(value: object) -> object:
        return change(value) if isinstance(value, str) else value

    result = dict(fields)
    for name, value in fields.items():
        if name in _FILE_FIELDS:
            result[name] = [changed(item) for item in value] if isinstance(value, list) else changed(value)
    return result


def with_defaults(request: Request, defaults: Request) -> Request:
    """Fills the request's unset fields from `defaults`. Those that hold settings are merged key by key."""
    mtp = {**(defaults.mtp or {}), **(request.mtp or {})}
    inherited = given_fields(defaults)
    given = given_fields(request)
    # A grammar of either kind replaces the default grammar of both kinds.
    if request.json_schema is not None or request.regex is not None:
        inherited |= {"json_schema": None, "regex": None}
    # A voice of any kind replaces the default voice, together with the transcript of that voice's recording.
    if given.keys() & VOICE_FIELDS:
        inherited |= dict.fromkeys(VOICE_FIELDS)
        if defaults.ref_audio is not None:
            inherited["ref_text"] = None
    if request.chat_template_kwargs and defaults.chat_template_kwargs:
        given["chat_template_kwargs"] = defaults.chat_template_kwargs | request.chat_template_kwargs
    if request.lexicon and defaults.lexicon:
        given["lexicon"] = defaults.lexicon | request.lexicon
    if request.talker and defaults.talker:
        talker = with_defaults(Request(**request.talker), Request(**defaults.talker))
        given["talker"] = given_fields(talker)
    return Request(**{**inherited, **given, "mtp": mtp or None})


def _size(value: Any) -> str:
    try:
        return f"<length {len(value)}>"
    except TypeError:
        return f"<{type(value).__name__}>"
