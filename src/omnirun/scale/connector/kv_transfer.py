"""Copies a prompt's KV out of the paged cache, and back into another engine's."""

from torch import Tensor

from omnirun.request.prepared import PreparedRequest
from omnirun.runner.kv_copies import read_kv, write_kv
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
        length = request.prompt.length - 1
        _, slot = self._runner.parts.request_store.find(request.key)
        tensors = {"kv": read_kv(self._runner.context, self._runner.forward.cache, block_ids, length)}
        if recurrent := self._runner.recurrent:
            state = recurrent.states.read(recurrent.states.entry_before(slot, length))
            tensors |= {f"state.{index}": x.clone() for index, x in enumerate(state)}
        if self._streamer and request.prompt.num_reference_rows:
            tensors |= {f"codec.{index}": x for index, x in enumerate(self._streamer.state_of(slot))}
        return tensors

    def scatter(
        self, request: PreparedRequest, block_ids: list[int], tensors: dict[str, Tensor], positions: range
    ) -> None:
        write_kv(self._runner.context, self._runner.forward.cache, block_ids, positions, tensors["kv"])
        if recurrent := self._runner.recurrent:
            recurrent.received[request.key] = self._numbered(tensors, "state")
        if self._streamer and (codec_state := self._numbered(tensors, "codec")):
            self._streamer.cache_reference(request.prompt, codec_state)

    def _numbered(self, tensors: dict[str, Tensor], kind: str) -> list[Tensor]:
        """The tensors `kind.0`, `kind.1` and so on, on the device."""
        count = sum(name.startswith(f"{kind}.") for name in tensors)
        found = (tensors[f"{kind}.{index}"] for index in range(count))
        return [upload(x, self._device, x.dtype) for x in found]
