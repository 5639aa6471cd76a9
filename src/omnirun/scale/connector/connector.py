"""One engine encodes, another prefills and a third decodes. Each leaves its work in an Exchange for the next.

A prompt's last position is left to the engine that decodes, so nothing that is sampled has to travel.
"""

import hashlib
import logging
from collections.abc import Mapping

import attrs
from torch import Tensor

from omnirun.engine.startup.config import EngineConfig
from omnirun.errors import ConfigError, Failure
from omnirun.models.loading.context import codec_matrix_dtype
from omnirun.models.loading.fingerprints import content_digest
from omnirun.request.prepared import PreparedRequest
from omnirun.runner.runner import Runner
from omnirun.runner.transfer import upload
from omnirun.scale.connector.exchange import Exchange, TransferError
from omnirun.scale.connector.kv_transfer import KVTransfer
from omnirun.scheduler.output import SchedulerOutput
from omnirun.scheduler.sequence import Sequence
from omnirun.system.files import user_path

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 3  # it also changes with what `model.quantize` does to the weights


class FolderConnector:
    """The step loop's Connector, and the scheduler's source of external tokens."""

    def __init__(self, config: EngineConfig, runner: Runner) -> None:
        self._role = config.connector.role
        self._runner = runner
        self._kv = KVTransfer(runner)
        self._exchange = _open_exchange(config, runner)
        self._fetched: dict[int, tuple[dict[str, Tensor], range]] = {}  # by key, for the step that is being planned
        self._counts = dict.fromkeys(("sent", "received", "missed", "failed"), 0)
        model = runner.context.model
        if self._role == "encode" and (model.speech or not model.encoder):
            raise ConfigError("connector.role=encode needs a model that listens. Use prefill or decode.")

    def counts(self) -> dict[str, int]:
        return {f"transfers_{name}": count for name, count in self._counts.items()}

    def external_tokens(self, sequence: Sequence, num_cached: int) -> int:
        """Fetch a new request's KV, if that saves work. A request that comes back after a preemption is recomputed."""
        missing = range(num_cached, sequence.num_reusable)
        nearly_cached = num_cached and len(missing) < self._runner.context.block_size
        if self._role != "decode" or sequence.num_fed_before or not missing or nearly_cached:
            return 0
        if self._runner.recurrent and missing.stop != sequence.request.prompt.length - 1:
            return 0  # The state that travels is of no use at an earlier position.
        tensors = self._receive(_prompt_digest(sequence.request), expected=True)
        if tensors is None:
            return 0
        self._fetched[sequence.key] = tensors, missing
        return len(missing)

    def before_forward(self, plan: SchedulerOutput) -> SchedulerOutput:
        fetched = self._fetched
        self._fetched = {}
        for new in plan.new_requests:
            if new.request.key in fetched:
                tensors, positions = fetched[new.request.key]
                self._kv.scatter(new.request, new.block_ids, tensors, positions)
                self._counts["received"] += 1
        return plan if self._role == "encode" else self._receive_encodings(plan)

    def after_forward(self, plan: SchedulerOutput, sequences: Mapping[int, Sequence]) -> dict[int, Failure]:
        failures: dict[int, Failure] = {}
        if self._role == "decode":
            return failures
        for key, count in plan.num_scheduled_tokens.items():
            for digest, tensors in self._completed(sequences[key], count).items():
                try:
                    self._exchange.send(digest, tensors)
                    self._counts["sent"] += 1
                except OSError as error:
                    self._counts["failed"] += 1
                    message = f"its transfer could not be written ({error}). The next engine will recompute it."
                    failures[key] = Failure("engine", message)
        return failures

    def _completed(self, sequence: Sequence, count: int) -> dict[bytes, dict[str, Tensor]]:
        """The transfers that a request's last `count` positions have completed, by their digests."""
        request = sequence.request
        end = sequence.num_computed
        if self._role == "encode":
            features = request.prompt.features_within(end - count, end)
            encoded = self._runner.encoder_cache.outputs
            return {x.digest: {"embeddings": encoded[x.digest]} for x in features if x.end <= end}
        if end == request.prompt.length:
            return {_prompt_digest(request): self._kv.gather(request, sequence.block_ids)}
        return {}

    def _receive_encodings(self, plan: SchedulerOutput) -> SchedulerOutput:
        """Put the features that another engine has encoded in the encoder cache. Returns the plan without them."""
        cache = self._runner.encoder_cache
        cache.evict(plan.evicted_features)  # first, since a plan may evict a feature and then need it again
        left = []
        for feature in plan.encoder_inputs:
            tensors = self._receive(feature.digest, expected=False)
            if tensors is None:
                left.append(feature)
            else:
                embeddings = tensors["embeddings"]
                cache.outputs[feature.digest] = upload(embeddings, self._runner.context.device, embeddings.dtype)
                self._counts["received"] += 1
        return attrs.evolve(plan, evicted_features=[], encoder_inputs=left)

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


def _prompt_digest(request: PreparedRequest) -> bytes:
    prompt = request.prompt
    content = prompt.rows[: prompt.length].tobytes() + (prompt.embeds_key or prompt.embeds_bytes(0, prompt.length))
    return hashlib.blake2b(request.steering_key + content, key=request.cache_salt, digest_size=32).digest()


def _open_exchange(config: EngineConfig, runner: Runner) -> Exchange:
    context = runner.context
    identity: dict[str, object] = {
        "format": _FORMAT_VERSION,
        "checkpoint": content_digest(config.model),
        "model.dtype": str(context.dtype),
        "model.quantize": config.model.quantize,
        "model.codec_dtype": str(codec_matrix_dtype(config.model, context.backend)) if context.model.speech else None,
        "runner.audio_streamer.chunk_frames": config.max_chunk_frames,  # it sizes the codec's state
    }
    try:
        return Exchange(user_path(config.connector.path or "").absolute(), config.connector.max_mb << 20, identity)
    except OSError as error:
        raise ConfigError(
            f"connector.path cannot be used ({error}). Give a folder that all the engines share."
        ) from None
