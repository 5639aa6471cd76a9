"""One engine encodes, another prefills and a third decodes. Each leaves its work in an Exchange for the next.

A prompt's last row is left to the engine that decodes, so nothing that is sampled has to travel.
"""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from omnirun.engine.connector.exchange import Exchange, TransferError
from omnirun.engine.inputs.processor import InputProcessor
from omnirun.engine.startup.config import ConnectorConfig, EngineConfig
from omnirun.engine.step.loop import StepLoop
from omnirun.engine.step.request_state import RequestState
from omnirun.errors import ConfigError
from omnirun.files import user_path
from omnirun.models.loading.checkpoint import content_digest
from omnirun.request.prepared import Export, PreparedRequest
from omnirun.runner.runner import Runner
from omnirun.runner.transfer import upload
from omnirun.scheduler.output import SchedulerOutput
from omnirun.scheduler.scheduler import Scheduler
from omnirun.scheduler.sequence import Sequence

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1


class KVConnectorBlockState(NamedTuple):
    """Where the KV of a step's requests lies."""

    block_ids: dict[int, list[int]]  # by request key


class KVConnector:
    """Moves a prompt's KV, as [layers * 2, positions, kv_heads, dim] whatever the block size, and its codec's state."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._device = runner, runner.context.device

    def gather(self, request: PreparedRequest, blocks: KVConnectorBlockState) -> dict[str, Tensor]:
        block_ids, offsets = self._places(request, blocks, 0, request.prompt.length - 1)
        tensors = {"kv": torch.stack([half[block_ids, :, offsets] for half in self._halves()])}
        if (streamer := self._runner.streamer) and request.prompt.primed:
            state = streamer.state_of(self._runner.parts.request_store.find(request.key)[1])
            tensors |= {f"codec.{index}": x for index, x in enumerate(state)}
        return tensors

    def scatter(
        self, request: PreparedRequest, blocks: KVConnectorBlockState, tensors: dict[str, Tensor], rows: range
    ) -> None:
        block_ids, offsets = self._places(request, blocks, rows.start, rows.stop)
        kv = upload(tensors["kv"][:, rows.start : rows.stop], self._device, tensors["kv"].dtype)
        for half, own in zip(self._halves(), kv, strict=True):
            half[block_ids, :, offsets] = own
        if (streamer := self._runner.streamer) and request.prompt.primed:
            state = (tensors[f"codec.{index}"] for index in range(len(tensors) - 1))
            streamer.remember(request.prompt, [upload(x, self._device, x.dtype) for x in state])

    def _halves(self) -> Iterator[Tensor]:
        return (half for piece in self._runner.cache for layer in piece for half in layer)

    def _places(
        self, request: PreparedRequest, blocks: KVConnectorBlockState, start: int, stop: int
    ) -> tuple[Tensor, Tensor]:
        positions, size = torch.arange(start, stop, device=self._device), self._runner.context.block_size
        return upload(blocks.block_ids[request.key], self._device)[positions // size], positions % size


class ConnectedLoop(StepLoop):
    def __init__(self, scheduler: Scheduler, runner: Runner, intake: InputProcessor, config: EngineConfig) -> None:
        super().__init__(scheduler, runner, intake)
        self._role, self._connector = config.connector.role, KVConnector(runner)
        self._exchange = _open_exchange(config.connector, _identity(config, runner))
        self._received: dict[int, tuple[dict[str, Tensor], range]] = {}  # for the step that is being planned
        self._counts = dict.fromkeys(("sent", "received", "missed", "failed"), 0)
        if self._role == "encode" and (intake.model.speech or not intake.model.encoder):
            raise ConfigError("connector.role=encode needs a model that listens. Use prefill or decode.")
        if self._role == "decode":
            scheduler.head_start = self._fetch

    def counts(self) -> dict[str, int]:
        return super().counts() | {f"transfers_{name}": count for name, count in self._counts.items()}

    def add(self, trackers: Iterable[RequestState]) -> None:
        super().add(trackers := list(trackers) if self._role == "decode" else [*map(_only_reading, trackers)])
        for tracker in trackers:
            if tracker.opened and self._role != "decode":
                self.finish(tracker, "error", "an open request needs an engine with connector.role=decode.")

    def _execute(self, plan: SchedulerOutput) -> None:
        sequences, received, self._received = self.scheduler.sequences, self._received, {}
        blocks = KVConnectorBlockState({key: sequences[key].block_ids for key in plan.num_scheduled_tokens})
        for new in plan.new_requests:
            if transfer := received.get(new.request.key):
                self._connector.scatter(new.request, blocks, *transfer)
                self._counts["received"] += 1
        if self._role != "encode":
            plan = self._take_encodings(plan)
        self.runner.execute_model(plan)
        if self._role != "decode":
            self._send_finished(plan, blocks)

    def _send_finished(self, plan: SchedulerOutput, blocks: KVConnectorBlockState) -> None:
        sequences = self.scheduler.sequences
        for key, count in plan.num_scheduled_tokens.items():
            request, end = sequences[key].request, sequences[key].num_computed
            if self._role == "encode":
                for feature in request.prompt.features_within(end - count, end):
                    if feature.end <= end:
                        self._send(key, feature.digest, {"embeddings": self.runner.encoded[feature.digest]})
            elif end == request.prompt.length:
                self._send(key, _digest(request), self._connector.gather(request, blocks))

    def _fetch(self, sequence: Sequence, known: int) -> int:
        """The scheduler's `head_start`. A request that comes back after a preemption is recomputed."""
        if (
            sequence.num_exported
            or sequence.reusable <= known
            or (known and sequence.reusable - known < self.scheduler.pool.block_size)
        ):
            return known
        if (tensors := self._receive(_digest(sequence.request), expected=True)) is None:
            return known
        self._received[sequence.key] = tensors, range(known, sequence.reusable)
        return sequence.reusable

    def _take_encodings(self, plan: SchedulerOutput) -> SchedulerOutput:
        """The plan without the features that another engine has encoded."""
        self.runner.forget_features(plan.evicted_features)
        left = []
        for feature in plan.encoder_inputs:
            if (tensors := self._receive(feature.digest, expected=False)) is None:
                left.append(feature)
            else:
                self.runner.encoded[feature.digest] = upload(
                    tensors["embeddings"], self.device, tensors["embeddings"].dtype
                )
                self._counts["received"] += 1
        return attrs.evolve(plan, evicted_features=[], encoder_inputs=left)

    def _send(self, key: int, digest: bytes, tensors: dict[str, Tensor]) -> None:
        try:
            self._exchange.send(digest, tensors)
            self._counts["sent"] += 1
        except OSError as error:
            self._counts["failed"] += 1
            tracker = self.trackers[key]
            tracker.error = f"its transfer could not be written ({error}). The next engine will recompute it."

    def _receive(self, digest: bytes, *, expected: bool) -> dict[str, Tensor] | None:
        try:
            tensors = self._exchange.receive(digest)
        except TransferError as error:
            self._counts["failed"] += 1
            logger.warning("recomputing, since %s", error)
            return None
        if tensors is None and expected:
            if not self._counts["missed"]:
                logger.warning("recomputing a prompt that no engine has prefilled. transfers_missed counts any more.")
            self._counts["missed"] += 1
        return tensors


