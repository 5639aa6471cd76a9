"""The least time that some work could take: its matrix products alone, each bound by bytes or by arithmetic."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from benchmarks.helpers.alternate import Work
from benchmarks.helpers.ceilings import Ceilings


class Weights(NamedTuple):
    """How many a decoder has, over all its layers."""

    attention: int
    mlp: int  # in a mixture, those of all the experts
    head: int
    query_channels: int = 0  # Without them, attention's own products do not count.
    active: float = 1  # the share of the experts that each row goes through

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Weights":
        """From the `config.json` of a Llama, or of a model like it."""
        width, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
        head_dim = config.get("head_dim", width // heads)
        experts = config.get("num_experts", 1)
        inner = config.get("moe_intermediate_size", config["intermediate_size"])
        return cls(
            attention=layers * width * 2 * (heads + config["num_key_value_heads"]) * head_dim,
            mlp=layers * experts * 3 * width * inner,
            head=config["vocab_size"] * width,
            query_channels=layers * heads * head_dim,
            active=config.get("num_experts_per_tok", 1) / experts,
        )


TALKER = Weights(28 * 1024 * (4096 + 2048), 28 * 3 * 1024 * 3072, 3072 * 1024)
TALKERS = {
    "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice": TALKER,
    "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice": Weights(28 * 2048 * (4096 + 2048), 28 * 3 * 2048 * 6144, 3072 * 2048),
}
MTP_PASS = Weights(5 * 1024 * (4096 + 2048), 5 * 3 * 1024 * 3072, 2048 * 1024)
# The codec's weights, and its products for each frame. On a CPU, Winograd's method does most of its seven-tap
# convolutions, with 10 weights for every 7 and 10 products for every 28.
CODEC_WEIGHTS, CODEC_PRODUCTS = 114e6, 2.5e9
SEVEN_TAP_WEIGHTS, SEVEN_TAP_PRODUCTS = 16.4e6, 1.76e9
TALKER_PROMPT_ROWS = 10  # beside the text


def text(work: Work, kind: str, limits: Ceilings, weights: Weights) -> float:
    """The floor for a text model whose matrices are in `kind`."""
    prefill = _one_pass(weights, work.requests, work.input_tokens, kind, limits)
    return prefill + max(work.output_tokens - 1, 0) * _one_pass(weights, work.requests, 1, kind, limits)


def speech(work: Work, kind: str, codec: str, limits: Ceilings, talker: Weights = TALKER) -> float:
    """The floor for a Qwen3-TTS whose matrices are in `kind`, and whose codec's are in `codec`."""
    batch, frames = work.requests, work.output_tokens
    backbone = text(Work(batch, work.input_tokens + TALKER_PROMPT_ROWS, frames), kind, limits, talker)
    mtp_head = 15 * frames * _one_pass(MTP_PASS, batch, 1, kind, limits, is_all_int4=True)
    return backbone + mtp_head + codec_alone(batch * frames, codec, limits)


def codec_alone(frames: int, dtype: str, limits: Ceilings) -> float:
    if not limits.of_cpu:
        return limits.floor_s(dtype, CODEC_WEIGHTS, frames * CODEC_PRODUCTS / CODEC_WEIGHTS)
    direct = CODEC_WEIGHTS - SEVEN_TAP_WEIGHTS
    transformed = SEVEN_TAP_WEIGHTS * 10 / 7
    direct_s = limits.floor_s(dtype, direct, frames * (CODEC_PRODUCTS - SEVEN_TAP_PRODUCTS) / direct)
    return direct_s + limits.floor_s(dtype, transformed, frames * SEVEN_TAP_PRODUCTS * 10 / 28 / transformed)


def _one_pass(
    weights: Weights, batch: int, length: int, kind: str, limits: Ceilings, *, is_all_int4: bool = False
) -> float:
    """Under int4, this counts every MLP at 4 bits. One layer's has 8, so that floor is a percent too low."""
    # The checkpoints are stored in bfloat16, which the CPU kernels keep even when they compute in float32.
    stored = "bfloat16 as float32" if kind == "float32" and limits.of_cpu else kind
    sensitive = "int8" if kind == "int4" and not is_all_int4 else stored
    rows = batch * length
    touched = 1 - (1 - weights.active) ** rows  # the share of the experts that are read, if rows choose at random
    mlp = limits.floor_s(stored, weights.mlp * touched, rows * weights.active / touched)
    projections = limits.floor_s(sensitive, weights.attention, rows)
    scores_and_values = rows * (length - 1) * weights.query_channels
    attention = scores_and_values / limits.products_per_s["bfloat16" if kind.startswith("int") else kind]
    return mlp + projections + attention + limits.floor_s(sensitive, weights.head, batch)
