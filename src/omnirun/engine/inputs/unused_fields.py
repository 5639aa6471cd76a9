"""Refuses a field that would have no effect, so that no caller takes a result for what was asked."""

from collections.abc import Collection, Iterator

import attrs

from omnirun.errors import RequestError, UnusableFieldError
from omnirun.models.api import Model
from omnirun.request.request import CHAT_FIELDS, CLONING_FIELDS, VOICE_FIELDS, Request, given_fields

_TEXT_FIELDS = "markup", "lexicon", "paragraph_pause_s", "split", "subtitles"
_PROMPT_SETTINGS = "voice", "language", "instructions", *CLONING_FIELDS
_TEMPLATE_FIELDS = "chat_template_kwargs", "continue_final_message"
_TOKEN_FIELDS = (
    *("top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty", "mtp"),
    *("logit_bias", "allowed_token_ids", "bad_words", "stop_token_ids", "logprobs"),
)
_NEUTRAL = {"tool_choice": ("none",), "markup": ("plain",), "split": ("auto", "none")}
_CANNOT_HONOUR = "this model cannot honour {name}. Remove it, or use another model."
_CANNOT_CLONE = (
    "this model cannot clone a voice. Remove {name}, or use a checkpoint that has an encoder for recordings, such as "
    "CSM or Qwen3-TTS Base."
)
_NO_TOKENS = "this model does not choose among tokens, so it cannot honour {name}. Remove it, and use temperature."
_CANNOT_FOLLOW = (
    "this model cannot honour {name}. Remove {name} or leave it empty to get the voice's usual style, or use a "
    "Qwen3-TTS 1.7B CustomVoice or VoiceDesign checkpoint."
)


def unusable_fields(model: Model) -> frozenset[str]:
    """The fields that mean nothing to this model."""
    names = set(model.prompter.ignored_fields)
    if model.speech:
        names.update(CHAT_FIELDS)
        if model.speech.conditioner is None:
            names.update(CLONING_FIELDS)
        if model.speech.is_continuous:
            names.update(_TOKEN_FIELDS)
    return frozenset(names)


def refuse_unusable(request: Request, names: Collection[str]) -> None:
    """`request` has been validated, and `names` are the fields that its model cannot use."""
    asked = _asked(request, names)
    if cloning := [name for name in asked if name in CLONING_FIELDS]:
        raise UnusableFieldError(cloning[0], _CANNOT_CLONE)
    if asked and asked[0] in _TOKEN_FIELDS:
        raise UnusableFieldError(asked[0], _NO_TOKENS)
    if asked:
        raise UnusableFieldError(asked[0], _CANNOT_FOLLOW if asked[0] == "instructions" else _CANNOT_HONOUR)


def refuse_pointless(own: Request, fields: Request, model: Model) -> None:
    """Refuses those of a request's `own` fields that its prompt leaves no use for. `fields` include the defaults.

    An engine's defaults serve requests with other prompts too. So of those, only `tools` are refused.
    """
    for _, reason in _pointless(own, fields, model):
        raise RequestError(reason)


def without_unused(request: Request, model: Model, unusable: Collection[str]) -> Request:
    """A request that has all its defaults, without the fields that either function above would refuse."""
    request = attrs.evolve(request, **dict.fromkeys(unusable))
    pointless = [name for name, _ in _pointless(request, request, model)]
    return attrs.evolve(request, **dict.fromkeys(pointless))


def _pointless(own: Request, fields: Request, model: Model) -> Iterator[tuple[str, str]]:
    """Each such field's name, and the reason."""
    template = model.vocabulary.render_chat if model.vocabulary else None
    unread: list[str] = []
    prompt = "token_ids" if fields.token_ids is not None else "prompt_embeds"
    is_text = fields.token_ids is None and fields.prompt_embeds is None
    if model.speech and not is_text:
        unread += _TEXT_FIELDS
        if prompt == "prompt_embeds":
            unread += _PROMPT_SETTINGS
            if own.text_layout != "whole":  # Embeddings are read whole.
                unread.append("text_layout")
    elif not is_text:
        unread += _TEMPLATE_FIELDS
    elif fields.messages is not None:
        prompt = "messages"
        unread.append("raw")
    elif fields.raw or template is None:
        prompt = "a text that gets no chat template"
        unread += _TEMPLATE_FIELDS
    for name in _asked(own, unread):
        yield name, f"{name} has no effect on {prompt}. Remove it."
    if fields.tools and fields.tool_choice in (None, "auto"):
        if template is None:
            yield "tools", "this model has no chat template. Remove tools, or set tool_choice to force a call."
        else:
            try:
                template.refuse_unforced_calls()
            except RequestError as error:
                yield "tools", str(error)
    if own.text_file_encoding and fields.text_file is None:
        yield "text_file_encoding", "text_file_encoding is that of a text_file, and there is none. Remove it."
    if own.logprobs_mode == "processed" and fields.logprobs is None:
        yield "logprobs_mode", "logprobs_mode says which logprobs to report, and none are. Set logprobs, or remove it."
    if own.clone and given_fields(fields).keys().isdisjoint(VOICE_FIELDS):
        yield "clone", "clone says how to clone a voice, and there is none. Give ref_audio, or remove clone."


def _asked(request: Request, names: Collection[str]) -> list[str]:
    """Those of these fields whose values ask for something."""
    asked = []
    for name, value in given_fields(request).items():
        is_empty = value is False or (isinstance(value, str | list | dict) and not value)
        if name in names and not is_empty and not (isinstance(value, str) and value in _NEUTRAL.get(name, ())):
            asked.append(name)
    return asked
