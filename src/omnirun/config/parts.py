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
    """The settings under `runner.input_batch`."""

    context_buckets: list[Positive] | None = None
    """The context lengths to capture CUDA graphs for. By default that is `model.max_len` alone with the Triton kernels,
    and 256, 1024 and 4096 without them."""
    short_span: Count | None = None
    """A prefill chunk shares the decodes' graph if its length times its context length is at most this. By default it
    is 512 x 512 with CUDA graphs and the Triton kernels, and otherwise 0."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class DrawConfig:
    """The settings under `runner.sampler` or `runner.mtp_head`. Temperature, top-k and the like come with a request."""

    greedy_below: Annotated[float, Meta(ge=1e-30)] = GREEDY_BELOW
    """A request whose temperature is below this always takes the likeliest token."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class ExporterConfig:
    """The settings under `runner.hidden_exporter`."""

    dtype: Literal["float32", "model"] = "float32"
    """The dtype of the exported hidden states. `model` keeps the model's own."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class StreamerConfig:
    """How much audio one call of the codec makes."""

    chunk_frames: Annotated[list[Positive], Meta(min_length=1)] = attrs.Factory(
        lambda: [1, 1, 1, 1, 1, 2, 2, 2, 4, 4, 8]
    )
    """The frames in each of a request's chunks. The last size repeats. Larger chunks give the same audio with more
    throughput, but later. Each must be made while those before it play, so at the real-time factor of 0.7 that the
    default allows for, the chunk after n frames may have at most 1 + 0.4 n. A request that is not streamed
    goes from the first size straight to the last, unless it has `speed` or `trim_silence`. For Pocket TTS with the
    CPU kernels, it goes to at least 16."""
    max_batch: Positive | None = None
    """The requests in one call of the codec, which bounds its activations. By default it is 8, or 64 on a GPU."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class CaptureConfig:
    """The settings under `runner.capture`."""

    buckets: list[Positive] | None = None
    """The batch sizes, in rows, to pad up to. A unit's largest batch is always one too. By default they are 1, 2, 4, 8,
    16, 24, 32, 48 and so on with CUDA graphs, and nothing is padded without them."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class DrafterConfig:
    """`runner/drafter=ngram` drafts the tokens that followed an earlier occurrence of the last few."""

    max_tokens: Count = 5
    """The longest draft. 0 turns drafting off."""
    min_match: Positive = 2
    """The fewest tokens that must match for a draft to be proposed."""
    max_match: Positive = 4
    """The longest match to look for."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class AutoDrafterConfig:
    """`runner/drafter=auto` is `self` where that pays, and otherwise drafts nothing."""

    max_tokens: Count | None = None
    """A number makes it `ngram`, with drafts of that length at most. 0 turns drafting off."""
    min_match: Positive = 2
    """As for `ngram`."""
    max_match: Positive = 4
    """As for `ngram`."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class SelfDrafterConfig:
    """`runner/drafter=self` drafts with a 4-bit copy of the model, which shares its KV cache. It is for a CPU."""

    max_tokens: Count = 6
    """The longest draft. 0 turns drafting off."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class ModelDrafterConfig:
    """`runner/drafter=model` drafts with a smaller model that has the same vocabulary."""

    path: str | None = None
    """The smaller model's hub id or folder."""
    revision: str | None = None
    """Its branch or commit on the hub."""
    quantize: Recipe | None = "int8"
    """How the CPU kernels quantize it. Without them it stays as it is."""
    max_tokens: Count = 6
    """The longest draft. 0 turns drafting off."""
    context: Annotated[int, Meta(ge=8)] = 512
    """The positions in each slot's KV cache. When it is full, the drafter starts again from the latest half."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class MTPDrafterConfig:
    """`runner/drafter=mtp` drafts with the checkpoint's own MTP layers, such as Qwen3.5's."""

    max_tokens: Count = 3
    """The longest draft. 0 turns drafting off."""
    context: Annotated[int, Meta(ge=8)] = 1024
    """The positions in each slot's KV cache. When it is full, the drafter starts again from the latest half."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class SpeculationConfig:
    """The settings under `runner.speculation`."""

    adaptive: bool = True
    """Whether a draft's length follows the measured acceptance and times. Otherwise it is always the longest."""
    head_drafts: Count | None = None
    """The most codes that the MTP head drafts at once. 0 turns that off. By default it is on where it pays."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class SteeringConfig:
    """The settings under `runner.steering`."""

    layers: list[Count] = attrs.Factory(list)
    """The layers that a request may steer, and whose sublayers' outputs and attention it may export."""
    max_vectors: Annotated[int, Meta(ge=1, le=30_000)] = 256
    """The most different vectors that one request's `steer` may come to, and the most positions that it may list."""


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
