"""Turns a request into Orpheus's prompt: a user's turn that holds `voice: text`, and the start of the answer."""

import re

import attrs
import numpy as np

from omnirun.models import PlainTokenizer, Prompt, Request, RequestError, WholeTextFeed

from . import tokens

# A talker sometimes never ends. These cap its frames far above any real speaking rate.
_MIN_FRAME_CAP = 192
_FRAMES_PER_TOKEN = 12
# The tokenizer does not mark the codes' tokens as special. Cutting a text here keeps their names from matching.
_WITHIN_A_CODES_NAME = re.compile("(?<=<)(?=custom_token_)")
_HOW_TO_LIST = (
    'If it was trained with others, list them in omnirun.json beside its weights, as {"voices": ["mine"]}, '
    "or set model.strict_voices=false."
)


@attrs.frozen(kw_only=True)
class OrpheusPrompter:
    """The Prompter."""

    tokenizer: PlainTokenizer
    voices: tuple[str, ...]  # the first is the default; a checkpoint with none was trained without names
    takes_any_voice: bool
    is_fine_tune: bool  # it may have been trained with voices that it does not list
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
        """The name to put in the prompt. The model would read any other too, and invent a voice for it."""
        if not asked:
            return next(iter(self.voices), None)
        for voice in self.voices:
            if voice.lower() == asked.lower():
                return voice
        if self.takes_any_voice:
            return asked
        message = f"unknown voice {asked!r}. This checkpoint has: {', '.join(self.voices) or 'no named voices'}."
        if self.is_fine_tune:
            message += f" {_HOW_TO_LIST}"
        raise RequestError(message)
