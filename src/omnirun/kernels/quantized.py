"""8-bit and 4-bit weights, and the product with them, for which the inputs are rounded to 8 bits too.

A weight is a signed byte times a scale. For each output, a group of 64 inputs (32 at 4 bits) shares one scale. At 4
bits, the byte is one of 16 levels, and only its index is stored. The inputs get a scale for each group as well, so an
outlier coarsens only its neighbours.

The layout is [panels, groups, bytes], where a panel is 32 outputs. A group's bytes start with its 32 scales, in
bfloat16. Then come the weights, in runs of four inputs: four bytes for the first output, four for the second, and so
on. At 8 bits, each byte is the signed byte plus 128. At 4 bits, its low half holds the index for one of those four
inputs, and its high half the index for one of the next four. packing.py rearranges these bytes for the CPU.

A codec's weights can be 16-bit integers in the same layout, with groups of 32 and runs of two. Three groups have the
same scale, and the inputs are rounded as finely. Only the CPU kernels multiply those.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

PANEL = 32
# Fitted by Lloyd's method to groups of bell-shaped weights, each scaled so that its largest is near the first level.
# They span only 64, which lets a processor without VNNI add up their products in 16 bits.
_LEVELS = (-35, -27, -21, -16, -12, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 29)
# The scalings that each 4-bit group tries, each given as the value that the group's largest weight is mapped to.
_LARGEST_AT = (-35, -32.5, -37.5, -40, -30.5, 33, 31, 29)
# At 16 bits, so many groups share a scale, which gives them this Euclidean length. `Int16` in cpu/quantized.cpp agrees.
_SHORT_RUN = 3
_SHORT_LENGTH = 32760
_SLICE = 2**18  # how many weights are quantized at a time, which bounds the memory and stays in the CPU's cache


def group_size(bits: int) -> int:
    return 64 if bits == 8 else 32


def bits_of(quantized: Tensor) -> int:
    if quantized.dtype == torch.int16:
        return 16
    return 4 if quantized.shape[2] == PANEL * (2 + group_size(4) // 2) else 8


def quantize(weight: Tensor, bits: int) -> Tensor:
    """[outputs, inputs] -> [panels, groups, bytes], in uint8 or for 16 bits in int16. Zeros fill the last group."""
    rows_per_slice = max(_SLICE // weight.shape[1] // PANEL, 1) * PANEL
    quantized = torch.cat([_quantize_panels(rows, bits) for rows in weight.split(rows_per_slice)])
    return quantized.view(torch.int16) if bits == 16 else quantized


def bytes_of_outputs(chosen: Tensor, quantized: Tensor) -> Tensor:
    """Booleans [padded outputs] -> a tensor like `quantized`, with 1 in the bytes of the chosen outputs and else 0."""
    _, groups, size = quantized.shape
    by_panel = chosen.view(-1, 1, PANEL).to(torch.uint8)
    runs = by_panel.repeat_interleave(4, 2).repeat(1, 1, (size - 2 * PANEL) // (4 * PANEL))
    return torch.cat([by_panel.repeat_interleave(2, 2), runs], 2).repeat(1, groups, 1)


def unpack(quantized: Tensor) -> tuple[Tensor, Tensor]:
    """The signed bytes [padded outputs, groups, group size] and their scales [padded outputs, groups], in float32."""
    scales = quantized[..., : 2 * PANEL].contiguous().view(torch.bfloat16)  # [panels, groups, PANEL]
    codes = quantized[..., 2 * PANEL :].unflatten(2, (-1, PANEL, 4))  # [panels, groups, runs, PANEL, 4]
    if bits_of(quantized) == 4:
        table = torch.tensor(_LEVELS, device=quantized.device)
        indices = torch.cat([codes & 15, codes >> 4], 4).int()
        levels = table[indices].float()
    else:
        levels = codes.float() - 128
    levels = levels.permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1)
    scales = scales.transpose(1, 2).flatten(0, 1).float()
    return levels, scales


def quantized_linear(x: Tensor, quantized: Tensor, outputs: int) -> Tensor:
    """[rows, inputs] -> [rows, outputs]. This is the plain definition, in float32, of what the CPU kernel computes."""
    levels, scales = unpack(quantized)
    groups = x.float().unflatten(1, levels.shape[1:])  # [rows, groups, group size]
    input_scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127
    rounded_inputs = ((groups / input_scales).round() * input_scales).flatten(1)
    weight = (levels * scales[..., None]).flatten(1)[:outputs]
    return F.linear(rounded_inputs, weight).to(x.dtype)


def _quantize_panels(weight: Tensor, bits: int) -> Tensor:
    padded = F.pad(weight.float(), (0, -weight.shape[1] % group_size(bits), 0, -len(weight) % PANEL))
    groups = padded.unflatten(1, (-1, group_size(bits)))  # [padded outputs, groups, group size]
    codes, scales = {16: _round_to_shorts, 8: _round_to_bytes, 4: _round_to_levels}[bits](groups)
    codes = codes.unflatten(2, (-1, 32 // bits))  # [padded outputs, groups, runs, inputs per run]
    codes = codes.to(torch.int16 if bits == 16 else torch.uint8).view(torch.uint8)
    if bits == 4:
        codes = codes[..., :4] | (codes[..., 4:] << 4)
    codes = codes.unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1, 4).flatten(2)  # [panels, groups, bytes]
    scales = scales[..., 0].unflatten(0, (-1, PANEL)).transpose(1, 2)  # [panels, groups, PANEL]
    scale_bytes = scales.flatten().contiguous().view(torch.uint8).view(*codes.shape[:2], -1)
    return torch.cat([scale_bytes, codes], 2)


def _round_to_bytes(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Round to 8 bits. Returns the codes, in the shape of `groups`, and the scales [outputs, groups, 1]."""
    scales = (groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / 127).bfloat16()
    codes = (groups / scales).round().clamp(-127, 127) + 128
    return codes, scales


