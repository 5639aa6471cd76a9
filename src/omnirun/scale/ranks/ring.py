"""Messages between pipeline ranks. They go round: from rank 0 to 1, on to the highest, and back to 0.

Integers travel by gloo. Activations travel by gloo too, or by NCCL between GPUs. Nothing is pickled.
"""

import atexit
import contextlib
import functools
import math
import os
import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from omnirun.errors import ConfigError, gist
from omnirun.models.layers.backbone import AttentionMetadata

_FOREVER = timedelta(days=3650)
# A step's integers start with a header that gives the sizes of everything else. The first message has a fixed length,
# so that the receiver can wait for it, and is long enough for all the integers of most steps.
_HEADER_LENGTH = 10
_FIRST_MESSAGE_LENGTH = 2048
_LOOPBACK = "127.0.0.1"
# torchrun's own TCP stores listen on every interface, whatever address it is given. This command starts none.
_COMMAND = (
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --nproc-per-node {size} --local-addr 127.0.0.1 "
    "--rdzv-backend c10d --rdzv-conf store_type=file -m omnirun"
)


class IntermediateTensors(NamedTuple):
    """What one rank sends to the next for a step."""

    num_blocks: int  # the size of the KV cache
    placement: AttentionMetadata  # on the host, with tables for this step's requests alone
    new_token_ids: Tensor  # [rows, channels], on the host; only the rank that embeds gets any channels
    given_rows: Tensor  # the indices of the rows whose embeddings are given in `hidden`, instead of looked up
    wanted: list[int]  # the layers whose hidden states are exported
    hidden: Tensor  # [the wanted states so far + 1, rows, width]; for the rank that embeds, [1, given rows, width]


@functools.cache
def connect(size: int, device: torch.device) -> "Ring":
    """Join the ring of `size` ranks. Once every rank has called this, each notices when another has gone."""
    if os.environ.get("WORLD_SIZE") != str(size):
        raise ConfigError(f"ranks.count={size} needs processes. Run: {_COMMAND.format(size=size)}")
    if dist.is_initialized():
        raise ConfigError("pipeline ranks need torch.distributed to themselves. Do not start it.")
    if os.environ.get("LOCAL_WORLD_SIZE") == str(size):  # all ranks are on this machine
        loopback_interface = socket.if_indextoname(1)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback_interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback_interface)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    rank = int(os.environ["RANK"])
    dist.init_process_group(backend, store=_loopback_store(rank, size), rank=rank, world_size=size)
    if device.type == "cpu":  # NCCL's shutdown would wait for the other ranks, which wait for this one to exit
        atexit.register(dist.destroy_process_group)
    return Ring(size, device)


def _loopback_store(rank: int, size: int) -> Any:
    """The store at which the ranks meet, or None if it is torchrun's own or is meant for other machines."""
    if os.environ.get("MASTER_ADDR") != _LOOPBACK or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None
    port = int(os.environ["MASTER_PORT"])
    # A TCPStore listens on every interface unless it is handed a socket.
    listener = socket.create_server((_LOOPBACK, port)).detach() if rank == 0 else None
    return dist.TCPStore(_LOOPBACK, port, size, is_master=rank == 0, master_listen_fd=listener)  # type: ignore[attr-defined]


