"""SNAC's decoder, in chunks that add up to one whole decode. Signals are [batch, time, channels].

Its convolutions look as far ahead as back. A chunk is therefore decoded with a margin of time steps on both sides, and
each convolution uses some of the margin up. Most of it is gone after the first block, where time steps are still few,
so it costs little, and the only state is the codes of the last frames.
"""

import math
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from omnirun.models import ABSENT, Backend, CodecBatch, linear, normal_noise

from .snac_weights import DILATIONS, TAPS, Block, Depthwise, SnacDecoder, SnacSpec

Rows = Annotated[Tensor, "rows"]

_REACH = TAPS // 2  # of an undilated convolution, to either side
_UNITS_REACH = _REACH * sum(DILATIONS)


class SnacState(NamedTuple):
    """A slot needs no reset, since frames before the first are ignored."""

    codes: Tensor  # [slots, lookahead, codes]: the frames just before each slot's next one

    def per_slot(self) -> list[Tensor]:
        return [self.codes]


class Snac:
    """The StreamingCodec. A frame holds the codes of each level in turn, the coarsest first."""

    delay = 0

    def __init__(self, spec: SnacSpec, decoder: SnacDecoder, backend: Backend) -> None:
        latents_per_frame = spec.vq_strides[0]
        self.sample_rate = spec.sampling_rate
        self.samples_per_frame = latents_per_frame * math.prod(spec.decoder_rates)
        self.lookahead = math.ceil((_margins(decoder)[0] + _REACH) / latents_per_frame)
        self._codes_per_frame = sum(latents_per_frame // stride for stride in spec.vq_strides)
        self._decoder = decoder
        self._device = backend.device
        # On a CPU it takes a few percent of the time of its talker, which is not worth a minute of compiling.
        self._run = backend.compile(run_snac, is_kernel=backend.kernels.fuses)

    def new_state(self, slots: int, max_chunk: int, /) -> SnacState:
        shape = slots, self.lookahead, self._codes_per_frame
        return SnacState(torch.zeros(shape, dtype=torch.int64, device=self._device))

    def prefill(self, batch: CodecBatch, state: SnacState, /) -> None:
        self._advance(batch, state)

    def decode(self, batch: CodecBatch, state: SnacState, /) -> Tensor:
        codes = self._advance(batch, state)
        ends = batch.starts + (batch.codes[:, :, 0] != ABSENT).sum(1)
        latents = _latents(codes.clamp(min=0), self._decoder)
        margin = _margins(self._decoder)[0] + _REACH
        latents = _crop(latents, self.lookahead * self._decoder.strides[0] - margin)
        before, own, after = latents.tensor_split([margin, -margin], 1)
        return self._run(before, own, after, batch.starts, ends, batch.seeds, self._decoder)[0]

    def _advance(self, batch: CodecBatch, state: SnacState) -> Tensor:
        """The batch's codes with the frames before them. The last frames before the lookahead become the state."""
        codes = torch.cat([state.codes[batch.slots], batch.codes.long()], 1)
        state.codes[batch.slots] = codes[:, -2 * self.lookahead : -self.lookahead]
        return codes


class _Chunk(NamedTuple):
    """Where each request's chunk lies in its utterance, in the time steps of one block."""

    starts: Tensor  # [batch]
    ends: Tensor  # [batch]: the end of the utterance, or else a time that the chunk's samples do not depend on

    def upsampled(self, factor: int) -> "_Chunk":
        return _Chunk(self.starts * factor, self.ends * factor)

    def times(self, x: Tensor, margin: int) -> Tensor:
        """The time steps [batch, time] of a signal that has this margin."""
        return (self.starts - margin)[:, None] + torch.arange(x.shape[1], device=x.device)

    def padded(self, x: Tensor, margin: int) -> Tensor:
        """Put zeros outside the utterance, which is what a convolution sees there in a whole decode."""
        times = self.times(x, margin)
        inside = (times >= 0) & (times < self.ends[:, None])
        return torch.where(inside[..., None], x, 0)


def run_snac(
    before: Rows,
    own: Annotated[Tensor, "rows", "time"],
    after: Rows,
    starts: Rows,
    ends: Rows,
    seeds: Rows,
    decoder: SnacDecoder,
) -> tuple[Tensor]:
    """A chunk's own latents, and the margin on either side -> samples [batch, samples].

    The margins come apart so that any `time` is valid, as the compiler assumes. `starts` and `ends` count frames.
    """
    x = torch.cat([before, own, after], 1)
    margins = _margins(decoder)
    chunk = _Chunk(starts, ends).upsampled(decoder.strides[0])
    x = _depthwise(chunk.padded(x, margins[0] + _REACH), decoder.first)
    x = linear(x, decoder.widen)
    for index, block in enumerate(decoder.blocks):
        x = chunk.padded(_snake(x, block.alpha), margins[index])
        chunk = chunk.upsampled(block.stride)
        margin = margins[index + 1] + _UNITS_REACH
        x = _upsample(x, block, margins[index], margin)
        if block.noise is not None:
            counters = chunk.times(x, margin) * len(decoder.blocks) + index
            x = x + normal_noise(seeds, counters)[..., None] * linear(x, block.noise)
        for unit in block.units:
            y = _depthwise(chunk.padded(_snake(x, unit.depthwise_alpha), margin), unit.depthwise)
            y = linear(_snake(y, unit.pointwise_alpha), unit.pointwise)
            reach = _REACH * unit.depthwise.dilation
            x = _crop(x, reach) + y
            margin -= reach
    x = chunk.padded(_snake(x, decoder.last_alpha), margins[-1])
    return (linear(x, decoder.last)[..., 0].tanh(),)


def _margins(decoder: SnacDecoder) -> list[int]:
    """The margin that the input of each block needs, and then that of the last convolution."""
    margins = [_REACH]
    for block in reversed(decoder.blocks):
        margins.insert(0, math.ceil((margins[0] + _UNITS_REACH + block.padding) / block.stride))
    return margins


def _latents(codes: Tensor, decoder: SnacDecoder) -> Tensor:
    """[batch, frames, codes] -> [batch, time, channels]. A coarse code's vector is repeated over its time steps."""
    levels = codes.split([decoder.strides[0] // stride for stride in decoder.strides], 2)
    vectors = [
        codebook[level.flatten(1)].repeat_interleave(stride, 1)
        for codebook, level, stride in zip(decoder.codebooks, levels, decoder.strides, strict=True)
    ]
    return linear(torch.cat(vectors, 2), decoder.merge)


def _upsample(x: Tensor, block: Block, margin: int, wanted_margin: int) -> Tensor:
    batch, time, _ = x.shape
    y = linear(x, block.upsample).view(batch, (time - 1) * block.stride, len(block.bias))
    before = (margin - 1) * block.stride + block.padding  # the time steps of `y` that come before the chunk
    length = (time - 2 * margin) * block.stride + 2 * wanted_margin
    return y.narrow(1, before - wanted_margin, length) + block.bias


def _depthwise(x: Tensor, conv: Depthwise) -> Tensor:
    length = x.shape[1] - (TAPS - 1) * conv.dilation
    y = conv.bias
    for tap in range(TAPS):
        y = y.addcmul(x.narrow(1, tap * conv.dilation, length), conv.weight[tap])
    return y


def _snake(x: Tensor, alpha: Tensor) -> Tensor:
    return x.addcmul((alpha * x).sin().square(), 1 / (alpha + 1e-9))


def _crop(x: Tensor, steps: int) -> Tensor:
    return x.narrow(1, steps, x.shape[1] - 2 * steps)
