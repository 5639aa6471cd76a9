"""The config's keys as attrs classes, with their types, bounds and defaults. The parts' settings are in parts.py.

A default stands here and nowhere else: defaults.py gives it to Hydra, and docs/configuration.md is generated from these
classes. Nothing here may import torch, because `--cfg` and a config error do not wait for it.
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
    """`cpu`, `cuda` or `cuda:<index>`. `auto` takes a GPU if there is one."""
    threads: Positive | None = None
    """The most CPU threads, for the whole process. By default it is torch's count. Either is capped at the cores."""
    voices_dir: str | None = None
    """The folder of saved voices. By default it is `omnirun/voices` in `XDG_DATA_HOME`, or in `~/.local/share`."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class ModelConfig:
    """The checkpoint to load, and how to load it: the keys under `model` in docs/configuration.md."""

    path: str
    """A hub id or a folder, of a model or a LoRA adapter. Its `config.json` selects the model's family."""
    revision: str | None = None
    """The hub's branch or commit. By default it is a preset's pinned commit, or else `main`."""
    adapter: str | None = None
    """The hub id or folder of a PEFT LoRA adapter, which is merged into the weights."""
    codec_path: str | None = None
    """The hub id or folder of a codec that is published apart from its talker, as Orpheus's is."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is bfloat16 where the hardware has it, and otherwise float32 on a CPU and float16 on a GPU. Outside the
    native families, it picks 16 bits only in the checkpoint's own format."""
    quantize: Recipe | None = None
    """Quantizes the weights as they load. It is for a CPU."""
    codec_dtype: Literal["auto", "float32", "bfloat16", "int16"] = "auto"
    """The type of the codec's matrix products. `auto` is float32 unless the model is bfloat16 or quantized. Then it is
    `int16` with the CPU kernels on x86 with AVX2, and bfloat16 anywhere else."""
    max_len: Positive | None = None
    """The most positions of one request, prompt and output together. By default the checkpoint decides."""
    weights: Literal["pretrained", "random"] = "pretrained"
    """`random` gives seeded weights, for timing. A preset then needs no download."""
    strict_generation: bool = True
    """Whether a key of `generation_config.json` that omnirun cannot obey stops the load. False ignores it."""
    strict_voices: bool = True
    """Whether Orpheus refuses a voice that its checkpoint does not list. False takes any name as it is written."""
    loader: dict[str, Any] | None = None
    """A function that loads a model of your own: its `_target_`, and the keys that it takes."""
    layer: dict[str, Any] | None = None
    """A decoder layer of your own, in the same form."""
    dims: dict[str, Any] | None = None
    """What a preset knows of the hub model that `of` names: its pinned `revision`, and its JSON files by their stems,
    which let random weights work offline. None of it applies to another path."""

    def __attrs_post_init__(self) -> None:
        for name, keys in ("loader", self.loader), ("layer", self.layer):
            if keys == {"_target_": None}:  # the config spells the key out, so that setting it needs no plus sign
                object.__setattr__(self, name, None)


@attrs.frozen(kw_only=True, field_transformer=checked)
class CompileConfig:
    """The settings under `compile`. The presets in conf/compile/ change their defaults."""

    mode: Literal["auto", "inductor", "eager"] = "auto"
    """If compiling fails, `auto` says why and runs uncompiled, and `inductor` raises."""
    cpu_kernels: bool = True
    """Whether to use omnirun's C++ kernels instead of PyTorch's."""
    fused_decoder: bool = True
    """Whether those kernels run a whole dense decoder as one op. False runs its Python layers."""
    gpu_kernels: bool = True
    """Whether to use omnirun's Triton kernels."""
    fused_products: bool | None = None
    """Whether those also do the products of a batch of up to 8 rows, with the norm, SiLU and residual fused in.

    By default they do on cards from Hopper on, unless `fused_decoder` is false.
    """
    cuda_graphs: bool = True
    """Whether to capture and replay CUDA graphs."""
    background: bool = True
    """Whether one short request from the command line may run uncompiled, while another process compiles."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class SchedulerConfig:
    """How much work one step may hold."""

    max_batch: Positive = 32
    """The most requests that run at once."""
    max_step_tokens: Positive = 512
    """The most tokens in a step. A longer prompt is prefilled in chunks."""
    max_encoder_tokens: Positive = 512
    """The most tokens of audio input that are encoded in a step."""
    overlap: bool | None = None
    """Whether to launch a step before reading the last one's output. By default a GPU does. A drafter turns it off."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class CacheConfig:
    """The sizes of the KV cache, the prefix cache and the encoder cache."""

    block_size: Positive = 16
    """The positions in a block of the KV cache."""
    num_blocks: Positive | None = None
    """When these blocks run out, requests are preempted. By default there are as many as a full batch can use, within
    `memory_fraction`."""
    memory_fraction: Fraction = 0.5
    """The share of memory that the default KV cache may take. On a CPU, it is of the host's or the container's. On a
    GPU, it is of what steps and CUDA graphs leave."""
    prefix: bool = True
    """Whether requests reuse the KV of a prefix that has been computed before."""
    prefix_mb: Positive | None = None
    """The limit on cached prefixes that no request is using. By default it is 256 on a CPU, and a GPU has none."""
    state_mb: Count = 512
    """The limit on the recurrent states that cached prefixes end in. Raise it if many chats are open at once."""
    encoder_tokens: Count = 8192
    """The tokens of the audio encoder's output that are kept for reuse."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class ConnectorConfig:
    """An engine's role among several that hand encoder features or KV to each other."""

    role: Literal["encode", "prefill", "decode"] | None = None
    """`encode` saves a request's encoded audio, `prefill` saves its prompt's KV, and `decode` generates from those."""
    path: Annotated[str, Meta(min_length=1)] | None = None
    """The folder that the engines share."""
    max_mb: Positive = 4096
    """A sender deletes the oldest files that it knows of there, once they exceed this size."""

    def __attrs_post_init__(self) -> None:
        if (self.role is None) != (self.path is None):
            raise ValueError("role and connector.path go together. Give both.")


