"""The least time that some work could take: its matrix products alone, each bound by bytes or by arithmetic."""

from benchmarks.helpers.alternate import Work
from benchmarks.helpers.ceilings import Ceilings

Weights = tuple[int, int, int]  # in attention, in the MLPs and in the output head

SMOLLM2 = 30 * 576 * (960 + 576), 30 * 3 * 576 * 1536, 49152 * 576
TALKER = 28 * 1024 * (4096 + 2048), 28 * 3 * 1024 * 3072, 3072 * 1024
TALKERS = {
    "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice": TALKER,
    "Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice": (28 * 2048 * (4096 + 2048), 28 * 3 * 2048 * 6144, 3072 * 2048),
}
MTP_PASS = 5 * 1024 * (4096 + 2048), 5 * 3 * 1024 * 3072, 2048 * 1024
# The codec's weights, and its products for each frame. On a CPU, Winograd's method does most of its seven-tap
# convolutions in float32, with 10 weights for every 7 and 10 products for every 28.
CODEC_WEIGHTS, CODEC_PRODUCTS = 114e6, 2.5e9
SEVEN_TAP_WEIGHTS, SEVEN_TAP_PRODUCTS = 16.4e6, 1.76e9
TALKER_PROMPT_ROWS = 10  # beside the text


def seconds(job: str, work: Work, kind: str, codec: str, limits: Ceilings, talker: Weights = TALKER) -> float:
    """The floor for a model whose matrices are in `kind`, and whose codec's are in `codec`.

    Under int4 it counts every MLP at 4 bits. One layer's has 8, so that floor is a percent too low.
    """
    batch, steps = work.requests, work.output_tokens
    # Both checkpoints are stored in bfloat16, which the CPU kernels keep even when they compute in float32.
    stored = "bfloat16 as float32" if kind == "float32" and limits.of_cpu else kind
    sensitive = "int8" if kind == "int4" else stored

    def one_pass(weights: Weights, length: int = 1, others: str = sensitive) -> float:
        attention, mlp, head = weights
        layers = limits.floor_s(others, attention, batch * length) + limits.floor_s(stored, mlp, batch * length)
        return layers + limits.floor_s(others, head, batch)

    if job == "text":
        return one_pass(SMOLLM2, work.input_tokens) + (steps - 1) * one_pass(SMOLLM2)
    backbone = one_pass(talker, work.input_tokens + TALKER_PROMPT_ROWS) + (steps - 1) * one_pass(talker)
    return backbone + 15 * steps * one_pass(MTP_PASS, others=stored) + _codec(batch * steps, codec, limits)


def _codec(frames: int, dtype: str, limits: Ceilings) -> float:
    if not limits.of_cpu:
        return limits.floor_s(dtype, CODEC_WEIGHTS, frames * CODEC_PRODUCTS / CODEC_WEIGHTS)
    direct = CODEC_WEIGHTS - SEVEN_TAP_WEIGHTS
    transformed = SEVEN_TAP_WEIGHTS * 10 / 7
    direct_s = limits.floor_s(dtype, direct, frames * (CODEC_PRODUCTS - SEVEN_TAP_PRODUCTS) / direct)
    return direct_s + limits.floor_s("float32", transformed, frames * SEVEN_TAP_PRODUCTS * 10 / 28 / transformed)
