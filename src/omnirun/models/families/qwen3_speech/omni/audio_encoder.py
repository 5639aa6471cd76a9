"""Turns a recording into the thinker's embeddings.

Attention stays within windows of 8 s, so each window is a feature of its own: that bounds the work of a step, and
lets a recording of any length pass through a small cache.
"""

import functools
import math
from typing import Any, NamedTuple

import soxr
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from omnirun.audio.recordings import Reference
from omnirun.kernels.attention import SDPA_BACKENDS
from omnirun.kernels.linear import Linear, linear
from omnirun.models.families.qwen3_speech.omni.spec import AudioEncoderSpec, MelSpec
from omnirun.models.loading.reader import Reader
from omnirun.request.prepared import Feature

_STRIDE = 8  # mel frames for each token: each of the three convolutions halves the length


class _Affine(NamedTuple):
    weight: Tensor
    bias: Tensor


class _Layer(NamedTuple):
    attention_norm: _Affine
    qkv: Linear
    out: Linear
    mlp_norm: _Affine
    fc1: Linear
    fc2: Linear


class AudioEncoder:
    """`features` cuts a recording into windows of mel frames on the host, and a call encodes one window."""

    def __init__(self, spec: AudioEncoderSpec, mel: MelSpec, reader: Reader) -> None:
        self._spec = spec
        self._mel = mel
        self._chunk_frames = 2 * spec.n_window  # the convolutions and the position embeddings see one chunk at a time
        width = spec.d_model
        channels = spec.downsample_hidden_size
        self._convs = [
            _affine(reader / "conv2d1", channels, 1, 3, 3),
            _affine(reader / "conv2d2", channels, channels, 3, 3),
            _affine(reader / "conv2d3", channels, channels, 3, 3),
        ]
        self._conv_out = (reader / "conv_out").linear(width, channels * _downsampled(spec.num_mel_bins))
        inv_freq = torch.exp(-math.log(10_000) / (width // 2 - 1) * torch.arange(width // 2).float())
        angles = torch.arange(_downsampled(self._chunk_frames))[:, None] * inv_freq
        self._positions = torch.cat([angles.sin(), angles.cos()], 1).to(reader.backend.device, reader.backend.dtype)
        self._layers = [_load_layer(spec, reader / f"layers.{i}") for i in range(spec.encoder_layers)]
        self._norm = _affine(reader / "ln_post", width)
        self._proj1 = (reader / "proj1").linear(width, width, bias=True)
        self._proj2 = (reader / "proj2").linear(spec.output_dim, width, bias=True)

    def features(self, recording: Reference, start: int) -> list[Feature]:
        """One feature for each window of a recording that begins at position `start` of the prompt.

        This runs on the host. A feature's data is [chunks, mel bins, frames], and the last chunk is padded with zeros.
        """
        rate = self._mel.sampling_rate
        samples = recording.samples
        if recording.rate != rate:
            samples = soxr.resample(samples, recording.rate, rate)
        batch = self._extractor(samples, sampling_rate=rate, padding="longest", truncation=False, return_tensors="pt")
        mel = batch["input_features"][0]  # [mel bins, frames]

        chunks_per_window = max(self._spec.n_window_infer // self._chunk_frames, 1)
        chunk_frames = min(self._chunk_frames, mel.shape[1])  # a recording shorter than one chunk is not padded
        features = []
        for window in mel.split(chunks_per_window * self._chunk_frames, 1):
            whole_chunks, extra_frames = divmod(window.shape[1], chunk_frames)
            padded = F.pad(window, (0, -extra_frames % chunk_frames))
            data = padded.unflatten(1, (-1, chunk_frames)).transpose(0, 1)
            length = whole_chunks * _downsampled(chunk_frames) + _downsampled(extra_frames)
            features.append(Feature.of(start, length, data))
            start += length
        return features

    def __call__(self, data: Tensor, length: int) -> Tensor:
        """A feature's data [chunks, mel bins, frames] -> its embeddings [length, the thinker's width]."""
        x = data[:, None]  # [chunks, channels, mel bins, frames]
        for conv in self._convs:
            x = F.gelu(_halving_conv(x, conv))
        x = linear(x.permute(0, 3, 1, 2).flatten(2), self._conv_out)  # [chunks, tokens, width]
        x = x + self._positions[: x.shape[1]]
        x = x.flatten(0, 1)[:length]  # [length, width], without the last chunk's padding
        for layer in self._layers:
            qkv = linear(_normed(x, layer.attention_norm), layer.qkv)
            qkv = qkv.view(1, length, 3, self._spec.encoder_attention_heads, -1)
            query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each [1, heads, length, dim]
            with sdpa_kernel(SDPA_BACKENDS):
                attended = F.scaled_dot_product_attention(query, key, value)[0]
            x = x + linear(attended.transpose(0, 1).flatten(1), layer.out)
            hidden = F.gelu(linear(_normed(x, layer.mlp_norm), layer.fc1))
            x = x + linear(hidden, layer.fc2)
        hidden = F.gelu(linear(_normed(x, self._norm), self._proj1))
        return linear(hidden, self._proj2)

    @functools.cached_property
    def _extractor(self) -> Any:
        from transformers import WhisperFeatureExtractor

        mel = self._mel
        return WhisperFeatureExtractor(self._spec.num_mel_bins, mel.sampling_rate, mel.hop_length, n_fft=mel.n_fft)


def _downsampled(size: int) -> int:
    """What the convolutions leave of this many frames or mel bins."""
    return -(-size // _STRIDE)


def _halving_conv(x: Tensor, conv: _Affine) -> Tensor:
    """A 3x3 convolution with stride 2, over [chunks, channels, mel bins, frames]."""
    if not (x.is_cuda and x.dtype == torch.float32):
        return F.conv2d(x, conv.weight, conv.bias, stride=2, padding=1)
    # cuDNN would round float32 to TF32's 10 bits, unless a setting of the whole process says not to. cuBLAS does not.
    patches = F.unfold(x, 3, stride=2, padding=1)  # [chunks, channels * 9, output bins * output frames]
    y = conv.weight.flatten(1) @ patches + conv.bias[:, None]
    return y.view(*y.shape[:2], (x.shape[2] + 1) // 2, -1)


def _normed(x: Tensor, norm: _Affine) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias)


def _affine(reader: Reader, *shape: int) -> _Affine:
    return _Affine(reader.tensor("weight", *shape), reader.tensor("bias", shape[0]))


def _load_layer(spec: AudioEncoderSpec, reader: Reader) -> _Layer:
    width = spec.d_model
    attention = reader / "self_attn"
    return _Layer(
        attention_norm=_affine(reader / "self_attn_layer_norm", width),
        qkv=attention.joined({"q_proj": width, "k_proj": width, "v_proj": width}, width, bias=True),
        out=(attention / "out_proj").linear(width, width, bias=True),
        mlp_norm=_affine(reader / "final_layer_norm", width),
        fc1=(reader / "fc1").linear(spec.encoder_ffn_dim, width, bias=True),
        fc2=(reader / "fc2").linear(width, spec.encoder_ffn_dim, bias=True),
    )
