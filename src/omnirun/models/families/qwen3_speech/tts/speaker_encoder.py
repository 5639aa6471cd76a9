"""An ECAPA-TDNN over log-mel frames: a recording's speaker as one vector. Signals are [channels, time]."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.models.families.qwen3_speech.spec import SpeakerEncoderSpec
from omnirun.models.loading.weights import Reader

_WINDOW, _HOP = 1024, 256


class _Conv:
    """Centred, with mirrored borders."""

    def __init__(self, reader: Reader, outputs: int, inputs: int, taps: int = 1, dilation: int = 1) -> None:
        self._weight, self._bias = reader.tensor("weight", outputs, inputs, taps), reader.tensor("bias", outputs)
        self._dilation, self._reach = dilation, (taps - 1) * dilation

    def __call__(self, x: Tensor) -> Tensor:
        x = F.pad(x, (self._reach // 2, self._reach - self._reach // 2), "reflect")
        return F.conv1d(x, self._weight, self._bias, dilation=self._dilation)


class _Block:
    def __init__(self, spec: SpeakerEncoderSpec, reader: Reader, index: int) -> None:
        width, groups = spec.enc_channels[index], spec.enc_res2net_scale
        shape = width // groups, width // groups, spec.enc_kernel_sizes[index], spec.enc_dilations[index]
        self._enter = _Conv(reader / "tdnn1.conv", width, spec.enc_channels[index - 1])
        self._ladder = [_Conv(reader / f"res2net_block.blocks.{i}.conv", *shape) for i in range(groups - 1)]
        self._leave = _Conv(reader / "tdnn2.conv", width, width)
        self._squeeze = _Conv(reader / "se_block.conv1", spec.enc_se_channels, width)
        self._excite = _Conv(reader / "se_block.conv2", width, spec.enc_se_channels)

    def __call__(self, x: Tensor) -> Tensor:
        untouched, *groups = self._enter(x).relu().chunk(len(self._ladder) + 1)
        rungs: list[Tensor] = []
        for conv, group in zip(self._ladder, groups, strict=True):
            rungs.append(conv(group + rungs[-1] if rungs else group).relu())
        y = self._leave(torch.cat([untouched, *rungs])).relu()
        return x + y * self._excite(self._squeeze(y.mean(1, keepdim=True)).relu()).sigmoid()


class SpeakerEncoder:
    def __init__(self, spec: SpeakerEncoderSpec, reader: Reader) -> None:
        self.sample_rate, self._filters = spec.sample_rate, _mel_filters(spec.mel_dim, spec.sample_rate)
        first, *_, last = zip(spec.enc_channels, spec.enc_kernel_sizes, spec.enc_dilations, strict=True)
        width, narrow = last[0], spec.enc_attention_channels
        self._first = _Conv(reader / "blocks.0.conv", first[0], spec.mel_dim, *first[1:])
        self._blocks = [_Block(spec, reader / f"blocks.{i}", i) for i in range(1, len(spec.enc_channels) - 1)]
        self._mix = _Conv(reader / "mfa.conv", width, *last)
        self._attend = _Conv(reader / "asp.tdnn.conv", narrow, 3 * width)
        self._score = _Conv(reader / "asp.conv", width, narrow)
        self._project = _Conv(reader / "fc", spec.enc_dim, 2 * width)

    def __call__(self, samples: Tensor) -> Tensor:
        """[samples] -> [the talker's width]"""
        depths = [self._first(self._log_mels(samples)).relu()]
        for block in self._blocks:
            depths.append(block(depths[-1]))
        x = self._mix(torch.cat(depths[1:])).relu()
        overall = _statistics(x, 1 / x.shape[1]).expand(-1, x.shape[1])
        weights = self._score(self._attend(torch.cat([x, overall])).relu().tanh()).softmax(1)
        return self._project(_statistics(x, weights))[:, 0]

    def _log_mels(self, samples: Tensor) -> Tensor:
        padded = F.pad(samples[None], [(_WINDOW - _HOP) // 2] * 2, "reflect")[0]
        window = torch.hann_window(_WINDOW, dtype=padded.dtype, device=padded.device)
        power: Tensor = torch.fft.rfft(padded.unfold(0, _WINDOW, _HOP) * window).abs().square()
        return (self._filters @ (power + 1e-9).sqrt().T).clamp(min=1e-5).log()


def _statistics(x: Tensor, weights: Tensor | float) -> Tensor:
    """[2 * channels, 1]: the weighted means, then the deviations."""
    mean = (weights * x).sum(1, keepdim=True)
    return torch.cat([mean, (weights * (x - mean).square()).sum(1, keepdim=True).clamp(min=1e-12).sqrt()])


def _mel_filters(bands: int, rate: int) -> Tensor:
    """Triangles of equal area on Slaney's scale: 15 mels up to 1 kHz, then 27 more for each factor of 6.4."""
    mels = torch.linspace(0, 15 + 27 * math.log(rate / 2000, 6.4), bands + 2, dtype=torch.float64, device="cpu")
    edges = torch.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))[:, None]
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    bins = torch.linspace(0, rate / 2, _WINDOW // 2 + 1, dtype=torch.float64, device="cpu")
    triangles = torch.minimum((bins - low) / (peak - low), (high - bins) / (high - peak)).clamp(min=0)
    return (triangles * 2 / (high - low)).float()
