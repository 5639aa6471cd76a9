"""The settings under `runner`. Each stock part has one of these classes as its `Config`.

They lie apart from the parts, so that Hydra can be given their defaults without importing torch.
"""

from typing import Annotated, Literal, NamedTuple

import attrs
from msgspec import Meta

from omnirun.config.schema import Recipe
from omnirun.system.checking import Count, Positive, checked

GREEDY_BELOW = 1e-5


@attrs.frozen(kw_only=True)
class RequestStoreConfig:
    """The store has no settings. Its size follows from `scheduler.max_batch` and `model.max_len`."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class InputBatchConfig:
    """The settings under `runner.input_batch`.

    context_buckets: The context lengths to record CUDA graphs for. None means `model.max_len` alone with the Triton
        attention kernel, and 256, 1024 and 4096 without it.
    short_span: A span is short if its chunk length times its context length is at most this. A short span attends
        row by row, as decodes do, and so can share their graph. None means 512 * 512 with CUDA graphs and the
        Triton kernel, and otherwise 0.
    """

    context_buckets: list[Positive] | None = None
    short_span: Count | None = None


@attrs.frozen(kw_only=True, field_transformer=checked)
class DrawConfig:
    """The settings under `runner.sampler` or `runner.mtp_head`. Temperature, top-k and the like come with a request.

    greedy_below: A request whose temperature is below this always takes the most likely token.
    """

    greedy_below: Annotated[float, Meta(ge=1e-30)] = GREEDY_BELOW


@attrs.frozen(kw_only=True, field_transformer=checked)
class ExporterConfig:
    """The settings under `runner.hidden_exporter`.

    dtype: The dtype of the exported hidden states. "model" keeps the model's own.
    """

    dtype: Literal["float32", "model"] = "float32"


@attrs.frozen(kw_only=True, field_transformer=checked)
class StreamerConfig:
    """How much audio one call of the codec makes."""

    # The frames in each of a request's chunks. The last size repeats. Each chunk must be made while those
    # before it play, so at an RTF of 0.7 the chunk after n frames may have at most 1 + 0.4 n.
    chunk_frames: Annotated[list[Positive], Meta(min_length=1)] = attrs.Factory(
        lambda: [1, 1, 1, 1, 1, 2, 2, 2, 4, 4, 8]
    )
    # The requests in one call, which bounds its activations. None: 8, or 64 on a GPU.
    max_batch: Positive | None = None


@attrs.frozen(kw_only=True, field_transformer=checked)
class CaptureConfig:
    """The settings under `runner.capture`.

    buckets: The batch sizes, in rows, to pad up to. A unit's largest batch is always a bucket too. None means
        1, 2, 4, 8, 16, 24, 32, 48... with CUDA graphs, and no padding without them, where it would be waste.
    """

    buckets: list[Positive] | None = None


@attrs.frozen(kw_only=True, field_transformer=checked)
class DrafterConfig:
    """The settings of `runner/drafter=ngram`.

    max_tokens: The most tokens in a draft, as for every drafter. 0 turns drafting off.
    min_match: The fewest tokens that must match for a draft to be proposed.
    max_match: The longest match to look for.
    """

    max_tokens: Count = 5
    min_match: Positive = 2
    max_match: Positive = 4


@attrs.frozen(kw_only=True, field_transformer=checked)
class AutoDrafterConfig:
    """The settings of `runner/drafter=auto`. With `max_tokens` they are those of `ngram`, and None is automatic."""

    max_tokens: Count | None = None
    min_match: Positive = 2
    max_match: Positive = 4


@attrs.frozen(kw_only=True, field_transformer=checked)
class SelfDrafterConfig:
    """The settings of `runner/drafter=self`."""

    max_tokens: Count = 6


@attrs.frozen(kw_only=True, field_transformer=checked)
class ModelDrafterConfig:
    """The settings of `runner/drafter=model`.

    path, revision: The smaller model, as in `model.path` and `model.revision`.
    quantize: How the CPU kernels quantize it. Without them it stays as it is.
    context: The most positions that it reads. Each slot has a KV cache of this size.
    """

    path: str | None = None
    revision: str | None = None
    quantize: Recipe | None = "int8"
    max_tokens: Count = 6
    context: Annotated[int, Meta(ge=8)] = 512


@attrs.frozen(kw_only=True, field_transformer=checked)
class MTPDrafterConfig:
    """The settings of `runner/drafter=mtp`. `context` is as for `runner/drafter=model`."""

    max_tokens: Count = 3
    context: Annotated[int, Meta(ge=8)] = 1024


@attrs.frozen(kw_only=True, field_transformer=checked)
class SpeculationConfig:
    """The settings under `runner.speculation`.

    adaptive: Whether a draft's length follows the measured acceptance and times. Otherwise it is always the longest.
    head_drafts: The most codes that the MTP head drafts at once. 0 turns that off, and None turns it on where it pays.
    """

    adaptive: bool = True
    head_drafts: Count | None = None


@attrs.frozen(kw_only=True, field_transformer=checked)
class SteeringConfig:
    """The settings under `runner.steering`.

    layers: Those whose sites a request may steer and export.
    max_vectors: The most different vectors that one request's `steer` may come to, and the most positions it may list.
    """

    layers: list[Count] = attrs.Factory(list)
    max_vectors: Annotated[int, Meta(ge=1, le=30_000)] = 256


class StockPart(NamedTuple):
    """omnirun's own class for a part."""

    option: str  # its name in the part's config group, as in runner/sampler=gumbel
    target: str
    config: type


PARTS = {
    "request_store": StockPart("slot", "omnirun.parts.SlotRequestStore", RequestStoreConfig),
    "input_batch": StockPart("paged", "omnirun.parts.PagedInputBatch", InputBatchConfig),
    "sampler": StockPart("gumbel", "omnirun.parts.GumbelSampler", DrawConfig),
    "hidden_exporter": StockPart("hidden_state", "omnirun.parts.HiddenStateExporter", ExporterConfig),
    "mtp_head": StockPart("code_predictor", "omnirun.parts.CodePredictorHead", DrawConfig),
    "audio_streamer": StockPart("chunked", "omnirun.parts.ChunkedAudioStreamer", StreamerConfig),
    "capture": StockPart("bucket", "omnirun.parts.BucketCapture", CaptureConfig),
    "drafter": StockPart("auto", "omnirun.parts.AutoDrafter", AutoDrafterConfig),
}
# Every option of each part's group. The first is the default.
OPTIONS = {name: [stock] for name, stock in PARTS.items()}
OPTIONS["drafter"] += [
    StockPart("ngram", "omnirun.parts.NGramDrafter", DrafterConfig),
    StockPart("self", "omnirun.parts.SelfDrafter", SelfDrafterConfig),
    StockPart("model", "omnirun.parts.ModelDrafter", ModelDrafterConfig),
    StockPart("mtp", "omnirun.parts.MTPDrafter", MTPDrafterConfig),
]
