"""An ECAPA-TDNN, which turns a recording's log-mel frames into one speaker embedding. Signals are [channels, time]."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.models.families.qwen3_speech.spec import SpeakerEncoderSpec
from omnirun.models.loading.reader import Reader

_WINDOW = 1024  # samples in one STFT frame
_HOP = 256  # samples from one frame to the next


class _Conv:
    """A convolution that keeps the length, by reflecting the signal at both ends."""

    def __init__(self, reader: Reader, outputs: int, inputs: int, taps: int = 1, dilation: int = 1) -> None:
        self._weight = reader.tensor("weight", outputs, inputs, taps)
        self._bias = reader.tensor("bias", outputs)
        self._dilation = dilation
        padding = (taps - 1) * dilation
        self._padding = (padding // 2, padding - padding // 2)

    def __call__(self, x: Tensor) -> Tensor:
        x = F.pad(x, self._padding, "reflect")
        return F.conv1d(x, self._weight, self._bias, dilation=self._dilation)


class _Block:
    """A residual Res2Net block with squeeze-and-excitation."""

    def __init__(self, spec: SpeakerEncoderSpec, reader: Reader, index: int) -> None:
        width = spec.enc_channels[index]
        groups = spec.enc_res2net_scale
        group_width = width // groups
        taps = spec.enc_kernel_sizes[index]
        dilation = spec.enc_dilations[index]
        self._tdnn1 = _Conv(reader / "tdnn1.conv", width, spec.enc_channels[index - 1])
        self._res2net = [
            _Conv(reader / f"res2net_block.blocks.{i}.conv", group_width, group_width, taps, dilation)
            for i in range(groups - 1)
        ]
        self._tdnn2 = _Conv(reader / "tdnn2.conv", width, width)
        self._squeeze = _Conv(reader / "se_block.conv1", spec.enc_se_channels, width)
        self._excite = _Conv(reader / "se_block.conv2", width, spec.enc_se_channels)

    def __call__(self, x: Tensor) -> Tensor:
        # The first group of channels passes unchanged. From the third on, each also gets the output of the one before.
        first_group, *groups = self._tdnn1(x).relu().chunk(len(self._res2net) + 1)
        outputs: list[Tensor] = []
        for conv, group in zip(self._res2net, groups, strict=True):
            if outputs:
                group = group + outputs[-1]
            outputs.append(conv(group).relu())
        y = self._tdnn2(torch.cat([first_group, *outputs])).relu()
        squeezed = self._squeeze(y.mean(1, keepdim=True)).relu()
        gate = self._excite(squeezed).sigmoid()  # [channels, 1]
        return x + y * gate


class SpeakerEncoder:
    def __init__(self, spec: SpeakerEncoderSpec, reader: Reader) -> None:
        self.sample_rate = spec.sample_rate
        self._filters = _mel_filters(spec.mel_dim, spec.sample_rate)
        first, *_, last = zip(spec.enc_channels, spec.enc_kernel_sizes, spec.enc_dilations, strict=True)
        first_width, first_taps, first_dilation = first
        width, last_taps, last_dilation = last
        self._first = _Conv(reader / "blocks.0.conv", first_width, spec.mel_dim, first_taps, first_dilation)
        self._blocks = [_Block(spec, reader / f"blocks.{i}", i) for i in range(1, len(spec.enc_channels) - 1)]
        self._aggregate = _Conv(reader / "mfa.conv", width, width, last_taps, last_dilation)
        self._attention_hidden = _Conv(reader / "asp.tdnn.conv", spec.enc_attention_channels, 3 * width)
        self._attention_scores = _Conv(reader / "asp.conv", width, spec.enc_attention_channels)
        self._project = _Conv(reader / "fc", spec.enc_dim, 2 * width)

    def __call__(self, samples: Tensor) -> Tensor:
        """[samples] -> [the talker's width]"""
        x = self._first(self._log_mels(samples)).relu()
        block_outputs = []
        for block in self._blocks:
            x = block(x)
            block_outputs.append(x)
        x = self._aggregate(torch.cat(block_outputs)).relu()  # [width, time]

        # Attentive statistics pooling: each frame is weighted, given its own values and those of the whole recording.
        time = x.shape[1]
        overall = _statistics(x, 1 / time).expand(-1, time)  # [2 * width, time]
        hidden = self._attention_hidden(torch.cat([x, overall])).relu().tanh()
        weights = self._attention_scores(hidden).softmax(1)  # [width, time]
        return self._project(_statistics(x, weights))[:, 0]

    def _log_mels(self, samples: Tensor) -> Tensor:
        """[samples] -> [mel bands, frames]"""
        padding = (_WINDOW - _HOP) // 2
        padded = F.pad(samples[None], (padding, padding), "reflect")[0]
        window = torch.hann_window(_WINDOW, dtype=padded.dtype, device=padded.device)
        frames = padded.unfold(0, _WINDOW, _HOP) * window  # [frames, _WINDOW]
        power: Tensor = torch.fft.rfft(frames).abs().square()
        magnitude = (power + 1e-9).sqrt()  # [frames, frequency bins]
        return (self._filters @ magnitude.T).clamp(min=1e-5).log()


def _statistics(x: Tensor, weights: Tensor | float) -> Tensor:
    """[2 * channels, 1]: each channel's weighted mean over time, then each one's standard deviation."""
    mean = (weights * x).sum(1, keepdim=True)
    variance = (weights * (x - mean).square()).sum(1, keepdim=True)
    return torch.cat([mean, variance.clamp(min=1e-12).sqrt()])


def _mel_filters(bands: int, rate: int) -> Tensor:
    """[bands, frequency bins]: triangular filters of equal area, evenly spaced on Slaney's mel scale.

    That scale has 15 mels up to 1 kHz, and then 27 more for each factor of 6.4.
    """
    mels = torch.linspace(0, 15 + 27 * math.log(rate / 2000, 6.4), bands + 2, dtype=torch.float64, device="cpu")
    edges = torch.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))[:, None]
    low = edges[:-2]  # [bands, 1], in Hz
    peak = edges[1:-1]
    high = edges[2:]
    bins = torch.linspace(0, rate / 2, _WINDOW // 2 + 1, dtype=torch.float64, device="cpu")
    rising = (bins - low) / (peak - low)
    falling = (high - bins) / (high - peak)
    triangles = torch.minimum(rising, falling).clamp(min=0)
    return (triangles * 2 / (high - low)).float()
