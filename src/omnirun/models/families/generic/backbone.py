"""The Backbone whose layers are transformers'."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omnirun.kernels import Attention, AttentionShape
from omnirun.models.families.generic.layers import run_rows
from omnirun.models.layers.backbone import AttentionMetadata, Cache, Dimensions, LayerCache, Steering
from omnirun.models.loading.backend import Backend


class TransformersBackbone:
    """Runs a decoder that `survey` has accepted. `shapes` describes each layer's attention."""

    implementation = "transformers"

    def __init__(
        self,
        decoder: nn.Module,
        spec: Dimensions,
        shapes: Sequence[AttentionShape],
        final_norm: nn.Module,
        backend: Backend,
    ) -> None:
        self.spec = spec
        self.dtype = backend.dtype
        self.layers = range(len(shapes))
        self.final_norm = final_norm
        self._decoder = decoder
        self._device = backend.device
        self._attentions = [(shape, backend.kernels.attention(shape)) for shape in shapes]
        self.live_lengths = all(attention.live_lengths for _, attention in self._attentions)
        # transformers routes rows to experts on the host, which a CUDA graph cannot do.
        self.capturable = not any("expert" in name for name, _ in decoder.named_modules())
        self.bytes_per_position = sum(2 * shape.kv_heads * shape.dim for shape in shapes) * self.dtype.itemsize

    def new_cache(self, blocks: int, block_size: int) -> Cache:
        def allocate(shape: AttentionShape) -> Tensor:
            return torch.empty(blocks, shape.kv_heads, block_size, shape.dim, dtype=self.dtype, device=self._device)

        return (tuple(LayerCache(allocate(shape), allocate(shape)) for shape, _ in self._attentions),)

    def cache_views(self, cache: Cache) -> list[Tensor]:
        return [half for layer in cache[0] for half in layer]

    def __call__(
        self, x: Tensor, cache: Cache, metadata: AttentionMetadata, steering: Steering | None = None
    ) -> list[Tensor]:
        step = _Step(self._attentions, cache[0], metadata, steering)
        normed = run_rows(self._decoder, x, metadata.positions, step)
        return [*step.layer_inputs, normed]


class _Step:
    """The Visitor of one step. Its tensors' batch is the step's rows, and their length is 1."""

    def __init__(
        self,
        attentions: Sequence[tuple[AttentionShape, Attention]],
        caches: Sequence[LayerCache],
        metadata: AttentionMetadata,
        steering: Steering | None,
    ) -> None:
        self.layer_inputs: list[Tensor] = []  # each [rows, width]
        self._attentions = attentions
        self._caches = caches
        self._metadata = AttentionMetadata(*(x.contiguous() for x in metadata))
        self._steering = steering
        block_size = caches[0].keys.shape[2]
        self._blocks = metadata.tables[metadata.slots, metadata.positions // block_size]  # [rows]
        self._offsets = metadata.positions % block_size

    def enter_layer(self, hidden: Tensor) -> Tensor:
        layer = len(self.layer_inputs)
        if self._steering and layer in self._steering.layers:
            hidden = hidden + self._steering.offsets[:, self._steering.layers.index(layer), None]
        self.layer_inputs.append(hidden[:, 0])
        return hidden

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        layer = len(self.layer_inputs) - 1
        shape, attention = self._attentions[layer]
        keys, values = self._caches[layer]
        value_dim = value.shape[3]
        if value_dim < shape.dim:  # as in DeepSeek's latent attention
            value = F.pad(value, (0, shape.dim - value_dim))
        keys[self._blocks, :, self._offsets] = key.squeeze(2).to(shape.dtype)
        values[self._blocks, :, self._offsets] = value.squeeze(2).to(shape.dtype)

        queries = query.squeeze(2)  # [rows, heads, dim]
        usual_scaling = shape.dim**-0.5  # what the kernels apply
        scaling = options.get("scaling") or usual_scaling
        if scaling != usual_scaling:
            queries = queries * (scaling / usual_scaling)
        queries = queries.to(shape.dtype).contiguous()
        output = attention.attend(queries, keys, values, *self._metadata, shape.window, shape.softcap)
        output = output.view(-1, 1, shape.heads, shape.dim)
        return output if value_dim == shape.dim else output[..., :value_dim]
