"""Pipeline parallelism. Rank 0 has the last layers, and with them the scheduler, the sampler and the caller.

It sends each step's `new_token_ids` back to rank 1, which has the embeddings and the first layers.
"""

import hashlib
import signal
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import NoReturn

import attrs
import torch
from torch import Tensor

from omnirun.errors import ConfigError
from omnirun.models.api import Model
from omnirun.models.layers.decoder import AttentionMetadata
from omnirun.models.loading.backend import Backend, LayerShard
from omnirun.runner.parts.audio_streamer import AudioStreamer
from omnirun.runner.parts.protocols import Batch, Parts, RunnerContext, Span, Unit
from omnirun.runner.ranks.ring import IntermediateTensors, Ring, connect
from omnirun.runner.runner import Runner
from omnirun.scheduler.output import SchedulerOutput


def join(size: int, backend: Backend) -> tuple[Ring, Backend]:
    """Also the backend on which this rank loads the model: only its own part takes memory."""
    if (ring := connect(size, backend.device)).in_use:
        raise ConfigError("pipeline ranks serve one engine for each launch. Start them again.")
    ring.in_use = True
    place = (ring.rank - 1) % size

    def layers(depth: int) -> range:
        if depth < size:
            raise ConfigError(f"the model has {depth} layers, too few for {size} ranks. Lower ranks.count.")
        return range(-(-place * depth // size), -(-(place + 1) * depth // size))

    rest = Backend(device=torch.device("meta"), dtype=backend.dtype) if ring.rank else backend
    return ring, attrs.evolve(rest, shard=LayerShard(layers, backend))


class LastRankRunner(Runner):
    def __init__(
        self, context: RunnerContext, parts: Parts, streamer: AudioStreamer | None, ring: Ring, timeout_s: float
    ) -> None:
        super().__init__(context, parts, streamer)
        self._ring, self._timeout_s, self._num_blocks = ring, timeout_s, 0

    def profile(self) -> int:
        zero = torch.zeros(1, dtype=torch.int64, device=self._device)
        self._forward(self.parts.input_batch.place(zero + self.context.scratch_slot, zero, (1, 1, 1)))
        return super().profile()

    def capture_model(self, num_blocks: int) -> int:
        """Every rank has compiled by now, so a long silence means trouble."""
        self._num_blocks, self._ring.patience = num_blocks, timedelta(seconds=self._timeout_s)
        return super().capture_model(num_blocks)

    def prepare(self, plan: SchedulerOutput) -> Batch | None:
        batch = super().prepare(plan)
        return batch and batch._replace(capturable=False)

    def _capture_forward(self) -> Unit:
        """A graph cannot wait for other ranks."""
        return self._forward_unit

    def _forward(self, placement: AttentionMetadata, spans: Iterable[tuple[int, Span]] = ()) -> list[Tensor]:
        backbone, spans = self._model.backbone, list(spans)
        step = self._ring.round_trip(self._opening(placement, spans))
        *exported, hidden = step.hidden
        earlier = dict(zip(step.wanted, exported, strict=True))
        return [earlier.get(layer, hidden) for layer in range(backbone.layers.start)] + backbone(
            hidden, self.cache, placement
        )

    def _opening(self, placement: AttentionMetadata, spans: Sequence[tuple[int, Span]]) -> IntermediateTensors:
        backbone, (tables, slots, positions, groups) = self._model.backbone, placement
        used, renumbered = slots.cpu().unique(return_inverse=True)
        pages = -(-int(groups[:, 2].max()) // self.context.block_size)
        given = list(self._given_embeddings(spans))
        nothing = torch.empty(0, backbone.spec.hidden_size, dtype=backbone.dtype, device=self._device)
        layers = {layer for _, span in spans for layer in span.request.export.layers.values()}
        return IntermediateTensors(
            num_blocks=self._num_blocks,
            placement=AttentionMetadata(tables[used, :pages].cpu(), renumbered, positions.cpu(), groups),
            new_token_ids=self._store.rows[slots, positions].cpu(),
            given_rows=torch.tensor([row + n for row, x in given for n in range(len(x))]),
            wanted=sorted(layers.intersection(range(backbone.layers.start))),
            hidden=torch.cat([nothing, *(x for _, x in given)])[None],
        )


def agree(ring: Ring, settings: object, num_blocks: int) -> int:
    """Checks that the ranks run the same model, and gives the number of blocks that all have room for."""
    number = int.from_bytes(hashlib.sha256(ascii(settings).encode()).digest()[:7])
    if ring.least(number) != -ring.least(-number):
        raise ConfigError("the ranks differ in checkpoint, dtype, quantize, max_len or block_size. Make them the same.")
    return ring.least(num_blocks)


class OtherRank:
    """Any rank but 0."""

    def __init__(self, model: Model, block_size: int, device: torch.device) -> None:
        self._model, self._block_size, self._device = model, block_size, device
        self._num_blocks, self._cache = 0, model.backbone.new_cache(1, block_size)

    def warm_up(self) -> None:
        """Run this rank's layers once, on one row in the scratch block."""
        backbone = self._model.backbone
        hidden = torch.zeros(1, backbone.spec.hidden_size, dtype=backbone.dtype, device=self._device)
        zero = torch.zeros(1, dtype=torch.int64, device=self._device)
        backbone(
            hidden, self._cache, AttentionMetadata(zero[:, None], zero, zero, torch.tensor([[1, 1, 1]], device="cpu"))
        )

    def serve(self, ring: Ring) -> NoReturn:
        """Until the ring breaks. It ignores signals, so that one sent to all ranks lets rank 0 finish its work."""
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)
        while True:
            ring.pass_on(self._model.backbone.spec.hidden_size, self._model.backbone.dtype, self._run)

    def _run(self, step: IntermediateTensors) -> IntermediateTensors:
        backbone, device, (*exported, hidden) = self._model.backbone, self._device, step.hidden
        if step.num_blocks != self._num_blocks:
            self._num_blocks, self._cache = step.num_blocks, backbone.new_cache(step.num_blocks + 1, self._block_size)
        if backbone.layers.start == 0:
            hidden = self._model.embed(step.new_token_ids.to(device)).index_copy_(0, step.given_rows.to(device), hidden)
        tables, slots, positions = (x.to(device) for x in step.placement[:3])
        *inputs, hidden = backbone(
            hidden, self._cache, AttentionMetadata(tables, slots, positions, step.placement.groups)
        )
        exported += [x for layer, x in zip(backbone.layers, inputs, strict=True) if layer in step.wanted]
        bare = step._replace(new_token_ids=step.new_token_ids[:, :0], given_rows=step.given_rows[:0])
        return bare._replace(hidden=torch.stack([*exported, hidden]))
