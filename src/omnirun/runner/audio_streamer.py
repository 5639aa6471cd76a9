"""Sends each request's frames through the codec: the first one alone, later ones in growing chunks."""

from collections import defaultdict
from typing import Annotated

import attrs
import torch
from msgspec import Meta
from torch import Tensor

from omnirun.checking import Positive, checked
from omnirun.models.qwen3_tts.codec import Codec
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.protocols import CaptureManager, RunnerContext


@attrs.frozen(kw_only=True, field_transformer=checked)
class AudioStreamerConfig:
    chunk_frames: Annotated[list[Positive], Meta(min_length=1)] = attrs.Factory(lambda: [1, 2, 4, 8])
    max_batch: Positive = 8  # requests in one codec call, which bounds its activations


@attrs.define
class _Stream:
    slot: int
    first_row: int  # where the store holds frame 0
    sampled: int = 0
    decoded: int = 0
    chunks: int = 0


class AudioStreamer:
    """Chunks are planned from counts alone, so one may end in the frame of a stop token. The caller cuts that off."""

    def __init__(
        self, config: AudioStreamerConfig, context: RunnerContext, codec: Codec, rows: Tensor, capture: CaptureManager
    ) -> None:
        self._config, self._codec, self._rows = config, codec, rows
        self._state = codec.new_state(context.num_slots, max(config.chunk_frames))
        self._streams: dict[int, _Stream] = {}
        self._max_rows = min(config.max_batch, context.max_batch)
        padding = torch.tensor([context.scratch_slot, 0, 0], device=rows.device).unbind()
        self._decode = capture.wrap(self._codec_unit, padding, sorted(set(config.chunk_frames)), self._max_rows)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        self._streams[slot] = _Stream(slot, request.prompt.length)

    def step(self, slots: list[int]) -> dict[int, Tensor]:
        """Each of `slots` has one more frame. Returns the samples of those whose chunk is now full."""
        due, sizes = defaultdict(list), self._config.chunk_frames
        for slot in slots:
            stream = self._streams[slot]
            stream.sampled += 1
            if stream.sampled - stream.decoded == (size := sizes[min(stream.chunks, len(sizes) - 1)]):
                due[size].append(stream)
        audio = {}
        for size, streams in due.items():
            for start in range(0, len(streams), self._max_rows):
                audio.update(self._run(streams[start : start + self._max_rows], size))
        return audio

    def finish(self, slot: int, frames: int) -> Tensor | None:
        """What is left of an utterance of `frames` frames, perhaps followed by filler."""
        stream = self._streams[slot]
        return self._run([stream], frames - stream.decoded)[slot] if frames > stream.decoded else None

    def _run(self, streams: list[_Stream], frames: int) -> dict[int, Tensor]:
        places = torch.tensor([(s.slot, s.first_row, s.decoded) for s in streams], device=self._rows.device)
        (samples,) = self._decode(frames, *places.unbind(1))
        for stream in streams:
            stream.decoded += frames
            stream.chunks += 1
        return {stream.slot: own for stream, own in zip(streams, samples, strict=True)}

    def _codec_unit(self, frames: int, slots: Tensor, first_rows: Tensor, starts: Tensor) -> tuple[Tensor]:
        positions = (first_rows + starts)[:, None] + torch.arange(frames, device=slots.device)
        codes = self._rows[slots[:, None], positions.clamp(max=self._rows.shape[1] - 1), : self._codec.codebooks]
        return (self._codec.decode(codes, self._state, slots, starts),)
