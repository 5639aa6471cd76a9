"""Copies a prompt's KV out of the paged cache, and back into another engine's."""

import torch
from torch import Tensor

from omnirun.request.prepared import PreparedRequest
from omnirun.runner.parts.audio_streamer import ChunkedAudioStreamer
from omnirun.runner.runner import Runner
from omnirun.runner.transfer import upload


class KVTransfer:
    """The KV travels as [layers * 2, positions, kv_heads, dim], whatever the block size.

    The codec's state after a reference travels with it, if the audio streamer is the default one. So does the
    state of recurrent layers, from before the prompt's last position.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._device = runner.context.device
        streamer = runner.parts.audio_streamer
        self._streamer = streamer if isinstance(streamer, ChunkedAudioStreamer) else None

    def gather(self, request: PreparedRequest, block_ids: list[int]) -> dict[str, Tensor]:
        blocks, offsets = self._locate(block_ids, range(request.prompt.length - 1))
        _, slot = self._runner.parts.request_store.find(request.key)
        kv = [cache[blocks, :, offsets] for cache in self._caches()]
        tensors = {"kv": torch.stack(kv) if kv else torch.empty(0, len(blocks))}
        if recurrent := self._runner.recurrent:
            state = recurrent.states.read(recurrent.states.entry_before(slot, request.prompt.length - 1))
            tensors |= {f"state.{index}": x.clone() for index, x in enumerate(state)}
        if self._streamer and request.prompt.num_reference_rows:
            tensors |= {f"codec.{index}": x for index, x in enumerate(self._streamer.state_of(slot))}
        return tensors

    def scatter(
        self, request: PreparedRequest, block_ids: list[int], tensors: dict[str, Tensor], positions: range
    ) -> None:
        blocks, offsets = self._locate(block_ids, positions)
        kv = upload(tensors["kv"][:, positions.start : positions.stop], self._device, tensors["kv"].dtype)
        for cache, values in zip(self._caches(), kv, strict=True):
            cache[blocks, :, offsets] = values
        if recurrent := self._runner.recurrent:
            recurrent.received[request.key] = self._numbered(tensors, "state")
        if self._streamer and (codec_state := self._numbered(tensors, "codec")):
            self._streamer.cache_reference(request.prompt, codec_state)

    def _numbered(self, tensors: dict[str, Tensor], kind: str) -> list[Tensor]:
        """The tensors `kind.0`, `kind.1` and so on, on the device."""
        count = sum(name.startswith(f"{kind}.") for name in tensors)
        found = (tensors[f"{kind}.{index}"] for index in range(count))
        return [upload(x, self._device, x.dtype) for x in found]

    def _caches(self) -> list[Tensor]:
        """Each layer's keys and then its values, [blocks, kv_heads, block_size, dim]."""
        return self._runner.context.model.backbone.cache_views(self._runner.forward.cache)

    def _locate(self, block_ids: list[int], positions: range) -> tuple[Tensor, Tensor]:
        """Each position's block, and its offset in that block."""
        block_size = self._runner.context.block_size
        index = torch.arange(positions.start, positions.stop, device=self._device)
        return upload(block_ids, self._device)[index // block_size], index % block_size
