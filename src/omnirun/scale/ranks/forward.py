"""Pipeline parallelism. Rank 0 has the last layers, and with them the scheduler, the sampler and the caller.

It sends each step's input rows to rank 1, which has the embeddings and the first layers.
"""

import hashlib
import signal
from collections.abc import Sequence
from datetime import timedelta
from typing import NoReturn

import attrs
import torch
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.models.api import Model
from omnirun.models.layers.backbone import AttentionMetadata, Wanted
from omnirun.models.layers.steering import Steering
from omnirun.models.loading.backend import Backend, LayerShard
from omnirun.scale.ranks.ring import IntermediateTensors, Ring, connect


def join(size: int, backend: Backend) -> tuple[Ring, Backend]:
    """The ring of all ranks, and a backend on which only this rank's part of the model takes memory."""
    ring = connect(size, backend.device)
    if ring.in_use:
        raise ConfigError("pipeline ranks serve one engine for each launch. Start them again.")
    ring.in_use = True
    place = (ring.rank - 1) % size  # rank 0 comes last

    def layers(depth: int) -> range:
        if depth < size:
            raise ConfigError(f"the model has {depth} layers, too few for {size} ranks. Lower ranks.count.")
        return range(-(-place * depth // size), -(-(place + 1) * depth // size))

    rest = Backend(device=torch.device("meta"), dtype=backend.dtype) if ring.rank else backend
    return ring, attrs.evolve(rest, shard=LayerShard(layers, backend))


def agree(ring: Ring, settings: object, num_blocks: int) -> int:
    """Checks that the ranks run the same model, and gives the number of blocks that all have room for."""
    number = int.from_bytes(hashlib.sha256(ascii(settings).encode()).digest()[:7])
    lowest = ring.least(number)
    highest = -ring.least(-number)
    if lowest != highest:
        raise ConfigError("the ranks differ in checkpoint, dtype, quantize, max_len or block_size. Make them the same.")
    return ring.least(num_blocks)


class DistributedForward:
    """Rank 0's Forward. It sends a step round the other ranks, and runs the last layers on what comes back."""

    capturable = False  # a graph cannot wait for other ranks

    def __init__(self, model: Model, block_size: int, ring: Ring, timeout_s: float) -> None:
        self._backbone = model.backbone
        self._block_size = block_size
        self._ring = ring
        self._timeout_s = timeout_s
        self._num_blocks = 0
        self.cache = model.backbone.new_cache(1, block_size)

    def allocate_cache(self, num_blocks: int) -> None:
        """The other ranks allocate theirs when the next step tells them its size."""
        self._num_blocks = num_blocks
        self.cache = self._backbone.new_cache(num_blocks + 1, self._block_size)
        # Every rank has compiled by now, so a long silence means trouble.
        self._ring.patience = timedelta(seconds=self._timeout_s)

    def __call__(
        self,
        rows: Tensor,
        attention: AttentionMetadata,
        given: Sequence[tuple[int, Tensor]] = (),
        wanted: Wanted | None = None,
        steering: Steering | None = None,
    ) -> list[Tensor]:
        assert steering is None, "an engine with several ranks has no steered layers"
        backbone = self._backbone
        no_rows = torch.empty(0, backbone.spec.hidden_size, dtype=backbone.dtype, device=rows.device)
        step = IntermediateTensors(
            num_blocks=self._num_blocks,
            placement=self._on_host(attention),
            new_token_ids=rows.cpu(),
            given_rows=torch.tensor([first + n for first, values in given for n in range(len(values))]),
            wanted=[layer for layer in range(backbone.layers.start) if wanted is None or layer in wanted.states],
            hidden=torch.cat([no_rows, *(values for _, values in given)])[None],
        )
        step = self._ring.round_trip(step)
        *exported, hidden = step.hidden
        by_layer = dict(zip(step.wanted, exported, strict=True))
        remote_states = [by_layer.get(layer, hidden) for layer in range(backbone.layers.start)]
        return remote_states + backbone(hidden, self.cache, attention)

    def _on_host(self, attention: AttentionMetadata) -> AttentionMetadata:
        """The same metadata, with block tables for only the slots and the pages that this step uses."""
        used, renumbered = attention.slots.cpu().unique(return_inverse=True)
        pages = -(-int(attention.groups[:, 2].max()) // self._block_size)
        tables = attention.tables[used, :pages].cpu()
        return AttentionMetadata(tables, renumbered, attention.positions.cpu(), attention.groups)


class OtherRank:
    """Any rank but 0. It has no scheduler and no parts, and runs its layers on each step that arrives."""

    def __init__(self, model: Model, block_size: int, device: torch.device) -> None:
        self._model = model
        self._block_size = block_size
        self._device = device
        self._num_blocks = 0
        self._cache = model.backbone.new_cache(1, block_size)

    def warm_up(self) -> None:
        """Run this rank's layers once, on one row in the scratch block."""
        backbone = self._model.backbone
        hidden = torch.zeros(1, backbone.spec.hidden_size, dtype=backbone.dtype, device=self._device)
        zero = torch.zeros(1, dtype=torch.int64, device=self._device)
        groups = torch.tensor([[1, 1, 1]], device="cpu")
        backbone(hidden, self._cache, AttentionMetadata(zero[:, None], zero, zero, groups))

    def serve(self, ring: Ring) -> NoReturn:
        """Runs until the ring breaks. It ignores signals, so that one sent to all ranks lets rank 0 finish its work."""
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)
        while True:
            ring.pass_on(self._model.backbone.spec.hidden_size, self._model.backbone.dtype, self._run)

    def _run(self, step: IntermediateTensors) -> IntermediateTensors:
        backbone = self._model.backbone
        device = self._device
        if step.num_blocks != self._num_blocks:
            self._num_blocks = step.num_blocks
            self._cache = backbone.new_cache(step.num_blocks + 1, self._block_size)
        tables, slots, positions, groups = step.placement
        attention = AttentionMetadata(tables.to(device), slots.to(device), positions.to(device), groups)

        *exported, hidden = step.hidden
        if backbone.layers.start == 0:  # `hidden` holds only the given embeddings so far
            embeddings = self._model.embed(step.new_token_ids.to(device), attention.positions)
            hidden = embeddings.index_copy_(0, step.given_rows.to(device), hidden)
        *inputs, hidden = backbone(hidden, self._cache, attention)
        exported += [x for layer, x in zip(backbone.layers, inputs, strict=True) if layer in step.wanted]
        return step._replace(
            new_token_ids=step.new_token_ids[:, :0],  # later ranks have no use for these two
            given_rows=step.given_rows[:0],
            hidden=torch.stack([*exported, hidden]),
        )
