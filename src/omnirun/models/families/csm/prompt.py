"""Turns a request into CSM's prompt. An input row is a frame's codes and then a text id, and has one or the other.

A prompt is a conversation. Each turn is `<bos>[speaker]text<eos>`, then its frames, then a frame of stop codes. The
last turn has only its text, and the model speaks it in the voice that the same speaker had in the turns before.
"""

import re

import attrs
import numpy as np
from torch import Tensor

from omnirun.audio.recordings import Reference
from omnirun.audio.voices import Voice
from omnirun.errors import RequestError
from omnirun.models.codecs.mimi.encoder import CodecEncoder
from omnirun.models.codecs.recordings import EncodingCache
from omnirun.models.families.csm.spec import CsmSpec
from omnirun.models.text.speech_text import PlainTokenizer, WholeTextFeed, frame_cap, refuse_messages
from omnirun.request.prepared import ABSENT, InputRows, Prompt
from omnirun.request.request import Request


def is_speaker(name: str) -> bool:
    return re.fullmatch("[0-9]{1,9}", name) is not None


@attrs.frozen(kw_only=True, eq=False)
class CsmPrompter:
    """The Prompter. Its context is a recording, or the turns that the model has spoken so far."""

    spec: CsmSpec
    tokenizer: PlainTokenizer
    bos_id: int
    eos_id: int
    context_text: str | InputRows | None = None  # a recording's words, or the whole prompt of the turn before
    context_codes: Tensor | None = None  # [frames, codebooks]

    ignored_fields = frozenset({"raw", "stop", "json_schema", "regex", "talker", "instructions", "text_layout"})

    def __call__(self, request: Request, /) -> Prompt:
        refuse_messages(request)
        # A saved voice has been made the context by now, and it is speaker 0.
        speaker = int(request.voice) if request.voice and is_speaker(request.voice) else 0
        rows = self._text_rows(speaker, request.text or "", request.token_ids or [])
        max_tokens = self.default_max_tokens(len(rows))
        context = self._context_rows(speaker)
        rows = np.concatenate([*context, rows])
        return Prompt(rows=rows, length=len(rows), max_tokens=max_tokens, has_voice=bool(context))

    def default_max_tokens(self, length: int, /) -> int:
        return frame_cap(length)

    def open(self) -> WholeTextFeed:
        return WholeTextFeed(self)

    def keep_voice(self, prompt: Prompt, codes: Tensor) -> "CsmPrompter":
        return attrs.evolve(self, context_text=prompt.rows[: prompt.length], context_codes=codes)

    def _context_rows(self, speaker: int) -> list[InputRows]:
        text = self.context_text
        if text is None or self.context_codes is None:
            return []
        frames = np.full((len(self.context_codes) + 1, self.spec.num_codebooks + 1), ABSENT, np.int32)
        frames[:-1, :-1] = self.context_codes.numpy()
        frames[-1, :-1] = self.spec.codebook_eos_token_id
        return [self._text_rows(speaker, text, []) if isinstance(text, str) else text, frames]

    def _text_rows(self, speaker: int, text: str, token_ids: list[int]) -> InputRows:
        ids = [self.bos_id, *self.tokenizer(f"[{speaker}]{text}"), *token_ids, self.eos_id]
        if max(ids) >= self.spec.text_vocab_size:
            raise RequestError(
                f"the prompt holds an id beyond the text vocabulary. Use ids below {self.spec.text_vocab_size}."
            )
        rows = np.full((len(ids), self.spec.num_codebooks + 1), ABSENT, np.int32)
        rows[:, -1] = ids
        return rows


class Cloner:
    """The VoiceConditioner. It makes a recording and its words the turn before the one to speak."""

    def __init__(self, prompter: CsmPrompter, encoder: CodecEncoder) -> None:
        self._prompter = prompter
        self._encoder = encoder
        self._encode = EncodingCache()

    def __call__(self, voice: Voice, /, *, in_context: bool) -> CsmPrompter:
        if not isinstance(voice.source, Reference):
            raise RequestError("CSM has no speaker embeddings. Give a recording as ref_audio, with ref_text.")
        if not in_context:
            raise RequestError(
                "CSM clones only in context, from a recording and its words, which a saved voice may lack. "
                "Give ref_text, and leave clone unset."
            )
        codes = self._encode(self._encoder, voice.source)
        return attrs.evolve(self._prompter, context_text=voice.text, context_codes=codes)
