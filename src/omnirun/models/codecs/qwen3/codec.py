"""The codec's decoder: frames of codes to samples, in chunks that add up to exactly one whole decode."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from omnirun.kernels.linear import Linear, linear
from omnirun.models.codecs.qwen3.vocoder import (
    History,
    Vocoder,
    load_conv,
    load_vocoder,
    new_tails,
    reach,
    run_conv,
    run_vocoder,
)
from omnirun.models.families.qwen3_speech.spec import CodecDecoderSpec, CodecSpec, VocoderSpec
from omnirun.models.layers.decoder import AttentionMetadata, Cache, Decoder, DecoderFeatures
from omnirun.models.loading.weights import Reader


class CodecState(NamedTuple):
    """What each slot remembers. A slot needs no reset: decoding from frame 0 ignores what is there."""

    pre_conv_tail: Tensor  # [slots, 2, channels]
    cache: Cache  # a ring of one block for each slot
    tables: Tensor  # [slots, 1]
    tails: tuple[Tensor, ...]  # [slots, rows, channels] for each convolution of the vocoder

    def per_slot(self) -> list[Tensor]:
        """All that must move with a request from one slot to another."""
        return [self.pre_conv_tail, *(half for piece in self.cache for layer in piece for half in layer), *self.tails]


class Entry(Protocol):
    """What comes before a codec's transformer, and the one layer that may follow it."""

    @property
    def vectors(self) -> Tensor:
        """[codebooks, codebook_size, width]"""

    @property
    def tail_channels(self) -> int: ...

    @property
    def leave(self) -> Linear | None: ...

    def __call__(self, vectors: Tensor, history: History) -> Tensor:
        """[batch, frames, codebooks, width] -> [batch, frames, the transformer's width]"""


class _SplitQuantizer:
    def __init__(self, spec: CodecDecoderSpec, reader: Reader) -> None:
        first, rest, inner = reader / "quantizer.rvq_first", reader / "quantizer.rvq_rest", reader / "pre_transformer"
        others = (_load_codebook(spec, rest, i) for i in range(spec.num_quantizers - 1))
        self.vectors, self.tail_channels = torch.stack([_load_codebook(spec, first, 0), *others]), spec.codebook_dim
        shape = spec.codebook_dim, spec.codebook_dim // 2, 1
        merge = torch.cat([r.tensor("output_proj.weight", *shape)[..., 0] for r in (first, rest)], 1)
        self._merge = reader.layer("quantizer.output_proj", (len(merge), merge.shape[1]), lambda: merge)
        self._pre_conv = load_conv(reader / "pre_conv", spec.latent_dim, spec.codebook_dim, taps=3)
        self._enter = (inner / "input_proj").linear(spec.hidden_size, spec.latent_dim, bias=True)
        self.leave = (inner / "output_proj").linear(spec.latent_dim, spec.hidden_size, bias=True)

    def __call__(self, vectors: Tensor, history: History) -> Tensor:
        x = linear(torch.cat([vectors[:, :, 0], vectors[:, :, 1:].sum(2)], 2), self._merge)
        return linear(run_conv(x, self._pre_conv, history), self._enter)


class Codec:
    def __init__(
        self, spec: VocoderSpec, reader: Reader, entry: Entry, vocoder: Vocoder, sample_rate: int, max_frames: int
    ) -> None:
        self.sample_rate, self.codebooks = sample_rate, spec.num_quantizers
        self.samples_per_frame = math.prod(spec.upsampling_ratios) * math.prod(spec.upsample_rates)
        self.delay = vocoder.last.dropped  # samples at the start of an utterance that are no part of it
        self.matrix_dtype = reader.backend.matrix_dtype or reader.backend.dtype
        self.vocoder_reach = reach(vocoder)
        self._spec, self._max_frames, self._device = spec, max_frames, reader.backend.device
        self._entry, self._vocoder, self._run_vocoder = entry, vocoder, reader.backend.compile(run_vocoder)
        inner = reader / "pre_transformer"
        self._transformer = Decoder(spec, DecoderFeatures(layer_scale=True), inner, max_frames, spec.sliding_window)

    def new_state(self, slots: int, max_chunk: int) -> CodecState:
        return CodecState(
            pre_conv_tail=torch.zeros(slots, 2, self._entry.tail_channels, dtype=torch.float32, device=self._device),
            cache=self._transformer.new_cache(slots, self._spec.sliding_window - 1 + max_chunk),
            tables=torch.arange(slots, device=self._device)[:, None],
            tails=new_tails(self._vocoder, slots),
        )

    def decode(self, codes: Tensor, state: CodecState, slots: Tensor, starts: Tensor) -> Tensor:
        """Continue each slot's audio from frame `starts`. [batch, frames, codebooks] -> [batch, samples]

        Decoding is causal, so a chunk may end in filler: codes and positions out of range are clamped.
        """
        latent = self.hear(codes, state, slots, starts)
        return self._run_vocoder(latent, self._vocoder, state.tails, slots, starts > 0)[0]

    def hear(self, codes: Tensor, state: CodecState, slots: Tensor, starts: Tensor) -> Tensor:
        """`decode` without the vocoder, whose state is right again once `vocoder_reach` more frames are decoded."""
        (batch, frames, _), entry = codes.shape, self._entry
        books = torch.arange(self.codebooks, device=self._device)
        vectors = entry.vectors[books, codes.clamp(0, self._spec.codebook_size - 1)]
        x = entry(vectors, History(iter([state.pre_conv_tail]), slots, starts > 0))

        positions = (starts[:, None] + torch.arange(frames, device=self._device)).clamp(max=self._max_frames - 1)
        groups = torch.tensor([[batch, frames, self._spec.sliding_window - 1 + frames]], device="cpu")
        placement = AttentionMetadata(state.tables, slots.repeat_interleave(frames), positions.flatten(), groups)
        x = self._transformer(x.flatten(0, 1), state.cache, placement)[-1]
        return (x if entry.leave is None else linear(x, entry.leave)).view(batch, frames, -1)


def load_codec(config: CodecSpec, reader: Reader, max_frames: int) -> Codec:
    spec = config.decoder_config
    entry, vocoder = _SplitQuantizer(spec, reader), load_vocoder(spec, reader, spec.latent_dim)
    return Codec(spec, reader, entry, vocoder, config.output_sample_rate, max_frames)


def _load_codebook(spec: CodecDecoderSpec, reader: Reader, index: int) -> Tensor:
    book = reader / f"vq.layers.{index}._codebook"
    usage = book.tensor("cluster_usage", spec.codebook_size).clamp(min=1e-5)
    return book.tensor("embedding_sum", spec.codebook_size, spec.codebook_dim // 2) / usage[:, None]
