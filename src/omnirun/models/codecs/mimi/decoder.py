"""Mimi's decoder: frames of codes to samples, in chunks that add up to one whole decode.

Each frame becomes a few time steps. They pass through a transformer with a sliding window, and then through
convolutions that upsample them. All of it is causal. Signals are [batch, time, channels].
"""

import abc
import math
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from omnirun.kernels import winograd
from omnirun.kernels.linear import Linear, linear
from omnirun.models.api import CodecBatch
from omnirun.models.codecs.mimi.encoder import load_codebook
from omnirun.models.codecs.mimi.spec import MIMI_STRIDE, MimiLayersSpec, MimiSpec
from omnirun.models.layers.backbone import AttentionMetadata, Cache
from omnirun.models.layers.conv import (
    Conv,
    History,
    load_conv,
    load_last_conv,
    load_long_conv,
    load_transposed,
    prepend_tail,
    run_conv,
)
from omnirun.models.layers.decoder import Decoder
from omnirun.models.layers.decoder_layer import DecoderFeatures, DecoderSpec
from omnirun.models.loading.backend import PerSlot, Rows
from omnirun.models.loading.reader import Reader

_LONG_FRAME = 8  # time steps, from which a convolution is bound by arithmetic and not by reading its weights


class Block(NamedTuple):
    """An upsampling, and then one residual unit."""

    upsample: Conv
    narrow: Conv
    widen: Conv


class Vocoder(NamedTuple):
    first: Conv
    blocks: tuple[Block, ...]
    last: Conv
    stride: int  # the time steps of its input in a frame


class MimiState(NamedTuple):
    """What each slot remembers. A slot needs no reset: decoding from frame 0 ignores what is there."""

    last_frame: Tensor  # [slots, 1, width]
    cache: Cache  # a ring of one block for each slot
    cache_views: list[Tensor]
    tables: Tensor  # [slots, 1]
    tails: tuple[Tensor, ...]  # [slots, time, channels] for each convolution that has more than one tap
    max_chunk: int  # the most frames in one call that the ring has room for

    def per_slot(self) -> list[Tensor]:
        return [self.last_frame, *self.cache_views, *self.tails]


class FrameDecoder(abc.ABC):
    """A StreamingCodec of Mimi's layers. A subclass says how a frame becomes the vector that they start from."""

    lookahead = 0
    delay = 0

    def __init__(self, spec: MimiLayersSpec, reader: Reader, vocoder_name: str, stride: int, max_frames: int) -> None:
        """`stride` is the number of time steps in a frame."""
        backend = reader.backend
        self.sample_rate = spec.sampling_rate
        self.samples_per_frame = stride * math.prod(spec.upsampling_ratios)
        self._spec = spec
        self._stride = stride
        self._max_len = stride * max_frames
        upsample = reader.tensor("upsample.conv.weight", spec.hidden_size, 1, 2 * stride)
        self._upsample = upsample[:, 0].T.reshape(2, stride, -1).contiguous()  # for this frame, and for the one before
        self._transformer = _load_transformer(spec, reader / "decoder_transformer", self._max_len)
        self._vocoder = _load_vocoder(spec, reader / vocoder_name, stride)
        # Kernels that fuse leave the compiler too little to be worth its time.
        self._run_vocoder = backend.compile(run_vocoder, is_kernel=backend.kernels.fuses)

    def new_state(self, slots: int, max_chunk: int) -> MimiState:
        spec = self._spec
        zeros = self._upsample.new_zeros
        cache = self._transformer.new_cache(slots, spec.sliding_window - 1 + self._stride * max_chunk)
        first, blocks, last, _ = self._vocoder
        convs = first, *(conv for block in blocks for conv in block), last
        return MimiState(
            last_frame=zeros(slots, 1, spec.hidden_size),
            cache=cache,
            cache_views=self._transformer.cache_views(cache),
            tables=torch.arange(slots, device=self._upsample.device)[:, None],
            tails=tuple(zeros(slots, conv.tail_length, conv.inputs) for conv in convs if conv.tail_length),
            max_chunk=max_chunk,
        )

    def prefill(self, batch: CodecBatch, state: MimiState) -> None:
        for start in range(0, batch.codes.shape[1], state.max_chunk):
            codes = batch.codes[:, start : start + state.max_chunk]
            self.decode(batch._replace(codes=codes, starts=batch.starts + start), state)

    def decode(self, batch: CodecBatch, state: MimiState) -> Tensor:
        continued = batch.starts > 0
        history = History(iter([state.last_frame]), batch.slots, continued, batch.codes.shape[1])
        x = self._time_steps(self.embed(batch.codes), history)

        size, time, width = x.shape
        positions = self._stride * batch.starts[:, None] + torch.arange(time, device=x.device)  # [batch, time]
        positions = positions.clamp(max=self._max_len - 1).flatten()  # a last chunk may run past the end
        slots = batch.slots.repeat_interleave(time)
        groups = torch.tensor([[size, time, self._spec.sliding_window - 1 + time]], device="cpu")
        attention = AttentionMetadata(state.tables, slots, positions, groups)
        x = self._transformer.last_state(x.flatten(0, 1), state.cache, attention)
        return self.vocode(x.view(size, time, width), state, batch.slots, continued)

    def vocode(self, x: Tensor, state: MimiState, slots: Tensor, continued: Tensor) -> Tensor:
        """The transformer's output [batch, time, width] -> samples [batch, samples]"""
        return self._run_vocoder(x, self._vocoder, state.tails, slots, continued)[0]

    @abc.abstractmethod
    def embed(self, frames: Tensor) -> Tensor:
        """A batch's codes or latents -> [batch, frames, width]"""

    def _time_steps(self, frames: Tensor, history: History) -> Tensor:
        """[batch, frames, width] -> [batch, time, width]"""
        # This is a depthwise transposed convolution, in which each time step mixes a frame with the one before.
        frames = prepend_tail(frames, history)[:, :, None]  # [batch, 1 + frames, 1, width]
        current, previous = self._upsample.unbind()
        return (frames[:, 1:] * current + frames[:, :-1] * previous).flatten(1, 2)


