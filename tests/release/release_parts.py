"""Parts as the release's manual has them. Each implements its Protocol and no more, and notes what it is given."""

import operator
from typing import ClassVar

import attrs

from omnirun import parts

CONTEXT = (
    *("device", "dtype", "hidden_size", "vocab_size", "max_batch", "max_step_tokens", "max_len", "block_size"),
    *("num_slots", "scratch_slot", "cuda_graphs"),
)
REQUEST = (
    *("key", "id", "max_tokens", "num_output", "additional_information", "prompt.rows", "prompt.length"),
    *("sampling.seed", "sampling.draw.temperature", "sampling.draw.top_k", "sampling.draw.top_p"),
    *("sampling.mtp.temperature", "sampling.mtp.top_k", "sampling.mtp.top_p"),
)


def read(source, names):
    return {name: operator.attrgetter(name)(source) for name in names}


class Wrapper:
    """It passes each call on to the default part, which it does not subclass."""

    built: ClassVar[dict] = {}

    def __init_subclass__(cls, default):
        cls._default, cls.Config = default, default.Config

    def __init__(self, config, context):
        assert isinstance(context, parts.RunnerContext)
        self._inner = self._default(config, context)
        self.config, self.context, self.admitted = config, read(context, CONTEXT), []
        self.built[type(self).__name__] = self


class RequestStore(Wrapper, default=parts.SlotRequestStore):
    @property
    def rows(self):
        return self._inner.rows

    def admit(self, request):
        return self._inner.admit(request)

    def find(self, key):
        return self._inner.find(key)

    def append(self, slots, positions, tokens):
        self._inner.append(slots, positions, tokens)

    def release(self, key):
        self._inner.release(key)


class InputBatch(Wrapper, default=parts.PagedInputBatch):
    @property
    def context_buckets(self):
        return self._inner.context_buckets

    @property
    def max_captured_rows(self):
        return self._inner.max_captured_rows

    def admit(self, slot, request):
        self._inner.admit(slot, request)

    def add_blocks(self, slot, block_ids):
        self._inner.add_blocks(slot, block_ids)

    def prepare(self, spans):
        return self._inner.prepare(spans)

    def place(self, slots, positions, group):
        return self._inner.place(slots, positions, group)


class Sampler(Wrapper, default=parts.GumbelSampler):
    def admit(self, slot, request):
        self.admitted.append(read(request, REQUEST))
        self._inner.admit(slot, request)

    def __call__(self, logits, slots, positions):
        return self._inner(logits, slots, positions)


class MTPHead(Wrapper, default=parts.CodePredictorHead):
    def admit(self, slot, request):
        self.admitted.append(read(request, REQUEST))
        self._inner.admit(slot, request)

    def __call__(self, hidden, first, slots, positions):
        return self._inner(hidden, first, slots, positions)


class HiddenExporter(Wrapper, default=parts.HiddenStateExporter):
    def collect(self, spans, states, rows):
        return self._inner.collect(spans, states, rows)

    def finish(self, key):
        return self._inner.finish(key)


class CaptureManager(Wrapper, default=parts.BucketCapture):
    @property
    def counts(self):
        return self._inner.counts

    def wrap(self, unit, padding, sizes, max_rows):
        return self._inner.wrap(unit, padding, sizes, max_rows)

    def warm_up(self):
        return self._inner.warm_up()

    def capture(self):
        self._inner.capture()


class Drafter(Wrapper, default=parts.NGramDrafter):
    @property
    def max_tokens(self):
        return self._inner.max_tokens

    def __call__(self, token_ids):
        self.history = token_ids.tolist()
        return self._inner(token_ids)


class ScaledSampler(parts.GumbelSampler):
    """A subclass of a default part, with a setting of its own."""

    @attrs.frozen(kw_only=True)
    class Config(parts.GumbelSampler.Config):
        scale: float = 1.0

    def __init__(self, config, context):
        super().__init__(config, context)
        self.scale = config.scale

    def __call__(self, logits, slots, positions):
        return super().__call__(logits * self.scale, slots, positions)


class Repeat(parts.LogitsProcessor):
    """Makes a request that asks for it repeat an earlier token."""

    def __init__(self, distance):
        self.distance = distance

    def __call__(self, logits, token_ids, request):
        logits[token_ids[-self.distance]] += request.additional_information.get("nudge", 0)
        return logits
