"""The config's keys as attrs classes, with their types, bounds and defaults. docs/configuration.md describes them.

A default stands here and nowhere else: defaults.py gives it to Hydra. Nothing here may import torch, because `--cfg`
and a config error do not wait for it. The settings of the runner's parts are in parts.py.
"""

import re
from typing import Annotated, Any, Literal

import attrs
from msgspec import Meta

from omnirun.system.checking import Count, Fraction, Positive, checked, conform

Recipe = Literal["int8", "int4"]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Objective = Literal[
    "wall_s", "tokens_per_s", "rtf", "startup_s", "first_output_ms.p50", "first_output_ms.p95", "first_output_ms.max",
    "peak_memory_bytes.host", "peak_memory_bytes.device",
]  # fmt: skip
# An origin as a browser writes it: in lower case, without a path, and without its scheme's default port.
_ORIGIN = re.compile(r"(?!http://.*:80$|https://.*:443$)[a-z][a-z\d+.-]*://([a-z\d_.-]+|\[[a-f\d:]+\])(:\d{1,5})?")


@attrs.frozen(kw_only=True, field_transformer=checked)
class MachineConfig:
    """The top-level keys that say what an engine uses of its machine."""

    device: str | int = "auto"  # `choose_device` refuses a number, and says how to write it
    threads: Positive | None = None
    voices_dir: str | None = None


@attrs.frozen(kw_only=True, field_transformer=checked)
class ModelConfig:
    """The checkpoint to load, and how to load it."""

    path: str
    revision: str | None = None
    adapter: str | None = None  # a PEFT LoRA's folder or hub id
    codec_path: str | None = None  # for a talker whose codec is published apart from it
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantize: Recipe | None = None
    codec_dtype: Literal["auto", "float32", "bfloat16", "int16"] = "auto"
    max_len: Positive | None = None
    weights: Literal["pretrained", "random"] = "pretrained"
    strict_generation: bool = True  # a key of generation_config.json that cannot be obeyed is an error
    strict_voices: bool = True  # so is a voice that Orpheus's checkpoint does not list
    loader: dict[str, Any] | None = None  # a user's own `Loader`: its `_target_`, and the keys that it takes
    layer: dict[str, Any] | None = None  # a user's own decoder layer, in the same form
    # What a preset knows of the hub model that `of` names: the `revision` that was checked, and its JSON files by
    # their stems, which let random weights work offline. None of it applies to another path.
    dims: dict[str, Any] | None = None

    def __attrs_post_init__(self) -> None:
        for name, keys in ("loader", self.loader), ("layer", self.layer):
            if keys == {"_target_": None}:  # the config spells the key out, so that setting it needs no plus sign
                object.__setattr__(self, name, None)


@attrs.frozen(kw_only=True, field_transformer=checked)
class CompileConfig:
    """The settings under `compile`. If compiling fails, the mode "auto" runs uncompiled, and "inductor" raises."""

    mode: Literal["auto", "inductor", "eager"] = "auto"
    cpu_kernels: bool = True
    fused_decoder: bool = True  # whether the CPU kernels run a whole dense decoder, in the place of its Python layers
    gpu_kernels: bool = True
    fused_products: bool = False  # whether the GPU kernels also replace a small batch's matrix products
    cuda_graphs: bool = True
    background: bool = True  # whether one short request from the command line may run before its builds exist


@attrs.frozen(kw_only=True, field_transformer=checked)
class SchedulerConfig:
    """How much work one step may hold."""

    max_batch: Positive = 32
    max_step_tokens: Positive = 512
    max_encoder_tokens: Positive = 512
    overlap: bool | None = None  # launch a step before reading the one before; None: only on a GPU


@attrs.frozen(kw_only=True, field_transformer=checked)
class CacheConfig:
    """The sizes of the KV cache, the prefix cache and the encoder cache."""

    block_size: Positive = 16
    num_blocks: Positive | None = None
    memory_fraction: Fraction = 0.5
    prefix: bool = True
    prefix_mb: Positive | None = None  # of prefixes that no request is using; None: 256 on a CPU, all on a GPU
    state_mb: Count = 512  # of the recurrent states that cached prefixes end in
    encoder_tokens: Count = 8192


