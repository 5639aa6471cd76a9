"""Turns a request into a talker's prompt: a track of codec ids beside a track of text ids."""

import re

import numpy as np

from omnirun.checking import unknown
from omnirun.errors import RequestError
from omnirun.models.qwen3_tts.spec import Limits, TTSSpec
from omnirun.models.qwen3_tts.tokenizer import SpeechTokenizer
from omnirun.request.prepared import Prompt
from omnirun.request.request import Request

ABSENT = -1
# A talker sometimes never ends. These cap its frames far above any real speaking rate.
_MIN_FRAME_CAP, _FRAMES_PER_TOKEN = 192, 12
_NOTICEABLY_SILENT = 0.05  # of a text's characters


class TalkerPrompter:
    def __init__(self, spec: TTSSpec, limits: Limits, tokenizer: SpeechTokenizer, max_frames: int) -> None:
        talker = spec.talker_config
        self._spec, self._limits, self._tokenizer, self._max_frames = spec, limits, tokenizer, max_frames
        self._voices = {name.lower(): token_id for name, token_id in (talker.spk_id or {}).items()}
        self._languages = {name.lower(): token_id for name, token_id in talker.codec_language_id.items()}
        self._dialects = {name.lower(): d for name, d in (talker.spk_is_dialect or {}).items() if isinstance(d, str)}
        self._role = tokenizer.template("<|im_start|>assistant\n")
        self._turn = tokenizer.template("<|im_start|>"), tokenizer.template("<|im_end|>\n")
        ignored = {"raw"}
        if spec.tts_model_type == "voice_design":
            ignored.add("voice")
        elif spec.tts_model_size == "0b6":
            ignored.add("instructions")
        self.ignored_fields = frozenset(ignored)

    def __call__(self, request: Request) -> Prompt:
        spec, talker = self._spec, self._spec.talker_config
        if spec.tts_model_type == "base":
            raise RequestError(
                "a Base checkpoint speaks only by cloning a voice, which omnirun does not do. "
                "Use a CustomVoice or VoiceDesign checkpoint."
            )
        if self._limits.only_layout not in (None, request.text_layout):
            raise RequestError(f"this voice knows only text_layout={self._limits.only_layout}. Set that.")
        body = self._body(request)
        text = [*body, spec.tts_eos_token_id]
        rows = [(ABSENT, token_id) for token_id in self._instructions(request) + self._role]
        rows += [(tag, spec.tts_pad_token_id) for tag in self._tags(request)]
        rows.append((talker.codec_pad_id, spec.tts_bos_token_id))
        if request.text_layout == "whole":
            rows += [(talker.codec_pad_id, token_id) for token_id in text]
            text = [spec.tts_pad_token_id]
        rows.append((talker.codec_bos_id, text[0]))
        length = len(rows)
        rows += [(ABSENT, token_id) for token_id in text[1:]]

        table = np.full((len(rows), talker.num_code_groups + 1), ABSENT, dtype=np.int32)
        table[:, [0, -1]] = rows
        cap = min(max(_MIN_FRAME_CAP, _FRAMES_PER_TOKEN * len(body)), self._max_frames)
        return Prompt(rows=table, length=length, max_tokens=cap, warning=self._warning(request.text or ""))

    def _body(self, request: Request) -> list[int]:
        if request.token_ids:
            if max(request.token_ids) >= (size := self._spec.talker_config.text_vocab_size):
                raise RequestError(f"token_ids holds an id beyond the text vocabulary. Use ids below {size}.")
            return request.token_ids
        if request.text is None:
            raise RequestError("a speech model cannot read messages. Give text.")
        # In the makers' template a leading line break would merge with the one that ends the role.
        return self._tokenizer.text(re.sub(r"\A\s*[\r\n]", "", request.text))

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
        opening, closing = self._turn
        return opening + self._tokenizer.text(f"user\n{request.instructions}") + closing

    def _tags(self, request: Request) -> list[int]:
        """The codec ids that choose the language and the speaker."""
        talker = self._spec.talker_config
        language = (request.language or "auto").lower()
        offered = ["auto", *(name for name in self._languages if "dialect" not in name)]
        if language not in offered:
            raise RequestError(unknown("language", language, offered))
        speaker = []
        if "voice" not in self.ignored_fields:
            voice = (request.voice or next(iter(self._voices), "")).lower()
            if voice not in self._voices:
                raise RequestError(f"unknown voice {voice!r}. This checkpoint has: {', '.join(self._voices)}.")
            speaker = [self._voices[voice]]
            if language in ("auto", "chinese"):
                language = self._dialects.get(voice, language)
        if language == "auto":
            return [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id, *speaker]
        tag = self._languages[language]
        return [talker.codec_think_id, talker.codec_think_bos_id, tag, talker.codec_think_eos_id, *speaker]
