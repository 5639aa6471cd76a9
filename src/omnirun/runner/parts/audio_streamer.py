"""Sends each request's frames through the codec: the first one alone, later ones in growing chunks."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping

import attrs
import torch
from torch import Tensor

from omnirun.config.parts import StreamerConfig
from omnirun.models.api import CodecBatch
from omnirun.request.prepared import ABSENT, PreparedRequest, Prompt
from omnirun.runner.parts.protocols import AudioChunk, StreamerContext
from omnirun.runner.transfer import upload, write

_CACHED_REFERENCES = 16  # a codec's state takes 6 MB at Qwen3-TTS's published size


@attrs.define
class _Stream:
    """One request's audio. Its steps and frames are counted from the start of its reference, if it has one."""

    slot: int
    seed: int
    chunk_frames: list[int]
    first_row: int  # the store's row that holds step 0
    num_reference_steps: int
    num_steps: int  # the steps sampled so far, of which the last may be a stop token
    first_sample: int  # the samples before it are the reference's or the codec's delay, and are never heard
    num_decoded: int = 0  # frames
    num_chunks: int = 0
    saved_state: list[Tensor] | None = None  # on the host, while the request has no slot
    num_paused_steps: int | None = None  # its output steps, while it waits for more input
    last_samples: Tensor | None = None  # what it is owed if it ends while it has no slot


