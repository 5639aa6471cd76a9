"""A mixture of experts. Every shape follows from the number of rows, so a GPU never has to sync with the host."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels.linear import Linear, linear
from omnirun.kernels.packing import format_of
from omnirun.kernels.registry import define_op

# A grouped matrix product, in which each row is multiplied by its own expert's weight. It takes the rows
# [pairs, inputs], the weights of all experts, each row's expert [pairs] in ascending order, and the number of outputs.
# It returns [pairs, outputs].
Multiply = Callable[[Tensor, Tensor, Tensor, int], Tensor]

_MAX_GATHERED = 2**26  # the most weight elements that are copied at once


def mix_with(
    multiply: Multiply,
    x: Tensor,
    scores: Tensor,
    gate_up: Tensor,
    down: Tensor,
    inner: int,
    top_k: int,
    normalize: bool,
) -> Tensor:
    """Route each row to its `top_k` experts, and add up their weighted outputs. `_mix` describes the arguments."""
    routing_weights, chosen = scores.float().softmax(1).topk(top_k)  # both [rows, top_k]
    if normalize:
        routing_weights = routing_weights / routing_weights.sum(1, keepdim=True)
    # Sort the (row, expert) pairs by expert. `pairs` holds each one's index before the sort.
    experts, pairs = chosen.flatten().sort(stable=True)
    gate, up = multiply(x[pairs // top_k], gate_up, experts, 2 * inner).chunk(2, 1)
    y = multiply(F.silu(gate) * up, down, experts, x.shape[1])  # [pairs, width]
    y = torch.empty_like(y).index_copy_(0, pairs, y)  # undoes the sort
    y = y.view(len(x), top_k, -1)
    return (y * routing_weights.to(x.dtype)[..., None]).sum(1)


def multiply_packed(x: Tensor, weights: Tensor, experts: Tensor, outputs: int) -> Tensor:
    """One op of the CPU kernels, on weights [stripes, experts, ...]. The rows' experts may be in any order."""
    multiply = torch.ops.omnirun.experts_cpu.default
    y: Tensor = multiply(x.contiguous(), weights.flatten(1, 2), format_of(weights), experts.contiguous(), outputs)
    return y


def _multiply_in_turn(x: Tensor, weights: Tensor, experts: Tensor, outputs: int) -> Tensor:
    """One product for each expert. It suits a CPU, where reading `experts` is free. The weights may be quantized."""
    used_experts, counts = experts.unique_consecutive(return_counts=True)
    if weights.is_floating_point():  # cut off the padding
        weights = weights[:, :outputs]
    pieces = zip(x.split(counts.tolist()), used_experts.tolist(), strict=True)
    return torch.cat([linear(rows, Linear(weights[expert], None, outputs)) for rows, expert in pieces])


def _multiply_gathered(x: Tensor, weights: Tensor, experts: Tensor, outputs: int) -> Tensor:
    """Copy out each row's weight, and run a batched product. It suits a GPU, since the host never reads `experts`."""
    max_rows = max(_MAX_GATHERED // weights[0].numel(), 1)
    results = []
    for rows, row_experts in zip(x.split(max_rows), experts.split(max_rows), strict=True):
        product = weights[row_experts, :outputs] @ rows[..., None]  # [rows, outputs, 1]
        results.append(product[..., 0])
    return torch.cat(results)


def _mix(
    x: Tensor,  # [rows, width]
    scores: Tensor,  # [rows, experts]: the router's logits
    # Each expert's weight as `linear` reads it, with its outputs padded to whole panels: [experts, ...], or if it is
    # packed for the CPU kernels, [stripes, experts, ...].
    gate_up: Tensor,
    down: Tensor,
    inner: int,  # an expert's intermediate size
    top_k: int,
    normalize: bool,  # whether the chosen experts' routing weights are scaled to add up to one
) -> Tensor:  # [rows, width]
    multiply = _multiply_gathered if x.is_cuda else _multiply_in_turn
    if gate_up.dim() == 5:
        multiply = multiply_packed
    return mix_with(multiply, x, scores, gate_up, down, inner, top_k, normalize)


def mix_shape(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


mix = define_op("mix" + torch.library.infer_schema(_mix, mutates_args=()), mix_shape, _mix)
