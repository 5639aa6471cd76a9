"""A step's results on their way to the host."""

import attrs
import torch
from torch import Tensor

from omnirun.request.result import Samples


@attrs.frozen(kw_only=True)
class ModelRunnerOutput:
    """All by request key."""

    sampled: dict[int, list[int]]  # per request: one token, or one frame's codes
    pooler_output: dict[int, dict[str, Tensor]]  # per position fed, or per request where they were reduced
    audio: dict[int, Samples]  # per frame: the samples that follow those of earlier steps


class AsyncModelRunnerOutput:
    """Starts the copies at once. Only `get_output` waits for them."""

    def __init__(
        self,
        device: torch.device,
        sampled: tuple[list[int], Tensor] | None,  # keys, and their tokens [keys, codebooks]
        pooler_output: dict[int, dict[str, Tensor]],
        audio: dict[int, Tensor],
    ) -> None:
        self._sampled = None if sampled is None else (sampled[0], _to_host(sampled[1]))
        self._pooler_output = {
            key: {name: _to_host(x) for name, x in tensors.items()} for key, tensors in pooler_output.items()
        }
        self._audio = {key: _to_host(samples) for key, samples in audio.items()}
        self._copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def get_output(self) -> ModelRunnerOutput:
        if self._copied is not None:
            self._copied.synchronize()
        return ModelRunnerOutput(
            sampled=dict(zip(self._sampled[0], self._sampled[1].tolist(), strict=True)) if self._sampled else {},
            pooler_output=self._pooler_output,
            audio={key: samples.numpy() for key, samples in self._audio.items()},
        )


def _to_host(x: Tensor) -> Tensor:
    return x.to("cpu", non_blocking=True)
