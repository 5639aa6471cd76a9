"""Turns a request into Pocket TTS's prompt: the voice, the text, and the position that opens the audio.

An input row is a step's token and latent, and then a text id. It is embedded by its text id, if it has one.
"""

import math
from collections.abc import Mapping

import attrs
import numpy as np
import torch.nn.functional as F
from torch import Tensor

from omnirun.audio.recordings import Reference
from omnirun.audio.voices import Voice
from omnirun.errors import RequestError
from omnirun.models.codecs.recordings import EncodingCache
from omnirun.models.families.pocket_tts.codec import PocketEncoder
from omnirun.models.families.pocket_tts.ending import Ending
from omnirun.models.families.pocket_tts.spec import PocketSpec
from omnirun.models.families.pocket_tts.voices import ShippedVoice
from omnirun.models.text.speech_text import PlainTokenizer, WholeTextFeed, refuse_messages
from omnirun.request.prepared import ABSENT, InputRows, Prompt
from omnirun.request.request import Request

_DEFAULT_VOICE = "alba"  # the makers' own default
# transformers allows a text the time that this slow a speaker would need, and a margin.
_TOKENS_PER_SECOND = 3
_MARGIN_S = 2


@attrs.frozen(kw_only=True, eq=False)
class PocketPrompter:
    """The Prompter. Its voice is a cloned one if it has `cloned_embeds`, and otherwise one of the shipped `voices`."""

    spec: PocketSpec
    tokenizer: PlainTokenizer
    ending: Ending
    voices: Mapping[str, ShippedVoice]
    cloned_embeds: Tensor | None = None  # [frames, width]
    cloned_digest: bytes = b""

    ignored_fields = frozenset({"raw", "stop", "json_schema", "regex", "talker", "instructions", "text_layout"})

    def __call__(self, request: Request, /) -> Prompt:
        refuse_messages(request)
        ids = self.tokenizer(request.text.strip()) if request.text else request.token_ids or []
        if max(ids, default=0) >= self.spec.vocab_size:
            raise RequestError(f"the prompt holds an id beyond the vocabulary. Use ids below {self.spec.vocab_size}.")
        rows = self._rows([*ids, self.spec.audio_bos_token_id])
        rows[-1, 0] = self.ending.first_token(num_words=len(self.tokenizer.decode(ids).split()))
        prompt = Prompt(rows=rows, length=len(rows), max_tokens=self.default_max_tokens(len(ids)))

        if self.cloned_embeds is not None:
            if request.voice and self.is_own_voice(request.voice):
                raise RequestError("voice and ref_audio each give a voice. Keep one.")
            voice_rows = self._rows([self.spec.audio_prompt_bos_token_id, *[ABSENT] * len(self.cloned_embeds)])
            prompt = attrs.evolve(prompt, embeds=((1, self.cloned_embeds),), embeds_key=self.cloned_digest)
        elif voice := self._shipped_voice(request.voice):
            prompt = attrs.evolve(prompt, kv=voice.kv)
            voice_rows = self._rows([ABSENT] * prompt.num_kv_rows)
            voice_rows[:, 1:-1] = np.resize(np.frombuffer(voice.digest, np.int32), self.spec.latent_dim)
        else:
            return prompt
        rows = np.concatenate([voice_rows, rows])
        return attrs.evolve(prompt, rows=rows, length=len(rows), has_voice=True)

    def default_max_tokens(self, length: int, /) -> int:
        frames = math.ceil((length / _TOKENS_PER_SECOND + _MARGIN_S) * self.spec.frame_rate)
        return frames + 1  # the stop token takes a step of its own

    def open(self) -> WholeTextFeed:
        return WholeTextFeed(self)

    def is_own_voice(self, name: str) -> bool:
        return name.lower() in self.voices

    def _shipped_voice(self, name: str | None) -> ShippedVoice | None:
        if name and not self.is_own_voice(name):
            raise RequestError(f"unknown voice {name!r}. The voices are: {', '.join(self.voices) or 'none'}.")
        if not self.voices:
            return None
        default = _DEFAULT_VOICE if _DEFAULT_VOICE in self.voices else min(self.voices)
        return self.voices[(name or default).lower()]

    def _rows(self, text_ids: list[int]) -> InputRows:
        rows = np.full((len(text_ids), self.spec.latent_dim + 2), ABSENT, np.int32)
        rows[:, -1] = text_ids
        return rows


class Cloner:
    """The VoiceConditioner. The model reads the latents of a recording before the text, and never its words."""

    def __init__(self, prompter: PocketPrompter, encoder: PocketEncoder, projection: Tensor) -> None:
        self._prompter = prompter
        self._encoder = encoder
        self._projection = projection  # [width, latent_dim], on the host
        self._encode = EncodingCache()

    def __call__(self, voice: Voice, /, *, in_context: bool) -> PocketPrompter:
        if not isinstance(voice.source, Reference):
            raise RequestError("Pocket TTS has no speaker embeddings. Give a recording as ref_audio.")
        embeds = F.linear(self._encode(self._encoder, voice.source), self._projection)
        return attrs.evolve(self._prompter, cloned_embeds=embeds, cloned_digest=voice.source.digest)
