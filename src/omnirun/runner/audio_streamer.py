"""Sends each request's frames through the codec: the first one alone, later ones in growing chunks."""

from collections import defaultdict
from collections.abc import Iterable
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
    saved: list[Tensor] | None = None  # the codec's state, on the host, while the request holds no slot


class AudioStreamer:
    """Chunks are planned from counts alone, so one may end in the frame of a stop token. The caller cuts that off."""

    def __init__(
        self, config: AudioStreamerConfig, context: RunnerContext, codec: Codec, rows: Tensor, capture: CaptureManager
    ) -> None:
        self._config, self._codec, self._rows = config, codec, rows
        self._state = codec.new_state(context.num_slots, max(config.chunk_frames))
        self._streams: dict[int, _Stream] = {}  # by request key
        self._max_rows = min(config.max_batch, context.max_batch)
        padding = torch.tensor([context.scratch_slot, 0, 0], device=rows.device).unbind()
        self._sizes = sorted({1, *config.chunk_frames})
        self._decode = capture.wrap(self._codec_unit, padding, self._sizes, self._max_rows)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        stream = self._streams.setdefault(request.key, _Stream(slot, request.prompt.length))
        for tensor, saved in zip(self._state.per_slot(), stream.saved or (), strict=False):
            tensor[slot] = saved
        stream.slot, stream.saved = slot, None

    def suspend(self, key: int) -> None:
        """Frames that are not yet decoded need no saving: they come back among the request's rows."""
        if (stream := self._streams[key]).decoded:
            stream.saved = [tensor[stream.slot].to("cpu", copy=True) for tensor in self._state.per_slot()]

    def release(self, key: int) -> None:
        self._streams.pop(key, None)

    def step(self, keys: Iterable[int]) -> dict[int, Tensor]:
        """Each of `keys` has one more frame. Returns the samples of those whose chunk is now full."""
        due, sizes = defaultdict(list), self._config.chunk_frames
        for key in keys:
            stream = self._streams[key]
            stream.sampled += 1
            if stream.sampled - stream.decoded == (size := sizes[min(stream.chunks, len(sizes) - 1)]):
                due[size].append(key)
                stream.chunks += 1
        audio: dict[int, Tensor] = {}
        for size, waiting in due.items():
            for start in range(0, len(waiting), self._max_rows):
                some = waiting[start : start + self._max_rows]
                audio.update(zip(some, self._run([self._streams[key] for key in some], size), strict=True))
        return audio

    def flush(self, key: int, frames: int, ending: bool) -> Tensor | None:
        """What is left of the first `frames` frames. If the utterance is `ending`, filler may follow."""
        stream, pieces = self._streams.get(key), []
        while stream and (left := frames - stream.decoded) > 0:
            # Filler would spoil the codec's state for what comes after it.
            pieces.append(self._run([stream], left if ending else max(n for n in self._sizes if n <= left))[0])
        return torch.cat(pieces) if pieces else None

    def _run(self, streams: list[_Stream], frames: int) -> Tensor:
        places = torch.tensor([(s.slot, s.first_row, s.decoded) for s in streams], device=self._rows.device)
        for stream in streams:
            stream.decoded += frames
        return self._decode(frames, *places.unbind(1))[0]

    def _codec_unit(self, frames: int, slots: Tensor, first_rows: Tensor, starts: Tensor) -> tuple[Tensor]:
        positions = (first_rows + starts)[:, None] + torch.arange(frames, device=slots.device)
        codes = self._rows[slots[:, None], positions.clamp(max=self._rows.shape[1] - 1), : self._codec.codebooks]
        return (self._codec.decode(codes, self._state, slots, starts),)
