"""Copies between the host and a GPU that never make the host wait for the work before them.

A copy from ordinary memory does wait, and so do `torch.tensor(values, device=...)` and indexing with a list.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor


def upload(values: object, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A tensor on `device` that holds `values`: a list, an array or a host tensor. On a CPU it may share memory."""
    return _staged(values, device, dtype).to(device, non_blocking=True)


def write(destination: Tensor, values: object) -> None:
    """Copy `values` from the host into an existing tensor."""
    destination.copy_(_staged(values, destination.device, destination.dtype), non_blocking=True)


def _staged(values: object, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`values` as a host tensor, pinned if it is bound for a GPU.

    The caller need not keep it: PyTorch does not reuse pinned memory until the copies from it have run.
    """
    host = torch.as_tensor(values, dtype=dtype, device="cpu")
    return host.pin_memory() if device.type == "cuda" else host


class Download:
    """Snapshots GPU tensors now, and copies them to the host on a side stream, with one transfer for each dtype.

    On a CPU it does nothing.
    """

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        self._by_dtype: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
        self._done: torch.cuda.Event | None = None
        if device.type == "cuda":
            for x in tensors:
                self._by_dtype[x.dtype].append(x)
        if self._by_dtype:
            # Keep the snapshots until the copy is done: the allocator does not know that the side stream reads them.
            self._snapshots = [torch.cat([x.flatten() for x in group]) for group in self._by_dtype.values()]
            side_stream = _side_stream(device)
            side_stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(side_stream):
                self._pinned = [x.to("cpu", non_blocking=True) for x in self._snapshots]
            self._done = side_stream.record_event()

    @property
    def ready(self) -> bool:
        return self._done is None or self._done.query()

    def wait(self) -> Callable[[Tensor], Tensor]:
        """Wait for the copy. Returns a function that maps each of the given tensors to its value on the host."""
        if self._done is None:
            return lambda x: x
        self._done.synchronize()
        on_host = {}  # by the id of the device tensor
        for group, pinned in zip(self._by_dtype.values(), self._pinned, strict=True):
            pieces = pinned.split([x.numel() for x in group])
            for x, piece in zip(group, pieces, strict=True):
                on_host[id(x)] = piece
        return lambda x: on_host[id(x)].view(x.shape).clone()  # cloned, so that a result does not keep memory pinned


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
