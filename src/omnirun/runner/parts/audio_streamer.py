"""Sends each request's frames through the codec: the first one alone, later ones in growing chunks."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import Annotated

import attrs
import torch
from msgspec import Meta
from torch import Tensor

from omnirun.checking import Positive, checked
from omnirun.models.codecs.qwen3.codec import Codec
from omnirun.request.prepared import PreparedRequest, Prompt
from omnirun.runner.parts.protocols import CaptureManager, RunnerContext
from omnirun.runner.transfer import upload, write

_PRIMED_STATES = 16  # of 6 MB each, at the published size


@attrs.frozen(kw_only=True, field_transformer=checked)
class AudioStreamerConfig:
    chunk_frames: Annotated[list[Positive], Meta(min_length=1)] = attrs.Factory(lambda: [1, 2, 4, 8])
    max_batch: Positive | None = None  # requests in one codec call, which bounds its activations; None: 8, on a GPU 64


@attrs.define
class _Stream:
    slot: int
    first_row: int  # where the store holds the codec's frame 0
    primed: int  # the reference's frames, which come first and are never heard
    sampled: int = 0  # this and `decoded` count from the end of the reference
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
        self._primed: OrderedDict[bytes, list[Tensor]] = OrderedDict()  # by a reference's codes
        self._max_rows = min(config.max_batch or (64 if rows.is_cuda else 8), context.max_batch)
        padding = torch.tensor([context.scratch_slot, 0, 0], device=rows.device).unbind()
        self._sizes = sorted({1, *config.chunk_frames})
        self._decode = capture.wrap(self._codec_unit, padding, self._sizes, self._max_rows)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        if (stream := self._streams.get(request.key)) is None:
            prompt = request.prompt
            stream = self._streams[request.key] = _Stream(slot, prompt.length - prompt.primed, prompt.primed)
            if prompt.primed:
                self._prime(request.key, prompt)
        for tensor, saved in zip(self._state.per_slot(), stream.saved or (), strict=False):
            write(tensor[slot], saved)
        stream.slot, stream.saved = slot, None

    def suspend(self, key: int) -> None:
        """Frames that are not yet decoded need no saving: they come back among the request's rows."""
        if (stream := self._streams[key]).decoded or stream.primed:
            stream.saved = [tensor.to("cpu", copy=True) for tensor in self.state_of(stream.slot)]

    def release(self, key: int) -> None:
        self._streams.pop(key, None)

    def step(self, keys: Iterable[int]) -> dict[int, Tensor]:
        """Each of `keys` has one more frame. Returns the samples of those whose chunk is now full."""
        due, sizes = {}, self._config.chunk_frames
        for key in keys:
            stream = self._streams[key]
            stream.sampled += 1
            if stream.sampled - stream.decoded == (size := sizes[min(stream.chunks, len(sizes) - 1)]):
                due[key] = size
                stream.chunks += 1
        return self._run(due)

    def flush(self, frames: Mapping[int, int], ending: bool) -> dict[int, Tensor]:
        """What is left of each request's first `frames` frames. If the utterances are `ending`, filler may follow."""
        streams, pieces = self._streams, defaultdict(list)

        def chunk(left: int) -> int:  # filler would spoil the codec's state for what comes after it
            return min(n for n in self._sizes if n >= left) if ending else max(n for n in self._sizes if n <= left)

        known = [key for key in frames if key in streams]
        while due := {key: chunk(left) for key in known if (left := frames[key] - streams[key].decoded) > 0}:
            for key, samples in self._run(due).items():
                pieces[key].append(samples)
        return {key: torch.cat(own) for key, own in pieces.items()}

    def state_of(self, slot: int) -> list[Tensor]:
        return [tensor[slot] for tensor in self._state.per_slot()]

    def remember(self, prompt: Prompt, state: list[Tensor]) -> None:
        """The codec's state after this prompt's reference."""
        self._primed[_reference(prompt)] = state
        if len(self._primed) > _PRIMED_STATES:
            self._primed.popitem(last=False)

    def _prime(self, key: int, prompt: Prompt) -> None:
        """Bring the codec to the state that it has after the reference."""
        state = self.state_of((stream := self._streams[key]).slot)
        if (primed := self._primed.pop(_reference(prompt), None)) is None:
            unvoiced = max(stream.primed - self._codec.vocoder_reach, 0)
            for start in range(0, unvoiced, self._sizes[-1]):
                slots, first_rows, starts = upload([[stream.slot], [stream.first_row], [start]], self._rows.device)
                codes = self._codes(min(self._sizes[-1], unvoiced - start), slots, first_rows + starts)
                self._codec.hear(codes, self._state, slots, starts)
            stream.decoded = unvoiced - stream.primed
            self.flush({key: 0}, ending=False)
            primed = [tensor.clone() for tensor in state]
        else:
            torch._foreach_copy_(state, primed)
        self.remember(prompt, primed)

    def _run(self, due: dict[int, int]) -> dict[int, Tensor]:
        """The samples of each request's next `due` frames."""
        audio: dict[int, Tensor] = {}
        for frames in set(due.values()):
            waiting = [key for key in due if due[key] == frames]
            for start in range(0, len(waiting), self._max_rows):
                streams = {key: self._streams[key] for key in waiting[start : start + self._max_rows]}
                places = upload(
                    [(s.slot, s.first_row, s.primed + s.decoded) for s in streams.values()], self._rows.device
                )
                for stream in streams.values():
                    stream.decoded += frames
                audio.update(zip(streams, self._decode(frames, *places.unbind(1))[0].clone(), strict=True))
        return audio

    def _codec_unit(self, frames: int, slots: Tensor, first_rows: Tensor, starts: Tensor) -> tuple[Tensor]:
        return (self._codec.decode(self._codes(frames, slots, first_rows + starts), self._state, slots, starts),)

    def _codes(self, frames: int, slots: Tensor, rows: Tensor) -> Tensor:
        positions = rows[:, None] + torch.arange(frames, device=slots.device)
        return self._rows[slots[:, None], positions.clamp(max=self._rows.shape[1] - 1), : self._codec.codebooks]


def _reference(prompt: Prompt) -> bytes:
    return prompt.rows[prompt.length - prompt.primed : prompt.length, :-1].tobytes()