@attrs.frozen(kw_only=True, field_transformer=checked)
class ConnectorConfig:
    """An engine's role among several that hand encoder features or KV to each other."""

    role: Literal["encode", "prefill", "decode"] | None = None
    path: Annotated[str, Meta(min_length=1)] | None = None
    max_mb: Positive = 4096

    def __attrs_post_init__(self) -> None:
        if (self.role is None) != (self.path is None):
            raise ValueError("role and connector.path go together. Give both.")


@attrs.frozen(kw_only=True, field_transformer=checked)
class RanksConfig:
    """Pipeline parallelism."""

    count: Positive = 1
    timeout_s: Seconds = 300


@attrs.frozen(kw_only=True, field_transformer=checked)
class TaskConfig:
    """What the command line does with its engine."""

    name: Literal["generate", "bench", "profile", "serve", "save_voice", "warm_up"]


@attrs.frozen(kw_only=True, field_transformer=checked)
class FilesConfig:
    """The top-level keys that say where a job's prompts come from and where its results go."""

    text: str | None = None
    input: str | None = None
    output: str | None = None
    output_file: str | None = None
    overwrite: bool = False
    shard_mb: Positive | None = None
    input_format: str | None = None
    input_encoding: str | None = None
    input_quoted: bool | None = None


@attrs.frozen(kw_only=True, field_transformer=checked)
class BenchConfig:
    """The workload of task=bench."""

    requests: Positive | None = None  # Requests in each repeat. None means as many as `concurrency`.
    input_tokens: Positive = 64
    output_tokens: Positive = 64
    concurrency: Positive = 1
    warmup: Count = 1
    repeats: Positive = 3
    # An Objective or a `quality.NAME`, or a list of them: what a sweeper gets back from each point.
    objective: Any = "wall_s"

    def __attrs_post_init__(self) -> None:
        for name in self.objectives:
            if not str(name).startswith("quality."):
                conform("objective", name, Objective)

    @property
    def objectives(self) -> list[str]:
        return self.objective if isinstance(self.objective, list) else [self.objective]


@attrs.frozen(kw_only=True, field_transformer=checked)
class ServerConfig:
    """The server's address, limits and timeouts. docs/server-limits.md describes them."""

    host: Annotated[str, Meta(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535)] = 8000
    allow_anyone: bool = False  # without an API key, serve other machines and any host name
    max_queue: Count = 256  # how many requests and sockets are admitted on top of scheduler.max_batch
    max_body_mb: Positive = 16
    max_text: Positive = 4096  # the most characters to speak in one request or utterance
    max_export_mb: Positive = 256  # of one response's tensors
    idle_timeout_s: Seconds = 30
    drain_timeout_s: Seconds = 30
    split_reasoning: bool = False  # send a chat's <think> text as reasoning_content
    allowed_origins: list[str] = attrs.Factory(list)  # the other sites whose pages may call the server
    voice_aliases: dict[str, str | int] | None = None  # the voice to use for each name that clients send
    access_log: bool = True

    def __attrs_post_init__(self) -> None:
        for origin in self.allowed_origins:
            if origin != "*" and not _ORIGIN.fullmatch(origin):
                raise ValueError(
                    f"allowed_origins: no browser sends the origin {origin!r}. Write it like https://app.example.com "
                    "or http://localhost:3000: in lower case, with no path, last slash, wildcard or default port."
                )


@attrs.frozen(kw_only=True, field_transformer=checked)
class RayConfig:
    """How a job or a server is spread over a Ray cluster."""

    workers: Count = 0  # The number of a job's workers, or of a server's replicas. 0 runs without Ray.
    address: str | None = None  # None starts a private cluster on loopback.
    cpus: Annotated[float, Meta(gt=0)] | None = None  # CPUs for each worker. None means an equal share.
    gpus: Annotated[float, Meta(ge=0)] | None = None  # GPUs for each worker. None means one, if there are any.
