"""Puts recordings into the thinker's prompt."""

import itertools
from typing import Any

import attrs
import numpy as np

from omnirun.audio.recordings import read_recording, recordings
from omnirun.errors import RequestError
from omnirun.models.families.qwen3_speech.omni.audio_encoder import AudioEncoder
from omnirun.models.families.qwen3_speech.omni.spec import ThinkerSpec
from omnirun.models.text.messages import NO_PICTURES
from omnirun.models.text.prompt import TextPrompter
from omnirun.request.prepared import Feature, Prompt
from omnirun.request.request import Request

_RECORDING = "<|audio_start|><|audio_pad|><|audio_end|>"


@attrs.frozen
class ThinkerPrompter(TextPrompter):
    """Builds a text prompt, and expands each audio placeholder to one token for each embedding of its recording."""

    spec: ThinkerSpec
    encoder: AudioEncoder
    max_len: int

    def __call__(self, request: Request, *, continues: bool = False) -> Prompt:
        sources = recordings(request.audio)
        is_raw_text = request.raw and request.text is not None
        if request.token_ids is None and not is_raw_text:
            messages = request.messages or [{"role": "user", "content": request.text or ""}]
            request = attrs.evolve(request, text=None, messages=_as_text(messages, len(sources)))
        prompt = super().__call__(request, continues=continues)
        token_ids = prompt.rows[:, 0].tolist()
        if self.spec.image_token_id in token_ids or self.spec.video_token_id in token_ids:
            raise RequestError(NO_PICTURES)
        if not sources:
            return prompt

        # Each run of audio tokens is the place for one recording.
        audio_id = self.spec.audio_token_id
        grouped = itertools.groupby(token_ids, lambda token_id: token_id == audio_id)
        runs = [(is_audio, list(run)) for is_audio, run in grouped]
        places = sum(1 for is_audio, _ in runs if is_audio)
        if places != len(sources):
            raise RequestError(f"the prompt has {places} places for audio, and audio has {len(sources)} recordings.")
        expanded: list[int] = []
        features: list[Feature] = []
        for is_audio, run in runs:
            if is_audio:
                recording = read_recording(sources.pop(0))
                features += self.encoder.features(recording, start=len(expanded))
                expanded += [audio_id] * (features[-1].end - len(expanded))
            else:
                expanded += run
            if len(expanded) > self.max_len:  # the prompt will be refused, so the other recordings need not be read
                break
        rows = np.array(expanded, np.int32)[:, None]
        return attrs.evolve(prompt, rows=rows, length=len(rows), features=tuple(features))


def _as_text(messages: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """Copy the messages, joining each list of parts into one string, with placeholders for `count` recordings.

    Each `{"type": "audio"}` part becomes a placeholder. If there is no such part, the placeholders all go at the start
    of the user's last turn.
    """
    messages = [dict(message) for message in messages]
    with_parts = [message for message in messages if isinstance(message.get("content"), list)]
    placed = sum(message["content"].count({"type": "audio"}) for message in with_parts)
    if placed not in (0, count):
        raise RequestError(f"the messages have {placed} places for audio, and audio has {count} recordings.")
    for message in with_parts:
        message["content"] = "".join(map(_part_text, message["content"]))
    if not placed:
        for message in reversed(messages):
            if message.get("role") == "user" and isinstance(message.get("content"), str):
                message["content"] = _RECORDING * count + message["content"]
                break
    return messages


def _part_text(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind.startswith(("image", "video")):
            raise RequestError(NO_PICTURES)
    if part == {"type": "audio"}:
        return _RECORDING
    raise RequestError(
        'a part must be {"type": "text", "text": ...}, or just {"type": "audio"} for the next recording in audio.'
    )
