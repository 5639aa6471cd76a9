"""The codec's decoder: frames of codes to samples, in chunks that add up to exactly one whole decode."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from omnirun.kernels.linear import Linear, linear
from omnirun.models.api import CodecBatch
from omnirun.models.codecs.qwen3.spec import CodecDecoderSpec, CodecSpec, VocoderSpec
from omnirun.models.codecs.qwen3.vocoder import (
    Bounds,
    Vocoder,
    for_latents,
    load_vocoder,
    new_tails,
    reach,
    run_vocoder,
)
from omnirun.models.layers.backbone import AttentionMetadata, Cache
from omnirun.models.layers.conv import History, load_conv, run_conv
from omnirun.models.layers.decoder import Decoder
from omnirun.models.layers.decoder_layer import DecoderFeatures
from omnirun.models.loading.reader import Reader

# Engines within these bounds share one build of the vocoder. At the published size, all of its indices fit 32 bits.
_USUAL_BOUNDS = Bounds(slots=1024, frames=8)


class CodecState(NamedTuple):
    """What each slot remembers. A slot needs no reset: decoding from frame 0 ignores what is there."""

    pre_conv_tail: Tensor  # [slots, 2, channels]
    cache: Cache  # a ring of one block for each slot
    cache_views: list[Tensor]
    tables: Tensor  # [slots, 1]
    tails: tuple[Tensor, ...]  # [slots, rows, channels] for each convolution of the vocoder
    max_chunk: int  # the most frames in one call that the ring has room for
    bounds: Bounds | None  # None on a CPU, where one build serves every size

    def per_slot(self) -> list[Tensor]:
        return [self.pre_conv_tail, *self.cache_views, *self.tails]


class Entry(Protocol):
    """What comes before a codec's transformer, and the one layer that may follow it."""

    @property
    def vectors(self) -> Tensor:
        """[codebooks, codebook_size, width]"""

    @property
    def tail_channels(self) -> int: ...

    @property
    def output_proj(self) -> Linear | None: ...

    def __call__(self, vectors: Tensor, history: History) -> Tensor:
        """[batch, frames, codebooks, width] -> [batch, frames, the transformer's width]"""


class _SplitQuantizer:
    """Qwen3-TTS's entry. Codebook zero and the sum of the others are projected apart, added, and convolved."""

    def __init__(self, spec: CodecDecoderSpec, reader: Reader) -> None:
        first = reader / "quantizer.rvq_first"
        rest = reader / "quantizer.rvq_rest"
        others = (_load_codebook(spec, rest, i) for i in range(spec.num_quantizers - 1))
        self.vectors = torch.stack([_load_codebook(spec, first, 0), *others])
        self.tail_channels = spec.codebook_dim

        shape = spec.codebook_dim, spec.codebook_dim // 2, 1
        merge = torch.cat([half.tensor("output_proj.weight", *shape)[..., 0] for half in (first, rest)], 1)
        self._merge = reader.layer("quantizer.output_proj", (len(merge), merge.shape[1]), lambda: merge)
        self._pre_conv = load_conv(reader / "pre_conv", spec.latent_dim, spec.codebook_dim, taps=3)
        transformer = reader / "pre_transformer"
        self._input_proj = (transformer / "input_proj").linear(spec.hidden_size, spec.latent_dim, bias=True)
        self.output_proj = (transformer / "output_proj").linear(spec.latent_dim, spec.hidden_size, bias=True)

    def __call__(self, vectors: Tensor, history: History) -> Tensor:
        x = linear(torch.cat([vectors[:, :, 0], vectors[:, :, 1:].sum(2)], 2), self._merge)
        return linear(run_conv(x, self._pre_conv, history), self._input_proj)


