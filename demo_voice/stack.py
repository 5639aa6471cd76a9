"""A Qwen3 decoder for whole sequences, with the published names for its tensors."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_DIM, THETA, EPS = 32, 10_000, 1e-6


class Sizes(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Layer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, inner = sizes.hidden_size, sizes.intermediate_size
        queries, keys = HEAD_DIM * sizes.num_attention_heads, HEAD_DIM * sizes.num_key_value_heads
        self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(width, EPS), nn.RMSNorm(width, EPS)
        self.self_attn = nn.ModuleDict(
            {
                "q_proj": nn.Linear(width, queries, False),
                "k_proj": nn.Linear(width, keys, False),
                "v_proj": nn.Linear(width, keys, False),
                "o_proj": nn.Linear(queries, width, False),
                "q_norm": nn.RMSNorm(HEAD_DIM, EPS),
                "k_norm": nn.RMSNorm(HEAD_DIM, EPS),
            }
        )
        self.mlp = nn.ModuleDict(
            {
                "gate_proj": nn.Linear(width, inner, False),
                "up_proj": nn.Linear(width, inner, False),
                "down_proj": nn.Linear(inner, width, False),
            }
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        attn, mlp, y = self.self_attn, self.mlp, self.input_layernorm(x)
        q, k, v = (attn[f"{n}_proj"](y).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2) for n in "qkv")
        q, k = rotate(attn["q_norm"](q), cos, sin), rotate(attn["k_norm"](k), cos, sin)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)  # [B, heads, T, HEAD_DIM]
        x = x + attn["o_proj"](mixed.transpose(1, 2).flatten(2))
        y = self.post_attention_layernorm(x)
        out: Tensor = x + mlp["down_proj"](F.silu(mlp["gate_proj"](y)) * mlp["up_proj"](y))
        return out


class Stack(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(sizes) for _ in range(sizes.num_hidden_layers))
        self.norm = nn.RMSNorm(sizes.hidden_size, EPS)

    def forward(self, x: Tensor) -> Tensor:
        """[B, T, width] -> [B, T, width]"""
        angles = torch.arange(x.shape[1])[:, None] * THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        for layer in self.layers:
            x = layer(x, angles.cos(), angles.sin())
        hidden: Tensor = self.norm(x)
        return hidden
