"""Turns a recording into what a Base talker is prompted with."""

import functools

from torch import Tensor

from omnirun.audio.recordings import Reference
from omnirun.audio.voices import Voice
from omnirun.errors import RequestError
from omnirun.models.codecs.mimi.encoder import CodecEncoder
from omnirun.models.codecs.recordings import EncodingCache
from omnirun.models.families.qwen3_speech.prompt import ClonedVoice, TalkerPrompter
from omnirun.models.families.qwen3_speech.tts.speaker_encoder import SpeakerEncoder


class Cloner:
    """A Base checkpoint's VoiceConditioner. It runs on the CPU in float32, so a voice is the same on any device."""

    def __init__(
        self, prompter: TalkerPrompter, speaker_encoder: SpeakerEncoder, codec_encoder: CodecEncoder, blank: Tensor
    ) -> None:
        """`blank` is the talker's embedding [width] of a row without text or codes."""
        self._prompter = prompter
        self._speaker_encoder = speaker_encoder
        self._codec_encoder = codec_encoder
        self._blank = blank
        self._encode = EncodingCache()

    def __call__(self, voice: Voice, /, *, in_context: bool) -> TalkerPrompter:
        source = voice.source
        if not isinstance(source, Reference):
            return self._prompter.with_voice(ClonedVoice(speaker=self._speaker_row(source)))
        cloned = ClonedVoice(
            speaker=self._speaker_row(self._encode(self._speaker_encoder, source)),
            codes=self._encode(self._codec_encoder, source) if in_context else None,
            text=voice.text or "",
            digest=source.digest,
        )
        return self._prompter.with_voice(cloned)

    def set_blank(self, blank: Tensor) -> None:
        self._blank = blank
        vars(self).pop("_host_blank", None)

    def _speaker_row(self, embedding: Tensor) -> Tensor:
        blank = self._host_blank
        if embedding.shape != blank.shape or embedding.is_complex() or not embedding.to(blank.dtype).isfinite().all():
            raise RequestError(
                f"this checkpoint's speaker embedding is {len(blank)} finite numbers. Give one of its own."
            )
        return (blank + embedding.to(blank.dtype))[None]

    @functools.cached_property
    def _host_blank(self) -> Tensor:
        return self._blank.cpu()