class Codec:
    """A StreamingCodec: codebooks, a transformer with a sliding window, and a vocoder. All of it is causal."""

    lookahead = 0

    def __init__(
        self, spec: VocoderSpec, reader: Reader, entry: Entry, vocoder: Vocoder, sample_rate: int, max_frames: int
    ) -> None:
        self.sample_rate = sample_rate
        self.samples_per_frame = math.prod(spec.upsampling_ratios) * math.prod(spec.upsample_rates)
        self.delay = vocoder.last.dropped
        self._spec = spec
        self._max_frames = max_frames
        self._device = reader.backend.device
        self._entry = entry
        self._vocoder = vocoder
        # Kernels that fuse each convolution leave the compiler too little to be worth its time.
        self._run_vocoder = reader.backend.compile(run_vocoder, is_kernel=reader.backend.kernels.fuses)
        features = DecoderFeatures(layer_scale=True)
        self._transformer = Decoder(spec, features, reader / "pre_transformer", max_frames, spec.sliding_window)

    def new_state(self, slots: int, max_chunk: int) -> CodecState:
        cache = self._transformer.new_cache(slots, self._spec.sliding_window - 1 + max_chunk)
        bounds = Bounds(max(slots, _USUAL_BOUNDS.slots), max(max_chunk, _USUAL_BOUNDS.frames))
        return CodecState(
            pre_conv_tail=torch.zeros(slots, 2, self._entry.tail_channels, dtype=torch.float32, device=self._device),
            cache=cache,
            cache_views=self._transformer.cache_views(cache),
            tables=torch.arange(slots, device=self._device)[:, None],
            tails=new_tails(self._vocoder, slots),
            max_chunk=max_chunk,
            bounds=bounds if self._device.type == "cuda" else None,
        )

    def prefill(self, batch: CodecBatch, state: CodecState) -> None:
        """The vocoder is most of the cost and remembers only a few frames, so only the last ones go through it."""
        frames = batch.codes.shape[1]
        forgotten = max(frames - reach(self._vocoder), 0)
        for start in range(0, forgotten, state.max_chunk):
            self._latents(_frames_of(batch, start, min(start + state.max_chunk, forgotten)), state)
        for start in range(forgotten, frames, state.max_chunk):
            self.decode(_frames_of(batch, start, start + state.max_chunk), state)

    def decode(self, batch: CodecBatch, state: CodecState) -> Tensor:
        latents = self._latents(batch, state)
        return self._run_vocoder(latents, self._vocoder, state.tails, batch.slots, batch.starts > 0, state.bounds)[0]

    def _latents(self, batch: CodecBatch, state: CodecState) -> Tensor:
        """The vocoder's input, [batch, frames, channels]. Codes and positions past the audio's end are clamped."""
        spec = self._spec
        entry = self._entry
        size, frames, _ = batch.codes.shape
        codebooks = torch.arange(spec.num_quantizers, device=self._device)
        vectors = entry.vectors[codebooks, batch.codes.clamp(0, spec.codebook_size - 1)]
        x = entry(vectors, History(iter([state.pre_conv_tail]), batch.slots, batch.starts > 0, frames))

        positions = batch.starts[:, None] + torch.arange(frames, device=self._device)  # [batch, frames]
        positions = positions.clamp(max=self._max_frames - 1)
        groups = torch.tensor([[size, frames, spec.sliding_window - 1 + frames]], device="cpu")
        attention = AttentionMetadata(state.tables, batch.slots.repeat_interleave(frames), positions.flatten(), groups)
        x = self._transformer(x.flatten(0, 1), state.cache, attention)[-1]
        if entry.output_proj is not None:
            x = linear(x, entry.output_proj)
        return x.view(size, frames, -1)


def _frames_of(batch: CodecBatch, start: int, stop: int) -> CodecBatch:
    return batch._replace(codes=batch.codes[:, start:stop], starts=batch.starts + start)


def load_codec(config: CodecSpec, reader: Reader, max_frames: int) -> Codec:
    spec = config.decoder_config
    entry = _SplitQuantizer(spec, for_latents(reader, spec.latent_dim))
    vocoder = load_vocoder(spec, reader, spec.latent_dim)
    return Codec(spec, reader, entry, vocoder, config.output_sample_rate, max_frames)


def _load_codebook(spec: CodecDecoderSpec, reader: Reader, index: int) -> Tensor:
    book = reader / f"vq.layers.{index}._codebook"
    usage = book.tensor("cluster_usage", spec.codebook_size).clamp(min=1e-5)
    return book.tensor("embedding_sum", spec.codebook_size, spec.codebook_dim // 2) / usage[:, None]
