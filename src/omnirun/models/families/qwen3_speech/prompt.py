"""Turns a request into a talker's prompt: a track of codec ids beside a track of text ids."""

import re
import sys

import numpy as np

from omnirun.checking import unknown
from omnirun.errors import RequestError
from omnirun.models.api import Conversation, PromptFeed
from omnirun.models.families.qwen3_speech.spec import Limits, TTSSpec
from omnirun.models.families.qwen3_speech.tokenizer import SpeechTokenizer
from omnirun.models.families.qwen3_speech.tts.cloner import Conditioning
from omnirun.request.prepared import ABSENT, Prompt
from omnirun.request.request import CLONING_FIELDS, Request

# A talker sometimes never ends. These cap its frames far above any real speaking rate.
_MIN_FRAME_CAP, _FRAMES_PER_TOKEN = 192, 12
_NOTICEABLY_SILENT = 0.05  # of a text's characters
_LEADING_BREAKS = re.compile(r"\A\s*[\r\n]")  # in the makers' template they would merge with the one that ends the role


class TalkerPrompter:
    def __init__(
        self, spec: TTSSpec, limits: Limits, tokenizer: SpeechTokenizer, max_frames: int, role: list[int] | None = None
    ) -> None:
        """`role` opens the assistant's turn, where the tokenizer may be missing."""
        talker = spec.talker_config
        self._spec, self._limits, self._tokenizer, self._max_frames = spec, limits, tokenizer, max_frames
        self._voices = {name.lower(): token_id for name, token_id in (talker.spk_id or {}).items()}
        self._languages = {name.lower(): token_id for name, token_id in talker.codec_language_id.items()}
        self._dialects = {name.lower(): d for name, d in (talker.spk_is_dialect or {}).items() if isinstance(d, str)}
        self._role = (role or []) + tokenizer.template("\n" if role else "<|im_start|>assistant\n")
        ignored = {"raw", "stop", "json_schema", "regex", "talker"}
        if spec.tts_model_type != "base":
            ignored.update(CLONING_FIELDS)
        if spec.tts_model_type == "voice_design":
            ignored.add("voice")
        elif spec.tts_model_size in ("0b6", "omni") or spec.tts_model_type == "base":
            ignored.add("instructions")
        self.ignored_fields = frozenset(ignored)

    def __call__(self, request: Request) -> Prompt:
        body = self._given_ids(request) or self._tokenizer.text(_LEADING_BREAKS.sub("", request.text or ""))
        return self._layout(request, body, ended=True, warning=self._warning(request.text or ""))

    def default_max_tokens(self, length: int) -> int:
        return min(max(_MIN_FRAME_CAP, _FRAMES_PER_TOKEN * length), self._max_frames)

    def open(self, conversation: Conversation | None = None) -> PromptFeed:
        """Each call gives the whole prompt so far, without the text that could still merge into another token."""
        tokenize, body, text, read = self._tokenizer.stream(), [], "", 0

        def feed(request: Request, *, started: bool, last: bool) -> Prompt | None:
            nonlocal tokenize, text, read
            token_ids, text = self._given_ids(request), text + (request.text or "")
            if text.strip():
                body.extend(tokenize(text[read:] if read else _LEADING_BREAKS.sub("", text), last or bool(token_ids)))
                read = len(text)
            if token_ids:
                body.extend(token_ids)
                tokenize = self._tokenizer.stream()
            warning = self._warning(text) if last else None
            prompt = self._layout(request, body, last, warning, conversation) if body else None
            return prompt if prompt and prompt.readable >= prompt.length else None  # a reference's frames need text

        return feed

    def _layout(
        self,
        request: Request,
        body: list[int],
        ended: bool,
        warning: str | None,
        conversation: Conversation | None = None,
    ) -> Prompt:
        spec, talker = self._spec, self._spec.talker_config
        if self._limits.only_layout not in (None, request.text_layout):
            raise RequestError(f"this voice knows only text_layout={self._limits.only_layout}. Set that.")
        cloned = request.ref_audio if isinstance(request.ref_audio, Conditioning) else None
        language, speaker = self._tags(request)
        opening, features = conversation or Conversation(self._instructions(request) + self._role, ())
        rows = [(ABSENT, token_id) for token_id in opening]
        rows += [(tag, spec.tts_pad_token_id) for tag in language + speaker]
        embeds = ((len(rows), cloned.speaker),) if cloned else ()
        rows += [(ABSENT, ABSENT)] * len(embeds) + [(talker.codec_pad_id, spec.tts_bos_token_id)]

        text, frames = [*body, spec.tts_eos_token_id] if ended else body, np.empty((0, talker.num_code_groups))
        if cloned and cloned.codes is not None:
            text, frames = self._tokenizer.text((request.ref_text or "").strip()) + text, cloned.codes.numpy()
        if request.text_layout == "whole":
            rows += [(talker.codec_pad_id, token_id) for token_id in text]
            text = []
        first, length = len(rows), len(rows) + 1 + len(frames)
        readable = sys.maxsize if ended else first + len(text)

        table = np.full((max(length, first + len(text)), talker.num_code_groups + 1), ABSENT, dtype=np.int32)
        table[:first, [0, -1]] = rows
        table[first, 0], table[first + 1 : length, :-1] = talker.codec_bos_id, frames
        table[first:length, -1] = spec.tts_pad_token_id
        table[first : first + len(text), -1] = text
        return Prompt(
            rows=table,
            length=length,
            max_tokens=self.default_max_tokens(len(body)),
            embeds=embeds,
            embeds_origin=cloned.origin if cloned else b"",
            features=features,
            primed=len(frames),
            voiced=bool(speaker or cloned),
            readable=readable,
            warning=warning,
        )

    def _given_ids(self, request: Request) -> list[int]:
        if request.messages is not None:
            raise RequestError("a speech model cannot read messages. Give text.")
        if max(token_ids := request.token_ids or [], default=0) >= (size := self._spec.talker_config.text_vocab_size):
            raise RequestError(f"token_ids holds an id beyond the text vocabulary. Use ids below {size}.")
        return token_ids

    def _warning(self, text: str) -> str | None:
        silent = len(re.findall(self._limits.silent_characters, text)) if self._limits.silent_characters else 0
        if silent <= _NOTICEABLY_SILENT * len(text):
            return None
        return (
            f"this voice will skip {silent} of a text's {len(text)} characters: it reads only English letters and "
            "punctuation. Spell out numbers and symbols."
        )

    def _instructions(self, request: Request) -> list[int]:
        if not request.instructions or "instructions" in self.ignored_fields:
            return []
        opening, closing = map(self._tokenizer.template, ("<|im_start|>", "<|im_end|>\n"))
        return opening + self._tokenizer.text(f"user\n{request.instructions}") + closing

    def _tags(self, request: Request) -> tuple[list[int], list[int]]:
        """The codec ids that choose the language, and the one that chooses a speaker of the checkpoint's own."""
        talker = self._spec.talker_config
        language = (request.language or "auto").lower()
        offered = ["auto", *(name for name in self._languages if "dialect" not in name)]
        if language not in offered:
            raise RequestError(unknown("language", language, offered))
        speaker = []
        if self._spec.tts_model_type == "custom_voice":
            voice = (request.voice or next(iter(self._voices), "")).lower()
            if voice not in self._voices:
                raise RequestError(f"unknown voice {voice!r}. This checkpoint has: {', '.join(self._voices)}.")
            speaker = [self._voices[voice]]
            if language in ("auto", "chinese"):
                language = self._dialects.get(voice, language)
        if language == "auto":
            return [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id], speaker
        tag = self._languages[language]
        return [talker.codec_think_id, talker.codec_think_bos_id, tag, talker.codec_think_eos_id], speaker
