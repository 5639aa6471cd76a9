"""One layer's causal attention in one step, over the paged KV cache."""

import torch.nn.functional as F
from torch import Tensor

from omnirun.kernels import Attention, AttentionShape
from omnirun.kernels.norm import rms_norm
from omnirun.kernels.store import rotate
from omnirun.models.layers.backbone import AttentionMetadata, LayerCache
from omnirun.models.layers.steering import LayerSites


class PagedAttention:
    """What a layer calls in the place of its own attention, once in each forward.

    A step's rows are tokens of many requests. The call writes their keys and values to the layer's cache, and lets each
    row attend to its own request's earlier positions. Scores are scaled by `dim ** -0.5`.

    shape: The layer's heads, window and soft cap.
    kernel: What `backend.kernels.attention(shape)` gave when the model was loaded.
    rope: [positions, 2, dim / 2], the rotary cosines and sines in float32. Only `from_qkv` needs it.
    positions: [rows], each row's position in its request.
    """

    def __init__(
        self,
        shape: AttentionShape,
        kernel: Attention,
        cache: LayerCache,
        metadata: AttentionMetadata,
        rope: Tensor | None = None,
    ) -> None:
        self.shape = shape
        self.rope = rope
        self.positions = metadata.positions
        self._kernel = kernel
        self._cache = cache
        self._metadata = metadata

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Queries [rows, heads, dim], and keys and values [rows, kv_heads, dim] -> [rows, heads, dim].

        Any position embedding has been applied already. The values may be narrower, and then so is the result.
        """
        shape = self.shape
        tables, slots, positions, _ = self._metadata
        value_dim = values.shape[2]
        if value_dim < shape.dim:  # as in DeepSeek's latent attention
            values = F.pad(values, (0, shape.dim - value_dim))
        block_size = self._cache.keys.shape[2]
        blocks = tables[slots, positions // block_size % tables.shape[1]]  # [rows]
        offsets = positions % block_size
        self._cache.keys[blocks, :, offsets] = keys.to(shape.dtype)
        self._cache.values[blocks, :, offsets] = values.to(shape.dtype)
        queries = queries.to(shape.dtype).contiguous()
        output = self._kernel.attend(queries, *self._cache, *self._metadata, shape.window, shape.softcap)
        output = output.view(-1, shape.heads, shape.dim)
        return output if value_dim == shape.dim else output[..., :value_dim]

    def from_qkv(self, qkv: Tensor, qk_norm: Tensor | None = None, eps: float = 1e-6) -> Tensor:
        """The joined projections [rows, (heads + 2 * kv_heads) * dim] -> [rows, heads * dim], as in Llama and Qwen.

        The queries and keys first pass through the RMS norm `qk_norm` [heads + kv_heads, dim], if there is one, and the
        rotary embedding.
        """
        heads = qkv.unflatten(1, (-1, self.shape.dim))  # [rows, heads + 2 * kv_heads, dim]
        return self._kernel.run(heads, qk_norm, self.rope, eps, *self._cache, *self._metadata, self.shape.window)


class SiteAttention(PagedAttention):
    """A listed layer's attention, which also gives its queries to the layer's sites."""

    def __init__(self, attention: PagedAttention, sites: LayerSites) -> None:
        super().__init__(attention.shape, attention._kernel, attention._cache, attention._metadata, attention.rope)
        self._sites = sites

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        self._sites.queries.append(queries.to(self.shape.dtype))
        return super().__call__(queries, keys, values)

    def from_qkv(self, qkv: Tensor, qk_norm: Tensor | None = None, eps: float = 1e-6) -> Tensor:
        """The kernel keeps its queries to itself, so they are computed here too."""
        heads = self.shape.heads
        queries = qkv.unflatten(1, (-1, self.shape.dim))[:, :heads]
        if qk_norm is not None:
            queries = rms_norm(queries, qk_norm[:heads], eps)
        assert self.rope is not None
        self._sites.queries.append(rotate(queries, self.rope[self.positions]))
        return super().from_qkv(qkv, qk_norm, eps)
