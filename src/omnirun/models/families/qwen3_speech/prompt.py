"""Turns a request into a talker's prompt: a track of codec ids beside a track of text ids."""

import copy
import re
import sys
import unicodedata

import attrs
import numpy as np
from torch import Tensor

from omnirun.errors import RequestError, SilentTextError
from omnirun.models.api import Conversation, PromptFeed
from omnirun.models.families.qwen3_speech.numbers import spelled_out
from omnirun.models.families.qwen3_speech.spec import Limits, TTSSpec
from omnirun.models.families.qwen3_speech.tokenizer import SpeechTokenizer
from omnirun.models.text.speech_text import frame_cap, refuse_messages
from omnirun.request.languages import language_name
from omnirun.request.prepared import ABSENT, Prompt
from omnirun.request.request import CLONING_FIELDS, Request
from omnirun.system.checking import unknown

_READS_ONLY = "the voice reads only English letters, numbers and punctuation."
_SPOKEN_MARKS = "%&@#§¶‰"  # other punctuation has no sound to miss
_MAX_NAMED = 10  # of the characters that a warning says are skipped
_LEADING_BREAKS = re.compile(r"\A\s*[\r\n]")  # in the makers' template they would merge with the one that ends the role


@attrs.frozen(kw_only=True, eq=False)
class ClonedVoice:
    """What a Base checkpoint's prompt holds of a recording or of a speaker embedding."""

    speaker: Tensor  # [1, width]: the embedding of the prompt's row that says who speaks
    codes: Tensor | None = None  # [frames, codebooks]: the recording, for cloning in context
    text: str = ""  # the recording's words
    digest: bytes = b""  # of the recording, if there is one


