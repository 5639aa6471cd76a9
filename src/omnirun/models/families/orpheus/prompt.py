"""Turns a request into Orpheus's prompt: a user's turn that holds `voice: text`, and the start of the answer."""

import functools
import logging
import re

import attrs
import numpy as np

from omnirun.models import PlainTokenizer, Prompt, Request, RequestError, WholeTextFeed

from . import tokens

logger = logging.getLogger(__name__)

# A talker sometimes never ends. These cap its frames far above any real speaking rate.
_MIN_FRAME_CAP = 192
_FRAMES_PER_TOKEN = 12
# The tokenizer does not mark the codes' tokens as special. Cutting a text here keeps their names from matching.
_WITHIN_A_CODES_NAME = re.compile("(?<=<)(?=custom_token_)")


@attrs.frozen(kw_only=True)
class OrpheusPrompter:
    """The Prompter."""

    tokenizer: PlainTokenizer
    voices: tuple[str, ...]  # the first is the default; a checkpoint with none was trained without names
    has_no_others: bool  # it is known to have only those voices
    vocab_size: int

    ignored_fields = frozenset({"raw", "stop", "json_schema", "regex", "talker", "instructions", "text_layout", "mtp"})

    def __call__(self, request: Request, /) -> Prompt:
        if request.messages is not None:
            raise RequestError("a speech model cannot read messages. Give text.")
        voice = self._voice(request.voice)
        text = request.text or ""
        if voice:
            text = f"{voice}: {text}" if text else f"{voice}:"
        body = self.tokenize(text) + (request.token_ids or [])
        if max(body, default=0) >= self.vocab_size:
            raise RequestError(f"the prompt holds an id beyond the vocabulary. Use ids below {self.vocab_size}.")
        ids = [tokens.START_OF_HUMAN, tokens.BEGIN_OF_TEXT, *body, tokens.END_OF_TEXT, tokens.END_OF_HUMAN]
        ids += [tokens.START_OF_AI, tokens.START_OF_SPEECH]
        return Prompt(
            rows=np.array(ids, np.int32)[:, None],
            length=len(ids),
            max_tokens=self.default_max_tokens(len(body)),
            has_voice=True,
        )

    def default_max_tokens(self, length: int, /) -> int:
        return tokens.PLACES * max(_MIN_FRAME_CAP, _FRAMES_PER_TOKEN * length)

    def open(self) -> WholeTextFeed:
        return WholeTextFeed(self)

    def tokenize(self, text: str) -> list[int]:
        return [token_id for piece in _WITHIN_A_CODES_NAME.split(text) for token_id in self.tokenizer(piece)]

    def _voice(self, asked: str | None) -> str | None:
        """The name to put in the prompt. A fine-tune that does not list its voices may have any."""
        if not asked:
            return next(iter(self.voices), None)
        for voice in self.voices:
            if voice.lower() == asked.lower():
                return voice
        if self.has_no_others:
            raise RequestError(f"unknown voice {asked!r}. This checkpoint has: {', '.join(self.voices)}.")
        _warn_once(asked, self.voices)
        return asked


@functools.lru_cache(maxsize=64)
def _warn_once(voice: str, known: tuple[str, ...]) -> None:
    logger.warning(
        "the voice %r is not one that this checkpoint is known to have (%s).", voice, ", ".join(known) or "none"
    )
