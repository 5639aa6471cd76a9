"""Puts recordings into the thinker's prompt."""

import itertools
from typing import Any

import attrs
import numpy as np

from omnirun.errors import RequestError
from omnirun.models.families.qwen3_speech.omni.audio_encoder import AudioEncoder
from omnirun.models.families.qwen3_speech.omni.spec import ThinkerSpec
from omnirun.models.text.prompt import NO_PICTURES, TextPrompter
from omnirun.request.prepared import Feature, Prompt
from omnirun.request.reference import read_recording, recordings
from omnirun.request.request import Request

_RECORDING = "<|audio_start|><|audio_pad|><|audio_end|>"


@attrs.frozen
class ThinkerPrompter(TextPrompter):
    spec: ThinkerSpec
    encoder: AudioEncoder
    max_len: int

    def __call__(self, request: Request, *, continues: bool = False) -> Prompt:
        sources = recordings(request.audio)
        if request.token_ids is None and not (request.raw and request.text is not None):
            messages = request.messages or [{"role": "user", "content": request.text or ""}]
            request = attrs.evolve(request, text=None, messages=_as_text(messages, len(sources)))
        prompt = super().__call__(request, continues=continues)
        token_ids, mark = prompt.rows[:, 0].tolist(), self.spec.audio_token_id
        if not {self.spec.image_token_id, self.spec.video_token_id}.isdisjoint(token_ids):
            raise RequestError(NO_PICTURES)
        if not sources:
            return prompt

        runs = [(is_mark, list(run)) for is_mark, run in itertools.groupby(token_ids, mark.__eq__)]
        if (places := sum(is_mark for is_mark, _ in runs)) != len(sources):
            raise RequestError(f"the prompt has {places} places for audio, and audio has {len(sources)} recordings.")
        rows: list[int] = []
        features: list[Feature] = []
        for is_mark, run in runs:
            if is_mark:
                features += self.encoder.features(read_recording(sources.pop(0)), len(rows))
                run = [mark] * (features[-1].end - len(rows))
            rows += run
            if len(rows) > self.max_len:  # it will be refused, so the other recordings need not be read
                break
        return attrs.evolve(prompt, rows=np.array(rows, np.int32)[:, None], length=len(rows), features=tuple(features))


def _as_text(messages: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """Unless some part is `{"type": "audio"}`, the recordings open the user's last turn."""
    parts = [part for x in messages if isinstance(x.get("content"), list) for part in x["content"]]
    placed = parts.count({"type": "audio"})
    if placed not in (0, count):
        raise RequestError(f"the messages have {placed} places for audio, and audio has {count} recordings.")
    messages = [
        x | {"content": "".join(map(_part_text, x["content"]))} if isinstance(x.get("content"), list) else dict(x)
        for x in messages
    ]
    for message in reversed(messages):
        if not placed and message.get("role") == "user" and isinstance(message.get("content"), str):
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
