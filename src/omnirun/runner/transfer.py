"""Copies between the host and a GPU that never make the host wait for the work before them.

A copy from ordinary memory does wait, and so do `torch.tensor(values, device=...)` and indexing with a list.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor


def upload(values: object, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    return _staged(values, device, dtype).to(device, non_blocking=True)


def write(destination: Tensor, values: object) -> None:
    destination.copy_(_staged(values, destination.device, destination.dtype), non_blocking=True)


def _staged(values: object, device: torch.device, dtype: torch.dtype) -> Tensor:
    """PyTorch does not reuse pinned memory until the copies from it have run."""
    host = torch.as_tensor(values, dtype=dtype, device="cpu")
    return host.pin_memory() if device.type == "cuda" else host


class Download:
    """Snapshots tensors now, and copies them on a side stream, with one transfer for each dtype."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        self._groups: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
        self._done: torch.cuda.Event | None = None
        for x in tensors if device.type == "cuda" else ():
            self._groups[x.dtype].append(x)
        if self._groups:
            # Held until the copy is done, since the allocator knows only of the stream that made them.
            self._snapshots = [torch.cat([x.flatten() for x in group]) for group in self._groups.values()]
            (side := _side_stream(device)).wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(side):
                self._pinned = [x.to("cpu", non_blocking=True) for x in self._snapshots]
            self._done = side.record_event()

    @property
    def ready(self) -> bool:
        return self._done is None or self._done.query()

    def wait(self) -> Callable[[Tensor], Tensor]:
        """A function from each of the tensors to its value on the host."""
        if self._done is None:
            return lambda x: x
        self._done.synchronize()
        pieces = {
            id(x): piece
            for group, pinned in zip(self._groups.values(), self._pinned, strict=True)
            for x, piece in zip(group, pinned.split([x.numel() for x in group]), strict=True)
        }
        return lambda x: pieces[id(x)].view(x.shape).clone()  # a result must not keep memory pinned


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
