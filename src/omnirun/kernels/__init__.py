"""The ops that decide speed. Each is defined in plain PyTorch; cpu/ and gpu/ hold faster versions."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from omnirun.kernels.attention import attend, store_and_attend
from omnirun.kernels.draw import draw
from omnirun.kernels.experts import mix
from omnirun.kernels.store import store

Op = Callable[..., Tensor]


class AttentionShape(NamedTuple):
    """What is the same in every layer and step of one decoder."""

    heads: int
    kv_heads: int
    dim: int
    dtype: torch.dtype
    qk_norm: bool = False
    window: int = 0
    one_block: int = 0  # the block size, if each sequence lies within one block


class MixtureShape(NamedTuple):
    width: int
    inner: int
    dtype: torch.dtype


class Attention(NamedTuple):
    run: Op  # as `store_and_attend`, less its first two arguments
    live_lengths: bool = False  # a row costs what it attends to, whatever bound its group gives

    @classmethod
    def of(cls, store: Op, attend: Op, *, live_lengths: bool = False) -> "Attention":
        return cls(functools.partial(store_and_attend, store, attend), live_lengths)


class Kernels(NamedTuple):
    """One engine's choice of implementations."""

    pack: Callable[[Tensor, int], Tensor]  # a weight [outputs, taps * inputs] and its taps, to what `linear` reads
    attention: Callable[[AttentionShape], Attention]
    draw: Callable[[int], Op]  # for a vocabulary of this size
    mix: Callable[[MixtureShape], Op] = lambda shape: mix
    place: Callable[[Tensor], Tensor] = Tensor.clone  # copies a weight that is packed already to where it is read


PYTORCH = Kernels(
    pack=lambda weight, taps: weight.contiguous(),
    attention=lambda shape: Attention.of(store, attend),
    draw=lambda vocab: draw,
)
