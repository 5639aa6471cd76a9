"""A channel vocoder, written into the weights of a Qwen3-TTS codec decoder. Nothing here is trained.

The decoder's linear layers turn codes into band levels, its first ConvNeXt block expands those to
amplitudes, and its one transposed convolution overlap-adds a windowed carrier per band. Every other
layer passes its input through. Levels cross the two norms as a faint signal beside a constant +1, -1
pair, which fixes the norms' scale and so makes them linear.
"""

import math

import scipy.linalg
import torch
from torch import Tensor

from demo_voice.bands import BANDS, HARMONICS, NOISE_EDGES, STEPS
from demo_voice.codec import KNOTS, SHARPNESS, SLOPES, Codec
from demo_voice.decoder_layout import HOP, RATE, VALUES, WIDTH, codebook_name, shapes

ZERO = VALUES + 2  # a channel that stays empty, after the levels and the constant pair
FAINT = 2.0**-10
LOUDNESS = 6.5


def carriers() -> Tensor:
    """[BANDS, 2 * HOP], at unit power once overlap-added."""
    seconds = torch.arange(2 * HOP) / RATE
    window = torch.hann_window(2 * HOP)
    order = torch.arange(len(HARMONICS))[:, None]
    phases = math.pi * order**2 / (2 * len(HARMONICS))  # spread, to keep the peaks low
    tones = math.sqrt(2) * torch.cos(2 * math.pi * torch.tensor(HARMONICS).float()[:, None] * seconds + phases)
    hertz, edges = torch.fft.rfftfreq(2 * HOP, 1 / RATE), torch.tensor(NOISE_EDGES)[:, None]
    angles = 2 * math.pi * torch.rand(len(hertz), generator=torch.Generator().manual_seed(0))
    noise = torch.fft.irfft(torch.polar(((hertz >= edges[:-1]) & (hertz < edges[1:])).float(), angles))
    return torch.cat([tones * window, noise / noise.std(1, keepdim=True) * window.sqrt()])


def signs() -> Tensor:
    """[STEPS, BANDS]; flipping the noise carriers keeps their repetition from being heard as a pitch."""
    flips = torch.ones(STEPS, BANDS)
    flips[:, len(HARMONICS) :] = torch.tensor(scipy.linalg.circulant([1, 1, 1, -1])).repeat(1, 4)[:, 1:]
    return flips


def decoder_weights(codec: Codec, gain: Tensor) -> dict[str, Tensor]:
    """`gain` [BANDS] is the amplitude of one unit of `expand`."""
    weights = {name: torch.zeros(shape) for name, shape in shapes().items()}
    eye, spread = torch.eye(WIDTH), math.sqrt(2 / WIDTH)  # the RMS of the constant pair
    for code, rows in enumerate(codec.codebooks()):
        weights[f"{codebook_name(code)}.embedding_sum"][:] = rows
        weights[f"{codebook_name(code)}.cluster_usage"][:] = 1
    for group in ("rvq_first", "rvq_rest"):
        weights[f"quantizer.{group}.output_proj.weight"][:VALUES, :, 0] = codec.axes
    weights["pre_conv.conv.weight"][:VALUES, :, -1] = FAINT * torch.eye(VALUES)
    weights["pre_conv.conv.bias"][:ZERO] = torch.cat([FAINT * codec.mean, torch.tensor([1, -1])])
    weights["pre_transformer.input_proj.weight"][:] = eye
    weights["pre_transformer.norm.weight"][:] = spread
    weights["pre_transformer.output_proj.weight"][:] = eye

    weights["upsample.0.0.conv.weight"][:, :, 0] = eye
    weights["upsample.0.1.dwconv.conv.weight"][:, 0, -1] = 1
    weights["upsample.0.1.norm.weight"][:] = spread
    levels = (eye[:VALUES] - eye[ZERO]) / FAINT  # the zero channel undoes LayerNorm's centring
    units = len(KNOTS) * VALUES
    weights["upsample.0.1.pwconv1.weight"][:units] = SHARPNESS * levels.repeat(len(KNOTS), 1)
    weights["upsample.0.1.pwconv1.bias"][:units] = -SHARPNESS * KNOTS.repeat_interleave(VALUES)
    weights["upsample.0.1.pwconv2.weight"][:VALUES, :units] = torch.kron(SLOPES[None], torch.eye(VALUES))
    weights["upsample.0.1.gamma"][:] = 1

    for step, flips in enumerate(signs()):
        weights["upsample.1.0.conv.weight"][step * BANDS : (step + 1) * BANDS, :BANDS, step] = flips.diag()
    weights["decoder.0.conv.weight"][:, :BANDS, -1] = (LOUDNESS * gain).diag()
    weights["decoder.1.block.1.conv.weight"][:, 0] = carriers()
    weights["decoder.3.conv.weight"][0, 0, -1] = 1
    for snake in ("decoder.1.block.0", "decoder.2"):  # a low frequency and a large divisor leave x alone
        weights[f"{snake}.alpha"][:], weights[f"{snake}.beta"][:] = -8, 8
    return weights
