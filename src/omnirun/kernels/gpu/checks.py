"""Runs a kernel on a device and its definition on the CPU, and raises AssertionError where they differ."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from omnirun.kernels import PYTORCH, AttentionShape, MixtureShape, Op
from omnirun.kernels.quantized import PANEL

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_BLOCK_SIZE = 16

Step = Sequence[tuple[int, int]]  # each sequence's first position, and its new rows


def check_attention(run: Op, shape: AttentionShape, device: torch.device) -> None:
    if shape.one_block:
        steps: list[Step] = [[(0, 2), (0, 2)], [(1, 1), (shape.one_block - 1, 1)]]
    elif shape.window:  # the ring has wrapped around
        steps = [[(0, 3), (2 * shape.window + _BLOCK_SIZE, 3)]]
    else:  # whole rows; split rows; decodes beside a prefill
        steps = [[(0, 1), (16, 1)], [(15, 1), (300, 1)], [(5, 1), (3, 20)]]
    for step in steps:
        compare_attention(run, shape, device, step, shape.one_block or _BLOCK_SIZE)


def compare_attention(run: Op, shape: AttentionShape, device: torch.device, step: Step, block_size: int) -> None:
    """Single rows come first in `step`. What no sequence has written is NaN, so that reading it shows."""
    generator = torch.Generator().manual_seed(0)

    def noise(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32).to(shape.dtype)

    end, longest = max(map(sum, step)), max(length for _, length in step)
    pages = -(-min(end, shape.window + longest if shape.window else end) // block_size)
    tables = torch.randperm(len(step) * pages, generator=generator).view(-1, pages)
    caches = torch.full((2, tables.numel(), shape.kv_heads, block_size, shape.dim), torch.nan, dtype=shape.dtype)
    for table, (start, _) in zip(tables, step, strict=True):
        past = torch.arange(max(start - pages * block_size, 0), start)
        for cache in caches:
            cache[table[past // block_size % pages], :, past % block_size] = noise(len(past), shape.kv_heads, shape.dim)

    slots = torch.tensor([slot for slot, (_, length) in enumerate(step) for _ in range(length)])
    positions = torch.cat([torch.arange(start, start + length) for start, length in step])
    angles = 3 * noise(end, shape.dim // 2).float()
    norm = 1 + noise(shape.heads + shape.kv_heads, shape.dim) / 8 if shape.qk_norm else None
    qkv = noise(len(slots), shape.heads + 2 * shape.kv_heads, shape.dim)
    inputs = qkv, norm, torch.stack([angles.cos(), angles.sin()], 1), 1e-6, *caches, tables, slots, positions
    lengths = [length for _, length in step]
    bound = min(end, shape.window - 1 + longest) if shape.window else end
    groups = torch.tensor([(lengths.count(length), length, bound) for length in dict.fromkeys(lengths)])

    given: list[Any] = [x.to(device, copy=True) if isinstance(x, Tensor) else x for x in inputs]
    exact = [x.to(torch.float32) if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs]
    actual = run(*given, groups, shape.window), *given[4:6]
    expected = PYTORCH.attention(shape).run(*exact, groups, shape.window), *exact[4:6]
    tolerance = _TOLERANCE[shape.dtype]
    for ours, right in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.cpu().float(), right, atol=tolerance, rtol=tolerance, equal_nan=True)


def check_mix(mix: Op, shape: MixtureShape, device: torch.device) -> None:
    """Of four experts, one has no rows and one has more than a tile's."""
    generator, (width, inner, dtype) = torch.Generator().manual_seed(0), shape

    def weight(outputs: int, inputs: int) -> Tensor:
        return torch.randn(4, outputs + -outputs % PANEL, inputs, generator=generator).div(inputs**0.5)

    scores = torch.randn(19, 4, generator=generator) + torch.tensor([0, -20, 4, 0])
    x = torch.randn(19, width, generator=generator)
    inputs = [value.to(dtype) for value in (x, scores, weight(2 * inner, width), weight(width, inner))]
    actual = mix(*(value.to(device) for value in inputs), inner, 2, True).cpu().float()
    expected = PYTORCH.mix(shape)(*(value.float() for value in inputs), inner, 2, True)
    torch.testing.assert_close(actual, expected, atol=_TOLERANCE[dtype], rtol=_TOLERANCE[dtype])


def check_draw(draw: Op, vocab: int, device: torch.device) -> None:
    settings = (0, vocab, 1), (1, vocab, 1), (4, min(vocab, 3), 1), (1, vocab, 0.5), (0.9, min(vocab, 50), 0.8)
    knobs = torch.tensor(settings, dtype=torch.float32)
    scores = 3 * torch.randn(len(knobs), vocab, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    scores[:, 1::5] = -torch.inf
    inputs = scores, knobs, 2**63 - 1 - torch.arange(len(knobs)), 256 * torch.arange(len(knobs))
    torch.testing.assert_close(draw(*(x.to(device) for x in inputs)).cpu(), PYTORCH.draw(vocab)(*inputs))
