"""The ops that decide speed. Each is defined in plain PyTorch; cpu/ and gpu/ hold faster versions."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels.attention import attend, store_and_attend
from omnirun.kernels.draw import draw
from omnirun.kernels.experts import mix
from omnirun.kernels.logits import forbid, top_logprobs
from omnirun.kernels.recurrent import convolve_rows, scan
from omnirun.kernels.store import store

Op = Callable[..., Tensor]
DrawCode = Callable[..., tuple[Tensor, Tensor]]  # called like `draw_code` in draw.py


class AttentionShape(NamedTuple):
    """The attention settings that are the same in every layer and step of one decoder. Kernels are chosen by them."""

    heads: int
    kv_heads: int
    dim: int
    dtype: torch.dtype
    qk_norm: bool = False
    window: int = 0  # the sliding window, or 0 for none
    softcap: float = 0.0
    one_block: int = 0  # the block size if each sequence lies within one block, otherwise 0


class MixtureShape(NamedTuple):
    width: int  # the hidden size
    inner: int  # an expert's intermediate size
    dtype: torch.dtype


class ProductShape(NamedTuple):
    """One of a decoder layer's matrix products, and what `project` in products.py is asked to do around it."""

    inputs: int
    outputs: int  # of the weight, so if gated the gates and the values together
    dtype: torch.dtype
    bias: bool = False
    norm: bool = False
    gated: bool = False
    residual: bool = False


class CodeShape(NamedTuple):
    vocab: int
    width: int  # of a code's embedding
    dtype: torch.dtype  # of the logits and the embeddings


class StatesShape(NamedTuple):
    """Of the hidden states that enter a backbone's layers."""

    layers: int
    width: int
    dtype: torch.dtype


class Attention(NamedTuple):
    run: Op  # called like `store_and_attend`, without its first two arguments
    live_lengths: bool = False  # whether the cost follows each row's real context length, and not its group's bound
    attend: Op = attend  # the second half of `run`, for a caller that writes the KV cache itself

    @classmethod
    def of(cls, store: Op, attend: Op, *, live_lengths: bool = False) -> "Attention":
        return cls(functools.partial(store_and_attend, store, attend), live_lengths, attend)


class Kernels(NamedTuple):
    """One engine's choice of implementations."""

    pack: Callable[[Tensor], Tensor]  # lays a weight [outputs, inputs] out as `linear` reads it
    attention: Callable[[AttentionShape], Attention]
    draw: Callable[[int], Op]  # takes the vocabulary's size
    mix: Callable[[MixtureShape], Op] = lambda shape: mix
    # A `project` for small batches that can do all these products of a layer, if there is one.
    fused_project: Callable[[tuple[ProductShape, ...]], Op | None] = lambda shapes: None
    gelu: Op = functools.partial(F.gelu, approximate="tanh")
    # Copies a weight that is packed already into the memory where it will stay.
    place: Callable[[Tensor], Tensor] = Tensor.clone
    fuses: bool = False  # whether a convolution is one op with all that surrounds it, and matrices are packed
    fuses_decoder: bool = False  # whether a whole dense decoder is one op
    # `draw_code` as one launch. Where this gives None, the MTP head takes its steps one by one, around `draw`.
    draw_code: Callable[[CodeShape], DrawCode | None] = lambda shape: None
    sample: Op | None = None  # all the rules of the default sampler and its draw, as one op
    forbid: Callable[[Tensor, Tensor], None] = forbid
    top_logprobs: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor, Tensor]] = top_logprobs
    convolve_rows: Op = convolve_rows
    scan: Op = scan
    start_workers: Callable[[], None] = lambda: None  # makes ready the threads that the calling thread's ops run on
    # The op of gpu/copy_rows.py, or None. PyTorch has no copy that a graph can skip.
    copy_rows: Callable[[StatesShape], Callable[..., None] | None] = lambda shape: None


PYTORCH = Kernels(
    pack=Tensor.contiguous,
    attention=lambda shape: Attention.of(store, attend),
    draw=lambda vocab: draw,
)
