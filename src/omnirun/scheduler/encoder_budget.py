"""Decides which features a step encodes, and which encodings the runner keeps."""

from collections import OrderedDict

import attrs

from omnirun.request.prepared import Prompt
from omnirun.scheduler.output import SchedulerOutput


@attrs.define
class ScheduledEncoderInputStats:
    """What the encoder's budget reports in the metrics."""

    num_inputs: int = 0
    output_tokens: int = 0
    cache_hits: int = 0


class EncoderBudget:
    """The scheduler's account of the runner's encoder cache.

    Nothing is evicted within a step. A feature that is evicted half read is encoded again, so none is pinned.
    """

    def __init__(self, step_tokens: int, cache_tokens: int) -> None:
        self.stats = ScheduledEncoderInputStats()
        self._step_tokens = step_tokens
        self._cache_tokens = cache_tokens
        self.clear()

    def clear(self) -> None:
        self._lengths: OrderedDict[bytes, int] = OrderedDict()  # by digest, the longest unused first
        self._size = 0

    def evict(self, plan: SchedulerOutput) -> None:
        while self._size > self._cache_tokens:
            digest, length = self._lengths.popitem(last=False)
            self._size -= length
            plan.evicted_features.append(digest)

    def fit(self, prompt: Prompt, start: int, count: int, plan: SchedulerOutput) -> int:
        """How many of `count` positions from `start` on can be fed. A step's first feature always fits."""
        for feature in prompt.features_within(start, start + count):
            spent = sum(other.length for other in plan.encoder_inputs)
            if feature.digest in self._lengths:
                self._lengths.move_to_end(feature.digest)
                self.stats.cache_hits += feature.start >= start
            elif spent and spent + feature.length > self._step_tokens:
                return max(feature.start - start, 0)
            else:
                plan.encoder_inputs.append(feature)
                self._lengths[feature.digest] = feature.length
                self._size += feature.length
                self.stats.num_inputs += 1
                self.stats.output_tokens += feature.length
        return count
