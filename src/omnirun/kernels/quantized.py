"""8-bit and 4-bit weights, and the product with them, for which the inputs are rounded to 8 bits too.

A weight is a signed byte times a scale, which a group of 64 inputs (32 at 4 bits) shares for each output. At 4 bits
the byte is one of 16 levels. Inputs get a scale for each group as well, so an outlier coarsens only its neighbours.

The layout is [panels, groups, bytes]. A panel is 32 outputs. A group's bytes are its 32 scales in bfloat16, then for
every four inputs each output's four bytes, plus 128. At 4 bits, the next four inputs lie in the bytes' high halves.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

PANEL = 32
# Fitted by Lloyd's method to groups of bell-shaped weights, each scaled so that its largest is near the first level.
_LEVELS = (-127, -97, -75, -59, -45, -32, -21, -10, 0, 11, 22, 34, 47, 61, 79, 104)
_LARGEST_AT = (-127, -118, -136, -145, -110, 120, 112, 104)  # the scalings that each group tries
_SLICE = 2**18  # weights quantized at a time, which bounds the memory and stays in the cache


def group_size(bits: int) -> int:
    return 8 * bits


def quantize(weight: Tensor, bits: int) -> Tensor:
    """[outputs, inputs], with whole groups of inputs"""
    rows = max(_SLICE // weight.shape[1] // PANEL, 1) * PANEL
    return torch.cat([_quantize_panels(some, bits) for some in weight.split(rows)])


def unpack(packed: Tensor) -> tuple[Tensor, Tensor]:
    """The signed bytes [padded outputs, groups, group] and their scales [padded outputs, groups], in float32."""
    scales = packed[..., : 2 * PANEL].contiguous().view(torch.bfloat16)
    codes = packed[..., 2 * PANEL :].unflatten(2, (-1, PANEL, 4))
    if codes.shape[2] == 4:
        levels = torch.tensor(_LEVELS, device=packed.device)[torch.cat([codes & 15, codes >> 4], 4).int()].float()
    else:
        levels = codes.float() - 128
    return levels.permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1), scales.transpose(1, 2).flatten(0, 1).float()


def quantized_linear(x: Tensor, packed: Tensor, outputs: int) -> Tensor:
    """[rows, inputs] -> [rows, outputs]"""
    levels, scales = unpack(packed)
    groups = x.float().unflatten(1, levels.shape[1:])
    steps = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
    rounded = ((groups / steps).round() * steps).flatten(1)
    return F.linear(rounded, (levels * scales[..., None]).flatten(1)[:outputs]).to(x.dtype)


def _quantize_panels(weight: Tensor, bits: int) -> Tensor:
    groups = F.pad(weight.float(), (0, 0, 0, -len(weight) % PANEL)).unflatten(1, (-1, group_size(bits)))
    codes, scales = (_round_to_bytes if bits == 8 else _round_to_levels)(groups)
    codes = codes.to(torch.uint8).unflatten(2, (-1, 32 // bits))
    if bits == 4:
        codes = codes[..., :4] | codes[..., 4:] << 4
    codes = codes.unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1, 4).flatten(2)
    scales = scales[..., 0].unflatten(0, (-1, PANEL)).transpose(1, 2).flatten().view(torch.uint8)
    return torch.cat([scales.view(*codes.shape[:2], -1), codes], 2)


def _round_to_bytes(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = (groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127).bfloat16()
    return (groups / scales).round().clamp(-127, 127) + 128, scales


def _round_to_levels(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group takes the scaling that leaves the least squared error."""
    levels = torch.tensor(_LEVELS, dtype=torch.float32)
    # The borders between levels lie at multiples of a half, so a table over halves finds the nearest.
    nearest = torch.bucketize((torch.arange(-320, 320).float() + 0.5) / 2, (levels[1:] + levels[:-1]) / 2)
    largest = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    unit = (groups / largest).nan_to_num()  # a weight that is not finite still spoils its group's scale

    def places(target: Tensor | int) -> Tensor:
        return (unit * (2 * target) + 320).int().flatten()

    fits, scales, values = [], [], levels[nearest]
    for target in _LARGEST_AT:
        chosen = values.index_select(0, places(target)).view_as(groups)
        overlap = (chosen * groups).sum(2, keepdim=True)
        scales.append(overlap / chosen.square().sum(2, keepdim=True).clamp(min=1))
        fits.append(overlap * scales[-1])
    best = torch.cat(fits, 2).argmax(2, keepdim=True)
    codes = nearest.index_select(0, places(torch.tensor(_LARGEST_AT)[best])).view_as(groups)
    return codes, torch.cat(scales, 2).gather(2, best).bfloat16()
