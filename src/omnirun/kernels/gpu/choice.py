"""Picks each Triton kernel that matches its definition on this card, at this model's dimensions."""

import functools
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from omnirun.errors import gist
from omnirun.kernels import (
    PYTORCH,
    Attention,
    AttentionShape,
    CodeShape,
    DrawCode,
    Kernels,
    MixtureShape,
    Op,
    ProductShape,
    StatesShape,
)
from omnirun.kernels.attention import attend as plain_attend
from omnirun.kernels.gpu.attention import attend
from omnirun.kernels.gpu.checks import (
    check_attention,
    check_copy_rows,
    check_draw,
    check_draw_code,
    check_mix,
    check_project,
)
from omnirun.kernels.gpu.copy_rows import copy_rows
from omnirun.kernels.gpu.draw import MAX_SMALL_VOCAB, draw, draw_code
from omnirun.kernels.gpu.experts import mix
from omnirun.kernels.gpu.products import project
from omnirun.kernels.gpu.short_attention import MAX_POSITIONS, store_and_attend
from omnirun.kernels.gpu.store import store
from omnirun.kernels.store import store as plain_store

logger = logging.getLogger(__name__)


def load(
    device: torch.device, building: Callable[[], AbstractContextManager[object]], *, fused_products: bool = False
) -> Kernels:
    """Kernels that check each Triton op when a model first asks for it, and fall back to PyTorch's if it fails.

    The checks run inside `building()`, since that is when Triton compiles.
    """

    def passes(name: str, check: Callable[..., None], op: Callable[..., object], shape: object) -> bool:
        try:
            with building():
                check(op, shape, device)
        except Exception as error:  # a wrong result, or whatever Triton, ptxas and the driver raise
            logger.debug("the Triton kernel for %s failed its check", name, exc_info=True)
            logger.warning("using PyTorch's slower %s, since the Triton kernel failed its check: %s", name, gist(error))
            return False
        return True

    def choose_attention(shape: AttentionShape) -> Attention:
        def works(name: str, candidate: Attention) -> bool:
            return passes(name, check_attention, candidate.run, shape)

        if 0 < shape.one_block <= MAX_POSITIONS:
            short = Attention(store_and_attend)
            if works("short attention", short):
                return short
        chosen_store = store if works("KV write", Attention.of(store, plain_attend)) else plain_store
        paged = Attention.of(chosen_store, attend, live_lengths=True)
        return paged if works("attention", paged) else Attention.of(chosen_store, plain_attend)

    def choose_copy_rows(shape: StatesShape) -> Callable[..., None] | None:
        return copy_rows if passes("copy of hidden states", check_copy_rows, copy_rows, shape) else None

    def choose_draw(vocab: int) -> Op:
        return draw if passes("draw", check_draw, draw, vocab) else PYTORCH.draw(vocab)

    def choose_draw_code(shape: CodeShape) -> DrawCode | None:
        if shape.vocab > MAX_SMALL_VOCAB:
            return None
        return draw_code if passes("code lookup", check_draw_code, draw_code, shape) else None

    def choose_mix(shape: MixtureShape) -> Op:
        return mix if passes("experts", check_mix, mix, shape) else PYTORCH.mix(shape)

    def choose_fused_project(shapes: tuple[ProductShape, ...]) -> Op | None:
        # The kernel applies a norm's weight before its scale, which could overflow float16.
        if not fused_products or any(shape.dtype == torch.float16 for shape in shapes):
            return None
        return project if all(passes("products", check_project, project, shape) for shape in shapes) else None

    return Kernels(
        pack=PYTORCH.pack,
        attention=functools.cache(choose_attention),
        copy_rows=functools.cache(choose_copy_rows),
        draw=functools.cache(choose_draw),
        draw_code=functools.cache(choose_draw_code),
        mix=functools.cache(choose_mix),
        fused_project=functools.cache(choose_fused_project),
    )
