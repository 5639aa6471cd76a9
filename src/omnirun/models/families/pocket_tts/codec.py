"""Pocket TTS's codec: Mimi's layers, with a continuous latent in the place of the quantizer."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels.linear import linear
from omnirun.models.api import CodecBatch
from omnirun.models.codecs.mimi.decoder import FrameDecoder, MimiState
from omnirun.models.codecs.mimi.encoder import LatentEncoder
from omnirun.models.families.pocket_tts.spec import CodecSpec, PauseSpec
from omnirun.models.loading.reader import Reader

# The CPU kernels decode this many frames at once. More would push their signals out of the cache, and take memory.
_CACHED_FRAMES = 8


class PocketDecoder(FrameDecoder):
    """The StreamingCodec. It fades each utterance in, since a fresh state begins with a click."""

    def __init__(self, spec: CodecSpec, reader: Reader, max_frames: int, fade_in_s: float) -> None:
        super().__init__(spec, reader / "decoder", "decoder_seanet.layers", spec.latent_stride, max_frames)
        exact = reader.with_backend(matrix_dtype=None)
        shape = spec.hidden_size, spec.latent_dim
        read = exact.deferred("latent_proj.weight", *shape, 1)
        self._projection = exact.layer("latent_proj", shape, lambda: read()[..., 0])
        self._fade_samples = int(fade_in_s * spec.sampling_rate)
        self._is_fused = reader.backend.kernels.fuses

    def embed(self, frames: Tensor) -> Tensor:
        return linear(frames, self._projection)

    def decode(self, batch: CodecBatch, state: MimiState) -> Tensor:
        size, frames, _ = batch.codes.shape
        most_requests = max(_CACHED_FRAMES // frames, 1)
        if self._is_fused and size > most_requests:
            pieces = zip(*(x.split(most_requests) for x in batch), strict=True)
            return torch.cat([self.decode(CodecBatch(*piece), state) for piece in pieces])
        samples = super().decode(batch, state)
        head = samples[:, : self._fade_samples]
        offsets = torch.arange(head.shape[1], device=head.device)
        positions = batch.starts[:, None] * self.samples_per_frame + offsets  # [batch, samples]
        head *= (positions / max(self._fade_samples - 1, 1)).clamp(max=1)
        return samples

    def vocode(self, x: Tensor, state: MimiState, slots: Tensor, continued: Tensor) -> Tensor:
        if not self._is_fused:
            return super().vocode(x, state, slots, continued)
        first, *later = x.split(_CACHED_FRAMES * self._stride, 1)
        pieces = [super().vocode(first, state, slots, continued)]
        for piece in later:  # Each continues the one before it, even at the start of an utterance.
            pieces.append(super().vocode(piece, state, slots, torch.ones_like(continued)))
        return torch.cat(pieces, 1)


class PocketEncoder:
    """Turns a recording into the latents of a voice."""

    def __init__(self, spec: CodecSpec, reader: Reader, pause: PauseSpec) -> None:
        self.sample_rate = spec.sampling_rate
        self._samples_per_frame = spec.latent_stride * math.prod(spec.upsampling_ratios)
        self._pause = pause
        self._encoder = LatentEncoder(spec, reader, "encoder_seanet.layers", spec.latent_stride, spec.latent_dim)

    def __call__(self, samples: Tensor) -> Tensor:
        """[samples] -> [frames, latent_dim]"""
        if self._pause.end_on_pause:
            samples = self._end_on_pause(samples)
        return self._encoder(F.pad(samples, (0, -len(samples) % self._samples_per_frame)))

    def _end_on_pause(self, samples: Tensor) -> Tensor:
        """The model would continue a recording that ends in speech, and start late after one that ends in silence."""
        pause = self._pause
        size = max(int(pause.analysis_frame_duration * self.sample_rate), 1)
        if len(samples) < size:
            return samples
        loudness = samples.unfold(0, size, size).square().mean(1).sqrt()
        decibels = 20 * torch.log10(loudness + 1e-12)
        last_loud = int((decibels > decibels.max() - pause.silence_floor_db).nonzero()[-1])
        kept = samples[: (last_loud + 1) * size].clone()
        fade = min(int(pause.fade_out_duration * self.sample_rate), len(kept))
        kept[len(kept) - fade :] *= torch.linspace(1, 0, fade)
        return F.pad(kept, (0, int(pause.pause_duration * self.sample_rate)))
