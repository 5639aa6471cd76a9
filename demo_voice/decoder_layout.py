"""The config of the voice's codec decoder, and the name and shape of every tensor that Qwen3-TTS expects of it."""

from demo_voice.bands import BANDS, STEPS
from demo_voice.codec import AXES, CODEBOOK, GROUPS

Shapes = dict[str, tuple[int, ...]]

RATE, HOP = 24_000, 480  # samples in a second, and in a step
VALUES = STEPS * BANDS
WIDTH = VALUES + 8
IDLE = 16  # the inner width of the transformer layer, which adds nothing
CONFIG = {
    "codebook_size": CODEBOOK,
    "codebook_dim": 2 * AXES,
    "latent_dim": WIDTH,
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "intermediate_size": IDLE,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": IDLE,
    "upsampling_ratios": [1, STEPS],
    "decoder_dim": BANDS,
    "upsample_rates": [HOP],
    "num_quantizers": len(GROUPS),
    "num_semantic_quantizers": 1,
    "sliding_window": 2,
    "rope_theta": 10000,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "attention_bias": False,
    "max_position_embeddings": 8000,
}


def codebook_name(code: int) -> str:
    group, index = ("rvq_first", 0) if code == 0 else ("rvq_rest", code - 1)
    return f"quantizer.{group}.vq.layers.{index}._codebook"


def shapes() -> Shapes:
    return _quantizer() | _biased("pre_conv.conv", WIDTH, 2 * AXES, 3) | _transformer() | _upsampler() | _synthesizer()


def _biased(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _transposed(name: str, inputs: int, outputs: int, taps: int) -> Shapes:
    return {f"{name}.weight": (inputs, outputs, taps), f"{name}.bias": (outputs,)}


def _snake(name: str, channels: int) -> Shapes:
    return {f"{name}.alpha": (channels,), f"{name}.beta": (channels,)}


def _quantizer() -> Shapes:
    found: Shapes = {}
    for group in ("rvq_first", "rvq_rest"):
        found[f"quantizer.{group}.input_proj.weight"] = AXES, 2 * AXES, 1
        found[f"quantizer.{group}.output_proj.weight"] = 2 * AXES, AXES, 1
    for name in map(codebook_name, range(len(GROUPS))):
        found |= {f"{name}.embedding_sum": (CODEBOOK, AXES), f"{name}.cluster_usage": (CODEBOOK,)}
    return found


def _transformer() -> Shapes:
    found = _biased("input_proj", WIDTH, WIDTH) | _biased("output_proj", WIDTH, WIDTH) | {"norm.weight": (WIDTH,)}
    for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
        found[f"layers.0.{name}.weight"] = IDLE, WIDTH
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        found[f"layers.0.{name}.weight"] = WIDTH, IDLE
    for name in ("input_layernorm", "post_attention_layernorm"):
        found[f"layers.0.{name}.weight"] = (WIDTH,)
    for name in ("self_attn_layer_scale", "mlp_layer_scale"):
        found[f"layers.0.{name}.scale"] = (WIDTH,)
    return {f"pre_transformer.{name}": shape for name, shape in found.items()}


def _upsampler() -> Shapes:
    found: Shapes = {}
    for stage, ratio in enumerate((1, STEPS)):
        block = f"upsample.{stage}.1"
        found |= _transposed(f"upsample.{stage}.0.conv", WIDTH, WIDTH, ratio)
        found |= _biased(f"{block}.dwconv.conv", WIDTH, 1, 7) | _biased(f"{block}.norm", WIDTH)
        found |= _biased(f"{block}.pwconv1", 4 * WIDTH, WIDTH) | _biased(f"{block}.pwconv2", WIDTH, 4 * WIDTH)
        found[f"{block}.gamma"] = (WIDTH,)
    return found


def _synthesizer() -> Shapes:
    half = BANDS // 2
    found = _biased("decoder.0.conv", BANDS, WIDTH, 7) | _snake("decoder.1.block.0", BANDS)
    found |= _transposed("decoder.1.block.1.conv", BANDS, half, 2 * HOP)
    for unit in ("decoder.1.block.2", "decoder.1.block.3", "decoder.1.block.4"):
        found |= _snake(f"{unit}.act1", half) | _biased(f"{unit}.conv1.conv", half, half, 7)
        found |= _snake(f"{unit}.act2", half) | _biased(f"{unit}.conv2.conv", half, half, 1)
    return found | _snake("decoder.2", half) | _biased("decoder.3.conv", 1, half, 7)
