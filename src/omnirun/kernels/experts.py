"""A mixture of experts. Every shape follows from the number of rows, so a GPU needs no word from the host."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels.linear import Linear, linear
from omnirun.kernels.registry import define_op

# Rows [pairs, inputs], the weights of all experts, each row's expert in ascending order, and the number of outputs.
Multiply = Callable[[Tensor, Tensor, Tensor, int], Tensor]

_MAX_GATHERED = 2**26  # weights that are copied at once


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
    shares, chosen = scores.float().softmax(1).topk(top_k)
    if normalize:
        shares = shares / shares.sum(1, keepdim=True)
    experts, pairs = chosen.flatten().sort(stable=True)
    gate, up = multiply(x[pairs // top_k], gate_up, experts, 2 * inner).chunk(2, 1)
    y = multiply(F.silu(gate) * up, down, experts, x.shape[1])
    y = torch.empty_like(y).index_copy_(0, pairs, y).view(len(x), top_k, -1)
    return (y * shares.to(x.dtype)[..., None]).sum(1)


def _multiply_in_turn(x: Tensor, weights: Tensor, experts: Tensor, outputs: int) -> Tensor:
    """For a CPU, where reading `experts` costs nothing. The weights may be packed or quantized."""
    used, counts = experts.unique_consecutive(return_counts=True)
    if weights.dim() == 3 and weights.is_floating_point():
        weights = weights[:, :outputs]
    pieces = zip(x.split(counts.tolist()), used.tolist(), strict=True)
    return torch.cat([linear(rows, Linear(weights[expert], None, outputs)) for rows, expert in pieces])


def _multiply_gathered(x: Tensor, weights: Tensor, experts: Tensor, outputs: int) -> Tensor:
    most = max(_MAX_GATHERED // weights[0].numel(), 1)
    pieces = zip(x.split(most), experts.split(most), strict=True)
    return torch.cat([(weights[own, :outputs] @ rows[..., None])[..., 0] for rows, own in pieces])


def _mix(
    x: Tensor,  # [rows, width]
    scores: Tensor,  # [rows, experts]
    gate_up: Tensor,  # [experts, ...]: each one's weight as `linear` reads it, with its outputs padded to whole panels
    down: Tensor,
    inner: int,  # an expert's width
    top_k: int,
    normalize: bool,  # the chosen experts' shares add up to one
) -> Tensor:  # [rows, width]
    multiply = _multiply_gathered if x.is_cuda else _multiply_in_turn
    return mix_with(multiply, x, scores, gate_up, down, inner, top_k, normalize)


def mix_shape(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


mix = define_op("mix" + torch.library.infer_schema(_mix, mutates_args=()), mix_shape, _mix)