@attrs.frozen(kw_only=True, field_transformer=checked)
class RanksConfig:
    """Pipeline parallelism."""

    count: Positive = 1
    """The processes that the backbone's layers are split over. `torchrun` starts them."""
    timeout_s: Seconds = 300
    """Every request fails if a rank is silent for this long. NCCL applies its own timeout."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class TaskConfig:
    """What the command line does with its engine."""

    name: Literal["generate", "bench", "profile", "serve", "save_voice", "warm_up"]
    """`generate` runs a job, `bench` times a fixed workload, `profile` times it by part, `serve` starts the server,
    `save_voice` stores `request.ref_audio` as `request.voice`, and `warm_up` only fills the cache."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class FilesConfig:
    """The top-level keys that say where a job's prompts come from and where its results go."""

    text: str | None = None
    """The prompt of a single request. Without any prompt, a sample text is used."""
    input: str | None = None
    """A file of requests, or `-` for standard input."""
    output: str | None = None
    """The result folder. By default it is under `outputs/`, or for a sweep under `multirun/`."""
    output_file: str | None = None
    """One audio file to write instead of a folder, or `-` for WAV on standard output. It cannot go with `input`,
    `output`, `request.export`, a text model or a sweep. `-` also refuses subtitles, Ray and a terminal."""
    overwrite: bool = False
    """True starts the folder afresh instead of resuming it."""
    shard_mb: Positive | None = None
    """Packs the exports into shards of this size, instead of a file for each result."""
    input_format: str | None = None
    """The input's format, named as a suffix such as `csv`. By default its own suffix or its first lines decide."""
    input_encoding: str | None = None
    """The encoding of an input that is not UTF-8 and has no byte order mark, such as `windows-1252`."""
    input_quoted: bool | None = None
    """Whether double quotes enclose the cells of a CSV or TSV. By default that is detected."""


@attrs.frozen(kw_only=True, field_transformer=checked)
class BenchConfig:
    """The workload of task=bench."""

    requests: Positive | None = None
    """The requests in each repeat. By default there are as many as `concurrency`."""
    input_tokens: Positive = 64
    """The length of each request's prompt."""
    output_tokens: Positive = 64
    """The length of each request's output."""
    concurrency: Positive = 1
    """The requests that run at once."""
    warmup: Count = 1
    """The untimed repeats."""
    repeats: Positive = 3
    """The timed repeats. The median one is reported."""
    objective: Any = "wall_s"
    """What a sweeper gets back from each point, in a sweep of jobs too. It is `wall_s`, `tokens_per_s`, `rtf`,
    `startup_s`, `first_output_ms.p50`, `.p95` or `.max`, `peak_memory_bytes.host` or `.device`, a scorer's
    `quality.NAME`, or a list of these."""

    def __attrs_post_init__(self) -> None:
        for name in self.objectives:
            if not str(name).startswith("quality."):
                conform("objective", name, Objective)

    @property
    def objectives(self) -> list[str]:
        return self.objective if isinstance(self.objective, list) else [self.objective]


@attrs.frozen(kw_only=True, field_transformer=checked)
class ServerConfig:
    """The server's address, limits and timeouts."""

    host: Annotated[str, Meta(min_length=1)] = "127.0.0.1"
    """The address to listen on. Any but loopback needs `OMNIRUN_API_KEY` or `allow_anyone`."""
    port: Annotated[int, Meta(ge=0, le=65_535)] = 8000
    """The port to listen on."""
    allow_anyone: bool = False
    """Whether a server without an API key serves other machines, and any host name."""
    max_queue: Count = 256
    """The requests and WebSockets that are admitted on top of `scheduler.max_batch`. Further ones get 429."""
    max_body_mb: Positive = 16
    """The largest request body or WebSocket message. A larger one gets 413, or closes the socket."""
    max_text: Positive = 4096
    """The most characters to speak in one request or utterance. A lexicon may expand an HTTP request's to twice this.
    """
    max_export_mb: Positive = 256
    """The limit on one response's tensors, counted in float32 as if it ran to `max_tokens`. A request for the hidden
    states of at most four layers and 16 choices is exempt."""
    idle_timeout_s: Seconds = 30
    """How long a client may stall. A body that stops arriving then gets 408. An unread response, a connection without a
    request, and a WebSocket without messages, pings or audio are dropped."""
    drain_timeout_s: Seconds = 30
    """How long requests may go on at shutdown."""
    split_reasoning: bool = False
    """Whether the `<think>` block that begins an answer is sent as `reasoning_content`."""
    allowed_origins: list[str] = attrs.Factory(list)
    """The other sites whose pages may call the server, such as `https://app.example.com`. `*` needs an API key."""
    voice_aliases: dict[str, str | int] | None = None
    """The voice to use for each name that clients send, as in `{alloy: ryan}`."""
    access_log: bool = True
    """Whether to write a line to standard error when a request or a WebSocket ends."""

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

    workers: Count = 0
    """The number of a job's workers, or of a server's replicas. 0 runs without Ray."""
    address: str | None = None
    """The address of a running cluster. Without it, omnirun starts a private one on loopback."""
    cpus: Annotated[float, Meta(gt=0)] | None = None
    """The CPUs of each worker. By default they get equal shares."""
    gpus: Annotated[float, Meta(ge=0)] | None = None
    """The GPUs of each worker. By default each gets one, if there are any."""