def _only_reading(tracker: RequestState) -> RequestState:
    nothing = Export(names=(), layers={}, positions="all")
    tracker.begin_segment(attrs.evolve(tracker.request, max_tokens=0, export=nothing))
    return tracker


def _digest(request: PreparedRequest) -> bytes:
    prompt = request.prompt
    content = prompt.rows[: prompt.length].tobytes() + (prompt.embeds_origin or prompt.embeds_bytes(0, prompt.length))
    return hashlib.blake2b(content, key=request.salt, digest_size=32).digest()


def _identity(config: EngineConfig, runner: Runner) -> dict[str, object]:
    model = runner.context.model
    return {
        "format": _FORMAT_VERSION,
        "checkpoint": content_digest(config.model),
        "model.dtype": str(runner.context.dtype),
        "model.quantize": config.model.quantize,
        "model.codec_dtype": model.speech and str(model.speech.codec.matrix_dtype),
        "runner.audio_streamer.chunk_frames": max(config.audio_streamer.chunk_frames),  # it sizes the codec's state
    }


def _open_exchange(config: ConnectorConfig, identity: dict[str, object]) -> Exchange:
    try:
        return Exchange(user_path(config.path or "").absolute(), config.max_mb << 20, identity)
    except OSError as error:
        raise ConfigError(
            f"connector.path cannot be used ({error}). Give a folder that all the engines share."
        ) from None
