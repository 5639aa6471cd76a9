"""From a recording to the thinker's embeddings.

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

from omnirun.kernels.linear import Linear, linear
from omnirun.models.families.qwen3_speech.omni.spec import AudioEncoderSpec, MelSpec
from omnirun.models.loading.weights import Reader
from omnirun.request.prepared import Feature
from omnirun.request.reference import Reference

_STRIDE = 8  # mel frames for each token, from three convolutions


class _Affine(NamedTuple):
    weight: Tensor
    bias: Tensor


class _Layer(NamedTuple):
    attention_norm: _Affine
    qkv: Linear
    out: Linear
    mlp_norm: _Affine
    widen: Linear
    narrow: Linear


class AudioEncoder:
    def __init__(self, spec: AudioEncoderSpec, mel: MelSpec, reader: Reader) -> None:
        self._spec, self._mel, self._chunk = spec, mel, 2 * spec.n_window
        width, channels = spec.d_model, spec.downsample_hidden_size
        self._convs = [_affine(reader / f"conv2d{i}", channels, channels if i > 1 else 1, 3, 3) for i in (1, 2, 3)]
        self._enter = (reader / "conv_out").linear(width, channels * _tokens(spec.num_mel_bins))
        speeds = torch.exp(-math.log(10_000) / (width // 2 - 1) * torch.arange(width // 2).float())
        angles = torch.arange(_tokens(self._chunk))[:, None] * speeds
        self._positions = torch.cat([angles.sin(), angles.cos()], 1).to(reader.backend.device, reader.backend.dtype)
        self._layers = [_load_layer(spec, reader / f"layers.{i}") for i in range(spec.encoder_layers)]
        self._norm = _affine(reader / "ln_post", width)
        self._widen = (reader / "proj1").linear(width, width, bias=True)
        self._leave = (reader / "proj2").linear(spec.output_dim, width, bias=True)

    def features(self, recording: Reference, start: int) -> list[Feature]:
        """On the host. A feature's data is [chunks, mel bins, frames], and the last chunk is padded with zeros."""
        rate, samples = self._mel.sampling_rate, recording.samples
        samples = samples if recording.rate == rate else soxr.resample(samples, recording.rate, rate)
        heard = self._extractor(samples, sampling_rate=rate, padding="longest", truncation=False, return_tensors="pt")
        mel, features = heard["input_features"][0], []
        chunk = min(self._chunk, mel.shape[1])
        for window in mel.split(max(self._spec.n_window_infer // self._chunk, 1) * self._chunk, 1):
            whole, rest = divmod(window.shape[1], chunk)
            data = F.pad(window, (0, -rest % chunk)).unflatten(1, (-1, chunk)).transpose(0, 1)
            features.append(Feature.of(start, whole * _tokens(chunk) + _tokens(rest), data))
            start += features[-1].length
        return features

    def __call__(self, data: Tensor, length: int) -> Tensor:
        x = data[:, None]
        for conv in self._convs:
            x = F.gelu(F.conv2d(x, *conv, stride=2, padding=1))
        x = linear(x.permute(0, 3, 1, 2).flatten(2), self._enter)
        x = (x + self._positions[: x.shape[1]]).flatten(0, 1)[:length]
        for layer in self._layers:
            qkv = linear(_normed(x, layer.attention_norm), layer.qkv)
            query, key, value = qkv.view(1, length, 3, self._spec.encoder_attention_heads, -1).permute(2, 0, 3, 1, 4)
            x = x + linear(F.scaled_dot_product_attention(query, key, value)[0].transpose(0, 1).flatten(1), layer.out)
            x = x + linear(F.gelu(linear(_normed(x, layer.mlp_norm), layer.widen)), layer.narrow)
        return linear(F.gelu(linear(_normed(x, self._norm), self._widen)), self._leave)

    @functools.cached_property
    def _extractor(self) -> Any:
        from transformers import WhisperFeatureExtractor

        mel = self._mel
        return WhisperFeatureExtractor(self._spec.num_mel_bins, mel.sampling_rate, mel.hop_length, n_fft=mel.n_fft)


def _tokens(frames: int) -> int:
    return -(-frames // _STRIDE)


def _normed(x: Tensor, norm: _Affine) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], *norm)


def _affine(reader: Reader, *shape: int) -> _Affine:
    return _Affine(reader.tensor("weight", *shape), reader.tensor("bias", shape[0]))


def _load_layer(spec: AudioEncoderSpec, reader: Reader) -> _Layer:
    width, attention = spec.d_model, reader / "self_attn"
    return _Layer(
        attention_norm=_affine(reader / "self_attn_layer_norm", width),
        qkv=attention.joined(dict.fromkeys(("q_proj", "k_proj", "v_proj"), width), width, bias=True),
        out=(attention / "out_proj").linear(width, width, bias=True),
        mlp_norm=_affine(reader / "final_layer_norm", width),
        widen=(reader / "fc1").linear(spec.encoder_ffn_dim, width, bias=True),
        narrow=(reader / "fc2").linear(width, spec.encoder_ffn_dim, bias=True),
    )
