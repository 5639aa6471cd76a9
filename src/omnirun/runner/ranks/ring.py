"""Messages between pipeline ranks. They go round: from rank 0 to 1, on to the highest, and back to 0.

Indices travel by gloo. Activations do too, or by NCCL between GPUs. Nothing is pickled.
"""

import atexit
import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from omnirun.errors import ConfigError, gist
from omnirun.models.layers.decoder import AttentionMetadata

_FOREVER = timedelta(days=3650)
_HEADER, _FRAME = 10, 2048  # numbers. Most steps' fit in the first message, whose size both sides know


class IntermediateTensors(NamedTuple):
    """A step between two ranks."""

    num_blocks: int  # that the KV cache has
    placement: AttentionMetadata  # on the host, with tables for this step's requests alone
    new_token_ids: Tensor  # [rows, channels], on the host; only the rank that embeds gets any
    given_rows: Tensor  # those whose embeddings are given instead
    wanted: list[int]  # the layers whose hidden states are exported
    hidden: Tensor  # [the wanted states so far + 1, rows, width]; for the rank that embeds, [1, given rows, width]


@functools.cache
def connect(size: int, device: torch.device) -> "Ring":
    """Once every rank has called this, each notices when another has gone."""
    if os.environ.get("WORLD_SIZE") != str(size):
        raise ConfigError(f"ranks.count={size} needs processes. Run: torchrun --nproc-per-node {size} -m omnirun")
    if dist.is_initialized():
        raise ConfigError("pipeline ranks need torch.distributed to themselves. Do not start it.")
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    if device.type == "cpu":  # NCCL would wait for the other ranks, which wait for this one's end
        atexit.register(dist.destroy_process_group)
    return Ring(size, device)


class Ring:
    def __init__(self, size: int, device: torch.device) -> None:
        self.in_use = False
        self.rank, self._size, self._device = dist.get_rank(), size, device
        self.patience = _FOREVER
        self._failure: str | None = None

    def least(self, number: int) -> int:
        """Of every rank's."""
        tensor = torch.tensor(number, device="cpu")
        with self._talking():
            dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return int(tensor)

    def round_trip(self, step: IntermediateTensors) -> IntermediateTensors:
        with self._talking():
            self._send(step)
            return self._receive(step.hidden.shape[2], step.hidden.dtype)

    def pass_on(
        self, width: int, dtype: torch.dtype, run: Callable[[IntermediateTensors], IntermediateTensors]
    ) -> None:
        with self._talking():
            step = self._receive(width, dtype)
        step = run(step)
        with self._talking():
            self._send(step)

    def _send(self, step: IntermediateTensors) -> None:
        tables, slots, positions, groups = step.placement
        header = [step.num_blocks, *tables.shape, len(slots), len(groups), step.new_token_ids.shape[1]]
        header += [len(step.given_rows), len(step.wanted), *step.hidden.shape[:2]]
        lists = tables, slots, positions, groups, step.new_token_ids, step.given_rows, torch.tensor(step.wanted)
        numbers = torch.cat([torch.tensor(header), *(x.flatten().long() for x in lists)])
        frame, rest = F.pad(numbers, (0, _FRAME - len(numbers))), numbers[_FRAME:]
        parts = [x for x in (frame, rest, step.hidden.contiguous()) if x.numel()]
        for work, tensor in [(dist.isend(x, (self.rank + 1) % self._size), x) for x in parts]:
            self._wait(work, tensor)

    def _receive(self, width: int, dtype: torch.dtype) -> IntermediateTensors:
        header, numbers = self._take([_FRAME]).split([_HEADER, _FRAME - _HEADER])
        blocks, slots, pages, rows, groups, channels, given, wanted, *hidden = header.tolist()
        shapes = [slots, pages], [rows], [rows], [groups, 3], [rows, channels], [given], [wanted]
        total = sum(sizes := [math.prod(shape) for shape in shapes])
        numbers = torch.cat([numbers[:total], self._take([max(total - len(numbers), 0)])])
        lists = [x.view(shape) for x, shape in zip(numbers.split(sizes), shapes, strict=True)]
        states = self._take([*hidden, width], dtype, self._device)
        return IntermediateTensors(blocks, AttentionMetadata(*lists[:4]), lists[4], lists[5], lists[6].tolist(), states)

    def _take(self, shape: list[int], dtype: torch.dtype = torch.int64, device: torch.device | str = "cpu") -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        if tensor.numel():
            self._wait(dist.irecv(tensor, (self.rank - 1) % self._size), tensor)
        return tensor

    def _wait(self, work: dist.Work | None, tensor: Tensor) -> None:
        if work is not None:
            work.wait(*([] if tensor.is_cuda else [self.patience]))  # NCCL only orders the stream

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        """Raises ConnectionError. After half a message, the ranks cannot find each other's place again."""
        if self._failure:
            raise ConnectionError(self._failure)
        self._failure = "a message between pipeline ranks was cut short. Start them again"
        try:
            yield
        except RuntimeError as error:
            self._failure = f"a pipeline rank has stopped ({gist(error)}). Start them again"
            raise ConnectionError(self._failure) from None
        self._failure = None
