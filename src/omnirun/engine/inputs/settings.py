"""A request's sampling and audio fields, checked against the model."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from omnirun.errors import RequestError
from omnirun.models.api import Model
from omnirun.models.text.bad_words import BadStrings
from omnirun.request.prepared import MAX_BAD_PHRASES, MAX_PHRASE_TOKENS, AudioParams, DrawSettings, SamplingParams
from omnirun.request.request import Request, given_fields
from omnirun.request.tools import ToolUse, tool_use


def audio_params(request: Request, model: Model) -> AudioParams | None:
    if model.speech is None:
        return None
    codec_rate = model.speech.codec.sample_rate
    params = AudioParams(
        speed=request.speed or 1.0,
        sample_rate=request.sample_rate or codec_rate,
        trim_silence=bool(request.trim_silence),
    )
    if params.speed != 1 or params.sample_rate != codec_rate:
        import av  # noqa: F401  # the filters need it, and its first import would stall a step
    return params


def sampling_params(request: Request, model: Model) -> SamplingParams:
    vocab = model.vocab_size
    stop = () if model.speech else request.stop or ()
    words = _bad_words(request, model)
    for name, token_ids in {
        "stop_token_ids": request.stop_token_ids,
        "allowed_token_ids": request.allowed_token_ids,
        "logit_bias": request.logit_bias,
        "bad_words": [token_id for word in words for token_id in word],
    }.items():
        _check_ids(name, token_ids or (), vocab)
    for name, count in {"logprobs": request.logprobs, "prompt_logprobs": request.prompt_logprobs}.items():
        if (count or 0) > vocab:
            raise RequestError(f"{name} is more than the vocabulary holds. Ask for at most {vocab}.")
    if request.prompt_logprobs is not None and model.speech:
        raise RequestError("prompt_logprobs needs a text model: a talker does not predict its prompt. Remove it.")
    if stop and model.vocabulary is None:
        raise RequestError("stop needs a tokenizer, and this checkpoint has none. Use stop_token_ids.")

    tools = None if model.speech else _tools(request, model)
    banned = {word[0] for word in words if len(word) == 1}
    strings = [form for word in request.bad_words or () if isinstance(word, str) for form in _forms(word)]
    bad_strings = BadStrings(strings, model.token_table) if strings else None
    if bad_strings:
        banned.update(bad_strings.whole_tokens)
    if request.ignore_eos and model.speech:  # a talker's EOS is not audio, so it cannot be passed over
        banned |= model.eos_token_ids
    asked_stop_ids = frozenset(request.stop_token_ids or ())
    return SamplingParams(
        draw=_draw_settings(given_fields(request)),
        mtp=_draw_settings(request.mtp or {}),
        seed=request.seed or 0,
        min_p=request.min_p or 0.0,
        repetition_penalty=request.repetition_penalty or 1.0,
        frequency_penalty=request.frequency_penalty or 0.0,
        presence_penalty=request.presence_penalty or 0.0,
        min_tokens=request.min_tokens or 0,
        logprobs=vocab if request.logprobs == -1 else request.logprobs,
        prompt_logprobs=vocab if request.prompt_logprobs == -1 else request.prompt_logprobs,
        processed_logprobs=request.logprobs is not None and request.logprobs_mode == "processed",
        stop_token_ids=asked_stop_ids if request.ignore_eos else asked_stop_ids | model.eos_token_ids,
        asked_stop_ids=asked_stop_ids,
        stop_codes=model.speech.stop_codes if model.speech and not request.ignore_eos else (),
        stop=(stop,) if isinstance(stop, str) else tuple(stop),
        logit_bias={**(request.logit_bias or {}), **dict.fromkeys(banned, -math.inf)},
        allowed_token_ids=request.allowed_token_ids,
        bad_phrases=[word for word in words if len(word) > 1],
        grammar=None if model.speech else _grammar(request, model, tools),
        tools=tools,
        bad_strings=bad_strings,
    )


def _check_ids(name: str, token_ids: Iterable[int], vocab: int) -> None:
    if max(token_ids, default=0) >= vocab:
        raise RequestError(f"{name} holds an id beyond the vocabulary. Use ids below {vocab}.")


def _draw_settings(values: Mapping[str, Any]) -> DrawSettings:
    return DrawSettings(
        temperature=values.get("temperature", 1.0), top_k=values.get("top_k", 0), top_p=values.get("top_p", 1.0)
    )


def _forms(word: str) -> tuple[str, ...]:
    """A word given as text is banned with and without a space before it."""
    bare = word.lstrip(" ")
    return (bare, f" {bare}") if bare else (word,)


def _bad_words(request: Request, model: Model) -> list[list[int]]:
    """The sequences that the sampler bans. A string is here in its usual tokens, and `BadStrings` bans the others."""
    words: list[list[int]] = []
    for word in request.bad_words or ():
        if not isinstance(word, str):
            words.append(word)
        elif model.vocabulary is None:
            raise RequestError("this model cannot spell bad_words from text. Give each as a list of token ids.")
        else:
            words += filter(None, map(model.vocabulary.encode_plain, _forms(word)))
    words = [list(word) for word in dict.fromkeys(map(tuple, words))]
    if sum(len(word) > 1 for word in words) > MAX_BAD_PHRASES or max(map(len, words), default=0) > MAX_PHRASE_TOKENS:
        raise RequestError(
            f"bad_words may hold {MAX_BAD_PHRASES} spellings of 2 to {MAX_PHRASE_TOKENS} tokens, and any number of "
            "single tokens. Remove or shorten some."
        )
    return words


def _tools(request: Request, model: Model) -> ToolUse | None:
    if request.tools is None and request.tool_choice is None:
        return None
    template = model.vocabulary.render_chat if model.vocabulary else None
    return tool_use(request, template.call_format if template else None)


def _grammar(request: Request, model: Model, tools: ToolUse | None) -> str | None:
    if request.json_schema is None and request.regex is None and not (tools and tools.required):
        return None
    if request.json_schema is not None and request.regex is not None:
        raise RequestError("json_schema and regex each give a grammar. Keep one.")
    if model.vocabulary is None:
        raise RequestError("a grammar needs a tokenizer, and this checkpoint has none. Add its tokenizer files.")
    return model.vocabulary.grammars.compile(request.json_schema, request.regex, tools)
