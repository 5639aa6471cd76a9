"""Runs a kernel on a device and its definition on the CPU, and raises AssertionError where they differ."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from omnirun.kernels import (
    PYTORCH,
    AttentionShape,
    CodeShape,
    DrawCode,
    MixtureShape,
    Op,
    ProductShape,
    StatesShape,
    products,
)
from omnirun.kernels.draw import draw_code as plain_draw_code
from omnirun.kernels.linear import Linear
from omnirun.kernels.quantized import PANEL

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_BLOCK_SIZE = 16

Step = Sequence[tuple[int, int]]  # for each sequence, the position of its first new row and its number of new rows


def check_attention(run: Op, shape: AttentionShape, device: torch.device) -> None:
    if shape.one_block:
        steps: list[Step] = [[(0, 2), (0, 2)], [(1, 1), (shape.one_block - 1, 1)]]
    elif shape.window:  # the second sequence has wrapped around its ring of blocks
        steps = [[(0, 3), (2 * shape.window + _BLOCK_SIZE, 3)], [(2 * shape.window + _BLOCK_SIZE, 33)]]
    else:  # decodes with short contexts; decodes whose contexts are split; a decode beside a prefill
        steps = [[(0, 1), (16, 1)], [(15, 1), (300, 1)], [(5, 1), (60, 33)]]
    for step in steps:
        compare_attention(run, shape, device, step, shape.one_block or _BLOCK_SIZE)


def compare_attention(run: Op, shape: AttentionShape, device: torch.device, step: Step, block_size: int) -> None:
    """Compare the output and the KV cache after one step. Decodes must come first in `step`.

    Whatever no sequence has written to the cache is NaN, so that a stray read shows in the output.
    """
    generator = torch.Generator().manual_seed(0)

    def noise(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32).to(shape.dtype)

    lengths = [length for _, length in step]
    longest = max(lengths)
    end = max(start + length for start, length in step)
    cached_positions = min(end, shape.window + longest) if shape.window else end
    pages = -(-cached_positions // block_size)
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
    rope = torch.stack([angles.cos(), angles.sin()], 1)
    keys, values = caches
    inputs = (qkv, norm, rope, 1e-6, keys, values, tables, slots, positions)
    context = min(end, shape.window - 1 + longest) if shape.window else end
    groups = torch.tensor([(lengths.count(length), length, context) for length in dict.fromkeys(lengths)])

    def output_and_cache(op: Op, arguments: list[Any]) -> tuple[Tensor, Tensor, Tensor]:
        softcap = (shape.softcap,) if shape.softcap else ()  # the kernel for short sequences takes none
        output = op(*arguments, groups, shape.window, *softcap)
        written_keys, written_values = arguments[4:6]
        return output, written_keys, written_values

    on_device = [x.to(device, copy=True) if isinstance(x, Tensor) else x for x in inputs]
    in_float32 = [x.to(torch.float32) if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs]
    results = output_and_cache(run, on_device)
    references = output_and_cache(PYTORCH.attention(shape).run, in_float32)
    tolerance = _TOLERANCE[shape.dtype]
    for actual, expected in zip(results, references, strict=True):
        torch.testing.assert_close(actual.cpu().float(), expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def check_copy_rows(copy_rows: Callable[..., None], shape: StatesShape, device: torch.device) -> None:
    """Of three rows, the first is moved to another place, the second is skipped and the third stays where it is."""
    layers, width, dtype = shape
    states = torch.randn(layers, 3, width, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = torch.zeros(layers, 4, width, dtype=dtype)
    target = expected.to(device, copy=True)
    expected[:, [1, 2]] = states[:, [0, 2]]
    copy_rows([state.to(device, copy=True) for state in states], target, torch.tensor([1, -1, 2]).to(device))
    torch.testing.assert_close(target.cpu(), expected, atol=0, rtol=0)


def check_mix(mix: Op, shape: MixtureShape, device: torch.device) -> None:
    """Route 19 rows to four experts, so that one expert gets no rows and one gets more than fit in a tile."""
    width, inner, dtype = shape
    generator = torch.Generator().manual_seed(0)

    def weight(outputs: int, inputs: int) -> Tensor:
        padding = -outputs % PANEL
        return torch.randn(4, outputs + padding, inputs, generator=generator).div(inputs**0.5)

    scores = torch.randn(19, 4, generator=generator) + torch.tensor([0, -20, 4, 0])
    x = torch.randn(19, width, generator=generator)
    inputs = [value.to(dtype) for value in (x, scores, weight(2 * inner, width), weight(width, inner))]
    on_device = [value.to(device) for value in inputs]
    in_float32 = [value.float() for value in inputs]
    top_k = 2
    normalize = True
    actual = mix(*on_device, inner, top_k, normalize).cpu().float()
    expected = PYTORCH.mix(shape)(*in_float32, inner, top_k, normalize)
    torch.testing.assert_close(actual, expected, atol=_TOLERANCE[dtype], rtol=_TOLERANCE[dtype])


def check_project(project: Op, shape: ProductShape, device: torch.device) -> None:
    """A single row has a kernel of its own. The other one gets all but one row of a tile."""
    for rows in 1, products.MAX_FUSED_ROWS - 1:
        _compare_project(project, shape, device, rows)


def _compare_project(project: Op, shape: ProductShape, device: torch.device, rows: int) -> None:
    """The rows differ in size, so that each needs its own norm."""
    generator = torch.Generator().manual_seed(0)

    def noise(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32)

    x = noise(rows, shape.inputs) * torch.linspace(0.25, 1, rows)[:, None]
    weight = noise(shape.outputs, shape.inputs) / (2 * shape.inputs**0.5)
    bias = noise(shape.outputs) / 4 if shape.bias else None
    norm = 1 + noise(shape.inputs) / 8 if shape.norm else None
    residual = noise(rows, shape.outputs // 2 if shape.gated else shape.outputs) if shape.residual else None

    def run(op: Op, target: torch.device | torch.dtype) -> Tensor:
        def prepare(value: Tensor | None) -> Any:
            return None if value is None else value.to(shape.dtype).to(target)

        layer = Linear(prepare(weight), prepare(bias), shape.outputs)
        return op(prepare(x), layer, norm=prepare(norm), eps=1e-6, gated=shape.gated, residual=prepare(residual))

    actual = run(project, device).cpu().float()
    expected = run(products.project, torch.float32)
    torch.testing.assert_close(actual, expected, atol=_TOLERANCE[shape.dtype], rtol=_TOLERANCE[shape.dtype])


def check_draw(draw: Op, vocab: int, device: torch.device) -> None:
    inputs = _draw_inputs(vocab)
    actual = draw(*(x.to(device) for x in inputs)).cpu()
    torch.testing.assert_close(actual, PYTORCH.draw(vocab)(*inputs))


def check_draw_code(draw_code: DrawCode, shape: CodeShape, device: torch.device) -> None:
    """Each request has two rows, as in a frame's first pass, and the slots are in reverse order."""
    scores, knobs, seeds, _ = _draw_inputs(shape.vocab)
    requests = torch.arange(len(scores))
    logits = torch.stack([-scores, scores], 1).flatten(0, 1).to(shape.dtype)
    slots = requests.flip(0).repeat_interleave(2)
    positions = torch.arange(len(logits)) % 2
    table = torch.randn(shape.vocab, shape.width, generator=torch.Generator().manual_seed(0)).to(shape.dtype)
    inputs = (logits, 2 * requests + 1, slots, positions, requests + 7, knobs, seeds, table)
    actual = [x.cpu() for x in draw_code(*(x.to(device) for x in inputs))]
    torch.testing.assert_close(actual, list(plain_draw_code(*inputs)), atol=0, rtol=0)


def _draw_inputs(vocab: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    # Each is a temperature, a top-k and a top-p.
    settings = [(0, vocab, 1), (1, vocab, 1), (4, min(vocab, 3), 1), (1, vocab, 0.5), (0.9, min(vocab, 50), 0.8)]
    knobs = torch.tensor(settings, dtype=torch.float32)
    scores = 3 * torch.randn(len(knobs), vocab, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    scores[:, 1::5] = -torch.inf
    seeds = 2**63 - 1 - torch.arange(len(knobs))
    counters = 256 * torch.arange(len(knobs))
    return scores, knobs, seeds, counters