class MimiDecoder(FrameDecoder):
    """For frames that have the first `codebooks` of Mimi's codebooks."""

    def __init__(self, spec: MimiSpec, reader: Reader, codebooks: int, max_frames: int) -> None:
        super().__init__(spec, reader, "decoder.layers", MIMI_STRIDE, max_frames)
        self._num_semantic = spec.num_semantic_quantizers
        self._vectors, self._merge = _load_quantizer(spec, reader / "quantizer", codebooks)

    def embed(self, frames: Tensor) -> Tensor:
        """Codes past the audio's end are clamped."""
        codebooks = torch.arange(frames.shape[2], device=frames.device)
        vectors = self._vectors[codebooks, frames.clamp(0, self._vectors.shape[1] - 1)]
        semantic, acoustic = vectors.tensor_split([self._num_semantic], 2)
        return linear(torch.cat([semantic.sum(2), acoustic.sum(2)], 2), self._merge)


def run_vocoder(
    x: Annotated[Tensor, "rows", "time"], vocoder: Vocoder, tails: tuple[PerSlot, ...], slots: Rows, continued: Rows
) -> tuple[Tensor]:
    """[batch, time, width] -> samples [batch, samples]. Updates the `tails` of the `slots`."""
    history = History(iter(tails), slots, continued, frames=x.shape[1] // vocoder.stride)
    x = run_conv(x, vocoder.first, history)
    for block in vocoder.blocks:
        x = run_conv(x, block.upsample, history)
        x = run_conv(run_conv(x, block.narrow, history), block.widen, history, residual=x)
    return (run_conv(x, vocoder.last, history)[..., 0],)


def _load_quantizer(spec: MimiSpec, reader: Reader, codebooks: int) -> tuple[Tensor, Linear]:
    """All code vectors [codebooks, codes, dim], and the projection of the semantic and the acoustic ones' sums."""
    num_semantic = spec.num_semantic_quantizers
    vectors = []
    projections = []
    for kind, count in ("semantic", num_semantic), ("acoustic", codebooks - num_semantic):
        own = reader / f"{kind}_residual_vector_quantizer"
        vectors += [load_codebook(spec, own / f"layers.{i}.codebook") for i in range(count)]
        projections.append(own.stored("output_proj.weight", spec.hidden_size, spec.codebook_dim, 1)[..., 0])
    merge = reader.layer("output_proj", (spec.hidden_size, 2 * spec.codebook_dim), lambda: torch.cat(projections, 1))
    return torch.stack(vectors), merge


def _load_transformer(spec: MimiLayersSpec, reader: Reader, max_len: int) -> Decoder:
    dimensions = DecoderSpec(
        hidden_size=spec.hidden_size,
        intermediate_size=spec.intermediate_size,
        num_hidden_layers=spec.num_hidden_layers,
        num_attention_heads=spec.num_attention_heads,
        head_dim=spec.head_dim,
        max_position_embeddings=max_len,
        rms_norm_eps=spec.norm_eps,
        rope_theta=spec.rope_theta,
        rope_parameters=spec.rope_parameters,
    )
    features = DecoderFeatures(layer_scale=True, layer_norm=True, gelu_mlp=spec.hidden_act, final_norm=False)
    return Decoder(dimensions, features, reader, max_len, spec.sliding_window)


def _load_vocoder(spec: MimiLayersSpec, reader: Reader, stride: int) -> Vocoder:
    """The checkpoint numbers these layers in one list, in which each block's first activation counts too."""
    width = spec.num_filters << len(spec.upsampling_ratios)
    if spec.kernel_size == winograd.TAPS and stride >= _LONG_FRAME:
        first = load_long_conv(reader / "0", width, spec.hidden_size, dilation=1, snake=None)
    else:
        first = load_conv(reader / "0", width, spec.hidden_size, spec.kernel_size)
    blocks = []
    for i, ratio in enumerate(spec.upsampling_ratios):
        upsample = load_transposed(reader / str(3 * i + 2), width // 2, width, taps=2, stride=ratio, snake=None)
        width //= 2
        unit = reader / f"{3 * i + 3}.block"
        narrow = load_conv(unit / "1", width // spec.compress, width, spec.residual_kernel_size)
        widen = load_conv(unit / "3", width, width // spec.compress, taps=1)
        blocks.append(Block(*(conv._replace(elu=True) for conv in (upsample, narrow, widen))))
    last = load_last_conv(reader / str(3 * len(blocks) + 2), width, spec.last_kernel_size)
    return Vocoder(first, tuple(blocks), last._replace(elu=True), stride)