class ChunkedAudioStreamer:
    """The default AudioStreamer. It keeps the codec's state for each slot, so no frame is decoded twice."""

    Config = StreamerConfig

    def __init__(self, config: StreamerConfig, context: StreamerContext) -> None:
        speech = context.model.speech
        if speech is None:
            raise ValueError("an audio streamer needs a speech model")
        self._chunk_frames = config.chunk_frames
        self._whole_chunk = max(config.chunk_frames[-1], speech.min_whole_chunk)
        self._codec = speech.codec
        self._layout = speech.layout
        self._rows = context.rows
        self._device = context.device
        sizes = sorted({1, *config.chunk_frames, self._whole_chunk})
        self._state = self._codec.new_state(context.num_slots, sizes[-1])
        self._streams: dict[int, _Stream] = {}  # by request key
        self._reference_states: OrderedDict[bytes, list[Tensor]] = OrderedDict()  # by the reference's codes
        self._max_batch = min(config.max_batch or (64 if context.rows.is_cuda else 8), context.max_batch)
        # Each size takes a graph. Without graphs, a last chunk can have exactly the frames that are left.
        self._sizes = sizes if context.cuda_graphs else range(1, sizes[-1] + 1)
        padding = torch.tensor([context.scratch_slot, 0, 0, 0, 0], device=self._device).unbind()
        self._decode_unit = context.capture.wrap(self._codec_unit, padding, self._sizes, self._max_batch)

    def admit(self, slot: int, request: PreparedRequest) -> None:
        stream = self._streams.get(request.key)
        if stream is None:
            self._streams[request.key] = self._start(slot, request)
            return
        stream.slot = slot
        stream.num_paused_steps = None
        stream.last_samples = None
        if stream.saved_state is not None:
            for tensor, saved in zip(self.state_of(slot), stream.saved_state, strict=True):
                write(tensor, saved)
            stream.saved_state = None

    def suspend(self, key: int) -> None:
        stream = self._streams[key]
        if stream.num_decoded:
            stream.saved_state = [tensor.to("cpu", copy=True) for tensor in self.state_of(stream.slot)]
        if stream.num_paused_steps is not None:
            # It may end without another step. The frames that wait for their lookahead need a slot, so decode them now.
            num_decoded = stream.num_decoded
            stream.last_samples = self.flush({key: stream.num_paused_steps}, ending=True).get(key)
            stream.num_decoded = num_decoded

    def release(self, key: int) -> None:
        self._streams.pop(key, None)

    def step(self, keys: Iterable[int]) -> dict[int, AudioChunk]:
        # A causal codec decodes the newest step at once, since a stop token there spoils only its own samples.
        # With lookahead it would spoil earlier ones too, so that step waits until the next one confirms it.
        lookahead = self._codec.lookahead
        unused_steps = 1 if lookahead else 0
        sizes = {}
        ends = {}
        for key in keys:
            stream = self._streams[key]
            stream.num_steps += 1
            end = self._num_frames(stream.num_steps - unused_steps)
            size = stream.chunk_frames[min(stream.num_chunks, len(stream.chunk_frames) - 1)]
            if stream.num_decoded + size + lookahead <= end:
                sizes[key] = size
                ends[key] = end
                stream.num_chunks += 1

        chunks = {}
        for key, samples in self._decode(sizes, ends).items():
            stream = self._streams[key]
            unconfirmed_frames = max(stream.num_decoded - self._num_frames(stream.num_steps - 1), 0)
            chunks[key] = AudioChunk(samples, min(unconfirmed_frames * self._codec.samples_per_frame, len(samples)))
        return chunks

    def flush(self, num_steps: Mapping[int, int], ending: bool) -> dict[int, Tensor]:
        ends = {}
        pieces: defaultdict[int, list[Tensor]] = defaultdict(list)
        for key, count in num_steps.items():
            stream = self._streams.get(key)
            if stream is None:
                continue
            if not ending:
                stream.num_paused_steps = count
            if ending and stream.last_samples is not None:
                pieces[key].append(stream.last_samples)
            else:
                ends[key] = self._num_frames(stream.num_reference_steps + count)
        while True:
            sizes = {key: size for key in ends if (size := self._flush_size(self._streams[key], ends[key], ending))}
            if not sizes:
                return {key: torch.cat(own) for key, own in pieces.items()}
            for key, samples in self._decode(sizes, ends).items():
                pieces[key].append(samples)

    def state_of(self, slot: int) -> list[Tensor]:
        """Views of the codec's state in one slot."""
        return [tensor[slot] for tensor in self._state.per_slot()]

    def cache_reference(self, prompt: Prompt, state: list[Tensor]) -> None:
        """Keep the state that the codec has after this prompt's reference, for later prompts that have the same."""
        self._reference_states[self._reference_key(prompt)] = state
        if len(self._reference_states) > _CACHED_REFERENCES:
            self._reference_states.popitem(last=False)

    def _num_frames(self, num_steps: int) -> int:
        """How many frames so many steps complete."""
        return max(num_steps - self._layout.delay_steps, 0) // self._layout.steps_per_frame

    def _start(self, slot: int, request: PreparedRequest) -> _Stream:
        codec = self._codec
        prompt = request.prompt
        sizes = self._chunk_frames
        steps = prompt.num_reference_rows
        stream = _Stream(
            slot=slot,
            seed=request.sampling.seed,
            chunk_frames=[sizes[0], self._whole_chunk] if request.wants_whole_chunks else sizes,
            first_row=prompt.length - steps,
            num_reference_steps=steps,
            num_steps=steps,
            first_sample=steps // self._layout.steps_per_frame * codec.samples_per_frame + codec.delay,
        )
        # The reference's last frames look ahead into the output, so they are left for the first chunks.
        stream.num_decoded = max(self._num_frames(steps) - codec.lookahead, 0)
        if stream.num_decoded:
            self._prefill(stream, prompt)
        return stream

    def _prefill(self, stream: _Stream, prompt: Prompt) -> None:
        state = self.state_of(stream.slot)
        cached = self._reference_states.pop(self._reference_key(prompt), None)
        if cached is None:
            end = self._num_frames(stream.num_reference_steps)
            inputs = upload([[stream.slot], [stream.first_row], [0], [end], [0]], self._device)
            self._codec.prefill(self._gather(stream.num_decoded, *inputs), self._state)
            cached = [tensor.clone() for tensor in state]
        elif state:
            torch._foreach_copy_(state, cached)
        self.cache_reference(prompt, cached)

    def _reference_key(self, prompt: Prompt) -> bytes:
        reference = prompt.rows[prompt.length - prompt.num_reference_rows : prompt.length]
        return reference[:, : self._layout.codes_per_step].tobytes()

    def _flush_size(self, stream: _Stream, end: int, ending: bool) -> int:
        """The frames in a flush's next chunk, or 0 if it is done. Only the unit's sizes can be decoded."""
        if ending:  # the chunk may run past the end, since the codec's state will not be needed again
            left = end - stream.num_decoded
            return min((size for size in self._sizes if size >= left), default=self._sizes[-1]) if left > 0 else 0
        left = end - self._codec.lookahead - stream.num_decoded
        return max((size for size in self._sizes if size <= left), default=0)

    def _decode(self, sizes: dict[int, int], ends: dict[int, int]) -> dict[int, Tensor]:
        """The audible samples of each request's next `sizes` frames. `ends` is how many frames each request has."""
        audio = {}
        for size in set(sizes.values()):
            keys = [key for key in sizes if sizes[key] == size]
            for first in range(0, len(keys), self._max_batch):
                streams = {key: self._streams[key] for key in keys[first : first + self._max_batch]}
                inputs = [(x.slot, x.first_row, x.num_decoded, ends[key], x.seed) for key, x in streams.items()]
                [decoded] = self._decode_unit(size, *upload(inputs, self._device).unbind(1))
                for (key, stream), samples in zip(streams.items(), decoded.clone(), strict=True):
                    audio[key] = self._audible(stream, samples, ends[key])
                    stream.num_decoded += size
        return audio

    def _audible(self, stream: _Stream, samples: Tensor, end: int) -> Tensor:
        """A stream's next chunk, without what comes before the output's first sample or after its last frame."""
        offset = stream.num_decoded * self._codec.samples_per_frame
        return samples[max(stream.first_sample - offset, 0) : end * self._codec.samples_per_frame - offset]

    def _codec_unit(self, frames: int, /, *inputs: Tensor) -> tuple[Tensor]:
        return (self._codec.decode(self._gather(frames, *inputs), self._state),)

    def _gather(self, frames: int, *inputs: Tensor) -> CodecBatch:
        """Read `frames` frames and their lookahead from the store."""
        slots, first_rows, starts, ends, seeds = inputs  # each [batch]
        layout = self._layout
        frames += self._codec.lookahead
        offsets = torch.arange(frames * layout.steps_per_frame + layout.delay_steps, device=self._device)
        positions = (first_rows + starts * layout.steps_per_frame)[:, None] + offsets  # [batch, steps]
        positions = positions.clamp(max=self._rows.shape[1] - 1)
        codes = layout.gather(self._rows[slots[:, None], positions, : layout.codes_per_step])
        past_end = offsets[:frames] >= (ends - starts)[:, None]  # [batch, frames]
        return CodecBatch(codes.masked_fill(past_end[..., None], ABSENT), slots, starts, seeds)
