"""The embeddings that do not come from a request's rows: its encoded features, and those that it was given."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from omnirun.runner.parts.protocols import RunnerContext, Span
from omnirun.runner.transfer import upload
from omnirun.scheduler.output import SchedulerOutput


class EncoderCache:
    """Runs the model's encoder and keeps its outputs. The scheduler decides what is encoded and what is evicted."""

    def __init__(self, context: RunnerContext) -> None:
        self.outputs: dict[bytes, Tensor] = {}  # [length, width], by the feature's digest
        self._context = context

    def apply(self, plan: SchedulerOutput) -> None:
        context = self._context
        self.evict(plan.evicted_features)
        for feature in plan.encoder_inputs:
            assert context.model.encoder, "only a model that has an encoder makes features"
            data = upload(feature.data, context.device, context.dtype)
            self.outputs[feature.digest] = context.model.encoder(data, feature.length)

    def evict(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            del self.outputs[digest]

    def embeddings(self, spans: Iterable[tuple[int, Span]]) -> Iterator[tuple[int, Tensor]]:
        """What replaces some rows' embeddings in a step: the first of those rows, and the values on the device."""
        for row, span in spans:
            prompt = span.request.prompt
            start = span.start
            stop = span.start + span.length
            for position, given in prompt.embeds_within(start, stop):
                yield row + position - start, upload(given, self._context.device, self._context.dtype)
            for feature in prompt.features_within(start, stop):
                encoded = self.outputs[feature.digest][max(start - feature.start, 0) : stop - feature.start]
                yield row + max(feature.start - start, 0), encoded