class Ring:
    """One rank's connection to its two neighbours. Its methods raise ConnectionError once the ring is broken."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.in_use = False  # whether an engine has taken this ring
        self.rank = dist.get_rank()
        self.patience = _FOREVER  # the timeout for one message
        self._size = size
        self._device = device
        self._failure: str | None = None

    def least(self, number: int) -> int:
        """The minimum of `number` over all ranks. Every rank must call this."""
        tensor = torch.tensor(number, device="cpu")
        with self._communicating():
            dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return int(tensor)

    def round_trip(self, step: IntermediateTensors) -> IntermediateTensors:
        """On rank 0: send a step to the next rank, and wait until it has passed through all the others."""
        with self._communicating():
            self._send(step)
            return self._receive(step.hidden.shape[2], step.hidden.dtype)

    def pass_on(
        self, width: int, dtype: torch.dtype, run: Callable[[IntermediateTensors], IntermediateTensors]
    ) -> None:
        """On the other ranks: receive one step, `run` it, and send the result to the next rank."""
        with self._communicating():
            step = self._receive(width, dtype)
        step = run(step)
        with self._communicating():
            self._send(step)

    def _send(self, step: IntermediateTensors) -> None:
        """Send up to three messages: the first integers, the integers that did not fit, and the hidden states."""
        tables, slots, positions, groups = step.placement
        header = [
            step.num_blocks,
            tables.shape[0],
            tables.shape[1],
            len(slots),
            len(groups),
            step.new_token_ids.shape[1],
            len(step.given_rows),
            len(step.wanted),
            step.hidden.shape[0],
            step.hidden.shape[1],
        ]
        fields = [tables, slots, positions, groups, step.new_token_ids, step.given_rows, torch.tensor(step.wanted)]
        integers = torch.cat([torch.tensor(header)] + [field.flatten().long() for field in fields])
        first = F.pad(integers, (0, _FIRST_MESSAGE_LENGTH - len(integers)))  # a negative padding truncates
        overflow = integers[_FIRST_MESSAGE_LENGTH:]
        messages = [message for message in (first, overflow, step.hidden.contiguous()) if message.numel()]

        next_rank = (self.rank + 1) % self._size
        sends = [dist.isend(message, next_rank) for message in messages]
        for work, message in zip(sends, messages, strict=True):
            self._wait(work, message)

    def _receive(self, width: int, dtype: torch.dtype) -> IntermediateTensors:
        first = self._receive_tensor([_FIRST_MESSAGE_LENGTH])
        header, integers = first.split([_HEADER_LENGTH, _FIRST_MESSAGE_LENGTH - _HEADER_LENGTH])
        num_blocks, num_slots, pages, rows, num_groups, channels, num_given, num_wanted, num_states, hidden_rows = (
            header.tolist()
        )
        # The shapes of the `fields` in `_send`.
        shapes = [[num_slots, pages], [rows], [rows], [num_groups, 3], [rows, channels], [num_given], [num_wanted]]
        sizes = [math.prod(shape) for shape in shapes]
        total = sum(sizes)
        overflow = self._receive_tensor([max(total - len(integers), 0)])
        integers = torch.cat([integers[:total], overflow])
        fields = [field.view(shape) for field, shape in zip(integers.split(sizes), shapes, strict=True)]
        tables, slots, positions, groups, new_token_ids, given_rows, wanted = fields

        hidden = self._receive_tensor([num_states, hidden_rows, width], dtype, self._device)
        metadata = AttentionMetadata(tables, slots, positions, groups)
        return IntermediateTensors(num_blocks, metadata, new_token_ids, given_rows, wanted.tolist(), hidden)

    def _receive_tensor(
        self, shape: list[int], dtype: torch.dtype = torch.int64, device: torch.device | str = "cpu"
    ) -> Tensor:
        """Receive one message from the previous rank. An empty tensor is never sent, so it is not waited for."""
        tensor = torch.empty(shape, dtype=dtype, device=device)
        if tensor.numel():
            previous_rank = (self.rank - 1) % self._size
            self._wait(dist.irecv(tensor, previous_rank), tensor)
        return tensor

    def _wait(self, work: dist.Work | None, tensor: Tensor) -> None:
        if work is None:
            return
        if tensor.is_cuda:
            work.wait()  # with NCCL this only orders the CUDA stream, and does not block the host
        else:
            work.wait(self.patience)

    @contextlib.contextmanager
    def _communicating(self) -> Iterator[None]:
        """Turn a failure into ConnectionError, and refuse all later messages.

        After half a message, the ranks cannot agree again on where the next one starts. `_failure` is therefore set
        beforehand, and cleared only on success.
        """
        if self._failure:
            raise ConnectionError(self._failure)
        self._failure = "a message between pipeline ranks was cut short. Start them again"
        try:
            yield
        except RuntimeError as error:
            self._failure = f"a pipeline rank has stopped ({gist(error)}). Start them again"
            raise ConnectionError(self._failure) from None
        self._failure = None