class TalkerPrompter:
    """The Prompter of both talkers."""

    def __init__(
        self, spec: TTSSpec, limits: Limits, tokenizer: SpeechTokenizer, max_frames: int, role: list[int] | None = None
    ) -> None:
        """`role` is the ids that open the assistant's turn, for a checkpoint that may have no tokenizer."""
        talker = spec.talker_config
        self._spec = spec
        self._limits = limits
        self._silent = re.compile(limits.silent_characters) if limits.silent_characters else None
        self._tokenizer = tokenizer
        self._max_frames = max_frames
        self._cloned: ClonedVoice | None = None
        self._voices = {name.lower(): token_id for name, token_id in (talker.spk_id or {}).items()}
        self._languages = {name.lower(): token_id for name, token_id in talker.codec_language_id.items()}
        self._dialects = {name.lower(): d for name, d in (talker.spk_is_dialect or {}).items() if isinstance(d, str)}
        self._role = role + tokenizer.template("\n") if role else tokenizer.template("<|im_start|>assistant\n")
        ignored = {"raw", "stop", "json_schema", "regex", "talker"}
        if spec.tts_model_type != "base":
            ignored.update(CLONING_FIELDS)
        if spec.tts_model_type == "voice_design":
            ignored.add("voice")
        elif spec.tts_model_size in ("0b6", "omni") or spec.tts_model_type == "base":
            ignored.add("instructions")
        self.ignored_fields = frozenset(ignored)

    def with_voice(self, cloned: ClonedVoice) -> "TalkerPrompter":
        """A copy of this prompter whose prompts speak in the cloned voice."""
        prompter = copy.copy(self)
        prompter._cloned = cloned
        return prompter

    def __call__(self, request: Request) -> Prompt:
        text = self._readable(request.text or "", last=True)
        body = self._given_ids(request) or self._tokenizer.text(text)
        return self._layout(request, body, ended=True, warning=self._warning(text))

    def default_max_tokens(self, length: int) -> int:
        return min(frame_cap(length), self._max_frames)

    def open(self, conversation: Conversation | None = None) -> PromptFeed:
        """Each call gives the whole prompt so far, without the text that could still merge into another token."""
        tokenize = self._tokenizer.stream()
        body: list[int] = []
        text = ""
        num_tokenized = 0  # the characters of the readable text that `tokenize` has been given

        def feed(request: Request, *, started: bool, last: bool) -> Prompt | None:
            nonlocal tokenize, text, num_tokenized
            token_ids = self._given_ids(request)
            text += request.text or ""
            ends_text = last or bool(token_ids)
            readable = self._readable(text, last=ends_text)
            if readable.strip():
                body.extend(tokenize(readable[num_tokenized:], ends_text))
                num_tokenized = len(readable)
            if token_ids:
                body.extend(token_ids)
                tokenize = self._tokenizer.stream()
            if not body or (not started and not ends_text and self._is_all_silent(readable)):
                return None
            prompt = self._layout(request, body, last, self._warning(readable) if last else None, conversation)
            # Each frame of a reference is read beside a text token, so the prompt may have to wait for more text.
            return prompt if prompt.num_ready_rows >= prompt.length else None

        return feed

    def _layout(
        self,
        request: Request,
        body: list[int],
        ended: bool,
        warning: str | None,
        conversation: Conversation | None = None,
    ) -> Prompt:
        """`body` is the ids of the text to speak, and `ended` says that no more will come."""
        spec = self._spec
        talker = spec.talker_config
        cloned = self._cloned
        if self._limits.only_layout not in (None, request.text_layout):
            raise RequestError(f"this voice knows only text_layout={self._limits.only_layout}. Set that.")

        # The header is a list of (codec id, text id): the role, the language, the speaker, and the start of the text.
        language, speaker = self._tags(request)
        opening, features = conversation or Conversation(self._instructions(request) + self._role, ())
        header = [(ABSENT, token_id) for token_id in opening]
        header += [(tag, spec.tts_pad_token_id) for tag in language + speaker]
        embeds = ((len(header), cloned.speaker),) if cloned else ()
        if cloned:
            header.append((ABSENT, ABSENT))
        header.append((talker.codec_pad_id, spec.tts_bos_token_id))

        text = [*body, spec.tts_eos_token_id] if ended else body
        reference = np.empty((0, talker.num_code_groups))
        if cloned and cloned.codes is not None:
            text = self._tokenizer.text(cloned.text) + text
            reference = cloned.codes.numpy()
        if request.text_layout == "whole":
            header += [(talker.codec_pad_id, token_id) for token_id in text]
            text = []

        # After the header, the codec track has its BOS and the reference, and the text track has the remaining text.
        bos = len(header)
        length = bos + 1 + len(reference)
        rows = np.full((max(length, bos + len(text)), talker.num_code_groups + 1), ABSENT, dtype=np.int32)
        rows[:bos, [0, -1]] = header
        rows[bos, 0] = talker.codec_bos_id
        rows[bos + 1 : length, :-1] = reference
        rows[bos:length, -1] = spec.tts_pad_token_id
        rows[bos : bos + len(text), -1] = text
        return Prompt(
            rows=rows,
            length=length,
            max_tokens=self.default_max_tokens(len(body)),
            embeds=embeds,
            embeds_key=cloned.digest if cloned else b"",
            features=features,
            num_reference_rows=len(reference),
            has_voice=bool(speaker or cloned),
            num_ready_rows=sys.maxsize if ended else bos + len(text),
            warning=warning,
        )

    def _given_ids(self, request: Request) -> list[int]:
        refuse_messages(request)
        token_ids = request.token_ids or []
        size = self._spec.talker_config.text_vocab_size
        if max(token_ids, default=0) >= size:
            raise RequestError(f"token_ids holds an id beyond the text vocabulary. Use ids below {size}.")
        return token_ids

    def _readable(self, text: str, *, last: bool) -> str:
        """The text as the talker is to read it. A longer text's begins with a shorter one's, until the `last`."""
        text = _LEADING_BREAKS.sub("", text)
        return spelled_out(text, last=last) if self._silent and self._silent.match("0") else text

    def _is_all_silent(self, text: str) -> bool:
        """Whether the voice would skip every word. An open request waits for one that it can say."""
        return self._silent is not None and not any(map(str.isalnum, self._silent.sub("", text)))

    def _warning(self, text: str) -> str | None:
        """Says what the voice will skip of a text. Raises SilentTextError if that is every word."""
        if self._silent is None or not text.strip():
            return None
        if self._is_all_silent(text):
            raise SilentTextError(f"the text would be all silence: {_READS_ONLY} Use another model for it.")
        skipped = [
            character
            for character in self._silent.findall(text)
            if unicodedata.category(character)[0] in "LNS" or character in _SPOKEN_MARKS
        ]
        if not skipped:
            return None
        distinct = list(dict.fromkeys(skipped))
        named = " ".join(distinct[:_MAX_NAMED]) + (" ..." if len(distinct) > _MAX_NAMED else "")
        return f"this voice will skip {len(skipped)} of the text's characters ({named}): {_READS_ONLY}"

    def _instructions(self, request: Request) -> list[int]:
        if not request.instructions:
            return []
        opening, closing = map(self._tokenizer.template, ("<|im_start|>", "<|im_end|>\n"))
        return opening + self._tokenizer.text(f"user\n{request.instructions}") + closing

    def _tags(self, request: Request) -> tuple[list[int], list[int]]:
        """The codec ids that choose the language, and the one that chooses a speaker of the checkpoint's own."""
        talker = self._spec.talker_config
        language = language_name(request.language or "auto")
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