def _round_to_shorts(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Like `_round_to_bytes`, but to 16 bits. A scale is never rounded down, which could overflow a weight."""
    count = groups.shape[1]
    runs = F.pad(groups, (0, 0, 0, -count % _SHORT_RUN)).unflatten(1, (-1, _SHORT_RUN))  # [outputs, runs, groups, size]
    lengths = torch.linalg.vector_norm(runs, dim=(2, 3), dtype=torch.float64).clamp(min=1e-30)
    scales = (lengths / _SHORT_LENGTH * (1 + torch.finfo(torch.bfloat16).eps)).bfloat16()
    scales = scales.repeat_interleave(_SHORT_RUN, 1)[:, :count, None]
    return (groups / scales).round(), scales


def _round_to_levels(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Like `_round_to_bytes`, but to 4 bits. Each group takes the scaling that leaves the least squared error."""
    levels = torch.tensor(_LEVELS, dtype=torch.float32)
    # The borders between levels lie at multiples of a half. A table with one cell for each half from -48 to 48
    # therefore gives the nearest level to any value.
    cell_centers = (torch.arange(-96, 96).float() + 0.5) / 2
    borders = (levels[1:] + levels[:-1]) / 2
    nearest_code = torch.bucketize(cell_centers, borders)
    nearest_level = levels[nearest_code]

    largest = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    normalized = (groups / largest).nan_to_num()  # a weight that is not finite still spoils its group's scale

    def cells(largest_at: Tensor | float) -> Tensor:
        """Each weight's cell in the table, when its group's largest weight is mapped to `largest_at`."""
        return (normalized * (2 * largest_at) + 96).int().flatten()

    scales = []
    error_reductions = []
    for largest_at in _LARGEST_AT:
        rounded = nearest_level.index_select(0, cells(largest_at)).view_as(groups)
        # Fit the scale by least squares. The squared error that remains is sum(groups**2) - dot * scale.
        dot = (rounded * groups).sum(2, keepdim=True)
        scale = dot / rounded.square().sum(2, keepdim=True).clamp(min=1)
        scales.append(scale)
        error_reductions.append(dot * scale)
    best = torch.cat(error_reductions, 2).argmax(2, keepdim=True)
    best_largest_at = torch.tensor(_LARGEST_AT, dtype=torch.float32)[best]
    codes = nearest_code.index_select(0, cells(best_largest_at)).view_as(groups)
    return codes, torch.cat(scales, 2).gather(2, best).bfloat16()
